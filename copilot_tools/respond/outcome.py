"""A tool's result that says how far the action got."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap, zip_longest
from typing import Any, Literal, TypeAlias, cast

from langchain_core.messages import ToolMessage
from pydantic_core import to_json, to_jsonable_python

Status: TypeAlias = Literal["done", "requested", "partial", "unknown", "failed"]

# For each status: how the message opens, and what the agent may say.
_WORDING: dict[Status, tuple[str, str]] = {
    "done": ("Done", "You may tell the user that this step happened, but nothing beyond it."),
    "requested": ("Requested", "Tell the user only that it was requested, not that it happened."),
    "partial": ("Partly done", "Tell the user which part is done, and do not say that all is."),
    "unknown": (
        "Failed, but may have taken effect",
        "Tell the user that it is not known whether it happened. Do not repeat it before you know.",
    ),
    "failed": ("Failed", "Tell the user that it failed, and do not say that it is done."),
}
_HELD = "is held, and will be sent once the work has passed its checks."


@dataclass(frozen=True)
class Outcome:
    """A tool's result, which tells the agent how far the action got and what it may say.

    Return one from an `@outcome_tool`, or from any tool as `outcome.to_message(tool_call_id)`.

    Args:
        status: `done`, `partial` or `failed`. It is `requested` if someone else decides whether
            the action takes effect, and `unknown` if it went wrong and may have all the same.
        summary: What happened, in a sentence.
        data: More for the agent to read. It is shown as JSON.

    >>> print(Outcome("requested", "Asked the bank to refund A17."))
    Requested: Asked the bank to refund A17.
    Tell the user only that it was requested, not that it happened.
    """

    status: Status
    summary: str
    data: Any = None

    def __post_init__(self) -> None:
        if self.status not in _WORDING:
            raise ValueError(f"The status must be one of {list(_WORDING)}, not {self.status!r}.")

    @classmethod
    def from_report(cls, report: Any, data: Any = None) -> "Outcome":
        """Make an outcome that is done only if a verification passed.

        Args:
            report: A `Report`, or `state["verification"]`.
            data: The outcome's data if it passed. Otherwise the data is the differences, with
                only the values that `Report.to_prompt` shows.

        >>> from copilot_tools import verify_state
        >>> Outcome.from_report(verify_state(start={}, final={"stray": 1})).status
        'failed'
        """
        found = report if isinstance(report, Mapping | None) else report.to_dict()
        if not found:
            return cls("failed", "The run was not verified.")
        if found["passed"] is True:
            return cls("done", "The run was verified against its expected state.", data)
        if found.get("waiting"):
            return cls("partial", f"The run waits for an answer to this: {found['said']}")
        count = len(found["differences"]) + found["omitted"]
        summary = f"The run failed verification, with {count} difference{'s' * (count != 1)}."
        pairs = zip_longest(found["differences"][:10], found.get("feedback", [])[:10])
        return cls("failed", summary, {"differences": list(starmap(_for_model, pairs))})

    def __str__(self) -> str:
        return with_guidance(self, _WORDING[self.status][1])

    def to_message(self, tool_call_id: str | None, *, name: str | None = None) -> ToolMessage:
        """Make the `ToolMessage`, whose status is `error` unless the outcome is done or requested.

        Args:
            tool_call_id: The id of the call that is answered.
            name: The tool's name.

        >>> Outcome("partial", "Refunded half.").to_message("call_1").status
        'error'
        """
        data = to_jsonable_python(self.data, fallback=str)
        return ToolMessage(
            str(self),
            tool_call_id=tool_call_id or "",
            name=name,
            status="success" if self.status in ("done", "requested") else "error",
            artifact={"outcome": self.status, "summary": self.summary, "data": data},
        )


def _for_model(difference: Mapping[str, Any], feedback: Sequence[str] | None) -> dict[str, Any]:
    """A stored difference, without the values that a model must not see."""
    expected, start, rule = feedback or ("", "", "")
    absent = difference.get("absent", ())
    op = "insert" if "start" in absent else "delete" if "actual" in absent else "update"
    has_changed = difference["kind"] != "missing" and not {"start", "actual"} <= set(absent)
    shown = {
        "kind": difference["kind"],
        "path": difference.get("path"),
        "op": op if has_changed else None,
        "start": start,
        "expected": expected,
        "rule": rule or difference.get("rule"),
    }
    return {name: value for name, value in shown.items() if value}


def read_outcome(message: ToolMessage) -> Status | None:
    """The status of the `Outcome` that a tool returned, also if it is no `outcome_tool`."""
    artifact = message.artifact
    text = message.text
    if isinstance(artifact, dict) and "outcome" in artifact:
        return cast(Status, artifact["outcome"])
    for status, (opening, guidance) in _WORDING.items():
        if text.startswith(f"{opening}: ") and text.endswith(f"\n{guidance}"):
            return status
    return None


def held_outcome(effect: str) -> Outcome:
    """What the call of an effect returns."""
    return Outcome("requested", f"The call of {effect} {_HELD}")


def is_held(answer: Outcome | ToolMessage) -> bool:
    """Whether this is a `held_outcome`. Unlike other requests, it waits only for our own checks."""
    return _HELD in (answer.summary if isinstance(answer, Outcome) else answer.text)


def has_failed(message: ToolMessage) -> bool:
    """Whether a tool's answer is an error, or an `Outcome` that is partial, unknown or failed."""
    return message.status == "error" or read_outcome(message) in ("partial", "unknown", "failed")


def with_guidance(outcome: Outcome, guidance: str) -> str:
    """The outcome as a model reads it, with a last line that says what the model should do."""
    data = [] if outcome.data is None else [to_json(outcome.data, fallback=str).decode()]
    return "\n".join([f"{_WORDING[outcome.status][0]}: {outcome.summary}", *data, guidance])
