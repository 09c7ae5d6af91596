"""The queue in the shape of LangChain's `write_todos`, for front ends that show that."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, TypeAlias, get_args

from .._text import plural
from .records import FAILED, TaskRecord

MIRROR = "a mirror of the queue"
Todos: TypeAlias = Annotated[list[dict[str, str]], MIRROR]
MOST_TODOS = 200
"""The list is stored whole each time that it changes, so a long queue is cut down."""
_STATUSES = {"current": "in_progress", "done": "completed"}
_SHOWN_FIRST = ("current", *FAILED, "pending", "done")


def is_mirror(hint: Any) -> bool:
    """Whether a key of a state has the type `Todos`."""
    return hint is MIRROR or any(map(is_mirror, get_args(hint)))


def as_todos(records: Iterable[TaskRecord], starting: Collection[str] = ()) -> list[dict[str, str]]:
    """One item for each task. There is no status for a failed one, so its text says that."""
    tasks = [("current" if task["id"] in starting else task["status"], task) for task in records]
    left_out = []
    if len(tasks) > MOST_TODOS:
        tasks.sort(key=lambda pair: _SHOWN_FIRST.index(pair[0]))
        left_out = [status for status, _ in tasks[MOST_TODOS:]]
        tasks = tasks[:MOST_TODOS]
        tasks.sort(key=lambda pair: pair[1]["position"])
    todos = [
        {
            "content": task["title"] + (f" ({status})" if status in FAILED else ""),
            "status": _STATUSES.get(status, "pending"),
        }
        for status, task in tasks
    ]
    if left_out:
        done = left_out.count("done")
        content = f"… and {plural(len(left_out), 'more task')}, {done} of them done"
        todos.append(
            {"content": content, "status": "completed" if done == len(left_out) else "pending"}
        )
    return todos
