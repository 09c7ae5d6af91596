"""The tasks of a run that have not been handed out, indexed so that none is looked at twice."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from ..tasks.records import FINISHED, TaskRecord, outcome_of


class Backlog:
    """Every record of the queue, and which open tasks are ready, blocked or waiting."""

    def __init__(self, records: Iterable[TaskRecord], handed_out: Collection[str]) -> None:
        self.records = {task["id"]: task for task in records}
        self.changed: dict[str, TaskRecord] = {}
        """The records that have yet to be written to the state."""
        self._unmet: dict[str, int] = {}
        self._dependents: defaultdict[str, list[str]] = defaultdict(list)
        self._timers: list[tuple[float, str]] = []
        self._waiting: set[str] = set()
        open_tasks = (t for t in self.records.values() if t["status"] not in FINISHED)
        self._ready = [
            _rank(t) for t in open_tasks if t["id"] not in handed_out and self._is_free(t)
        ]
        heapify(self._ready)

    def __len__(self) -> int:
        """How many tasks are ready."""
        return len(self._ready)

    def add(self, tasks: list[TaskRecord]) -> None:
        """Take in the result of `admit`: new tasks, and new revisions of finished ones."""
        for task in tasks:
            self.records[task["id"]] = self.changed[task["id"]] = task
        for task in tasks:
            if task["status"] not in FINISHED and self._is_free(task):
                self.make_ready(task["id"])

    def update(self, task: TaskRecord) -> None:
        """Take in a new revision of a task that was handed out."""
        self.records[task["id"]] = self.changed[task["id"]] = task
        if task["status"] != "done":
            return
        for dependent in self._dependents.pop(task["id"], ()):
            self._unmet[dependent] -= 1
            if not self._unmet[dependent]:
                self.make_ready(dependent)

    def take(self, count: int) -> list[TaskRecord]:
        """Remove the first few of the ready tasks."""
        return [self.records[heappop(self._ready)[-1]] for _ in range(min(count, len(self)))]

    def make_ready(self, task_id: str) -> None:
        self._waiting.discard(task_id)
        heappush(self._ready, _rank(self.records[task_id]))

    def wait(self, task_id: str, until: float | None = None) -> None:
        """Set a task aside until a time, or else until `make_ready`."""
        self._waiting.add(task_id)
        if until is not None:
            heappush(self._timers, (until, task_id))

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else inf

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def due(self, now: float) -> list[str]:
        """Remove the waiting tasks whose time has come."""
        found = []
        while self.next_timer <= now:
            found.append(heappop(self._timers)[1])
        self._waiting.difference_update(found)
        return found

    def waiting_with_baseline(self) -> list[TaskRecord]:
        """The waiting tasks that have left a mark on the world, which no other may add to."""
        return [self.records[i] for i in sorted(self._waiting) if "baseline" in self.records[i]]

    def inputs_of(self, task: TaskRecord) -> list[tuple[TaskRecord, Any]]:
        """Each task that this one depends on, with what it produced."""
        needed = (self.records.get(i) for i in dict.fromkeys(task.get("depends_on", ())))
        return [(other, outcome_of(other)) for other in needed if other]

    def _is_free(self, task: TaskRecord) -> bool:
        """Whether the task waits for no other. If it does, that is noted."""
        if "depends_on" not in task or task["status"] == "current":
            return True
        known = self.records
        unmet = {i for i in task["depends_on"] if i not in known or known[i]["status"] != "done"}
        for task_id in unmet:
            self._dependents[task_id].append(task["id"])
        self._unmet[task["id"]] = len(unmet)
        return not unmet


def _rank(task: TaskRecord) -> tuple[bool, bool, int, int, str]:
    # A task that has left its mark on the world goes on before any other can add to that.
    is_new = "baseline" not in task
    return (
        is_new,
        task["status"] != "current",
        -task.get("priority", 0),
        task["position"],
        task["id"],
    )
