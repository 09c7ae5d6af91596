"""Notice that a graph drops the queue's updates. LangGraph does that without a word."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import ToolMessage

from .._errors import SetupError
from .._langgraph.graphs import HANDOFF_DESTINATION
from .._state import as_dict
from ..attempts.checks import TaskChecker
from ..attempts.history import Turn, is_from_user
from ..tasks.state import LIST_KEYS, is_task_reply, missing_keys, uses_records
from ..tasks.view import Queue
from . import positions
from .handoff import HANDOFF_PREFIX

FOREIGN_HANDOFF = (
    "a handoff that carries only the messages, such as langgraph-swarm's own. "
    "Use copilot_tools.make_handoff_tool in its place"
)


def check_layout(
    state: Any, messages: Sequence[Any], queue: Queue, previous: Turn | None, checker: TaskChecker
) -> None:
    """Raise if the state cannot hold the queue. A dict state gives itself away a call late."""
    values = as_dict(state)
    last = previous.artifacts()[-1] if previous else None
    refuse_lost_in_handoff(messages, queue)
    if uses_records(values):
        if last and not queue.records and positions.open_tasks_reported(messages):
            raise missing_keys("Tasks that an earlier call left open did not reach this agent.")
        shrank = last and sum(last["counts"].values()) > len(queue.records) > 0
        if last and shrank and [task["id"] for task in queue.records] == last["ids"]:
            raise missing_keys("`tasks` kept only the last write, so it lacks the queue's reducer.")
        return
    if checker.check or checker.world:
        raise missing_keys("Checked completion needs TaskState: plain lists cannot count attempts.")
    absent = [key for key in LIST_KEYS[:3] if key not in values]
    if absent and (last or not isinstance(state, Mapping)):
        raise missing_keys(f"The state lacks {absent}, so task changes are being dropped.")


def refuse_lost_in_handoff(messages: Sequence[Any], queue: Queue) -> None:
    """Raise if a handoff has left behind tasks that were added, or the news that some are done."""
    if was_lost_in_handoff(messages, queue):
        raise SetupError(f"An agent's changes to the queue were lost in {FOREIGN_HANDOFF}.")


def was_lost_in_handoff(messages: Sequence[Any], queue: Queue) -> bool:
    """Whether the queue is behind the tool's last reply, with another's handoff in between."""
    has_handoff = False
    for message in reversed(messages):
        if is_from_user(message):
            break
        if is_task_reply(message):
            counts = message.artifact["counts"]
            ended = counts["done"] + counts["failed"]
            is_behind = len(queue.records) < sum(counts.values()) or queue.finished_count < ended
            return has_handoff and is_behind and not queue.subagent
        if isinstance(message, ToolMessage) and not message.artifact:
            is_named = (message.name or "").startswith(HANDOFF_PREFIX)
            has_handoff |= is_named or HANDOFF_DESTINATION in message.response_metadata
    return False
