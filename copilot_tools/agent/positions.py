"""Where a call of the task tool stands among the others in its message, and what came before."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeAlias

from langchain_core.messages import HumanMessage, ToolMessage

from ..attempts.history import Turn
from ..tasks.records import digest
from ..tasks.state import is_task_reply

Call: TypeAlias = tuple[str | None, Mapping[str, Any]]
"""The id and the arguments of a call of the task tool."""


def before_next_task(turn: Turn, call_id: str | None) -> list[ToolMessage]:
    """The answers in a turn, without those to calls that come after its next task is taken."""
    ids = [c["id"] for c in turn.calls]
    modes = [c["args"].get("mode") for c in turn.calls]
    at = ids.index(call_id) if call_id in ids else len(ids)
    at = modes.index("get_next", at) if "get_next" in modes[at:] else len(ids)
    return [answer for answer in turn.answers if answer.tool_call_id not in ids[at + 1 :]]


def fingerprint(call_id: str | None, args: Mapping[str, Any]) -> str:
    return digest(call_id, {name: value for name, value in args.items() if value is not None})


@lru_cache(maxsize=32)
def _shared_by(calls: str) -> dict[Any, Any]:
    """What one call of a message has worked out for them all. Each would otherwise do it again."""
    return {}


@dataclass(frozen=True)
class CallPosition:
    """Where one call stands among the others that are running from its message."""

    calls: list[Call]
    """All the task calls that run, in order."""
    index: int | None
    """How many of them come before it, or `None` if it must not run."""
    is_last: bool
    neighbours: list[str]
    """The fingerprints of the task calls on either side, by which a lost one is noticed."""
    other_tools: list[str]
    shared: dict[Any, Any]

    @classmethod
    def of(cls, turn: Turn | None, name: str, call_id: str, args: Mapping[str, Any]) -> Self:
        running = turn.unanswered() if turn else []
        others = [call["name"] for call in running if call["name"] != name]
        calls: list[Call] = [(call["id"], call["args"]) for call in running if call["name"] == name]
        shared = _shared_by(digest(calls))
        if "fingerprints" not in shared:
            shared["fingerprints"] = [fingerprint(*call) for call in calls]
        prints = shared["fingerprints"]
        repeats = Counter(prints)
        own = fingerprint(call_id, args)
        # Identical calls under one id cannot tell which of them they are, so none of them runs.
        if repeats[own] > 1:
            return cls([], None, False, [], others, shared)
        usable = {key: call for key, call in zip(prints, calls, strict=True) if repeats[key] == 1}
        siblings = list(usable)
        if own not in usable:  # edited on its way here, or not sent by a model at all
            own = next((found for found, call in usable.items() if call[0] == call_id), own)
        if own not in usable:
            return cls([], 0, True, siblings[:1] if siblings[1:] else [], others, shared)
        index = siblings.index(own)
        neighbours = [*siblings[:index][-1:], *siblings[index + 1 : index + 2]]
        return cls(list(usable.values()), index, own == siblings[-1], neighbours, others, shared)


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
