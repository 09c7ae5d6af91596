"""Put a waiting plan to a person, and note in a task's record who decided what."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NoReturn

from langgraph.types import interrupt

from ...tasks.records import PersonsDecision, TaskRecord, revised
from ...verify.plans import requests
from ...verify.plans.requests import Answer
from ..log import Event, entry, last_event, logged
from .plan import proposal_of


def is_waiting(task: TaskRecord) -> bool:
    """Whether the task has a plan on which nobody has decided."""
    return task["status"] == "current" and last_event(task) == Event.PLANNED


def ask_about_plan(task: TaskRecord) -> NoReturn:
    """Pause. An answer that is understood goes into the log before the task is taken up again."""
    interrupt(_request(task, []))
    while True:
        interrupt(_request(task, [requests.NOT_UNDERSTOOD]))


def _request(task: TaskRecord, notes: list[str]) -> dict[str, Any]:
    lines = [f"The task is: {task['title']}", *proposal_of(task)["reasons"]]
    args: dict[str, Any] = {"changes": task["plan"][: requests.MOST_CHANGES_SHOWN]}
    lines += ["Approval applies this plan:", *_listing(task["plan"])]
    if task.get("other_plan"):
        args["other_changes"] = task["other_plan"][: requests.MOST_CHANGES_SHOWN]
        lines += [
            "The second worker's plan, which is never applied:",
            *_listing(task["other_plan"]),
        ]
    return requests.request(requests.action(requests.ACTION, args, [*lines, *notes]))


def _listing(changes: Sequence[requests.PlannedChange]) -> list[str]:
    return requests.listing(changes) or ["  It changes nothing."]


def with_decision(
    task: TaskRecord, kind: Literal["approve", "reject", "undo"], by: str | None, message: str = ""
) -> TaskRecord:
    at = datetime.now(UTC).isoformat(timespec="milliseconds")
    decision = PersonsDecision(type=kind, by=by, at=at, message=message)
    return revised(task, decisions=[*task.get("decisions", ()), decision])


def answered(task: TaskRecord, answer: Answer) -> TaskRecord:
    """The task with a person's answer, which also settles its plan if that is waiting."""
    has_plan = is_waiting(task)
    task = with_decision(task, answer.type, answer.by, answer.message)
    if not has_plan:
        return task
    if answer.type == "approve":
        approved = revised(task, proposal={**proposal_of(task), "agreed_by": "person"})
        return logged(approved, entry(Event.APPROVED))
    who = answer.by or "A person"
    reason = requests.their_reason(answer.message)
    return logged(task, entry(Event.REJECTED, detail=f"{who} rejected its plan.{reason}"))
