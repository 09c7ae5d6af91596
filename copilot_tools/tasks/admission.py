"""How tasks join a queue: new ones, ones that are sent again, and what they depend on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .records import (
    FAILED,
    FINISHED,
    TASK_FIELDS,
    TaskRecord,
    as_items,
    create,
    digest,
    has_id_from_reducer,
    is_record,
    merge,
    next_position,
    revised,
    without,
)


def reduce_tasks(queue: Sequence[TaskRecord], writes: Sequence[Any]) -> list[TaskRecord]:
    """The reducer of `tasks`. A write holds changed records, `unplaced` ones, titles or `Task`s."""
    # Records are gathered and merged together, since each merge copies the queue.
    records: list[TaskRecord] = []
    for items in map(as_items, writes):
        given = list(filter(is_record, items))
        records += (record for record in given if "unplaced" not in record)
        if unplaced := [record for record in given if "unplaced" in record]:
            queue = merge(queue, records)
            records = admit_or_fail(queue, unplaced, may_wait=True)
        if new := [item for item in items if not is_record(item)]:
            queue = merge(queue, records)
            records = admit(queue, create(queue, new, origin=""))
    return merge(queue, records)


def admit(
    queue: Sequence[TaskRecord], new: Sequence[TaskRecord], *, may_wait: bool = False
) -> list[TaskRecord]:
    """The records to write so that the queue has `new`, with dependencies turned into ids.

    An open task that is sent again takes the new fields. A finished one does not run again. If that
    leaves a request unmet, its record is marked `resent`, which is then reported.

    With `may_wait`, a task may depend on one that the queue does not have yet.
    """
    known = {record["id"]: record for record in queue}
    changed: dict[str, TaskRecord] = {}
    for record in new:
        old = known.get(record["id"])
        latest = record if old is None else _sent_again(old, record)
        if latest is not old:
            known[record["id"]] = changed[record["id"]] = latest
    waiting = [
        record
        for record in known.values()
        if "depends_on" in record and record["status"] not in FINISHED
    ]
    if not changed or not waiting:
        return list(changed.values())
    ids = _ids_by_title(known.values())
    needs = {}
    for record in waiting:
        is_strict = record["id"] in changed and not may_wait
        needs[record["id"]] = [
            name if name in known else _id_for_title(record, name, ids[name], is_strict=is_strict)
            for name in record["depends_on"]
        ]
    _refuse_cycle(needs, known)
    resolved = []
    for record in waiting:
        if needs[record["id"]] == record["depends_on"]:
            continue
        latest = {**record, "depends_on": needs[record["id"]]}
        if record["id"] not in changed:
            resolved.append(revised(latest))
        elif not _is_as_stored(latest, queue):
            changed[record["id"]] = latest
        else:
            del changed[record["id"]]
    return [*changed.values(), *resolved]


def _is_as_stored(record: TaskRecord, queue: Sequence[TaskRecord]) -> bool:
    """Whether it is an old task that only named its dependencies in another way."""
    return record["revision"] > 0 and {**record, "revision": record["revision"] - 1} in queue


def _sent_again(old: TaskRecord, request: TaskRecord) -> TaskRecord:
    if old["title"] != request["title"]:
        raise ValueError(
            f"Task {request['title']!r} has the id {old['id']!r}, "
            f"which belongs to {old['title']!r}."
        )
    if old["status"] in FINISHED:
        differs = any(request.get(name) != old.get(name) for name in ("data", "changes", "rules"))
        return revised(old, resent=True) if differs or old["status"] in FAILED else old
    # A field that is left out stays, so that a new priority cannot drop a check.
    given = {name: value for name, value in request.items() if name in TASK_FIELDS}
    kept = without(old, "priority")
    return old if {**kept, **given} == old else revised(kept, **given)


def _ids_by_title(records: Iterable[TaskRecord]) -> Mapping[str, list[str]]:
    ids = defaultdict(list)
    for record in records:
        ids[record["title"]].append(record["id"])
    return ids


def _id_for_title(record: TaskRecord, title: str, ids: list[str], *, is_strict: bool) -> str:
    if len(ids) == 1:
        return ids[0]
    if not is_strict:
        return title
    problem = "is the title of several tasks; give them ids" if ids else "is not a task"
    raise ValueError(f"Task {record['title']!r} depends on {title!r}, which {problem}.")


def _refuse_cycle(needs: Mapping[str, list[str]], known: Mapping[str, TaskRecord]) -> None:
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(known[task_id]["title"]) for task_id in reversed(error.args[1]))
        raise ValueError(f"These tasks depend on each other in a cycle: {cycle}.") from None


def admit_or_fail(
    queue: Sequence[TaskRecord], added: Sequence[TaskRecord], *, may_wait: bool = False
) -> list[TaskRecord]:
    """Put tasks at the queue's end, when whoever made them can no longer be told of a mistake.

    One that cannot join, or that would change an open task, joins as failed with the reason.
    """
    placed: list[TaskRecord] = [
        {**without(task, "unplaced"), "position": position}
        for position, task in enumerate(added, next_position(queue))
    ]
    try:
        return _admit_new(queue, placed, may_wait)
    except ValueError:
        admitted: list[TaskRecord] = []
        for task in placed:
            try:
                admitted += _admit_new(merge(queue, admitted), [task], may_wait)
            except ValueError as error:
                admitted.append(refused(task, str(error)))
        return admitted


def _admit_new(
    queue: Sequence[TaskRecord], new: Sequence[TaskRecord], may_wait: bool
) -> list[TaskRecord]:
    admitted = admit(queue, new, may_wait=may_wait)
    for task in changed_while_open(new, admitted):
        raise ValueError(f"The open task {task['title']!r} has the same id, and other fields.")
    return admitted


def changed_while_open(
    new: Sequence[TaskRecord], admitted: Sequence[TaskRecord]
) -> list[TaskRecord]:
    """The open tasks that `admit` has given other fields, because `new` has their ids."""
    sent = {task["id"] for task in new}
    changed = (task for task in admitted if task["revision"] and task["id"] in sent)
    return [task for task in changed if task["status"] not in FINISHED]


def refused(task: TaskRecord, reason: str) -> TaskRecord:
    """A new task as a failed one, under an id that no other task has."""
    return revised(without(task, "depends_on"), id=digest(task), status="failed", result=reason)


def added_twice(queue: Sequence[TaskRecord], writes: Sequence[Any]) -> TaskRecord | None:
    """A new task that two of these writes both hold, and that may stand for two tasks."""
    if len(writes) < 2:
        return None
    known = {record["id"] for record in queue}
    seen = set()
    for items in map(as_items, writes):
        for record in filter(is_record, items):
            if record["id"] in known or record["revision"]:
                continue
            if record["id"] in seen and has_id_from_reducer(record):
                found: TaskRecord = record
                return found
            seen.add(record["id"])
    return None


def resent_with_changes(queue: Iterable[TaskRecord]) -> list[TaskRecord]:
    """The done tasks whose ids have come again with other fields, and so ask for other work."""
    return [task for task in queue if "resent" in task and task["status"] == "done"]


def resent_error(task: TaskRecord) -> ValueError:
    return ValueError(
        f"Task {task['title']!r} has the id {task['id']!r} of a task that is done, but other data, "
        "changes or rules. It was not run. Give it a new id."
    )
