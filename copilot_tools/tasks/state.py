"""The two state layouts, and reading a queue from either."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, Literal, NotRequired, Required, TypeAlias

from langchain_core.messages import AnyMessage
from langgraph.channels import EphemeralValue
from langgraph.graph import add_messages
from pydantic import BaseModel, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from .._channels import stored_as_writes
from .._state import as_dict
from .checks import SetupError
from .queue import Queue, TaskLists
from .records import RECORD_VERSION, TaskRecord, check_version, is_record, reduce_tasks

LIST_KEYS = ("tasks_to_process", "current_task", "done_tasks", "failed_tasks")


def _latest(_: Any, new: Any) -> Any:
    return new


TaskQueue: TypeAlias = Annotated[list[Any], stored_as_writes(reduce_tasks)]
"""The type of `tasks`, for a dataclass or pydantic state: `tasks: TaskQueue = []`."""

CurrentTask: TypeAlias = Annotated[str | None, _latest]
"""The type of `current_task`, for such a state: `current_task: CurrentTask = None`."""

# With a reducer a list starts as [], which is how the tool can see that the state declares it.
_Titles: TypeAlias = Annotated[list[str], _latest]


class _AgentKeys(TypedDict):
    """What `create_agent` and `create_supervisor` look for in a state."""

    messages: Required[Annotated[list[AnyMessage], add_messages]]
    jump_to: NotRequired[
        Annotated[Literal["tools", "model", "end"] | None, EphemeralValue(Any, guard=False)]
    ]
    structured_response: NotRequired[Any]
    remaining_steps: NotRequired[int]


class TaskState(_AgentKeys):
    """Graph state with a queue that survives subgraphs, handoffs and parallel branches.

    `tasks` takes titles or `Task`s as input, and holds one `TaskRecord` for each.

    >>> class State(TaskState):
    ...     customer: str
    """

    tasks: NotRequired[TaskQueue]
    current_task: NotRequired[CurrentTask]


class TaskListState(_AgentKeys):
    """Graph state with the queue as plain lists of titles: the simplest layout, for one agent.

    >>> state: TaskListState = {"messages": [], "tasks_to_process": ["Refund A17"]}
    """

    tasks_to_process: NotRequired[_Titles]
    current_task: NotRequired[CurrentTask]
    done_tasks: NotRequired[_Titles]
    failed_tasks: NotRequired[_Titles]


def missing_keys(problem: str) -> SetupError:
    return SetupError(
        f"{problem} Build this graph, and any graph around it, with `state_schema=TaskState` (or "
        "`tasks: TaskQueue` and `current_task: CurrentTask`), or declare the plain lists "
        "`tasks_to_process`, `current_task` and `done_tasks`."
    )


def has_lists(values: Mapping[str, Any]) -> bool:
    return "tasks_to_process" in values or "done_tasks" in values


def uses_records(values: Mapping[str, Any]) -> bool:
    return "tasks" in values and not has_lists(values)


def holds_records(tasks: Any) -> bool:
    return isinstance(tasks, list) and all(map(is_record, tasks[:1] + tasks[-1:]))


def read_queue(state: Any) -> Queue:
    values = as_dict(state)
    current = values.get("current_task") or None
    if not uses_records(values):
        return Queue(_from_lists(values, current), current)
    records = values["tasks"] or []
    if not holds_records(records):
        raise missing_keys("`tasks` does not hold task records, so it lacks the queue's reducer.")
    if records:
        check_version(max(records, key=itemgetter("version")))
    return Queue(records, current)


def _from_lists(values: Mapping[str, Any], current: str | None) -> list[TaskRecord]:
    def listed(key: str) -> Sequence[str]:
        titles = values.get(key) or []
        if isinstance(titles, str) or not all(isinstance(title, str) for title in titles):
            raise SetupError(f"`{key}` must be a list of titles. A Task needs TaskState.")
        return titles

    groups: Iterable[tuple[Any, Sequence[str]]] = [
        ("done", listed("done_tasks")),
        ("failed", listed("failed_tasks")),
        ("current", [current] if current else []),
        ("pending", listed("tasks_to_process")),
    ]
    return [
        {
            "version": RECORD_VERSION,
            "id": str(position),
            "title": title,
            "status": status,
            "position": position,
            "revision": 0,
            "attempts": 0,
            "result": None,
        }
        for position, (status, title) in enumerate((s, t) for s, titles in groups for t in titles)
    ]


def no_task(state: Any) -> str | None:
    """What `current_task` holds when there is none: "" if the state's model refuses `None`."""
    if isinstance(state, BaseModel) and (field := type(state).model_fields.get("current_task")):
        try:
            TypeAdapter[Any](field.annotation or Any).validate_python(None)
        except ValidationError:
            return ""
    return None


def task_lists(state: Any) -> TaskLists:
    """The queue as lists of titles, from either layout. A blocked task is still to process.

    >>> task_lists({"tasks_to_process": ["b"], "done_tasks": ["a"]})
    {'tasks_to_process': ['b'], 'current_task': None, 'done_tasks': ['a'], 'failed_tasks': []}
    """
    return read_queue(state).lists()
