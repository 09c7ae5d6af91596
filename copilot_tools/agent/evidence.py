"""Whether an agent that has answered without `mark_done` has given any sign of the work."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.types import Command

from ..attempts.history import Turn
from ..respond.outcome import is_held, read_outcome
from ..tasks.records import TaskRecord
from ..tasks.state import is_task_reply
from .mentions import named_values, words_of

_CHANGES_QUEUE = "task_changes_queue"


def mark_queue_changes(result: Any) -> None:
    """Note on a tool's messages that it added or cancelled tasks, which is no task's work."""
    if isinstance(result, Command) and isinstance(result.update, dict) and "tasks" in result.update:
        messages = result.update.get("messages")
        for message in messages if isinstance(messages, list) else [messages]:
            if isinstance(message, ToolMessage):
                message.response_metadata[_CHANGES_QUEUE] = True


def has_worked(task: TaskRecord, turns: Sequence[Turn], *, must_name_it: bool) -> bool:
    """Whether a call has succeeded. After the user has spoken, it may be about something else.

    `turns` run from the last back.
    """
    title = words_of(task["title"])
    for turn in turns:
        # It may have tried to drop the task.
        if any(is_task_reply(answer) and answer.status == "error" for answer in turn.answers):
            return False
        answers = {answer.tool_call_id: answer for answer in turn.answers}
        for call in (call for call in turn.calls if call["name"] in turn.work):
            answer = answers.get(call["id"] or "")
            if answer is None or _CHANGES_QUEUE in answer.response_metadata:
                continue
            if read_outcome(answer) == "requested" and not is_held(answer):
                return False
            if answer.status == "success" and (not must_name_it or named_values(call, title)):
                return True
    return False
