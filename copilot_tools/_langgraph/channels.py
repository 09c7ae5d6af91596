"""State channels: which kinds there are, and how to write past a reducer."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, get_args, get_type_hints

from langgraph import channels

from .graphs import Graph

Channel: TypeAlias = channels.BaseChannel[Any, Any, Any]


ROOT_KEY = "__root__"
"""The one key of a state that is a bare value, such as a list."""


def delta_channel(reducer: Callable[[Any, Sequence[Any]], Any]) -> Channel:
    """A channel that stores each write once. An ordinary one is copied into every checkpoint.

    A copy of a long queue costs more than the writes between two copies, so it is made only when
    LangGraph insists, which by default is after 5,000 steps.
    """
    return channels.DeltaChannel(reducer, snapshot_frequency=sys.maxsize)


def state_channels(graph: Any) -> dict[str, Channel]:
    """The channel of each state key of a graph or a builder, private keys included."""
    return dict(getattr(graph, "builder", graph).channels)


def state_schemas(graph: Graph) -> tuple[Any, list[str], list[str]]:
    """The class of a graph's state, the keys of its input, and the keys of its output."""
    builder = graph.builder
    given = builder.schemas[builder.input_schema]
    returned = builder.schemas[builder.output_schema]
    return builder.state_schema, list(given), list(returned)


def private_keys(schema: Any) -> list[str]:
    """The keys that LangChain's middleware has marked with `PrivateStateAttr`."""

    def is_private(hint: Any) -> bool:
        marked = type(hint).__name__ == "OmitFromSchema" and hint.input and hint.output
        return marked or any(map(is_private, get_args(hint)))

    hints = get_type_hints(schema, include_extras=True)
    return [key for key, hint in hints.items() if is_private(hint)]


def lasts_one_step(channel: Channel) -> bool:
    """Whether the channel is emptied after each step."""
    if isinstance(channel, channels.Topic):
        return not channel.accumulate
    return isinstance(channel, channels.EphemeralValue)


def overwrite(channel: Channel, value: Any, held: Mapping[str, Any], key: str) -> Any:
    """A write that sets `key` of the state `held` to `value`, without going through a reducer."""
    if isinstance(channel, channels.Topic) and channel.accumulate:
        return value[len(held.get(key, ())) :]
    if isinstance(channel, channels.BinaryOperatorAggregate):
        # A reducer with nothing to start from takes its first write as it is.
        return {"__overwrite__": value} if key in held or channel.is_available() else value
    return {"__overwrite__": value} if isinstance(channel, channels.DeltaChannel) else value


def is_overwrite(write: Any) -> bool:
    """Whether a write was made by `overwrite`."""
    return isinstance(write, dict) and write.keys() == {"__overwrite__"}


def is_stored_write(write: Any) -> bool:
    """In a reducer: whether `write` was read back from a checkpointer, rather than just sent.

    LangGraph stores a write before it applies it, and tells a reducer nothing, so the callers are
    the only sign. It is slow, and is meant for a write that has just raised.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("langgraph."):
            name = frame.f_code.co_name
            if name == "replay_writes" or name.endswith("prepare_state_snapshot"):
                return True
            if name == "_first":  # applies the updates of this and every earlier `Command`
                update: Any = getattr(frame.f_locals["self"].input, "_update_as_tuples", tuple)()
                return not any(write is value for _, value in update)
            if name in ("after_tick", "local_read") or name.endswith("perform_superstep"):
                return False
    return False
