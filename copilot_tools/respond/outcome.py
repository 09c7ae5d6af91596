"""A tool's result that says how far the action got."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from langchain_core.messages import ToolMessage
from pydantic_core import to_json, to_jsonable_python

Status: TypeAlias = Literal["done", "requested", "partial", "failed"]

# For each status: how the message opens, and what the agent may say.
_WORDING: dict[Status, tuple[str, str]] = {
    "done": ("Done", "You may tell the user that this step happened, but nothing beyond it."),
    "requested": ("Requested", "Tell the user only that it was requested, not that it happened."),
    "partial": ("Partly done", "Tell the user which part is done, and do not say that all is."),
    "failed": ("Failed", "Tell the user that it failed, and do not say that it is done."),
}


@dataclass(frozen=True)
class Outcome:
    """How far an action got. `requested` means that someone else decides whether it takes effect.

    Return one from an `@outcome_tool`, or from any tool as `outcome.to_message(tool_call_id)`.

    >>> print(Outcome("requested", "Asked the bank to refund A17."))
    Requested: Asked the bank to refund A17.
    Tell the user only that it was requested, not that it happened.
    """

    status: Status
    summary: str
    data: Any = None

    def __post_init__(self) -> None:
        if self.status not in _WORDING:
            raise ValueError(
                f"An outcome's status is one of {list(_WORDING)}, not {self.status!r}."
            )

    @classmethod
    def from_report(cls, report: Any, data: Any = None) -> "Outcome":
        """Done, with `data`, if a `Report` or `state["verification"]` passed; else failed."""
        found = report if isinstance(report, Mapping | None) else report.to_dict()
        if not found:
            return cls("failed", "The run was not verified.")
        if found["passed"] is True:
            return cls("done", "The run was verified against its expected state.", data)
        count = len(found["differences"]) + found["omitted"]
        summary = f"The run failed verification, with {count} difference{'s' * (count != 1)}."
        return cls("failed", summary, {"differences": found["differences"][:10]})

    def __str__(self) -> str:
        opening, guidance = _WORDING[self.status]
        data = [] if self.data is None else [to_json(self.data, fallback=str).decode()]
        return "\n".join([f"{opening}: {self.summary}", *data, guidance])

    def to_message(self, tool_call_id: str | None, *, name: str | None = None) -> ToolMessage:
        """Partial and failed outcomes have the status `error`. The artifact holds the fields."""
        data = to_jsonable_python(self.data, fallback=str)
        return ToolMessage(
            str(self),
            tool_call_id=tool_call_id or "",
            name=name,
            status="success" if self.status in ("done", "requested") else "error",
            artifact={"outcome": self.status, "summary": self.summary, "data": data},
        )
