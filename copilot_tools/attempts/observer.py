"""Notice what a worker's return value may not show, such as a guardrail's jump or a rejection."""

import asyncio
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from .._state import last_words
from .._text import shorten
from ..agent.tool import TASK_TOOL_MARK
from ..tasks.records import TaskRecord, as_items, is_record
from ..tasks.transitions import Ending
from . import stops
from .doubts import is_response_under_way, is_under_way


class GivenUp(BaseException):
    """Ends a worker that has run out of time. Its own handlers of errors must not catch it."""


class Observer(BaseCallbackHandler):
    """Follows one attempt through LangChain's callbacks."""

    run_inline = True

    def __init__(self, task_key: str, *, has_work_under_way: bool = False) -> None:
        self.task_key = task_key
        self.record: TaskRecord | None = None
        """The task as the worker's own tool last wrote it."""
        self.rejection: str | None = None
        self.model_error: BaseException | None = None
        self.ending: Ending | None = None
        """Set while the last thing that happened to a model is a stop."""
        self.text: str | None = None
        """What was said at that stop, by which it is known if a worker returns only the text."""
        self.tokens: list[tuple[int, int]] = []
        """The input and output tokens of each call of a model."""
        self.tools: set[str] = set()
        """The names of the tools that its models were offered."""
        self.has_run_tools = False
        self.has_work_under_way = has_work_under_way
        """Whether a tool has said that its action was requested or partly done."""
        self.task: asyncio.Task[Any] | None = None
        """The asyncio task that runs the worker, if one does."""
        self.is_given_up = False
        """Once this is set, the worker can start no further call of a model or a tool."""
        self.is_late = False
        """Whether a tool ran to its end after that."""

    def on_chat_model_start(self, *args: Any, invocation_params: Any = None, **kwargs: Any) -> None:
        if self.is_given_up:
            raise GivenUp
        for tool in (invocation_params or {}).get("tools") or ():
            schema = tool.get("function", tool) if isinstance(tool, Mapping) else None
            if isinstance(schema, Mapping) and "name" in schema:
                self.tools.add(schema["name"])

    def on_tool_start(self, *args: Any, metadata: Any = None, **kwargs: Any) -> None:
        if self.is_given_up:
            raise GivenUp
        self.has_run_tools |= TASK_TOOL_MARK not in (metadata or {})

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        first = next((each for group in response.generations for each in group), None)
        reply = getattr(first, "message", None)
        if usage := getattr(reply, "usage_metadata", None):
            self.tokens.append((usage["input_tokens"], usage["output_tokens"]))
        self.ending = stops.reply_ending(reply) if isinstance(reply, AIMessage) else None
        self.text = first.text if first else None

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        ending = stops.error_ending(error)
        self.ending = ending if ending.kind == "stopped" else ending._replace(kind="cut_short")
        self.text = None
        self.model_error = error

    def on_tool_end(self, output: Any, **kwargs: Any) -> None:
        self.is_late = self.is_given_up
        self.has_work_under_way |= is_under_way(output)
        if isinstance(output, Command) and isinstance(output.update, Mapping):
            self.has_work_under_way |= any(
                map(is_under_way, as_items(output.update.get("messages")))
            )
            for record in filter(is_record, as_items(output.update.get("tasks"))):
                if record.get("idempotency_key") == self.task_key:
                    self.record = record

    def on_chain_end(self, outputs: Any, **kwargs: Any) -> None:
        update = outputs.update if isinstance(outputs, Command) else outputs
        if not isinstance(update, Mapping):
            return
        # A workflow's later step or its verification can fail after its Response has been made.
        self.has_work_under_way |= is_response_under_way(update.get("response"))
        messages = as_items(update.get("messages"))
        # A node's own update starts with a reply or a result. A whole conversation does not.
        for message in (
            messages if messages and isinstance(messages[0], AIMessage | ToolMessage) else ()
        ):
            if isinstance(message, ToolMessage) and stops.is_veto(message):
                self.rejection = shorten(message.text, 500)
        if update.get("jump_to") == "end":
            self.text = last_words(update.get("messages")) or ""
            reason = f"{stops.GUARDRAIL} {shorten(self.text, 500)}".strip()
            self.ending = stops.notice_ending(self.text) or Ending("stopped", reason)


# LangChain adds the handler in this variable to every call, also inside a worker's own function.
current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)
register_configure_hook(current_observer, inheritable=True)
