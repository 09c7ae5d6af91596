"""Find a thread's queue among its subgraphs' checkpoints, and write it back so that it goes on."""

import warnings
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END, START
from langgraph.types import StateSnapshot

from .._errors import SetupError
from .._langgraph.channels import state_channels
from .._langgraph.checkpoints import checkpointer_of, stored_run, stored_sends
from .._langgraph.graphs import Graph, local_graph, only_way_into
from .._langgraph.intercepted import update_unguarded
from .._steps import Step, Steps, method
from ..attempts.log import was_accepted
from ..scheduler.assignments import Assignment, whole_queue
from ..scheduler.guarded_graph import unfinished
from ..scheduler.recovery import WorkersGraph, before_dispatch
from ..tasks.context import refuse_pruned
from ..tasks.records import TaskRecord, merge
from ..tasks.state import START_KEY, UNDER_WAY
from ..tasks.todos import as_todos
from .starts import going_on, is_waiting
from .turn_calls import unsent, without_calls
from .turn_sending import UNSENT
from .turn_tasks import queue_in
from .verified_graph import VerifiedGraph


class _Level(NamedTuple):
    """A graph, or a subgraph that it is in the middle of."""

    graph: Graph
    config: RunnableConfig
    state: StateSnapshot


class StoredQueue:
    """A thread's records and assignments, as the innermost unfinished graph has them."""

    def __init__(self, levels: list[_Level]) -> None:
        self._levels = levels
        self.records: list[TaskRecord] = []
        self.assignments: dict[str, Assignment] = {}
        for level in levels:
            self.records = merge(self.records, queue_in(level.state.values).records)
            self.assignments |= level.state.values.get(UNDER_WAY) or {}

    @classmethod
    def read(cls, graph: Graph, saver: Any, thread_id: Any) -> Steps["StoredQueue"]:
        config = stored_run({"configurable": {"thread_id": thread_id}}, saver)
        levels = [_Level(graph, config, (yield method(graph, "get_state", config)))]
        for outer in levels:
            # What is inside a worker is that worker's own.
            inside = (
                {} if isinstance(outer.graph, WorkersGraph) else dict(outer.graph.get_subgraphs())
            )
            for task in (task for task in outer.state.tasks if task.name in inside):
                inner: Any = inside[task.name]
                config = stored_run(outer.config, saver, f"{task.name}:{task.id}")
                if local_graph(inner) and task.name in outer.state.next:
                    level = _Level(inner, config, (yield method(inner, "get_state", config)))
                    levels += [level] if _shares_queue(level, outer) else []
        for level in levels:
            yield from refuse_pruned(level.config)
        return cls(levels)

    def prepare_write(self, changed: list[TaskRecord]) -> Steps[Step]:
        """The step that stores the queue with these records. It raises if that could lose work."""
        graph, config, state = self._levels[-1]
        if isinstance(graph, WorkersGraph):
            saved = yield method(checkpointer_of(config), "get_tuple", config)
            is_from_earlier_release = saved and stored_sends(saved)
            is_one_of_several = any(len(level.state.next) > 1 for level in self._levels[:-1])
            update = whole_queue(records := merge(self.records, changed), self.assignments)
            update |= {"todos": as_todos(records)} if "todos" in state.values else {}
            updates = (
                [] if is_from_earlier_release or is_one_of_several else [before_dispatch(update)]
            )
        else:
            updates = yield from self._updates_between_runs(changed)
        if not updates:
            raise unfinished("A change to the queue", self._levels[0].state)
        return update_unguarded(graph, config, *updates)

    def _updates_between_runs(self, changed: list[TaskRecord]) -> Steps[list[tuple[Any, str]]]:
        """How to store a change while no workers are under way. There may be no way."""
        graph, _, state = level = self._levels[-1]
        values: dict[str, Any] = {"tasks": changed}
        if len(self._levels) > 1 or any(task.result for task in state.tasks):
            return []
        if len(workers_in(graph)) > 1 and any(task["status"] == "pending" for task in changed):
            raise SetupError(
                "This graph has several `task_workers`, and none is under way, so it is not known "
                "which should take the tasks. Nothing was changed. Send them as new input."
            )
        source = _way_to_workers(graph)
        no_report = {"verification": None}
        # A pass does not speak for the changed queue.
        report = isinstance(graph, VerifiedGraph) and state.values.get("verification")
        first = [(no_report, "verify")] if report and report["passed"] else []
        is_unsent = bool(report and report.get(UNSENT))
        if is_unsent and (accepted := list(filter(was_accepted, changed))):
            if len(accepted) < len(changed):
                raise ValueError("Retry by themselves the tasks whose calls are left to send.")
            start = yield from _start_of_unsettled_turn(level)
            return [(values | {START_KEY: start}, "run")]  # so that only the sending goes on
        if isinstance(graph, VerifiedGraph) and source:
            if state.next == ("run",):
                return [(values, "start")]
            if not is_unsent and (start := (yield from _start_of_unsettled_turn(level))):
                start = start if is_waiting(start) else without_calls(start, unsent(start))
                reopened = {START_KEY: going_on(start) | {"reopened": True}}
                return [(values | no_report | reopened, "start")]
            return [*first, (values, START)]
        is_prepared = (state.metadata or {}).get("source") == "update" and not state.interrupts
        if source and (not state.next or (is_prepared and state.next == (_workers_node(graph),))):
            return [(values, source)]
        if state.next:
            return []
        warnings.warn(
            "The change is stored, and waits for the thread's next input. `invoke(None, config)` "
            "will do nothing, because it would have to run more of this graph than its workers.",
            stacklevel=6,
        )
        return [*first, (values, START), (None, END)]


def _start_of_unsettled_turn(level: _Level) -> Steps[dict[str, Any] | None]:
    """The start of the last turn, unless that passed or was undone. A new one would excuse it."""
    graph, config, state = level
    report = state.values.get("verification")
    has_failed = report and not report["passed"] and not report.get("undone")
    while has_failed and not state.values.get(START_KEY):
        if state.parent_config is None:
            raise SetupError(
                "The last turn failed its verification, and its start is no longer among the "
                "checkpoints. Nothing was changed. Send the tasks as new input."
            )
        earlier = config["configurable"] | state.parent_config["configurable"]
        state = yield method(graph, "get_state", {"configurable": earlier})
    return state.values.get(START_KEY) or None


def workers_in(graph: Any) -> list[WorkersGraph]:
    """Each `task_workers` in a graph, apart from those inside a worker."""
    if isinstance(graph, WorkersGraph):
        return [graph]
    inside = (inner for _, inner in graph.get_subgraphs() if local_graph(inner))
    return [found for inner in inside for found in workers_in(inner)]


def _shares_queue(inner: _Level, outer: _Level) -> bool:
    """Whether a subgraph has begun, and works on the outer queue and not on one of its own."""
    if inner.state.created_at is None:
        return False
    own, given = (queue_in(level.state.values).records for level in (inner, outer))
    return not given or not own or given[0]["id"] in {task["id"] for task in own}


def _workers_node(graph: Graph) -> str | None:
    found = (name for name, inner in graph.get_subgraphs() if isinstance(inner, WorkersGraph))
    return next(found, None)


def _way_to_workers(graph: Graph) -> str | None:
    """The node as from which an update leads to the workers, and to no other work before them."""
    if isinstance(graph, VerifiedGraph):
        inner: Any = dict(graph.get_subgraphs()).get("run")
        is_first = isinstance(inner, WorkersGraph) or (inner and _way_to_workers(inner) == START)
        return START if is_first else None
    source = (node := _workers_node(graph)) and only_way_into(graph, node)
    # A verification's own first node would be passed over.
    return source if source == START or START_KEY not in state_channels(graph) else None
