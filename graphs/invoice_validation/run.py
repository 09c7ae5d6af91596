"""Run a batch against a ledger: start it, or go on from its checkpoint."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from copilot_tools import Report

from . import review
from .errors import CannotRun
from .graph import build_graph
from .invoice import BY_STRICTNESS
from .ledger import Ledger, facts
from .readers import Batch
from .storage import exclusive

Answers = list[dict[str, Any]]
_SHOWN = ("source", "supplier", "number", "date", "currency", "total", "kind")


@dataclass(frozen=True)
class Result:
    report: Report
    invoices: list[dict[str, Any]]
    """Each invoice with its decision as the ledger has it, or `None` where it has none."""
    notices: list[str]
    paused: bool

    def to_dict(self) -> dict[str, Any]:
        return {
            "verified": self.report.passed,
            "invoices": self.invoices,
            "paused": self.paused,
            "notices": self.notices,
            "verification": self.report.to_dict(),
        }

    def totals(self) -> list[tuple[str, str, int, Decimal]]:
        """The count and sum for each decision and currency. Credit notes count against the sum."""
        groups = defaultdict(list)
        for invoice in self.invoices:
            amount = Decimal(invoice["total"] or 0)
            signed = -abs(amount) if invoice["kind"] == "credit_note" else amount
            groups[invoice["decision"] or "undecided", invoice["currency"] or ""].append(signed)
        order = [*BY_STRICTNESS, "undecided"]
        keys = sorted(groups, key=lambda key: (order.index(key[0]) if key[0] in order else 9, key))
        return [(*key, len(groups[key]), sum(groups[key], Decimal(0))) for key in keys]

    def findings(self) -> list[tuple[str, int]]:
        """For each rule, how many invoices it found something in."""
        rules = (
            dict.fromkeys(f["rule"] for f in i["findings"] if f["severity"] != "note")
            for i in self.invoices
        )
        return Counter(rule for found in rules for rule in found).most_common()


def validate(
    batch: Batch,
    ledger: Ledger,
    *,
    reviewer: Callable[[Answers], Answers] | None = None,
    on_progress: Callable[[int], None] | None = None,
    expected: Sequence[Mapping[str, Any]] = (),
    **options: Any,
) -> Result:
    """Decide every invoice of `batch` that the ledger does not hold yet, and verify the ledger.

    Args:
        reviewer: Turns review on. It is given the invoices that wait, and returns its answers.
            Those that it leaves out stay paused.
        on_progress: Told, from the workers' threads, how many invoices are recorded.
        expected: Known decisions, each a `source` and a `decision`.
        options: For `build_graph`.
    """
    entries = {invoice.source: entry for entry, invoice in batch.invoices.items()}
    if strangers := [row["source"] for row in expected if row["source"] not in entries]:
        raise CannotRun(f"--expected names {strangers[0]}, which is not in this batch.")
    known = {entries[row["source"]]: row["decision"] for row in expected}
    rules = (options.get("policy"), options.get("reference"), known, reviewer is None)
    thread = hashlib.sha256(repr((list(batch.invoices), rules)).encode()).hexdigest()[:32]
    config: RunnableConfig = {"configurable": {"thread_id": thread}}
    notices = list(batch.notices)

    with exclusive(ledger) as checkpointer:
        if (unfinished := ledger.open_run) != thread:
            # Its start would no longer be true once this run has written to the ledger.
            if unfinished:
                notices.append(
                    "An unfinished run on other input was set aside. Its decisions stand."
                )
            for stale in filter(None, (unfinished, thread)):
                checkpointer.delete_thread(stale)
            ledger.open_run = thread
        recorded = ledger.rows().keys() & batch.invoices.keys()
        if recorded:
            notices.append(
                f"The ledger held {len(recorded)} of these invoices already. Their decisions stand."
            )

        def on_recorded(entry: str) -> None:
            if on_progress and entry not in recorded:
                recorded.add(entry)
                on_progress(len(recorded))

        graph = build_graph(
            ledger,
            lambda _: batch,
            known_decisions=known,
            on_recorded=on_recorded,
            checkpointer=checkpointer,
            **options,
        )

        def advance(given: Any) -> Any:
            # Sync: the start of the verification must be on disk before the first write.
            graph.invoke(given, config, durability="sync")
            return graph.get_state(config)

        state = graph.get_state(config)
        if not state.interrupts:
            state = advance(None if state.created_at else {"ask_for_review": reviewer is not None})
        if state.interrupts and reviewer:
            question = state.interrupts[0].value["review"]
            if answers := reviewer(question):
                if problem := review.problem_with(answers, [row["source"] for row in question]):
                    raise CannotRun(problem)
                state = advance(Command(resume=answers))
        paused = bool(state.interrupts)
        result = _result(batch, ledger, state.values, notices, paused)
        found = [rule for rule, _ in result.findings()]
        for rule in options["policy"].severity if options.get("policy") else ():
            if rule not in found and (close := get_close_matches(rule, found, cutoff=0.9)):
                notices.append(f"The policy sets a severity for {rule}. Is {close[0]} meant?")
        if not paused:
            ledger.open_run = None
            checkpointer.delete_thread(thread)
        return result


def _result(
    batch: Batch, ledger: Ledger, state: Mapping[str, Any], notices: list[str], paused: bool
) -> Result:
    rows, invoices = ledger.rows(), []
    for entry, invoice in batch.invoices.items():
        row, own = rows.get(entry, {}), facts(invoice)
        decided = {name: row.get(name) for name in ("decision", "findings", "decided_by", "review")}
        invoices.append(
            {name: own[name] for name in _SHOWN} | decided | {"findings": decided["findings"] or []}
        )
    failed = [task for task in state["tasks"] if task["status"] == "failed"]
    notices += [
        f"{task['title']} failed: {' '.join(task['result'].split())[:300]}" for task in failed[:5]
    ]
    return Result(Report.from_dict(state["verification"]), invoices, notices, paused)
