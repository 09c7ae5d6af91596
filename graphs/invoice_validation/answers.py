"""Files of decisions, and which invoice in the ledger each answer in one was written for.

Any supplier, amount, currency or account beside an answer must agree with the ledger. A `source`
alone will do only if no other invoice has been seen in that place. If an answer fits no invoice or
several, none is applied.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from .errors import CannotRun
from .identity import file_of
from .invoice import BY_STRICTNESS, money, squash
from .ledger import Ledger
from .output.text import printable
from .readers.options import ReadOptions
from .reference import read_rows
from .review import Answers, Reviewer, shown, waiting

_NAMES = {name: name for name in ("id", "source", "supplier", "number", "total", "decision")}
_NAMES |= {"reviewer": "reviewer, by", "reason": "reason, why"}
_NAMES |= {"currency": "currency", "iban": "iban", "amount_due": "amount due", "pay": "pay"}
_KEYS = {"id", "source", "number"}


def read_decisions(path: Path) -> list[dict[str, Any]]:
    """The rows that have a `decision`, each with its `place` in the file."""
    needs = "decision, and id, number or source"
    rows = read_rows(
        path, _NAMES, needs, lambda f: "decision" in f and any(_KEYS & {*f}), ReadOptions()
    )
    decided = []
    for place, row in rows:
        word = re.sub(
            "^(approve|reject)$", lambda m: m[0].rstrip("e") + "ed", squash(row["decision"])
        )
        if word not in BY_STRICTNESS and (word or row.get("reason")):
            raise CannotRun(f"{place}: the decision must be one of {', '.join(BY_STRICTNESS)}.")
        decided += [{"source": None} | row | {"decision": word, "place": place}] * bool(word)
    return decided


def file_reviewer(path: Path, ledger: Ledger) -> Reviewer:
    """A reviewer who gives the answers in a file. Rows that nobody has touched are no answers."""
    written = read_decisions(path)

    def answer(asked: Answers) -> Answers:
        rows = ledger.rows()
        answers = []
        by_number = defaultdict[str, dict[str, Any]](dict)
        for entry, recorded in rows.items():
            by_number[_plain(recorded["number"])][entry] = recorded
        for row in written:
            is_signed = row.get("reviewer") or row.get("reason")
            if not is_signed and row["decision"] == "review":
                continue
            is_by_number = row.get("number") and not row.get("id")
            among = by_number[_plain(row["number"])] if is_by_number else rows
            if row.get("id") and row["id"] not in rows:  # it may have been replaced
                among = ledger.rows_of([row["id"]])
            found = _invoices_for(row, among, asked)
            if not is_signed and any(among[e]["decision"] == row["decision"] for e in found):
                continue
            name = " ".join(filter(None, map(row.get, ("source", "number")))) or row.get("id")
            if len(found) != 1:
                raise CannotRun(
                    f"{row['place']}: {name} fits {'more than one' if found else 'no'} invoice "
                    "in the ledger, so no answer was applied. If it was edited, answer in "
                    "a new file from --waiting --out FILE."
                )
            answers.append(row | {"id": found[0], "source": f"{row['place']}: {name}"})
        if not answers:
            raise CannotRun(f"{path}: no row has a decision, a reviewer and a reason.")
        return answers

    return answer


def refuse_to_overwrite(path: Path, ledger: Ledger) -> None:
    """Raise if the file holds answers that the ledger does not have yet."""
    try:
        signed = {row.get("id") for row in read_decisions(path) if row.get("reviewer")}
    except CannotRun:
        return
    if signed and signed & waiting(ledger).keys():
        raise CannotRun(f"{path} has answers that are not applied. Use --answers, or another name.")


def _invoices_for(answer: dict[str, Any], rows: dict[str, Any], asked: Answers) -> list[str]:
    """The entries that agree with all that the answer says of its invoice."""

    def agrees(entry: str, *names: str) -> bool:
        row = shown(entry, rows[entry])
        sums = {"total": row["total"], "amount_due": row["to_pay"]}
        return all(money(answer.get(name)) in (None, sums[name]) for name in sums) and all(
            _plain(answer[name]) == _plain(row[name]) for name in names if answer.get(name)
        )

    if entry := answer.get("id"):  # a spreadsheet may have turned the number into a date
        return [entry] if entry in rows and agrees(entry, "supplier", "currency", "iban") else []
    found = [entry for entry in rows if agrees(entry, "supplier", "currency", "number")]
    there = [entry for entry in found if rows[entry]["source"] == answer["source"]]
    if answer.get("number") or answer.get("total") is not None:
        return there if len(found) > 1 and there else found
    # A place alone names an invoice only if no other invoice has been seen in that place.
    there += [w["id"] for w in asked if w["source"] == answer["source"] and w["id"] not in there]
    file = file_of(answer["source"] or "")
    first = min((r["run"] or 0 for r in rows.values() if file_of(r["source"]) == file), default=0)
    is_sure = all(
        (rows[e]["source"], rows[e]["run"] or 0) == (answer["source"], first) for e in there
    )
    return there if is_sure or len(there) > 1 else []


def _plain(text: str | None) -> str:
    return squash(printable(text or "")).lstrip("0")
