"""Notice what a worker's return value may not show, such as a guardrail's jump or a rejection."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from .._langgraph.nodes import event_namespace
from .._state import last_words
from .._text import shorten
from ..tasks.records import TaskRecord, as_items, is_record
from . import stops
from .calls import CallLog, GivenUp
from .endings import Ending
from .model_calls import was_first_act


class ReplyCutOff(Exception):
    """A model's reply ended early. A client closes half-sent arguments, so none may be used."""


@dataclass
class Seen:
    """What the callbacks have shown of one run of a worker. It can cross to another process."""

    record: TaskRecord | None = None
    """The task as the worker's own tool last wrote it."""
    rejection: str | None = None
    stop: Ending | None = None
    """Set while the last thing that happened to a model is a stop."""
    said_at_stop: str | None = None
    """What was said then, by which the stop is known if a worker returns only the text."""
    model_error: BaseException | None = None
    missed_the_end: bool = False
    """Whether an agent had ended in a process that died, so that no stop of it has been seen."""
    tokens: list[tuple[int, int]] = field(default_factory=list)
    """The input and output tokens of each call of a model."""
    tools: set[str] = field(default_factory=set)
    """The names of the tools that its models were offered."""

    @property
    def is_marked(self) -> bool:
        """Whether the worker's own tool has marked its task as done."""
        return self.record is not None and self.record["status"] == "done"


class Observer(BaseCallbackHandler):
    """Follows one run of a worker through LangChain's callbacks."""

    run_inline = raise_error = True

    def __init__(self, task_key: str, calls: CallLog) -> None:
        self._task_key = task_key
        self._nodes: dict[UUID, str] = {}
        self._model_errors: list[tuple[BaseException, str]] = []
        self._must_signal: set[UUID] = set()
        self._streamed: set[UUID] = set()
        self._cut_off_calls: set[str | None] = set()
        self.calls = calls
        self.seen = Seen()

    def on_chat_model_start(
        self, serialized: Any, *args: Any, run_id: UUID, metadata: Any = None, **kwargs: Any
    ) -> None:
        if self.calls.is_closed:
            raise GivenUp
        self._nodes[run_id] = event_namespace(metadata)
        if (serialized or {}).get("kwargs", {}).get("require_finish_signal") is not False:
            self._must_signal.add(run_id)
        for tool in (kwargs.get("invocation_params") or {}).get("tools") or ():
            schema = tool.get("function", tool) if isinstance(tool, Mapping) else None
            if isinstance(schema, Mapping) and "name" in schema:
                self.seen.tools.add(schema["name"])

    def on_llm_new_token(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        self._streamed.add(run_id)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        first = next((each for group in response.generations for each in group), None)
        reply = getattr(first, "message", None)
        self.seen.stop = None
        if not first or not isinstance(reply, AIMessage):
            return
        if usage := reply.usage_metadata:
            self.seen.tokens.append((usage["input_tokens"], usage["output_tokens"]))
        if run_id in self._streamed & self._must_signal and stops.lacks_finish_signal(reply):
            self._break_off(stops.NO_FINISH_SIGNAL, run_id)
        if stops.is_blank(reply):
            self._break_off(stops.BLANK_REPLY, run_id)
        self.seen.stop = stops.reply_ending(reply)
        self.seen.said_at_stop = first.text
        self._cut_off_calls = {call["id"] for call in reply.tool_calls if self.seen.stop}

    def _break_off(self, reason: str, run_id: UUID) -> NoReturn:
        """Make the call raise, so that an agent can go on from it."""
        error = ReplyCutOff(reason)
        self.on_llm_error(error, run_id=run_id)
        raise error

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self.seen.stop = stops.error_ending(error)
        self.seen.said_at_stop = None
        self.seen.model_error = error
        self._model_errors.append((error, self._nodes.get(run_id, "")))

    def on_worker_error(self, error: BaseException) -> None:
        """Note if this is a model's error. After fallbacks it is the first, and not the last."""
        for model_error, node in self._model_errors:
            if error is model_error:
                self.seen.model_error = error
                if was_first_act(error):
                    self.calls.clear_node(node)

    def on_tool_start(self, *args: Any, tool_call_id: str | None = None, **kwargs: Any) -> None:
        if tool_call_id and tool_call_id in self._cut_off_calls:
            raise ReplyCutOff("The model's reply was cut off, so its tool calls were not run.")

    def on_tool_end(self, output: Any, **kwargs: Any) -> None:
        if isinstance(output, Command) and isinstance(output.update, Mapping):
            for record in filter(is_record, as_items(output.update.get("tasks"))):
                if record.get("idempotency_key") == self._task_key:
                    self.seen.record = record

    def on_chain_end(self, outputs: Any, **kwargs: Any) -> None:
        update = outputs.update if isinstance(outputs, Command) else outputs
        if not isinstance(update, dict):
            return
        messages = as_items(update.get("messages"))
        # A node's own update starts with a reply or a result. A whole conversation does not.
        if messages and isinstance(messages[0], AIMessage | ToolMessage):
            for message in messages:
                if isinstance(message, ToolMessage) and stops.is_veto(message):
                    self.seen.rejection = shorten(message.text, 500)
        if isinstance(jump := update.get("jump_to"), str) and jump == "end":
            said = self.seen.said_at_stop = last_words(update.get("messages")) or ""
            reason = f"{stops.GUARDRAIL} {shorten(said, 500)}".strip()
            self.seen.stop = stops.notice_ending(said) or Ending("stopped", reason)


# LangChain adds the handlers in these variables to every call, also inside a worker's own function.
# The observer comes first, so that a call which it stops is not logged.
current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)
current_calls: ContextVar[CallLog | None] = ContextVar("current_calls", default=None)
register_configure_hook(current_observer, inheritable=True)
register_configure_hook(current_calls, inheritable=True)
