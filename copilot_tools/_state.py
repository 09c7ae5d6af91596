"""Read TypedDict, dataclass and pydantic graph state alike."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from langchain_core.messages import AIMessage, convert_to_messages
from pydantic import BaseModel


def as_dict(state: Any) -> Mapping[str, Any]:
    """The state's keys and values, not copied."""
    if isinstance(state, Mapping):
        return state
    if isinstance(state, BaseModel):
        return dict(state)
    if is_dataclass(state):
        return {field.name: getattr(state, field.name) for field in fields(state)}
    raise TypeError(
        f"Graph state must be a dict, a dataclass or a pydantic model, not {type(state).__name__}."
    )


def messages_key(values: Mapping[str, Any], call_id: str | None) -> str:
    """The key of the conversation in which this call was made. A `ToolNode` may name any."""
    for key in sorted(values, key=lambda key: key != "messages"):
        messages = values[key] if isinstance(values[key], list) else []
        reply = next((item for item in reversed(messages) if isinstance(item, AIMessage)), None)
        if reply and any(call["id"] == call_id for call in reply.tool_calls):
            return key
    return "messages"


def has_sibling_calls(values: Mapping[str, Any], call_id: str | None) -> bool:
    """Whether this tool call came in one message with others, whose updates it cannot see."""
    messages = values.get(messages_key(values, call_id)) if call_id else None
    replies = (item for item in reversed(messages or []) if isinstance(item, AIMessage))
    return len(next(replies, AIMessage("")).tool_calls) > 1


def last_words(messages: Any) -> str | None:
    """The last thing that an agent said in this turn."""
    for item in reversed(messages if isinstance(messages, list) else []):
        try:
            (message,) = convert_to_messages([item])
        except (ValueError, NotImplementedError):  # a `messages` key of the user's own
            return None
        if message.type == "human":
            return None
        if isinstance(message, AIMessage) and message.text:
            return str(message.text)
    return None
