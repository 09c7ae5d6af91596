"""Log each tool and each node of the user's own that a worker starts, before it runs."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from .._errors import SetupError
from .._langgraph.errors import is_bad_tool_input
from .._langgraph.nodes import event_namespace
from .._steps import Steps, run_steps_beside
from .._text import some
from ..tasks.context import without_ids
from .history import is_bookkeeping
from .log import NOT_REPEATABLE, Entry, Event, Repeatable, entry


class GivenUp(BaseException):
    """Ends a worker that may start nothing more. Its own handlers of errors must not catch it."""


class CallLog(BaseCallbackHandler):
    """The calls of one run of a worker that are not known to be repeatable."""

    raise_error = run_inline = ignore_llm = ignore_chat_model = True

    def __init__(self, repeatable: Repeatable, nodes: Collection[str], namespace: str) -> None:
        self._repeatable = repeatable
        self._user_nodes = nodes
        self._namespace = namespace
        self._store: Callable[[Entry], Steps[None]] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._node_calls: dict[str, str] = {}
        self.entries: list[Entry] = []
        self.is_closed = False
        """Once this is set, the worker can start no further tool, node or call of a model."""

    def store_with(self, store: Callable[[Entry], Steps[None]]) -> None:
        """Store each call before it runs. That blocks, so LangChain must keep it off the loop."""
        self._store = store
        self._loop = asyncio._get_running_loop()
        self.run_inline = False

    @property
    def ignore_chain(self) -> bool:
        return not self._user_nodes

    def on_chain_start(self, *args: Any, run_id: UUID, metadata: Any = None, **kwargs: Any) -> None:
        node = self._node_of(metadata)
        if without_ids(node) in self._user_nodes and node not in self._node_calls:
            self._node_calls[node] = run_id.hex
            self._start(without_ids(node).rpartition("|")[2], run_id, node)

    def on_tool_start(
        self, serialized: Any, *args: Any, run_id: UUID, metadata: Any = None, **kwargs: Any
    ) -> None:
        if not is_bookkeeping(serialized["name"], metadata):
            self._start(serialized["name"], run_id, self._node_of(metadata))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if is_bad_tool_input(error):
            self.entries.append(entry(Event.CLEARED, id=run_id.hex))

    def clear_node(self, namespace: str) -> None:
        """Say that the user's node with this namespace has done nothing but call a model."""
        if call_id := self._node_calls.get(namespace.removeprefix(f"{self._namespace}|")):
            self.entries.append(entry(Event.CLEARED, id=call_id))

    def _node_of(self, metadata: Any) -> str:
        return event_namespace(metadata).removeprefix(f"{self._namespace}|")

    def _start(self, name: str, run_id: UUID, node: str) -> None:
        call = entry(Event.CALLED, id=run_id.hex, name=name, node=node)
        is_logged = not self._repeatable.covers(name)
        if is_logged and self._repeatable.is_required:
            raise GivenUp from SetupError(NOT_REPEATABLE.format(some([name])))
        if is_logged:
            self.entries.append(call)
        # Only now, so that whoever closes the log and then reads it has every call that ran.
        if self.is_closed:
            raise GivenUp
        # A sync call on the loop is made by a node or a tool, whose own start has been stored.
        is_on_loop = self._loop is not None and self._loop is asyncio._get_running_loop()
        if is_logged and self._store and not is_on_loop:
            try:
                run_steps_beside(self._loop, partial(self._store, call))
            except Exception as error:
                self.entries.append(entry(Event.CLEARED, id=call["id"]))
                raise GivenUp from error
