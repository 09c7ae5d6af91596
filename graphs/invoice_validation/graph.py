"""The graph: load the invoices as tasks, work them on the ledger, review, and hand them over."""

from collections.abc import Callable, Mapping
from typing import Any, NotRequired
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Checkpointer, Overwrite
from typing_extensions import TypedDict

from copilot_tools import (
    TaskQueue,
    TaskState,
    VerificationState,
    add_tasks,
    task_workers,
    with_verification,
)
from copilot_tools.verify import Allow

from . import job, loading, migrations, review
from .errors import LedgerUnavailable
from .invoice import Decision
from .ledger import Ledger
from .locking import with_lock
from .policy import Policy
from .readers import Batch, read_invoices
from .reference import Reference
from .result import listed
from .workers import ModelWorker, RulesWorker


class InvoiceInput(TypedDict, total=False):
    """It has no `tasks`, so the tasks of a graph around this one are left alone."""

    paths: list[str]
    ask_for_review: bool


class InvoiceOutput(TypedDict, total=False):
    invoices: list[dict[str, Any]]
    """Each invoice, as a row of `--json`. Its `action` is `pay` in one batch, and never again."""
    notices: list[str]
    entries: dict[str, dict[str, Any]]
    verification: dict[str, Any] | None
    tasks: TaskQueue


class InvoiceState(TaskState, VerificationState):
    """The graph's state. A graph that has this one as a node can use it too."""

    paths: NotRequired[list[str]]
    ask_for_review: NotRequired[bool]
    invoices: NotRequired[list[dict[str, Any]]]
    notices: NotRequired[list[str]]
    entries: NotRequired[dict[str, dict[str, Any]]]
    """What the batch says of each of its invoices, by its entry in the ledger."""
    reviews: NotRequired[list[dict[str, str]]]
    batch: NotRequired[str]
    """The id under which this batch writes, and is handed what to pay."""
    last_writer: NotRequired[str | None]
    other_rows: NotRequired[int]
    """These two say how the ledger stood when the batch was loaded."""


def build_graph(
    ledger: Ledger,
    read: Callable[[Any], Batch] = read_invoices,
    *,
    policy: Policy | None = None,
    reference: Reference | None = None,
    model: BaseChatModel | str | None = None,
    worker: Callable[[TaskState], Any] | None = None,
    known_decisions: Mapping[str, Decision] | None = None,
    on_recorded: Callable[[str], None] = lambda entry: None,
    checkpointer: Checkpointer = None,
    caller_has_ledger: bool = False,
    **options: Any,
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """Build the graph. Its input is `{"paths": [...]}`, and its output has the `invoices`.

    Args:
        read: Turns the input's `paths` into a batch.
        model: A chat model that looks at each invoice. It may be stricter than the checks.
        worker: Instead, a worker of your own, which records each invoice in the ledger.
        known_decisions: By source, decisions that the verification must find.
        caller_has_ledger: The caller has locked and prepared the ledger, and does the handing over.
        options: For `task_workers`.
    """
    if model and worker:
        raise ValueError("Give build_graph a model or a worker, and not both.")
    policy = policy or Policy()
    worker = ModelWorker(ledger, policy, model) if model else worker

    def load(state: InvoiceState) -> dict[str, Any]:
        if not caller_has_ledger:
            ledger.prepare()
        batch = read(state.get("paths", []))
        loaded = loading.load(batch, ledger, policy, reference or Reference())
        if loaded.revised:
            ledger.begin_writing("news")
            ledger.record_all(loaded.revised, "rules")
        for entry in loaded.invoices.keys() - loaded.contexts.keys():
            on_recorded(entry)
        tasks = list(job.plan(loaded.invoices, loaded.contexts, policy, trusted=worker is None))
        return {
            # What an earlier batch left open on this thread was planned for an earlier ledger.
            "tasks": Overwrite(add_tasks({"tasks": []}, tasks).get("tasks", [])),
            "verification_start": {},
            "verification": None,
            "invoices": [],
            "notices": loaded.notices + batch.notices + batch.columns,
            "entries": loaded.entries(),
            "batch": uuid4().hex,
            "last_writer": ledger.last_writer,
            "other_rows": ledger.count() - len(loaded.invoices) + len(loaded.contexts),
        }

    verified = _verified_workers(ledger, policy, worker, on_recorded, options)

    def work(state: InvoiceState) -> Any:
        if migrations.is_from_earlier_release(state) or not _is_still_true(state, ledger):
            return {"verification": None}
        ledger.begin_writing(state["batch"])

        def confirm(result: dict[str, Any]) -> dict[str, Any]:
            """The journal sees only this run's writes, so the batch's rows are also read back."""
            if not result["verification"]["passed"]:
                return result
            report = ledger.confirm(state["entries"], known_decisions or {}, state["other_rows"])
            return result if report.passed else result | {"verification": report.to_dict()}

        return verified | RunnableLambda(confirm)

    def next_step(state: InvoiceState) -> str:
        if not (report := state.get("verification")):
            return "load"
        wanted = state.get("ask_for_review") and report["passed"]
        return "ask" if wanted and review.waiting(ledger, state["entries"]) else "hand_over"

    # Two nodes, so that the answers are in a checkpoint before the ledger changes.
    def ask(state: InvoiceState) -> dict[str, Any]:
        return {"reviews": review.ask(ledger, state["entries"])}

    def record_reviews(state: InvoiceState) -> dict[str, Any]:
        _, notices = review.record(ledger, state["reviews"])
        return {"notices": notices + state.get("notices", [])}

    def hand_over(state: InvoiceState) -> dict[str, Any]:
        if caller_has_ledger:
            return {}
        to_pay = set[str]()
        if (state["verification"] or {})["passed"]:
            ledger.begin_writing("handover")
            to_pay = ledger.hand_over(state["entries"], state.get("batch") or uuid4().hex)
            ledger.count_run()
        return {"invoices": listed(ledger, state["entries"], to_pay)}

    def locked(node: Callable[[Any], Any]) -> Runnable[Any, Any]:
        return RunnableLambda(node) if caller_has_ledger else with_lock(ledger, node)

    builder = StateGraph(InvoiceState, input_schema=InvoiceInput, output_schema=InvoiceOutput)
    builder.add_node("load", locked(load)).add_node("workers", locked(work)).add_node(ask)
    builder.add_node("record_reviews", locked(record_reviews))
    builder.add_node("hand_over", locked(hand_over))
    migrations.add_earlier_nodes(builder)
    builder.add_edge(START, "load").add_edge("load", "workers").add_edge("ask", "record_reviews")
    for node in ("workers", "record_reviews"):
        builder.add_conditional_edges(node, next_step, ["load", "ask", "hand_over"])
    return builder.add_edge("hand_over", END).compile(checkpointer, name="invoice_validation")


def _is_still_true(state: InvoiceState, ledger: Ledger) -> bool:
    """Whether no other batch has written since this one was loaded, also across a crash."""
    writer = ledger.last_writer
    return writer == state["last_writer"] or (writer or "").startswith(state["batch"])


def _verified_workers(
    ledger: Ledger,
    policy: Policy,
    worker: Callable[[TaskState], Any] | None,
    on_recorded: Callable[[str], None],
    options: Mapping[str, Any],
) -> CompiledStateGraph[Any, Any, Any, Any]:
    def count(task: Mapping[str, Any]) -> None:
        for entry in task["data"]:
            on_recorded(entry)

    defaults: dict[str, Any] = {
        "check": count,
        "stop_on": (LedgerUnavailable,),
        # Our two workers write only to the ledger. For one of your own, that is yours to say.
        "repeatable": worker is None or isinstance(worker, RulesWorker | ModelWorker),
        # A worker on another machine cannot join a transaction here.
        "atomic": options.get("executor") is None,
    }
    chosen = worker or RulesWorker(ledger, policy)
    workers = task_workers(chosen, world=ledger.journal, **(defaults | dict(options)))
    # Each task's own rules name its rows. The run also answers for those of one that broke off.
    rules = [Allow("decisions.*", ops="insert")]
    return with_verification(workers, world=ledger.journal, rules=rules)
