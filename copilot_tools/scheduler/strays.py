"""Find the changes that no task names, after workers have run side by side on snapshots.

Each of them is checked only at its own paths, since a snapshot cannot say who changed the rest.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._langgraph.nodes import graph_namespace, node_id
from .._steps import Steps, call
from ..attempts.checks import TaskChecker
from ..attempts.store import LogStore
from ..tasks import context
from ..tasks.goals import allowances_of, changes_of
from ..tasks.view import Queue
from ..verify.compare import build_report
from ..verify.diff.differ import Differ, Difference
from ..verify.diff.values import ABSENT
from ..verify.expect.changes import parts_of
from ..verify.expect.matchers import NewRecords
from ..verify.expect.sequence import combine
from ..verify.report.result import Report, VerificationError, redacted
from ..verify.worlds.base import World
from ..verify.worlds.watch import Watch

_EXPLANATION = (
    "These changes were made while workers ran side by side, and no task names them. It is not "
    "known which worker made them, so any task of this run may have done harm."
)


class StrayCheck:
    """One comparison of the whole world, from when a queue is begun to when it is finished."""

    def __init__(self, checker: TaskChecker, world: World, config: RunnableConfig) -> None:
        self._checker = checker
        self._world = world
        self._store = LogStore.of(config, "strays", context.without_ids(graph_namespace(config)))
        self._watch: Watch | None = None
        self._facts: Mapping[str, Any] = {}

    def begin(self, queue: Queue) -> Steps[None]:
        """Take the start, or go on from that of a run which did not finish."""
        last = (yield from self._store.last()) if self._store else None
        if last and queue.records and last.get("first_task") == queue.records[0]["id"]:
            self._facts = last
            self._watch = Watch.load(self._world, last["watch"]) if "watch" in last else None
        if self._watch or not (tasks := queue.open_tasks()):
            return
        spec = self._checker.spec
        goals = changes_of(tasks)
        self._watch = watch = yield call(Watch.begin, self._world, spec, goals)
        yield call(self._checker.preflight.check, spec, goals, watch.start)
        self._facts = {
            "first_task": queue.records[0]["id"],
            "next_order": queue.next_order,
            "begun": [task["id"] for task in tasks if "baseline" in task],
        }
        if self._store:
            saved = yield call(watch.save, [], context.redactor_for(spec))
            yield self._store.append({**self._facts, "watch": saved})

    def finish(self, queue: Queue, config: RunnableConfig) -> Steps[Report | None]:
        """The report, if anything strayed. It is raised, once, if no task's failure tells of it."""
        if self._watch is None:
            is_again = self._facts.get("step") == node_id(config) and self._facts["report"]
            return Report.from_dict(self._facts["report"]) if is_again else None
        report: Report = yield call(self._compare, self._watch, queue)
        report = redacted(report, (yield from self._checker.redactor()))
        stored = context.storable(report)
        if self._store:
            facts = {"first_task": self._facts["first_task"], "step": node_id(config)}
            yield self._store.append({**facts, "report": None if report else stored.to_dict()})
        if report.passed:
            return None
        if not any(self._is_of_this_run(task) for task in queue.having("failed")):
            raise VerificationError(report, tasks=queue.records)
        return stored

    def _is_of_this_run(self, task: Mapping[str, Any]) -> bool:
        return bool(task.get("finished", -1) >= self._facts["next_order"])

    def _compare(self, watch: Watch, queue: Queue) -> Report:
        begun = set(self._facts["begun"])
        done = [t for t in queue.having("done") if self._is_of_this_run(t) and t["id"] not in begun]
        # What such a task left at its own paths is no stray, whatever it is.
        unsure = changes_of(
            task
            for task in queue.records
            if task["id"] in begun
            or (task["status"] != "done" and task.get("log") and self._is_of_this_run(task))
        )
        goals = changes_of(done)
        spec = self._checker.spec
        before, after, *_ = watch.observe(spec, goals)
        spec = replace(spec, changes=combine(goals, before, after, Differ(spec)), steps=goals)
        spec = spec.with_rules(allowances_of(filter(self._is_of_this_run, queue.records)))
        report = build_report(before, after, spec)
        strays = [d for d in report.differences if not any(_claims(goal, d) for goal in unsure)]
        return replace(report, differences=strays, warnings=[_EXPLANATION])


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
