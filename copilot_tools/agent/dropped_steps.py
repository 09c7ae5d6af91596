"""Keep what an agent did to the queue when the graph around it drops the agent's step.

After a crash or a pause, new input makes LangGraph start that graph anew. The agent is then given
the queue as it was before its last run, with finished tasks open again. A node's `RetryPolicy` does
the same.
"""

from collections.abc import Iterable

from langchain_core.runnables import RunnableConfig

from .._langgraph.checkpoints import checkpointer_of, stored_at, stored_value, was_dropped
from .._langgraph.nodes import graph_namespace, root_checkpoint, without_call_numbers
from .._steps import Steps
from ..attempts.store import LogStore
from ..tasks.records import TaskRecord, is_record, upgraded
from ..tasks.state import queue_channel


def remember(tasks: Iterable[TaskRecord], config: RunnableConfig) -> Steps[None]:
    """Store these tasks, which have just been taken or ended, outside the agent's step."""
    for task in tasks:
        if "log" in task and (store := _store(task, config)):
            yield store.append(
                {"step": root_checkpoint(config), "graph": graph_namespace(config), "task": task}
            )


def recall(task: TaskRecord, config: RunnableConfig) -> Steps[TaskRecord | None]:
    """The task as a dropped step left it, if that is later than this copy."""
    store = _store(task, config)
    stored = store and (yield from store.last())
    if not stored or stored["task"]["revision"] <= task["revision"]:
        return None
    saver = checkpointer_of(config)
    thread_id = config["configurable"]["thread_id"]
    step = stored["step"]
    if step == root_checkpoint(config):
        if not _is_retry_of(stored["graph"], graph_namespace(config)):
            return None
    elif not (yield from was_dropped(saver, thread_id, step)):
        return None
    # A queue that a node made up for itself may have the same ids for other work.
    address = stored_at(saver, thread_id, "")
    address["configurable"]["checkpoint_id"] = step
    outer = yield from stored_value(saver, address, "tasks", queue_channel())
    ids = [each["id"] for each in outer if is_record(each)] if isinstance(outer, list) else []
    return upgraded(stored["task"]) if task["id"] in ids else None


def _is_retry_of(earlier: str, namespace: str) -> bool:
    return earlier != namespace and without_call_numbers(earlier) == without_call_numbers(namespace)


def _store(task: TaskRecord, config: RunnableConfig) -> LogStore | None:
    if "assigned" in task or checkpointer_of(config) is None or not graph_namespace(config):
        return None
    return LogStore.of(config, "task", task["id"], task["title"], task.get("data"))
