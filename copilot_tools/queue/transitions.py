"""How a task's status changes. `end_attempt` is the only function that makes a task done."""

from typing import Literal, NamedTuple

from .records import TaskRecord, revised, without


class Ending(NamedTuple):
    """How an attempt at a task ended, before any check.

    The worker `finished` of its own accord, left the task `unfinished`, `raised` an exception, or
    `stopped` in a way that another attempt must not override. `text` is its result or the reason.
    """

    kind: Literal["finished", "unfinished", "raised", "stopped"]
    text: str | None = None


class Verdict(NamedTuple):
    """What a task's check found. `reason` says why it did not pass."""

    passed: bool
    reason: str = ""


class Stamp(NamedTuple):
    """Who ends an attempt and when: the branch's claim, and the task's rank among the finished."""

    claim: str
    order: int


def take(task: TaskRecord, claim: str) -> TaskRecord:
    """The task as the current one of the branch that `claim` stands for."""
    claims = sorted({*task.get("claims", ()), f"take:{claim}"})
    return revised(task, status="current", claims=claims)


def end_attempt(
    task: TaskRecord, ending: Ending, verdict: Verdict | None, max_attempts: int, stamp: Stamp
) -> TaskRecord:
    """The task after an attempt: done, failed, or still open for another attempt.

    `verdict` is `None` if the task has no check.
    """
    task = without(task, "crashed")
    if ending.kind == "stopped":
        return _finish(task, "failed", ending.text, stamp)
    if ending.kind == "finished" and (verdict is None or verdict.passed):
        return _finish(task, "done", ending.text, stamp)
    reason = verdict.reason if verdict else ending.text or ""
    crashed = {"crashed": True} if ending.kind == "raised" else {}
    task = revised(task, attempts=task["attempts"] + 1, result=reason, **crashed)
    return task if task["attempts"] < max_attempts else _finish(task, "failed", reason, stamp)


def _finish(task: TaskRecord, status: str, result: str | None, stamp: Stamp) -> TaskRecord:
    claims = sorted({*task.get("claims", ()), f"end:{stamp.claim}"})
    task = without(task, "baseline")
    return revised(task, status=status, result=result, finished=stamp.order, claims=claims)
