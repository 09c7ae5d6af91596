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
