"""Checked completion: a task is done only when the world agrees."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from .._steps import Steps, call
from ..verify.changes import named_paths, own_paths
from ..verify.check import build_report
from ..verify.diff import Differ
from ..verify.encoding import decode, pack, unpack
from ..verify.paths import Ignore, Path, Rules
from ..verify.report import Report
from ..verify.worlds import ObjectWorld, World, as_world
from .records import TaskRecord

Check: TypeAlias = Callable[[TaskRecord], Any]


class SetupError(ValueError):
    """The developer's mistake, which no retry can mend."""


@dataclass(frozen=True)
class Completion:
    world: World | None
    check: Check | None
    rules: Rules
    max_attempts: int

    @classmethod
    def of(
        cls, world: Any, check: Check | None, ignore: Ignore | None, max_attempts: int
    ) -> "Completion":
        if max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {max_attempts}.")
        if check is not None and not callable(check):
            raise TypeError(f"check must be a function of the task, not {check!r}.")
        return cls(None if world is None else as_world(world), check, Rules(ignore), max_attempts)

    def looks_at_world(self, task: TaskRecord) -> bool:
        return "changes" in task and self.world is not None

    def applies_to(self, task: TaskRecord) -> bool:
        return self.check is not None or self.looks_at_world(task)

    def with_baselines(self, tasks: list[TaskRecord], *, shared: bool) -> Steps[list[TaskRecord]]:
        """The tasks, each with the world as it is now, before any work. A retry keeps its own."""
        new = [task for task in tasks if self.looks_at_world(task) and "baseline" not in task]
        views = (yield call(self._views, new, shared)) if new else []
        packed = {task["id"]: pack([shared, view]) for task, view in zip(new, views, strict=True)}
        return [{**t, "baseline": packed[t["id"]]} if t["id"] in packed else t for t in tasks]

    def _views(self, tasks: list[TaskRecord], shared: bool) -> list[Any]:
        assert self.world is not None
        if not shared:
            return [self.world.snapshot()] * len(tasks)
        # An object is read in place: copying all of it for each task would be quadratic.
        now = self.world.target if isinstance(self.world, ObjectWorld) else self.world.snapshot()
        matches = Differ(self.rules).matches
        return [own_paths(now, decode(task["changes"]), matches) for task in tasks]

    def objection(self, task: TaskRecord) -> Steps[str | None]:
        """Why the task is not done, or `None` if it is. A check that breaks is never a pass."""
        verdict: Any = None
        if self.looks_at_world(task):
            if "baseline" not in task:
                raise SetupError(
                    f"Task {task['title']!r} was taken by a tool that has no world, so its start "
                    "is not known. Give every agent the same make_task_tool(world=…)."
                )
            shared, start = unpack(task["baseline"])
            (final,) = yield call(self._views, [task], shared)
            verdict = build_report(start, final, None, decode(task["changes"]), self.rules)
        if self.check is not None and (verdict is None or verdict.passed):
            verdict = yield call(self.check, task)
        if isinstance(verdict, Report):
            return None if verdict else replace(verdict, ignored=[], warnings=[]).to_text(limit=10)
        if verdict is None or verdict is True:
            return None
        if verdict is False or isinstance(verdict, str):
            return verdict or "The check did not pass."
        raise SetupError(f"A check returns None, a bool, a reason or a Report, not {verdict!r}.")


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
