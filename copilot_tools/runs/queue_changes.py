"""Add, retry and cancel the tasks of a stored queue. Each function gives the changed records."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .._langgraph.graphs import Graph
from .._text import some
from ..attempts.log import Action, Event, Repeatable, decide, entry, logged, was_accepted
from ..attempts.plans.decisions import is_waiting
from ..scheduler.assignments import new_assignment
from ..tasks.admission import admit, changed_while_open
from ..tasks.records import FAILED, EffectRecord, Task, TaskRecord, create, without
from ..tasks.transitions import cancel, reopen
from ..tasks.view import Queue, titles
from .stored_queue import StoredQueue, workers_in

logger = logging.getLogger(__name__)
_CANCELLED = "It was cancelled."
_CANCELLED_MIDWAY = "It was cancelled after it had been handed out, so it may have begun its work."


def add_in(tasks: Iterable[str | Task], graph: Graph, stored: StoredQueue) -> list[TaskRecord]:
    new = [tasks] if isinstance(tasks, str | Mapping) else tasks
    records = create(stored.records, new, origin="")
    admitted = admit(stored.records, records)
    changed = changed_while_open(records, admitted)
    if handed_out := [task for task in changed if task["id"] in stored.assignments]:
        raise ValueError(
            f"{some(titles(handed_out))} have been handed to workers, and cannot be given other "
            "fields. Cancel them, and add tasks with new ids. Nothing was changed."
        )
    if used := [task for task in admitted if "resent" in task]:
        raise ValueError(
            f"The ids of {some(titles(used))} belong to tasks that have finished. Give them new "
            "ids, or use `retry`. Nothing was changed."
        )
    if len(workers := workers_in(graph)) == 1:
        for task in admitted:
            workers[0].team.runner_for(task)
    return admitted


def _is_safe_to_retry(task: TaskRecord, repeatable: Repeatable) -> bool:
    # One with no rank was refused when it was added, and has lost its dependencies.
    if "finished" not in task:
        return False
    decision = decide([*task.get("log", ()), entry(Event.ENDED)], repeatable)
    logger.info("Task %r: %s. %s", task["title"], decision.action.name, decision.reason)
    return decision.action in (Action.START, Action.SEND)


def retry_in(
    ids: Iterable[str] | None, arrived: bool, repeatable: Repeatable, stored: StoredQueue
) -> list[TaskRecord]:
    if ids is None and arrived:
        raise ValueError("With `arrived`, name the tasks whose calls you have looked into.")
    if ids is None:
        failed = [task for task in stored.records if task["status"] == "failed"]
        safe = {task["id"] for task in failed if _is_safe_to_retry(task, repeatable)}
        tasks = [task for task in failed if task["id"] in safe]
        if left := [task for task in failed if task["id"] not in safe]:
            warnings.warn(
                f"These tasks stay failed, because a retry could do harm: {some(titles(left))}. "
                "Read their results, and name them to retry them all the same.",
                stacklevel=5,
            )
    else:
        tasks = named(ids, stored, FAILED, "Only a failed or cancelled task can be retried")
    if arrived:
        tasks = list(map(_as_arrived, tasks))
    for task in tasks:
        stored.assignments.pop(task["id"], None)
    tasks = [task if was_accepted(task) else without(task, "plan", "other_plan") for task in tasks]
    return [logged(reopen(task), entry(Event.RETRIED)) for task in tasks]


def _as_arrived(task: TaskRecord) -> TaskRecord:
    calls = task.get("effects", [])
    if not was_accepted(task) or not any(call["status"] == "unknown" for call in calls):
        raise ValueError(f"{task['title']!r} has no unknown call. Nothing was changed.")
    effects: list[EffectRecord] = [
        {**call, "status": "sent", "result": None} if call["status"] == "unknown" else call
        for call in calls
    ]
    return {**task, "effects": effects}


def cancel_in(ids: Iterable[str], stored: StoredQueue) -> list[TaskRecord]:
    tasks = named(
        ids, stored, ("pending", "current", "cancelled"), "Only an open task can be cancelled"
    )
    changed = []
    for order, task in enumerate(tasks, Queue(stored.records).next_order):
        if task["status"] == "cancelled":
            continue
        assignment = stored.assignments.get(task["id"])
        if assignment and "key" in assignment:
            task = {"idempotency_key": assignment["key"], **task}
        is_midway = assignment or task.keys() & {"baseline", "log"}
        if is_midway:  # so that the next run undoes what it has written on a journal
            stored.assignments[task["id"]] = new_assignment(order)
        reason = _CANCELLED_MIDWAY if is_midway and not is_waiting(task) else _CANCELLED
        changed.append(cancel(task, reason, order))
    return changed


def named(ids: Any, stored: StoredQueue, statuses: tuple[str, ...], rule: str) -> list[TaskRecord]:
    by_id = {task["id"]: task for task in stored.records}
    found = dict[str, TaskRecord]()
    for name in ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]:
        if not isinstance(name, str):
            raise TypeError(f"A task is named by its id or its title, not by {name!r}.")
        matches = (
            [by_id[name]] if name in by_id else [t for t in stored.records if t["title"] == name]
        )
        if len(matches) != 1:
            problem = "is the title of several tasks; use an id" if matches else "is not a task"
            raise ValueError(f"{name!r} {problem}. Nothing was changed.")
        if (status := matches[0]["status"]) not in statuses:
            raise ValueError(f"{rule}, and {name!r} is {status}. Nothing was changed.")
        found[matches[0]["id"]] = matches[0]
    return list(found.values())
