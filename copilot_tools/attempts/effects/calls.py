"""A call of an effect as it is stored, and as people see it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from langchain_core.messages import AIMessage

from ..._effects import EFFECTS
from ..._errors import refuse_newer
from ..._text import some
from ...tasks.records import EffectRecord, HeldCall, TaskRecord, without
from ...verify.calls import Calls, table_of
from ...verify.expect.encoding import unpack
from ...verify.report.redaction import Redactor
from ...verify.report.result import as_json

CALL_VERSION = 1
Status: TypeAlias = Literal["held", "sent", "failed", "unknown"]


def opened_calls(calls: Iterable[HeldCall]) -> Calls:
    """The name and the arguments of each call."""
    found = []
    for call in calls:
        refuse_newer("A held call", call["version"], CALL_VERSION)
        found.append((call["name"], unpack(call["args"])))
    return found


def learn_from(calls: Iterable[HeldCall], redactor: Redactor) -> None:
    """Let the redactor hide these calls' redacted arguments wherever else they are."""
    if redactor:
        redactor.learn({EFFECTS: table_of(opened_calls(calls))})


def learn_from_messages(messages: Any, redactor: Redactor) -> None:
    """The same for a model's calls, since the error for one that was not valid may quote it."""
    for message in messages if redactor and isinstance(messages, list) else ():
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            redactor.learn({EFFECTS: {call["name"]: [call["args"]]}})


def with_shown(calls: Sequence[HeldCall], redactor: Redactor) -> list[HeldCall]:
    """The calls, each with its arguments as JSON data that holds no redacted value."""
    if not redactor and all("shown" in call for call in calls):
        return list(calls)
    learn_from(calls, redactor)
    counts: dict[str, int] = {}
    result: list[HeldCall] = []
    for call, (name, args) in zip(calls, opened_calls(calls), strict=True):
        number = counts[name] = counts.get(name, -1) + 1
        args = call.get("shown", args)  # what was hidden once stays so
        shown = redactor.shown(args, (EFFECTS, name, number)) if redactor else args
        result.append({**call, "shown": as_json(shown)})
    return result


def record_of(call: HeldCall, status: Status = "held", result: Any = None) -> EffectRecord:
    return {"name": call["name"], "args": call["shown"], "status": status, "result": result}


def with_held(task: TaskRecord, calls: Sequence[HeldCall], redactor: Redactor) -> TaskRecord:
    """The task with these as the calls that its open attempt has made."""
    if not calls:
        return without(task, "held", "effects") if "held" in task else task
    shown = with_shown(calls, redactor)
    return {**task, "held": shown, "effects": list(map(record_of, shown))}


def after_waiting(calls: Iterable[HeldCall]) -> list[HeldCall]:
    """The calls of work that goes on in another turn."""
    return [{**call, "waited": True} for call in calls]


def lacking_note(dropped: Iterable[str], calls: Iterable[HeldCall]) -> str:
    """What is said if some of the `dropped` effects have no call among these."""
    lacking = sorted(set(dropped) - {call["name"] for call in calls})
    note = f"The calls of {some(lacking)} were dropped, and have not been made again."
    return note if lacking else ""


def names_of(calls: Iterable[HeldCall]) -> str:
    return some(list(dict.fromkeys(call["name"] for call in calls)))


def dropped_note(calls: Sequence[HeldCall]) -> str:
    """What a person and a model are told of calls that will never be sent."""
    return f"The held calls of {names_of(calls)} were dropped, and none was sent." if calls else ""
