"""How a task's status changes. `attempts/endings.py` decides how an attempt ends it."""

from typing import NamedTuple

from .records import TaskRecord, revised, without

_WHILE_UNDER_WAY = (
    "baseline",
    "left",
    "missing",
    "rejected",
    "tools",
    "held",
    "dropped",
    "proposal",
)


class Stamp(NamedTuple):
    """Who ends an attempt and when: the branch's claim, and the task's rank among the finished."""

    claim: str
    order: int


def take(task: TaskRecord, claim: str, key: str) -> TaskRecord:
    """Make the task current. `claim` names the branch that takes it."""
    claims = _claimed(task, "take", claim)
    return revised(task, status="current", claims=claims, idempotency_key=key)


def put_back(task: TaskRecord) -> TaskRecord:
    """Make a current task pending again. Whoever takes it next has not claimed it twice."""
    retries = task.get("retries", 0) + 1
    return revised(_at_rest(task), status="pending", retries=retries)


def finish(task: TaskRecord, status: str, result: str | None, stamp: Stamp) -> TaskRecord:
    """End the task as done or as failed."""
    claims = _claimed(task, "end", stamp.claim)
    task = without(_at_rest(task), "feedback")
    return revised(task, status=status, result=result, finished=stamp.order, claims=claims)


def revoke(task: TaskRecord, reason: str, order: int) -> TaskRecord:
    """Fail a task, done or under way, whose work has been taken back."""
    task = without(_at_rest(task), "feedback", "output")
    return revised(task, status="failed", result=reason, finished=order)


def cancel(task: TaskRecord, reason: str, order: int) -> TaskRecord:
    """End an open task without its being done."""
    return {**revoke(task, reason, order), "status": "cancelled"}


def reopen(task: TaskRecord) -> TaskRecord:
    """Give a failed or cancelled task all of its attempts again.

    It keeps its rank for now, so that no later task is given a rank that was in use.
    """
    result = task["result"] if task["status"] == "failed" else None
    retries = task.get("retries", 0) + 1
    task = without(task, "resent", "inherited", "baseline")
    return revised(task, status="pending", result=result, attempts=0, retries=retries)


def _at_rest(task: TaskRecord) -> TaskRecord:
    """The task without what it has only during an attempt, such as calls that were not accepted."""
    return without(task, *_WHILE_UNDER_WAY, *(["effects"] if "held" in task else []))


def _claimed(task: TaskRecord, act: str, claim: str) -> list[str]:
    """The task's claims with one more. Those before a `reopen` do not clash with those after."""
    return sorted({*task.get("claims", ()), f"{act}{task.get('retries', '')}:{claim}"})
