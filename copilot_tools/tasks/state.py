"""The two state layouts, and reading a queue from either."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Annotated, Any, Literal, NotRequired, Required, TypeAlias

from langchain_core.messages import AnyMessage
from langgraph.channels import EphemeralValue
from langgraph.graph import add_messages
from pydantic import BaseModel, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from .._errors import NewerVersionError, SetupError
from .._langgraph.channels import Channel, delta_channel, is_stored_write
from .._state import as_dict
from ..migrations.keys import key_on_plain_lists
from .admission import added_twice, reduce_tasks
from .records import RECORD_VERSION, TaskRecord, is_record, new_record, upgraded
from .view import Queue, TaskLists

LIST_KEYS = ("tasks_to_process", "current_task", "done_tasks", "failed_tasks")
START_KEY = "verification_start"
"""The key under which a verification keeps a turn's start."""
UNDER_WAY = "tasks_under_way"
"""The key under which `task_workers` keeps the tasks that it has handed out."""


def _latest(_: Any, new: Any) -> Any:
    return new


def _reduce_past_refusals(queue: Sequence[TaskRecord], writes: Sequence[Any]) -> Any:
    """A bad write raises when it is sent. By then it is stored, so later reads pass over it."""
    if (task := added_twice(queue, writes)) and not is_stored_write(writes[-1]):
        raise SetupError(
            f"Parallel branches have each added {task['title']!r}, and the two would become one "
            "task. In those nodes, return `add_tasks(state, […])` in place of `{'tasks': […]}`."
        )
    with suppress(TypeError, ValueError):
        return reduce_tasks(queue, writes)
    for write in writes:
        try:
            queue = reduce_tasks(queue, [write])
        except (TypeError, ValueError) as error:
            if isinstance(error, NewerVersionError) or not is_stored_write(write):
                raise
    return queue


def queue_channel() -> Channel:
    """A channel like the one that `TaskQueue` declares."""
    return delta_channel(_reduce_past_refusals)


TaskQueue: TypeAlias = Annotated[list[Any], queue_channel()]
"""The type of `tasks`, for a state that is a dataclass or a pydantic model.

>>> from langgraph.graph import StateGraph
>>> from pydantic import BaseModel
>>> class State(BaseModel):
...     tasks: TaskQueue = []
>>> builder = StateGraph(State).add_node("plan", lambda state: {}).set_entry_point("plan")
>>> builder.compile().invoke({"tasks": ["Refund A17"]})["tasks"][0]["status"]
'pending'
"""

CurrentTask: TypeAlias = Annotated[str | None, _latest]
"""The type of `current_task`, for a state that is a dataclass or a pydantic model.

>>> from pydantic import BaseModel
>>> class State(BaseModel):
...     current_task: CurrentTask = None
>>> State(current_task="Refund A17").current_task
'Refund A17'
"""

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

    >>> from langgraph.graph import StateGraph
    >>> class State(TaskState):
    ...     customer: str
    >>> builder = StateGraph(State).add_node("plan", lambda state: {}).set_entry_point("plan")
    >>> builder.compile().invoke({"tasks": ["Refund A17"]})["tasks"][0]["status"]
    'pending'
    """

    tasks: NotRequired[TaskQueue]
    current_task: NotRequired[CurrentTask]


class TaskListState(_AgentKeys):
    """Graph state with the queue as plain lists of titles: the simplest layout, for one agent.

    >>> from copilot_tools import task_lists
    >>> state: TaskListState = {"messages": [], "tasks_to_process": ["Refund A17"]}
    >>> task_lists(state)["tasks_to_process"]
    ['Refund A17']
    """

    tasks_to_process: NotRequired[_Titles]
    current_task: NotRequired[CurrentTask]
    done_tasks: NotRequired[_Titles]
    failed_tasks: NotRequired[_Titles]


def missing_keys(problem: str) -> SetupError:
    """The error for a state that cannot hold the queue."""
    return SetupError(
        f"{problem} Build this graph, and any graph around it, with `state_schema=TaskState` (or "
        "`tasks: TaskQueue` and `current_task: CurrentTask`), or declare the plain lists "
        "`tasks_to_process`, `current_task` and `done_tasks`."
    )


def is_queue_channel(channel: Any) -> bool:
    """Whether a state's channel is the one that `TaskQueue` declares."""
    return getattr(channel, "reducer", None) is _reduce_past_refusals


def has_lists(values: Mapping[str, Any]) -> bool:
    return "tasks_to_process" in values or "done_tasks" in values


def uses_records(values: Mapping[str, Any]) -> bool:
    return "tasks" in values and not has_lists(values)


def holds_records(tasks: Any) -> bool:
    return isinstance(tasks, list) and all(map(is_record, tasks[:1] + tasks[-1:]))


def read_queue(state: Any) -> Queue:
    """The queue of a state in either layout. Plain lists are turned into records."""
    values = as_dict(state)
    current = values.get("current_task") or None
    if not uses_records(values):
        return Queue(_from_lists(values, current), current)
    records = values["tasks"] or []
    if not holds_records(records):
        raise missing_keys("`tasks` does not hold task records, so it lacks the queue's reducer.")
    if set(map(itemgetter("version"), records)) - {RECORD_VERSION}:
        records = list(map(upgraded, records))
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
    tasks = [{"title": title, "status": status} for status, titles in groups for title in titles]
    for task in tasks:
        if task["status"] == "current":
            task |= _key_in_replies(values.get("messages"), task["title"])
    return [new_record(str(position), position, task) for position, task in enumerate(tasks)]


def _key_in_replies(messages: Any, title: str) -> dict[str, str]:
    """Plain lists have no place for the current task's key, so the tool's replies carry it."""
    text = ""
    for message in reversed(messages if isinstance(messages, list) else []):
        if is_task_reply(message) and message.artifact["current_task"] == title:
            if key := message.artifact.get("idempotency_key"):
                return {"idempotency_key": key}
            text = message.text
            break
    return {"key_from": key_on_plain_lists(text)}


def is_task_reply(message: Any) -> bool:
    """Whether `message` is a reply of the task tool."""
    artifact = getattr(message, "artifact", None)
    return isinstance(artifact, dict) and "mode" in artifact and "counts" in artifact


def no_task(state: Any) -> str | None:
    """What `current_task` holds when there is none: "" if the state's model refuses `None`."""
    if isinstance(state, BaseModel) and (field := type(state).model_fields.get("current_task")):
        try:
            TypeAdapter[Any](field.annotation or Any).validate_python(None)
        except ValidationError:
            return ""
    return None


def task_lists(state: Any) -> TaskLists:
    """Read the queue as lists of titles. A blocked task is still to process.

    Args:
        state: Graph state in either layout, `TaskState` or `TaskListState`.

    >>> task_lists({"tasks_to_process": ["b"], "done_tasks": ["a"]})
    {'tasks_to_process': ['b'], 'current_task': None, 'done_tasks': ['a'], 'failed_tasks': []}
    """
    return read_queue(state).lists()
