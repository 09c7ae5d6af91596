"""The queue, for your own nodes, tools and notebooks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import ensure_config

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.nodes import caller_position
from .._state import as_dict
from .._text import html_table, printable, shorten
from . import context
from .keys import idempotency_key
from .records import Task, TaskRecord, admit, copy_of, create, digest, outcome_of
from .state import has_lists, read_queue

_HEADER = ("Task", "Status", "Failed attempts", "Result")


def add_tasks(state: Any, tasks: Iterable[str | Task]) -> dict[str, Any]:
    """Make the state update that appends tasks to the queue. Return it from a node.

    Args:
        state: The state that the node was given.
        tasks: Titles or `Task`s.

    >>> from langgraph.graph import StateGraph
    >>> from copilot_tools import TaskState, task_lists
    >>> def plan(state):
    ...     return add_tasks(state, ["Refund A17", "Call the bank"])
    >>> graph = StateGraph(TaskState).add_node(plan).set_entry_point("plan").compile()
    >>> task_lists(graph.invoke({"messages": "Plan."}))["tasks_to_process"]
    ['Refund A17', 'Call the bank']
    """
    values = as_dict(state)
    queue = read_queue(state)
    config = ensure_config()
    source = digest(context.origin(values, config), caller_position(config))
    new = [tasks] if isinstance(tasks, str | Mapping) else list(tasks)
    records = create(queue.records, new, source)
    if has_lists(values):
        if not all(isinstance(task, str) for task in new):
            raise SetupError("Plain lists hold only titles. A Task needs TaskState.")
        return {"tasks_to_process": [*queue.lists()["tasks_to_process"], *new]}
    context.refuse_shallow(checkpointer_of(config))
    if not queue.assigned:  # a worker sees only its own task, so its additions are checked later
        records = admit(queue.records, records)
        context.announce(records)
    return {"tasks": records}


def get_current_task(state: Any) -> TaskRecord:
    """A copy of the current task's record, with its `data`, `inputs` and `idempotency_key`.

    The key is the same on every retry and resume of this task, and no other task or job has it.
    It raises `LookupError` if no task is current.

    Args:
        state: The state that the node, tool or worker was given.

    >>> from copilot_tools import Task, task_workers
    >>> def refund(state):
    ...     return f"Refunded {get_current_task(state)['data']}."
    >>> task_workers(refund).invoke({"tasks": [Task("Refund", data="A17")]})["tasks"][0]["result"]
    'Refunded A17.'
    """
    queue = read_queue(state)
    task = queue.current
    if task is None:
        raise LookupError("There is no current task. Take one with get_next.")
    if needs := task.get("depends_on"):
        task = {
            **task,
            "inputs": {t["id"]: outcome_of(t) for t in queue.records if t["id"] in needs},
        }
    return {**copy_of(task), "idempotency_key": idempotency_key(task)}


@dataclass(frozen=True, repr=False)
class _Table:
    rows: list[tuple[str, ...]]

    def __repr__(self) -> str:
        lines = [[printable(shorten(cell, 48)) for cell in row] for row in (_HEADER, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return html_table(_HEADER, ([shorten(cell, 200) for cell in row] for row in self.rows))


def task_table(state: Any, *, limit: int = 50) -> object:
    """The queue as a table, to print or to show in a notebook cell.

    Args:
        state: Graph state in either layout.
        limit: How many tasks are shown. The rest are counted.

    >>> task_table({"tasks_to_process": ["Refund A17"]})
    Task        Status   Failed attempts  Result
    Refund A17  pending  0
    """
    queue = read_queue(state)
    blocked = {task["id"] for task in queue.blocked()}
    twice = {task["id"] for task in queue.double_claimed()}
    rows: list[tuple[str, ...]] = []
    for task in queue.records[:limit]:
        status = "blocked" if task["id"] in blocked else task["status"]
        claims = ", claimed twice" if task["id"] in twice else ""
        result = " ".join((task["result"] or "").split())
        rows.append((task["title"], status + claims, str(task["attempts"]), result))
    if len(queue.records) > limit:
        rows.append((f"… and {len(queue.records) - limit} more", "", "", ""))
    return _Table(rows)
