"""Task records: how they are made, and how two copies of a queue merge."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal, NotRequired, cast

from typing_extensions import TypedDict

from .._errors import refuse_newer
from ..migrations.records import upgrade_record
from ..verify.expect.encoding import NotStorable, encode
from ..verify.plans.requests import PlannedChange
from ..verify.rules.files import Rules, from_data, rule_set, to_data

RECORD_VERSION = 3
MAX_DATA_DEPTH = 200
TASK_FIELDS: dict[str, type] = {
    "title": str,
    "id": str,
    "priority": int,
    "depends_on": list,
    "data": object,
    "changes": dict,
    "rules": list,
    "assignee": str,
}
FAILED = ("failed", "cancelled")
FINISHED = ("done", *FAILED)
_sort_key = itemgetter("position", "id")
_in_fixed_order = json.JSONEncoder(sort_keys=True, default=str).encode


class Usage(TypedDict):
    """What the attempts at a task have cost."""

    input_tokens: int
    output_tokens: int
    seconds: float


class EffectRecord(TypedDict):
    """One call of an effect, and what became of it."""

    name: str
    args: Any
    """Its arguments by name, as JSON data without the redacted values."""
    status: Literal["held", "sent", "failed", "unknown"]
    result: Any
    """What the effect returned, or why it was not sent."""


class CallingNode(TypedDict):
    """A node of a graph, in which a call was made."""

    namespace: str
    position: list[int]
    """Its step and its rank in that step, if it has one."""
    ended: bool


HeldCall = TypedDict(
    "HeldCall",
    {
        "version": int,
        "id": str,
        "name": str,
        "args": str,  # exact, and packed
        "objects": dict[str, list[list[str]]],  # as `Arguments.stored` gives them
        "sender": str,  # the key of the task or the turn that sends it
        "nodes": list[CallingNode],  # from the outermost, while the work is under way
        "shown": NotRequired[Any],  # the `args` of its `EffectRecord`
        "asked": NotRequired[str],  # the rule for which it needs approval
        "from": NotRequired[str],  # the key of the accepted work inside that made it
        "task": NotRequired[str],  # in a verified turn: the id of its task, or on lists the title
        "waited": NotRequired[bool],  # the model has stopped since, and gone on
        "sent_inside": NotRequired[bool],  # that task sends it for itself
    },
)
"""A call of an effect, as it is stored until it is sent."""


class PersonsDecision(TypedDict):
    """What a person decided about a task, and when."""

    type: Literal["approve", "reject", "undo"]
    by: str | None
    at: str
    """The time in UTC, in ISO form."""
    message: str


class StoredPlan(TypedDict):
    """What is needed to compare and to apply a task's plan, beside its rows in the journal."""

    version: int
    ending: dict[str, Any]
    signature: dict[str, Any]
    generated: dict[str, list[str]]
    added: list[Any]
    """The records of the tasks that its worker has added, which wait with it."""
    reasons: list[str]
    """What a person should know of it, such as why it waits outside a dry run."""
    disputed: NotRequired[list[list[int]]]
    """The positions in `plan`, and those in `other_plan`, of the changes that the other lacks."""
    agreed_by: NotRequired[Literal["person", "second opinion"]]
    stale: NotRequired[str]
    """Why it could not be applied."""


class TaskRecord(TypedDict):
    """One task as `state["tasks"]` holds it. Read these; the tool and the workers write them.

    >>> def check(task: TaskRecord) -> str | None:
    ...     return None if task["result"] else "Say in the note what you did."
    >>> from copilot_tools import task_workers
    >>> workers = task_workers(lambda state: "Paid.", check=check)
    >>> (task,) = workers.invoke({"tasks": ["Pay"]})["tasks"]
    >>> task["title"], task["status"], task["result"]
    ('Pay', 'done', 'Paid.')
    """

    version: int
    id: str
    title: str
    status: Literal["pending", "current", "done", "failed", "cancelled"]
    position: int
    revision: int
    attempts: int
    """How many attempts have failed."""
    result: str | None
    """The note of a done task, or why the last attempt failed."""
    priority: NotRequired[int]
    depends_on: NotRequired[list[str]]
    data: NotRequired[Any]
    assignee: NotRequired[str]
    idempotency_key: NotRequired[str]
    """Drawn when the task is first taken, and the same from then on."""
    # Bookkeeping, which docs/architecture.md explains.
    named: NotRequired[bool]
    crashed: NotRequired[bool]
    changes: NotRequired[Any]
    baseline: NotRequired[str]
    finished: NotRequired[int]
    claims: NotRequired[list[str]]
    assigned: NotRequired[Literal["checked_here", "checked_later"]]
    log: NotRequired[list[dict[str, Any]]]
    key_from: NotRequired[str]
    rejected: NotRequired[str]
    resent: NotRequired[bool]
    planned: NotRequired[bool]
    unplaced: NotRequired[bool]
    tools: NotRequired[list[str]]
    feedback: NotRequired[str]
    missing: NotRequired[str]
    left: NotRequired[str]
    team: NotRequired[list[str]]
    subagent: NotRequired[str]
    inherited: NotRequired[bool]
    rules: NotRequired[list[dict[str, Any]]]
    retries: NotRequired[int]
    held: NotRequired[list[HeldCall]]
    dropped: NotRequired[list[str]]
    proposal: NotRequired[StoredPlan]
    # Results.
    plan: NotRequired[list[PlannedChange]]
    """In a dry run or with a second opinion: each row and each call, as JSON data, redacted."""
    other_plan: NotRequired[list[PlannedChange]]
    """The second worker's, if it differs. It is empty if that worker made none."""
    decisions: NotRequired[list[PersonsDecision]]
    """Each approval, rejection and undo, oldest first."""
    effects: NotRequired[list[EffectRecord]]
    """The calls of effects that it has made. Those of an attempt that failed are not listed."""
    output: NotRequired[Any]
    """What a worker returned, as JSON data, if that was more than text."""
    inputs: NotRequired[dict[str, Any]]
    """From `get_current_task`: the `output`, or else the `result`, of each task it depends on."""
    usage: NotRequired[Usage]
    """The tokens and seconds of all of a worker's attempts."""


class Task(dict[str, Any]):
    """A task with more than a title, for graph input or `add_tasks`. It is plain JSON data.

    Args:
        title: What is to be done. This is all that the model sees.
        id: A name for `depends_on` to use. Sending the same id again changes the task if it is
            still open, and never runs it a second time.
        priority: Of the ready tasks, the highest goes first.
        depends_on: Ids or titles of the tasks that must be done before this one.
        data: JSON data for your own code. The model does not see it.
        changes: What the task should change in the world. It is not done until that is so.
        rules: Limits on what it may change. They are added to those of the tool or the workers.
        assignee: The name of the only agent, or worker, that may take it.

    >>> Task("Email the customer", depends_on=["Refund A17"], data={"order": "A17"})["title"]
    'Email the customer'
    """

    def __init__(
        self,
        title: str,
        *,
        id: str | None = None,
        priority: int = 0,
        depends_on: Sequence[str] = (),
        data: Any = None,
        changes: Mapping[Any, Any] | None = None,
        rules: Rules = (),
        assignee: str | None = None,
    ) -> None:
        try:
            stored = None if changes is None else encode(changes, goal=True)
        except NotStorable as error:
            raise TypeError(f"Task {title!r}: {error} Use `check=` instead.") from None
        try:
            own_rules = to_data(rule_set(rules))
        except NotStorable as error:
            advice = "Give such a rule to task_workers, the middleware or make_task_tool."
            raise TypeError(f"Task {title!r}: {error} {advice}") from None
        needs = [depends_on] if isinstance(depends_on, str) else list(depends_on)
        optional: dict[str, Any] = {
            "id": id,
            "priority": priority or None,
            "depends_on": needs or None,
            "data": data,
            "changes": stored,
            "rules": own_rules or None,
            "assignee": assignee,
        }
        super().__init__(title=title, **{k: v for k, v in optional.items() if v is not None})
        _fields(self)


def feedback_of(task: TaskRecord) -> str:
    """The task's result as a model may see it. That of a failed check has fewer values."""
    return task.get("feedback", task["result"] or "")


def with_feedback(task: TaskRecord, feedback: str | None) -> TaskRecord:
    """The task with the words that stand for its result before a model, if they differ."""
    if feedback is None or feedback == task["result"]:
        return without(task, "feedback")
    return {**task, "feedback": feedback}


def with_note(task: TaskRecord, note: str) -> TaskRecord:
    """The task with one more line in its result, for people and models alike."""
    noted: TaskRecord = {**task, "result": f"{task['result'] or ''}\n{note}".strip()}
    return with_feedback(noted, f"{feedback_of(task)}\n{note}".strip())


def digest(*parts: Any) -> str:
    """A short hash of JSON-like values, the same in every process."""
    text = _in_fixed_order(parts)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def is_record(item: Any) -> bool:
    """Whether `item` is a stored task, as opposed to a title or a `Task`."""
    return isinstance(item, dict) and "revision" in item and "version" in item and "title" in item


def upgraded(record: TaskRecord) -> TaskRecord:
    """The record in today's format. It raises for one from a later release."""
    if record["version"] == RECORD_VERSION:
        return record
    refuse_newer("A task record", record["version"], RECORD_VERSION)
    return cast(TaskRecord, upgrade_record(record))


def revised(record: TaskRecord, **changes: Any) -> TaskRecord:
    """The next revision of a record, which wins over this one in a merge."""
    return cast(TaskRecord, {**upgraded(record), **changes, "revision": record["revision"] + 1})


def without(record: TaskRecord, *keys: str) -> TaskRecord:
    return cast(TaskRecord, {key: value for key, value in record.items() if key not in keys})


def _fields(task: Any) -> dict[str, Any]:
    if type(task) is str and task.isprintable() and task.strip():  # a queue may have very many
        return {"title": task}
    fields = {"title": task} if isinstance(task, str) else task
    title = fields.get("title") if isinstance(fields, Mapping) else None
    if not isinstance(title, str) or not title.strip():
        raise ValueError(f"A task is a title or a Task with a title, not {task!r}.")
    for name, value in fields.items():
        if name not in TASK_FIELDS:
            raise ValueError(f"Task {title!r} has {name!r}; the fields are {list(TASK_FIELDS)}.")
        if not isinstance(value, TASK_FIELDS[name]):
            kind = TASK_FIELDS[name].__name__
            raise TypeError(f"Task {title!r}: {name} must be {kind}, not {value!r}.")
    if fields.get("assignee") == "":
        raise ValueError(f"Task {title!r}: assignee must be an agent's name, or be left out.")
    try:
        text = json.dumps(dict(fields), allow_nan=False, ensure_ascii=False)
        text.encode()  # a checkpointer would replace a lone surrogate, and so change the task
        # The copy is what a checkpoint would give back, and the caller cannot change it later.
        copied: dict[str, Any] = json.loads(text)
        if len(text) > 2 * MAX_DATA_DEPTH and depth_of(copied.get("data")) > MAX_DATA_DEPTH:
            raise RecursionError
    except UnicodeError:
        raise ValueError(f"Task {title!r} holds text that is not valid Unicode.") from None
    except RecursionError:
        raise ValueError(f"Task {title!r}: data is over {MAX_DATA_DEPTH} levels deep.") from None
    except (TypeError, ValueError) as error:
        raise TypeError(f"Task {title!r}: data must be plain JSON. {error}") from None
    try:
        from_data(copied.get("rules", ()))
    except ValueError as error:
        raise ValueError(f"Task {title!r}, {error}.") from None
    return copied


def depth_of(data: Any) -> int:
    depth = 0
    level = [data]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [part for it in level for part in (it.values() if isinstance(it, dict) else it)]
        depth += 1
    return depth


def copy_of(record: TaskRecord) -> TaskRecord:
    """A deep copy, for code of the user's that might change it."""
    return cast(TaskRecord, json.loads(json.dumps(record)))


def outcome_of(record: TaskRecord) -> Any:
    """What the tasks that depend on this one are given."""
    return record.get("output", record["result"])


def next_position(queue: Sequence[TaskRecord]) -> int:
    return queue[-1]["position"] + 1 if queue else 0


def new_record(task_id: str, position: int, fields: Mapping[str, Any]) -> TaskRecord:
    """A record at its first revision. It is pending unless `fields` says otherwise."""
    new = {"version": RECORD_VERSION, "id": task_id, "status": "pending", "position": position}
    return cast(TaskRecord, {**new, "revision": 0, "attempts": 0, "result": None, **fields})


def create(queue: Sequence[TaskRecord], tasks: Iterable[Any], origin: str) -> list[TaskRecord]:
    """Records for new tasks. `origin` tells parallel branches apart, and position repeats."""
    records = []
    for position, task in enumerate(tasks, next_position(queue)):
        fields = _fields(task)
        named = {"named": True} if "id" in fields else {}
        task_id = fields.get("id") or digest(origin, position, fields)
        records.append(new_record(task_id, position, fields | named))
    return records


def _newer(ours: TaskRecord, theirs: TaskRecord) -> TaskRecord:
    """The same answer in any order. Claims are pooled, so that a double claim stays in sight."""
    if ours == theirs:
        return ours
    ours = upgraded(ours)
    tied = ours["revision"] == theirs["revision"]
    winner = max(ours, theirs, key=_tie_break if tied else itemgetter("revision"))
    if tied and ours["status"] == theirs["status"] == "current":
        winner = _with_calls_of(winner, ours, theirs)
    claims = sorted({*ours.get("claims", ()), *theirs.get("claims", ())})
    return {**winner, "claims": claims} if claims else winner


def _with_calls_of(record: TaskRecord, *copies: TaskRecord) -> TaskRecord:
    """The tool calls of one message each add their own effects to the same revision."""
    pairs = (zip(copy.get("held", ()), copy.get("effects", ()), strict=False) for copy in copies)
    by_id = {call["id"]: (call, listed) for each in pairs for call, listed in each}
    if not by_id:
        return record
    held, effects = zip(*(by_id[call_id] for call_id in sorted(by_id)), strict=True)
    return {**record, "held": list(held), "effects": list(effects)}


def _tie_break(record: TaskRecord) -> tuple[int, int, str]:
    progress = ("pending", "current", "cancelled", "failed", "done").index(record["status"])
    return progress, -record["position"], json.dumps(without(record, "claims"), sort_keys=True)


def merge(queue: Sequence[TaskRecord], records: Iterable[TaskRecord]) -> list[TaskRecord]:
    """A new queue, in order of position, with the newer record for each id."""
    merged = list(queue)
    unplaced = []
    for record in map(upgraded, records):
        index = bisect_left(merged, _sort_key(record), key=_sort_key)
        if index < len(merged) and merged[index]["id"] == record["id"]:
            merged[index] = _newer(merged[index], record)
        else:
            unplaced.append(record)
    if not unplaced:
        return merged
    by_id = {record["id"]: record for record in merged}
    for record in unplaced:
        by_id[record["id"]] = _newer(by_id.get(record["id"], record), record)
    return sorted(by_id.values(), key=_sort_key)


def as_items(write: Any) -> Sequence[Any]:
    return write if isinstance(write, list | tuple) else [] if write is None else [write]


def has_id_from_reducer(record: TaskRecord) -> bool:
    """Whether the task came as a bare title or `Task`, whose id says nothing of its source."""
    fields = {name: value for name, value in record.items() if name in TASK_FIELDS}
    del fields["id"]
    return record["id"] == digest("", record["position"], fields)
