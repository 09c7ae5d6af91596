"""Find a turn's true start, where the state alone does not hold it.

A graph that is not ours stores its steps in the background, or only when it ends. If the process
died first, the turn would begin again from a world that its own work had already changed. And a
node that raises its report, or pauses on it, cannot write to the state that the turn is over.
"""

from collections.abc import Mapping
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from .._langgraph.checkpoints import checkpointer_of, last_input
from .._langgraph.durability import wait_until_stored
from .._langgraph.nodes import graph_namespace, root_checkpoint
from .._state import as_dict
from .._steps import Steps, call
from ..attempts.store import LogStore
from ..scheduler.guarded_graph import RunContext
from ..tasks import context
from ..tasks.records import digest
from ..tasks.state import LIST_KEYS, START_KEY
from .starts import is_waiting, record_start
from .turn_tasks import queue_in
from .verifier import RunVerifier


def true_start(verifier: RunVerifier, state: Any, config: RunnableConfig) -> Steps[dict[str, Any]]:
    """The start of this turn, which is that of an earlier one if that was never verified."""
    values = as_dict(state)
    earlier = values.get(START_KEY) or {}
    has_broken = bool(earlier) and not is_waiting(earlier)
    if has_broken and (yield from _was_reported(earlier, config)):
        earlier = {}
        has_broken = False
    if verifier.world is None:  # the state is the world, and a resume has it as it was
        given = (yield from _input_keys(config)) if has_broken else []
        return cast(dict[str, Any], (yield call(record_start, verifier, state, earlier, given)))
    if (store := _store(config)) is None:
        return cast(dict[str, Any], (yield call(record_start, verifier, state, earlier)))
    turn = digest(context.origin(values, config), [t["id"] for t in queue_in(values).records])
    place = {"step": root_checkpoint(config), "graph": graph_namespace(config)}
    lost = None if has_broken else (yield from store.last())
    is_parallel = lost and lost["step"] == place["step"] and lost["graph"] != place["graph"]
    if lost and not is_parallel:
        if lost["turn"] == turn:
            return cast(dict[str, Any], lost["start"])
        earlier = lost["start"]
    start: dict[str, Any] = yield call(record_start, verifier, state, earlier)
    yield store.append({**place, "turn": turn, "start": start})
    return start


def close_turn(config: RunnableConfig) -> Steps[None]:
    """Say that the turn has been verified, so that the next one has a start of its own."""
    if store := _store(config):
        yield store.append({})


def note_reported(start: Mapping[str, Any], config: RunnableConfig) -> Steps[None]:
    """Say the same of a turn whose start will stay in the state."""
    if "id" in start and (store := LogStore.of(config, "reported", start["id"])):
        yield store.append({"reported": True})


def _was_reported(start: Mapping[str, Any], config: RunnableConfig) -> Steps[bool]:
    store = LogStore.of(config, "reported", start.get("id"))
    return bool(store and (yield from store.last()))


def _input_keys(config: RunnableConfig) -> Steps[list[str]]:
    """The keys of graph state, as it is compared, that this turn's input has set."""
    if checkpointer_of(config) is None:
        return []
    yield from wait_until_stored(config)
    keys = list(as_dict((yield from last_input(config)) or {}))
    return [*keys, *LIST_KEYS] if "tasks" in keys else keys


def _store(config: RunnableConfig) -> LogStore | None:
    is_safe = RunContext.is_outermost(config) or context.enclosing_attempt.get()
    if is_safe or checkpointer_of(config) is None:
        return None
    return LogStore.of(config, "start", context.without_ids(graph_namespace(config)))
