"""End an attempt on a journal: keep its writes or undo them, also after a crash."""

from uuid import uuid4

from langchain_core.runnables import ensure_config

from .._steps import Steps, call
from ..tasks import context
from ..tasks.records import TaskRecord, digest, revised, without
from ..tasks.transitions import Ending, Stamp, Verdict, end_attempt
from ..verify.report.redaction import Redactor
from ..verify.worlds.recording import Recording, RecordingWorld
from ..verify.worlds.watch import save_recording
from .checks import TaskChecker

BROKE_OFF = Ending("abandoned", "The run broke off while the task was under way.")
_UNDONE = "All that this attempt wrote to the database was undone."
_NOT_RUN_AGAIN = "An earlier run of this thread did this task, so it was not run again."
_ID_IN_USE = (
    "It was not run, because an earlier run of this thread used its id for a different task. "
    "Give it another id, or use a new thread id."
)
_DONE_BEFORE = (
    "An earlier run of this thread did this task, but the database no longer shows that. It was "
    "not run again, because that could repeat its work. For new work, use a new thread id."
)


def begin_recording(
    checker: TaskChecker, task: TaskRecord, token: str, *, strict: bool
) -> Steps[tuple[TaskRecord, Recording]]:
    """The task with a recording as its `baseline`. If `strict`, no `changes` means no change."""
    assert isinstance(checker.world, RecordingWorld)
    has_thread = ensure_config().get("configurable", {}).get("thread_id") is not None
    kind = "task" if has_thread else "task without a thread"
    spec = checker.spec_of(task)
    key = context.idempotency_key(task)
    work = digest(task["title"], task.get("data"), task.get("changes"), *task.get("rules", ()))
    recording = yield call(checker.world._begin, key, token, spec, spec.goals, work, kind)
    return {**task, "baseline": save_recording(recording, strict=strict)}, recording


def recover(
    checker: TaskChecker,
    task: TaskRecord,
    recording: Recording,
    redactor: Redactor,
    *,
    is_resume: bool,
) -> Steps[tuple[Ending, Verdict] | None]:
    """Deal with what an earlier run left: give its outcome, or undo it so that the task can run."""
    if recording.is_taken:
        return Ending("stopped", _ID_IN_USE), Verdict()
    if recording.earlier is None:
        return None
    if recording.earlier == "done":  # but the graph's checkpoint does not know that
        verdict, _ = yield call(checker.compare, task, redactor)
        if verdict.passed and (is_resume or (yield call(recording.still_stands))):
            results = [recording.result, None if is_resume else _NOT_RUN_AGAIN]
            text = "\n".join(filter(None, results)) or None
            return Ending("finished", text, output=recording.output), verdict
        return Ending("stopped", _DONE_BEFORE), Verdict()
    # One that paused must go on to what comes after the pause, whatever it has written.
    if recording.earlier != "paused":
        has_writes = yield call(recording.has_writes)
        ending = BROKE_OFF._replace(kind="cut_short") if has_writes else BROKE_OFF
        verdict, _ = yield from checker.verdict(task, ending, redactor)
        if verdict.proof if verdict.passed else not verdict.repeatable:
            return ending, verdict
    if conflict := (yield call(recording.undo)):
        return BROKE_OFF, Verdict(False, redactor.scrub(conflict), repeatable=False)
    spec = checker.spec_of(task)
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
        return Ending("unknown", f"{rejections[-1].text}\nA later, different change was stored.")
    last = refusals[-1]
    if ending.raised and last.text in (ending.text or ""):
        return ending._replace(raised=False)  # so that the next attempt is told of the rule
    if ending.kind != "finished" or not last.is_last:
        return ending
    if last.kind == "question":
        return Ending("unknown", last.text)
    if not (yield call(recording.has_writes)):
        return Ending("cut_short", last.text)
    return ending._replace(text=f"{ending.text or ''}\nIts last write failed: {last.text}".lstrip())


def settle(
    task: TaskRecord,
    recording: Recording,
    outcome: tuple[Ending, Verdict],
    max_attempts: int,
    stamp: Stamp,
    redactor: Redactor,
    *,
    may_repair: bool = False,
) -> Steps[TaskRecord]:
    """As `end_attempt`, and keep or undo the writes. If `may_repair`, they stay for now."""
    ending, verdict = outcome
    ended = end_attempt(task, ending, verdict, max_attempts, stamp)
    if recording.is_taken or recording.earlier == "done":  # the writes are not this attempt's
        return {**ended, "inherited": True} if recording.is_inherited else ended
    if ended["status"] == "done":
        yield call(recording.keep, ended["result"], ended.get("output"))
        return ended
    if may_repair and ended["status"] != "failed":
        return ended
    note = _UNDONE if (yield call(recording.has_writes)) else ""
    if conflict := (yield call(recording.undo)):
        note = redactor.scrub(conflict)
        stuck = verdict._replace(passed=False, repeatable=False)
        ended = end_attempt(task, ending, stuck, max_attempts, stamp)
    elif note:
        ended = without(ended, "landed")
    if note in (ended["result"] or ""):
        return ended
    return {**ended, "result": f"{ended['result']}\n{note}"}


def withdraw(checker: TaskChecker, task: TaskRecord, redactor: Redactor) -> Steps[TaskRecord]:
    """Undo what a task had written by the time that it was cancelled."""
    _, recording = yield from begin_recording(checker, task, uuid4().hex[:16], strict=True)
    if recording.is_taken or recording.is_inherited:
        return revised(task)
    note = _UNDONE if (yield call(recording.has_writes)) else ""
    conflict = yield call(recording.undo)
    return revised(task, result=f"{task['result']}\n{redactor.scrub(conflict or note)}".strip())
