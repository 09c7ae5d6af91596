"""Which of a queue's tasks belong to a turn, and what is amiss with them."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..tasks.records import FINISHED, TaskRecord
from ..tasks.state import has_lists, holds_records, read_queue
from ..tasks.view import Queue
from ..verify.diff.differ import Difference
from ..verify.diff.values import ABSENT


def queue_in(values: Mapping[str, Any]) -> Queue:
    """The queue, or an empty one where `tasks` is the user's own key for something else."""
    if has_lists(values) or holds_records(values.get("tasks")):
        return read_queue(values)
    return Queue([])


def without_reopened(start: Mapping[str, Any], queue: Queue) -> Mapping[str, Any]:
    """A task that failed in an earlier turn, and was tried again in this one, is this turn's."""
    if "next_order" not in start:
        return start
    reopened = {
        task["id"]
        for task in queue.records
        if task["status"] not in FINISHED or task.get("finished", -1) >= start["next_order"]
    }.intersection(start["finished"])
    finished = [task_id for task_id in start["finished"] if task_id not in reopened]
    return {**start, "finished": finished, "failures": start["failures"] - len(reopened)}


def this_turn(queue: Queue, left_out: Sequence[str]) -> list[TaskRecord]:
    """This turn's tasks, in the order in which their changes were made."""
    earlier = {*left_out, *(task["id"] for task in queue.records if "inherited" in task)}
    in_order = [*queue.having("done"), *(t for t in queue.records if t["status"] != "done")]
    return [task for task in in_order if task["id"] not in earlier]


def failed_since(start: Mapping[str, Any], queue: Queue) -> list[TaskRecord]:
    """The tasks that have failed in the turn with this start. Plain lists give only a count."""
    failed = queue.having("failed")
    if earlier := set(start["finished"]):
        return [task for task in failed if task["id"] not in earlier]
    return failed[max(0, start["failures"]) :]


def unfinished(
    queue: Queue, start: Mapping[str, Any], excused: Sequence[TaskRecord]
) -> list[Difference]:
    blocked = {task["id"] for task in queue.blocked()}
    left_out = {task["id"] for task in excused}
    groups = {
        "current_task": queue.having("current"),
        "tasks_to_process": queue.having("pending"),
        "failed_tasks": failed_since(start, queue),
    }
    return [
        Difference("missing", (key, task["title"]), "pending", "done", state)
        for key, tasks in groups.items()
        for task in tasks
        if task["id"] not in left_out
        for state in ["blocked" if task["id"] in blocked else task["status"]]
    ]


def resent(queue: Queue) -> list[Difference]:
    """Tasks that were sent again under the id of a finished one, and so were not run."""
    advice = "not run again, because its id was used; give it a new id"
    return [
        Difference("missing", ("resent_tasks", task["title"]), task["status"], "done", advice)
        for task in queue.records
        if "resent" in task
    ]


def double_claims(queue: Queue, start: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference("side_effect", ("double_claimed", t["title"]), ABSENT, ABSENT, "claimed twice")
        for t in queue.double_claimed()
        if t["id"] not in start["finished"]
    ]
