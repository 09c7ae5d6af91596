"""How an attempt ends its task. `end_attempt` is the only function that makes a task done."""

import logging
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from ..tasks.records import TaskRecord, revised, with_feedback, without
from ..tasks.transitions import Stamp, finish
from .log import Action, Event, Repeatable, decide, entry, logged

logger = logging.getLogger(__name__)


class Ending(NamedTuple):
    """How a worker ended, before any check. `text` is its result, or the reason."""

    kind: Literal["finished", "unfinished", "stopped"]
    """It is `stopped` if the model, a guardrail, a person or the worker itself said no."""
    text: str | None = None
    raised: bool = False
    """Whether `text` is an exception's, which is not shown to the next attempt's model."""
    retry: Literal["counted", "free", "never"] = "counted"
    """A free retry uses up no attempt."""
    output: Any = None
    doubt: str | None = None
    """Why a worker that finished is believed only if a check shows its work."""
    feedback: str | None = None
    """What a model is told in place of `text`, where that may quote values of the world."""


class Verdict(NamedTuple):
    """What a task's checks found. The default is that of a task with no check."""

    passed: bool = True
    reason: str = ""
    shows_work: bool = False
    """Whether the task's `changes` were made, or the user's check passed."""
    stuck: str | None = None
    """Why no other attempt could put this right, if that is so."""
    untouched: bool = False
    """Whether the watched world is just as the attempt found it."""
    other_task: str | None = None
    """The idempotency key of a task whose stray write is all that is wrong."""
    missing: str = ""
    """The part of the feedback that still holds once the attempt is undone."""
    feedback: str | None = None
    """What a model is told in place of `reason`, where that may quote values of the world."""
    unwanted_effects: Collection[str] = ()
    """The effects with a call that should not have been made."""


class Limits(NamedTuple):
    """When a task may have another attempt."""

    max_attempts: int
    repeatable: Repeatable


def is_accepted(ending: Ending, verdict: Verdict) -> bool:
    """Whether the worker finished, and no check failed."""
    return ending.kind == "finished" and verdict.passed and (verdict.shows_work or not ending.doubt)


def end_attempt(
    task: TaskRecord, ending: Ending, verdict: Verdict, limits: Limits, stamp: Stamp
) -> TaskRecord:
    """The task after an attempt: done, failed, or still open for another attempt."""
    task = logged(without(task, "crashed"), entry(Event.ENDED))
    if is_accepted(ending, verdict):
        if ending.output is not None:
            task["output"] = ending.output
        return finish(task, "done", ending.text, stamp)
    if verdict.stuck:
        task = logged(task, entry(Event.STUCK, detail=verdict.stuck))
    if ending.kind == "stopped":
        logger.info("Task %r fails, because its worker was stopped.", task["title"])
        return with_feedback(finish(task, "failed", ending.text, stamp), ending.feedback)
    decision = decide(task["log"], limits.repeatable)
    may_start = decision.action is Action.START and ending.retry != "never"
    task = revised(task, attempts=task["attempts"] + (ending.retry != "free" or not may_start))
    if ending.raised:
        task["crashed"] = True
    if ending.kind == "finished":
        reasons = [_Reason(ending.doubt)]
    else:
        reasons = [_Reason(ending.text, ending.feedback)]
    of_check = _Reason(verdict.reason, verdict.feedback)
    if may_start and task["attempts"] < limits.max_attempts:
        logger.info("Task %r will be tried again. %s", task["title"], decision.reason)
        result, feedback = _joined(reasons if ending.raised else [*reasons, of_check])
        return with_feedback(revised(task, result=result), feedback)
    if ending.kind == "unfinished" and verdict.shows_work:
        reasons.append(_Reason("Its changes had been made, but its worker did not finish."))
    reasons.append(of_check)
    if decision.action is Action.FAIL and decision.reason not in _joined(reasons)[0]:
        reasons.append(_Reason(decision.reason))
    why = decision.reason if decision.action is Action.FAIL else "It has no attempt left."
    logger.info("Task %r fails. %s", task["title"], why)
    result, feedback = _joined(reasons)
    return with_feedback(finish(task, "failed", result, stamp), feedback)


class _Reason(NamedTuple):
    text: str | None
    feedback: str | None = None


def _joined(reasons: list[_Reason]) -> tuple[str, str]:
    """The reasons as a task's result, and as its feedback."""
    given = [(text, feedback or text) for text, feedback in reasons if text]
    return "\n".join(pair[0] for pair in given), "\n".join(pair[1] for pair in given)
