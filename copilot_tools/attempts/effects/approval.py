"""Ask a person about the calls that an `Ask` covers, once the work has passed its checks."""

from collections.abc import Sequence
from typing import Any

from langgraph.types import interrupt

from ..._text import shorten
from ...tasks.records import HeldCall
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
    decisions = _decisions(interrupt(_request(asked, notes)), len(asked))
    while decisions is None:
        advice = (
            'The last answer was not {"decisions": [{"type": "approve" or "reject"}]}, with one '
            "decision for each request."
        )
        decisions = _decisions(interrupt(_request(asked, [*notes, advice])), len(asked))
    for call, decision in zip(asked, decisions, strict=True):
        if decision["type"] == "reject":
            message = shorten(str(decision.get("message") or ""), 1000)
            reason = f" Their reason: {message}" if message else ""
            return f"A person rejected the call of {call['name']}.{reason}"
    return None


def _request(asked: Sequence[HeldCall], notes: list[str]) -> dict[str, Any]:
    """The interrupt's value, in the shape of LangChain's human-in-the-loop middleware."""
    actions = [
        {"name": c["name"], "args": c["shown"], "description": "\n".join([c["asked"], *notes])}
        for c in asked
    ]
    allowed = ["approve", "reject"]
    configs = [{"action_name": call["name"], "allowed_decisions": allowed} for call in asked]
    return {"action_requests": actions, "review_configs": configs}


def _decisions(answer: Any, count: int) -> list[dict[str, Any]] | None:
    given = answer.get("decisions") if isinstance(answer, dict) else None
    if not isinstance(given, list) or len(given) != count:
        return None
    are_valid = all(isinstance(d, dict) and d.get("type") in ("approve", "reject") for d in given)
    return given if are_valid else None
