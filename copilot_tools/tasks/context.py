"""What a node or tool can learn from the run that it is in, and tell it."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.config import get_stream_writer

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of, is_pruned, keeps_no_history, stored_at
from .._langgraph.nodes import is_subagent, node_namespace, running_tool_call
from .._steps import Steps
from ..verify.expect.encoding import encode
from ..verify.report.redaction import Redactor
from ..verify.report.result import Report, VerificationError
from ..verify.spec import Spec
from ..verify.worlds.base import World
from ..verify.worlds.folders.digests import without_side_effect_texts
from .records import FINISHED, TaskRecord, digest

_VARIES_BETWEEN_RUNS = {"messages", "tasks", "verification", "verification_start"}


class EnclosingAttempt(NamedTuple):
    """The attempt that code is running in."""

    namespace: str
    key: str
    """The idempotency key of its task."""
    key_from: str | None = None
    """The task's field of that name, which a queue inside the attempt takes over."""


# Each node runs in a copy of the context, so these need no reset.
enclosing_attempt = ContextVar[EnclosingAttempt | None]("enclosing_attempt", default=None)
run_redactor: ContextVar[Redactor | None] = ContextVar("run_redactor", default=None)
watched_worlds = ContextVar("watched_worlds", default=frozenset[str]())
"""The ids of the worlds for which a verification or a task's check around this code answers."""
running_task = ContextVar[TaskRecord | None]("running_task", default=None)
"""The task for which a worker, a tool under the middleware or an effect is running."""
senders = ContextVar[tuple[set[str], ...]]("senders", default=())
"""For each verified run around this code: the keys of the tasks that have begun to send calls."""


def note_sender(key: str) -> None:
    for keys in senders.get():
        keys.add(key)


def note_watched(world: World | None) -> None:
    """Say that all changes to this world by the code in this node will be checked."""
    if world is not None:
        watched_worlds.set(watched_worlds.get() | {world._id()})


def storable(report: Report) -> Report:
    """The report as the state may hold it. No checkpoint gets a file that was to stay as it is."""
    is_stored = checkpointer_of(ensure_config()) is not None
    return without_side_effect_texts(report) if report.is_of_folder and is_stored else report


def verification_error(report: Report, tasks: Iterable[TaskRecord] = ()) -> VerificationError:
    """The error for a failed report. Inside a tool, its message may be given to a model."""
    error = VerificationError(report, tasks=tasks)
    if running_tool_call():
        error.args = (report.to_prompt(),)
    return error


def redactor_for(spec: Spec) -> Redactor:
    """A redactor with the spec's patterns, and those of any verified run around this code."""
    return Redactor(spec.redacted, run_redactor.get())


def without_ids(namespace: str) -> str:
    """The names of the nodes in a namespace."""
    return re.sub(r":[^|]*", "", namespace)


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
    return digest(without_ids(node_namespace(config)), request, given)


def subagent(config: RunnableConfig) -> str | None:
    """A name for the run of a subagent that this is in, unless a worker began inside that run."""
    if not is_subagent(config):
        return None
    namespace = node_namespace(config).rpartition("|")[0]
    attempt = enclosing_attempt.get()
    inside = namespace.removeprefix(attempt.namespace if attempt else "")
    call = re.match(r".*\btools:[^|]*", inside)
    return digest(call[0]) if call else None


def refuse_shallow(checkpointer: Any) -> None:
    """Raise for a checkpointer that would silently lose tasks."""
    if keeps_no_history(checkpointer):
        raise SetupError(
            f"{type(checkpointer).__name__} keeps only the latest checkpoint, and the queue and a "
            "run's start are rebuilt from earlier ones. Use one such as PostgresSaver."
        )


def announce(tasks: Iterable[TaskRecord], event: str | None = None) -> None:
    """Put progress on the custom stream. By default the event follows from the record."""
    try:
        write = get_stream_writer()
    except (RuntimeError, KeyError):  # called outside a graph
        return
    for task in (task for task in tasks if "resent" not in task):
        if task["status"] == "pending" and task["revision"] and not event:
            continue  # it was put back, or given other fields
        if task["status"] in FINISHED:
            happened: str = task["status"]
        elif task["attempts"]:
            happened = "retry"
        else:
            happened = "started" if task["status"] == "current" else "added"
        fields = {"id": task["id"], "title": task["title"], "result": task["result"]}
        write({"type": "task", "event": event or happened, **fields})


def refuse_pruned(address: RunnableConfig, key: str = "tasks") -> Steps[None]:
    """Raise if the value of this key, in the graph that `address` reads, would come back short."""
    if (yield from is_pruned(checkpointer_of(address), address, key)):
        raise SetupError(
            f"Some of this thread's earlier checkpoints have been deleted, and `{key}` is rebuilt "
            "from them, so tasks could be lost or done again. Restore them, or use a new thread. "
            "To free space, delete whole threads."
        )


def refuse_pruned_around(config: RunnableConfig) -> Steps[None]:
    """In a node: the same for the queue of each graph that the node is in."""
    known = config.get("configurable", {})
    if saver := checkpointer_of(config):
        for namespace in known.get("checkpoint_map", ()):
            yield from refuse_pruned(stored_at(saver, known["thread_id"], namespace))
