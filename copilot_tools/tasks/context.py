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
from .._langgraph.checkpoints import keeps_no_history
from .._langgraph.nodes import caller_position, is_subagent, node_namespace, node_step
from ..verify.expect.encoding import encode
from ..verify.report.redaction import Redactor
from ..verify.spec import Spec
from .records import FINISHED, TaskRecord, digest

_VARIES_BETWEEN_RUNS = {"messages", "tasks", "verification", "verification_start"}
_PRIVATE_QUEUE = "__private_task_queue"


class Scope(NamedTuple):
    """The attempt that code is running in: its node's namespace, and its task's idempotency key."""

    namespace: str
    key: str


class _PrivateQueue(NamedTuple):
    call: str
    key: str


# Each node runs in a copy of the context, so these need no reset.
enclosing_attempt: ContextVar[Scope | None] = ContextVar("enclosing_attempt", default=None)
run_redactor: ContextVar[Redactor | None] = ContextVar("run_redactor", default=None)
_queues_ended: ContextVar[tuple[str, ...]] = ContextVar("queues_ended", default=())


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


def idempotency_key(task: TaskRecord, *more: str) -> str:
    """A key that is the same on every attempt at this task, and differs for any other task."""
    if "idempotency_key" in task:
        return task["idempotency_key"]
    known = ensure_config().get("configurable", {})
    scopes = [scope.key for scope in (enclosing_attempt.get(), known.get(_PRIVATE_QUEUE)) if scope]
    # Two inner queues may use one id for different tasks.
    scopes = [*more, *scopes, *([digest(task["title"], task.get("data"))] if scopes else [])]
    thread = known.get("thread_id")
    return digest(thread, task["id"], *scopes) + digest(task["id"], thread, *scopes)


def as_private_queue(config: RunnableConfig, tasks: list[Any]) -> dict[str, Any]:
    """What to add to `configurable` for a queue that a node starts with `tasks` of its own."""
    namespace = node_namespace(config)
    attempt = enclosing_attempt.get()
    where: list[Any] = [namespace]
    if attempt:  # each attempt has new node ids, and the keys must not change with them
        inside = without_ids(namespace.removeprefix(attempt.namespace))
        where = [inside, caller_position(config)[0], node_step(config)] if inside else []
    # The same tasks again are new work if the first queue ended, and a retry if it raised.
    call = digest(namespace, tasks)
    return {_PRIVATE_QUEUE: _PrivateQueue(call, digest(where, _queues_ended.get().count(call)))}


def end_private_queue(config: RunnableConfig | None) -> None:
    """Count a queue that was started with `as_private_queue` as having ended."""
    if queue := (config or {}).get("configurable", {}).get(_PRIVATE_QUEUE):
        _queues_ended.set((*_queues_ended.get(), queue.call))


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
        if task["status"] in FINISHED:
            happened: str = task["status"]
        elif task["attempts"]:
            happened = "retry"
        else:
            happened = "started" if task["status"] == "current" else "added"
        fields = {"id": task["id"], "title": task["title"], "result": task["result"]}
        write({"type": "task", "event": event or happened, **fields})
