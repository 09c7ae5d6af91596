"""Refuse, before anything is stored, a call that would lose or repeat a thread's work."""

from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from langchain_core.runnables import RunnableConfig, get_config_list
from langgraph.types import Command, StateSnapshot

from .._errors import SetupError
from .._langgraph.channels import is_overwrite
from .._langgraph.checkpoints import checkpointer_of, is_reentry
from .._langgraph.graphs import effective_config
from .._langgraph.intercepted import InterceptedGraph
from .._langgraph.interrupts import is_answer_by_id
from .._langgraph.nodes import is_nested
from .._state import as_dict
from .._steps import Steps, arun_steps, method, run_steps
from ..tasks import context
from ..tasks.records import as_items, is_record, reduce_tasks
from .lease import Lease
from .stop import Stop

_HAS_WORLD = "__watches_world"
_OVERSIGHT = "__queue_oversight"
_OWNS = "__owns_queue_oversight"


class RunContext:
    """What the outermost of our graphs shares with those inside it, for one run."""

    def __init__(self, lease: Lease | None) -> None:
        self.lease = lease
        self.stop = Stop()

    @staticmethod
    def of(config: RunnableConfig) -> "RunContext":
        return cast(RunContext, config["configurable"][_OVERSIGHT])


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
        config = self._overseen(config, full)
        if is_nested(full):
            # Records, and what `with_verification` hands in, are the outer graph's own queue.
            if tasks and not any(is_record(task) or is_overwrite(task) for task in tasks):
                config = with_configurable(config, context.as_private_queue(full, tasks))
            return input, config
        if input is not None and (state := (yield from self._latest_state(full))):
            if isinstance(input, Command):
                self.check_command(input, state)
                input = _answered_by_id(input, state)
            elif is_reentry(full, state):
                return input, config
            elif self.would_lose_work(state):
                raise unfinished("New input", state)
            if tasks:
                reduce_tasks(state.values.get("tasks", []), [tasks])
        return input, config

    def _overseen(self, config: Any, full: RunnableConfig) -> RunnableConfig:
        known = full.get("configurable", {})
        saver = checkpointer_of(full, self)
        if is_nested(full) and _OVERSIGHT in known:
            return with_configurable(config, {_OVERSIGHT: known[_OVERSIGHT], _OWNS: False})
        is_stored = saver and known.get("thread_id") is not None and self.has_queue()
        lease = Lease(saver, known["thread_id"], "run") if is_stored else None
        return with_configurable(config, {_OVERSIGHT: RunContext(lease), _OWNS: True})

    def begin_run(self, config: Any) -> Steps[None]:
        if config["configurable"][_OWNS] and (lease := RunContext.of(config).lease):
            yield from lease.acquire()

    def around_chunks(
        self, chunks: Generator[Any, None, None], config: Any
    ) -> Generator[Any, None, None]:
        return RunContext.of(config).stop.watch(chunks) if config["configurable"][_OWNS] else chunks

    def on_reader_gone(self, config: Any) -> None:
        if config["configurable"][_OWNS]:
            RunContext.of(config).stop.reader_has_gone()

    def after_run(self, config: Any, error: BaseException | None) -> Steps[None]:
        if error is None:
            context.end_private_queue(config)
        if config["configurable"][_OWNS] and (lease := RunContext.of(config).lease):
            yield from lease.release()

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


def _answered_by_id(command: Command[Any], state: StateSnapshot) -> Command[Any]:
    """LangGraph keeps a bare answer, and a later resume would give it to the next question too."""
    if command.resume is None or is_answer_by_id(command.resume) or len(state.interrupts) != 1:
        return command
    return replace(command, resume={state.interrupts[0].id: command.resume})


def with_world(config: RunnableConfig | None, world: object) -> RunnableConfig:
    """The config for a `GuardedGraph`, with a note of whether it watches a world."""
    return (config or {}) if world is None else with_configurable(config, {_HAS_WORLD: True})


def with_configurable(config: RunnableConfig | None, values: dict[str, Any]) -> RunnableConfig:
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
