"""Put changes to a person, in the shape of LangChain's human-in-the-loop middleware."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from ..._effects import EFFECTS
from ..._text import plural, printable, shorten
from ..diff.paths import Path, show_path
from ..diff.values import ABSENT
from ..report.redaction import Redactor
from ..report.result import as_json

ACTION = "commit_changes"
MOST_CHANGES_SHOWN = 1000
NOT_UNDERSTOOD = (
    'The last answer was not {"decisions": [{"type": "approve" or "reject"}]}, with one decision '
    "for each request."
)
_LONGEST_VALUE = 10_000
_LARGEST_IN_A_BROWSER = 2**53 - 1


class PlannedChange(TypedDict):
    """A row or a call, as JSON data with no redacted value."""

    op: Literal["insert", "update", "delete"]
    path: list[Any]
    before: Any
    after: Any
    hidden: NotRequired[list[str]]
    """The columns that change although their values read the same, as redacted ones do."""


class RecordChange(NamedTuple):
    """A row or a call with its exact values. A side on which it does not exist is `ABSENT`."""

    path: Path
    before: Any
    after: Any
    columns: Sequence[str] = ()
    """In an update, those that change."""


class Answer(NamedTuple):
    """What a person said to one request."""

    type: Literal["approve", "reject"]
    by: str | None
    message: str


def their_reason(message: str) -> str:
    """A person's message, as a sentence to follow the news of their rejection."""
    return f" Their reason: {shorten(message, 1000)}" if message else ""


def for_people(changes: Sequence[RecordChange], redactor: Redactor) -> list[PlannedChange]:
    for change in changes:
        redactor.learn(change.before, change.path)
        redactor.learn(change.after, change.path)
    return [_shown(change, redactor) for change in changes]


def _shown(change: RecordChange, redactor: Redactor) -> PlannedChange:
    before = _safe_json(_redacted(change.before, change.path, redactor))
    after = _safe_json(_redacted(change.after, change.path, redactor))
    path = _safe_json([*change.path[:-1], redactor.shown_key(change.path[-1])])
    if change.before is ABSENT:
        return {"op": "insert", "path": path, "before": None, "after": after}
    if change.after is ABSENT:
        return {"op": "delete", "path": path, "before": before, "after": None}
    shown: PlannedChange = {"op": "update", "path": path, "before": before, "after": after}
    visible = changed_fields(shown)
    if hidden := [column for column in change.columns if column not in visible]:
        shown["hidden"] = hidden
    return shown


def _redacted(record: Any, path: Path, redactor: Redactor) -> Any:
    if record is ABSENT or not redactor:
        return record
    return {name: redactor.shown(value, (*path, name)) for name, value in record.items()}


def _safe_json(value: Any) -> Any:
    """JSON data in which a whole number is text if JavaScript would round it."""
    if isinstance(value, dict):
        return {as_json(str(key)): _safe_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_safe_json(item) for item in value]
    if isinstance(value, int) and abs(value) > _LARGEST_IN_A_BROWSER:
        return str(value)
    return as_json(value)


def is_call(change: PlannedChange) -> bool:
    return bool(change["path"][0] == EFFECTS)


def changed_fields(change: PlannedChange) -> list[str]:
    """All fields of an insert, a delete or a call, and those that an update changes."""
    before = change["before"]
    after = change["after"]
    if change["op"] != "update":
        return list(before or after or ())
    hidden = change.get("hidden", ())
    return [name for name in after if name in hidden or repr(before[name]) != repr(after[name])]


def heading(change: PlannedChange) -> str:
    """Such as `update orders[17]`, or `call pay`."""
    if is_call(change):
        return f"call {change['path'][1]}"
    table, key = change["path"]
    return f"{change['op']} {show_path((table, tuple(key) if isinstance(key, list) else key))}"


def value_text(value: Any) -> str:
    """A whole value on one line. Only one that nobody would read to its end is cut."""
    text = repr(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}… and {len(text) - _LONGEST_VALUE:,} more characters"


def lines_of(change: PlannedChange) -> Iterator[str]:
    """Every value of the change. The rest of an updated row says whose it is."""
    names = changed_fields(change)
    record = change["before"] or change["after"] or {}
    if is_call(change):
        arguments = (f"{name}={value_text(record[name])}" for name in names)
        yield f"{heading(change)}({', '.join(arguments)})"
    elif change["op"] != "update":
        yield f"{heading(change)}: {_record_text(record, names)}"
    else:
        for name in names:
            old = value_text(record[name])
            yield f"{heading(change)}.{name} from {old} to {value_text(change['after'][name])}"
        if rest := [name for name in record if name not in names]:
            yield f"  in the row {_record_text(record, rest)}"


def _record_text(record: Mapping[str, Any], names: Iterable[str]) -> str:
    return "{" + ", ".join(f"{name!r}: {value_text(record[name])}" for name in names) + "}"


def listing(changes: Sequence[PlannedChange], count: int | None = None) -> list[str]:
    """The lines for the first changes, of `count` in all."""
    shown = changes[:MOST_CHANGES_SHOWN]
    lines = [f"  {line}" for change in shown for line in lines_of(change)]
    if omitted := (count or len(changes)) - len(shown):
        lines.append(f"Approval also covers {plural(omitted, 'row')} too many to list.")
    return lines


def action(name: str, args: Any, lines: Iterable[str]) -> dict[str, Any]:
    """One request. No value can forge a line of its description."""
    return {"name": name, "args": _safe_json(args), "description": "\n".join(map(printable, lines))}


def request(*actions: dict[str, Any]) -> dict[str, Any]:
    """The value of an interrupt."""
    allowed = ["approve", "reject"]
    configs = [{"action_name": each["name"], "allowed_decisions": allowed} for each in actions]
    return {"action_requests": list(actions), "review_configs": configs}


def count_of_requests(question: Any) -> int:
    """How many decisions the value of an interrupt asks for. It is 0 for one of another shape."""
    actions = question.get("action_requests") if isinstance(question, dict) else None
    return len(actions) if isinstance(actions, list) else 0


def read_answers(resume: Any, count: int) -> list[Answer] | None:
    """The answers in a resume's value, or `None` unless it approves or rejects each request."""
    given = resume.get("decisions") if isinstance(resume, dict) else None
    if not isinstance(given, list) or len(given) != count:
        return None
    answers = []
    for decision in given:
        if not isinstance(decision, dict) or decision.get("type") not in ("approve", "reject"):
            return None
        by = decision.get("by") or resume.get("by")
        message = str(decision.get("message") or "")
        answers.append(Answer(decision["type"], str(by) if by else None, message))
    return answers
