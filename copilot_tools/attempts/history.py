"""Read a conversation as turns: each reply of the model, with the answers to its calls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolCall, ToolMessage

from .._langgraph.graphs import HANDOFF_DESTINATION
from ..tasks.records import TaskRecord
from ..tasks.state import is_task_reply
from .log import Event

REMINDER_NAME = "task_queue"
"""The `name` of each message that we add to a conversation."""
TASK_TOOL_MARK = "copilot_tools_task_tool"
"""The key in a tool's metadata by which the task tool is known, whatever its name."""
PLANNING_TOOL_MARK = "copilot_tools_planning_tool"
"""The same for a `planning_tool`."""
MARKS = ("mark_done", "mark_failed", "cancel")
ATTEMPT_KEY = "task_attempt"
"""The key in a reply's `response_metadata` that names the attempt for which the model was asked."""
WORK_KEY = "task_work"
"""The key beside it that lists the tools which the reply calls, apart from bookkeeping."""


@dataclass(frozen=True)
class Turn:
    """One AI message and the answers to its calls. `begin` and `end` bound it in the list."""

    reply: AIMessage
    answers: Sequence[ToolMessage]
    begin: int
    end: int

    @property
    def calls(self) -> Sequence[ToolCall]:
        return self.reply.tool_calls

    def unanswered(self) -> list[ToolCall]:
        answered = {answer.tool_call_id for answer in self.answers}
        return [call for call in self.calls if call["id"] not in answered]

    def artifacts(self) -> list[dict[str, Any]]:
        return [answer.artifact for answer in self.answers if is_task_reply(answer)]

    @property
    def attempt(self) -> str | None:
        """The `attempt_name` of the task that was current, if the middleware made this call."""
        return self.reply.response_metadata.get(ATTEMPT_KEY)

    @property
    def work(self) -> Sequence[str]:
        """With `attempt`, the tools that it calls for that task's work."""
        names: Sequence[str] = self.reply.response_metadata.get(WORK_KEY, ())
        return names

    @property
    def ends_a_task(self) -> bool:
        """Whether the task tool has finished the task that was current."""
        return any(found["finished"] and "kept_current" not in found for found in self.artifacts())


def attempt_name(task: TaskRecord) -> str:
    """A name for the work on a task, which changes each time that it is begun anew."""
    begun = sum(entry["event"] == Event.BEGAN for entry in task.get("log", ()))
    return f"{task['id']}/{begun}"


def task_id_of(attempt: str) -> str:
    return attempt.rpartition("/")[0]


def is_bookkeeping(name: str, metadata: Mapping[str, Any] | None) -> bool:
    """Whether a tool only changes the graph's state: one of ours, a handoff or `write_todos`."""
    marks = {TASK_TOOL_MARK, PLANNING_TOOL_MARK, HANDOFF_DESTINATION}
    return name == "write_todos" or not marks.isdisjoint(metadata or ())


def turns_backwards(messages: Sequence[Any]) -> Iterator[Turn]:
    answers: list[ToolMessage] = []
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, ToolMessage):
            answers.insert(0, message)
            continue
        if isinstance(message, AIMessage):
            yield Turn(message, answers, index, index + 1 + len(answers))
        answers = []


def is_from_user(message: Any) -> bool:
    """Whether a person wrote it, as opposed to a reminder, a repair request or a summary."""
    if not isinstance(message, HumanMessage):
        return False
    return message.name not in (REMINDER_NAME, "verification") and (
        "lc_source" not in message.additional_kwargs
    )


def attempt_turns(messages: Sequence[Any], task: TaskRecord | None = None) -> list[Turn]:
    """The turns since the user last spoke, and since `task` was taken, from the last one back."""
    turns = list[Turn]()
    end = len(messages)
    own = attempt_name(task) if task else None
    for turn in turns_backwards(messages):
        if any(map(is_from_user, messages[turn.end : end])):
            break
        end = turn.begin
        if task and (taken := after_taking(turn, task)):
            return [*turns, taken]
        if task and (turn.ends_a_task or turn.attempt not in (None, own)):
            break  # that was for an earlier task
        if turn.reply.name != REMINDER_NAME:
            turns.append(turn)
    if task and ("tools" in task or any(turn.attempt for turn in turns)):
        while turns and not turns[-1].attempt:  # they came before the middleware handed it out
            turns.pop()
    return turns


def all_turns_on(messages: Sequence[Any], task: TaskRecord) -> list[Turn]:
    """The turns since `task` was taken, whatever the user has said in between."""
    return attempt_turns([message for message in messages if not is_from_user(message)], task)


def after_taking(turn: Turn, task: TaskRecord) -> Turn | None:
    """If `task` was taken in this turn, the turn without the calls of the task before it."""
    order = [call["id"] for call in turn.calls]
    for answer in filter(is_task_reply, turn.answers):
        found = answer.artifact
        took = task["id"] in found["ids"] and (found["mode"] == "get_next" or found["finished"])
        if took and found["current_task"] == task["title"] and answer.tool_call_id in order:
            ends_another = any(call["args"].get("mode") in MARKS for call in turn.calls)
            own = order[order.index(answer.tool_call_id) :] if ends_another else order
            return replace(turn, answers=[a for a in turn.answers if a.tool_call_id in own])
    return None
