"""What the conversation says about calls of the task tool."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from langchain_core.messages import AIMessage, HumanMessage, ToolCall, ToolMessage

from .._langgraph.graphs import HANDOFF_DESTINATION
from ..tasks.records import TaskRecord, digest
from ..tasks.state import is_task_reply

REMINDER_NAME = "task_queue"
"""The `name` of each message that we add to a conversation."""
TASK_TOOL_MARK = "copilot_tools_task_tool"
"""The key in a tool's metadata by which the task tool is known, whatever its name."""
MARKS = ("mark_done", "mark_failed")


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


def is_bookkeeping(name: str, metadata: Mapping[str, Any] | None) -> bool:
    """Whether a tool only changes the graph's state: the task tool, a handoff or `write_todos`."""
    return name == "write_todos" or not {TASK_TOOL_MARK, HANDOFF_DESTINATION}.isdisjoint(
        metadata or ()
    )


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
    for turn in turns_backwards(messages):
        if any(map(is_from_user, messages[turn.end : end])):
            break
        end = turn.begin
        if task and (taken := after_taking(turn, task)):
            return [*turns, taken]
        if task and any(a["finished"] for a in turn.artifacts()):  # that was an earlier task's
            break
        if turn.reply.name != REMINDER_NAME:
            turns.append(turn)
    return turns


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


def before_next_task(turn: Turn, call_id: str | None, auto_advance: bool) -> list[ToolMessage]:
    """The answers in a turn, without those to calls that come after its next task is taken."""
    ids = [c["id"] for c in turn.calls]
    modes = [c["args"].get("mode") for c in turn.calls]
    at = ids.index(call_id) if call_id in ids else len(ids)
    if not auto_advance:
        at = modes.index("get_next", at) if "get_next" in modes[at:] else len(ids)
    return [answer for answer in turn.answers if answer.tool_call_id not in ids[at + 1 :]]


def fingerprint(call_id: str | None, args: Mapping[str, Any]) -> str:
    return digest(call_id, args.get("mode"), args.get("new_tasks"), args.get("note"))


@dataclass(frozen=True)
class CallPosition:
    """Where one call stands among the others that are running from its message."""

    calls_so_far: list[tuple[str | None, Mapping[str, Any]]]
    """The task calls before it, then itself. Empty if it must not run."""
    is_last: bool
    siblings: list[str]
    other_tools: list[str]

    @classmethod
    def of(cls, turn: Turn | None, name: str, call_id: str, args: Mapping[str, Any]) -> Self:
        running = turn.unanswered() if turn else []
        others = [call["name"] for call in running if call["name"] != name]
        calls = [(call["id"], call["args"]) for call in running if call["name"] == name]
        prints = [fingerprint(*call) for call in calls]
        repeats = Counter(prints)
        own = fingerprint(call_id, args)
        # Identical calls under one id cannot tell which of them they are, so none of them runs.
        if repeats[own] > 1:
            return cls([], False, [], others)
        usable = {key: call for key, call in zip(prints, calls, strict=True) if repeats[key] == 1}
        siblings = list(usable)
        if own not in usable:  # edited on its way here, or not sent by a model at all
            own = next((found for found, call in usable.items() if call[0] == call_id), own)
        earlier = siblings[: siblings.index(own)] if own in usable else []
        is_last = own not in usable or own == siblings[-1]
        return cls([*(usable[k] for k in earlier), (call_id, args)], is_last, siblings, others)


def was_tampered_with(turn: Turn) -> bool:
    """Whether an answer counted on a sibling call that a middleware then denied or edited."""
    artifacts = turn.artifacts()
    ran = {artifact.get("call") for artifact in artifacts}
    return any(not ran.issuperset(artifact.get("siblings", ())) for artifact in artifacts)


def open_tasks_reported(messages: Any) -> int:
    """How many tasks were open when the tool last answered, if it has since the user spoke."""
    for message in reversed(messages if isinstance(messages, list) else []):
        if isinstance(message, HumanMessage):
            break
        if is_task_reply(message):
            counts = message.artifact["counts"]
            return int(counts["pending"] + counts["current"])
    return 0
