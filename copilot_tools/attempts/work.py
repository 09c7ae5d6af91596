"""Run a worker on a task, say how it ended, and check what it did. Nothing here settles a task."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.types import RetryPolicy

from .._errors import SetupError
from .._langgraph.nodes import node_namespace
from .._services.reading import Kind, read_error
from .._services.retries import is_retryable
from .._services.wrapping import described, members, without_keys
from .._steps import Steps, call, wait_at_most
from ..tasks import context
from ..tasks.admission import refused
from ..tasks.records import TaskRecord, revised, without
from ..verify.report.redaction import Redactor
from ..verify.spec import Spec
from ..verify.worlds.recording import AttemptLost, Recording, writing_as
from . import timeouts
from .calls import GivenUp
from .checks import TaskChecker
from .effects.calls import learn_from_messages
from .effects.declaration import refuse_namesakes
from .effects.in_worker import holding_calls
from .endings import Ending, Verdict
from .executors import refuse_unsendable_rules
from .log import Action, decide
from .observer import ReplyCutOff
from .peers import Peers
from .reruns import Reruns
from .results import of_value, read_ending
from .runner import Launch
from .settlement import BROKE_OFF, after_refusals
from .team import Team
from .worker import first_message

logger = logging.getLogger(__name__)
CHECK_BROKE = "The work may have been done."
_NOT_FOR_THE_WORKER = (
    *("depends_on", "claims", "subagent", "log", "tools"),
    *("held", "effects", "plan", "other_plan", "proposal"),
)


@dataclass
class Job:
    """An attempt that is about to be made, and what its run knows."""

    launch: Launch
    order: int
    inputs: Sequence[tuple[TaskRecord, Any]]
    may_retry_freely: bool
    redactor: Redactor
    peers: Peers
    added: list[TaskRecord] = field(default_factory=list)
    """The tasks that the worker adds."""
    error: BaseException | None = None
    """What the worker raised, or else its check or an effect."""
    has_timed_out: bool = False
    has_set_aside: bool = False
    """Whether it has stopped with rows that it must write again."""
    is_second_opinion: bool = False
    began: float = field(default_factory=time.time)


class ModelCallBroke(GraphBubbleUp):
    """A call of a model has raised, and the worker will go on from that call after a wait."""


class CheckMustWait(Exception):
    """A service that a check needs is busy or down. The check runs again after a wait."""


@dataclass
class CheckedTeam:
    """The workers of one `task_workers`, with their checks."""

    team: Team
    checker: TaskChecker
    retry_policy: RetryPolicy
    stop_on: tuple[type[Exception], ...]

    def __post_init__(self) -> None:
        if self.checker.records and any(r.worker.is_remote for r in self.team.runners.values()):
            raise SetupError(
                "A journal cannot follow a RemoteGraph's writes. Run the worker here or on an "
                "executor, or give the engine itself as the world."
            )
        self._refuse_ask_on_executor(self.checker.spec)
        for runner in self.team.runners.values():
            if self.checker.effects and runner.worker.is_remote:
                raise SetupError(
                    "The calls of a RemoteGraph cannot be held here. Run the worker here or on an "
                    "executor, or give the effects to the graph on the server."
                )
            refuse_namesakes(runner.worker.tools.values(), self.checker.effects)
            refuse_unsendable_rules(self.checker.spec, runner.executor)

    def stops_the_run(self, error: BaseException) -> bool:
        """Whether the error is no fault of one task, and no wait can mend it."""
        # A reply that was cut off is one task's trouble, however wide `stop_on` is.
        if isinstance(error, ReplyCutOff):
            return False
        if isinstance(error, (GraphBubbleUp, *self.stop_on)):
            return True
        stopping: tuple[type[Exception], ...] = (SetupError, BrokenExecutor, *self.stop_on)
        if any(isinstance(member, stopping) for member in members(error)):
            return True
        return read_error(error).is_locked_out

    def require_support(self, task: TaskRecord) -> None:
        """Raise if the task's `changes` or rules cannot be judged, or no worker may take it."""
        runner = self.team.runner_for(task)
        self.checker.require_world(task)
        if runner.executor and self.checker.has_rules(task):
            spec = self.checker.spec_of(task)
            self._refuse_ask_on_executor(spec)
            refuse_unsendable_rules(spec, runner.executor)

    def _refuse_ask_on_executor(self, spec: Spec) -> None:
        asks = spec.rules.about_world().ask
        if asks and any(runner.executor for runner in self.team.runners.values()):
            raise SetupError(f"{asks[0]!r} cannot pause a worker on an executor.")

    def ending(
        self, job: Job, task: TaskRecord, recording: Recording | None, config: RunnableConfig
    ) -> Steps[Ending]:
        decision = job.launch.decision
        if decision.action is Action.CHECK:
            return Ending(**task["log"][-1]["detail"])
        if decision.action is Action.FAIL:
            if recording:
                yield call(recording.close)
            return BROKE_OFF._replace(text=f"{BROKE_OFF.text}\n{decision.reason}")
        if recording is None:
            work = self._work(job, task, config)
            return (yield from holding_calls(work, job.launch, self.checker, job.redactor))
        scopes = yield call(self.checker.open, task, recording)
        job.launch.is_waiting = recording.is_waiting if recording.is_atomic else None
        try:
            reruns = (yield call(Reruns, recording)) if decision.action is Action.GO_ON else None
            with writing_as(scopes), reruns.listening() if reruns else nullcontext():
                work = self._work(job, task, config, reruns)
                ending = yield from holding_calls(work, job.launch, self.checker, job.redactor)
        except GeneratorExit:
            raise
        except BaseException as error:
            with suppress(Exception):  # the database may be what is down; a resume closes it too
                yield call(partial(recording.close, paused=isinstance(error, GraphBubbleUp)))
            if isinstance(error, GraphInterrupt):  # nobody is asked about an attempt that is lost
                yield call(recording.suspend)
            raise
        yield call(recording.close)  # so that nothing late can commit
        if ending.kind != "stopped" and not job.has_timed_out:
            yield call(recording.require_intact)
        elif recording.is_atomic:  # nothing of it will be kept, and it may be gone already
            return ending
        return (yield from after_refusals(self.checker, task, recording, ending))

    def _work(
        self, job: Job, task: TaskRecord, config: RunnableConfig, reruns: Reruns | None = None
    ) -> Steps[Ending]:
        """Run the worker, and say how it ended."""
        is_checked = self.checker.applies_to(task) or self.checker.records
        handed: TaskRecord = {
            **without(task, *_NOT_FOR_THE_WORKER),
            "assigned": "checked_later" if is_checked else "checked_here",
            "inputs": {other["id"]: value for other, value in job.inputs},
        }
        if len(self.team.runners) > 1:  # so that its tools can refuse a task that nobody takes
            handed["team"] = list(self.team.runners)
        if not job.is_second_opinion:
            context.announce([task], "started")
        context.note_watched(self.checker.world)
        try:
            if reruns:
                yield call(reruns.before_worker, node_namespace(config))
            returned = yield from self.team.runner_for(task).run(
                job.launch, handed, first_message(task, job.inputs), config
            )
            if self.checker.effects and isinstance(returned.value, Mapping):
                learn_from_messages(returned.value.get("messages"), job.redactor)
            ending, added = read_ending(handed, returned)
            job.added += map(self._refused_if_nobodys, added)
        except ParentCommand:
            return Ending("stopped", "The worker handed off, and there is nobody to take over.")
        except timeouts.TimedOut as error:
            job.has_timed_out = True
            # A journal shuts the worker out at once, and no other world can.
            yield wait_at_most(error.future, 0 if self.checker.records else timeouts.GRACE)
            return Ending("unfinished", str(error), raised=True)
        except GivenUp as error:  # the start of a call could not be stored
            raise error.__cause__ or error from None
        except AttemptLost as loss:
            return Ending("unfinished", str(loss), raised=True)
        except Exception as error:
            if self.stops_the_run(error):
                raise
            # A traceback could quote a redacted value.
            logger.info("Task %r raised", task["title"], exc_info=None if job.redactor else error)
            ending = self._after_error(job, of_value(error), error)
            if not job.is_second_opinion and error is job.launch.observer.seen.model_error:
                yield from self._go_on_if_possible(job, ending, config)
            return ending
        seen = returned.seen
        if ending.kind == "unfinished" and seen.stop and seen.stop.raised and seen.model_error:
            # A middleware has turned the model's error into a message.
            if read_error(seen.model_error).is_locked_out:
                raise seen.model_error
            return self._after_error(job, ending, seen.model_error)
        return ending

    def _refused_if_nobodys(self, added: TaskRecord) -> TaskRecord:
        problem = self.team.why_nobody_takes(added)
        return refused(added, problem) if problem else added

    def _after_error(self, job: Job, ending: Ending, error: Any) -> Ending:
        """The ending, with what another attempt would cost."""
        job.error = error
        reading = read_error(error)
        if reading.kind is Kind.TOO_LONG or not is_retryable(self.retry_policy, error):
            return ending._replace(raised=True, retry="never")
        # A request that got no answer may have been carried out, unless it was to a model.
        may_have_acted = reading.kind is Kind.NO_ANSWER and not reading.is_from_model
        is_providers = reading.is_temporary and not may_have_acted
        is_free = is_providers and job.may_retry_freely and self.checker.limits.max_attempts > 1
        return ending._replace(raised=True, retry="free" if is_free else "counted")

    def _go_on_if_possible(self, job: Job, ending: Ending, config: RunnableConfig) -> Steps[None]:
        """Raise `ModelCallBroke` if the worker can go on from the call that raised."""
        launch = job.launch
        attempts = launch.task["attempts"] + (ending.retry != "free")
        if ending.kind == "stopped" or ending.retry == "never":
            return
        if attempts >= self.checker.limits.max_attempts:
            return
        unfinished = yield from self.team.runner_for(launch.task).unfinished(
            node_namespace(config), launch.scratch, config
        )
        decision = decide(launch.task["log"], self.checker.limits.repeatable, unfinished=unfinished)
        if decision.action is Action.GO_ON:
            launch.task = revised(launch.task, attempts=attempts)
            raise ModelCallBroke from job.error

    def verdict(
        self,
        job: Job,
        task: TaskRecord,
        recording: Recording | None,
        ending: Ending,
    ) -> Steps[Verdict]:
        """Check the work. A check that keeps raising has failed, unless its error stops the run."""
        try:
            return (yield from self._check(job, task, recording, ending))
        except Exception as error:
            if self._ends_a_check(error):
                raise
            job.error = job.error or error
            if self._is_waited_for(job, error):
                raise CheckMustWait from error
            reason = without_keys(job.redactor.scrub(f"Its check raised {described(error)}"))
            feedback = f"Its check raised {type(next(members(error))).__name__}"
            return Verdict(False, reason, stuck=CHECK_BROKE, feedback=feedback)

    def _ends_a_check(self, error: Exception) -> bool:
        return isinstance(error, AttemptLost) or self.stops_the_run(error)

    def _is_waited_for(self, job: Job, error: Exception) -> bool:
        is_busy = read_error(error).kind in (Kind.RATE_LIMIT, Kind.UNAVAILABLE)
        return is_busy and job.may_retry_freely and self.checker.limits.max_attempts > 1

    def _check(
        self, job: Job, task: TaskRecord, recording: Recording | None, ending: Ending
    ) -> Steps[Verdict]:
        """In an atomic attempt, the checks read through its transaction."""
        gives_up_on = self._ends_a_check
        if recording is None or not recording.is_atomic:
            return (yield from self.checker.verdict(task, ending, job.redactor, gives_up_on))
        with writing_as((yield call(recording.checking, self.checker.guarding_spec(task)))):
            if ending.kind == "finished":
                yield call(recording.require_intact)
            verdict = yield from self.checker.verdict(task, ending, job.redactor, gives_up_on)
        yield call(recording.close)
        return verdict
