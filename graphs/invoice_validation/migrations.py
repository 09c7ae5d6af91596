"""Go on with a run that an earlier release left unfinished. A copy with none can delete this file.

Its tasks were planned by other checks, so the batch is loaded again. What it recorded stands.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.graph import StateGraph


def is_from_earlier_release(state: Mapping[str, Any]) -> bool:
    return "batch" not in state


def add_earlier_nodes(builder: StateGraph[Any, Any, Any, Any]) -> None:
    """A run that stopped before one of these would otherwise look finished."""
    for name in ("start", "verify", "confirm"):
        builder.add_node(name, lambda _: {}).add_edge(name, "load")
