"""A person's approvals, rejections and undos in a stored queue."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from .._errors import SetupError
from .._langgraph.graphs import Graph, bound_tools
from .._steps import Steps, call
from .._text import some
from ..agent.tool import world_of
from ..attempts.log import Event, entry, has_lost_calls, last_event, logged, was_accepted
from ..attempts.plans.decisions import answered, is_waiting, with_decision
from ..scheduler.answers import resumes_for, with_decisions
from ..scheduler.recovery import WORLD
from ..tasks.records import TaskRecord, is_record
from ..tasks.transitions import revoke
from ..tasks.view import Queue, titles
from ..verify.plans.requests import Answer
from ..verify.worlds.recording import RecordingWorld
from .queue_changes import named
from .stored_queue import StoredQueue, workers_in

TaskName: TypeAlias = str | TaskRecord
_WAS_UNDONE = "A person undid its work."


def answer_in(ids: Iterable[TaskName], answer: Answer, stored: StoredQueue) -> list[TaskRecord]:
    _require_name(answer.by)
    if not isinstance(answer.message, str):
        raise TypeError(f"`reason` is a text, not {answer.message!r}.")
    rule = "Only a task that waits for approval can be approved or rejected"
    changed = []
    for task in _as_they_were_read(ids, stored, ("current",), rule):
        assignment = stored.assignments.get(task["id"])
        if assignment and (resumes := resumes_for(assignment, answer)):
            task, stored.assignments[task["id"]] = with_decisions(task, assignment, resumes)
        elif is_waiting(task):  # the run ended before it had asked
            task = answered(task, answer)
        else:
            raise ValueError(f"{rule}, and {_why_not_waiting(task)}. Nothing was changed.")
        changed.append(task)
    return changed


def _why_not_waiting(task: TaskRecord) -> str:
    if last_event(task) not in (Event.APPROVED, Event.REJECTED):
        return f"{task['title']!r} has no open request for that"
    return f"{task['title']!r} has been {last_event(task)} by {task['decisions'][-1]['by']!r}"


def _require_name(by: Any) -> None:
    if not isinstance(by, str) or not by.strip():
        raise ValueError(f"`by` says who decides, and is a text that is not empty, not {by!r}.")


def _as_they_were_read(
    ids: Any, stored: StoredQueue, statuses: tuple[str, ...], rule: str
) -> list[TaskRecord]:
    """The named tasks. One that is given as a record must still be where that record left it."""
    is_one = isinstance(ids, str | Mapping) or not isinstance(ids, Iterable)
    given = [ids] if is_one else list(ids)
    tasks = named(
        [each["id"] if is_record(each) else each for each in given], stored, statuses, rule
    )
    logs = {each["id"]: each.get("log") for each in given if is_record(each)}
    for task in tasks:
        if logs.get(task["id"], task.get("log")) != task.get("log"):
            raise ValueError(
                f"{task['title']!r} has been answered or worked on since this record of it was "
                "read. Read it again. Nothing was changed."
            )
    return tasks


def journal_in(graph: Graph) -> RecordingWorld:
    """The one journal of the graph's workers, or else of its middleware."""
    worlds = [(pool.config or {})["configurable"][WORLD] for pool in workers_in(graph)]
    worlds = worlds or list(map(world_of, bound_tools(graph)))
    journals = [world for world in worlds if isinstance(world, RecordingWorld)]
    if len({journal._id() for journal in journals}) != 1:
        raise SetupError(
            "An undo needs one journal, as the `world` of this graph's task_workers or "
            f"TaskQueueMiddleware, and it has {len(journals) or 'none'}. Nothing was changed."
        )
    return journals[0]


def undo_in(ids: Iterable[TaskName], by: str, stored: StoredQueue) -> list[TaskRecord]:
    """The records as they will be once `undo_rows` has taken their rows back."""
    _require_name(by)
    rule = "Only a done task can be undone"
    tasks = _as_they_were_read(ids, stored, ("done", "failed", "cancelled"), rule)
    ids_undone = {task["id"] for task in tasks}
    dependents = [t for t in stored.records if not ids_undone.isdisjoint(t.get("depends_on", ()))]
    if begun := [task for task in dependents if _goes_on_regardless(task, stored)]:
        raise ValueError(
            f"{some(titles(begun))} would go on from work that is gone. Cancel what depends on "
            "these tasks first. Nothing was changed."
        )
    done = [t for t in dependents if t["status"] == "done" and t["id"] not in ids_undone]
    changed = []
    for order, task in enumerate(tasks, Queue(stored.records).next_order):
        # One whose calls were dropped, or could not be sent, has failed with its rows in place.
        if task["status"] != "done" and not was_accepted(task) and not has_lost_calls(task):
            raise ValueError(
                f"{rule}, and {task['title']!r} is {task['status']}. Nothing was changed."
            )
        if task["status"] == "done" and _calls_with(task, "held"):
            raise ValueError(
                f"The calls of {task['title']!r} wait for the end of its verified turn. Finish "
                "that first. Nothing was changed."
            )
        result = f"{by} undid its rows."
        if calls := _calls_with(task, "sent", "unknown"):
            result += f" These calls stay, and a retry makes them again: {some(calls, 20)}."
        if after := [other for other in done if task["id"] in other["depends_on"]]:
            result += f" These tasks depended on it, and stay done: {some(titles(after))}."
        task = revoke(with_decision(task, "undo", by), result, order)
        changed.append(logged(task, entry(Event.UNDONE), entry(Event.STUCK, detail=_WAS_UNDONE)))
    return changed


def _goes_on_regardless(task: TaskRecord, stored: StoredQueue) -> bool:
    """Whether it has been handed out, and so no longer waits for what it depends on."""
    is_handed_out = task["status"] == "pending" and task["id"] in stored.assignments
    return is_handed_out or (task["status"] == "current" and last_event(task) != Event.REJECTED)


def undo_rows(journal: RecordingWorld, tasks: list[TaskRecord]) -> Steps[None]:
    by_key = {task.get("idempotency_key", task["id"]): task["title"] for task in tasks}
    yield call(journal._undo_tasks, by_key)


def warn_of_calls(tasks: list[TaskRecord]) -> None:
    if calls := [name for task in tasks for name in _calls_with(task, "sent", "unknown")]:
        warnings.warn(
            f"The rows are undone, but these calls went out, or may have: {some(calls, 20)}.",
            stacklevel=5,
        )


def _calls_with(task: TaskRecord, *statuses: str) -> list[str]:
    return [each["name"] for each in task.get("effects", ()) if each["status"] in statuses]
