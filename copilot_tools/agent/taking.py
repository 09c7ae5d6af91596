"""Begin and end the attempts of an agent that works a queue in one conversation."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import ensure_config

from .._langgraph.nodes import keep_out_of_cache
from .._steps import Steps, call
from ..attempts.checks import TaskChecker
from ..attempts.doubts import doubt_in, is_work
from ..attempts.effects.calls import learn_from_messages
from ..attempts.endings import Ending, Limits, Verdict
from ..attempts.history import (
    Turn,
    after_taking,
    all_turns_on,
    attempt_name,
    attempt_turns,
    turns_backwards,
)
from ..attempts.log import Action, Event, Repeatable, decide, entry, logged
from ..attempts.settlement import (
    BROKE_OFF,
    UNDONE,
    after_refusals,
    begin_recording,
    recover,
    settle,
)
from ..attempts.stops import veto_ending
from ..tasks.keys import draw_key
from ..tasks.records import FINISHED, TaskRecord, digest, revised, with_note, without
from ..tasks.transitions import Stamp, put_back, take
from ..verify.worlds.recording import Mode, Recording
from ..verify.worlds.watch import refuse_recording
from .arguments import MODES
from .dropped_steps import recall
from .sending import resume_sending, settle_with_calls, unless_calls_lack, with_pools_calls

_CONVERSATION = "the conversation"
"""The id of a call that stands for all of the agent's own, until its messages show them."""


def begin_in_conversation(
    task: TaskRecord, stamp: Stamp, token: str, checker: TaskChecker, lists_tools: bool
) -> Steps[TaskRecord]:
    """Make the task current, unless an earlier run has ended it, or may have done some of it.

    With `lists_tools`, the middleware will list in the record each tool that is called for it.
    """
    checker.require_world(task)
    config = ensure_config()
    keep_out_of_cache(config)
    repeatable = checker.limits.repeatable
    task = (yield from recall(task, config)) or take(task, stamp.claim, draw_key(task, config))
    if task["status"] in FINISHED:
        return task
    recording = ending = None
    if decide(task.get("log", ()), repeatable).action is Action.FAIL:
        ending = BROKE_OFF
    if checker.records:
        task, recording = yield from begin_recording(
            checker, task, Mode.CONVERSATION, digest(token, task["id"])
        )
    if sent := (yield from resume_sending(task, recording, stamp, checker)):
        return sent
    if recording:
        ending = ending or (yield from recover(checker, task, recording, Action.START))
    elif not ending and ("changes" in task or checker.has_rules(task)):
        task = yield from checker.begin_alone(task)
    if ending:
        redactor = yield from checker.redactor()
        return (
            yield from settle(task, recording, (ending, Verdict()), checker.limits, stamp, redactor)
        )
    if lists_tools:
        task = {**task, "tools": []}
    if repeatable.everything:
        return logged(task, entry(Event.BEGAN))
    calls = entry(Event.CALLED, id=_CONVERSATION, name="the agent's tools")
    return logged(task, entry(Event.BEGAN), calls)


def return_to_queue(task: TaskRecord, checker: TaskChecker) -> Steps[TaskRecord]:
    """Put back a current task for which no tool has been called."""
    if not checker.records:
        refuse_recording(task.get("baseline", ""))
    if recording := checker.recording(task):
        yield call(recording.undo)  # there is nothing to undo, and this settles it
    return put_back(logged(task, entry(Event.CLEARED, id=_CONVERSATION), entry(Event.ENDED)))


def claimed_ending(
    task: TaskRecord, note: str | None, messages: Sequence[Any], checker: TaskChecker
) -> Ending:
    """How an attempt ends that the agent calls finished, given what its calls show."""
    is_checked_later = task.get("assigned") == "checked_later"
    if not is_checked_later:
        checker.require_world(task)
    # A person's new message may lift a rejection, but it does not make a failed call succeed.
    doubt = doubt_in(all_turns_on(messages, task))
    ending = veto_ending(attempt_turns(messages, task), task.get("rejected"))
    ending = ending or Ending("finished", doubt=doubt)
    if ending.kind != "finished":
        return ending
    # A pool that checks the task weighs any doubt itself.
    return ending._replace(text=note, doubt=None if is_checked_later else ending.doubt)


def end_in_conversation(
    task: TaskRecord, ending: Ending, stamp: Stamp, checker: TaskChecker, messages: Sequence[Any]
) -> Steps[TaskRecord]:
    """End an attempt. After a failed check the agent repairs what is there, and repeats nothing.

    Only if it can all be undone, and is safe to run again, is the task begun anew.
    """
    keep_out_of_cache(ensure_config())
    redactor = yield from checker.redactor()
    is_own = "assigned" not in task  # a pool of workers keeps or undoes its own tasks' writes
    if is_own and not checker.records:
        refuse_recording(task.get("baseline", ""))
    recording = checker.recording(task) if is_own else None
    if sent := (yield from resume_sending(task, recording, stamp, checker)):
        return sent
    if checker.effects:
        learn_from_messages(list(messages), redactor)
    task = with_pools_calls(task, checker)
    ending = unless_calls_lack(task, ending)
    if recording:
        yield call(recording.close)
        ending = yield from after_refusals(checker, task, recording, ending)
    names = _tools_since_last_task(task, messages) if is_own else None
    verdict = yield from checker.verdict(task, ending, redactor)
    repeatable = checker.limits.repeatable
    limits = Limits(checker.limits.max_attempts, Repeatable(everything=True))
    outcome = ending, verdict
    task = yield from settle_with_calls(task, recording, outcome, limits, stamp, redactor, checker)
    if names is None:
        return task
    unsafe = sorted(name for name in names if not repeatable.covers(name))
    if task["status"] in FINISHED:
        calls = [entry(Event.CALLED, id=name, name=name) for name in unsafe]
        return logged(task, *calls, entry(Event.CLEARED, id=_CONVERSATION))
    may_repeat = repeatable.everything or (names and not unsafe)
    if recording and may_repeat and ending.kind == "finished":
        return (yield from _begin_anew(task, verdict, recording, checker))
    return task


def _begin_anew(
    task: TaskRecord, verdict: Verdict, recording: Recording, checker: TaskChecker
) -> Steps[TaskRecord]:
    """Undo a failed attempt. An agent often has no tool with which to take back a wrong write."""
    note = UNDONE if (yield call(recording.has_writes)) else ""
    if (yield call(recording.undo)):
        yield call(recording.reopen)
        return task
    spec = checker.world_spec(task)
    yield call(recording.restart, spec, spec.goals)
    task = logged(without(task, "dropped"), entry(Event.BEGAN))
    return revised(with_note(task, note), missing=verdict.missing, tools=[])


def tools_run_for(task: TaskRecord, messages: Sequence[Any]) -> set[str] | None:
    """The tools that have been called since the task was taken, or `None` if that is not known."""
    turns = all_turns_on(messages, task)
    if "tools" in task or any(after_taking(turn, task) for turn in turns[-1:]):
        return _work_in(turns) | set(task.get("tools", ()))
    return None


def _tools_since_last_task(task: TaskRecord, messages: Sequence[Any]) -> set[str] | None:
    """The same, with those that the agent called just before it took the task."""
    if not messages or (names := tools_run_for(task, messages)) is None:
        return None
    own = attempt_name(task)
    for turn in turns_backwards(messages):
        if turn.attempt not in (None, own) or (turn.ends_a_task and not after_taking(turn, task)):
            break
        names |= _work_in([turn])
        if turn.ends_a_task:
            break
    return names


def _work_in(turns: Sequence[Turn]) -> set[str]:
    """The tools that these turns ran, or may have, apart from bookkeeping."""
    names: set[str] = set()
    for turn in turns:
        if turn.attempt:
            names.update(turn.work)
        else:
            names.update(answer.name or "a tool" for answer in turn.answers if is_work(answer))
            names.update(c["name"] for c in turn.unanswered() if c["args"].get("mode") not in MODES)
    return names
