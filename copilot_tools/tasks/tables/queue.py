"""The queue as a table, with its waiting plans below."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..._langgraph.interrupts import INTERRUPT_KEY
from ..._state import as_dict
from ...verify.plans.requests import count_of_requests
from ..records import TaskRecord
from ..state import read_queue
from ..view import Queue
from .blocks import Block, Heading, Page, Table
from .plans import plan_blocks

_HEADER = ("Task", "Status", "Failed attempts", "Effects", "Result")
_FEWEST_PLANS_SHOWN = 1000
_PAUSED_INSIDE = (
    "The run waits for approval. If that is in a subgraph, this state is from before it began: "
    "show QueueControl(graph, config).tasks()."
)


def task_table(state: Any, *, limit: int = 50) -> object:
    """The queue as a table, to print or to show in a notebook cell.

    Plans that wait for a person follow the table, with all of their values, grouped by shape.

    Args:
        state: Graph state in either layout, or the list from `QueueControl.tasks`.
        limit: How many tasks are shown. The rest are counted. Of waiting plans, at least 1,000
            of each shape are shown.

    >>> task_table({"tasks_to_process": ["Refund A17"]})
    Task        Status   Failed attempts  Result
    Refund A17  pending  0
    """
    state = {"tasks": state} if isinstance(state, list) else state
    queue = read_queue(state)
    waiting = [task for task in queue.records if _status(task) == "planned"]
    others = [task for task in queue.records if _status(task) != "planned"]
    blocks: list[Block] = [_table(queue, others, limit)] if others or not waiting else []
    pauses = as_dict(state).get(INTERRUPT_KEY, ())
    if not queue.having("current") and any(count_of_requests(pause.value) for pause in pauses):
        blocks.append(Heading(_PAUSED_INSIDE))
    return Page([*blocks, *plan_blocks(waiting, max(limit, _FEWEST_PLANS_SHOWN))])


def _status(task: TaskRecord) -> str:
    """That of a task with a plan is the last event in its log."""
    if task["status"] == "current" and "plan" in task and task.get("log"):
        event = str(task["log"][-1]["event"])
        return event if event in ("planned", "approved", "rejected") else "current"
    return task["status"]


def _table(queue: Queue, tasks: Sequence[TaskRecord], limit: int) -> Table:
    blocked = {task["id"] for task in queue.blocked()}
    twice = {task["id"] for task in queue.double_claimed()}
    rows: list[tuple[str, ...]] = []
    for task in tasks[:limit]:
        status = "blocked" if task["id"] in blocked else _status(task)
        remarks = ", claimed twice" if task["id"] in twice else ""
        remarks += ", sent again" if task.get("resent") else ""
        result = " ".join((task["result"] or "").split())
        rows.append((task["title"], status + remarks, str(task["attempts"]), _calls(task), result))
    if len(tasks) > limit:
        rows.append((f"… and {len(tasks) - limit} more", "", "", "", ""))
    if any(row[3] for row in rows):
        return Table(_HEADER, rows, cuts=True)
    header, *rows = ((*row[:3], row[4]) for row in (_HEADER, *rows))
    return Table(header, rows, cuts=True)


def _calls(task: TaskRecord) -> str:
    """Such as "mail unknown, pay sent". What needs a person comes first, since a cell is cut."""
    calls = sorted(task.get("effects", ()), key=lambda call: call["status"] in ("sent", "held"))
    counts = Counter(f"{call['name']} {call['status']}" for call in calls)
    return ", ".join(text if count == 1 else f"{text} ×{count}" for text, count in counts.items())
