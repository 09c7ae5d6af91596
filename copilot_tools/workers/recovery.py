"""Keep finished tasks finished when a run of `task_workers` is not simply resumed."""

from typing import Any

from langgraph.types import StateSnapshot, StateUpdate

from .. import _compat
from .._state import as_dict
from .._steps import Steps, method
from ..queue import context
from ..queue.guard import GuardedGraph, tasks_in
from ..queue.records import TaskRecord, is_record, merge, revised
from ..queue.view import Queue
from .additions import admit_additions

QUEUE_PATH = "task_queue_path"
"""The metadata key by which a subgraph finds its own earlier runs in a thread."""


class WorkersGraph(GuardedGraph):
    """The graph that `task_workers` returns."""

    def would_lose_work(self, state: StateSnapshot) -> bool:
        return any(task.name == "work" for task in state.tasks)

    def before_update(self, config: Any, supersteps: Any) -> Steps[Any]:
        supersteps = yield from super().before_update(config, supersteps)
        # As if from a worker, so that `dispatch` runs next and hands out what was added.
        return [
            [StateUpdate(values, node or "work", *rest) for values, node, *rest in updates]
            for updates in supersteps
        ]

    def before_run(self, input: Any, config: Any) -> Steps[tuple[Any, Any]]:
        """As a subgraph, take over from an earlier run that the graph around it has abandoned.

        That happens on new input or `update_state`, which a subgraph has no way to refuse.
        """
        input, config = yield from super().before_run(input, config)
        full, given = _compat.effective_config(self, config), tasks_in(input)
        is_stored = _compat.is_nested(full) and _compat.checkpointer_of(full, self)
        # Only records are sure to be the same tasks as before: they are the outer graph's queue.
        if not is_stored or context.enclosing_attempt.get() or not any(map(is_record, given)):
            return input, config
        mark = {QUEUE_PATH: context.without_ids(_compat.node_namespace(full))}
        if earlier := (yield from _compat.earlier_subgraph_run(full, mark)):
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
        saved = yield method(_compat.checkpointer_of(config), "get_tuple", config)
        sent = {job["task"]["id"]: job["task"] for job in _compat.stored_sends(saved)}
        return [
            revised(sent[task["id"]])
            if task["id"] in sent and sent[task["id"]]["revision"] == task["revision"]
            else task
            for task in records
        ]
