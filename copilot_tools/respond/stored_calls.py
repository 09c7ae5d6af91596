"""Keep apart the workflow calls of one node, which all start again each time that it resumes."""

from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.errors import GraphInterrupt

from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.interrupts import earlier_pause, is_answered
from .._langgraph.nodes import as_numbered_subgraph, is_nested, step_memory
from .._steps import Steps, is_async, method, wait
from .consent import may_be_for


@dataclass
class _Calls:
    """Those that one run of a node has made."""

    repeats: defaultdict[str, "count[int]"] = field(default_factory=lambda: defaultdict(count))
    ended: list[Future[None]] = field(default_factory=list)
    pause: GraphInterrupt | None = None


def invoke_as_own_run(
    graph: Any, start: dict[str, Any], config: RunnableConfig, call: list[Any], **options: Any
) -> Steps[Any]:
    """Invoke `graph` so that a resumed node finds this `call`, a tool's name and id, as it was.

    LangGraph would match the stored runs to the calls by the order in which they start.
    """
    node = ensure_config()
    if not is_nested(node) or not checkpointer_of(node):
        return (yield method(graph, "invoke", start, config, **options))
    calls: _Calls = step_memory().setdefault(__name__, _Calls())
    if calls.pause and (yield is_async()):
        raise calls.pause  # the graph has stopped, and would not store what this call did
    calls.ended.append(ended := Future[None]())
    ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
    try:
        name = ascii([call, sorted(start["prevPayload"].items())])
        number = int(sha256(f"{name} {next(calls.repeats[name])}".encode()).hexdigest()[:15], 16)
        # A node shows one pause at a time, and an answer without an id is for that one.
        pause = (yield from earlier_pause(node)) if is_answered() else None
        is_for_another = pause and not may_be_for(pause[0], graph, call[0], start["prevPayload"])
        own = as_numbered_subgraph(node, number, hides_answer=bool(is_for_another))
        return (yield method(graph, "invoke", start, config | own, **options))
    except GraphInterrupt as interrupt:
        calls.pause = interrupt
        ended.set_result(None)
        for other in calls.ended:  # one that was left running would be sent again on resume
            yield wait(other)
        raise
    finally:
        if not ended.done():
            ended.set_result(None)
