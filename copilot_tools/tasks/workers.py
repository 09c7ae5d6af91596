"""Many workers on one queue."""

import logging
from concurrent.futures import BrokenExecutor, Executor
from typing import Annotated, Any, NotRequired

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.channels import Topic, UntrackedValue
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer, Command, Send
from typing_extensions import TypedDict

from .._steps import Steps, StepsNode, wait
from .._text import plural
from ..verify.paths import Ignore
from . import runtime
from .checks import Check, Completion, SetupError, needs_world, without_clashes
from .gate import Gate, ResumedGates
from .queue import Queue, count_failure, finish
from .records import TaskRecord, admit, digest, next_position, revised, without
from .state import TaskState, read_queue
from .worker import Account, Worker, WorkerLike

logger = logging.getLogger(__name__)

# Tasks go out in waves, and a wave ends with its slowest task. At sixteen tasks for each worker
# that wait is a small part of the whole.
_WAVE_PER_WORKER = 16
_SMALLEST_WAVE, _LARGEST_WAVE = 64, 1024
# A chain of dependent tasks takes two steps for each.
_STEP_LIMIT = 200_003
_WORKER_STEP_LIMIT = 10_000


class _Assignment(TypedDict):
    task: TaskRecord
    ticket: int
    order: int
    gate: Annotated[Any, UntrackedValue]
    """Not stored, so it is gone when the wave is resumed."""


class _Pool:
    def __init__(
        self,
        worker: Worker,
        completion: Completion,
        concurrency: int,
        stop_on: tuple[type[Exception], ...],
    ) -> None:
        self.worker, self.completion, self.concurrency = worker, completion, concurrency
        self.stop_on: tuple[type[Exception], ...] = (
            GraphBubbleUp,
            SetupError,
            BrokenExecutor,
            *stop_on,
        )
        wave = min(_LARGEST_WAVE, max(_SMALLEST_WAVE, _WAVE_PER_WORKER * concurrency))
        self.wave = max(wave, concurrency)
        self._resumed = ResumedGates(concurrency)

    def dispatch(self, state: dict[str, Any], _: RunnableConfig) -> Steps[Command[str]]:
        if state.pop("tasks_to_process", None):
            raise SetupError("task_workers works on TaskState: give the titles as `tasks`.")
        queue = read_queue(state)
        added = _admit_additions(queue, state.get("added") or [])
        if added:
            runtime.announce(added)
            queue = Queue([*queue.records, *added])
        update: dict[str, Any] = {"tasks": added} if added else {}
        wave = [*queue.having("current"), *queue.ready()][: self.wave]
        if not wave:
            summary = f"Worked a queue of {plural(len(queue.records), 'task')}.\n{queue.summary()}"
            update |= {"messages": [AIMessage(summary)], "current_task": None}
            return Command(update=update, goto=END)
        alone = self.concurrency == 1
        if alone and any(map(self.completion.looks_at_world, wave)):
            wave = wave[:1]  # with nobody else at work, each task answers for the whole world
        wave = yield from self.completion.with_baselines(without_clashes(wave), shared=not alone)
        gate, first = Gate(self.concurrency), queue.next_order
        sends = [
            Send("work", _Assignment(task=task, ticket=ticket, order=first + ticket, gate=gate))
            for ticket, task in enumerate(wave)
        ]
        return Command(update=update, goto=sends)

    def work(self, job: _Assignment, config: RunnableConfig) -> Steps[dict[str, Any]]:
        if "gate" in job:
            gate = job["gate"]
            yield wait(gate.turn(job["ticket"]))
        else:
            run = f"{config.get('configurable', {}).get('thread_id')} {runtime.branch(config)}"
            gate = self._resumed.join(run, job["ticket"])
            yield wait(gate.turn(None))
        try:
            if gate.error:
                raise gate.error
            return (yield from self._attempt(job["task"], job["order"], config))
        except GraphBubbleUp:
            raise
        except BaseException as error:
            gate.error = gate.error or error
            raise
        finally:
            gate.leave()

    def _attempt(
        self, task: TaskRecord, order: int, config: RunnableConfig
    ) -> Steps[dict[str, Any]]:
        completion, claim = self.completion, digest(runtime.branch(config))
        handed: TaskRecord = {
            **without(task, "depends_on", "claims"),
            "status": "current",
            "idempotency_key": runtime.idempotency_key(task),
            "assigned": "checked_later" if completion.applies_to(task) else "checked_here",
        }
        if config.get("recursion_limit") == _STEP_LIMIT:
            config = {**config, "recursion_limit": _WORKER_STEP_LIMIT}
        runtime.announce([handed], "started")
        crashed, added = False, []
        try:
            account = yield from self.worker.run(handed, config)
            added = account.added
            if account.status == "done":
                if "changes" in task and completion.world is None and not account.checked:
                    raise needs_world(task)
                objection = yield from completion.objection({**handed, "result": account.result})
                account = Account("unfinished", objection, added) if objection else account
        except self.stop_on:
            raise
        except Exception as error:
            logger.info("Task %r raised", task["title"], exc_info=error)
            crashed, account = (
                True,
                Account("unfinished", f"{type(error).__name__}: {error}", added),
            )

        task = without(task, "crashed")
        if account.status == "unfinished":
            task = count_failure(task, account.result or "", completion.max_attempts, order, claim)
            task = {**task, "crashed": True} if crashed else task
        else:
            task = finish(task, account.status, account.result, order, claim)
        runtime.announce([task])
        return {"tasks": [task], "added": added} if added else {"tasks": [task]}


def _admit_additions(queue: Queue, added: list[TaskRecord]) -> list[TaskRecord]:
    """Workers' new tasks. One with a bad dependency joins as failed, and the run goes on."""
    first = next_position(queue.records)
    placed: list[TaskRecord] = [{**task, "position": first + i} for i, task in enumerate(added)]
    try:
        return admit(queue.records, placed) if placed else []
    except ValueError:
        admitted: list[TaskRecord] = []
        for task in placed:
            try:
                admitted += admit([*queue.records, *admitted], [task])
            except ValueError as error:
                refused = revised(without(task, "depends_on"), id=digest(task), result=str(error))
                admitted.append({**refused, "status": "failed"})
        return admitted


class _Input(TaskState):
    tasks_to_process: NotRequired[list[str]]
    """Taken only to be refused. LangGraph would drop it, and no task would run."""


class _DispatchState(_Input):
    added: Annotated[list[TaskRecord], Topic]


def task_workers(
    worker: WorkerLike,
    *,
    concurrency: int = 1,
    world: Any = None,
    check: Check | None = None,
    ignore: Ignore | None = None,
    max_attempts: int = 3,
    stop_on: tuple[type[Exception], ...] = (),
    executor: Executor | None = None,
    checkpointer: Checkpointer = None,
    store: BaseStore | None = None,
    name: str = "task_workers",
) -> CompiledStateGraph[Any, Any, Any, Any]:
    """A graph over `TaskState` that runs `worker` once for each task.

    Args:
        worker: An agent, a graph, or a plain or async function of the state. Its state holds
            its own task and one user message with the title. If it has the task tool it must call
            `mark_done`; otherwise ending normally completes the task.
        concurrency: How many tasks run at once.
        world: Where to look for a task's `changes` when its worker has finished.
        check: A further check on each task, as in `make_task_tool`.
        ignore: Paths in the world that are not compared, each with its reason.
        max_attempts: A task fails after this many exceptions or objections.
        stop_on: Exceptions that are no fault of one task, such as a database that is down. They
            end the run and leave the task open, so that it can be resumed.
        executor: Runs the worker elsewhere, such as in a process pool or on a Dask cluster.

    >>> graph = task_workers(lambda state: state["current_task"].upper(), concurrency=4)
    >>> [task["result"] for task in graph.invoke({"tasks": ["a", "b"]})["tasks"]]
    ['A', 'B']
    """
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number of at least 1, not {concurrency!r}.")
    completion = Completion.of(world, check, ignore, max_attempts)
    pool = _Pool(Worker(worker, executor), completion, concurrency, stop_on)
    subgraphs = [worker] if isinstance(worker, Runnable) else []

    builder: StateGraph[Any, Any, Any, Any] = StateGraph(
        _DispatchState, input_schema=_Input, output_schema=TaskState
    )
    builder.add_node("dispatch", StepsNode(pool.dispatch, "dispatch"), destinations=("work", END))
    builder.add_node("work", StepsNode(pool.work, "work", subgraphs), input_schema=_Assignment)
    builder.add_edge(START, "dispatch").add_edge("work", "dispatch")
    graph = builder.compile(checkpointer, store=store, name=name)
    # A thread for each task of a wave, and a few for the checkpointer. The gate does the limiting.
    return graph.with_config(max_concurrency=pool.wave + 4, recursion_limit=_STEP_LIMIT)
