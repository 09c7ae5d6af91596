"""Where a call of the task tool stands among the others in its message, and what came before."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.messages import HumanMessage, ToolMessage

from ..attempts.history import Turn
from ..tasks.records import digest
from ..tasks.state import is_task_reply


def before_next_task(turn: Turn, call_id: str | None) -> list[ToolMessage]:
    """The answers in a turn, without those to calls that come after its next task is taken."""
    ids = [c["id"] for c in turn.calls]
    modes = [c["args"].get("mode") for c in turn.calls]
    at = ids.index(call_id) if call_id in ids else len(ids)
    at = modes.index("get_next", at) if "get_next" in modes[at:] else len(ids)
    return [answer for answer in turn.answers if answer.tool_call_id not in ids[at + 1 :]]


def fingerprint(call_id: str | None, args: Mapping[str, Any]) -> str:
    return digest(call_id, {name: value for name, value in args.items() if value is not None})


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
