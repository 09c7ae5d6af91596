"""How a task's status changes. `end_attempt` is the only function that makes a task done."""

from typing import Any, Literal, NamedTuple, TypeAlias

from .records import TaskRecord, revised, without

Kind: TypeAlias = Literal[
    "finished", "cut_short", "abandoned", "broke_late", "failed", "unknown", "stopped"
]
Proof: TypeAlias = Literal["changes", "check"] | None


class Rule(NamedTuple):
    """Which proof makes a task done, provided that no check fails, and what happens otherwise."""

    done_on: tuple[Proof, ...]
    try_again: bool


RULES: dict[Kind, Rule] = {
    # The worker ended of its own accord.
    "finished": Rule((None, "check", "changes"), try_again=True),
    # A limit, a timeout or a broken reply ended it.
    "cut_short": Rule(("check", "changes"), try_again=True),
    # It raised, or left without marking its task. A `check` may assume that the work was done.
    "abandoned": Rule(("changes",), try_again=True),
    # It marked its task as done and then raised, so another attempt might repeat the work.
    "broke_late": Rule(("changes",), try_again=False),
    # It says that it did not succeed.
    "failed": Rule((), try_again=True),
    # Nothing shows how far it got, so another attempt might repeat the work.
    "unknown": Rule(("check", "changes"), try_again=False),
    # The model, a guardrail, a person or the worker itself said no.
    "stopped": Rule((), try_again=False),
}


class Ending(NamedTuple):
    """How an attempt ended, before any check. `text` is its result, or the reason."""

    kind: Kind
    text: str | None = None
    raised: bool = False
    """Whether `text` is an exception's, which is not shown to the next attempt's model."""
    retry: Literal["counted", "free", "never", "unsafe", "under way"] = "counted"
    """A free retry uses up no attempt. It is unsafe if the work may have been done already.

    Work that is under way, such as a request to a bank, stays so even if the writes are undone.
    """
    output: Any = None


class Verdict(NamedTuple):
    """What a task's checks found. The default is that of a task with no check."""

    passed: bool = True
    reason: str = ""
    proof: Proof = None
    """What shows that the work was done: its `changes` were made, or the user's check passed."""
    repeatable: bool = True
    """False if running the work again could repeat a change that has been made."""
    repairable: bool = True
    """False if not even an agent that knows what it did may go on."""
    other_task: str | None = None
    """The idempotency key of a task whose stray write is all that is wrong."""


class Stamp(NamedTuple):
    """Who ends an attempt and when: the branch's claim, and the task's rank among the finished."""

    claim: str
    order: int


def take(task: TaskRecord, claim: str) -> TaskRecord:
    """Make the task current. `claim` names the branch that takes it."""
    return revised(task, status="current", claims=_claimed(task, "take", claim))


def end_attempt(
    task: TaskRecord, ending: Ending, verdict: Verdict, max_attempts: int, stamp: Stamp
) -> TaskRecord:
    """The task after an attempt: done, failed, or still open for another attempt."""
    task = without(task, "crashed", "unchecked")
    rule = RULES[ending.kind]
    finished = ending.kind == "finished"
    if verdict.passed and verdict.proof in rule.done_on:
        result = ending.text if finished else f"Its check passed, despite this: {ending.text}"
        task = task if ending.output is None else {**task, "output": ending.output}
        return _finish(task, "done", result, stamp)
    has_landed = not verdict.repeatable or ending.retry in ("unsafe", "under way")
    task = {**task, "landed": True} if has_landed else task
    if ending.kind == "stopped":
        return _finish(task, "failed", ending.text, stamp)
    try_again = rule.try_again and not has_landed
    reasons = [
        "" if finished else ending.text,
        "" if ending.raised and try_again else verdict.reason,
    ]
    if not try_again:
        task = {**task, "landed": True}
        reasons.append("It was not tried again, because that could repeat its work.")
    reason = "\n".join(filter(None, reasons))
    crashed = {"crashed": True} if ending.raised else {}
    attempts = task["attempts"] + (not try_again or ending.retry != "free")
    task = revised(task, attempts=attempts, result=reason, **crashed)
    is_open = try_again and ending.retry != "never" and attempts < max_attempts
    return task if is_open else _finish(task, "failed", reason, stamp)


def revoke(task: TaskRecord, reason: str, order: int) -> TaskRecord:
    """Fail a task, done or under way, whose work has been taken back."""
    task = without(task, "baseline", "rejected", "unchecked", "output")
    return revised(task, status="failed", result=reason, finished=order)


def cancel(task: TaskRecord, reason: str, order: int) -> TaskRecord:
    """End an open task without its being done."""
    return {**revoke(task, reason, order), "status": "cancelled"}


def reopen(task: TaskRecord) -> TaskRecord:
    """Give a failed or cancelled task all of its attempts again.

    It keeps its rank for now, so that no later task is given a rank that was in use.
    """
    result = task["result"] if task["status"] == "failed" else None
    again = {"status": "pending", "attempts": 0, "retries": task.get("retries", 0) + 1}
    task = without(task, "landed", "requested", "resent", "inherited")
    return revised(task, result=result, **again)


def _claimed(task: TaskRecord, act: str, claim: str) -> list[str]:
    """The task's claims with one more. Those before a `reopen` do not clash with those after."""
    return sorted({*task.get("claims", ()), f"{act}{task.get('retries', '')}:{claim}"})


def _finish(task: TaskRecord, status: str, result: str | None, stamp: Stamp) -> TaskRecord:
    claims = _claimed(task, "end", stamp.claim)
    task = without(task, "baseline", "rejected")
    return revised(task, status=status, result=result, finished=stamp.order, claims=claims)
