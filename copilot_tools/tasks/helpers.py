"""The queue, for your own nodes, tools and notebooks."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.runnables import ensure_config

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.nodes import caller_position, read_running_state, running_tool_call
from .._state import as_dict, has_sibling_calls
from ..verify.worlds.watch import is_recording
from . import context
from .admission import admit
from .keys import idempotency_key
from .records import FINISHED, Task, TaskRecord, copy_of, create, digest, outcome_of, without
from .state import LIST_KEYS, has_lists, no_task, read_queue
from .transitions import cancel
from .view import Queue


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
    new = [tasks] if isinstance(tasks, str | Mapping) else list(tasks)
    records = new_records(values, queue, new)
    if has_lists(values):
        if not all(isinstance(task, str) for task in new):
            raise SetupError("Plain lists hold only titles. A Task needs TaskState.")
        return {"tasks_to_process": [*queue.lists()["tasks_to_process"], *new]}
    return {"tasks": to_write(values, queue, records)}


def new_records(values: Mapping[str, Any], queue: Queue, tasks: list[Any]) -> list[TaskRecord]:
    """Records for tasks that the running node or tool adds."""
    config = ensure_config()
    return create(
        queue.records, tasks, digest(context.origin(values, config), caller_position(config))
    )


def to_write(
    values: Mapping[str, Any], queue: Queue, records: list[TaskRecord]
) -> list[TaskRecord]:
    """What to write to `tasks`, so that these new records join the queue."""
    context.refuse_shallow(checkpointer_of(ensure_config()))
    is_beside = has_sibling_calls(values, running_tool_call())
    admitted = records
    if not queue.assigned:  # a worker sees only its own task, so its additions are checked later
        admitted = admit(queue.records, records, may_wait=is_beside)
        context.announce(admitted)
    if not is_beside:
        return admitted
    # A call cannot see the tasks that those beside it add, so the reducer puts them in order.
    return [task if task["revision"] else {**task, "unplaced": True} for task in admitted]


def cancel_tasks(state: Any, ids: Iterable[str], reason: str = "") -> dict[str, Any]:
    """Make the state update that cancels open tasks. Return it from a node, or in a `Command`.

    A cancelled task is no failure, but its `changes` must not have been made. What depends on it
    is blocked. It raises `ValueError` for a name that is not that of one open task.

    Args:
        state: The state that the node or tool was given.
        ids: The tasks' ids, or titles that are unique.
        reason: Why they are cancelled. It becomes their result.

    >>> state = {"tasks_to_process": ["Refund A17", "Refund B02"]}
    >>> cancel_tasks(state, ["Refund B02"], "The customer keeps it.")
    {'tasks_to_process': ['Refund A17']}
    """
    queue = read_queue(state)
    names = [ids] if isinstance(ids, str) else ids
    tasks = {task["id"]: task for task in (_open_task(queue, name) for name in names)}
    cancelled = []
    for order, task in enumerate(tasks.values(), queue.next_order):
        ended = cancel(task, reason or "It was cancelled.", order)
        if is_recording(task.get("baseline", "")):  # so that the middleware can undo its writes
            ended["baseline"] = task["baseline"]
        cancelled.append(ended)
    was_current = queue.current and queue.current["id"] in tasks
    update: dict[str, Any] = {"current_task": no_task(state)} if was_current else {}
    if has_lists(as_dict(state)):
        pending = queue.with_changes(cancelled).lists()["tasks_to_process"]
        return update | {"tasks_to_process": pending}
    context.announce(cancelled)
    return update | {"tasks": cancelled}


def _open_task(queue: Queue, name: str) -> TaskRecord:
    if not isinstance(name, str):
        raise TypeError(f"A task is named by its id or its title, not by {name!r}.")
    found = queue.named(name)
    if len(found) != 1:
        problem = "is the title of several tasks; use an id" if found else "is not a task"
        raise ValueError(f"{name!r} {problem}.")
    if found[0]["status"] in FINISHED:
        raise ValueError(
            f"Only an open task can be cancelled, and {name!r} is {found[0]['status']}."
        )
    return found[0]


def get_current_task(state: Any = None) -> TaskRecord:
    """A copy of the current task's record, with its `data`, `inputs` and `idempotency_key`.

    The key is the same on every retry and resume of this task, and no other task or job has it.
    It raises `LookupError` if no task is current.

    Args:
        state: The state that the node, tool or worker was given. It can be left out in a worker, a
            tool or an effect under `task_workers`, `TaskQueueMiddleware` or `with_verification`.

    >>> from copilot_tools import Task, task_workers
    >>> def refund(state):
    ...     return f"Refunded {get_current_task()['data']}."
    >>> task_workers(refund).invoke({"tasks": [Task("Refund", data="A17")]})["tasks"][0]["result"]
    'Refunded A17.'
    """
    # A plain agent's state has no queue.
    if state is None or as_dict(state).keys().isdisjoint(("tasks", *LIST_KEYS)):
        if running := context.running_task.get():
            return copy_of(running)
        state = read_running_state(("tasks", "messages", *LIST_KEYS))
    queue = read_queue(state)
    if queue.current is None:
        raise LookupError("There is no current task. Take one with get_next.")
    return as_running(queue.current, queue)


def as_running(task: TaskRecord, queue: Queue) -> TaskRecord:
    """A copy of the task for the user's code, with its `inputs` and its `idempotency_key`."""
    if needs := task.get("depends_on"):
        task = {
            **task,
            "inputs": {t["id"]: outcome_of(t) for t in queue.records if t["id"] in needs},
        }
    return {**copy_of(without(task, "held")), "idempotency_key": idempotency_key(task)}
