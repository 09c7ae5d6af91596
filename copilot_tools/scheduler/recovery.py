"""Keep finished tasks finished when a run of `task_workers` is not simply resumed."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, PregelTask, StateSnapshot, StateUpdate

from .._langgraph.checkpoints import (
    checkpointer_of,
    ran_beside,
    stored_at,
    stored_run,
    stored_sends,
    subgraph_runs,
    was_dropped,
)
from .._langgraph.graphs import effective_config, keeps_checkpoints
from .._langgraph.intercepted import update_unguarded
from .._langgraph.nodes import is_nested, is_replay, node_namespace, root_checkpoint
from .._state import as_dict
from .._steps import Steps, method
from ..attempts.team import Team
from ..migrations.records import assignment_from_send
from ..tasks import context
from ..tasks.admission import admit_or_fail, reduce_tasks, resent_error, resent_with_changes
from ..tasks.context import refuse_pruned
from ..tasks.records import FINISHED, TaskRecord, is_record, merge, revised, without
from ..tasks.state import START_KEY, UNDER_WAY, read_queue
from .assignments import Assignment, attempt_namespace, upgraded_queue
from .guarded_graph import GuardedGraph, RunContext, tasks_in, with_configurable
from .loop import Scheduler
from .write_ahead import WriteAheadLog

logger = logging.getLogger(__name__)
IS_QUEUE = "is_task_queue"
QUEUE_PATH = "task_queue_path"
"""The metadata keys by which a subgraph finds earlier runs in a thread, and knows its own."""
REPEATABLE = "__task_workers_repeatable"
"""The key in the graph's own `configurable` that holds its `Repeatable`."""
TEAM = "__task_workers_team"
"""The key beside it that holds its `Team`."""
HAS_EFFECTS = "__task_workers_have_effects"
"""The key beside it that says whether it sends calls."""
WORLD = "__task_workers_world"
"""The key beside it that holds its world, if it has one."""
_INVOCATION = "__task_workers_invocation"
_ENDLESS = 10**12


@dataclass
class Invocation:
    """What the steps of one call of the graph share."""

    step_limit: int
    """The caller's `recursion_limit`. How many steps the work takes depends on timing alone."""
    scheduler: Scheduler | None = None
    stored_at: RunnableConfig | None = None
    bare_answer: Any = None
    taken_over: dict[str, Assignment] = field(default_factory=dict)
    """The attempts that a dropped run had under way."""
    verified_world: str | None = None
    """The id of the world that a `verification_node` in the caller's graph watches."""

    @staticmethod
    def of(config: RunnableConfig) -> "Invocation":
        return cast(Invocation, config["configurable"][_INVOCATION])


def before_dispatch(values: Any) -> tuple[Command[Any], str]:
    """An update, and the node that it is from, after which the queue is taken up anew."""
    return Command(update=values, goto="dispatch"), "work"


class WorkersGraph(GuardedGraph):
    """The graph that `task_workers` returns."""

    def would_lose_work(self, state: StateSnapshot) -> bool:
        return any(task.name == "work" for task in state.tasks)

    def may_run_again(self, tasks: list[Any]) -> bool:
        """Only a node's own tasks keep their idempotency keys."""
        own = (self.config or {})["configurable"]
        is_harmless = own[REPEATABLE].everything and not own[HAS_EFFECTS]
        return is_harmless and not any(map(is_record, tasks))

    def check_tasks(self, queue: Sequence[TaskRecord], new: list[Any]) -> None:
        unmarked = [without(task, "resent") if "resent" in task else task for task in queue]
        records = reduce_tasks(unmarked, [new])
        if resent := resent_with_changes(records):
            raise resent_error(resent[0])
        for task in records:
            if task["status"] not in FINISHED:
                self.team.runner_for(task)

    @property
    def team(self) -> Team:
        return cast(Team, (self.config or {})["configurable"][TEAM])

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        supersteps = yield from super().before_update(config, supersteps)
        return [list(map(_leading_to_dispatch, updates)) for updates in supersteps]

    def amend_state(
        self, state: StateSnapshot, saver: Any, subgraphs: bool
    ) -> Steps[StateSnapshot]:
        """Add what was stored ahead of the step, and show each attempt as a run of `work`."""
        if not state.tasks or not state.values.get(UNDER_WAY):
            return state
        address = stored_run(state.config, saver)
        namespace = address["configurable"]["checkpoint_ns"]
        records = read_queue(state.values).records
        step = state.tasks[0]
        if step.result is None:
            log = WriteAheadLog(address, namespace, step.id)
            changed, handed = yield from log.replay(records, state.values[UNDER_WAY])
            records = merge(records, changed)
            assignments = {i: a for i, a in (state.values[UNDER_WAY] | handed).items() if a}
            state = state._replace(values=state.values | {"tasks": records, UNDER_WAY: assignments})
        # While the run is going, an answer would start a second run beside it.
        can_answer = bool(state.interrupts) or (state.metadata or {}).get("source") == "update"
        current = {task["id"] for task in records if task["status"] == "current"}
        by_id = {task["id"]: task for task in records}
        tasks: list[PregelTask] = []
        for task_id, assignment in sorted(
            state.values[UNDER_WAY].items(), key=lambda p: p[1]["order"]
        ):
            if task_id in current or assignment.get("interrupts"):
                inner = stored_at(
                    saver,
                    address["configurable"]["thread_id"],
                    attempt_namespace(assignment, namespace),
                )
                own = {
                    "id": assignment["node"],
                    "name": "work",
                    "interrupts": tuple(assignment.get("interrupts", ())) if can_answer else (),
                    "state": (yield from self._state_of_worker(by_id[task_id], inner, subgraphs)),
                }
                tasks.append(step._replace(**own, result=None))
        if not tasks:
            return state
        interrupts = tuple(interrupt for task in tasks for interrupt in task.interrupts)
        return state._replace(
            next=("work",) * len(tasks), tasks=tuple(tasks), interrupts=interrupts
        )

    def _state_of_worker(
        self, task: TaskRecord, address: RunnableConfig, subgraphs: bool
    ) -> Steps[Any]:
        """What LangGraph gives for a subgraph: its state, or else the config that reads it."""
        if self.team.why_nobody_takes(task):
            return None
        worker = self.team.runner_for(task).worker.body
        if not keeps_checkpoints(worker):
            return None
        if subgraphs:
            return (yield method(worker, "get_state", address, subgraphs=True))
        known = address["configurable"]
        return {"configurable": {name: known[name] for name in ("thread_id", "checkpoint_ns")}}

    def after_run(self, config: Any, error: BaseException | None) -> Steps[None]:
        try:
            if scheduler := Invocation.of(config).scheduler:
                yield from scheduler.close(error, partial(self._store_late, config))
        finally:
            yield from super().after_run(config, error)

    def _store_late(self, config: RunnableConfig, update: dict[str, Any]) -> Steps[None]:
        """Store the results of attempts that outlasted the graph's steps."""
        if address := Invocation.of(config).stored_at:
            try:
                yield from RunContext.of(config).confirm_lease()
                yield update_unguarded(self, address, before_dispatch(update))
            except Exception as error:  # the run's own error is on its way, and says more
                logger.warning("The latest results of tasks could not be stored: %s", error)

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        input, config = yield from super().before_run(input, config)
        full = effective_config(self, config)
        invocation = Invocation(full["recursion_limit"], verified_world=_verified_world(input))
        config = with_configurable(config, {_INVOCATION: invocation})
        if self._works_the_outer_queue(input, full):
            marks = {IS_QUEUE: True, QUEUE_PATH: _path(full)}
            config["metadata"] = {**config.get("metadata", {}), **marks}
        return input, {**config, "recursion_limit": _ENDLESS}

    def begin_run(self, input: Any, config: Any) -> Steps[Any]:
        """As a subgraph, take over from the runs whose results never reached the graph around it.

        That graph drops a step on new input or `update_state`, which a subgraph cannot refuse.
        """
        input = yield from super().begin_run(input, config)
        full = effective_config(self, config)
        if not self._works_the_outer_queue(input, full):
            return input
        tasks = tasks_in(input)
        titles = {(task["id"], task["title"]) for task in tasks if is_record(task)}
        for run in (yield from _lost_runs(full)):
            address = stored_run(run.config, checkpointer_of(full))
            records, assignments = yield from self._left_in(address)
            if titles.isdisjoint((task["id"], task["title"]) for task in records):
                continue
            logger.info("The workers take over from a run that was dropped.")
            tasks += records
            # No other worker can go on from those checkpoints.
            if run.metadata[QUEUE_PATH] == _path(full):
                Invocation.of(config).taken_over = assignments
        return {**as_dict(input), "tasks": tasks}

    def _works_the_outer_queue(self, input: Any, config: RunnableConfig) -> bool:
        """Only records are sure to be the same tasks as before: they are the outer graph's own."""
        is_stored = is_nested(config) and checkpointer_of(config, self)
        if not is_stored or context.enclosing_attempt.get():
            return False
        return any(map(is_record, tasks_in(input)))

    def _left_in(self, address: RunnableConfig) -> Steps[tuple[list[TaskRecord], dict[str, Any]]]:
        """The queue of an earlier run, and its attempts, which go on in their own namespaces."""
        yield from refuse_pruned(address)
        state = yield method(self, "get_state", address)
        queue = read_queue(state.values)
        records = merge(queue.records, admit_or_fail(queue.records, state.values.get("added", [])))
        assignments = dict(state.values.get(UNDER_WAY) or {})
        saved = yield method(checkpointer_of(address), "get_tuple", address)
        for sent, task in zip(stored_sends(saved), state.tasks, strict=False):
            if task.result is None:
                records = merge(records, [revised(sent["task"])])
                pause: Any = (list(task.interrupts), []) if task.interrupts else None
                assignments[sent["task"]["id"]] = assignment_from_send(sent, task.id, pause)
        changed, upgraded = upgraded_queue(records, assignments)
        namespace = address["configurable"]["checkpoint_ns"]
        moved = {i: {"graph": namespace, **a} for i, a in (assignments | upgraded).items()}
        return merge(records, changed), moved


def _lost_runs(config: RunnableConfig) -> Steps[list[Any]]:
    """Of this node's last run, and the latest of other nodes, those whose results were lost."""
    own_step = root_checkpoint(config) or ""
    thread_id = config["configurable"]["thread_id"]
    saver = checkpointer_of(config)
    runs = yield from subgraph_runs(config, {IS_QUEUE: True})
    if not runs:  # an earlier release marked a run only with its path
        runs = yield from subgraph_runs(config, {QUEUE_PATH: _path(config)})
    others: list[Any] = [run for run in runs if _step_of(run) != own_step]
    others.sort(key=lambda run: run.checkpoint["id"])
    lost = []
    for path, run in {run.metadata[QUEUE_PATH]: run for run in others}.items():
        step = _step_of(run)
        if path != _path(config) and step != _step_of(others[-1]):
            continue
        is_lost = step < own_step and (yield from was_dropped(saver, thread_id, step))
        if not is_lost and not is_replay(config):
            is_lost = yield from ran_beside(saver, thread_id, own_step, step)
        if is_lost:
            lost.append(run)
    return lost


def _step_of(run: Any) -> str:
    """The id of the outermost graph's checkpoint from which a subgraph was run."""
    return str(run.metadata["parents"][""])


def _path(config: RunnableConfig) -> str:
    return context.without_ids(node_namespace(config))


def _leading_to_dispatch(update: StateUpdate) -> StateUpdate:
    values, node, *rest = update
    if node in (None, "work"):
        redirected: Any = before_dispatch(values)
        return StateUpdate(*redirected, *rest)
    return update


def _verified_world(input: Any) -> Any:
    with suppress(TypeError):  # a resume, or a `Command`
        return (as_dict(input).get(START_KEY) or {}).get("world_id")
    return None
