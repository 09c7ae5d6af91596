"""Store what a step has done so far, so that it can start a task without first having to end.

One write holds all the starts that are due, and the results that have come since the last write.
The step's own update holds all of that again, so these are read only if the step never ended.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._steps import Steps
from ..attempts.store import LogStore
from ..tasks.admission import admit_or_fail
from ..tasks.records import TaskRecord, merge, without
from .assignments import Assignment, upgraded_queue

_LARGE_AND_FIXED = ("data", "changes", "rules")


class WriteAheadLog:
    """That of one step."""

    def __init__(self, config: RunnableConfig, namespace: str, step_id: str) -> None:
        self._store = LogStore.of(config, "step", namespace, step_id)
        self._tasks: dict[str, TaskRecord] = {}
        self._assignments: dict[str, Assignment | None] = {}
        self._added: set[str] = set()

    def write(
        self,
        tasks: Mapping[str, TaskRecord],
        assignments: Mapping[str, Assignment | None],
        added: Sequence[TaskRecord],
    ) -> Steps[None]:
        """Given all that the step has changed, and its workers added, store what is new."""
        if self._store is None:
            return
        changed = {i: task for i, task in tasks.items() if self._tasks.get(i) is not task}
        written = self._assignments
        handed = {i: a for i, a in assignments.items() if i not in written or written[i] is not a}
        value = {
            "tasks": [without(task, *_LARGE_AND_FIXED) for task in changed.values()],
            "assignments": handed,
            "added": [task for task in added if task["id"] not in self._added],
        }
        yield self._store.append(value)
        self._tasks |= changed
        self._assignments |= handed
        self._added.update(task["id"] for task in added)

    def replay(
        self, records: Sequence[TaskRecord], assignments: Mapping[str, Any]
    ) -> Steps[tuple[list[TaskRecord], dict[str, Assignment | None]]]:
        """The records and assignments that have changed, given those from before the step."""
        upgraded, current = upgraded_queue(records, assignments)
        handed: dict[str, Assignment | None] = dict(current)
        values = (yield from self._store.read()) if self._store else []
        if not values:
            return upgraded, handed
        added = [task for value in values for task in value["added"]]
        changed = merge(upgraded, admit_or_fail(records, added))
        known: dict[str, Any] = {task["id"]: task for task in [*records, *changed]}
        for value in values:
            handed |= value["assignments"]
        stored = (task for value in values for task in value["tasks"] if task["id"] in known)
        return merge(changed, (_whole(task, known[task["id"]]) for task in stored)), handed


def _whole(stored: Any, known: Mapping[str, Any]) -> Any:
    return stored | {name: known[name] for name in _LARGE_AND_FIXED if name in known}
