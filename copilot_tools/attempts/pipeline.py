"""One attempt: run the worker on a task, check what it did, and record how it ended."""

import logging
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.types import RetryPolicy

from .._errors import SetupError
from .._langgraph.checkpoints import has_inner_checkpoint
from .._langgraph.graphs import is_remote
from .._langgraph.nodes import node_namespace
from .._steps import Steps, call
from ..scheduler.pacing import is_retryable
from ..tasks import context
from ..tasks.records import FINISHED, TaskRecord, digest, revised, without
from ..tasks.transitions import Ending, Stamp, Verdict, end_attempt
from ..verify.report.redaction import Redactor
from ..verify.spec import Spec
from ..verify.worlds.recording import Recording, Writer, writing_as
from .checks import TaskChecker, check_broke, scrubbed
from .observer import Observer
from .peers import Peers
from .provider_errors import ProviderFailure, provider_failure
from .reruns import Reruns
from .results import of_value, read_doubt, read_ending
from .runner import Runner, first_message
from .settlement import BROKE_OFF, after_refusals, begin_recording, recover, settle, withdraw
from .timeouts import Straggler, TimedOut, grace_after

logger = logging.getLogger(__name__)
_STILL_RUNNING = "Its worker is still running, and cannot be stopped. It may yet do the work."
_BROKE_OFF_MIDWAY = "The run broke off after a tool's action had been requested or partly done."


@dataclass
class Job:
    """A task that is about to be attempted, and what its run knows."""

    task: TaskRecord
    order: int
    inputs: list[tuple[TaskRecord, Any]]
    resumed: bool
    """Whether the run broke off, or paused, after the task was handed out."""
    paused: bool
    has_baseline_from_before: bool
    may_retry_freely: bool
    redactor: Redactor
    neighbours: Peers
    observer: Observer
    has_thread: bool
    trouble: ProviderFailure | None = None
    """Set by the attempt, with `error`, if a provider pushed back."""
    error: Exception | None = None
    doubt: Ending | None = None
    """Set by the attempt if no check will show the work, and its conversation speaks against it."""

    def with_doubts(self, ending: Ending) -> Ending:
        """The ending, with any doubt in place of a plain finish, and no retry of work under way."""
        ending = self.doubt if self.doubt and ending.kind == "finished" else ending
        return ending._replace(retry="under way") if self.observer.has_work_under_way else ending


class Attempted(NamedTuple):
    """A task after an attempt, and when it may go on if it is still open."""

    task: TaskRecord
    added: Sequence[TaskRecord] = ()
    backs_off: bool = False
    after: Collection[str] = ()
    """The idempotency keys of the attempts that must end first."""


class Postponed(GraphBubbleUp):
    """A provider's error, after which the worker goes on from its own checkpoint."""


@dataclass
class Worker:
    """Makes attempts: runs the user's worker, and has its work checked."""

    runner: Runner
    checker: TaskChecker
    retry_policy: RetryPolicy
    stragglers: dict[str, Straggler] = field(default_factory=dict)
    """The workers that were left running, by their tasks' idempotency keys."""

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

    def attempt(self, job: Job, config: RunnableConfig) -> Steps[Attempted]:
        """Make one attempt at the job's task."""
        task = job.task
        checker = self.checker
        stamp = Stamp(digest(context.branch(config)), job.order)
        is_checked = checker.applies_to(task) or checker.records
        handed: TaskRecord = {
            **without(task, "depends_on", "claims", "subagent"),
            "status": "current",
            "idempotency_key": job.observer.task_key,
            "assigned": "checked_later" if is_checked else "checked_here",
            "inputs": {other["id"]: value for other, value in job.inputs},
        }
        redactor = job.redactor
        if task["status"] == "cancelled":
            return Attempted((yield from withdraw(checker, task, redactor)))
        if checker.records and ("baseline" not in task or checker.recording(task)):
            return (yield from self._on_journal(job, handed, stamp, config))
        added = list[TaskRecord]()
        if "unchecked" in task:
            ending = Ending(*task["unchecked"])
        elif not (yield from self._earlier_worker_has_ended(handed)):
            ending = Ending("stopped", _STILL_RUNNING, retry="unsafe")
        elif (yield from self._has_landed(job, handed)):
            ending = BROKE_OFF
        else:
            ending, added = yield from self._work(job, handed, config, {})
            ending = job.with_doubts(ending)
        verdict, untouched = yield from self._verdict(handed, ending, redactor)
        if verdict is None:
            return Attempted(_to_check_later(task, scrubbed(ending, redactor)), added)
        # With nothing to answer for, a retry starts from the world as it will be then.
        task = without(task, "baseline") if untouched else task
        task = end_attempt(task, scrubbed(ending, redactor), verdict, checker.max_attempts, stamp)
        return _announced(task, added, ending)

    def _on_journal(
        self, job: Job, handed: TaskRecord, stamp: Stamp, config: RunnableConfig
    ) -> Steps[Attempted]:
        checker = self.checker
        task = without(job.task, "baseline")
        added = list[TaskRecord]()
        redactor = job.redactor
        neighbours = job.neighbours
        key = handed["idempotency_key"]
        strict = checker.check is None
        token = uuid4().hex[:16]
        handed, recording = yield from begin_recording(checker, handed, token, strict=strict)
        began = neighbours.join(key, recording)
        outcome = None
        is_midway = recording.earlier and (yield from has_inner_checkpoint(config))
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
                # Its checkpoint speaks of writes that are now undone, so it is handed out anew.
                return Attempted(revised(task))
        if outcome is None:
            if is_checked_now:
                ending = Ending(*task["unchecked"])
            else:
                task = without(task, "unchecked")
                handed = without(handed, "unchecked")
                ending, added = yield from self._recorded(job, handed, recording, config)
            verdict, _ = yield from self._verdict(handed, ending, redactor)
            # If it wrote nothing, its check may have passed on another task's stray write.
            is_unsure = verdict and verdict.proof == "check" and neighbours.overlapped(began)
            is_unsure = is_unsure and "changes" not in task and not is_checked_now
            if verdict is None or (is_unsure and not (yield call(recording.has_writes))):
                recording.release()
                after = (yield call(neighbours.writing)) if verdict else ()
                return Attempted(
                    _to_check_later(task, scrubbed(ending, redactor)), added, after=after
                )
            outcome = scrubbed(ending, redactor), verdict
        strayed = outcome[1].other_task
        is_blameless = outcome[0].kind == "finished" and neighbours.was_there(strayed, began)
        may_repeat = is_blameless and outcome[0].retry != "under way"
        if strayed and may_repeat and not (yield call(recording.undo)):
            return Attempted(revised(without(task, "unchecked")), after=[strayed])
        task = yield from settle(task, recording, outcome, checker.max_attempts, stamp, redactor)
        return _announced(task, added, outcome[0])

    def _recorded(
        self, job: Job, task: TaskRecord, recording: Recording, config: RunnableConfig
    ) -> Steps[tuple[Ending, list[TaskRecord]]]:
        """Do the work in the task's scope, and then close that, so that nothing late can commit."""
        scopes = yield call(self.checker.open, task, recording)
        try:
            reruns = (yield call(Reruns, recording)) if recording.earlier == "paused" else None
            with reruns.listening() if reruns else nullcontext():
                ending, added = yield from self._work(job, task, config, scopes, reruns)
        except GeneratorExit:
            raise
        except BaseException as error:
            with suppress(Exception):  # the database may be what is down; a resume closes it too
                yield call(partial(recording.close, paused=isinstance(error, GraphBubbleUp)))
            recording.release()
            raise
        yield call(recording.close)
        ending = yield from after_refusals(self.checker, task, recording, ending)
        return job.with_doubts(ending), added

    @property
    def _stops_the_run(self) -> tuple[type[BaseException], ...]:
        return (GraphBubbleUp, SetupError, BrokenExecutor, *self.runner.stop_on)

    def _work(
        self,
        job: Job,
        task: TaskRecord,
        config: RunnableConfig,
        scopes: Mapping[str, Writer],
        reruns: Reruns | None = None,
    ) -> Steps[tuple[Ending, list[TaskRecord]]]:
        """Run the worker, and give how it ended and the tasks that it added."""
        goes_on = "requested" not in task and (job.paused or self.runner.is_stored(config))
        if job.observer.has_work_under_way and not goes_on:
            return Ending("cut_short", _BROKE_OFF_MIDWAY), []
        context.announce([task], "started")
        prompt = first_message(task, job.inputs)
        observer = job.observer
        try:
            if reruns:  # a function around the graph starts again from its top
                yield call(reruns.before_node, node_namespace(config))
            with writing_as(scopes) if scopes else nullcontext():
                returned = yield from self.runner.run(task, prompt, config, observer)
            ending, added = read_ending(task, returned)
            observer.has_work_under_way |= ending.retry == "under way"
            is_checked = self.checker.check or task.get("changes")
            job.doubt = None if is_checked else read_doubt(returned)
        except ParentCommand:
            return Ending("unknown", "The worker handed off, and there is nobody to take over."), []
        except TimedOut as error:
            return (yield from self._after_timeout(job, error, is_fenced=bool(scopes))), []
        except self._stops_the_run:
            raise
        except Exception as error:
            # A traceback could quote a redacted value.
            logger.info("Task %r raised", task["title"], exc_info=None if job.redactor else error)
            return self._after_error(job, of_value(error), error, config, bool(scopes)), []
        if (
            ending.kind == "cut_short"
            and observer.ending
            and provider_failure(observer.model_error)
        ):
            # A middleware has turned the provider's error into a message.
            ending = self._after_error(job, ending, observer.model_error, None, bool(scopes))
        return ending, added

    def _after_error(
        self, job: Job, ending: Ending, error: Any, config: RunnableConfig | None, is_undone: bool
    ) -> Ending:
        """Decide how the task is tried again. With a `config`, the worker itself raised."""
        if ending.kind == "stopped":
            return ending
        ending = ending._replace(raised=True)
        job.trouble = provider_failure(error)
        job.error = error
        if not is_retryable(self.retry_policy, error, job.trouble):
            return ending._replace(retry="never")
        if not (job.trouble and job.may_retry_freely and self.checker.max_attempts > 1):
            return ending
        if config and self.runner.is_stored(config) and error is job.observer.model_error:
            raise Postponed from error
        may_repeat = job.trouble.kind == "no answer" or (
            job.observer.has_run_tools and not is_undone
        )
        return ending if may_repeat else ending._replace(retry="free")

    def _after_timeout(self, job: Job, error: TimedOut, *, is_fenced: bool) -> Steps[Ending]:
        straggler = error.straggler
        ending = Ending("cut_short", str(error), raised=True)
        if is_fenced:
            return ending
        self.leave_running(job, straggler)
        if not (yield from straggler.ends_within(grace_after(self.runner.timeout))):
            return Ending("stopped", f"{error} {_STILL_RUNNING}", retry="unsafe")
        self.stragglers.pop(job.observer.task_key, None)
        if straggler.may_have_finished and not (self.checker.check or "changes" in job.task):
            return Ending(
                "unknown", f"{error} It ended later, and may have done the work.", retry="unsafe"
            )
        return ending

    def leave_running(self, job: Job, straggler: Straggler) -> None:
        """Keep a later attempt at the task from running beside this one."""
        # With no thread id, an unrelated run could have a task with the same key.
        if job.has_thread and not self.checker.records:
            self.stragglers.setdefault(job.observer.task_key, straggler)

    def _earlier_worker_has_ended(self, task: TaskRecord) -> Steps[bool]:
        straggler = self.stragglers.get(task["idempotency_key"])
        if straggler and not (yield from straggler.ends_within(grace_after(self.runner.timeout))):
            return False
        self.stragglers.pop(task["idempotency_key"], None)
        return True

    def _verdict(
        self, task: TaskRecord, ending: Ending, redactor: Redactor
    ) -> Steps[tuple[Verdict | None, bool]]:
        """As `TaskChecker.verdict`, with no verdict if the check must be run again later."""
        try:
            return (yield from self.checker.verdict(task, ending, redactor, self._stops_the_run))
        except self._stops_the_run:
            if "unchecked" in task:
                raise
            return None, False
        except Exception as error:
            return Verdict(False, redactor.scrub(check_broke(error)), repeatable=False), False

    def _has_landed(self, job: Job, task: TaskRecord) -> Steps[bool]:
        """Whether a run that broke off had made the task's changes. One that paused must go on."""
        may_have_run = job.has_baseline_from_before or (job.resumed and not self.runner.resumes)
        is_judged = task.get("changes") or self.checker.has_rules(task)
        if job.paused or not (may_have_run and is_judged and self.checker.watches(task)):
            return False
        failed = BROKE_OFF._replace(kind="failed")
        verdict, _ = yield from self.checker.verdict(task, failed, job.redactor)
        return not verdict.repeatable


def _to_check_later(task: TaskRecord, ending: Ending) -> TaskRecord:
    """The task after an attempt whose check must run again.

    If the check met an error that stops the run, raising now would lose the fact that the work was
    done. So that is stored first, and the second check may stop the run.
    """
    return revised(task, unchecked=list(ending))


def _announced(task: TaskRecord, added: list[TaskRecord], ending: Ending) -> Attempted:
    context.announce([task], None if task["status"] in FINISHED else "retry")
    return Attempted(task, added, backs_off=ending.raised)
