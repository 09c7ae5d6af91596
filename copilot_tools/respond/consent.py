"""The step that has a person approve a call before anything is run."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from langgraph.graph import END
from langgraph.types import Command, Interrupt, interrupt

from .._langgraph.graphs import has_node
from .response import WorkflowState

CONSENT_NODE = "ask for consent"
has_consent = ContextVar[str | None]("has_consent", default=None)
"""The tool whose running call a person has approved already, because it is an effect."""


def may_be_for(pauses: Sequence[Interrupt], graph: Any, tool: str, args: dict[str, Any]) -> bool:
    """Whether an answer to `pauses` can be meant for this call. Consent is for what was shown."""
    return not has_node(graph, CONSENT_NODE) or is_consent_request(pauses, tool, args)


def is_consent_request(pauses: Sequence[Interrupt], tool: str, args: dict[str, Any]) -> bool:
    return any(pause.value == _request(tool, args) for pause in pauses)


def _request(tool: str, args: dict[str, Any]) -> dict[str, Any]:
    action = {"name": tool, "args": args, "description": f"The tool {tool} needs your consent."}
    config = {"action_name": tool, "allowed_decisions": ["approve", "reject"]}
    return {"action_requests": [action], "review_configs": [config]}


def consent_step(tool: str, first: str) -> Callable[[WorkflowState], Command[str]]:
    """A node that asks as LangChain's human-in-the-loop middleware does, then goes to `first`."""

    def ask(state: WorkflowState) -> Command[str]:
        decision: Mapping[str, Any] = {"type": "approve"} if has_consent.get() == tool else {}
        while decision.get("type") not in ("approve", "reject"):  # any other answer asks again
            match interrupt(_request(tool, state.get("prevPayload", {}))):
                case {"decisions": [Mapping() as given]}:
                    decision = given
        if decision["type"] == "approve":
            return Command(goto=first)
        reason = f" Their reason: {decision['message']}" if decision.get("message") else ""
        error = f"A person rejected this call, so nothing was run. Do not try it again.{reason}"
        return Command(update={"response": {"error": error}}, goto=END)

    return ask
