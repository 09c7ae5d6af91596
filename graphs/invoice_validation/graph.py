"""The graph: load every invoice as a task, work the queue, verify the ledger, then review."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, NotRequired

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from copilot_tools import (
    Report,
    TaskRecord,
    TaskState,
    VerificationState,
    add_tasks,
    task_workers,
    verification_node,
)
from copilot_tools.verify import SqlWorld

from . import job, review
from .errors import LedgerUnavailable
from .invoice import Decision, money
from .ledger import Ledger
from .policy import Policy
from .readers import Batch
from .reference import Reference
from .storage import CHECKPOINT_TABLES
from .workers import RulesWorker


class InvoiceState(TaskState, VerificationState):
    paths: NotRequired[list[str]]
    entries: NotRequired[dict[str, dict[str, Any]]]
    """The number and total that each ledger entry of this batch must have."""
    ask_for_review: NotRequired[bool]
    reviews: NotRequired[list[dict[str, str]]]


def build_graph(
    ledger: Ledger,
    read: Callable[[list[str]], Batch],
    *,
    policy: Policy | None = None,
    reference: Reference | None = None,
    worker: Callable[[TaskState], Any] | None = None,
    concurrency: int = 1,
    executor: Executor | None = None,
    known_decisions: Mapping[str, Decision] | None = None,
    on_recorded: Callable[[str], None] = lambda entry: None,
    checkpointer: Checkpointer = None,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """`read` turns the input's `paths` into a batch. `known_decisions` is keyed by entry."""
    policy, reference = policy or Policy(), reference or Reference()
    world = SqlWorld(ledger.engine, exclude=CHECKPOINT_TABLES)

    def load(state: InvoiceState) -> dict[str, Any]:
        ledger.prepare()
        invoices = read(state.get("paths", [])).invoices
        tasks = job.plan(invoices, ledger, policy, reference, official=worker is not None)
        entries = {e: {"number": i.number, "total": money(i.total)} for e, i in invoices.items()}
        return {**add_tasks(state, tasks), "entries": entries}

    def is_recorded(task: TaskRecord) -> Report:
        report = job.check_recorded(ledger, task)
        if report.passed:
            on_recorded(task["id"])
        return report

    def changes(state: InvoiceState) -> dict[str, Any]:
        return job.expected_changes(state["tasks"], state["entries"], known_decisions or {})

    def needs_review(state: InvoiceState) -> str:
        wanted = state.get("ask_for_review") and (state["verification"] or {})["passed"]
        return "ask" if wanted and review.waiting(ledger, state["entries"]) else END

    # Two nodes, so that the answers are in a checkpoint before the ledger changes.
    def ask(state: InvoiceState) -> dict[str, Any]:
        return {"reviews": review.ask(review.waiting(ledger, state["entries"]))}

    def record_reviews(state: InvoiceState) -> dict[str, Any]:
        report = review.record(state["reviews"], ledger, world)
        return {} if report.passed else {"verification": report.to_dict()}

    workers = task_workers(
        worker or RulesWorker(ledger, policy),
        concurrency=concurrency,
        check=is_recorded,
        stop_on=(LedgerUnavailable,),
        executor=executor,
    )
    verify = verification_node(world=world, changes=changes)

    builder = StateGraph(InvoiceState)
    builder.add_node(load).add_node("start", verify.start).add_node("workers", workers)
    builder.add_node("verify", verify).add_node(ask).add_node(record_reviews)
    builder.add_edge(START, "load").add_edge("load", "start").add_edge("start", "workers")
    builder.add_edge("workers", "verify").add_edge("ask", "record_reviews")
    for node in ("verify", "record_reviews"):
        builder.add_conditional_edges(node, needs_review, ["ask", END])
    return builder.compile(checkpointer, name="invoice_validation")
