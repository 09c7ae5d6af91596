"""An attempt on a journal: begin to record it, and then keep its writes or undo them."""

from uuid import uuid4

from langchain_core.runnables import ensure_config

from .._steps import Steps, call
from ..tasks.keys import unsalted_key
from ..tasks.records import TaskRecord, digest, revised, with_note
from ..tasks.transitions import Stamp
from ..verify.report.redaction import Redactor
from ..verify.worlds.recording import AttemptLost, Mode, Recording, RecordingWorld, Work
from ..verify.worlds.watch import save_recording
from .checks import TaskChecker, scrubbed
from .endings import Ending, Limits, Verdict, end_attempt
from .log import Action, Event, entry, has_lost_calls, logged

BROKE_OFF = Ending("unfinished", "The run broke off while the task was under way.", retry="never")
LOST_CALLS = Ending(
    "stopped",
    "Its work stands, but its calls were dropped when the run failed, so it cannot be done. On a "
    "journal, take it back with QueueControl.undo([id]), and then retry it.",
)
_FREE_CONFLICTS = 100
UNDONE = "All that this attempt wrote to the database was undone."


def begin_recording(
    checker: TaskChecker, task: TaskRecord, mode: Mode, token: str = ""
) -> Steps[tuple[TaskRecord, Recording]]:
    """The task with a recording as its `baseline`.

    If the same task broke off in a job that has no checkpoint, this one takes it over, key and all.
    """
    assert isinstance(checker.world, RecordingWorld)
    config = ensure_config()
    spec = checker.world_spec(task)
    kind = "task" if config["configurable"].get("thread_id") else "task without a thread"
    content = digest(task["title"], task.get("data"), task.get("changes"), *task.get("rules", ()))
    name = task["idempotency_key"]
    token = token or uuid4().hex[:16]
    if mode is Mode.SECOND_OPINION:
        name = f"{name}-second-opinion"
        work = Work(kind, content, mode=mode)
    else:
        work = Work(kind, content, unsalted_key(task, config), mode)
    recording = yield call(checker.world._begin, name, token, spec, spec.goals, work)
    if recording.is_from_another_job:
        call_there = entry(Event.CALLED, id=token, name="its worker in an earlier job")
        task = logged(revised(task, idempotency_key=recording.name), call_there)
    is_strict = checker.is_strict and not mode.is_plan  # an agreed plan stands for its `changes`
    return {**task, "baseline": save_recording(recording, strict=is_strict)}, recording


def recover(
    checker: TaskChecker, task: TaskRecord, recording: Recording, action: Action
) -> Steps[Ending | None]:
    """Make the journal ready for the action. If it cannot be, say how the attempt ends."""
    if recording.earlier == "done" and has_lost_calls(task):
        return LOST_CALLS
    if recording.earlier == "done":  # but the graph's checkpoint does not know that
        return Ending("finished", recording.result, output=recording.output)
    if action is not Action.START:
        can_go_on = recording.earlier in ("open", "paused", "closed")
        is_failing = action is Action.FAIL and recording.earlier == "lost"
        return None if can_go_on or is_failing else BROKE_OFF._replace(retry="counted")
    if recording.earlier is None:
        return None
    is_unknown = recording.is_from_another_job and not checker.limits.repeatable.everything
    if is_unknown:
        return BROKE_OFF
    if (yield call(recording.undo)):
        return BROKE_OFF._replace(text="What an earlier attempt wrote could not be undone.")
    spec = checker.world_spec(task)
    yield call(recording.restart, spec, spec.goals)
    return None


def after_refusals(
    checker: TaskChecker, task: TaskRecord, recording: Recording, ending: Ending
) -> Steps[Ending]:
    """How an attempt ended, given what the rules and a person held back.

    An agent that is told no often ends politely, and a tool may even swallow the error.
    """
    if ending.kind == "stopped":
        return ending
    if not (refusals := (yield call(recording.refusals, checker.spec_of(task)))):
        return ending
    if rejections := [refusal for refusal in refusals if refusal.kind == "rejection"]:
        if rejections[-1].is_last or ending.kind != "finished":
            return Ending("stopped", rejections[-1].text)
        doubt = f"{rejections[-1].text}\nA later, different change was stored."
        return ending._replace(doubt=doubt, retry="never")
    last = refusals[-1]
    if ending.raised and last.text in (ending.text or ""):
        return ending._replace(raised=False, feedback=last.text)  # the next attempt is told of it
    if ending.kind != "finished" or not last.is_last:
        return ending
    if last.kind == "conflict":
        return ending._replace(doubt=last.text)
    if last.kind == "question":
        return ending._replace(doubt=last.text, retry="never")
    if not (yield call(recording.has_writes)):
        return ending._replace(doubt=last.text)
    return ending._replace(text=f"{ending.text or ''}\nIts last write failed: {last.text}".lstrip())


def after_conflict(task: TaskRecord, ending: Ending) -> Ending:
    """An attempt that failed after it gave way to another transaction is not counted."""
    ended = sum(each["event"] == Event.ENDED for each in task.get("log", ()))
    is_free = ending.retry == "counted" and ended - task["attempts"] < _FREE_CONFLICTS
    return ending._replace(retry="free") if is_free else ending


def after_loss(task: TaskRecord, ending: Ending | None, loss: AttemptLost) -> Ending:
    """How an attempt ended whose transaction is gone."""
    if ending and ending.kind != "finished":  # it had failed before that
        return ending
    lost = Ending("unfinished", f"Nothing that this attempt wrote was stored. {loss}", raised=True)
    return after_conflict(task, lost) if loss.retry == "free" else lost._replace(retry=loss.retry)


def settle(
    task: TaskRecord,
    recording: Recording | None,
    outcome: tuple[Ending, Verdict],
    limits: Limits,
    stamp: Stamp,
    redactor: Redactor,
) -> Steps[TaskRecord]:
    """As `end_attempt`, and keep or undo the writes. An agent that is to repair them keeps them."""
    ending, verdict = outcome
    ending = scrubbed(ending, redactor)  # only now, since the check has taught the redactor
    ended = end_attempt(task, ending, verdict, limits, stamp)
    if recording is None or ended["status"] == "current":
        return ended
    if recording.earlier == "done":  # the writes are not this attempt's
        return {**ended, "inherited": True} if recording.is_inherited else ended
    if ended["status"] == "done":
        yield call(recording.keep, ended["result"], ended.get("output"))
        return ended
    note = UNDONE if (yield call(recording.has_writes)) else ""
    if conflict := (yield call(recording.undo)):
        note = redactor.scrub(conflict)
        stuck = verdict._replace(passed=False, stuck="Its writes are still in the database.")
        ended = end_attempt(task, ending, stuck, limits, stamp)
    return with_note(ended, note)


def withdraw(
    task: TaskRecord, recording: Recording | None, redactor: Redactor
) -> Steps[TaskRecord]:
    """Undo what a task had written by the time that it was cancelled."""
    if recording is None or recording.is_inherited:
        return revised(task)
    return (yield from undo_and_note(task, recording, redactor))


def undo_and_note(task: TaskRecord, recording: Recording, redactor: Redactor) -> Steps[TaskRecord]:
    """Undo a recording, and add to the task's result how that went."""
    note = UNDONE if (yield call(recording.has_writes)) else ""
    conflict = yield call(recording.undo)
    return revised(with_note(task, redactor.scrub(conflict or note)))
