"""Store a turn's start before any work, in a graph that is not ours.

Such a graph stores its steps in the background, or only when it ends. If the process died first,
the turn would begin again from a world that its own work had already changed.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.nodes import graph_namespace, root_checkpoint
from .._steps import Steps, call
from ..attempts.store import LogStore
from ..scheduler.guarded_graph import RunContext
from ..tasks import context
from ..tasks.records import digest
from .verifier import START_KEY, is_waiting, queue_in


def true_start(
    values: Mapping[str, Any], config: RunnableConfig, record: Callable[[], dict[str, Any]]
) -> Steps[dict[str, Any]]:
    """The start of the same turn if that was never verified, or else a new one from `record`."""
    if (store := _store(config)) is None:
        return cast(dict[str, Any], (yield call(record)))
    turn = digest(context.origin(values, config), [t["id"] for t in queue_in(values).records])
    place = {"step": root_checkpoint(config), "graph": graph_namespace(config)}
    has_start = values.get(START_KEY) and not is_waiting(values[START_KEY])
    earlier = None if has_start else (yield from store.last())
    is_parallel = (
        earlier and earlier["step"] == place["step"] and earlier["graph"] != place["graph"]
    )
    if earlier and not is_parallel and earlier["turn"] == turn:
        return cast(dict[str, Any], earlier["start"])
    start: dict[str, Any] = yield call(record)
    if earlier and not is_parallel:
        start["after_unverified"] = True
    yield store.append({**place, "turn": turn, "start": start})
    return start


def close_turn(config: RunnableConfig) -> Steps[None]:
    """Say that the turn has been verified, so that the next one has a start of its own."""
    if store := _store(config):
        yield store.append({})


def _store(config: RunnableConfig) -> LogStore | None:
    is_safe = RunContext.is_outermost(config) or context.enclosing_attempt.get()
    if is_safe or checkpointer_of(config) is None:
        return None
    return LogStore.of(config, "start", context.without_ids(graph_namespace(config)))
