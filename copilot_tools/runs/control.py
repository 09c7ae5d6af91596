"""Read and change a stored queue from outside its run."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from langchain_core.runnables import RunnableConfig

from .._errors import SetupError
from .._langgraph.channels import state_channels
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.graphs import Graph, is_remote
from .._steps import Steps, arun_steps, run_steps
from ..attempts.log import Repeatable
from ..scheduler.lease import Lease
from ..scheduler.recovery import REPEATABLE
from ..tasks.records import Task, TaskRecord, copy_of
from ..tasks.state import is_queue_channel
from ..verify.plans.requests import Answer
from . import queue_changes
from .decisions import TaskName, answer_in, journal_in, undo_in, undo_rows, warn_of_calls
from .stored_queue import StoredQueue, workers_in

_REMOTE = (
    "QueueControl cannot work through a RemoteGraph, because it needs the thread's checkpointer. "
    'Read the queue with `graph.get_state(config).values["tasks"]`, add tasks as new input, and '
    "answer a plan or an `Ask` with `Command(resume=…)`."
)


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
        if is_remote(graph):
            raise SetupError(_REMOTE)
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
        return run_steps(self._change(partial(queue_changes.add_in, tasks, self._graph)))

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
        return run_steps(
            self._change(partial(queue_changes.retry_in, ids, arrived, self._repeatable))
        )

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
        return run_steps(self._change(partial(queue_changes.cancel_in, ids)))

    def approve(self, ids: Iterable[TaskName], *, by: str) -> list[TaskRecord]:
        """Approve what these tasks wait with, a plan or an `Ask`, and give their records.

        Args:
            ids: Their ids or titles. Give a record from `tasks` in place of an id, and it is
                refused if the task has been answered or worked on since you read that.
            by: Who decides. It is stored in each task's `decisions`.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import effect, task_workers
        >>> @effect
        ... def ship(item: str) -> None:
        ...     print("Shipped", item)
        >>> def pack(state):
        ...     ship(state["current_task"])
        >>> options = {"effects": [ship], "repeatable": True, "checkpointer": InMemorySaver()}
        >>> graph = task_workers(pack, dry_run=True, **options)
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> _ = QueueControl(graph, config).approve(["tea"], by="ops")
        >>> graph.invoke(None, config)["tasks"][0]["status"]
        Shipped tea
        'done'
        """
        return run_steps(self._change(partial(answer_in, ids, Answer("approve", by, ""))))

    def reject(self, ids: Iterable[TaskName], *, by: str, reason: str = "") -> list[TaskRecord]:
        """Reject what these tasks wait with, and give their records. The next run fails them.

        Args:
            ids, by: As in `approve`.
            reason: It goes into the task's result, and a later attempt is told of it.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import effect, task_workers
        >>> @effect
        ... def ship(item: str) -> None:
        ...     print("Shipped", item)
        >>> def pack(state):
        ...     ship(state["current_task"])
        >>> options = {"effects": [ship], "repeatable": True, "checkpointer": InMemorySaver()}
        >>> graph = task_workers(pack, dry_run=True, **options)
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> _ = QueueControl(graph, config).reject(["tea"], by="ops", reason="Sold out.")
        >>> graph.invoke(None, config)["tasks"][0]["status"]
        'failed'
        """
        return run_steps(self._change(partial(answer_in, ids, Answer("reject", by, reason))))

    def undo(self, ids: Iterable[TaskName], *, by: str) -> list[TaskRecord]:
        """Take back the rows of done tasks now, make the tasks failed, and give their records.

        It needs a journal. If anyone has built on the rows, it raises `UndoConflict` and changes
        nothing. Calls of effects that were sent stay, and a warning and each result name them.

        Args:
            ids, by: As in `approve`.

        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from sqlalchemy import StaticPool, create_engine
        >>> from copilot_tools import task_workers
        >>> from copilot_tools.journal import Journal
        >>> shared = {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}
        >>> journal = Journal(create_engine("sqlite://", **shared))
        >>> journal.install()
        >>> graph = task_workers(lambda state: "ok", world=journal, checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> QueueControl(graph, config).undo(["tea"], by="ops")[0]["status"]
        'failed'
        """
        return run_steps(self._undo(ids, by))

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
        return await arun_steps(self._change(partial(queue_changes.add_in, tasks, self._graph)))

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
        return await arun_steps(
            self._change(partial(queue_changes.retry_in, ids, arrived, self._repeatable))
        )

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
        return await arun_steps(self._change(partial(queue_changes.cancel_in, ids)))

    async def aapprove(self, ids: Iterable[TaskName], *, by: str) -> list[TaskRecord]:
        """The async form of `approve`, with the same `ids` and `by`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import effect, task_workers
        >>> @effect
        ... def ship(item: str) -> None:
        ...     print("Shipped", item)
        >>> def pack(state):
        ...     ship(state["current_task"])
        >>> options = {"effects": [ship], "repeatable": True, "checkpointer": InMemorySaver()}
        >>> graph = task_workers(pack, dry_run=True, **options)
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> (task,) = asyncio.run(QueueControl(graph, config).aapprove(["tea"], by="ops"))
        >>> task["decisions"][0]["type"]
        'approve'
        """
        return await arun_steps(self._change(partial(answer_in, ids, Answer("approve", by, ""))))

    async def areject(
        self, ids: Iterable[TaskName], *, by: str, reason: str = ""
    ) -> list[TaskRecord]:
        """The async form of `reject`, with the same `ids`, `by` and `reason`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from copilot_tools import effect, task_workers
        >>> @effect
        ... def ship(item: str) -> None:
        ...     print("Shipped", item)
        >>> def pack(state):
        ...     ship(state["current_task"])
        >>> options = {"effects": [ship], "repeatable": True, "checkpointer": InMemorySaver()}
        >>> graph = task_workers(pack, dry_run=True, **options)
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> (task,) = asyncio.run(QueueControl(graph, config).areject(["tea"], by="ops"))
        >>> task["decisions"][0]["type"]
        'reject'
        """
        return await arun_steps(self._change(partial(answer_in, ids, Answer("reject", by, reason))))

    async def aundo(self, ids: Iterable[TaskName], *, by: str) -> list[TaskRecord]:
        """The async form of `undo`, with the same `ids` and `by`.

        >>> import asyncio
        >>> from langgraph.checkpoint.memory import InMemorySaver
        >>> from sqlalchemy import StaticPool, create_engine
        >>> from copilot_tools import task_workers
        >>> from copilot_tools.journal import Journal
        >>> shared = {"poolclass": StaticPool, "connect_args": {"check_same_thread": False}}
        >>> journal = Journal(create_engine("sqlite://", **shared))
        >>> journal.install()
        >>> graph = task_workers(lambda state: "ok", world=journal, checkpointer=InMemorySaver())
        >>> config = {"configurable": {"thread_id": "monday"}}
        >>> _ = graph.invoke({"tasks": ["tea"]}, config)
        >>> asyncio.run(QueueControl(graph, config).aundo(["tea"], by="ops"))[0]["status"]
        'failed'
        """
        return await arun_steps(self._undo(ids, by))

    def _undo(self, ids: Iterable[TaskName], by: str) -> Steps[list[TaskRecord]]:
        take_back = partial(undo_rows, journal_in(self._graph))
        undone = yield from self._change(partial(undo_in, ids, by), take_back)
        warn_of_calls(undone)
        return undone

    def _tasks(self) -> Steps[list[TaskRecord]]:
        stored = yield from StoredQueue.read(self._graph, self._saver, self._thread_id)
        return stored.records

    def _change(
        self,
        change: Callable[[StoredQueue], list[TaskRecord]],
        before_storing: Callable[[list[TaskRecord]], Steps[None]] | None = None,
    ) -> Steps[list[TaskRecord]]:
        """`before_storing` runs only once it is known that the changed records can be stored."""
        lease = Lease(self._saver, self._thread_id, "change")
        try:
            yield from lease.acquire()
            stored = yield from StoredQueue.read(self._graph, self._saver, self._thread_id)
            if changed := change(stored):
                write = yield from stored.prepare_write(changed)
                yield from lease.confirm()
                if before_storing:
                    yield from before_storing(changed)
                yield write
        except BaseException:
            yield from lease.release()
            raise
        yield from lease.release()
        return [copy_of(task) for task in changed]
