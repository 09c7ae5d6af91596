"""Record where a turn starts, and judge where it ends."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from .._state import as_dict, last_words
from .._text import plural
from ..tasks.history import open_tasks_reported
from ..tasks.queue import Queue
from ..tasks.state import LIST_KEYS, has_lists, holds_records, read_queue
from ..verify.changes import combine
from ..verify.check import NOTHING_NEEDED, build_report, refuse_both
from ..verify.diff import Difference
from ..verify.encoding import NotStorable, decode, pack, unpack
from ..verify.paths import Rules
from ..verify.report import Report
from ..verify.values import ABSENT, opened
from ..verify.worlds import World

START_KEY = "verification_start"
START_VERSION = 1
_BOOKKEEPING = {
    "messages": "what was said is not evidence",
    "active_agent": "routing between agents",
    "structured_response": "the agent's own account",
    "verification": "this report",
}
_INTERNAL = {START_KEY, "jump_to", "remaining_steps", "is_last_step", "task_reminders"}
_QUEUE_KEYS = (*LIST_KEYS, "double_claimed")


@dataclass(frozen=True)
class Judge:
    world: World | None
    expected: Any
    changes: Any
    rules: Rules
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a dataclass or pydantic state holds under keys that nothing has written."""
    bookkeeping: Mapping[str, str] = field(default_factory=dict)
    """More keys of this graph that are not compared, each with the reason."""

    def __post_init__(self) -> None:
        refuse_both(self.expected, self.changes)

    @property
    def _goal(self) -> Any:
        return self.changes if self.expected is None else self.expected

    def record_start(self, state: Any) -> dict[str, Any]:
        values = self._values(state)
        queue = _queue_in(values)
        finished = [task["id"] for task in queue.records if task["status"] in ("done", "failed")]
        start: dict[str, Any] = {
            "version": START_VERSION,
            "world": pack(self.world.snapshot() if self.world else self._as_world(values)),
            "finished": [] if has_lists(values) else finished,
            "failures": len(queue.having("failed")),
            "after_unverified": bool(as_dict(state).get(START_KEY)),
        }
        if callable(self._goal):
            # Now, not at the end: the function may read the world, which is about to change.
            goal = self._goal(values)
            if goal is None:
                raise TypeError("The function for `expected` or `changes` returned None.")
            try:
                start["goal"] = pack(goal)
            except NotStorable:
                start["input"] = deepcopy(values)
        return start

    def report(self, state: Any, start: Mapping[str, Any] | None) -> Report:
        if start and start["version"] > START_VERSION:
            raise ValueError("A newer release started this run. Upgrade langgraph-copilot-tools.")
        if not start and self.expected is None:
            raise ValueError(
                "The start of this run was not recorded. Use with_verification, or extend the "
                "state with VerificationState and run the node's `.start` before the work."
            )
        values = self._values(state)
        queue = _queue_in(values)
        known = start or {"finished": [], "failures": 0, "input": values}
        before = unpack(known["world"]) if start else {}
        goal = unpack(known["goal"]) if "goal" in known else self._goal
        goal = goal(known["input"]) if callable(goal) else goal
        # On graph state the goal speaks for the queue too. Otherwise it must simply be finished.
        lists_compared = self.world is None and goal is not None
        others = _double_claims(queue, known) + (
            [] if lists_compared else _unfinished(queue, known)
        )
        if not queue.records and (lost := open_tasks_reported(values.get("messages"))):
            cause = "lost, because an agent or a graph around it lacks TaskState"
            path = ("tasks_to_process", f"<{plural(lost, 'task')}>")
            others.append(Difference("missing", path, "pending", "done", cause))
        if goal is None:
            earlier = set(known["finished"])
            in_order = [*queue.having("done"), *(t for t in queue.records if t["status"] != "done")]
            claimed = (t for t in in_order if "changes" in t and t["id"] not in earlier)
            goal = reduce(combine, (decode(task["changes"]) for task in claimed), {})
        if self.world:
            after, skipped = self.world.snapshot(), []
        else:
            after = self._as_world(values)
            skipped = [key for key in values if self._reason_to_skip(key)]
            before, after, goal = self._aligned(before, after, goal, lists_compared)
        expected, changes = (None, goal) if self.expected is None else (goal, None)
        paths = [(key,) for key in (*skipped, *(_QUEUE_KEYS if queue.records else ()))]
        report = build_report(before, after, expected, changes, self.rules, others, paths)
        warnings = report.warnings
        if not start:
            warnings.append("No start was recorded, so the kinds assume an empty one.")
        elif start["after_unverified"]:
            warnings.append("The turn before this one broke off. What it changed is not covered.")
        if lists_compared and report.passed and (queue.current or queue.having("pending")):
            warnings.append("Tasks are still open, which this expectation allows.")
        if len(queue.records) > len(known["finished"]) and not lists_compared:
            warnings = [w for w in warnings if w != NOTHING_NEEDED]  # it had to finish the tasks
        by_default: list[dict[str, Any]] = [
            {"pattern": key, "reason": self._reason_to_skip(key), "count": None, "paths": []}
            for key in skipped
            if not self.rules.ignoring((key,))
        ]
        said = last_words(values.get("messages"))
        return replace(report, ignored=report.ignored + by_default, warnings=warnings, said=said)

    def _values(self, state: Any) -> dict[str, Any]:
        values = {**self.defaults, **as_dict(state)}
        return {key: value for key, value in values.items() if key not in _INTERNAL}

    def _reason_to_skip(self, key: str) -> str | None:
        if rule := self.rules.ignoring((key,)):
            return self.rules.reasons[rule]
        return self.bookkeeping.get(key) or _BOOKKEEPING.get(key)

    def _as_world(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Graph state without its bookkeeping, and with the queue as lists of titles."""
        view = {key: value for key, value in values.items() if not self._reason_to_skip(key)}
        if has_lists(values):
            return view | dict(read_queue(values).lists())
        if values.get("tasks") and holds_records(values["tasks"]):
            view.pop("tasks", None)
            return view | dict(read_queue(values).lists())
        return view

    def _aligned(self, before: Any, after: Any, goal: Any, lists_compared: bool) -> list[Any]:
        """The three states with the queue in one form, since an unset list is an empty one."""
        goal = opened(goal)
        if not isinstance(goal, dict):
            raise TypeError(f"On graph state the expectation must be a mapping, not {goal!r}.")
        whole = self.expected is not None
        goal = self._as_world(self._values(goal)) if whole else goal
        states = [before, after, goal]
        if any(map(has_lists, states)) or (after.get("tasks") == [] and "tasks" not in goal):
            for index in range(3 if whole else 2):
                rest = {k: v for k, v in states[index].items() if (k, v) != ("tasks", [])}
                states[index] = dict(Queue([]).lists()) | rest
                if not lists_compared:
                    states[index] = {k: v for k, v in rest.items() if k not in LIST_KEYS}
        return states


def _queue_in(values: Mapping[str, Any]) -> Queue:
    """The queue, or an empty one where `tasks` is the user's own key for something else."""
    if has_lists(values) or holds_records(values.get("tasks")):
        return read_queue(values)
    return Queue([])


def _unfinished(queue: Queue, start: Mapping[str, Any]) -> list[Difference]:
    blocked = {task["id"] for task in queue.blocked()}
    failed = queue.having("failed")
    groups = {
        "current_task": queue.having("current"),
        "tasks_to_process": queue.having("pending"),
        "failed_tasks": failed[start["failures"] :],
    }
    return [
        Difference("missing", (key, task["title"]), "pending", "done", state)
        for key, tasks in groups.items()
        for task in tasks
        for state in ["blocked" if task["id"] in blocked else task["status"]]
    ]


def _double_claims(queue: Queue, start: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference(
            "side_effect", ("double_claimed", task["title"]), ABSENT, ABSENT, "claimed twice"
        )
        for task in queue.double_claimed()
        if task["id"] not in start["finished"]
    ]
