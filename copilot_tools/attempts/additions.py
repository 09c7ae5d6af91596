"""Tasks that a worker adds to the queue."""

from collections import Counter
from typing import Any

from .._errors import refuse_newer
from ..tasks import records
from ..tasks.records import TaskRecord, admit, digest, is_record, revised, without
from ..tasks.view import Queue


def read_additions(parent: TaskRecord, items: list[Any]) -> list[TaskRecord]:
    """New tasks, with ids that are the same if the worker adds them again on a retry."""
    added = []
    seen = Counter[str]()
    renamed = dict[str, str]()
    for item in items:
        fields = item
        if is_record(item):
            refuse_newer("A task record", item["version"], records.RECORD_VERSION)
            fields = {name: item[name] for name in records.TASK_FIELDS if name in item}
            if "named" not in item:
                del fields["id"]
        (record,) = records.create([], [fields], origin="")
        if "named" not in record:
            content = digest(record["title"], record.get("data"))
            seen[content] += 1
            record["id"] = digest(parent["id"], content, seen[content])
        if is_record(item):
            renamed[item["id"]] = record["id"]
        added.append(record)
    for record in added:
        if "depends_on" in record:
            record["depends_on"] = [renamed.get(name, name) for name in record["depends_on"]]
    return added


def admit_additions(queue: Queue, added: list[TaskRecord]) -> list[TaskRecord]:
    """Workers' new tasks. One with a bad dependency joins as failed, and the run goes on."""
    first = records.next_position(queue.records)
    placed: list[TaskRecord] = [{**task, "position": first + i} for i, task in enumerate(added)]
    try:
        return admit(queue.records, placed) if placed else []
    except ValueError:
        admitted: list[TaskRecord] = []
        for task in placed:
            try:
                admitted += admit([*queue.records, *admitted], [task])
            except ValueError as error:
                refused = revised(without(task, "depends_on"), id=digest(task), result=str(error))
                admitted.append({**refused, "status": "failed"})
        return admitted
