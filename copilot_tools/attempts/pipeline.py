"""One attempt: ask the log what may run, run the worker, check its work, and settle the task."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from langchain_core.runnables import RunnableConfig

from .._services.reading import read_error
from .._steps import Steps, call
from ..tasks import context
from ..tasks.records import TaskRecord, digest, revised, without
from ..tasks.transitions import Stamp
from ..verify.worlds.recording import AttemptLost, Mode, Recording
from .checks import scrubbed
from .effects.approval import to_ask
from .effects.calls import with_held
from .effects.delivery import Delivery
from .effects.sending import Sender
from .endings import Ending, Verdict, is_accepted
from .log import Action, Event, entry, logged, was_accepted
from .plans.decisions import ask_about_plan
from .plans.planner import Planner
from .plans.requirements import refuse_writes_that_would_stay
from .runner import Launch
from .settlement import after_conflict, after_loss, begin_recording, recover, withdraw
from .work import CheckedTeam, CheckMustWait, Job

_REJECTED = "A person rejected its plan."


class Attempted(NamedTuple):
    """A task after an attempt, and when it may go on if it is still open."""

    task: TaskRecord
    backs_off: bool = False
    after: Collection[str] = ()
    """The idempotency keys of the attempts that must end first."""


class Pipeline:
    """Makes the attempts of one `task_workers`."""

    def __init__(self, work: CheckedTeam, planner: Planner) -> None:
        self.work = work
        self.team = work.team
        self.checker = work.checker
        self.retry_policy = work.retry_policy
        self.planner = planner
        self.runners = list(work.team.runners.values())
        """Those of the workers, and of any second opinion."""
        if planner.second_opinion:
            self.runners += planner.second_opinion.work.team.runners.values()

    def attempt(self, job: Job, config: RunnableConfig) -> Steps[Attempted]:
        """Do what the log has allowed. If this raises, the attempt is still open."""
        launch = job.launch
        task = launch.task
        if launch.decision.action is Action.WAIT and task["status"] != "cancelled":
            ask_about_plan(task)
        # A task that an earlier release began on snapshots ends on them too.
        if not self.checker.records or ("baseline" in task and not self.checker.recording(task)):
            return (yield from self._attempt(job, task, None, config))
        task, recording = yield from begin_recording(self.checker, task, self._mode(task))
        launch.task = without(task, "baseline")
        try:
            return (yield from self._attempt(job, task, recording, config))
        except GeneratorExit:
            raise
        except BaseException:
            with suppress(Exception):  # the database may be what is down; a resume sees that
                yield call(recording.suspend)
            job.has_set_aside = recording.has_set_aside
            raise
        finally:
            recording.release()

    def _attempt(
        self, job: Job, task: TaskRecord, recording: Recording | None, config: RunnableConfig
    ) -> Steps[Attempted]:
        launch = job.launch
        delivery = self._delivery(job, recording, config)
        if self._may_be_accepted(launch, recording) and (
            sent := (yield from delivery.resume(launch.task))
        ):
            return self._attempted(job, delivery, sent)
        if task["status"] == "cancelled":
            return Attempted((yield from withdraw(launch.task, recording, job.redactor)))
        if launch.decision.action is Action.REJECT and not _is_done(recording):
            if recording:  # first, or the result would say that something had to be undone
                yield call(recording.undo)
            rejected = Ending("stopped", launch.decision.reason)
            return (yield from self._settle(job, delivery, rejected, Verdict(stuck=_REJECTED)))
        if recording:
            job.peers.join(task["idempotency_key"], recording)
        ending = None
        try:
            if launch.decision.action is Action.APPLY:
                ending = yield from self.planner.apply(job, task, recording)
                if ending is None:
                    return Attempted(launch.task)
                return (yield from self._settle(job, delivery, ending, Verdict(shows_work=True)))
            ending = yield from self._ending(job, task, recording, config)
            task = {**task, "held": launch.task.get("held", [])}
            verdict = yield from self._verdict(job, task, recording, ending)
            if isinstance(verdict, Attempted):
                return verdict
            has_passed = is_accepted(ending, verdict)
            if recording and recording.has_conflicted and not has_passed:
                ending = after_conflict(launch.task, ending)
            if has_passed and self.planner.covers(task) and not _is_done(recording):
                may_commit = yield from self.planner.review(job, task, recording, ending, config)
                if not may_commit:
                    return Attempted(launch.task)
            return (yield from self._settle(job, delivery, ending, verdict))
        except AttemptLost as loss:
            ending = after_loss(launch.task, ending, loss)
        return (yield from self._settle(job, delivery, ending, Verdict()))

    def _mode(self, task: TaskRecord) -> Mode:
        if self.planner.covers(task):
            return Mode.PLAN
        return Mode.ATOMIC if self.team.runner_for(task).is_atomic else Mode.UNDONE

    def _ending(
        self, job: Job, task: TaskRecord, recording: Recording | None, config: RunnableConfig
    ) -> Steps[Ending]:
        action = job.launch.decision.action
        if recording and (ending := (yield from recover(self.checker, task, recording, action))):
            return ending
        if self.planner.covers(task):
            refuse_writes_that_would_stay(self.checker, recording)
        return (yield from self.work.ending(job, task, recording, config))

    def _delivery(self, job: Job, recording: Recording | None, config: RunnableConfig) -> Delivery:
        sender = Sender(
            self.checker.effects,
            job.redactor,
            job.launch.confirm_lease,
            self.retry_policy,
            next(iter(self.team.runners.values())).timeout,
            self.work.stop_on,
            stores_success=recording is not None,
        )
        stamp = Stamp(digest(context.branch(config)), job.order)
        return Delivery(self.checker, sender, recording, stamp, config, job.added)

    def _may_be_accepted(self, launch: Launch, recording: Recording | None) -> bool:
        """Whether an earlier run may have left calls of effects to send."""
        if was_accepted(launch.task):
            return True
        if recording:
            return recording.earlier == "done"
        return bool(self.checker.effects) and not launch.is_first

    def _verdict(
        self, job: Job, task: TaskRecord, recording: Recording | None, ending: Ending
    ) -> Steps[Verdict | Attempted]:
        """Check the work. If the check must run again later, give the task to store until then."""
        if _is_done(recording):
            return Verdict()
        is_stored = job.launch.decision.action is Action.CHECK
        has_waited_for_peers = is_stored and not task["log"][-1].get("raised")
        has_raised = True
        after: Collection[str] = ()
        status = "pending"
        backs_off = False
        try:
            verdict = yield from self.work.verdict(job, task, recording, ending)
        except AttemptLost:
            raise
        except CheckMustWait:
            backs_off = True
        except Exception:
            # That the work was done is stored first. The second check may stop the run.
            if is_stored:
                raise
        else:
            has_raised = False
            # If it wrote nothing, its check may have passed on another task's stray write.
            is_by_check = verdict.shows_work and "changes" not in task and not has_waited_for_peers
            sees_others = recording and not recording.is_atomic
            is_unsure = sees_others and is_by_check and job.peers.overlapped(task)
            if recording and is_unsure and not (yield call(recording.has_writes)):
                after = yield call(job.peers.writing)
            elif is_stored or not self._needs_approval(task, ending, verdict):
                return verdict
            else:  # stored first, so that the pause does not run the worker again
                status = "current"
        if recording:
            yield call(recording.suspend)
        unchecked = entry(Event.UNCHECKED, detail=scrubbed(ending, job.redactor)._asdict())
        if has_raised:
            unchecked["raised"] = True
        stored = with_held(job.launch.task, task["held"], job.redactor)
        return Attempted(revised(logged(stored, unchecked), status=status), backs_off, after)

    def _needs_approval(self, task: TaskRecord, ending: Ending, verdict: Verdict) -> bool:
        """Whether it must pause for its calls alone. In a plan, they wait with all the rest."""
        is_asked = is_accepted(ending, verdict) and to_ask(task["held"], task["idempotency_key"])
        return bool(is_asked) and not self.planner.covers(task)

    def _settle(
        self, job: Job, delivery: Delivery, ending: Ending, verdict: Verdict
    ) -> Steps[Attempted]:
        task = revised(job.launch.task, status="pending")
        if verdict.untouched:  # a retry then starts from the world as it will be
            task = without(task, "baseline")
        # Another task's stray write is no fault of this one, which waits for that task to end.
        strayed = verdict.other_task
        is_blameless = strayed and ending.kind == "finished" and job.peers.was_beside(strayed, task)
        if is_blameless:
            ending = ending._replace(retry="free")
        task = yield from delivery.settle(task, ending, verdict, self.checker.limits)
        is_settled = task["status"] == "done" or was_accepted(task) or verdict.stuck == _REJECTED
        if not is_settled:  # the plan that it had is neither applied nor refused
            task = without(task, "plan", "other_plan")
        attempted = self._attempted(job, delivery, task)
        if strayed and is_blameless:
            return attempted._replace(after=[strayed])
        gave_way = ending.retry == "free" and not read_error(job.error).is_temporary
        return attempted._replace(backs_off=ending.raised and not gave_way)

    def _attempted(self, job: Job, delivery: Delivery, task: TaskRecord) -> Attempted:
        job.error = job.error or delivery.sender.last_error
        if job.launch.task["status"] != "cancelled":
            context.announce([task], "retry" if task["status"] == "pending" else None)
        return Attempted(task)


def _is_done(recording: Recording | None) -> bool:
    """Whether an earlier run has committed the work, and broke off before its record said so."""
    return recording is not None and recording.earlier == "done"
