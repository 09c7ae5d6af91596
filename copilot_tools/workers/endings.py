"""Read how a worker's attempt ended from what it returned."""

from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command
from pydantic import BaseModel
from pydantic_core import to_json

from .._compat import INTERRUPT_KEY
from .._state import as_dict, last_words
from .._text import shorten, some
from ..agent import stops
from ..agent.history import REMINDER_NAME, Turn, attempt_turns, is_task_reply
from ..queue.checks import only_side_effects
from ..queue.records import TaskRecord, as_items, is_record
from ..queue.transitions import Ending
from ..respond.outcome import Outcome
from ..verify.compare import NOTHING_NEEDED
from ..verify.report import Report
from ..verify.values import LEAVES
from .additions import read_additions

_RESULTS = (str, bytes, int, float, list, tuple, Set, Enum, PurePath, *LEAVES)
_QUEUE_KEYS = {"messages", "tasks", "current_task"}


class Returned(NamedTuple):
    """What a worker returned, and what else is known of its run."""

    value: Any
    stop: Ending | None = None
    """How its last model call or guardrail stopped it, if one did."""
    said_at_stop: str | None = None
    has_tool: bool = False
    is_remote: bool = False


def read_ending(task: TaskRecord, returned: Returned) -> tuple[Ending, list[TaskRecord]]:
    """How the attempt ended, and the tasks that it added."""
    value = returned.value.update if isinstance(returned.value, Command) else returned.value
    items = as_items(value)
    if items and all(isinstance(item, BaseMessage) for item in items):
        value = {"messages": list(items)}
    is_state = isinstance(value, Mapping | BaseModel) or is_dataclass(type(value))
    if not is_state or isinstance(value, Outcome | Report):
        if returned.is_remote:
            return Ending("unknown", "The remote worker returned no state."), []
        if returned.stop and isinstance(value, str) and value == returned.said_at_stop:
            return returned.stop, []
        return _of_value(value), []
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
    latest = max(own, key=lambda record: record["revision"], default=task)
    return _of_state(state, task, latest, returned), added


def _of_value(value: Any) -> Ending:
    if isinstance(value, Outcome):
        if value.status == "done":
            return Ending("finished", value.summary)
        # Not tried again: a request or a part of the work is already out there.
        return Ending("stopped", str(value).split("\n")[0])
    if isinstance(value, Report):
        if value.passed:
            return Ending("finished", str(value))
        return Ending("stopped" if only_side_effects(value) else "failed", str(value))
    if isinstance(value, BaseException):
        return stops.error_ending(value)
    if hasattr(type(value), "tolist"):  # arrays and their scalars
        value = value.tolist()
    if value is False:
        return Ending("failed", "The worker returned False.")
    if isinstance(value, str) and (notice := stops.notice_ending(value)):
        return notice
    is_failure = isinstance(value, tuple) and value[:1] and value[0] is False
    if value is None or (isinstance(value, _RESULTS) and not is_failure):
        return Ending("finished", None if value is None else str(value))
    return Ending(
        "unknown", f"The worker returned {shorten(repr(value), 200)}, which is no result."
    )


def _of_inner_queue(records: list[TaskRecord]) -> Ending:
    if undone := [record["title"] for record in records if record["status"] != "done"]:
        return Ending("stopped", f"In the worker's own queue, these are not done: {some(undone)}.")
    return Ending("finished", f"Did {some([record['title'] for record in records])}.")


def _of_state(
    state: Mapping[str, Any], task: TaskRecord, latest: TaskRecord, returned: Returned
) -> Ending:
    if latest["status"] == "failed":
        return Ending("stopped", latest["result"])
    messages, marked = _messages(state), latest["status"] == "done"
    turns = attempt_turns(messages)
    stop = None if marked or "messages" not in state else _stop(turns, returned)
    doubt = stops.veto_ending(turns) or stops.truncated_call_ending(turns)
    for ending in (doubt, stop):
        if ending and ending.kind == "stopped":
            return ending
    verification = state.get("verification")
    verification = verification if isinstance(verification, Mapping) else {}
    if verification.get("passed") is False:
        kinds = {difference["kind"] for difference in verification.get("differences", ())}
        text = str(Outcome.from_report({"differences": [], "omitted": 0, **verification}))
        return Ending("stopped" if kinds == {"side_effect"} else "failed", text)
    if ending := _of_response(state.get("response")) or doubt:
        return ending
    if marked:
        return Ending("finished", latest["result"])
    if INTERRUPT_KEY in state:
        return Ending("stopped", "The worker paused where it cannot be resumed.")
    is_proven = verification.get("passed") and NOTHING_NEEDED not in verification.get(
        "warnings", ()
    )
    if stop and not is_proven:
        return stop
    # A function may have run an agent, which shows that it has the tool only by these signs.
    used_tool = any(is_task_reply(m) or m.name == REMINDER_NAME for m in messages)
    if returned.has_tool or used_tool or latest["revision"] > task["revision"]:
        reason = latest["result"] if latest["attempts"] > task["attempts"] else None
        return Ending("abandoned", reason or "The worker ended without mark_done.")
    return _reported_failure(state) or _result(state, messages, turns, returned.is_remote)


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


def _stop(turns: list[Turn], returned: Returned) -> Ending | None:
    """How a conversation was stopped, if it did not end on a whole answer."""
    if ending := (turns and stops.reply_ending(turns[0].reply)) or returned.stop:
        return ending
    if not turns:
        return None
    last = turns[0]
    if last.unanswered():
        return Ending("cut_short", "The worker ended with a tool call that did not run.")
    if last.answers:  # a `return_direct` tool has the last word
        answer = last.answers[-1]
        outcome = answer.artifact.get("outcome") if isinstance(answer.artifact, dict) else None
        if outcome in ("requested", "partial", "failed"):
            return Ending("stopped", answer.text.split("\n")[0])
        if answer.status == "error":
            return Ending("cut_short", shorten(answer.text, 500))
    elif len(turns) == 1 and not last.reply.content:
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
            return _of_value(Outcome(**outcome))
    return None


def _reported_failure(state: Mapping[str, Any]) -> Ending | None:
    """The usual ways in which an API's reply says no. How far the work got is not known."""
    status = state.get("status")
    if (
        state.get("error")
        or any(state.get(key) is False for key in ("ok", "success"))
        or (isinstance(status, str) and status.lower() in ("error", "failed", "failure"))
    ):
        return Ending("unknown", f"The worker reported a failure: {shorten(_as_json(state), 500)}")
    return None


def _result(
    state: Mapping[str, Any], messages: list[BaseMessage], turns: list[Turn], is_remote: bool
) -> Ending:
    structured = state.get("structured_response")
    if structured is not None:
        text: str | None = to_json(structured, fallback=str).decode()
    elif turns and isinstance(messages[-1], ToolMessage):
        text = messages[-1].text
    else:
        text = last_words(messages) or (_as_json(state) if state.keys() - _QUEUE_KEYS else None)
    # From here it cannot be seen whether a remote graph with a queue has the task tool.
    if is_remote and (not text or "tasks" in state):
        return Ending("unknown", "The remote worker ended without marking its task as done.")
    return Ending("finished", text)


def _as_json(state: Mapping[str, Any]) -> str:
    own = {key: value for key, value in state.items() if key not in _QUEUE_KEYS}
    try:
        return to_json(own, fallback=str).decode()
    except ValueError:  # such as bytes that are not text, or a cycle
        return str(own)
