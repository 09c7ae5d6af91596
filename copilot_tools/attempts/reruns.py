"""When a resumed graph runs a node again, first undo what that node wrote the last time.

The writes of a graph that the node has called stay, unless that has `checkpointer=False`, since
that graph goes on from its own checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from .._langgraph.nodes import event_namespace
from ..verify.worlds.recording import Recording, node_name


class Reruns(BaseCallbackHandler):
    """Hears of each node that starts. A resume keeps a node's namespace, which shows a rerun."""

    raise_error = True

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes_that_wrote()

    def before_node(self, namespace: str) -> None:
        if (node := node_name(namespace)) in self._nodes:
            if conflict := self._recording.undo_node(node):
                cause = "A step cannot run again, because that would repeat its writes."
                raise RuntimeError(f"{cause} {conflict}")
            self._nodes.discard(node)

    def before_worker(self, namespace: str) -> None:
        """A function starts again from its top. What it writes came before any graph inside it."""
        self.before_node(namespace)
        if self._nodes:
            self._recording.put_first(node_name(namespace))

    def on_chain_start(self, *args: Any, metadata: Any = None, **kwargs: Any) -> None:
        self._recording.put_first(None)
        self.before_node(event_namespace(metadata))

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """Defined so that LangChain does not render the prompt as text for `on_llm_start`."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _current.set(self if self._nodes else None)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Reruns | None] = ContextVar("reruns", default=None)
register_configure_hook(_current, inheritable=True)
