"""When an agent stops: send it back to its open tasks, or let the run end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.runnables import ensure_config
from typing_extensions import TypedDict

from .._steps import Steps
from .._text import some
from ..attempts import stops
from ..attempts.checks import TaskChecker
from ..attempts.endings import Ending
from ..attempts.history import REMINDER_NAME, Turn, attempt_turns
from ..attempts.unsent_calls import unsent_calls
from ..respond.outcome import Outcome
from ..tasks import context
from ..tasks.records import digest, merge
from ..tasks.transitions import Stamp
from ..tasks.view import Queue, titles
from .dropped_steps import remember
from .prompt import note
from .questions import kind_of_question
from .replies import TOOL_NAME, next_step
from .taking import end_in_conversation
from .tool import visible_queue


class Reminders(TypedDict):
    """How many reminders were `sent` since the count of `finished` tasks last changed."""

    sent: int
    finished: int


def after_stop(state: Mapping[str, Any], checker: TaskChecker, limit: int) -> Steps[dict[str, Any]]:
    """The state update for an agent that has stopped, with at most `limit` reminders in a row."""
    config = ensure_config()
    messages = state["messages"]
    queue = visible_queue(state, config)
    turns = attempt_turns(messages)
    imposed, ending = _why_it_stopped(state, turns)
    update: dict[str, Any] = {}
    # If the model has not run in this turn, no attempt was made that could have ended.
    if (task := queue.current) and any(stops.is_by_model(turn.reply) for turn in turns):
        veto = stops.veto_ending(attempt_turns(messages, task))
        ending = veto if veto and veto.kind == "stopped" else ending
        # A pool of workers counts its own attempts.
        if ending and (ending.kind == "stopped" or (imposed and not queue.assigned)):
            stamp = Stamp(digest(context.branch(config), "stopped"), queue.next_order)
            task = yield from end_in_conversation(task, ending, stamp, checker, messages)
            yield from remember([task], config)
            context.announce([] if queue.assigned else [task])
            queue = replace(queue, records=merge(queue.records, [task]))
            update["tasks"] = [task]
            if not queue.subagent:
                update["current_task"] = queue.current and queue.current["title"]
    answers = _answer_loose_calls(turns[0], messages) if turns else []
    if imposed:
        return update | ({"messages": answers} if answers else {})
    reminders = state.get("task_reminders", {"sent": 0, "finished": 0})
    sent = reminders["sent"] if reminders["finished"] == queue.finished_count else 0
    return update | _remind_or_close(queue, turns, answers, sent, limit)


def _why_it_stopped(state: Mapping[str, Any], turns: Sequence[Turn]) -> tuple[bool, Ending | None]:
    """Whether the run must end whatever is open, and how that ends the current attempt."""
    reply = turns[0].reply if turns else None
    if reply and (limit := stops.notice_ending(reply.text)):
        return True, limit
    if reply and (ending := stops.reply_ending(reply)) and ending.kind == "stopped":
        return True, ending
    if state.get("jump_to") == "end":
        said = reply.text if reply and not stops.is_by_model(reply) else ""
        return True, Ending("stopped", f"{stops.GUARDRAIL} {said}".strip())
    if reply is None or not stops.is_by_model(reply) or turns[0].unanswered():
        return True, None  # some other middleware ended it
    # A run ends on a tool's result only for a `return_direct` tool, or for structured output.
    is_direct = isinstance(state["messages"][-1], ToolMessage) and bool(reply.tool_calls)
    return is_direct and state.get("structured_response") is None, None


def _remind_or_close(
    queue: Queue, turns: Sequence[Turn], answers: list[AnyMessage], sent: int, limit: int
) -> dict[str, Any]:
    reply = turns[0].reply
    cut_off = bool(reply.invalid_tool_calls)
    can_work = queue.current is not None or bool(queue.ready())
    # A worker has no user to ask.
    question = None if cut_off or queue.assigned else kind_of_question(reply.text)
    if question == "question":
        return {}
    if (can_work or cut_off) and sent < (min(limit, 1) if question else limit):
        advice = ["Your last tool call was cut off and did not run. Send it again."] * cut_off
        if unsent_calls(turns):
            advice.append("You wrote a tool call as text, so it did not run. Send it as a call.")
        advice += _open_tasks(queue) * can_work
        if question:  # said any sooner, it invites a question that the model did not have
            advice.append("If you cannot go on without the user, ask your question and stop.")
        return {
            "messages": [*answers, note("\n".join(advice))],
            "task_reminders": {"sent": sent + 1, "finished": queue.finished_count},
            "jump_to": "model",
        }
    if can_work or (queue.having("pending") and not queue.assigned):
        closing = "The run ended with tasks still open."
    elif cut_off:
        closing = "The run ended on a tool call that was cut off and did not run."
    else:
        return {}
    text = f"{closing}\n{queue.summary()}" + (f"\n\n{reply.text}" if question else "")
    return {"messages": [*answers, AIMessage(text, name=REMINDER_NAME)]}


def _open_tasks(queue: Queue) -> list[str]:
    """The lines of a reminder. They are few, because a small model copies a summary back."""
    if queue.current:
        opening = f"Your current task is still open: {some([queue.current['title']])}."
    else:
        opening = f"Tasks are still open: {some(titles(queue.ready()), 3)}."
    return [opening, next_step(queue, TOOL_NAME)]


def _answer_loose_calls(turn: Turn, messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Providers refuse a conversation that goes on past a call with no result."""
    if turn.end != len(messages):
        return []
    answered = {answer.tool_call_id for answer in turn.answers}
    return [
        Outcome("failed", "This call did not run.").to_message(call["id"], name=call["name"])
        for call in [*turn.reply.invalid_tool_calls, *turn.calls]
        if call["id"] and call["id"] not in answered
    ]
