"""Ask a person about the calls that an `Ask` covers, once the work has passed its checks."""

from collections.abc import Sequence
from typing import Any

from langgraph.types import interrupt

from ..._effects import EFFECTS
from ...tasks.records import HeldCall
from ...verify.plans.requests import (
    NOT_UNDERSTOOD,
    PlannedChange,
    action,
    listing,
    read_answers,
    request,
    their_reason,
)
from .calls import names_of


def to_ask(calls: Sequence[HeldCall], sender: str) -> list[HeldCall]:
    return [call for call in calls if "asked" in call and call["sender"] == sender]


def rejection_of(calls: Sequence[HeldCall], sender: str, title: str = "") -> str | None:
    """Pause until a person has decided, and say what they rejected, if anything.

    The calls are stored already, so what is approved is exactly what will be sent.
    """
    if not (asked := to_ask(calls, sender)):
        return None
    others = [call for call in calls if call not in asked and call["sender"] == sender]
    notes = [f"The task is: {title}"] if title else []
    notes += [f"The calls of {names_of(others)} wait for the same answer."] if others else []
    answers = read_answers(interrupt(_request(asked, notes)), len(asked))
    while answers is None:
        answers = read_answers(interrupt(_request(asked, [*notes, NOT_UNDERSTOOD])), len(asked))
    for call, answer in zip(asked, answers, strict=True):
        if answer.type == "reject":
            return f"A person rejected the call of {call['name']}.{their_reason(answer.message)}"
    return None


def _request(asked: Sequence[HeldCall], notes: list[str]) -> dict[str, Any]:
    actions = []
    for call in asked:
        lines = [call["asked"], *listing([_as_planned(call)]), *notes]
        actions.append(action(call["name"], call["shown"], lines))
    return request(*actions)


def _as_planned(call: HeldCall) -> PlannedChange:
    is_wholly_redacted = not isinstance(call["shown"], dict)
    args = {"*": call["shown"]} if is_wholly_redacted else call["shown"]
    return {"op": "insert", "path": [EFFECTS, call["name"], 0], "before": None, "after": args}
