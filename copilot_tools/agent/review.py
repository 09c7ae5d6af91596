"""What the middleware does around each model call, so that no wrong call or claim gets through."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.runnables import ensure_config

from ..attempts import stops
from ..attempts.doubts import doubt_in
from ..attempts.endings import Ending, Limits, Verdict, end_attempt
from ..attempts.history import Turn, attempt_turns, turns_backwards
from ..attempts.log import Repeatable
from ..tasks.records import TaskRecord, revised
from ..tasks.state import is_task_reply, read_queue, uses_records
from ..tasks.transitions import Stamp
from .positions import before_next_task
from .updates import visible_queue


def failures_to_record(state: Mapping[str, Any], assignee: str | None) -> list[TaskRecord]:
    """The records to write if a call in the last turn failed or was rejected.

    A task that was marked done beside the call, before that was known, fails after all. The current
    task keeps a note of a rejection, since a summary may replace the message.
    """
    turn = next(turns_backwards(state["messages"]), None)
    if not turn or not _failure_in(turn) or not uses_records(state):
        return []
    whole = read_queue(state)
    records = []
    for answer in filter(is_task_reply, turn.answers if not whole.assigned else ()):
        own = replace(turn, answers=before_next_task(turn, answer.tool_call_id))
        marked = [t for t in whole.having("done") if t["id"] in answer.artifact["ids"]]
        if answer.artifact["mode"] == "mark_done" and marked and (ending := _failure_in(own)):
            claim = max(c for c in marked[0]["claims"] if c.startswith("end")).partition(":")[2]
            stamp = Stamp(claim, marked[0]["finished"])
            records.append(
                end_attempt(
                    marked[0], ending, Verdict(), Limits(1, Repeatable(everything=True)), stamp
                )
            )
    # A subagent with no task of its own is working on its parent's.
    task = visible_queue(state, ensure_config(), assignee).current or whole.current
    if task and (veto := stops.veto_ending(attempt_turns(state["messages"], task)[:1])):
        records.append(revised(task, rejected=veto.doubt or veto.text))
    return records


def _failure_in(turn: Turn) -> Ending | None:
    doubt = doubt_in([turn])
    return stops.veto_ending([turn]) or (Ending("stopped", doubt) if doubt else None)


def with_calls_disabled(reply: AIMessage, *, needs_signal: bool) -> AIMessage | None:
    """A reply that was cut off or refused, with its calls marked as broken, or else `None`.

    A client closes half-sent arguments, so that `{"cents": 12` of 1200 would run as 12.
    """
    ending = stops.reply_ending(reply)
    if needs_signal and stops.lacks_finish_signal(reply):
        ending = Ending("unfinished", stops.NO_FINISH_SIGNAL)
    if not reply.tool_calls or not ending:
        return None
    broken = [
        invalid_tool_call(name=c["name"], args=json.dumps(c["args"]), id=c["id"], error=ending.text)
        for c in reply.tool_calls
    ]
    calls = {"tool_calls": [], "invalid_tool_calls": [*reply.invalid_tool_calls, *broken]}
    # Gemini's client would send this copy of the call back, with no result.
    rest = {key: value for key, value in reply.additional_kwargs.items() if key != "function_call"}
    return reply.model_copy(update={**calls, "additional_kwargs": rest})


def with_whole_arguments(message: AnyMessage) -> AnyMessage:
    """The message without half-written arguments, for which a server may refuse a prompt."""
    if not isinstance(message, AIMessage) or not message.invalid_tool_calls:
        return message
    fields = {
        "invalid_tool_calls": message.invalid_tool_calls,
        "content": message.content,
        "additional_kwargs": message.additional_kwargs,
    }
    return message.model_copy(update=_emptied(fields))


def _emptied(value: Any) -> Any:
    """A copy in which half-written arguments are empty, wherever a provider's client keeps them."""
    if isinstance(value, list):
        return list(map(_emptied, value))
    if not isinstance(value, dict):
        return value
    return {key: "{}" if _is_half(key, item) else _emptied(item) for key, item in value.items()}


def _is_half(key: str, value: Any) -> bool:
    if key not in ("args", "arguments", "partial_json") or not isinstance(value, str | None):
        return False
    try:
        return not isinstance(json.loads(value or ""), dict)
    except (ValueError, RecursionError):
        return True
