"""Hand out tasks ahead of time, so that a free worker need not wait for a checkpoint.

No attempt starts before an earlier step has stored its assignment, with its task's key and
baseline. So after a crash it is known which tasks may have run, and where their checkpoints are.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Annotated, Any, NotRequired, TypeAlias
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.types import Interrupt
from typing_extensions import TypedDict

from .._langgraph.channels import delta_channel, overwrite
from .._steps import Steps
from ..attempts.checks import TaskChecker
from ..migrations.records import upgrade_assignment
from ..tasks.keys import draw_key
from ..tasks.records import FINISHED, RECORD_VERSION, TaskRecord, revised, without
from ..tasks.state import UNDER_WAY
from ..tasks.view import Queue
from .backlog import Backlog
from .strays import StrayCheck

_TASKS_PER_WORKER = 16
_FEWEST = 64
_MOST = 1024


class Assignment(TypedDict):
    """What is stored about a task from when it is handed out until its attempt has ended."""

    version: int
    node: str
    """The id in the attempt's namespace."""
    order: int
    """The task's rank among the finished, so that this does not depend on timing."""
    key: NotRequired[str]
    """The task's idempotency key, which its record has only once it has started."""
    graph: NotRequired[str]
    """The namespace of the run that began the attempt, if this run has taken over from that."""
    interrupts: NotRequired[list[Interrupt]]
    decided: NotRequired[dict[str, Any]]
    """By interrupt: the approvals and rejections that the worker has yet to be given."""
    answers: NotRequired[list[Any]]
    """What the worker's own calls of `interrupt` have been told so far."""


def new_assignment(order: int, key: str | None = None) -> Assignment:
    """An assignment whose attempt has a namespace that nothing has used."""
    assignment = Assignment(version=RECORD_VERSION, node=str(uuid4()), order=order)
    return {**assignment, "key": key} if key else assignment


def attempt_namespace(assignment: Assignment, graph: str) -> str:
    """Where the attempt's subgraphs keep their checkpoints, given the workers' own namespace."""
    around = assignment.get("graph", graph)
    return "|".join(filter(None, [around, f"work:{assignment['node']}"]))


def upgraded_queue(
    records: Sequence[TaskRecord], stored: Mapping[str, Any]
) -> tuple[list[TaskRecord], dict[str, Assignment]]:
    """The records that change, and the assignments that do, when those are from version 2."""
    changed = []
    assignments = {}
    if any("version" not in assignment for assignment in stored.values()):
        for task in records:
            if (old := stored.get(task["id"])) and "version" not in old:
                assignments[task["id"]], fields = upgrade_assignment(old, task)
                changed.append(revised(task, **fields))
    return changed, assignments


def _apply(held: Mapping[str, Assignment], writes: Sequence[Any]) -> dict[str, Assignment]:
    merged = dict(held)
    for write in writes:
        merged |= write
    return {task_id: assignment for task_id, assignment in merged.items() if assignment}


Assignments: TypeAlias = Annotated[dict[str, Any], delta_channel(_apply)]
"""The assignments by task id. A write holds those that changed, with `None` for one that ended."""


def whole_queue(
    records: Iterable[TaskRecord], assignments: Mapping[str, Assignment]
) -> dict[str, Any]:
    """An update that replaces the queue, and so does not depend on which writes were stored."""
    values = {"tasks": list(records), UNDER_WAY: dict(assignments)}
    return {key: overwrite(delta_channel(_apply), value, {}, key) for key, value in values.items()}


class Prefetcher:
    """The tasks that have been handed out: waiting for a worker, running or paused."""

    def __init__(
        self,
        backlog: Backlog,
        stored: Mapping[str, Assignment],
        checker: TaskChecker,
        width: int,
        config: RunnableConfig,
        strays: StrayCheck | None,
    ) -> None:
        self._strays = strays
        self._config = config
        self._backlog = backlog
        self._checker = checker
        self._width = width
        self._size = max(width, min(_MOST, max(_FEWEST, _TASKS_PER_WORKER * width)))
        self.assignments = dict(sorted(stored.items(), key=lambda item: item[1]["order"]))
        self.changed: dict[str, Assignment | None] = {}
        """What has yet to be written to the state."""
        self.next = deque(self.assignments)
        """The ids of those that wait for a worker."""
        self.resumed = set(self.assignments)
        """Those that an earlier run, or an earlier part of this attempt, may have worked on."""
        self.begun = set[str]()
        """Those that came with a baseline, and so may have changed the world before."""
        orders = (assignment["order"] + 1 for assignment in stored.values())
        self._next_order = max([Queue(list(backlog.records.values())).next_order, *orders])
        self._refill_at = 0.0
        self._search_at = 0.0

    def note(self, task_id: str, assignment: Assignment) -> None:
        self.assignments[task_id] = self.changed[task_id] = assignment

    def renew(self, task_id: str) -> None:
        """Give the task a new namespace, so that nothing goes on from what is in the old one."""
        old = self.assignments[task_id]
        self.note(task_id, new_assignment(old["order"], old.get("key")))

    def release(self, task_id: str) -> None:
        """End an assignment."""
        del self.assignments[task_id]
        self.changed[task_id] = None
        self.resumed.discard(task_id)
        self.begun.discard(task_id)
        self.look_again()

    def give_back(self, task_ids: list[str]) -> None:
        """Take back tasks that never started. Their baselines would be stale by the next run."""
        for task_id in (i for i in task_ids if i not in self.resumed):
            if "baseline" in (task := self._backlog.records[task_id]) and task_id not in self.begun:
                self._backlog.update(revised(without(task, "baseline")))
            self.release(task_id)

    def look_again(self) -> None:
        """Say that a task may have become free to hand out."""
        self._refill_at = 0.0

    @property
    def refill_at(self) -> float:
        """When `refill` may next find something."""
        return self._refill_at if self._backlog else inf

    def refill(self) -> Steps[None]:
        """Hand out ready tasks that can work beside all that are handed out already."""
        began = time.monotonic()
        taken = list[TaskRecord]()
        count = len(self.next)
        # Most often the first few will do. A search of all the rest gets a tenth of the time.
        is_search = began >= self._search_at
        backlog = self._backlog
        is_lone = self._width == 1 and self._checker.world and not self._checker.records
        try:
            while tasks := backlog.take(1 if is_lone else self._size):
                taken += tasks
                for task in (yield from self._begin(tasks)):
                    self._hand_out(task)
                if is_lone or not is_search or len(self.next) - count >= self._size:
                    break
        finally:
            is_all = is_lone or not backlog
            passed_over = [task["id"] for task in taken if task["id"] not in self.assignments]
            for task_id in passed_over:
                backlog.make_ready(task_id)
        if is_search:
            self._search_at = began + 10 * (time.monotonic() - began)
        self._refill_at = 0.0 if not passed_over else inf if is_all else self._search_at

    def _hand_out(self, task: TaskRecord) -> None:
        before = self._backlog.records[task["id"]]
        if "baseline" in before:
            self.begun.add(task["id"])
        elif "baseline" in task:
            self._backlog.update(revised(task))
        key = None if "idempotency_key" in task else draw_key(task, self._config)
        self.note(task["id"], new_assignment(self._next_order, key))
        self.next.append(task["id"])
        self._next_order += 1

    def _begin(self, tasks: list[TaskRecord]) -> Steps[list[TaskRecord]]:
        """Those of `tasks` that may begin now, each with its baseline if it needs one."""
        checker = self._checker
        records = self._backlog.records
        if checker.world is None:
            return tasks
        others = {task["id"]: task for task in self._backlog.waiting_with_baseline()}
        others |= {i: records[i] for i in self.assignments if records[i]["status"] not in FINISHED}
        if not checker.records:
            # With nobody else at work, a task answers for the whole world, as rules need it to.
            if not others and (self._width == 1 or checker.has_rules(tasks[0])):
                if self._strays:
                    yield from self._strays.end_period(records.values())
                return [(yield from checker.begin_alone(tasks[0]))]
            if self._width == 1 or any(map(checker.has_rules, others.values())):
                return []
            tasks = [task for task in tasks if not checker.has_rules(task)]
            if self._strays and tasks:
                yield from self._strays.begin_period(records.values())
        together = yield from checker.begin_together([*others.values(), *tasks])
        return [task for task in together if task["id"] not in others]
