"""Read how a worker's attempt ended from what it returned."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command, GraphOutput
from pydantic import BaseModel
from pydantic_core import to_json

from .._langgraph.interrupts import INTERRUPT_KEY
from .._state import as_dict, last_words
from .._text import shorten, some
from ..respond.outcome import Outcome, read_outcome
from ..tasks.records import TaskRecord, as_items, is_record
from ..tasks.transitions import Ending, Kind
from ..verify.compare import NOTHING_NEEDED
from ..verify.diff.values import LEAVES
from ..verify.report.result import Report, VerificationError
from . import stops
from .additions import read_additions
from .doubts import doubtful_ending, has_work_under_way
from .history import REMINDER_NAME, Turn, attempt_turns, is_task_reply
from .outputs import QUEUE_KEYS, output_of

_RESULTS = (str, bytes, int, float, list, tuple, Set, Enum, PurePath, *LEAVES)


class Returned(NamedTuple):
    """What a worker returned, and what else is known of its run."""

    value: Any
    """What it returned, or what it raised after it had marked its task as done."""
    stop: Ending | None = None
    """How its last model call or guardrail stopped it, if one did."""
    said_at_stop: str | None = None
    record: TaskRecord | None = None
    """The task as the worker's own tool last wrote it."""
    rejection: str | None = None
    tokens: Sequence[tuple[int, int]] = ()
    has_tool: bool = False
    is_remote: bool = False
    tools: frozenset[str] = frozenset()
    """The names of its tools, as far as they are known."""
    has_work_under_way: bool = False


class Unsendable(NamedTuple):
    """Stands in for a result that could not be sent back from another process."""

    reason: str


def read_ending(task: TaskRecord, returned: Returned) -> tuple[Ending, list[TaskRecord]]:
    """How the attempt ended, and the tasks that it added."""
    value = _unwrapped(returned.value)
    ending, added = _ending(task, value, returned)
    return ending._replace(output=output_of(value) if ending.kind == "finished" else None), added


def read_doubt(returned: Returned) -> Ending | None:
    """How an attempt that looks finished really ended, if its conversation says otherwise."""
    value = _unwrapped(returned.value)
    if returned.has_tool or returned.record or not _is_state(value):
        return None
    state = as_dict(value)
    if _is_proven(state.get("verification")):
        return None
    turns = attempt_turns(_messages(state))
    is_structured = "structured_response" in state
    return doubtful_ending(turns, returned.tools, is_structured=is_structured)


def _is_state(value: Any) -> bool:
    has_fields = isinstance(value, Mapping | BaseModel) or is_dataclass(type(value))
    return has_fields and not isinstance(value, Outcome | Report)


def _ending(task: TaskRecord, value: Any, returned: Returned) -> tuple[Ending, list[TaskRecord]]:
    if not _is_state(value):
        return _without_state(value, task, returned), []
    state = as_dict(value)
    items = as_items(state.get("tasks"))
    records = [item for item in items if is_record(item)]
    own = [record for record in records if record["id"] == task["id"]]
    if not own and any(record["revision"] for record in records):
        return _of_inner_queue(records), []
    # What has finished already is a subagent's own work, and must not start anew.
    others = [i for i in items if not is_record(i) or i["status"] in ("pending", "current")]
    try:
        added = read_additions(task, [item for item in others if item not in own])
    except (TypeError, ValueError) as error:
        return Ending("stopped", f"The worker ran, but its `tasks` cannot be added: {error}"), []
    copies = [*own, *([returned.record] if returned.record else [])]
    latest = max(copies, key=lambda record: record["revision"], default=task)
    ending = _of_state(state, task, latest, returned)
    # The observer does not see a remote graph's tools.
    is_under_way = has_work_under_way(attempt_turns(_messages(state)))
    return ending._replace(retry="under way") if is_under_way else ending, added


def _unwrapped(value: Any) -> Any:
    """The state inside a `Command`, a graph's output object, messages or raw structured output."""
    if isinstance(value, GraphOutput):
        paused = {INTERRUPT_KEY: value.interrupts} if value.interrupts else {}
        return {**as_dict(value.value), **paused} if paused else value.value
    value = value.update if isinstance(value, Command) else value
    if isinstance(value, Mapping) and value.keys() == {"raw", "parsed", "parsing_error"}:
        found = {"structured_response": value["parsed"], "error": value["parsing_error"]}
        raw = value["raw"].model_copy(
            update={"tool_calls": [], "content": value["raw"].content or "…"}
        )
        return {"messages": [raw], **found}
    items = as_items(value)
    is_messages = items and all(isinstance(item, BaseMessage) for item in items)
    return {"messages": list(items)} if is_messages else value


def _without_state(value: Any, task: TaskRecord, returned: Returned) -> Ending:
    if returned.is_remote:
        return Ending("unknown", "The remote worker returned no state.")
    marked = returned.record and returned.record["status"] == "done"
    if returned.stop and not marked and isinstance(value, str) and value == returned.said_at_stop:
        return returned.stop
    ending = of_value(value)
    if marked and ending.kind == "abandoned":
        return ending._replace(kind="broke_late", retry="unsafe")
    if ending.kind != "finished" or not (returned.record or returned.rejection):
        return ending
    # The function ran an agent, and kept its state to itself.
    hidden = _of_state({}, task, returned.record or task, returned)
    return Ending("finished", ending.text or hidden.text) if hidden.kind == "finished" else hidden


def of_value(value: Any) -> Ending:
    """How an attempt ended that gave, or raised, a value which is not a state."""
    if isinstance(value, Unsendable):
        return Ending("unknown", f"The worker's result could not be sent back: {value.reason}")
    if isinstance(value, VerificationError):
        value = value.report
    if isinstance(value, Outcome):
        if value.status == "done":
            return Ending("finished", value.summary)
        return _of_outcome(value.status, str(value))
    if isinstance(value, Report):
        if value.passed:
            return Ending("finished", str(value))
        return _of_failed_report({d.kind for d in value.differences}, str(value))
    if isinstance(value, BaseException):
        return stops.error_ending(value)
    if hasattr(type(value), "tolist"):  # arrays and their scalars
        value = value.tolist()
    if value is False:
        return Ending("failed", "The worker returned False.")
    if isinstance(value, str) and (notice := stops.notice_ending(value)):
        return notice
    is_failure = isinstance(value, list | tuple) and any(map(_is_failure, value))
    is_failure |= isinstance(value, tuple) and bool(value) and value[0] is False
    if value is None or (isinstance(value, _RESULTS) and not is_failure):
        return Ending("finished", None if value is None else str(value))
    return Ending(
        "unknown", f"The worker returned {shorten(repr(value), 200)}, which does not show success."
    )


def _of_outcome(status: str, text: str) -> Ending:
    # Unless it failed outright, a request or a part of the work is already out there.
    ending = Ending("stopped", text.split("\n")[0])
    return ending._replace(retry="never" if status == "failed" else "under way")


def _is_failure(item: Any) -> bool:
    """Whether a part of a result says that it failed, as one from `asyncio.gather` may."""
    return isinstance(item, Outcome | Report | BaseException) and of_value(item).kind != "finished"


def _of_failed_report(kinds: set[str], text: str) -> Ending:
    # The next attempt would verify from a new start, and so could pass on top of a wrong change.
    return (
        Ending("failed", text) if kinds <= {"missing"} else Ending("stopped", text, retry="unsafe")
    )


def _of_inner_queue(records: list[TaskRecord]) -> Ending:
    if undone := [record["title"] for record in records if record["status"] != "done"]:
        text = f"In the worker's own queue, these are not done: {some(undone)}."
        return Ending("stopped", text, retry="unsafe" if len(undone) < len(records) else "never")
    return Ending("finished", f"Did {some([record['title'] for record in records])}.")


def _of_state(
    state: Mapping[str, Any], task: TaskRecord, latest: TaskRecord, returned: Returned
) -> Ending:
    if latest["status"] == "failed":
        return Ending("stopped", latest["result"])
    messages = _messages(state)
    marked = latest["status"] == "done"
    turns = attempt_turns(messages)
    stop = None if marked or "messages" not in state else _stop(messages, turns, returned)
    doubt = stops.veto_ending(turns, returned.rejection) or stops.truncated_call_ending(turns)
    for ending in (doubt, stop):
        if ending and ending.kind == "stopped":
            return ending
    verification = state.get("verification")
    verification = verification if isinstance(verification, Mapping) else {}
    if verification.get("passed") is False:
        kinds = {difference["kind"] for difference in verification.get("differences", ())}
        text = str(Outcome.from_report({"differences": [], "omitted": 0, **verification}))
        return _of_failed_report(kinds, text)
    if ending := _of_response(state.get("response")) or doubt:
        return ending
    if marked:
        return stops.call_limit_ending(turns) or Ending("finished", latest["result"])
    if INTERRUPT_KEY in state:
        return Ending("stopped", "The worker paused where it cannot be resumed.")
    if stop and not _is_proven(verification):
        return stop
    # A function may have run an agent, which shows that it has the tool only by these signs.
    used_tool = any(is_task_reply(m) or m.name == REMINDER_NAME for m in messages)
    if returned.has_tool or used_tool or latest["revision"] > task["revision"]:
        reason = latest["result"] if latest["attempts"] > task["attempts"] else None
        # After a `return_direct` tool it had no chance to mark its task, and never will.
        kind: Kind = "unknown" if turns and turns[0].answers else "abandoned"
        return Ending(kind, reason or "The worker ended without mark_done.")
    return _reported_failure(state) or _result(state, messages, returned.is_remote)


def _is_proven(verification: Any) -> bool:
    """Whether the worker's own verification shows that it did its work."""
    report = verification if isinstance(verification, Mapping) else {}
    is_weak = report.get("rules_only") or NOTHING_NEEDED in report.get("warnings", ())
    return bool(report.get("passed")) and not is_weak


def _messages(state: Mapping[str, Any]) -> list[BaseMessage]:
    """A remote graph gives messages as dicts, whose conversion would lose their broken calls."""
    messages = []
    for item in as_items(state.get("messages")):
        with suppress(ValueError, KeyError, NotImplementedError):  # a key of the user's own
            (message,) = convert_to_messages([item])
            if isinstance(item, Mapping) and item.get("invalid_tool_calls"):
                message = message.model_copy(
                    update={"invalid_tool_calls": item["invalid_tool_calls"]}
                )
            messages.append(message)
    return messages


def _stop(messages: list[BaseMessage], turns: list[Turn], returned: Returned) -> Ending | None:
    """How a conversation was stopped, if it did not end on a whole answer."""
    if ending := (turns and stops.reply_ending(turns[0].reply)) or returned.stop:
        return ending
    if turns and turns[0].unanswered():
        return Ending("cut_short", "The worker ended with a tool call that did not run.")
    last = messages[-1] if messages else None
    if isinstance(last, ToolMessage):  # as from a `return_direct` tool
        if (outcome := read_outcome(last)) in ("requested", "partial", "failed"):
            return _of_outcome(outcome, last.text)
        if last.status == "error":
            kind: Kind = "cut_short" if stops.was_invalid(last) else "unknown"
            return Ending(kind, shorten(last.text, 500))
    elif len(turns) == 1 and not turns[0].reply.content:
        return Ending("cut_short", "The model's reply was empty.")
    return stops.call_limit_ending(turns)


def _of_response(response: Any) -> Ending | None:
    if not isinstance(response, Mapping):
        return None
    if response.get("error"):
        return Ending("failed", str(response["error"]))
    outcome = response.get("outcome")
    if isinstance(outcome, Mapping) and outcome.keys() <= {"status", "summary", "data"}:
        with suppress(TypeError, ValueError):
            return of_value(Outcome(**outcome))
    return None


def _reported_failure(state: Mapping[str, Any]) -> Ending | None:
    """The usual ways in which an API's reply says no. How far the work got is not known."""
    status = state.get("status")
    error = state.get("error")
    if (
        (error and (error is True or not isinstance(error, int | float)))  # a number is a measure
        or any(state.get(key) is False for key in ("ok", "success"))
        or any(map(_is_failure, state.values()))
        or (isinstance(status, str) and status.lower() in ("error", "failed", "failure"))
    ):
        return Ending("unknown", f"The worker reported a failure: {shorten(_as_json(state), 500)}")
    return None


def _result(state: Mapping[str, Any], messages: list[BaseMessage], is_remote: bool) -> Ending:
    structured = state.get("structured_response")
    if structured is not None:
        text: str | None = to_json(structured, fallback=str).decode()
    elif messages and isinstance(messages[-1], ToolMessage):
        text = messages[-1].text
    else:
        text = last_words(messages) or (_as_json(state) if state.keys() - QUEUE_KEYS else None)
    # From here it cannot be seen whether a remote graph with a queue has the task tool.
    if is_remote and (not text or "tasks" in state):
        return Ending("unknown", "The remote worker ended without marking its task as done.")
    return Ending("finished", text)


def _as_json(state: Mapping[str, Any]) -> str:
    own = {key: value for key, value in state.items() if key not in QUEUE_KEYS}
    try:
        return to_json(own, fallback=str).decode()
    except ValueError:  # such as bytes that are not text, or a cycle
        return str(own)
