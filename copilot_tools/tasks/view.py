"""Questions about a queue: what is ready, blocked or finished. Nothing here changes it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from typing_extensions import TypedDict

from .._text import printable, some
from .records import FAILED, FINISHED, TaskRecord, merge

_STATUSES = ("current", "pending", *FINISHED)


class TaskLists(TypedDict):
    """The queue as lists of titles, which is what `task_lists` returns.

    >>> from copilot_tools import task_lists
    >>> lists: TaskLists = task_lists({"done_tasks": ["Refund A17"]})
    >>> lists["done_tasks"], lists["current_task"]
    (['Refund A17'], None)
    """

    tasks_to_process: list[str]
    current_task: str | None
    done_tasks: list[str]
    failed_tasks: list[str]


@dataclass(frozen=True)
class Queue:
    """The task records of one state, in the order in which they were added."""

    records: Sequence[TaskRecord]
    current_title: str | None = None
    """Which task is this agent's, when parallel branches have left several current."""
    subagent: str | None = None
    """Set for a subagent, which sees only the tasks that it added itself."""
    agent: str | None = None
    """The agent that is looking, or "" if it has no name. Others' tasks are never its to take."""

    def having(self, status: str) -> list[TaskRecord]:
        """The tasks with this status. Finished ones come in the order in which they finished."""
        found = [record for record in self.records if record["status"] == status]
        if self.subagent:
            found = [record for record in found if record.get("subagent") == self.subagent]
        if status in FINISHED:
            found.sort(key=lambda record: record.get("finished", 0))
        return found

    def with_changes(self, changed: Sequence[TaskRecord]) -> "Queue":
        return replace(self, records=merge(self.records, changed))

    def is_for_another(self, task: TaskRecord) -> bool:
        """Whether the task is assigned to an agent other than the one that is looking."""
        if self.agent is None or "assigned" in task:
            return False
        return task.get("assignee", self.agent) != self.agent

    def open_tasks(self) -> list[TaskRecord]:
        return [*self.having("current"), *self.having("pending")]

    def named(self, name: str) -> list[TaskRecord]:
        """The task with this id, or else those with this title. Open ones hide finished ones."""
        visible = [task for status in _STATUSES for task in self.having(status)]
        for is_named in (
            lambda task: task["id"] == name,
            lambda task: task["title"] == name,
            lambda task: _loosely(task["title"]) == _loosely(name),
        ):
            if found := list(filter(is_named, visible)):
                return [task for task in found if task["status"] not in FINISHED] or found
        return []

    @property
    def current(self) -> TaskRecord | None:
        claimed = [task for task in self.having("current") if not self.is_for_another(task)]
        own = (record for record in claimed if record["title"] == self.current_title)
        return next(own, claimed[0] if claimed else None)

    @property
    def assigned(self) -> TaskRecord | None:
        """The one task of a worker under `task_workers`, which is always its first record."""
        is_workers = self.records and "assigned" in self.records[0] and not self.subagent
        return self.records[0] if is_workers else None

    @property
    def finished_count(self) -> int:
        return sum(record["status"] in FINISHED for record in self.records)

    @property
    def next_order(self) -> int:
        """Where the next task to finish goes in the done or failed list."""
        return max((record.get("finished", -1) for record in self.records), default=-1) + 1

    def ready(self) -> list[TaskRecord]:
        """The pending tasks that wait for nothing, in the order in which they are handed out."""
        if self.assigned:
            return []
        done = {record["id"] for record in self.records if record["status"] == "done"}
        ready = [r for r in self.having("pending") if done.issuperset(r.get("depends_on", ()))]
        ready = [record for record in ready if not self.is_for_another(record)]
        return sorted(ready, key=lambda record: -record.get("priority", 0))

    def blocked(self) -> list[TaskRecord]:
        """The pending tasks that depend, however indirectly, on one that will not be done."""
        waiting = defaultdict(list)
        for record in self.having("pending"):
            for task_id in record.get("depends_on", ()):
                waiting[task_id].append(record["id"])
        alive = {r["id"] for r in self.records if r["status"] not in FAILED} if waiting else set()
        lost = [task_id for task_id in waiting if task_id not in alive]
        for task_id in lost:
            lost += waiting.pop(task_id, ())
        hopeless = set(lost)
        return [record for record in self.having("pending") if record["id"] in hopeless]

    def double_claimed(self) -> list[TaskRecord]:
        """The tasks that two branches both took, or both finished."""
        claimed = ((record, record.get("claims", ())) for record in self.records)
        return [r for r, claims in claimed if len(claims) > len({c.split(":")[0] for c in claims})]

    def resent(self) -> list[TaskRecord]:
        """The finished tasks whose ids have come again, where nobody has been told of that yet."""
        return [record for record in self.records if record.get("resent")]

    def lists(self) -> TaskLists:
        current = self.current
        others = [record for record in self.having("current") if record is not current]
        return {
            "tasks_to_process": titles([*others, *self.having("pending")]),
            "current_task": current["title"] if current else None,
            "done_tasks": titles(self.having("done")),
            "failed_tasks": titles(self.having("failed")),
        }

    def summary(self) -> str:
        """Counts and the first few titles, short however long the queue is."""
        lists = self.lists()
        current = lists["current_task"]
        groups = {
            "Pending": lists["tasks_to_process"],
            "Done": lists["done_tasks"],
            "Failed": lists["failed_tasks"],
        }
        troubles = {
            "Cancelled": titles(self.having("cancelled")),
            "Blocked by a failed, cancelled or unknown task": titles(self.blocked()),
            "Sent again under a used id, and not run": titles(self.resent()),
            "Claimed twice, so perhaps done twice": titles(self.double_claimed()),
        }
        for task in filter(self.is_for_another, self.open_tasks()):
            troubles.setdefault(f"For {printable(task['assignee'])}", []).append(task["title"])
        groups |= {label: found for label, found in troubles.items() if found}
        lines = [f"Current: {'none' if current is None else some([current])}."]
        for label, found in groups.items():
            lines.append(f"{label} ({len(found)}){': ' + some(found, 3) if found else ''}.")
        return "\n".join(lines)


def titles(records: Sequence[TaskRecord]) -> list[str]:
    return [record["title"] for record in records]


def _loosely(title: str) -> str:
    """A model that repeats a title may change its case, or drop its full stop."""
    return " ".join(title.split()).strip('".').casefold()
