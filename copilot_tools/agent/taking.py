"""Begin and end the attempts of an agent that works a queue in one conversation."""

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import ensure_config

from .._steps import Steps, call
from ..attempts.checks import TaskChecker
from ..attempts.endings import Ending, Limits, Verdict
from ..attempts.history import after_taking, turns_backwards
from ..attempts.log import Action, Event, Repeatable, decide, entry, logged
from ..attempts.settlement import BROKE_OFF, after_refusals, begin_recording, recover, settle
from ..tasks.keys import draw_key
from ..tasks.records import FINISHED, TaskRecord, digest
from ..tasks.state import is_task_reply
from ..tasks.transitions import Stamp, take
from ..verify.worlds.watch import refuse_recording
from .dropped_steps import recall

_CONVERSATION = "the conversation"
"""The id of a call that stands for all of the agent's own, until its messages show them."""


def begin_in_conversation(
    task: TaskRecord, stamp: Stamp, token: str, checker: TaskChecker
) -> Steps[TaskRecord]:
    """Make the task current, unless an earlier run has ended it, or may have done some of it."""
    config = ensure_config()
    repeatable = checker.limits.repeatable
    task = (yield from recall(task, config)) or take(task, stamp.claim, draw_key(task, config))
    if task["status"] in FINISHED:
        return task
    recording = ending = None
    if decide(task.get("log", ()), repeatable).action is Action.FAIL:
        ending = BROKE_OFF
    if checker.records:
        task, recording = yield from begin_recording(
            checker, task, digest(token, task["id"]), strict=False
        )
        ending = ending or (yield from recover(checker, task, recording, Action.START))
    elif not ending and ("changes" in task or checker.has_rules(task)):
        task = yield from checker.begin_alone(task)
    if ending:
        redactor = yield from checker.redactor()
        return (
            yield from settle(task, recording, (ending, Verdict()), checker.limits, stamp, redactor)
        )
    if repeatable.everything:
        return logged(task, entry(Event.BEGAN))
    calls = entry(Event.CALLED, id=_CONVERSATION, name="the agent's tools")
    return logged(task, entry(Event.BEGAN), calls)


def end_in_conversation(
    task: TaskRecord, ending: Ending, stamp: Stamp, checker: TaskChecker, messages: Sequence[Any]
) -> Steps[TaskRecord]:
    """End an attempt. After a failed check the agent repairs what is there, and repeats nothing."""
    redactor = yield from checker.redactor()
    is_own = "assigned" not in task  # a pool of workers keeps or undoes its own tasks' writes
    if is_own and not checker.records:
        refuse_recording(task.get("baseline", ""))
    if recording := checker.recording(task) if is_own else None:
        yield call(recording.close)
        ending = yield from after_refusals(checker, task, recording, ending)
    verdict = yield from checker.verdict(task, ending, redactor)
    limits = Limits(checker.limits.max_attempts, Repeatable(everything=True))
    task = yield from settle(task, recording, (ending, verdict), limits, stamp, redactor)
    names = _tools_called(messages, task) if is_own and task["status"] in FINISHED else None
    if names is None:
        return task
    unsafe = [name for name in names if not checker.limits.repeatable.covers(name)]
    calls = [entry(Event.CALLED, id=name, name=name) for name in unsafe]
    return logged(task, *calls, entry(Event.CLEARED, id=_CONVERSATION))


def _tools_called(messages: Sequence[Any], task: TaskRecord) -> list[str] | None:
    """Those called since the task before this one ended, or `None` if that is not known."""
    called: set[str] = set()
    task_tools: set[str | None] = set()
    shows_taking = False
    for turn in turns_backwards(messages):
        called.update(call["name"] for call in turn.calls)
        task_tools.update(answer.name for answer in turn.answers if is_task_reply(answer))
        shows_taking |= after_taking(turn, task) is not None
        if shows_taking and any(artifact["finished"] for artifact in turn.artifacts()):
            break
    return sorted(name for name in called if name not in task_tools) if shows_taking else None
