"""The only use of LangGraph's `DeltaChannel`, which is marked beta.

Such a channel stores each write once, where an ordinary one is copied into every checkpoint.
"""

from collections.abc import Callable, Sequence
from typing import Any

from langgraph.channels import BaseChannel, DeltaChannel


def stored_as_writes(reducer: Callable[[Any, Sequence[Any]], Any]) -> BaseChannel[Any, Any, Any]:
    return DeltaChannel(reducer, snapshot_frequency=1000)


def is_stored_as_writes(channel: object) -> bool:
    return isinstance(channel, DeltaChannel)
