"""Go on with a run that an earlier release left unfinished. A copy with none can delete this file.

Its tasks were planned by other checks, so the batch is loaded again. What it recorded stands.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import StateGraph

from .ledger import Ledger
from .schema import EARLIER_RELEASE


def is_from_earlier_release(state: Mapping[str, Any]) -> bool:
    return "batch" not in state


def add_earlier_nodes(builder: StateGraph[Any, Any, Any, Any]) -> None:
    """A run that stopped before one of these would otherwise look finished."""
    for name in ("start", "verify", "confirm"):
        builder.add_node(name, lambda _: {}).add_edge(name, "load")


def take_back_unfinished(ledger: Ledger, saver: BaseCheckpointSaver[Any], thread: str) -> None:
    """A command that broke off told nobody to pay what it had approved."""
    stored = saver.get({"configurable": {"thread_id": thread}})
    values = stored["channel_values"] if stored else {}
    if is_from_earlier_release(values):
        run = ledger.run
        rows = ledger.rows_of(values.get("entries", ()))
        own = [entry for entry, row in rows.items() if row["run"] == run and not row["review"]]
        ledger.take_back(EARLIER_RELEASE, own)
