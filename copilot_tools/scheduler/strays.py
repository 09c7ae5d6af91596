"""Find the changes that no task names, after workers have run side by side on snapshots.

Each of them is checked only at its own paths, since a snapshot cannot say who changed the rest.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._langgraph.nodes import graph_namespace
from .._steps import Steps, call
from ..attempts.checks import TaskChecker
from ..attempts.store import LogStore
from ..tasks import context
from ..tasks.goals import changes_of
from ..tasks.records import TaskRecord
from ..tasks.view import Queue
from ..verify.compare import build_report
from ..verify.diff.differ import Differ, Difference
from ..verify.diff.values import ABSENT
from ..verify.expect.changes import parts_of
from ..verify.expect.matchers import NewRecords
from ..verify.expect.sequence import combine
from ..verify.report.result import Report, redacted
from ..verify.worlds.base import World
from ..verify.worlds.watch import Watch

_EXPLANATION = (
    "These changes were made while workers ran side by side, and no task names them. It is not "
    "known which worker made them, so any task of this run may have done harm."
)


class StrayCheck:
    """Compares the whole world before and after each period in which tasks may run side by side.

    A task with rules runs alone and answers for the whole world, so it ends such a period.
    """

    def __init__(self, checker: TaskChecker, world: World, config: RunnableConfig) -> None:
        self._checker = checker
        self._world = world
        self._store = LogStore.of(config, "strays", context.without_ids(graph_namespace(config)))
        self._watch: Watch | None = None
        self._facts: dict[str, Any] = {}
        """What is stored: the queue's first task, the open period, and the strays of the others."""

    def load(self, records: Sequence[TaskRecord]) -> Steps[None]:
        """Go on from a run of the same job that did not end, or that ended with strays."""
        last = ((yield from self._store.last()) if self._store else None) or {}
        is_same_queue = records and last.get("first_task") == records[0]["id"]
        if is_same_queue and last.get("reported_with", len(records)) == len(records):
            self._facts = {key: value for key, value in last.items() if key != "reported_with"}
            if "period" in last:
                self._watch = Watch.load(self._world, last["period"]["watch"])
        if any("baseline" in task and not task.get("rules") for task in records):
            yield from self.begin_period(records)  # an earlier release has begun them

    def begin_period(self, records: Iterable[TaskRecord]) -> Steps[None]:
        """Take the start, unless a period is open already."""
        if self._watch:
            return
        queue = Queue(list(records))
        spec = self._checker.spec
        goals = changes_of(queue.open_tasks())
        watch = yield call(Watch.begin, self._world, spec, goals)
        yield call(self._checker.preflight.check, spec, goals, watch.start)
        period: dict[str, Any] = {
            "next_order": queue.next_order,
            "begun": [task["id"] for task in queue.open_tasks() if "baseline" in task],
        }
        if self._store:
            period["watch"] = yield call(watch.save, [], context.redactor_for(spec))
        self._facts.setdefault("first_order", queue.next_order)
        yield from self._save(queue, self._facts | {"period": period})
        self._watch = watch

    def end_period(self, records: Iterable[TaskRecord]) -> Steps[None]:
        """Note the strays so far, before a task begins that runs alone."""
        if self._watch is None:
            return
        queue = Queue(list(records))
        report = context.storable((yield from self._report(queue)))
        facts = {key: value for key, value in self._facts.items() if key != "period"}
        yield from self._save(queue, facts | {"strays": report.to_dict()})
        self._watch = None

    def finish(self, queue: Queue) -> Steps[Report | None]:
        """The report, if anything strayed. It is raised if no task's failure tells of it.

        The strays then stand through a resume or a retry, until new tasks come.
        """
        if "first_order" not in self._facts:
            return None
        report = yield from self._report(queue)
        if report.passed:
            yield from self._save(queue, {})
            return None
        yield from self._save(queue, self._facts | {"reported_with": len(queue.records)})
        if all(
            task.get("finished", -1) < self._facts["first_order"] for task in queue.having("failed")
        ):
            raise context.verification_error(report, queue.records)
        return context.storable(report)

    def _save(self, queue: Queue, facts: dict[str, Any]) -> Steps[None]:
        facts = {**facts, "first_task": queue.records[0]["id"]}
        if self._store:
            yield self._store.append(facts)
        self._facts = facts

    def _report(self, queue: Queue) -> Steps[Report]:
        report = Report([])
        if self._watch:
            report = yield call(self._compare, self._watch, queue)
        if "strays" in self._facts:
            earlier = Report.from_dict(self._facts["strays"]).differences
            report = replace(report, differences=[*earlier, *report.differences])
        report = replace(report, warnings=[_EXPLANATION])
        return redacted(report, (yield from self._checker.redactor()))

    def _compare(self, watch: Watch, queue: Queue) -> Report:
        period = self._facts["period"]
        begun = set(period["begun"])
        ended = [task for task in queue.records if task.get("finished", -1) >= period["next_order"]]
        done = Queue([task for task in ended if task["id"] not in begun]).having("done")
        # What a task has left at its own paths is no stray, even if it has failed.
        unsure = changes_of(
            task
            for task in [*ended, *queue.open_tasks()]
            if task["id"] in begun or (task["status"] != "done" and task.get("log"))
        )
        goals = changes_of(done)
        spec = self._checker.spec
        before, after, *_ = watch.observe(spec, goals)
        spec = replace(spec, changes=combine(goals, before, after, Differ(spec)), steps=goals)
        report = build_report(before, after, spec)
        strays = [d for d in report.differences if not any(_claims(goal, d) for goal in unsure)]
        return replace(report, differences=strays)


def _claims(changes: Any, difference: Difference) -> bool:
    """Whether `changes` names the difference's path, or asks for a new record where it is one."""
    for length, key in enumerate(difference.path, 1):
        if not isinstance(changes, Mapping | NewRecords):
            return True
        records, named = parts_of(changes)
        if key not in named:
            return bool(records) and length == len(difference.path) and difference.start is ABSENT
        changes = named[key]
    return True
