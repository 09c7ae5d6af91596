"""Read and change a stored queue from outside its run."""

import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._errors import SetupError
from .._langgraph.channels import state_channels
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.graphs import Graph
from .._steps import Steps, arun_steps, run_steps
from .._text import some
from ..attempts.log import Action, Event, Repeatable, decide, entry, logged, was_accepted
from ..scheduler.assignments import new_assignment
from ..scheduler.lease import Lease
from ..scheduler.recovery import REPEATABLE
from ..tasks.admission import admit, changed_while_open
from ..tasks.records import FAILED, EffectRecord, Task, TaskRecord, copy_of, create
from ..tasks.state import is_queue_channel
from ..tasks.transitions import cancel, reopen
from ..tasks.view import Queue, titles
from .stored_queue import StoredQueue, workers_in

logger = logging.getLogger(__name__)
_CANCELLED = "It was cancelled."
_CANCELLED_MIDWAY = "It was cancelled after it had been handed out, so it may have begun its work."


class QueueControl:
    """The queue of a stored thread, from any process. Each method has an async twin.

    After a change, `graph.invoke(None, config)` goes on. A change is refused with a `SetupError`
    while the thread is being run.

    Args:
        graph: The graph that runs the thread, with its checkpointer.
        config: The thread's config, with its `thread_id`.

    >>> from langgraph.checkpoint.memory import InMemorySaver
    >>> from copilot_tools import task_workers
    >>> in_stock = set()
    >>> def ship(state):
    ...     return state["current_task"] in in_stock
    >>> graph = task_workers(ship, repeatable=True, checkpointer=InMemorySaver())
    >>> config = {"configurable": {"thread_id": "monday"}}
    >>> graph.invoke({"tasks": ["tea"]}, config)["tasks"][0]["status"]
    'failed'
    >>> in_stock.add("tea")
    >>> [task["title"] for task in QueueControl(graph, config).retry()]
    ['tea']
    >>> graph.invoke(None, config)["tasks"][0]["status"]
    'done'
    """

    def __init__(self, graph: Graph, config: RunnableConfig) -> None:
        if not isinstance(config, Mapping):
            raise TypeError(
                f"config is a dict with the `thread_id` in `configurable`, not {config!r}."
            )
        self._graph = graph
        self._saver = checkpointer_of(config, graph)
        self._thread_id = config.get("configurable", {}).get("thread_id")
        if self._saver is None or self._thread_id is None:
            raise SetupError("QueueControl needs a graph with a checkpointer, and a `thread_id`.")
        if not is_queue_channel(state_channels(graph).get("tasks")):
            raise SetupError("QueueControl needs a graph whose state is a TaskState.")
        # Today's word counts too, so that a task need not be named once `repeatable=` covers it.
        said = {(pool.config or {})["configurable"][REPEATABLE] for pool in workers_in(graph)}
        self._repeatable = said.pop() if len(said) == 1 else Repeatable()

    def tasks(self) -> list[TaskRecord]:
        """The records as last stored. A task that is running or paused is `current`.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> QueueControl(graph, config).tasks()[0]["status"]
        'done'
        """
        return run_steps(self._tasks())

    def add(self, tasks: Iterable[str | Task]) -> list[TaskRecord]:
        """Append tasks, and give their records. One whose id is in the queue already is left out.

        Args:
            tasks: Titles or `Task`s. They may depend on tasks that are in the queue.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> QueueControl(graph, config).add(["tea"])[0]["status"]
        'pending'
        """
        return run_steps(self._change(partial(_add, tasks, self._graph)))

    def retry(self, ids: Iterable[str] | None = None, *, arrived: bool = False) -> list[TaskRecord]:
        """Give failed or cancelled tasks all of their attempts again, and give their records.

        If a task's work was accepted, only the calls of effects that are left are sent.

        Args:
            ids: Their ids or titles. A task that you name runs again, whatever it has done, and
                its `unknown` call is sent again. By default it is every failed task for which
                nothing could be repeated, and a warning names the rest.
            arrived: Your word that the `unknown` call of each task in `ids` did arrive. It then
                counts as sent.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: False, checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> QueueControl(graph, config).retry(["tea"])[0]["status"]
        'pending'
        """
        return run_steps(self._change(partial(_retry, ids, arrived, self._repeatable)))

    def cancel(self, ids: Iterable[str]) -> list[TaskRecord]:
        """Cancel open tasks, and give their records. What depends on them is blocked.

        Args:
            ids: Their ids or titles.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = QueueControl(graph, config).add(["tea"])
        >>> QueueControl(graph, config).cancel(["tea"])[0]["status"]
        'cancelled'
        """
        return run_steps(self._change(partial(_cancel, ids)))

    async def atasks(self) -> list[TaskRecord]:
        """The async form of `tasks`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> asyncio.run(QueueControl(graph, config).atasks())[0]["status"]
        'done'
        """
        return await arun_steps(self._tasks())

    async def aadd(self, tasks: Iterable[str | Task]) -> list[TaskRecord]:
        """The async form of `add`, with the same `tasks`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> asyncio.run(QueueControl(graph, config).aadd(["tea"]))[0]["status"]
        'pending'
        """
        return await arun_steps(self._change(partial(_add, tasks, self._graph)))

    async def aretry(
        self, ids: Iterable[str] | None = None, *, arrived: bool = False
    ) -> list[TaskRecord]:
        """The async form of `retry`, with the same `ids` and `arrived`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: False, checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> asyncio.run(QueueControl(graph, config).aretry(["tea"]))[0]["status"]
        'pending'
        """
        return await arun_steps(self._change(partial(_retry, ids, arrived, self._repeatable)))

    async def acancel(self, ids: Iterable[str]) -> list[TaskRecord]:
        """The async form of `cancel`, with the same `ids`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import task_workers
        >>> graph = task_workers(lambda state: "ok", checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = QueueControl(graph, config).add(["tea"])
        >>> asyncio.run(QueueControl(graph, config).acancel(["tea"]))[0]["status"]
        'cancelled'
        """
        return await arun_steps(self._change(partial(_cancel, ids)))

    def _tasks(self) -> Steps[list[TaskRecord]]:
        stored = yield from StoredQueue.read(self._graph, self._saver, self._thread_id)
        return stored.records

    def _change(self, change: Callable[[StoredQueue], list[TaskRecord]]) -> Steps[list[TaskRecord]]:
        lease = Lease(self._saver, self._thread_id, "change")
        try:
            yield from lease.acquire()
            stored = yield from StoredQueue.read(self._graph, self._saver, self._thread_id)
            if changed := change(stored):
                yield from lease.confirm()
                yield from stored.write(changed)
        except BaseException:
            yield from lease.release()
            raise
        yield from lease.release()
        return [copy_of(task) for task in changed]


def _add(tasks: Iterable[str | Task], graph: Graph, stored: StoredQueue) -> list[TaskRecord]:
    new = [tasks] if isinstance(tasks, str | Mapping) else tasks
    records = create(stored.records, new, origin="")
    admitted = admit(stored.records, records)
    changed = changed_while_open(records, admitted)
    if handed_out := [task for task in changed if task["id"] in stored.assignments]:
        raise ValueError(
            f"{some(titles(handed_out))} have been handed to workers, and cannot be given other "
            "fields. Cancel them, and add tasks with new ids. Nothing was changed."
        )
    if used := [task for task in admitted if "resent" in task]:
        raise ValueError(
            f"The ids of {some(titles(used))} belong to tasks that have finished. Give them new "
            "ids, or use `retry`. Nothing was changed."
        )
    if len(workers := workers_in(graph)) == 1:
        for task in admitted:
            workers[0].team.runner_for(task)
    return admitted


def _is_safe_to_retry(task: TaskRecord, repeatable: Repeatable) -> bool:
    # One with no rank was refused when it was added, and has lost its dependencies.
    if "finished" not in task:
        return False
    decision = decide([*task.get("log", ()), entry(Event.ENDED)], repeatable)
    logger.info("Task %r: %s. %s", task["title"], decision.action.name, decision.reason)
    return decision.action in (Action.START, Action.SEND)


def _retry(
    ids: Iterable[str] | None, arrived: bool, repeatable: Repeatable, stored: StoredQueue
) -> list[TaskRecord]:
    if ids is None and arrived:
        raise ValueError("With `arrived`, name the tasks whose calls you have looked into.")
    if ids is None:
        failed = [task for task in stored.records if task["status"] == "failed"]
        safe = {task["id"] for task in failed if _is_safe_to_retry(task, repeatable)}
        tasks = [task for task in failed if task["id"] in safe]
        if left := [task for task in failed if task["id"] not in safe]:
            warnings.warn(
                f"These tasks stay failed, because a retry could do harm: {some(titles(left))}. "
                "Read their results, and name them to retry them all the same.",
                stacklevel=5,
            )
    else:
        tasks = _named(ids, stored, FAILED, "Only a failed or cancelled task can be retried")
    if arrived:
        tasks = list(map(_as_arrived, tasks))
    for task in tasks:
        stored.assignments.pop(task["id"], None)
    return [logged(reopen(task), entry(Event.RETRIED)) for task in tasks]


def _as_arrived(task: TaskRecord) -> TaskRecord:
    calls = task.get("effects", [])
    if not was_accepted(task) or not any(call["status"] == "unknown" for call in calls):
        raise ValueError(f"{task['title']!r} has no unknown call. Nothing was changed.")
    effects: list[EffectRecord] = [
        {**call, "status": "sent", "result": None} if call["status"] == "unknown" else call
        for call in calls
    ]
    return {**task, "effects": effects}


def _cancel(ids: Iterable[str], stored: StoredQueue) -> list[TaskRecord]:
    tasks = _named(
        ids, stored, ("pending", "current", "cancelled"), "Only an open task can be cancelled"
    )
    changed = []
    for order, task in enumerate(tasks, Queue(stored.records).next_order):
        if task["status"] == "cancelled":
            continue
        assignment = stored.assignments.get(task["id"])
        if assignment and "key" in assignment:
            task = {"idempotency_key": assignment["key"], **task}
        is_midway = assignment or task.keys() & {"baseline", "log"}
        if is_midway:  # so that the next run undoes what it has written on a journal
            stored.assignments[task["id"]] = new_assignment(order)
        changed.append(cancel(task, _CANCELLED_MIDWAY if is_midway else _CANCELLED, order))
    return changed


def _named(ids: Any, stored: StoredQueue, statuses: tuple[str, ...], rule: str) -> list[TaskRecord]:
    by_id = {task["id"]: task for task in stored.records}
    found = dict[str, TaskRecord]()
    for name in ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]:
        if not isinstance(name, str):
            raise TypeError(f"A task is named by its id or its title, not by {name!r}.")
        matches = (
            [by_id[name]] if name in by_id else [t for t in stored.records if t["title"] == name]
        )
        if len(matches) != 1:
            problem = "is the title of several tasks; use an id" if matches else "is not a task"
            raise ValueError(f"{name!r} {problem}. Nothing was changed.")
        if (status := matches[0]["status"]) not in statuses:
            raise ValueError(f"{rule}, and {name!r} is {status}. Nothing was changed.")
        found[matches[0]["id"]] = matches[0]
    return list(found.values())
