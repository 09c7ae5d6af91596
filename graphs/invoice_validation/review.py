"""A person decides what the checks sent to review."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from langgraph.types import interrupt

from copilot_tools import Report, verify_state
from copilot_tools.verify import Anything, World

from .errors import CannotRun
from .invoice import BY_STRICTNESS
from .ledger import Ledger
from .readers.options import ReadOptions
from .reference import read_rows

_SHOWN = ("source", "supplier", "number", "date", "currency", "total", "findings")
_NAMES = {
    "source": "source",
    "decision": "decision",
    "reviewer": "reviewer, by",
    "reason": "reason, why",
}


def waiting(ledger: Ledger, entries: Iterable[str]) -> dict[str, dict[str, Any]]:
    rows = ledger.rows()
    return {e: rows[e] for e in entries if e in rows and rows[e]["decision"] == "review"}


def problem_with(answers: Any, sources: Collection[str]) -> str | None:
    """An answer is `{"source", "decision": "approved" | "rejected", "reviewer", "reason"}`."""
    if not isinstance(answers, list) or not all(isinstance(a, Mapping) for a in answers):
        return "Resume with a list of answers, each with source, decision, reviewer and reason."
    seen = set()
    for answer in answers:
        source = answer.get("source")
        if not isinstance(source, str) or source not in sources or source in seen:
            return f"{source} is not waiting for review, or is answered twice."
        if answer.get("decision") not in ("approved", "rejected"):
            return f"{source}: the decision must be approved or rejected."
        if not all(
            isinstance(answer.get(k), str) and answer[k].strip() for k in ("reviewer", "reason")
        ):
            return f"{source}: give the reviewer and the reason."
        seen.add(source)
    return None


def ask(rows: Mapping[str, Mapping[str, Any]]) -> list[dict[str, str]]:
    """Pause until the answers are sound, and give them as ledger rows."""
    entries = {row["source"]: entry for entry, row in rows.items()}
    question: dict[str, Any] = {
        "review": [{name: row[name] for name in _SHOWN} for row in rows.values()]
    }
    answers = interrupt(question)
    while problem := problem_with(answers, entries):
        answers = interrupt(question | {"problem": problem})
    return [
        {"entry": entries[a["source"]], **{k: a[k] for k in ("decision", "reviewer", "reason")}}
        for a in answers
    ]


def record(reviews: list[dict[str, str]], ledger: Ledger, world: World) -> Report:
    start = world.snapshot()
    ledger.record_reviews(list(reviews))
    rows = {review["entry"]: {**review, "at": Anything()} for review in reviews}
    return verify_state(start=start, final=world.snapshot(), changes={"reviews": rows})


def read_decisions(path: Path) -> list[dict[str, Any]]:
    """A table with `source` and `decision`, and for a review `reviewer` and `reason`."""
    rows = read_rows(
        path,
        _NAMES,
        "source and decision",
        lambda f: {"source", "decision"} <= set(f),
        ReadOptions(),
    )
    decided = [
        (place, row | {"decision": row["decision"].lower()})
        for place, row in rows
        if row["decision"]
    ]
    for place, row in decided:
        if row["decision"] not in BY_STRICTNESS:
            raise CannotRun(f"{place}: the decision must be one of {', '.join(BY_STRICTNESS)}.")
    return [row for _, row in decided]
