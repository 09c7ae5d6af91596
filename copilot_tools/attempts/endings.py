"""How an attempt ends its task. `end_attempt` is the only function that makes a task done."""

import logging
from typing import Any, Literal, NamedTuple

from ..tasks.records import TaskRecord, revised, without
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
    """The part of `reason` that still holds once the attempt is undone."""


class Limits(NamedTuple):
    """When a task may have another attempt."""

    max_attempts: int
    repeatable: Repeatable


def end_attempt(
    task: TaskRecord, ending: Ending, verdict: Verdict, limits: Limits, stamp: Stamp
) -> TaskRecord:
    """The task after an attempt: done, failed, or still open for another attempt."""
    task = logged(without(task, "crashed"), entry(Event.ENDED))
    if ending.kind == "finished" and verdict.passed and (verdict.shows_work or not ending.doubt):
        if ending.output is not None:
            task["output"] = ending.output
        return finish(task, "done", ending.text, stamp)
    if verdict.stuck:
        task = logged(task, entry(Event.STUCK, detail=verdict.stuck))
    if ending.kind == "stopped":
        logger.info("Task %r fails, because its worker was stopped.", task["title"])
        return finish(task, "failed", ending.text, stamp)
    decision = decide(task["log"], limits.repeatable)
    may_start = decision.action is Action.START and ending.retry != "never"
    task = revised(task, attempts=task["attempts"] + (ending.retry != "free" or not may_start))
    if ending.raised:
        task["crashed"] = True
    reasons = [ending.doubt if ending.kind == "finished" else ending.text]
    if may_start and task["attempts"] < limits.max_attempts:
        logger.info("Task %r will be tried again. %s", task["title"], decision.reason)
        return revised(task, result=_lines(*reasons, None if ending.raised else verdict.reason))
    if ending.kind == "unfinished" and verdict.shows_work:
        reasons.append("Its changes had been made, but its worker did not finish.")
    result = _lines(*reasons, verdict.reason)
    if decision.action is Action.FAIL and decision.reason not in result:
        result = _lines(result, decision.reason)
    why = decision.reason if decision.action is Action.FAIL else "It has no attempt left."
    logger.info("Task %r fails. %s", task["title"], why)
    return finish(task, "failed", result, stamp)


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))
