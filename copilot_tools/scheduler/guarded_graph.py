"""Refuse, before anything is stored, a call that would lose or repeat a thread's work."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from langchain_core.runnables import RunnableConfig, get_config_list
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, StateSnapshot

from .._errors import SetupError
from .._langgraph.channels import is_overwrite
from .._langgraph.checkpoints import checkpointer_of, is_reentry, stored_run
from .._langgraph.durability import DURABILITY, wait_until_stored
from .._langgraph.graphs import effective_config
from .._langgraph.intercepted import InterceptedGraph
from .._langgraph.interrupts import forget_bare_answer, is_answer_by_id
from .._langgraph.nodes import (
    graph_namespace,
    is_nested,
    keep_out_of_cache,
    node_attempt,
    node_namespace,
    node_run,
    root_checkpoint,
    step_memory,
)
from .._state import as_dict
from .._steps import Steps, arun_steps, method, run_steps
from ..tasks import context
from ..tasks.admission import reduce_tasks
from ..tasks.keys import as_private_queue, end_private_queue
from ..tasks.records import TaskRecord, as_items, is_record
from .answers import refuse_late_rejection
from .lease import Lease, Place
from .stop import Stop

_HAS_WORLD = "__watches_world"
_CONTEXT = "__queue_run_context"
_RETRIED_NODE = (
    "This node has raised, and its `retry_policy` would start the graph inside it anew, which "
    "forgets what that has done. Take the policy off the node, and after an error resume with "
    "graph.invoke(None, config)."
)
_OWNS = "__owns_queue_run_context"


class RunContext:
    """What the outermost of our graphs shares with those inside it, for one run."""

    def __init__(self, around: RunnableConfig, lease: Lease | None) -> None:
        self.around = around
        """The config that the outermost of our graphs was called with."""
        self.lease = lease
        self.stop = Stop()
        self.is_pausing = False
        self.is_verified = False

    @staticmethod
    def of(config: RunnableConfig) -> "RunContext":
        return cast(RunContext, config["configurable"][_CONTEXT])

    @staticmethod
    def is_outermost(config: RunnableConfig) -> bool:
        """Whether the outermost graph is ours, and so stores every step and drops none."""
        run = config.get("configurable", {}).get(_CONTEXT)
        return run is not None and not is_nested(run.around)

    def confirm_lease(self) -> Steps[None]:
        """Raise if another run, or a change, has had the thread since this run took it."""
        if self.lease:
            yield from self.lease.confirm()

    @contextmanager
    def noting_a_pause(self, config: RunnableConfig) -> Iterator[None]:
        """Notice if a node of the outermost graph pauses, which ends the run."""
        try:
            yield
        except GraphInterrupt:
            self.is_pausing |= not graph_namespace(config)
            raise


class GuardedGraph(InterceptedGraph):
    """The base of the graphs that `task_workers` and `with_verification` return."""

    def would_lose_work(self, state: StateSnapshot) -> bool:
        """Whether a fresh start from this state would forget tasks that are done or under way."""
        raise NotImplementedError

    def is_sending(self, state: StateSnapshot, saver: Any) -> Steps[bool]:
        """Whether a fresh start would forget calls of effects, some of which have been sent."""
        yield from ()
        return False

    def _has_work_to_lose(self, state: StateSnapshot, config: RunnableConfig) -> Steps[bool]:
        saver = checkpointer_of(config, self)
        return self.would_lose_work(state) or (yield from self.is_sending(state, saver))

    def has_queue(self) -> bool:
        """Whether `tasks` is the queue, and not a key of the user's own."""
        return True

    def may_run_again(self, tasks: list[Any]) -> bool:
        """Whether it does no harm to start it anew with these tasks."""
        return False

    def check_command(self, command: Command[Any], state: StateSnapshot) -> None:
        """Raise if a `Command` must not be given to the thread in this state."""

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        full = effective_config(self, config)
        saver = checkpointer_of(full, self)
        context.refuse_shallow(saver)
        keep_out_of_cache(full)
        known = full.get("configurable", {})
        if is_nested(full) and _CONTEXT in known:
            own = {_CONTEXT: known[_CONTEXT], _OWNS: False}
        else:
            has_thread = saver and known.get("thread_id") is not None
            lease = Lease(saver, known["thread_id"], "run", _place(full)) if has_thread else None
            own = {_CONTEXT: RunContext(full, lease), _OWNS: True}
        if saver:  # a start that is still on its way to the checkpointer protects nothing
            own[DURABILITY] = "sync"
        tasks = tasks_in(input) if self.has_queue() else []
        attempt = node_attempt(full)
        if step_memory().setdefault(__name__, attempt) < attempt and not self.may_run_again(tasks):
            raise SetupError(_RETRIED_NODE)
        # Records, and what `with_verification` hands in, are the outer graph's own queue.
        if is_nested(full) and tasks and not any(is_record(t) or is_overwrite(t) for t in tasks):
            own |= as_private_queue(full, tasks)
        if not is_nested(full) and input is not None:
            # Once now, so that a refusal stores nothing, and again when the thread is ours.
            yield from self._checked(input, full)
        if (
            not is_nested(full)
            and known.get("checkpoint_id")
            and (yield from self._latest_state(full))
        ):
            own["checkpoint_id"] = None  # LangGraph would take this resume for a replay
        return input, with_configurable(config, own)

    def begin_run(self, input: Any, config: Any) -> Steps[Any]:
        run = RunContext.of(config)
        full = effective_config(self, config)
        if not (saver := checkpointer_of(full, self)) or run.lease is None:
            return input
        if config["configurable"][_OWNS]:
            yield from run.lease.acquire()
        if config["configurable"][_OWNS] and is_nested(full):
            yield from wait_until_stored(run.around)
            yield from context.refuse_pruned_around(run.around)
            yield from forget_bare_answer(run.around)
        if self.has_queue():
            yield from context.refuse_pruned(stored_run(full, saver))
        return (
            input if is_nested(full) or input is None else (yield from self._checked(input, full))
        )

    def _checked(self, input: Any, config: RunnableConfig) -> Steps[Any]:
        """The input to run the thread with. It raises for one that would lose or repeat work."""
        state = yield from self._latest_state(config)
        if state is None:
            return input
        if isinstance(input, Command):
            self.check_command(input, state)
            refuse_late_rejection(input.resume, state)
            input = _answering_open_questions(input, state)
        elif is_reentry(config, state):
            return input
        elif (yield from self._has_work_to_lose(state, config)):
            raise unfinished("New input", state)
        if self.has_queue() and (tasks := tasks_in(input)):
            self.check_tasks(state.values.get("tasks", []), tasks)
        return input

    def check_tasks(self, queue: Sequence[TaskRecord], new: list[Any]) -> None:
        """Raise if these tasks cannot join the queue."""
        reduce_tasks(queue, [new])

    def is_pausing(self, config: Any) -> bool:
        return bool(config["configurable"][_OWNS]) and RunContext.of(config).is_pausing

    def around_chunks(
        self, chunks: Generator[Any, None, None], config: Any
    ) -> Generator[Any, None, None]:
        return RunContext.of(config).stop.watch(chunks) if config["configurable"][_OWNS] else chunks

    def on_reader_gone(self, config: Any) -> None:
        if config["configurable"][_OWNS]:
            RunContext.of(config).stop.reader_has_gone()

    def after_run(self, config: Any, error: BaseException | None) -> Steps[None]:
        if error is None:
            end_private_queue(config)
        run = RunContext.of(config)
        if config["configurable"][_OWNS] and run.lease:
            if is_nested(run.around):
                with suppress(
                    Exception
                ):  # again, in case the answer was stored after the first time
                    yield from forget_bare_answer(run.around)
            yield from run.lease.release()

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        full = effective_config(self, config)
        if state := (yield from self._latest_state(full)):
            if (yield from self._has_work_to_lose(state, full)):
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


def _place(config: RunnableConfig) -> Place | None:
    step = root_checkpoint(config) if is_nested(config) else None
    return Place(step, node_namespace(config), node_run(config)) if step else None


def _answering_open_questions(command: Command[Any], state: StateSnapshot) -> Command[Any]:
    """LangGraph would give a bare answer, or one that has been used, to the next question too."""
    if command.resume is None:
        return command
    asked = [question.id for question in state.interrupts]
    if is_answer_by_id(command.resume):
        return replace(command, resume={i: command.resume[i] for i in asked if i in command.resume})
    if len(asked) > 1:  # LangGraph refuses it
        return command
    return replace(command, resume=dict.fromkeys(asked, command.resume))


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
