"""A person decides what the checks sent to review. All that it takes is in the ledger."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from langgraph.types import interrupt

from .errors import CannotRun
from .ledger import DETAILS, Ledger

Answers = list[dict[str, Any]]
Reviewer = Callable[[Answers], Answers]
Entries = Mapping[str, Mapping[str, Any]]
_SHOWN = ("source", "supplier", "number", "date", "currency", "total", "kind", "decision")
_SHOWN_TOO = ("findings", "decided_by", "review", "net", "vat_id", "iban", "purchase_order")


def shown(entry: str, row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of the ledger as people and programs are given it."""
    view = {name: row.get(name) for name in (*_SHOWN, *_SHOWN_TOO, *sorted(DETAILS))}
    return {**view, **json.loads(row["details"] or "{}"), "id": entry}


def waiting(ledger: Ledger, entries: Entries | None = None) -> dict[str, dict[str, Any]]:
    """The invoices that wait for a person: all of them, or those among a batch's `entries`."""
    rows = ledger.rows()
    return {
        entry: shown(entry, rows[entry]) | dict((entries or {}).get(entry, {}))
        for entry in (rows if entries is None else entries)
        if entry in rows and rows[entry]["decision"] == "review"
    }


def _as_reviews(answers: Any, asked: Entries, known: Entries) -> list[dict[str, str]]:
    """An answer names any `known` invoice by its `id`, or one that was `asked` by its `source`."""
    if not isinstance(answers, list) or not all(isinstance(a, Mapping) for a in answers):
        raise CannotRun("Resume with a list of answers: each an id, decision, reviewer and reason.")
    by_source = {row["source"]: entry for entry, row in asked.items()}
    reviews = {}
    for answer in answers:
        name = answer.get("source") or answer.get("id")
        entry = str(answer.get("id") or by_source.get(str(name)))
        if entry not in known or entry in reviews:
            raise CannotRun(f"{name} is not waiting for review, or is answered twice.")
        if answer.get("decision") not in ("approved", "rejected"):
            raise CannotRun(f"{name}: the decision must be approved or rejected.")
        texts = {key: answer.get(key) for key in ("decision", "reviewer", "reason")}
        if not all(isinstance(text, str) and text.strip() for text in texts.values()):
            raise CannotRun(f"{name}: give the reviewer and the reason.")
        reviews[entry] = {"entry": entry} | {key: str(text) for key, text in texts.items()}
    return list(reviews.values())


def ask(ledger: Ledger, entries: Entries) -> list[dict[str, str]]:
    """Pause the graph until the answers are sound, and give them as rows for the ledger."""
    asked = waiting(ledger, entries)
    problem = dict[str, str]()
    while asked:
        try:
            return _as_reviews(interrupt({"review": list(asked.values()), **problem}), asked, asked)
        except CannotRun as error:
            problem = {"problem": str(error)}
    return []


def settle(ledger: Ledger, entries: Entries | None, reviewer: Reviewer) -> list[str]:
    """Record the reviewer's answers. It gives a notice for each that could not be applied."""
    asked = waiting(ledger, entries)
    rows = ledger.rows()
    notices = []
    reviews = _as_reviews(reviewer(list(asked.values())), asked, rows)
    ledger.record_reviews([r for r in reviews if rows[r["entry"]]["decision"] == "review"])
    for review in reviews:
        row = rows[review["entry"]]
        if row["decision"] not in ("review", review["decision"]):
            by = row["review"]["reviewer"] if row["review"] else "the checks"
            notices.append(
                f"An answer was not applied: {row['supplier']} {row['number']} ({row['source']}) "
                f"was {row['decision']} by {by}, and that stands."
                + " Send it again, corrected, to have it reviewed."
                * (row["decision"] == "rejected")
            )
    approved = [row for row in ledger.rows().values() if row["decision"] == "approved"]
    counts = Counter((row["supplier"], row["number"], row["kind"]) for row in approved)
    for row in (rows[review["entry"]] for review in reviews if review["decision"] == "approved"):
        if row["number"] and counts.pop((row["supplier"], row["number"], row["kind"]), 0) > 1:
            notices.append(f"{row['supplier']} {row['number']} is now approved more than once.")
    return notices
