"""Hold back work that has passed its checks until someone agrees to it, and then apply it."""

from dataclasses import dataclass, replace

from langchain_core.runnables import RunnableConfig

from ..._steps import Steps, call
from ..._text import shorten, some
from ...tasks.records import StoredPlan, TaskRecord, revised, without
from ...tasks.view import titles
from ...verify.plans.signatures import Signature
from ...verify.worlds.recording import AttemptLost, Recording
from ..checks import scrubbed
from ..effects.calls import with_held
from ..endings import Ending, Verdict, is_accepted
from ..log import Event, entry, logged
from ..work import CHECK_BROKE, CheckedTeam, Job
from .plan import PLAN_VERSION, Plan, PlanReader, proposal_of
from .second_opinion import Opinion, SecondOpinion

_IS_ASKED = "An `Ask` covers some of it."
_WAS_STALE = "An approved plan could not be applied, and this one differs from it."
_WAS_REFUSED = "A person has rejected or undone earlier work on this task."
_WORKED_AGAIN = "That cannot be shown, so approval runs its worker again."
_DIFFER = "The second worker's plan differs."
_NOT_SHOWN = "The journal does not show that plan when its rows are written."


@dataclass
class Planner:
    """That of one `task_workers`. Each has one, since any may be asked to apply a stored plan."""

    work: CheckedTeam
    is_dry_run: bool = False
    second_opinion: SecondOpinion | None = None

    def covers(self, task: TaskRecord) -> bool:
        """Whether the task's work needs someone's agreement."""
        return self.is_dry_run or self.second_opinion is not None or "proposal" in task

    def review(
        self,
        job: Job,
        task: TaskRecord,
        recording: Recording | None,
        ending: Ending,
        config: RunnableConfig,
    ) -> Steps[bool]:
        """Say whether accepted work may commit now. If not, the job's task waits with its plan."""
        launch = job.launch
        plan = yield call(self._reader(job, task, recording).read, task)
        is_agreed = self._is_agreed(task, plan)
        # Only now does the redactor know the rows' values, which a call may quote.
        launch.task = with_held(launch.task, task["held"], job.redactor)
        launch.task = revised(without(launch.task, "other_plan"), plan=plan.changes)
        if is_agreed:
            launch.task = _without_questions(launch.task)
            return True
        if recording:
            yield call(recording.suspend)
        opinion = (yield from self.second_opinion.ask(job, config)) if self.second_opinion else None
        proposal = _proposal(task, plan, scrubbed(ending, job.redactor), job.added)
        job.added.clear()
        launch.task = revised(launch.task, proposal=proposal)
        if opinion:
            launch.task = _with_opinion(launch.task, plan, opinion)
        if "other_plan" in launch.task and recording and not self.is_dry_run:
            # Then the two have only seen different rows, which is nothing to ask a person about.
            yield call(recording.require_rows_unchanged, self.work.checker.spec_of(task))
        proposal = proposal_of(launch.task)
        if self.is_dry_run or opinion is None or proposal["reasons"]:
            launch.task = _waiting(launch.task, *_beyond_its_changes(plan, proposal))
            return False
        launch.task = revised(launch.task, proposal={**proposal, "agreed_by": "second opinion"})
        return (yield from self.apply(job, task, recording)) is not None

    def _is_agreed(self, task: TaskRecord, plan: Plan) -> bool:
        """Whether this is a plan that was agreed to and went stale, made once more."""
        if "proposal" not in task or not (agreed_by := proposal_of(task).get("agreed_by")):
            return False
        if agreed_by != "person" and (self.is_dry_run or plan.is_asked):
            return False
        return Signature.load(task["proposal"]["signature"]).matches(plan.signature)

    def apply(
        self, job: Job, task: TaskRecord, recording: Recording | None
    ) -> Steps[Ending | None]:
        """Write the agreed plan's rows, ready to commit, and say how its worker had ended.

        It raises `AttemptLost` if the plan is stale, and gives `None` if it must wait once more.
        """
        launch = job.launch
        proposal = proposal_of(launch.task)
        ending = Ending(**proposal["ending"])
        try:
            is_done = recording is not None and recording.earlier == "done"
            problem = None if is_done else (yield from self._write(job, task, recording, ending))
        except AttemptLost as loss:
            cause = job.redactor.scrub(str(loss))
            launch.task = revised(launch.task, proposal={**proposal, "stale": cause})
            raise AttemptLost(f"Its plan is stale. {cause}", "free") from None
        if problem:
            if recording:
                yield call(recording.suspend)
            launch.task = _waiting(launch.task, f"It was not applied. {_one_line(problem)}")
            return None
        job.added += proposal["added"]
        launch.task = _without_questions(launch.task)
        return ending

    def _write(
        self, job: Job, task: TaskRecord, recording: Recording | None, ending: Ending
    ) -> Steps[str | None]:
        """Write the rows and check them. If a check breaks, which says nothing of them, say how."""
        proposal = proposal_of(job.launch.task)
        if recording:
            yield call(recording.expect_rows_unchanged, self.work.checker.spec_of(task))
        # Two plans may each pass alone, and not together.
        at_once = replace(job, may_retry_freely=False)  # if its check cannot run, the plan waits
        verdict: Verdict = yield from self.work.verdict(at_once, task, recording, ending)
        if verdict.stuck == CHECK_BROKE:
            return verdict.reason
        if not is_accepted(ending, verdict):
            raise AttemptLost(f"It no longer passes its checks. {verdict.reason}")
        reader = self._reader(job, task, recording)
        written = yield call(reader.read, task, proposal["generated"])
        if not Signature.load(proposal["signature"]).matches(written.signature):
            raise AttemptLost(_NOT_SHOWN)
        return None

    def _reader(self, job: Job, task: TaskRecord, recording: Recording | None) -> PlanReader:
        return PlanReader(self.work.checker.spec_of(task), recording, job.redactor, job.began)


def _proposal(task: TaskRecord, plan: Plan, ending: Ending, added: list[TaskRecord]) -> StoredPlan:
    reasons = [_IS_ASKED] if plan.is_asked else []
    if "proposal" in task and proposal_of(task).get("agreed_by") == "person":
        reasons.append(f"{_WAS_STALE} {_one_line(task['proposal'].get('stale', ''))}".strip())
    elif task.get("decisions") and task["decisions"][-1]["type"] != "approve":
        reasons.append(_WAS_REFUSED)
    return {
        "version": PLAN_VERSION,
        "ending": ending._asdict(),
        "signature": plan.signature.save(),
        "generated": {table: list(columns) for table, columns in plan.generated.items()},
        "added": list(added),
        "reasons": reasons,
    }


def _waiting(task: TaskRecord, *notes: str) -> TaskRecord:
    """The task with its plan put to a person."""
    proposal = proposal_of(task).copy()
    proposal.pop("agreed_by", None)
    proposal["reasons"] = list(dict.fromkeys([*proposal["reasons"], *notes]))
    task = revised(without(task, "feedback"), status="current", result=None, proposal=proposal)
    return logged(task, entry(Event.PLANNED))


def _beyond_its_changes(plan: Plan, proposal: StoredPlan) -> list[str]:
    notes = [f"{cause} {_WORKED_AGAIN}" for cause in plan.unshown]
    if added := titles(proposal["added"]):
        notes.append(f"It also adds these tasks, each with a plan of its own: {some(added, 20)}.")
    return notes


def _with_opinion(task: TaskRecord, plan: Plan, opinion: Opinion) -> TaskRecord:
    """The task with the second plan and a reason to wait, unless that plan agrees."""
    proposal = proposal_of(task).copy()
    if opinion.plan is None:
        reason = f"The second worker made no plan. {_one_line(opinion.failure)}"
    elif any(unmatched := plan.signature.unmatched(opinion.plan.signature)):
        reason = _DIFFER
        proposal["disputed"] = list(unmatched)
    else:
        return task
    proposal["reasons"] = [*proposal["reasons"], reason]
    return revised(task, proposal=proposal, other_plan=opinion.plan.changes if opinion.plan else [])


def _without_questions(task: TaskRecord) -> TaskRecord:
    """Whoever has approved a plan has seen its calls, and is not asked about them again."""
    if proposal_of(task).get("agreed_by") != "person" or "held" not in task:
        return task
    calls = [each.copy() for each in task["held"]]
    for each in calls:
        each.pop("asked", None)
    return revised(task, held=calls)


def _one_line(text: str) -> str:
    return shorten(" ".join(text.split()), 500)
