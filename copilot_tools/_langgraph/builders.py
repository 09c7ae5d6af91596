"""Change a channel of the graph that `create_agent` is building.

A middleware's state schema cannot do that for `messages`, because `AgentState` always overrides it.
"""

import inspect
from typing import Any

from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph import StateGraph, add_messages

from .channels import Channel


def builder_of_caller() -> Any:
    """The `StateGraph` of the `create_agent` that has called the caller, if one has."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "langchain.agents.factory":
            return next((v for v in frame.f_locals.values() if isinstance(v, StateGraph)), None)
    return None


def replace_messages_channel(builder: Any, channel: Channel) -> None:
    """Give `messages` this channel, unless the user has given it a reducer of their own."""
    old = builder.channels.get("messages")
    if not isinstance(old, BinaryOperatorAggregate) or old.operator is not add_messages:
        return
    channel.key = "messages"
    channel.typ = old.typ
    builder.channels["messages"] = channel
    for channels in builder.schemas.values():
        if "messages" in channels:
            channels["messages"] = channel
