"""Read how a worker ended from what it returned."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Set
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from inspect import isawaitable
from pathlib import PurePath
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command, GraphOutput
from pydantic import BaseModel
from pydantic_core import to_json

from .._langgraph.interrupts import INTERRUPT_KEY
from .._state import as_dict, last_words
from .._text import shorten, some
from ..respond.outcome import Outcome, is_held, read_outcome
from ..tasks.context import storable
from ..tasks.records import TaskRecord, as_items, is_record
from ..tasks.state import is_task_reply
from ..verify.compare import NOTHING_NEEDED
from ..verify.diff.values import LEAVES
from ..verify.report.result import Report, VerificationError
from . import stops
from .additions import read_additions
from .doubts import doubt_in
from .endings import Ending
from .history import REMINDER_NAME, Turn, attempt_turns
from .observer import Seen
from .outputs import QUEUE_KEYS, output_of

_RESULTS = (str, bytes, int, float, list, tuple, Set, Enum, PurePath, *LEAVES)


class Returned(NamedTuple):
    """What a worker returned, and what else is known of it."""

    value: Any
    seen: Seen
    has_tool: bool = False
    """Whether it is known to have the task tool."""
    is_remote: bool = False


def read_ending(task: TaskRecord, returned: Returned) -> tuple[Ending, list[TaskRecord]]:
    """How the worker ended, and the tasks that it added."""
    value = _unwrapped(returned.value)
    ending, added = _ending(task, value, returned)
    stop = returned.seen.stop
    # What was made of a reply that was cut off or refused, such as parsed JSON, is not whole.
    if ending.kind == "finished" and stop and not stop.raised and not returned.seen.is_marked:
        ending = ending._replace(doubt=stop.text)
    return ending._replace(output=output_of(value) if ending.kind == "finished" else None), added


def _ending(task: TaskRecord, value: Any, returned: Returned) -> tuple[Ending, list[TaskRecord]]:
    has_fields = isinstance(value, Mapping | BaseModel) or is_dataclass(type(value))
    if not has_fields or isinstance(value, Outcome | Report):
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
    copies = filter(None, [*own, returned.seen.record])
    latest = max(copies, key=lambda record: record["revision"], default=task)
    return _of_state(state, task, latest, returned), added


def _unwrapped(value: Any) -> Any:
    """The state inside a `Command`, a graph's output object, messages or raw structured output."""
    if isinstance(value, GraphOutput) and value.interrupts:
        return {**as_dict(value.value), INTERRUPT_KEY: value.interrupts}
    if isinstance(value, GraphOutput):
        return value.value
    value = value.update if isinstance(value, Command) else value
    if isinstance(value, Mapping) and value.keys() == {"raw", "parsed", "parsing_error"}:
        found = {"structured_response": value["parsed"], "error": value["parsing_error"]}
        plain: dict[str, Any] = {"tool_calls": [], "content": value["raw"].content or "…"}
        return {"messages": [value["raw"].model_copy(update=plain)], **found}
    items = as_items(value)
    is_messages = items and all(isinstance(item, BaseMessage) for item in items)
    return {"messages": list(items)} if is_messages else value


def _without_state(value: Any, task: TaskRecord, returned: Returned) -> Ending:
    if returned.is_remote:
        return Ending("unfinished", "The remote worker returned no state.")
    seen = returned.seen
    if seen.stop and not seen.is_marked and isinstance(value, str) and value == seen.said_at_stop:
        return seen.stop
    ending = of_value(value)
    if ending.kind != "finished" or ending.doubt or not (seen.record or seen.rejection):
        return ending
    # The function ran an agent, and kept its state to itself.
    hidden = _of_state({}, task, seen.record or task, returned)
    return hidden._replace(text=ending.text or hidden.text) if hidden.kind == "finished" else hidden


def of_value(value: Any) -> Ending:
    """How a worker ended that gave, or raised, a value which is not a state."""
    if isinstance(value, VerificationError):
        value = value.report
    if isinstance(value, Outcome) and value.status == "done":
        return Ending("finished", value.summary)
    if isinstance(value, Outcome) and is_held(value):
        return Ending("finished")
    if isinstance(value, Outcome):
        return Ending("stopped", str(value).split("\n")[0])
    if isinstance(value, Report) and value.passed:
        return Ending("finished", str(value))
    if isinstance(value, Report):
        return _of_failed_report(value)
    if isinstance(value, BaseException):
        return stops.error_ending(value)
    if hasattr(type(value), "tolist"):  # arrays and their scalars
        value = value.tolist()
    if value is False:
        return Ending("unfinished", "The worker returned False.")
    if isinstance(value, str) and (notice := stops.notice_ending(value)):
        return notice
    is_failure = isinstance(value, list | tuple) and any(map(_is_failure, value))
    is_failure |= isinstance(value, tuple) and bool(value) and value[0] is False
    if value is None or (isinstance(value, _RESULTS) and not is_failure):
        return Ending("finished", None if value is None else str(value))
    reason = f"The worker returned {shorten(repr(value), 200)}, which does not show success."
    if is_failure or isinstance(value, Iterator | AsyncIterator | Future) or isawaitable(value):
        parts = value if isinstance(value, list | tuple) else ()
        return Ending("unfinished", reason, feedback=_feedback_on(parts))
    return Ending("finished", doubt=reason)


def _is_failure(item: Any) -> bool:
    """Whether a part of a result says that it failed, as one from `asyncio.gather` may."""
    return isinstance(item, Outcome | Report | BaseException) and of_value(item).kind != "finished"


def _feedback_on(parts: Iterable[Any]) -> str | None:
    """What a model is told of a result that has a failed report or an error among its parts."""
    return next((of_value(part).feedback for part in parts if _is_failure(part)), None)


def _of_failed_report(report: Report) -> Ending:
    # The next attempt would verify from a new start, and so could pass on top of a wrong change.
    has_only_missed = all(difference.kind == "missing" for difference in report.differences)
    kind: Any = "unfinished" if has_only_missed else "stopped"
    return Ending(kind, str(storable(report)), feedback=report.to_prompt(limit=10))


def _of_inner_queue(records: list[TaskRecord]) -> Ending:
    if undone := [record["title"] for record in records if record["status"] != "done"]:
        return Ending("stopped", f"In the worker's own queue, these are not done: {some(undone)}.")
    return Ending("finished", f"Did {some([record['title'] for record in records])}.")


def _of_state(
    state: Mapping[str, Any], task: TaskRecord, latest: TaskRecord, returned: Returned
) -> Ending:
    if latest["status"] == "failed":
        return Ending("stopped", latest["result"], feedback=latest.get("feedback"))
    messages = _messages(state)
    turns = attempt_turns(messages)
    marked = latest["status"] == "done"
    stop = None if marked or "messages" not in state else _stop(messages, turns, returned.seen)
    veto = stops.veto_ending(turns, returned.seen.rejection)
    for ending in (veto, stop):
        if ending and ending.kind == "stopped":
            return ending
    report = state.get("verification")
    report = report if isinstance(report, Mapping) else {}
    if report.get("passed") is False:
        if report.keys() >= {"version", "records"}:
            return _of_failed_report(Report.from_dict(report))
        return Ending("unfinished", "The run failed verification.")
    if INTERRUPT_KEY in state:
        return Ending("stopped", "The worker paused where it cannot be resumed.")
    # A function may have run an agent, which shows that it has the tool only by these signs.
    used_tool = any(is_task_reply(m) or m.name == REMINDER_NAME for m in messages)
    if stop:
        return stop
    if response := _of_workflow(state):
        ending = response
    elif marked:
        ending = Ending("finished", latest["result"])
    elif returned.has_tool or used_tool or latest["revision"] > task["revision"]:
        ending = Ending("unfinished", "The worker ended without mark_done.")
        if latest["attempts"] > task["attempts"] and latest["result"]:
            ending = Ending("unfinished", latest["result"], feedback=latest.get("feedback"))
    else:
        ending = reported_failure(state) or _result(state, messages, returned.is_remote)
    if ending.kind != "finished":
        return ending
    if veto:
        return veto._replace(text=ending.text)
    # The worker's own tool has weighed the doubts, unless it has left the check to the pool.
    is_weighed = (
        marked and task["assigned"] == "checked_here" and not any(map(_marks_unseen, turns))
    )
    is_weighed = is_weighed or _is_proven(report)
    tools = () if marked else returned.seen.tools
    return ending if is_weighed else ending._replace(doubt=doubt_in(turns, tools) or ending.doubt)


def _marks_unseen(turn: Turn) -> bool:
    """Whether `mark_done` was sent beside other calls, and so before their results were known."""
    artifacts = turn.artifacts()
    return len(artifacts) < len(turn.answers) and any(found["finished"] for found in artifacts)


def _is_proven(report: Mapping[str, Any]) -> bool:
    """Whether the worker's own verification shows that it did its work."""
    is_weak = report.get("rules_only") or NOTHING_NEEDED in report.get("warnings", ())
    return bool(report.get("passed")) and not is_weak


def _messages(state: Mapping[str, Any]) -> list[BaseMessage]:
    """A remote graph gives messages as dicts, whose conversion would lose their broken calls."""
    messages = []
    for item in as_items(state.get("messages")):
        with suppress(ValueError, KeyError, NotImplementedError):  # a key of the user's own
            (message,) = convert_to_messages([item])
            if isinstance(item, Mapping) and (broken := item.get("invalid_tool_calls")):
                message = message.model_copy(update={"invalid_tool_calls": broken})
            messages.append(message)
    return messages


def _stop(messages: list[BaseMessage], turns: list[Turn], seen: Seen) -> Ending | None:
    """How a conversation was stopped, if it did not end on a whole answer."""
    if ending := (turns and stops.reply_ending(turns[0].reply)) or seen.stop:
        return ending
    if turns and turns[0].unanswered():
        return Ending("unfinished", "The worker ended with a tool call that did not run.")
    last = messages[-1] if messages else None
    if isinstance(last, ToolMessage):  # as from a `return_direct` tool
        falls_short = read_outcome(last) in ("requested", "partial", "unknown", "failed")
        if falls_short and not is_held(last):
            return Ending("stopped", last.text.split("\n")[0])
        if last.status == "error":
            return Ending("unfinished", shorten(last.text, 500))
    elif len(turns) == 1 and not turns[0].reply.content:
        return Ending("unfinished", "The model's reply was empty.")
    if seen.missed_the_end and not (turns and stops.is_by_model(turns[0].reply)):
        return Ending("stopped", "Something other than the model ended the agent.")
    return None


def _of_workflow(state: Mapping[str, Any]) -> Ending | None:
    response = state.get("response")
    if not isinstance(response, Mapping):
        return None
    if response.get("error"):
        return Ending("unfinished", str(response["error"]))
    outcome = response.get("outcome")
    if isinstance(outcome, Mapping) and outcome.keys() <= {"status", "summary", "data"}:
        with suppress(TypeError, ValueError):
            return of_value(Outcome(**outcome))
    if "payload" in response and (cause := state.get("prevError")) is not None:
        return Ending("unfinished", f"The workflow took a Failure link: {cause}")
    return None


def reported_failure(state: Mapping[str, Any]) -> Ending | None:
    """The usual ways in which an API's reply says no."""
    status = state.get("status")
    error = state.get("error")
    if (
        (error and (error is True or not isinstance(error, int | float)))  # a number is a measure
        or any(state.get(key) is False for key in ("ok", "success"))
        or any(map(_is_failure, state.values()))
        or (isinstance(status, str) and status.lower() in ("error", "failed", "failure"))
    ):
        shown = shorten(_as_json(state), 500)
        text = f"The worker reported a failure: {shown}"
        return Ending("unfinished", text, feedback=_feedback_on(state.values()))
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
        return Ending("finished", text, doubt="The remote worker did not mark its task as done.")
    return Ending("finished", text)


def _as_json(state: Mapping[str, Any]) -> str:
    own = {key: value for key, value in state.items() if key not in QUEUE_KEYS}
    try:
        return to_json(own, fallback=str).decode()
    except ValueError:  # such as bytes that are not text, or a cycle
        return str(own)
