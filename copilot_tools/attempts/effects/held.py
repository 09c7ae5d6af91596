"""The calls that some work has made so far, however its nodes fail, pause and run again.

A call is like a write in nested transactions. It is taken back if the tool or the node that made it
fails or runs again. It is stored when that node ends, just before LangGraph stores the node's
result, so a resume has it exactly if the node does not run again.
"""

import asyncio
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import ParentCommand

from ..._langgraph.nodes import event_namespace, event_position, running_callback
from ..._steps import Steps, run_steps_beside, served_loop
from ...respond.outcome import Outcome, has_failed, read_outcome
from ...tasks.records import CallingNode, HeldCall
from ..store import LogStore

lock = threading.RLock()
"""Held from when a call is judged until it is added, so that parallel calls count each other."""


class _Run(NamedTuple):
    """A chain, a node or a tool that is running."""

    parent: UUID | None
    namespace: str
    node: CallingNode | None


class HeldCalls(BaseCallbackHandler):
    """Those of one run of a worker, of a tool or of a verified graph. It follows the callbacks."""

    raise_error = run_inline = ignore_llm = ignore_chat_model = True

    def __init__(self, calls: Iterable[HeldCall] = (), namespace: str = "") -> None:
        """`calls` are from before a pause or a crash. The work runs in the node `namespace`."""
        self._calls = list(calls)
        self._namespace = namespace
        self._earlier = {call["id"] for call in self._calls if call["nodes"]}
        self._has_begun_a_chain = False
        self._runs: dict[UUID, _Run] = {}
        self._made_in: dict[str, set[UUID]] = {}
        """For each call, the chains, nodes and tools around it."""
        self._broken: set[str] = set()
        """The calls under something that raised. They stand if a resume goes on from there."""
        self._with_news: set[UUID] = set()
        """The runs under which a call has been added or dropped. No other's end matters."""
        self._store: LogStore | None = None
        self._stored: dict[str, HeldCall] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self.is_closed = False
        self.refusals: list[str] = []
        self.last_refused: str | None = None
        """The name of the effect, if the latest call was refused."""
        self.mistake: Exception | None = None
        """A developer's mistake, which must end the run even if a tool catches it."""

    def keep_in(self, store: LogStore | None, *, resumes: bool) -> Steps[None]:
        """Store the calls from now on. If it `resumes`, take in what was stored before."""
        if store is None:
            return
        self._store = store
        self._loop = asyncio._get_running_loop() or served_loop.get()
        self.run_inline = False  # a write blocks, so LangChain must keep it off the loop
        calls = {call["id"]: call for call in self._calls}
        for change in (yield from store.read()) if resumes else ():
            calls |= {call["id"]: call for call in change["calls"]}
            calls = {name: call for name, call in calls.items() if name not in change["dropped"]}
        self._calls = []
        for call in calls.values():
            self._insert(call)
        self._earlier = {call["id"] for call in self._calls if call["nodes"]}
        self._stored = calls

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_store": None, "_loop": None}

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _listener.set(self)
        try:
            yield
        finally:
            _listener.reset(token)

    @property
    def calls(self) -> list[HeldCall]:
        """Those that stand so far, in the order in which they would be sent."""
        return [call for call in self._calls if call["id"] not in self._broken]

    @property
    def lasting(self) -> list[HeldCall]:
        """Those that a resume would not make again."""
        return [c for c in self._calls if (c["nodes"][-1]["ended"] if c["nodes"] else "from" in c)]

    def close(self) -> list[HeldCall]:
        """Say that the work has ended, and give the calls whose nodes all did."""
        self.is_closed = True
        whole = (call for call in self.calls if all(node["ended"] for node in call["nodes"]))
        return [{**call, "nodes": []} for call in whole]

    def add(self, call: HeldCall) -> None:
        """Add a call that the running code has made."""
        around = {}
        run_id = running_callback()
        while run_id and (run := self._runs.get(run_id)):
            around[run_id] = run.node
            run_id = run.parent
        self._made_in[call["id"]] = set(around)
        self._with_news.update(around)
        call = {**call, "nodes": [node for node in reversed(around.values()) if node]}
        # A function that runs again has yet to reach the graph that made the earlier calls.
        kept = (n for n, other in enumerate(self._calls) if other["id"] in self._earlier)
        if not self._has_begun_a_chain and (first := next(kept, None)) is not None:
            self._calls = [*self._calls[:first], call, *self._calls[first:]]
        else:
            self._insert(call)

    def replace(self, key: str, calls: Sequence[HeldCall], *, is_of_node: bool) -> None:
        """Take over the calls of accepted work inside this, in place of any that it gave before.

        Unless they are the running node's, they stand whatever becomes of that.
        """
        self._drop(call for call in self._calls if call.get("from") == key)
        for call in calls:
            (self.add if is_of_node else self._insert)({**call, "from": key, "nodes": []})

    def clear(self) -> None:
        """Drop every call, because a check has failed and the work goes on."""
        with lock:
            self._drop(self._calls)
            self._with_news.update(self._runs.copy())

    def save(self) -> Steps[None]:
        """Store what has changed among the `lasting` calls."""
        with lock:
            lasting = {call["id"]: call for call in self.lasting}
            changed = [call for name, call in lasting.items() if self._stored.get(name) != call]
            dropped = [name for name in self._stored if name not in lasting]
        if self._store and (changed or dropped):
            yield self._store.append({"calls": changed, "dropped": dropped})
            with lock:
                kept = {name: call for name, call in self._stored.items() if name not in dropped}
                self._stored = kept | {call["id"]: call for call in changed}

    def _insert(self, call: HeldCall) -> None:
        """The tool calls of one message run side by side, and are sent in the message's order."""
        later = (n for n, other in enumerate(self._calls) if _comes_before(call, other))
        index = next(later if call["nodes"] else iter(()), len(self._calls))
        self._calls = [*self._calls[:index], call, *self._calls[index:]]

    def _drop(self, calls: Iterable[HeldCall]) -> None:
        if ids := {call["id"] for call in calls}:
            self._calls = [call for call in self._calls if call["id"] not in ids]
            self._broken -= ids

    def _under(self, run_id: UUID) -> list[HeldCall]:
        return [call for call in self._calls if run_id in self._made_in.get(call["id"], ())]

    def _mark(self, namespace: str, *, ended: bool) -> None:
        def marked(call: HeldCall) -> HeldCall:
            nodes: list[CallingNode] = [
                {**node, "ended": ended} if node["namespace"] == namespace else node
                for node in call["nodes"]
            ]
            return {**call, "nodes": nodes}

        self._calls = list(map(marked, self._calls))

    def on_chain_start(
        self,
        *args: Any,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        metadata: Any = None,
        **kwargs: Any,
    ) -> None:
        self._has_begun_a_chain = True
        namespace = event_namespace(metadata)
        parent = self._runs.get(parent_run_id) if parent_run_id else None
        node: CallingNode | None = None
        if namespace not in ("", self._namespace, parent and parent.namespace):
            position = event_position(metadata, tags)
            node = {"namespace": namespace, "position": list(position or ()), "ended": False}
        self._runs[run_id] = _Run(parent_run_id, namespace, node)
        if node and self._earlier:
            with lock:
                self._resume_node(node, run_id)

    def _resume_node(self, node: CallingNode, run_id: UUID) -> None:
        for call in [call for call in self._calls if call["id"] in self._earlier]:
            if _will_be_made_again(call, node):
                self._drop([call])
            elif any(own["namespace"] == node["namespace"] for own in call["nodes"]):
                self._made_in.setdefault(call["id"], set()).add(run_id)
            else:
                continue
            self._with_news.add(run_id)
        if run_id in self._with_news:
            self._mark(node["namespace"], ended=False)

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        run = self._runs.pop(run_id, None)
        if run is None or run.node is None or run_id not in self._with_news:
            return
        with lock:
            # Something in the node has raised, and the node has gone on without it.
            self._drop(call for call in self._under(run_id) if call["id"] in self._broken)
            self._mark(run.namespace, ended=True)
        if self._store:
            run_steps_beside(self._loop, self.save)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if isinstance(error, ParentCommand):  # a handoff, which is how that node ends
            return self.on_chain_end(run_id=run_id)
        self._runs.pop(run_id, None)
        with lock:
            self._broken |= {call["id"] for call in self._under(run_id)}
        return None

    def on_tool_start(
        self,
        *args: Any,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: Any = None,
        **kwargs: Any,
    ) -> None:
        self._runs[run_id] = _Run(parent_run_id, event_namespace(metadata), None)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._runs.pop(run_id, None)
        answer = output.to_message(None) if isinstance(output, Outcome) else output
        is_failure = isinstance(answer, ToolMessage) and has_failed(answer)
        if is_failure and read_outcome(answer) != "partial":
            with lock:
                self._drop(self._under(run_id))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chain_error(error, run_id=run_id)


def _graph_of(node: CallingNode) -> str:
    return node["namespace"].rpartition("|")[0]


def _are_of_one_graph(one: CallingNode, other: CallingNode) -> bool:
    return bool(one["position"] and other["position"]) and _graph_of(one) == _graph_of(other)


def _comes_before(call: HeldCall, other: HeldCall) -> bool:
    for own, theirs in zip(call["nodes"], other["nodes"], strict=False):
        if own["namespace"] != theirs["namespace"]:
            return _are_of_one_graph(own, theirs) and own["position"] < theirs["position"]
    return False


def _will_be_made_again(call: HeldCall, starting: CallingNode) -> bool:
    """Whether the node that made it is starting again, or its graph has gone back before that."""
    if call["nodes"] and call["nodes"][-1]["namespace"] == starting["namespace"]:
        return True
    for node in call["nodes"]:
        if _are_of_one_graph(node, starting) and node["namespace"] != starting["namespace"]:
            is_same_node = node["position"] == starting["position"] and _name(node) == _name(
                starting
            )
            return is_same_node or node["position"][0] > starting["position"][0]
    return False


def _name(node: CallingNode) -> str:
    return node["namespace"].rpartition(":")[0]


_listener = ContextVar[HeldCalls | None]("held_calls", default=None)
register_configure_hook(_listener, inheritable=True)
