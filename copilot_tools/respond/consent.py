"""The step that has a person approve a call before anything is run."""

from collections.abc import Callable, Mapping
from typing import Any

from langgraph.graph import END
from langgraph.types import Command, interrupt

from .response import WorkflowState


def consent_step(tool: str, first: str) -> Callable[[WorkflowState], Command[str]]:
    """A node that asks as LangChain's human-in-the-loop middleware does, then goes to `first`."""

    def ask(state: WorkflowState) -> Command[str]:
        description = f"The tool {tool} needs your consent to run."
        action = {"name": tool, "args": state.get("prevPayload", {}), "description": description}
        config = {"action_name": tool, "allowed_decisions": ["approve", "reject"]}
        decision: Mapping[str, Any] = {}
        while decision.get("type") not in ("approve", "reject"):  # any other answer asks again
            match interrupt({"action_requests": [action], "review_configs": [config]}):
                case {"decisions": [Mapping() as given]}:
                    decision = given
        if decision["type"] == "approve":
            return Command(goto=first)
        reason = f" Their reason: {decision['message']}" if decision.get("message") else ""
        error = f"A person rejected this call, so nothing was run. Do not try it again.{reason}"
        return Command(update={"response": {"error": error}}, goto=END)

    return ask
