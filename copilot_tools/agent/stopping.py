"""When an agent stops: end its task and hand out the next, send it back, or let the run end."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from pydantic_core import to_json
from typing_extensions import TypedDict

from .._steps import Steps
from .._text import shorten
from ..attempts import stops
from ..attempts.endings import Ending
from ..attempts.history import REMINDER_NAME, Turn, all_turns_on, attempt_name, attempt_turns
from ..attempts.unsent_calls import unsent_calls
from ..respond.outcome import Outcome, read_outcome
from ..tasks.records import TaskRecord
from ..tasks.view import Queue
from .handout import Handout
from .mentions import named_values, words_of
from .modes import ToolOptions, why_not_done
from .prompt import note
from .questions import kind_of_question, only_asks
from .replies import WHEN_IT_ENDS, quote
from .stuck import STUCK_KEY
from .taking import claimed_ending

TURN_KEY = "task_turn"
_NO_WORK = "No call of a tool has shown that it was done."
_CUT_OFF = "Your last tool call was cut off and did not run. Send it again."
_AS_TEXT = "You wrote a tool call as text, so it did not run. Send it as a call."
_MAY_ASK = "If you cannot go on without the user, ask your question and stop."


class TurnCounts(TypedDict):
    """What the middleware counts during one turn."""

    done: int
    failed: int
    """With `done`, how many tasks had ended so when the turn began."""
    reminders: NotRequired[int]
    attempt: NotRequired[str]
    """The attempt that the reminders were for."""


def counts_at_start(queue: Queue) -> TurnCounts:
    return {"done": len(queue.having("done")), "failed": len(queue.having("failed"))}


class Stop:
    """An agent that has stopped. It is sent back at most `max_reminders` times for one task."""

    def __init__(self, state: Mapping[str, Any], options: ToolOptions, max_reminders: int) -> None:
        self._state = state
        self._messages = state["messages"]
        self._checker = options.checker
        self._max_reminders = max_reminders
        self._handout = Handout(state, options)
        self._turns = attempt_turns(self._messages)
        self._reply = self._turns[0].reply if self._turns else AIMessage("")
        self._answers = _answer_loose_calls(self._turns[0], self._messages) if self._turns else []
        self._counts: TurnCounts = state.get(TURN_KEY) or counts_at_start(self._queue)
        # A worker has no user to ask.
        can_ask = not self._queue.assigned and not self._reply.invalid_tool_calls
        self._question = kind_of_question(self._reply.text) if can_ask else None

    @property
    def _queue(self) -> Queue:
        return self._handout.queue

    def update(self) -> Steps[dict[str, Any]]:
        """The state update, which jumps to the model if there is more to do."""
        yield from self._handout.undo_cancelled()
        rest = yield from self._decide()
        if not rest.get("messages"):
            rest.pop("messages", None)
        return self._handout.update() | rest

    def _decide(self) -> Steps[dict[str, Any]]:
        task = self._queue.current
        own = attempt_turns(self._messages, task) if task else []
        was_asked = any(stops.is_by_model(turn.reply) for turn in own)
        veto = stops.veto_ending(own)
        veto = veto if veto and veto.kind == "stopped" else None
        if task and (stuck := self._messages[-1].response_metadata.get(STUCK_KEY)):
            yield from self._handout.end(task, veto or Ending("stopped", stuck))
            return (yield from self._hand_out_or_close())
        is_imposed, ending = _why_it_stopped(self._state, self._turns)
        if is_imposed:
            return (yield from self._yield_to(veto or ending, task if was_asked else None))
        if task and veto:
            yield from self._handout.end(task, veto)
        elif task and (sent_back := (yield from self._judge(task, own))) is not None:
            return sent_back
        elif not task and self._reply.invalid_tool_calls and self._may_remind(None):
            return self._remind(None, _CUT_OFF)
        return (yield from self._hand_out_or_close())

    def _yield_to(self, ending: Ending | None, task: TaskRecord | None) -> Steps[dict[str, Any]]:
        """End the run, as something other than the model has. `task` is set if it was worked on."""
        # A pool of workers counts its own attempts.
        if task and ending and (ending.kind == "stopped" or not self._queue.assigned):
            yield from self._handout.end(task, ending)
        update: dict[str, Any] = {"messages": self._answers}
        if self._queue.open_tasks() and not self._queue.assigned:
            update |= self._without_structured_response()
            # A guardrail's words and a `return_direct` tool's result are the developer's own.
            if ending and not (ending.text or "").startswith(stops.GUARDRAIL):
                is_notice = ending.kind != "stopped"
                yield from self._handout.end_turn(was_asked=task is not None)
                said = self._reply.text if is_notice else ending.text
                return update | {"messages": [*self._answers, self._summary(said)]}
        yield from self._handout.end_turn(was_asked=task is not None)
        return update

    def _judge(self, task: TaskRecord, own: Sequence[Turn]) -> Steps[dict[str, Any] | None]:
        """End the task as the model's last reply warrants, or else give the update to go on."""
        if self._question == "offer" and self._may_remind(task, at_most=1):
            return self._remind(task, _MAY_ASK)
        if self._question:
            return None
        problem = self._what_went_wrong(own)
        ending = claimed_ending(task, self._result(), self._messages, self._checker)
        is_interrupted = len(own) < len(all_turns_on(self._messages, task))
        is_checked = self._checker.applies_to(task)
        has_worked = _has_worked(task, own, must_name_it=is_interrupted and not is_checked)
        if not has_worked and not ending.doubt:
            ending = ending._replace(doubt=_NO_WORK)
        has_called = any(turn.work for turn in own)
        can_tell = has_worked or (has_called and ending.doubt != _NO_WORK)
        if problem or not (can_tell or (is_checked and (has_called or not is_interrupted))):
            if self._may_remind(task):
                return self._remind(task, problem, _MAY_ASK if is_interrupted else None)
            if not self._queue.assigned:  # a pool of workers counts its own attempts
                said = shorten(self._reply.text, 500)
                reason = f"The model stopped. {problem or _NO_WORK}" + f" It said: {said}" * bool(
                    said
                )
                yield from self._handout.end(task, Ending("stopped", reason))
            return None
        if ending.doubt and not is_checked:  # to send it back would invite a second call
            ending = Ending("stopped", ending.doubt)
        ended = yield from self._handout.end(task, ending)
        if ended["status"] != "current":
            return None
        advice = f"{why_not_done(ended, self._checker)}\nPut that right, or call mark_failed."
        is_new = attempt_name(ended) != attempt_name(task)
        return self._to_model() if is_new else self._to_model(note(advice))

    def _what_went_wrong(self, own: Sequence[Turn]) -> str | None:
        """Why the last reply is no whole answer, if it is not."""
        if self._reply.invalid_tool_calls:
            return _CUT_OFF
        if unsent_calls(own):
            return _AS_TEXT
        ending = stops.reply_ending(self._reply)
        return ending.text if ending else None

    def _result(self) -> str | None:
        if (structured := self._state.get("structured_response")) is not None:
            return to_json(structured, fallback=str).decode()
        return self._reply.text or None

    def _reminders_sent(self, task: TaskRecord | None) -> int:
        is_same = self._counts.get("attempt") == (attempt_name(task) if task else "")
        return self._counts.get("reminders", 0) if is_same else 0

    def _may_remind(self, task: TaskRecord | None, at_most: int | None = None) -> bool:
        return self._reminders_sent(task) < min(self._max_reminders, at_most or self._max_reminders)

    def _remind(self, task: TaskRecord | None, *advice: str | None) -> dict[str, Any]:
        # The lines are few, because a small model copies a summary back.
        lines = [f"{quote(task)} is still open. {WHEN_IT_ENDS}" if task else None, *advice]
        counts = {
            "reminders": self._reminders_sent(task) + 1,
            "attempt": attempt_name(task) if task else "",
        }
        reminder = note("\n".join(filter(None, lines)))
        return self._to_model(reminder) | {TURN_KEY: {**self._counts, **counts}}

    def _to_model(self, *messages: AnyMessage) -> dict[str, Any]:
        update = {"messages": [*self._answers, *messages], "jump_to": "model"}
        return update | self._without_structured_response()

    def _without_structured_response(self) -> dict[str, Any]:
        has_one = self._state.get("structured_response") is not None
        return {"structured_response": None} if has_one else {}

    def _hand_out_or_close(self) -> Steps[dict[str, Any]]:
        is_waiting = self._question == "question" or (self._question and self._queue.current)
        if not is_waiting and (yield from self._handout.take_next()):
            return self._to_model()
        queue = self._queue
        # A reply that was made for one task knows nothing of how that task, or any other, ended.
        is_partial = bool(self._turns and self._turns[0].attempt) and not queue.assigned
        has_failed = is_partial and len(queue.having("failed")) > self._counts["failed"]
        has_several = len(queue.having("done")) > self._counts["done"] + 1
        is_open = queue.current or (queue.open_tasks() and not queue.assigned)
        is_cut_off = bool(self._reply.invalid_tool_calls)
        update: dict[str, Any] = {}
        if is_open or has_failed or is_cut_off or queue.resent():
            update = self._without_structured_response()
            is_all_own_done = not (queue.current or queue.ready() or queue.blocked() or has_failed)
            said = self._reply.text if self._question or is_all_own_done else None
            if has_failed or queue.resent() or not (self._question and only_asks(self._reply.text)):
                update["messages"] = [*self._answers, self._summary(said)]
        elif is_partial and has_several and self._without_structured_response():
            return self._to_model(note("All tasks are done. Give your answer for them all."))
        yield from self._handout.end_turn(was_asked=True)
        return update

    def _summary(self, said: str | None) -> AIMessage:
        """The closing message, which says what is not done, and then what the model had to say."""
        queue = self._queue
        if queue.open_tasks():
            headline = "The run ended with tasks still open."
        elif self._reply.invalid_tool_calls and not self._turns[0].attempt:
            headline = "The run ended on a tool call that was cut off and did not run."
        else:
            headline = "The run ended with tasks that are not done."
        text = f"{headline}\n{queue.summary()}"
        return AIMessage(f"{text}\n\n{said}" if said else text, name=REMINDER_NAME)


def _has_worked(task: TaskRecord, turns: Sequence[Turn], *, must_name_it: bool) -> bool:
    """Whether a call has succeeded. After the user has spoken, it may be about something else."""
    title = words_of(task["title"])
    for turn in turns:
        answers = {answer.tool_call_id: answer for answer in turn.answers}
        for call in (call for call in turn.calls if call["name"] in turn.work):
            answer = answers.get(call["id"] or "")
            if answer and read_outcome(answer) == "requested":
                return False
            has_succeeded = answer is not None and answer.status == "success"
            if has_succeeded and (not must_name_it or named_values(call, title)):
                return True
    return False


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
