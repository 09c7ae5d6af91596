"""Run a batch against a ledger, or only its review, and hand over what is to be paid."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias
from uuid import uuid4

from copilot_tools import Report

from . import migrations
from .errors import CannotRun
from .graph import build_graph
from .ledger import Ledger
from .readers import Batch
from .result import Result, listed
from .review import Entries, Reviewer, settle, waiting
from .storage import exclusive

Output: TypeAlias = Callable[[Result], Callable[[], None]]
"""It prepares the result's output, and gives the function that sends it or else raises."""


def validate(
    batch: Batch,
    ledger: Ledger,
    *,
    reviewer: Reviewer | None = None,
    on_progress: Callable[[int], None] | None = None,
    expected: Sequence[Mapping[str, Any]] = (),
    output: Output | None = None,
    **options: Any,
) -> Result:
    """Decide every invoice of `batch` that the ledger does not hold yet, and verify the ledger.

    Args:
        reviewer: It is given the invoices that wait for review, and returns its answers.
        on_progress: Told, from the workers' threads, how many invoices are recorded.
        expected: Known decisions, each a `source` and a `decision`.
        output: If it raises, the next run lists the same invoices as to pay.
        options: For `build_graph`.
    """
    sources = {invoice.source for invoice in batch.invoices.values()}
    if strangers := [row["source"] for row in expected if row["source"] not in sources]:
        raise CannotRun(f"--expected names {strangers[0]}, which is not in this batch.")
    options["known_decisions"] = {row["source"]: row["decision"] for row in expected}
    recorded = set[str]()

    def on_recorded(entry: str) -> None:
        recorded.add(entry)
        if on_progress:
            on_progress(len(recorded))

    with exclusive(ledger) as saver:
        job = _job_of(batch, options)
        if not (thread := ledger.open_run or "").startswith(job):  # other input's decisions stand
            migrations.take_back_unfinished(ledger, saver, thread)
            saver.delete_thread(thread)
            ledger.open_run = thread = f"{job}-{uuid4().hex[:16]}"
        config: Any = {"configurable": {"thread_id": thread}}
        options |= {"on_recorded": on_recorded, "checkpointer": saver, "caller_has_ledger": True}
        graph = build_graph(ledger, lambda _: batch, **options)
        state = graph.invoke(None if saver.get_tuple(config) else {"paths": []}, config)
        failed = [task for task in state["tasks"] if task["status"] == "failed"][:5]
        notices = [f"{t['title']} failed: {' '.join(t['result'].split())[:300]}" for t in failed]
        report = Report.from_dict(state["verification"])
        ledger.open_run = None
        saver.delete_thread(thread)
        if report.passed:
            ledger.count_run()
        return _conclude(
            ledger, state["entries"], report, notices + state["notices"], reviewer, output
        )


def review_only(ledger: Ledger, reviewer: Reviewer | None, output: Output | None = None) -> Result:
    """List all that waits in the ledger, and take the reviewer's answers."""
    with exclusive(ledger):
        rows = ledger.rows()
        report = ledger.confirm(rows, {}, ledger.count() - len(rows))
        entries = waiting(ledger)
        if reviewer:  # only then does anyone look for something to pay in the result
            entries |= ledger.rows_of(ledger.not_handed_over())
        return _conclude(ledger, entries, report, [], reviewer, output)


def _job_of(batch: Batch, options: Mapping[str, Any]) -> str:
    """A run goes on from a checkpoint only with the same input and the same rules."""
    rules = [options.get(name) for name in ("policy", "reference", "known_decisions")]
    has_worker = bool(options.get("worker") or options.get("model"))
    job = hashlib.sha256(repr((rules, has_worker)).encode())
    for document in (*batch.invoices.values(), *batch.payments):
        job.update(document.model_dump_json(exclude_defaults=True).encode())
    return job.hexdigest()


def _conclude(
    ledger: Ledger,
    entries: Entries,
    report: Report,
    notices: list[str],
    reviewer: Reviewer | None,
    output: Output | None,
) -> Result:
    unapplied: list[str] = []
    if reviewer and report.passed:
        answered, unapplied = settle(ledger, entries, reviewer)
        entries = {**entries, **{e: row for e, row in answered.items() if e not in entries}}
    unsent = ledger.not_handed_over()
    to_pay = unsent & entries.keys() if report.passed else set()
    invoices = listed(ledger, entries, to_pay)
    if earlier := sum(invoice["action"] == "approved earlier" for invoice in invoices):
        notices = [f"Earlier runs approved {earlier} of these. Never pay twice.", *notices]
    if left := len(unsent - entries.keys()):
        advice = "Run their files again, or use --review with no files."
        notices = [
            f"A run that did not finish approved {left} more, not listed here. {advice}",
            *notices,
        ]
    paused = bool(reviewer) and any(invoice["action"] == "hold" for invoice in invoices)
    result = Result(report, invoices, unapplied + notices, paused)

    # The ledger goes first: to be told twice to pay is worse than to be told "approved earlier".
    send = output(result) if output else lambda: None
    handover = uuid4().hex
    if to_pay:
        ledger.begin_writing("handover")
        ledger.hand_over(to_pay, handover)
    try:
        send()
    except (Exception, SystemExit):  # `rich` exits if its pipe is closed
        ledger.take_back(handover, to_pay)
        raise
    return result
