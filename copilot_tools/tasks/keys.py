"""Idempotency keys: the same on every attempt at a task, and shared with no other task or job."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig, ensure_config

from .._langgraph.nodes import caller_position, node_namespace, node_step, root_checkpoint
from ..migrations.keys import old_key_parts
from .context import branch, enclosing_attempt, without_ids
from .records import TaskRecord, digest

_PRIVATE_QUEUE = "__private_task_queue"
_queues_ended: ContextVar[tuple[str, ...]] = ContextVar("queues_ended", default=())


class _PrivateQueue(NamedTuple):
    call: str
    key: str


def draw_key(task: TaskRecord, config: RunnableConfig) -> str:
    """The key of a task that is being taken. It must be stored before the task's work begins."""
    if "idempotency_key" in task:
        return task["idempotency_key"]
    # A queue that a worker or a node starts gets its salt from there, and keeps it in a retry.
    if "key_from" in task or _scopes(task, config):
        return unsalted_key(task, config)
    return _key(task, config, [root_checkpoint(config), branch(config)])


def idempotency_key(task: TaskRecord) -> str:
    """The key of a task that has been taken."""
    return task.get("idempotency_key") or unsalted_key(task, ensure_config())


def unsalted_key(task: TaskRecord, config: RunnableConfig) -> str:
    """What the task has in common with the same task in another job with the same thread id."""
    attempt = enclosing_attempt.get()
    inherited = {"key_from": attempt.key_from} if attempt else {}
    return _key(task, config, old_key_parts({**inherited, **task}, _scopes(task, config)))


def _scopes(task: TaskRecord, config: RunnableConfig) -> list[str]:
    around = [enclosing_attempt.get(), config.get("configurable", {}).get(_PRIVATE_QUEUE)]
    keys = [scope.key for scope in around if scope]
    if not keys:
        return []
    # Two inner queues may use one id for different tasks.
    return [*keys, digest(task["title"], task.get("data"))]


def _key(task: TaskRecord, config: RunnableConfig, parts: list[Any]) -> str:
    thread = config.get("configurable", {}).get("thread_id")
    return digest(thread, task["id"], *parts) + digest(task["id"], thread, *parts)


def as_private_queue(config: RunnableConfig, tasks: list[Any]) -> dict[str, Any]:
    """What to add to `configurable` for a queue that a node starts with `tasks` of its own."""
    namespace = node_namespace(config)
    where: list[Any] = [namespace]
    if attempt := enclosing_attempt.get():
        # Each attempt has new node ids, and the keys must not change with them.
        inside = without_ids(namespace.removeprefix(attempt.namespace))
        where = [inside, caller_position(config)[0], node_step(config)] if inside else []
    # The same tasks again are new work if the first queue ended, and a retry if it raised.
    call = digest(namespace, tasks)
    return {_PRIVATE_QUEUE: _PrivateQueue(call, digest(where, _queues_ended.get().count(call)))}


def end_private_queue(config: RunnableConfig | None) -> None:
    """Count a queue that was started with `as_private_queue` as having ended."""
    if queue := (config or {}).get("configurable", {}).get(_PRIVATE_QUEUE):
        _queues_ended.set((*_queues_ended.get(), queue.call))
