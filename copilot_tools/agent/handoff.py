"""A handoff between agents that carries the queue."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool
from langgraph.prebuilt import InjectedState
from langgraph.types import Command
from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from .._langgraph.graphs import HANDOFF_DESTINATION
from .._state import as_dict, messages_key
from ..attempts.history import turns_backwards
from ..respond.outcome import Outcome
from ..tasks.state import LIST_KEYS, uses_records
from .prompt import note
from .thinking import has_thinking, without_thinking

HANDOFF_PREFIX = "transfer_to_"


class Injected(BaseModel):
    """The arguments that the graph supplies, which the model never sees."""

    # Excluded, or LangChain would dump the whole state on every call. Skipped in the schema for
    # converters, such as Gemini's, that read this class and not the tool's own view of it.
    state: Annotated[Any, InjectedState, SkipJsonSchema()] = Field(exclude=True)
    tool_call_id: Annotated[str, InjectedToolCallId, SkipJsonSchema()]


def make_handoff_tool(agent_name: str, *, description: str | None = None) -> BaseTool:
    """Make a tool that passes control to another agent, and carries the queue along.

    Beside other calls it is refused, because a handoff would discard their results.

    Args:
        agent_name: The node of the parent graph to hand over to.
        description: What the model is told about the tool.

    >>> make_handoff_tool("billing").name
    'transfer_to_billing'
    """
    if not agent_name.strip():
        raise ValueError("A handoff needs the name of the agent to hand over to.")
    name = HANDOFF_PREFIX + re.sub(r"[^a-z0-9_-]+", "_", agent_name.strip().lower())

    def hand_off(
        state: Annotated[Any, InjectedState], tool_call_id: Annotated[str, InjectedToolCallId]
    ) -> ToolMessage | Command[str]:
        values = as_dict(state)
        key = messages_key(values, tool_call_id)
        messages = values[key]
        turn = next(turns_backwards(messages), None)
        if turn and len(turn.unanswered()) > 1:
            reason = f"Not transferred. Call {name} alone, in a message with no other tool calls."
            refusal = Outcome("failed", reason).to_message(tool_call_id, name=name)
            refusal.response_metadata[HANDOFF_DESTINATION] = agent_name
            return refusal
        outcome = Outcome("done", f"Transferred to {agent_name}.")
        answer = outcome.to_message(tool_call_id, name=name)
        answer.response_metadata[HANDOFF_DESTINATION] = agent_name
        carried = [*messages, answer]
        if any(map(has_thinking, messages)):
            # It was signed for this agent's prompt and tools. The note starts a new turn, which
            # need not begin with thinking as a tool loop must.
            carried = [without_thinking(m) if has_thinking(m) else m for m in carried]
            carried.append(note(f"[{agent_name} takes over from here.]"))
        update = queue_keys(values) | {key: carried, "active_agent": agent_name}
        return Command(graph=Command.PARENT, goto=agent_name, update=update)

    return StructuredTool(
        name=name,
        description=description or f"Hand over to {agent_name}. Call this alone.",
        args_schema=Injected,
        func=hand_off,
        metadata={HANDOFF_DESTINATION: agent_name},
    )


def queue_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a state that holds the queue."""
    keys = ("tasks", "current_task") if uses_records(values) else LIST_KEYS
    return {key: values[key] for key in keys if key in values}


def carrying_queue(result: Any, state: Any) -> Any:
    """A tool's result, with the queue added if it is a handoff that would leave that behind."""
    if not isinstance(result, Command) or result.graph != Command.PARENT:
        return result
    if not isinstance(result.update, dict) or result.update.keys() & {"tasks", *LIST_KEYS}:
        return result
    return replace(result, update=queue_keys(as_dict(state)) | result.update)
