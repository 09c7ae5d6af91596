"""Have another worker do a task, take its plan, and roll all of its work back."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt

from ..._langgraph.detached import DetachedNode
from ..._langgraph.nodes import node_namespace
from ..._services.retries import backoff
from ..._steps import Background, Steps, call, sleep, wait
from ...tasks.records import TaskRecord, revised, without
from ...tasks.transitions import Stamp
from ...verify.worlds.recording import AttemptLost, Mode, Recording
from ..checks import scrubbed
from ..endings import Ending, Verdict, end_attempt, is_accepted
from ..log import Action, Decision
from ..runner import Prospect
from ..settlement import after_conflict, after_loss, begin_recording, recover
from ..work import CheckedTeam, Job
from .plan import Plan, PlanReader

_START = Decision(Action.START, "A second opinion always starts from its top.")
_OF_THE_FIRST = ("log", "held", "effects", "feedback", "crashed", "plan", "other_plan", "proposal")


class Opinion(NamedTuple):
    """The second worker's plan, or else why it has none."""

    plan: Plan | None
    failure: str = ""


class SecondOpinion:
    """The second worker has the task's checks and as many attempts, and stores no step."""

    def __init__(self, work: CheckedTeam) -> None:
        self.work = work

    def ask(self, first: Job, config: RunnableConfig) -> Steps[Opinion]:
        """The first worker's rows must have been set aside."""
        # It has the same idempotency key, which a tool may write to a row.
        task = revised(without(first.launch.task, *_OF_THE_FIRST), attempts=0, result=None)
        while True:
            job, node = self._prepare(first, task, config)
            running = Background(self._attempt(job, node.config), node.context())
            try:
                yield running.start()
                outcome = yield wait(running.future)
            finally:
                running.cancel()
                job.launch.observer.calls.is_closed = True
                first.launch.observer.seen.tokens += job.launch.observer.seen.tokens
            if isinstance(outcome, Plan):
                return Opinion(outcome)
            ending, verdict = outcome
            ending = scrubbed(ending, job.redactor)
            limits = self.work.checker.limits
            task = end_attempt(job.launch.task, ending, verdict, limits, Stamp("", 0))
            if task["status"] == "failed":
                return Opinion(None, task["result"] or "")
            if job.error:
                yield sleep(backoff(self.work.retry_policy, task["attempts"], job.error))

    def _prepare(
        self, first: Job, task: TaskRecord, config: RunnableConfig
    ) -> tuple[Job, DetachedNode]:
        namespace = f"{node_namespace(config)}|second_opinion:{uuid4()}"
        node = DetachedNode(config, namespace, resumes=False, has_checkpointer=False)
        prospect = Prospect(without(task, "held"), _START, None, has_ended=False, is_first=True)
        runner = self.work.team.runner_for(task)
        launch = runner.prepare(prospect, namespace, node.config, first.launch.confirm_lease)
        job = Job(launch, first.order, first.inputs, False, first.redactor, first.peers)
        return replace(job, is_second_opinion=True), node

    def _attempt(self, job: Job, config: RunnableConfig) -> Steps[Plan | tuple[Ending, Verdict]]:
        checker = self.work.checker
        task = job.launch.task
        if not checker.records:
            return (yield from self._plan(job, task, None, config))
        task, recording = yield from begin_recording(checker, task, Mode.SECOND_OPINION)
        try:
            if ending := (yield from recover(checker, task, recording, Action.START)):
                return ending, Verdict()
            return (yield from self._plan(job, task, recording, config))
        except AttemptLost as loss:
            return after_loss(job.launch.task, None, loss), Verdict()
        finally:
            with suppress(Exception):  # the database may be what is down, and nothing is committed
                yield call(recording.undo)
            recording.release()

    def _plan(
        self, job: Job, task: TaskRecord, recording: Recording | None, config: RunnableConfig
    ) -> Steps[Plan | tuple[Ending, Verdict]]:
        try:
            ending = yield from self.work.ending(job, task, recording, config)
        except GraphInterrupt:
            return Ending("stopped", "It paused to ask a question."), Verdict()
        task = {**task, "held": job.launch.task.get("held", [])}
        verdict = yield from self.work.verdict(job, task, recording, ending)
        if not is_accepted(ending, verdict):
            gave_way = recording and recording.has_conflicted
            return after_conflict(job.launch.task, ending) if gave_way else ending, verdict
        reader = PlanReader(self.work.checker.spec_of(task), recording, job.redactor, job.began)
        plan: Plan = yield call(reader.read, task)
        return plan
