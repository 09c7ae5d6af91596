"""What a node or tool can learn from the run that it is in, and tell it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.config import get_stream_writer

from .._compat import node_namespace
from ..verify.encoding import encode
from .records import TaskRecord, digest

_VARIES_BETWEEN_RUNS = {"messages", "tasks", "verification", "verification_start"}


def branch(config: RunnableConfig) -> str:
    """A name for this branch of the run. Parallel subgraphs differ in it, and a resume keeps it."""
    enclosing, _, node = node_namespace(config).rpartition("|")
    return f"{enclosing}|{node.partition(':')[0]}"


def origin(values: Mapping[str, Any], config: RunnableConfig) -> str:
    """Where new tasks come from, without the run's own ids, so that task ids are repeatable."""
    messages = reversed(values.get("messages") or [])
    request = next((m.content for m in messages if isinstance(m, HumanMessage)), None)
    # The branches of one fan-out have the same names, and differ in what they were given.
    given = []
    for key in sorted(values.keys() - _VARIES_BETWEEN_RUNS):
        with suppress(TypeError, ValueError):  # not data, such as a client or a cycle
            given.append(digest(key, encode(values[key])))
    return digest(re.sub(r":[^|]*", "", node_namespace(config)), request, given)


def idempotency_key(task: TaskRecord) -> str:
    """A key that is the same on every attempt at this task in this thread."""
    thread = ensure_config().get("configurable", {}).get("thread_id")
    return task.get("idempotency_key") or digest(thread, task["id"]) + digest(task["id"], thread)


def announce(tasks: Iterable[TaskRecord], event: str | None = None) -> None:
    """Put progress on the custom stream. By default the event follows from the record."""
    try:
        write = get_stream_writer()
    except (RuntimeError, KeyError):  # called outside a graph
        return
    for task in tasks:
        if task["status"] in ("done", "failed"):
            happened: str = task["status"]
        elif task["attempts"]:
            happened = "retry"
        else:
            happened = "started" if task["status"] == "current" else "added"
        fields = {"id": task["id"], "title": task["title"], "result": task["result"]}
        write({"type": "task", "event": event or happened, **fields})
