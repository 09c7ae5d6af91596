"""Notice what an agent's messages do not show: a jump to the end, and a model call that failed."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from .._state import last_words
from .._text import shorten
from ..agent import stops
from ..queue.transitions import Ending


class Observer(BaseCallbackHandler):
    """Remembers whether the last thing that happened to a model in this attempt was a stop."""

    run_inline = True

    def __init__(self) -> None:
        self.ending: Ending | None = None
        self.text: str | None = None
        """What was said at that stop, by which it is known if a worker returns only the text."""

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """Defined so that LangChain does not render the prompt as text for `on_llm_start`."""

    def on_llm_end(self, response: LLMResult, **kwargs: Any) -> None:
        first = next((each for group in response.generations for each in group), None)
        reply = getattr(first, "message", None)
        self.ending = stops.reply_ending(reply) if isinstance(reply, AIMessage) else None
        self.text = first.text if first else None

    def on_llm_error(self, error: BaseException, **kwargs: Any) -> None:
        ending = stops.error_ending(error)
        self.ending = ending if ending.kind == "stopped" else ending._replace(kind="cut_short")
        self.text = None

    def on_chain_end(self, outputs: Any, **kwargs: Any) -> None:
        update = outputs.update if isinstance(outputs, Command) else outputs
        if isinstance(update, Mapping) and update.get("jump_to") == "end":
            self.text = last_words(update.get("messages")) or ""
            reason = f"{stops.GUARDRAIL} {shorten(self.text, 500)}".strip()
            self.ending = stops.notice_ending(self.text) or Ending("stopped", reason)


# LangChain adds the handler in this variable to every call, also inside a worker's own function.
current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)
register_configure_hook(current_observer, inheritable=True)
