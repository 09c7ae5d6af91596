"""Tasks that a worker adds to the queue."""

from collections import Counter
from typing import Any

from .._errors import refuse_newer
from ..tasks import records
from ..tasks.records import TaskRecord, digest, is_record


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
        if is_record(item) and "planned" in item:
            record["planned"] = True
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
