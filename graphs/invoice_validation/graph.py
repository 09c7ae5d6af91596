"""The graph: load the invoices as tasks, work them on the ledger's journal, and then review."""

from collections.abc import Callable, Mapping
from typing import Any, NotRequired

from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer

from copilot_tools import TaskState, VerificationState, add_tasks, task_workers, with_verification

from . import job, migrations, review
from .context import build_contexts
from .errors import LedgerUnavailable
from .identity import with_ledger_entries
from .invoice import Decision, money
from .ledger import Ledger
from .policy import Policy
from .readers import Batch
from .reference import Reference
from .workers import ModelWorker, RulesWorker


class InvoiceState(TaskState, VerificationState):
    paths: NotRequired[list[str]]
    entries: NotRequired[dict[str, dict[str, Any]]]
    """The `source` and the `total` of each invoice in this batch, by its entry in the ledger."""
    other_rows: NotRequired[int]
    ask_for_review: NotRequired[bool]
    reviews: NotRequired[list[dict[str, str]]]


def build_graph(
    ledger: Ledger,
    read: Callable[[list[str]], Batch],
    *,
    policy: Policy | None = None,
    reference: Reference | None = None,
    worker: Callable[[TaskState], Any] | None = None,
    known_decisions: Mapping[str, Decision] | None = None,
    on_recorded: Callable[[str], None] = lambda entry: None,
    checkpointer: Checkpointer = None,
    **options: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """`read` turns the input's `paths` into a batch. `options` are for `task_workers`."""
    policy = policy or Policy()
    known = known_decisions or {}
    journal = ledger.journal

    def load(state: InvoiceState) -> dict[str, Any]:
        ledger.prepare()
        batch = read(state.get("paths", []))
        rows = ledger.rows()
        invoices = with_ledger_entries(batch.invoices.values(), rows)
        contexts = build_contexts(invoices, rows, reference or Reference())
        tasks = list(job.plan(invoices, contexts, policy, trusted=worker is None))
        entries = {e: {"source": i.source, "total": money(i.total)} for e, i in invoices.items()}
        return {
            **add_tasks(state, tasks),
            "entries": entries,
            "other_rows": len(rows.keys() - entries),
        }

    def count(task: Mapping[str, Any]) -> None:
        for entry in task["data"]:
            on_recorded(entry)

    def confirm(state: InvoiceState) -> dict[str, Any]:
        """The journal sees only this run's writes, so the batch's rows are also read back."""
        report = ledger.confirm(state["entries"], known, state["other_rows"])
        return {} if report.passed else {"verification": report.to_dict()}

    def after_workers(state: InvoiceState) -> str:
        if migrations.is_from_version_1(state):
            return "load"
        return "confirm" if (state["verification"] or {})["passed"] else END

    def needs_review(state: InvoiceState) -> str:
        wanted = state.get("ask_for_review") and (state["verification"] or {})["passed"]
        return "ask" if wanted and review.waiting(ledger, state["entries"]) else END

    # Two nodes, so that the answers are in a checkpoint before the ledger changes.
    def ask(state: InvoiceState) -> dict[str, Any]:
        return {"reviews": review.ask(ledger, state["entries"])}

    # Our two workers write only to the ledger. For one of your own, `repeatable` is yours to say.
    is_ours = worker is None or isinstance(worker, RulesWorker | ModelWorker)
    options = {"check": count, "stop_on": (LedgerUnavailable,), "repeatable": is_ours, **options}
    # A worker on another machine cannot join a transaction here.
    options.setdefault("atomic", options.get("executor") is None)
    workers = task_workers(worker or RulesWorker(ledger, policy), world=journal, **options)
    builder = StateGraph(InvoiceState).add_node(load).add_node(confirm).add_node(ask)
    verified = with_verification(workers, world=journal)
    builder.add_node("workers", migrations.unless_from_version_1(verified))
    migrations.add_nodes_of_version_1(builder)
    builder.add_node("record_reviews", lambda state: ledger.record_reviews(state["reviews"]))
    builder.add_edge(START, "load").add_edge("load", "workers").add_edge("ask", "record_reviews")
    builder.add_conditional_edges("workers", after_workers, ["confirm", "load", END])
    for node in ("confirm", "record_reviews"):
        builder.add_conditional_edges(node, needs_review, ["ask", END])
    return builder.compile(checkpointer, name="invoice_validation")
