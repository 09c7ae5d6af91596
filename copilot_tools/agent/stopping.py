"""When an agent stops: end its task and hand out the next, send it back, or let the run end."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NotRequired

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.runnables import ensure_config
from pydantic_core import to_json, to_jsonable_python
from typing_extensions import TypedDict

from .._langgraph.checkpoints import checkpointer_of
from .._steps import Steps
from .._text import shorten
from ..attempts import stops
from ..attempts.doubts import doubt_in
from ..attempts.endings import Ending
from ..attempts.history import REMINDER_NAME, Turn, all_turns_on, attempt_name, attempt_turns
from ..attempts.results import reported_failure
from ..attempts.unsent_calls import unsent_calls
from ..respond.outcome import Outcome
from ..tasks.records import TaskRecord
from ..tasks.view import Queue
from .evidence import has_worked
from .handout import Handout
from .modes import ToolOptions, why_not_done
from .prompt import note
from .questions import QUESTION_KEY, kind_of_question, only_asks, texts_in
from .replies import WHEN_IT_ENDS, if_called_off, quote
from .stuck import STUCK_KEY
from .taking import claimed_ending

TURN_KEY = "task_turn"
_NO_WORK = "No call of a tool has shown that it was done."
_CUT_OFF = "Your last tool call was cut off and did not run. Send it again."
_AS_TEXT = "You wrote a tool call as text, so it did not run. Send it as a call."
_PUT_RIGHT = "Put that right, or call mark_failed."
_NO_USER = "Nobody is there to answer a question."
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
        self._structured = to_jsonable_python(state.get("structured_response"), fallback=str)
        self._said = texts_in(self._structured) or self._reply.text
        can_ask = not self._queue.assigned and not self._reply.invalid_tool_calls
        self._question = kind_of_question(self._said) if can_ask else None

    @property
    def _queue(self) -> Queue:
        return self._handout.queue

    def update(self) -> Steps[dict[str, Any]]:
        """The state update, which jumps to the model if there is more to do."""
        yield from self._handout.undo_cancelled()
        rest = yield from self._decide()
        self._handout.note_waiting_calls()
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
        if self._question and self._would_strand_others(own):
            self._question = None
        if self._question == "offer" and self._may_remind(task, at_most=1):
            return self._remind(task, _MAY_ASK)
        if self._question:
            return None
        is_interrupted = len(own) < len(all_turns_on(self._messages, task))
        called_off = if_called_off(task) if is_interrupted else None
        ending = self._claim(task, own, is_interrupted=is_interrupted)
        problem = self._what_went_wrong(own)
        if problem or ending is None:
            if self._may_remind(task):
                return self._remind(task, problem, called_off, called_off and _MAY_ASK)
            if not self._queue.assigned:  # a pool of workers counts its own attempts
                said = f" It said: {shorten(self._said, 500)}" if self._said else ""
                reason = f"The model stopped. {problem or _NO_WORK}{said}"
                yield from self._handout.end(task, Ending("stopped", reason))
            return None
        ended = yield from self._handout.end(task, ending)
        if ended["status"] != "current":
            return None
        if attempt_name(ended) != attempt_name(task):  # it was undone, and is handed out anew
            return self._to_model()
        lines = [why_not_done(ended, self._checker), called_off, _PUT_RIGHT]
        return self._to_model(note("\n".join(filter(None, lines))))

    def _would_strand_others(self, own: Sequence[Turn]) -> bool:
        """Whether a failed call would hold up the other tasks, in a run that has no next turn."""
        has_next_turn = checkpointer_of(ensure_config()) is not None
        return not has_next_turn and bool(self._queue.ready()) and doubt_in(own) is not None

    def _claim(
        self, task: TaskRecord, own: Sequence[Turn], *, is_interrupted: bool
    ) -> Ending | None:
        """The ending that an answer without `mark_done` stands for, or `None` if it is unclear."""
        ending = claimed_ending(task, self._result(), self._messages, self._checker)
        has_called = any(turn.work for turn in own)
        if self._checker.applies_to(task):
            if is_interrupted and not has_called:
                return None
            # Rules alone pass when nothing was done.
            is_shown = task.get("changes") or has_worked(task, own, must_name_it=False)
            return ending if is_shown else ending._replace(doubt=ending.doubt or _NO_WORK)
        if ending.doubt:  # to send it back would invite a second call
            return Ending("stopped", ending.doubt) if has_called else None
        # Work from before an answer that was not accepted does not vouch for this one.
        latest = [*own[:1], *takewhile(lambda turn: turn.calls, own[1:])]
        is_shown = self._result() and has_worked(task, latest, must_name_it=is_interrupted)
        return ending if is_shown else None

    def _what_went_wrong(self, own: Sequence[Turn]) -> str | None:
        """Why the last reply is no whole answer, if it is not."""
        if self._reply.invalid_tool_calls:
            return _CUT_OFF
        if unsent_calls(own):
            return _AS_TEXT
        if self._queue.assigned and kind_of_question(self._said):
            return _NO_USER
        ending = stops.reply_ending(self._reply)
        if isinstance(self._structured, dict):
            ending = ending or reported_failure(self._structured)
        return ending.text if ending else None

    def _result(self) -> str | None:
        if self._structured is not None:
            return to_json(self._structured).decode()
        return self._reply.text.strip() or None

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
            said: str | None = self._reply.text if is_all_own_done else None
            said = self._said if self._question else said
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
        facts = {QUESTION_KEY: self._question} if self._question else {}
        text = f"{text}\n\n{said}" if said else text
        return AIMessage(text, name=REMINDER_NAME, response_metadata=facts)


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
