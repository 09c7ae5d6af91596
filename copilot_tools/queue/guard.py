"""Refuse, before anything is stored, a call that would lose or repeat a thread's work."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig, get_config_list
from langgraph.types import Command, StateSnapshot

from .._compat import (
    InterceptedGraph,
    checkpointer_of,
    effective_config,
    is_nested,
    is_overwrite,
    is_reentry,
)
from .._errors import SetupError
from .._state import as_dict
from .._steps import Steps, arun_steps, method, run_steps
from . import context
from .records import as_items, is_record, reduce_tasks

_HAS_WORLD = "__watches_world"


class GuardedGraph(InterceptedGraph):
    """The base of the graphs that `task_workers` and `with_verification` return."""

    def would_lose_work(self, state: StateSnapshot) -> bool:
        """Whether a fresh start from this state would forget tasks that are done or under way."""
        raise NotImplementedError

    def has_queue(self) -> bool:
        """Whether `tasks` is the queue, and not a key of the user's own."""
        return True

    def check_command(self, command: Command[Any], state: StateSnapshot) -> None:
        """Raise if a `Command` must not be given to the thread in this state."""

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        full = effective_config(self, config)
        context.refuse_shallow(checkpointer_of(full, self))
        tasks = tasks_in(input) if self.has_queue() else []
        if is_nested(full):
            # Records, and what `with_verification` hands in, are the outer graph's own queue.
            if tasks and not any(is_record(task) or is_overwrite(task) for task in tasks):
                config = _with_configurable(config, context.as_private_queue(full, tasks))
            return input, config
        if input is not None and (state := (yield from self._latest_state(full))):
            if isinstance(input, Command):
                self.check_command(input, state)
            elif is_reentry(full, state):
                return input, config
            elif self.would_lose_work(state):
                raise unfinished("New input", state)
            if tasks:
                reduce_tasks(state.values.get("tasks", []), [tasks])
        return input, config

    def after_run(self, config: Any) -> None:
        context.end_private_queue(config)

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        if state := (yield from self._latest_state(effective_config(self, config))):
            if self.would_lose_work(state):
                raise unfinished("update_state", state)
            if self.has_queue():
                writes = [tasks_in(update[0]) for updates in supersteps for update in updates]
                reduce_tasks(state.values.get("tasks", []), writes)
        return supersteps

    def batch(self, inputs: Any, config: Any = None, **kwargs: Any) -> Any:
        return run_steps(self._batch(inputs, config, kwargs))

    async def abatch(self, inputs: Any, config: Any = None, **kwargs: Any) -> Any:
        return await arun_steps(self._batch(inputs, config, kwargs))

    def _batch(self, inputs: Any, config: Any, options: dict[str, Any]) -> Steps[list[Any]]:
        """Runs that watch one world take turns, or each would be judged by the others' work."""
        if not (self.config or {}).get("configurable", {}).get(_HAS_WORLD):
            return list((yield method(super(), "batch", inputs, config, **options)))
        outputs = []
        for given, own in zip(inputs, get_config_list(config, len(inputs)), strict=True):
            outputs += yield method(super(), "batch", [given], own, **options)
        return outputs

    def _latest_state(self, config: RunnableConfig) -> Steps[StateSnapshot | None]:
        """The state of this graph's thread, unless the call is for a subgraph or for the past."""
        known = dict(config.get("configurable", {}))
        if checkpointer_of(config, self) is None or "thread_id" not in known:
            return None
        if known.get("checkpoint_ns") and checkpointer_of(config) is None:
            return None
        wanted = known.pop("checkpoint_id", None)
        state: StateSnapshot = yield method(
            self, "get_state", {"configurable": known}, subgraphs=True
        )
        return (
            state if wanted in (None, state.config["configurable"].get("checkpoint_id")) else None
        )


def with_world(config: RunnableConfig | None, world: object) -> RunnableConfig:
    """The config for a `GuardedGraph`, with a note of whether it watches a world."""
    return (config or {}) if world is None else _with_configurable(config, {_HAS_WORLD: True})


def _with_configurable(config: RunnableConfig | None, values: dict[str, Any]) -> RunnableConfig:
    config = config or {}
    return {**config, "configurable": {**config.get("configurable", {}), **values}}


def tasks_in(given: Any) -> list[Any]:
    """The items under `tasks` in a graph's input, in an update or in a `Command`."""
    update = given.update if isinstance(given, Command) else given
    with suppress(TypeError, ValueError):
        values: Mapping[str, Any] = dict(update) if isinstance(update, list) else as_dict(update)
        return list(as_items(values.get("tasks")))
    return []


def unfinished(what: str, state: StateSnapshot) -> SetupError:
    """The error for a call that must wait until the thread's run has finished."""
    given = "Command(resume=…)" if state.interrupts else "None"
    return SetupError(
        f"{what} is refused, because this thread has an unfinished run whose tasks would be lost "
        f"or done again. Nothing was changed. Finish it first, with graph.invoke({given}, config), "
        "or use a new thread."
    )
