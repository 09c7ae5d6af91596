"""One attempt: run the worker on a task, check what it did, and record how it ended."""

import logging
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from .._compat import (
    checkpointer_of,
    has_inner_checkpoint,
    is_remote,
    node_namespace,
    was_interrupted,
)
from .._errors import SetupError
from .._steps import Steps, call
from ..queue import context
from ..queue.checks import TaskChecker, check_broke, scrubbed
from ..queue.records import TaskRecord, digest, revised, without
from ..queue.reruns import Reruns
from ..queue.settlement import BROKE_OFF, after_refusals, begin_recording, recover, settle
from ..queue.transitions import Ending, Stamp, Verdict, end_attempt
from ..verify.recording import Recording, Writer, writing_as
from ..verify.redaction import Redactor
from ..verify.spec import Spec
from .endings import of_value, read_ending
from .runner import Runner

logger = logging.getLogger(__name__)


class Job(NamedTuple):
    """A task that is handed out, and what its wave knows."""

    task: TaskRecord
    order: int
    resumed: bool
    """Whether the run broke off, or paused, after the task was handed out."""
    may_have_run: bool
    redactor: Redactor
    wave_keys: set[str]
    """The idempotency keys of the tasks that have begun on a journal beside this one."""


@dataclass
class Worker:
    """Makes attempts: runs the user's worker, and has its work checked."""

    runner: Runner
    checker: TaskChecker

    def __post_init__(self) -> None:
        if self.checker.records and is_remote(self.runner.body):
            raise SetupError(
                "A journal cannot follow a RemoteGraph's writes. Run the worker here or on an "
                "executor, or give the engine itself as the world."
            )
        self._refuse_ask_on_executor(self.checker.spec)

    def require_support(self, task: TaskRecord) -> None:
        """Raise if the task's `changes` or rules cannot be judged here."""
        self.checker.require_world(task)
        if "rules" in task:
            self._refuse_ask_on_executor(self.checker.spec_of(task))

    def _refuse_ask_on_executor(self, spec: Spec) -> None:
        if spec.rules.ask and self.runner.executor:
            raise SetupError(f"{spec.rules.ask[0]!r} cannot pause a worker on an executor.")

    def attempt(self, job: Job, config: RunnableConfig) -> Steps[Any]:
        """Make one attempt at the job's task, and give the state update that records it."""
        task, checker = job.task, self.checker
        stamp = Stamp(digest(context.branch(config)), job.order)
        is_checked = checker.applies_to(task) or checker.records
        handed: TaskRecord = {
            **without(task, "depends_on", "claims", "subagent"),
            "status": "current",
            "idempotency_key": context.idempotency_key(task),
            "assigned": "checked_later" if is_checked else "checked_here",
        }
        redactor = Redactor([], job.redactor)
        if checker.records and ("baseline" not in task or checker.recording(task)):
            return (yield from self._on_journal(job, handed, stamp, redactor, config))
        added = list[TaskRecord]()
        if "unchecked" in task:
            ending = Ending(*task["unchecked"])
        elif job.may_have_run and (yield from self._has_landed(handed, redactor, config)):
            ending = BROKE_OFF
        else:
            ending, added = yield from self._work(handed, redactor, config, {})
        verdict, untouched = yield from self._verdict(handed, ending, redactor)
        if verdict is None:
            return _to_check_later(task, scrubbed(ending, redactor), added)
        # With nothing to answer for, a retry starts from the world as it will be then.
        task = without(task, "baseline") if untouched else task
        task = end_attempt(task, scrubbed(ending, redactor), verdict, checker.max_attempts, stamp)
        return _announced(task, added)

    def _on_journal(
        self, job: Job, handed: TaskRecord, stamp: Stamp, redactor: Redactor, config: RunnableConfig
    ) -> Steps[Any]:
        checker, task, added = self.checker, without(job.task, "baseline"), list[TaskRecord]()
        job.wave_keys.add(handed["idempotency_key"])
        strict, token = checker.check is None, uuid4().hex[:16]
        handed, recording = yield from begin_recording(checker, handed, token, strict=strict)
        outcome, is_midway = None, recording.earlier and (yield from has_inner_checkpoint(config))
        # A graph that paused, or that broke off before any write, goes on from its checkpoint.
        goes_on = is_midway and (
            recording.earlier == "paused"
            or (recording.earlier != "done" and not (yield call(recording.has_writes)))
        )
        is_checked_now = "unchecked" in task and recording.earlier not in (None, "done")
        if not is_checked_now and not goes_on:
            outcome = yield from recover(
                checker, handed, recording, redactor, is_resume=job.resumed
            )
            if outcome is None and is_midway:
                # Its checkpoint speaks of writes that are now undone. The next wave starts it anew.
                return {"tasks": []}
        if outcome is None:
            if is_checked_now:
                ending = Ending(*task["unchecked"])
            else:
                task, handed = without(task, "unchecked"), without(handed, "unchecked")
                ending, added = yield from self._recorded(handed, recording, redactor, config)
            verdict, _ = yield from self._verdict(handed, ending, redactor)
            # If it wrote nothing, its check may have passed on another task's stray write. That
            # will have been undone by the next wave.
            is_unsure = verdict and verdict.proof == "check" and len(job.wave_keys) > 1
            is_unsure = is_unsure and "changes" not in task and not is_checked_now
            if verdict is None or (is_unsure and not (yield call(recording.has_writes))):
                recording.release()
                return _to_check_later(task, scrubbed(ending, redactor), added)
            outcome = scrubbed(ending, redactor), verdict
        is_blameless = outcome[0].kind == "finished" and outcome[1].other_task in job.wave_keys
        if is_blameless and not (yield call(recording.undo)):
            # The task that strayed is undone before the next wave, in which this one runs again.
            return {"tasks": [revised(without(task, "unchecked"))]}
        task = yield from settle(task, recording, outcome, checker.max_attempts, stamp, redactor)
        return _announced(task, added)

    def _recorded(
        self, task: TaskRecord, recording: Recording, redactor: Redactor, config: RunnableConfig
    ) -> Steps[tuple[Ending, list[TaskRecord]]]:
        """Do the work in the task's scope, and then close that, so that nothing late can commit."""
        scopes = yield call(self.checker.open, task, recording)
        try:
            reruns = (yield call(Reruns, recording)) if recording.earlier == "paused" else None
            with reruns.listening() if reruns else nullcontext():
                ending, added = yield from self._work(task, redactor, config, scopes, reruns)
        except GeneratorExit:
            raise
        except BaseException as error:
            with suppress(Exception):  # the database may be what is down; a resume closes it too
                yield call(partial(recording.close, paused=isinstance(error, GraphBubbleUp)))
            recording.release()
            raise
        yield call(recording.close)
        return (yield from after_refusals(self.checker, task, recording, ending)), added

    @property
    def _stops_the_run(self) -> tuple[type[BaseException], ...]:
        return (GraphBubbleUp, SetupError, BrokenExecutor, *self.runner.stop_on)

    def _work(
        self,
        task: TaskRecord,
        redactor: Redactor,
        config: RunnableConfig,
        scopes: Mapping[str, Writer],
        reruns: Reruns | None = None,
    ) -> Steps[tuple[Ending, list[TaskRecord]]]:
        """Run the worker, and give how it ended and the tasks that it added."""
        context.announce([task], "started")
        try:
            if reruns:  # a function around the graph starts again from its top
                yield call(reruns.before_node, node_namespace(config))
            with writing_as(scopes) if scopes else nullcontext():
                return read_ending(task, (yield from self.runner.run(task, config)))
        except ParentCommand:
            return Ending("unknown", "The worker handed off, and there is nobody to take over."), []
        except self._stops_the_run:
            raise
        except Exception as error:
            # A traceback could quote a redacted value.
            logger.info("Task %r raised", task["title"], exc_info=None if redactor else error)
            return of_value(error), []

    def _verdict(
        self, task: TaskRecord, ending: Ending, redactor: Redactor
    ) -> Steps[tuple[Verdict | None, bool]]:
        """As `TaskChecker.verdict`, with no verdict if the check must wait for the next wave."""
        try:
            return (yield from self.checker.verdict(task, ending, redactor, self._stops_the_run))
        except self._stops_the_run:
            if "unchecked" in task:
                raise
            return None, False
        except Exception as error:
            return Verdict(False, redactor.scrub(check_broke(error)), repeatable=False), False

    def _has_landed(
        self, task: TaskRecord, redactor: Redactor, config: RunnableConfig
    ) -> Steps[bool]:
        """Whether a run that broke off had made the task's changes. One that paused must go on."""
        is_judged = task.get("changes") or self.checker.has_rules(task)
        if not is_judged or not self.checker.watches(task):
            return False
        verdict, _ = yield from self.checker.verdict(
            task, BROKE_OFF._replace(kind="failed"), redactor
        )
        if verdict.repeatable:
            return False
        return not (checkpointer_of(config) and (yield from was_interrupted(config)))


def _to_check_later(task: TaskRecord, ending: Ending, added: list[TaskRecord]) -> dict[str, Any]:
    """The update for an attempt whose check must run again in the next wave.

    If the check met an error that stops the run, raising now would lose the fact that the work was
    done. So that is stored first, and the next wave's check may stop the run.
    """
    return {"tasks": [revised(task, unchecked=list(ending))], "added": added}


def _announced(task: TaskRecord, added: list[TaskRecord]) -> dict[str, Any]:
    context.announce([task])
    return {"tasks": [task], "added": added} if added else {"tasks": [task]}
