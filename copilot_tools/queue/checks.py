"""Check a task: compare the world with its `changes`, and call the user's own check."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from .._errors import SetupError
from .._steps import Steps, call
from ..verify.changes import named_paths
from ..verify.compare import build_report
from ..verify.encoding import decode
from ..verify.paths import Path
from ..verify.report import Report
from ..verify.spec import Spec
from ..verify.watch import Watch
from ..verify.worlds import as_world
from .records import TaskRecord
from .transitions import Verdict

Check: TypeAlias = Callable[[TaskRecord], Any]


class TaskChecker:
    """How the tasks of one tool or one pool of workers are checked, and how often they may fail."""

    def __init__(self, world: Any, check: Check | None, spec: Spec, max_attempts: int) -> None:
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {max_attempts}.")
        if check is not None and not callable(check):
            raise TypeError(f"check must be a function of the task, not {check!r}.")
        self.world = None if world is None else as_world(world)
        self.check, self.spec, self.max_attempts = check, spec, max_attempts

    def watches(self, task: TaskRecord) -> bool:
        """Whether the task is checked against the world."""
        return "changes" in task and self.world is not None

    def applies_to(self, task: TaskRecord) -> bool:
        """Whether the task is checked at all."""
        return self.check is not None or self.watches(task)

    def begin(self, tasks: list[TaskRecord], *, shared: bool) -> Steps[list[TaskRecord]]:
        """The tasks, each with a watch on the world as its `baseline`. A retry keeps its own.

        If the world is `shared` with other tasks, each watches only the paths that it names.
        """
        new = [task for task in tasks if self.watches(task) and "baseline" not in task]
        if not new or self.world is None:
            return tasks
        if shared:
            watches = yield call(Watch.begin_each, self.world, [self._spec(task) for task in new])
        else:
            watches = [(yield call(Watch.begin, self.world))] * len(new)
        saved = {task["id"]: watch.save() for task, watch in zip(new, watches, strict=True)}
        return [{**t, "baseline": saved[t["id"]]} if t["id"] in saved else t for t in tasks]

    def _spec(self, task: TaskRecord) -> Spec:
        return replace(self.spec, changes=decode(task["changes"]))

    def verdict(self, task: TaskRecord) -> Steps[Verdict | None]:
        """Run the task's checks. It gives `None` if there are none, and raises if one breaks."""
        found: Any = None
        if self.world is not None and self.watches(task):
            if "baseline" not in task:
                raise SetupError(
                    f"Task {task['title']!r} was taken by a tool that has no world, so its start "
                    "is not known. Give every agent the same make_task_tool(world=…)."
                )
            spec, watch = self._spec(task), Watch.load(self.world, task["baseline"])
            before, after = yield call(watch.before_and_after, spec)
            found = build_report(before, after, spec)
        if self.check is not None and (found is None or found.passed):
            found = yield call(self.check, task)
        if isinstance(found, Report):
            report = replace(found, ignored=[], warnings=[]).redact(self.spec.redacted)
            return Verdict(True) if report.passed else Verdict(False, report.to_text(limit=10))
        if found is None or found is True:
            return Verdict(True) if self.applies_to(task) else None
        if found is False or isinstance(found, str):
            return Verdict(False, found or "The check did not pass.")
        raise SetupError(f"A check returns None, a bool, a reason or a Report, not {found!r}.")


def without_clashes(wave: list[TaskRecord]) -> list[TaskRecord]:
    """Tasks that name one path take turns, or each would be judged by the other's work."""
    taken: set[Path] = set()
    kept = []
    for task in wave:
        paths = set(named_paths(decode(task["changes"]))) if "changes" in task else set()
        if taken.isdisjoint(paths):
            kept.append(task)
        taken |= paths
    return kept


def needs_world(task: TaskRecord) -> SetupError:
    return SetupError(
        f"Task {task['title']!r} has `changes`, but nothing can check them. "
        "Pass `world=` to make_task_tool, TaskQueueMiddleware or task_workers."
    )
