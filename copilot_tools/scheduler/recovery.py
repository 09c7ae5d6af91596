"""Keep finished tasks finished when a run of `task_workers` is not simply resumed."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command, StateSnapshot, StateUpdate

from .._langgraph.checkpoints import checkpointer_of, earlier_subgraph_run, stored_run, stored_sends
from .._langgraph.graphs import effective_config
from .._langgraph.intercepted import update_unguarded
from .._langgraph.nodes import is_nested, node_namespace
from .._state import as_dict
from .._steps import Steps, method
from ..attempts.additions import admit_additions
from ..tasks import context
from ..tasks.records import FINISHED, TaskRecord, is_record, merge, revised
from ..tasks.state import UNDER_WAY
from ..tasks.view import Queue
from .guarded_graph import GuardedGraph, RunContext, tasks_in, with_configurable
from .loop import Batch

logger = logging.getLogger(__name__)
QUEUE_PATH = "task_queue_path"
"""The metadata key by which a subgraph finds its own earlier runs in a thread."""
_RUN = "__task_workers_run"
_ENDLESS = 10**12


@dataclass
class Run:
    """What the steps of one call of the graph share."""

    step_limit: int
    """The caller's `recursion_limit`. How many steps a batch takes depends on timing alone."""
    batch: Batch | None = None
    stored_at: RunnableConfig | None = None
    bare_answer: Any = None

    @staticmethod
    def of(config: RunnableConfig) -> "Run":
        return cast(Run, config["configurable"][_RUN])


def before_dispatch(values: Any) -> tuple[Command[Any], str]:
    """An update, and the node that it is from, after which the queue is taken up anew."""
    return Command(update=values, goto="dispatch"), "work"


class WorkersGraph(GuardedGraph):
    """The graph that `task_workers` returns."""

    def would_lose_work(self, state: StateSnapshot) -> bool:
        return any(task.name == "work" for task in state.tasks)

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        supersteps = yield from super().before_update(config, supersteps)
        return [
            [
                StateUpdate(
                    *(before_dispatch(values) if node in (None, "work") else (values, node)), *rest
                )
                for values, node, *rest in updates
            ]
            for updates in supersteps
        ]

    def amend_state(
        self, state: StateSnapshot, saver: Any, subgraphs: bool
    ) -> Steps[StateSnapshot]:
        """Show each attempt that is under way as a run of `work`, with its subgraph's state."""
        started = [(i, a) for i, a in state.values.get(UNDER_WAY, {}).items() if a.get("started")]
        if not started or not state.tasks:
            return state
        ended = {task["id"] for task in state.values["tasks"] if task["status"] in FINISHED}
        # While the run is going, an answer would start a second run beside it.
        can_answer = state.interrupts or (state.metadata or {}).get("source") == "update"
        worker = dict(self.get_subgraphs()).get("work")
        tasks = []
        for assignment in (
            a for i, a in sorted(started, key=lambda p: p[1]["order"]) if i not in ended
        ):
            inner: Any = worker and stored_run(state.config, saver, f"work:{assignment['node']}")
            if worker and subgraphs:
                inner = yield method(worker, "get_state", inner, subgraphs=True)
            elif worker:
                inner = {
                    "configurable": {
                        k: inner["configurable"][k] for k in ("thread_id", "checkpoint_ns")
                    }
                }
            asked = tuple(assignment.get("interrupts", ())) if can_answer else ()
            own = {"id": assignment["node"], "name": "work", "interrupts": asked, "state": inner}
            tasks.append(state.tasks[0]._replace(**own, result=None))
        if not tasks:
            return state
        interrupts = tuple(interrupt for task in tasks for interrupt in task.interrupts)
        return state._replace(
            next=("work",) * len(tasks), tasks=tuple(tasks), interrupts=interrupts
        )

    def after_run(self, config: Any, error: BaseException | None) -> Steps[None]:
        try:
            if batch := Run.of(config).batch:
                yield from batch.close(error, partial(self._store_late, config))
        finally:
            yield from super().after_run(config, error)

    def _store_late(self, config: RunnableConfig, update: dict[str, Any]) -> Steps[None]:
        """Store the results of attempts that outlasted the graph's steps."""
        if stored_at := Run.of(config).stored_at:
            try:
                if lease := RunContext.of(config).lease:
                    yield from lease.confirm()
                yield update_unguarded(self, stored_at, before_dispatch(update))
            except Exception as error:  # the run's own error is on its way, and says more
                logger.warning("The latest results of tasks could not be stored: %s", error)

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        """As a subgraph, take over from an earlier run that the graph around it has abandoned.

        That happens on new input or `update_state`, which a subgraph has no way to refuse.
        """
        input, config = yield from super().before_run(input, config)
        full = effective_config(self, config)
        given = tasks_in(input)
        run = Run(full["recursion_limit"])
        config = {**with_configurable(config, {_RUN: run}), "recursion_limit": _ENDLESS}
        is_stored = is_nested(full) and checkpointer_of(full, self)
        # Only records are sure to be the same tasks as before: they are the outer graph's queue.
        if not is_stored or context.enclosing_attempt.get() or not any(map(is_record, given)):
            return input, config
        mark = {QUEUE_PATH: context.without_ids(node_namespace(full))}
        if earlier := (yield from earlier_subgraph_run(full, mark)):
            left = yield from self._left_by(earlier)
            if {t["id"] for t in left} & {t["id"] for t in given if is_record(t)}:
                input = {**as_dict(input), "tasks": [*given, *left]}
        return input, {**(config or {}), "metadata": {**(config or {}).get("metadata", {}), **mark}}

    def _left_by(self, config: Any) -> Steps[list[TaskRecord]]:
        """The queue of a run that did not finish. Tasks that were under way keep their start."""
        state = yield method(self, "get_state", config)
        if not state.tasks:
            return []
        records = state.values.get("tasks", [])
        records = merge(records, admit_additions(Queue(records), state.values.get("added", [])))
        saved = yield method(checkpointer_of(config), "get_tuple", config)
        sent = {job["task"]["id"]: job["task"] for job in stored_sends(saved)}
        return [
            revised(sent[task["id"]])
            if task["id"] in sent and sent[task["id"]]["revision"] == task["revision"]
            else task
            for task in records
        ]
