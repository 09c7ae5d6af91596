"""Go on with a run that version 1 left unfinished. A copy with no such runs can delete this file.

Its tasks and its start have another shape, so the batch is loaded again. What it recorded stands.
"""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import Runnable, RunnableLambda
from langgraph.graph import StateGraph
from langgraph.types import Overwrite


def is_from_version_1(state: Mapping[str, Any]) -> bool:
    return "other_rows" not in state


def unless_from_version_1(workers: Runnable[Any, Any]) -> Runnable[Any, Any]:
    """The workers' node, which for a run of version 1 only forgets that run's tasks."""

    def choose(state: Any) -> Any:
        return _forget_tasks(state) if is_from_version_1(state) else workers

    return RunnableLambda(choose)


def add_nodes_of_version_1(builder: StateGraph[Any, Any, Any, Any]) -> None:
    """A run that stopped before one of these would otherwise look finished."""
    for name in ("start", "verify"):
        builder.add_node(name, _forget_tasks).add_edge(name, "load")


def _forget_tasks(state: Any) -> dict[str, Any]:
    return {"tasks": Overwrite([]), "verification_start": {}}
