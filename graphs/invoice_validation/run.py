"""Run a batch against a ledger: start it, or go on from its checkpoint."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from copilot_tools import Report

from .errors import CannotRun
from .graph import build_graph
from .identity import with_ledger_entries
from .ledger import Ledger
from .readers import Batch
from .result import Result, conclude
from .review import Reviewer
from .storage import exclusive


def validate(
    batch: Batch,
    ledger: Ledger,
    *,
    reviewer: Reviewer | None = None,
    on_progress: Callable[[int], None] | None = None,
    expected: Sequence[Mapping[str, Any]] = (),
    **options: Any,
) -> Result:
    """Decide every invoice of `batch` that the ledger does not hold yet, and verify the ledger.

    Args:
        reviewer: It is given the invoices that wait for review, and returns its answers.
        on_progress: Told, from the workers' threads, how many invoices are recorded.
        expected: Known decisions, each a `source` and a `decision`.
        options: For `build_graph`.
    """
    with exclusive(ledger) as saver:
        invoices = with_ledger_entries(batch.invoices.values(), before := ledger.rows())
        entries = {invoice.source: entry for entry, invoice in invoices.items()}
        if strangers := [row["source"] for row in expected if row["source"] not in entries]:
            raise CannotRun(f"--expected names {strangers[0]}, which is not in this batch.")
        options["known_decisions"] = {entries[row["source"]]: row["decision"] for row in expected}
        recorded = invoices.keys() & before.keys()

        def on_recorded(entry: str) -> None:
            recorded.add(entry)
            if on_progress:
                on_progress(len(recorded))

        rules = [options.get(name) for name in ("policy", "reference", "known_decisions")]
        job = hashlib.sha256(repr((entries, rules, not options.get("worker"))).encode()).hexdigest()
        if not (thread := ledger.open_run or "").startswith(job):  # other input's decisions stand
            saver.delete_thread(thread)
            ledger.open_run = thread = f"{job}-{uuid4().hex[:16]}"
        config: Any = {"configurable": {"thread_id": thread}}
        graph = build_graph(
            ledger, lambda _: batch, on_recorded=on_recorded, checkpointer=saver, **options
        )
        state = graph.invoke(None if saver.get_tuple(config) else {"paths": []}, config)
        failed = [task for task in state["tasks"] if task["status"] == "failed"][:5]
        notices = [f"{t['title']} failed: {' '.join(t['result'].split())[:300]}" for t in failed]
        report = Report.from_dict(state["verification"])
        notices = notices + batch.notices
        result = conclude(ledger, invoices, report, notices + batch.columns, reviewer)
        saver.delete_thread(thread)
        return result
