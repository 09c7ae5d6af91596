"""The graph that hands a queue's tasks to workers, in waves."""

from concurrent.futures import Executor
from typing import Annotated, Any, NotRequired

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import Topic
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END, START, StateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer, Command, Send
from typing_extensions import TypedDict

from .._compat import Builder, DroppedOnResume, Graph, declare_subgraph, local_graph, own_step_limit
from .._errors import SetupError
from .._steps import Steps, StepsNode, wait
from .._text import plural
from ..queue import context
from ..queue.checks import Check, TaskChecker
from ..queue.guard import with_world
from ..queue.records import TaskRecord, merge
from ..queue.state import TaskState, read_queue
from ..queue.view import Queue
from ..verify.paths import Ignore, Redact, Unordered
from ..verify.recording import RecordingWorld
from ..verify.rule_files import Rules
from ..verify.spec import Spec
from .additions import admit_additions
from .attempt import Job, Worker
from .gate import Gates
from .recovery import QUEUE_PATH, WorkersGraph
from .runner import Runner, WorkerLike

# Tasks go out in waves, and a wave ends with its slowest task. At sixteen tasks for each worker
# that wait is a small part of the whole.
_WAVE_PER_WORKER = 16
_SMALLEST_WAVE, _LARGEST_WAVE = 64, 1024
# A chain of dependent tasks takes two steps for each.
_STEP_LIMIT = 200_003


class _Assignment(TypedDict):
    task: TaskRecord
    ticket: int
    order: int
    wave: DroppedOnResume
    was_begun: NotRequired[bool]
    """Whether an earlier run, or attempt, may have changed the world for this task."""


class _Pool:
    """The two nodes of the graph: `dispatch` sends out a wave, and `work` runs one task of it."""

    def __init__(self, worker: Worker, concurrency: int) -> None:
        self.worker, self.concurrency, self._gates = worker, concurrency, Gates(concurrency)
        self._graph = local_graph(worker.runner.body)
        self._resumes = self._graph is not None and worker.runner.executor is None
        size = min(_LARGEST_WAVE, max(_SMALLEST_WAVE, _WAVE_PER_WORKER * concurrency))
        self.wave_size = max(size, concurrency)

    def dispatch(self, state: dict[str, Any], _: RunnableConfig) -> Steps[Command[str]]:
        if state.pop("tasks_to_process", None):
            raise SetupError("task_workers works on TaskState: give the titles as `tasks`.")
        queue = read_queue(state)
        added = admit_additions(queue, state.get("added") or [])
        if added:
            context.announce(added)
            queue = Queue(merge(queue.records, added))
        update: dict[str, Any] = {"tasks": added} if added else {}
        # A task that has left its mark on the world goes on before any other can add to that.
        wave = [*queue.having("current"), *queue.ready()]
        wave = sorted(wave, key=lambda task: "baseline" not in task)[: self.wave_size]
        if not wave:
            summary = f"Worked a queue of {plural(len(queue.records), 'task')}.\n{queue.summary()}"
            update |= {"messages": [AIMessage(summary)], "current_task": None}
            return Command(update=update, goto=END)
        checker, begun = self.worker.checker, {task["id"] for task in wave if "baseline" in task}
        for task in wave:
            self.worker.require_support(task)
        if checker.records or checker.world is None:
            wave = yield from checker.begin_together(wave)
        elif self.concurrency == 1 or checker.has_rules(wave[0]):
            # With nobody else at work, it answers for the whole world, as rules need it to.
            wave = [(yield from checker.begin_alone(wave[0]))]
        else:
            wave = yield from checker.begin_together([t for t in wave if not checker.has_rules(t)])
        wave_id, first = self._gates.open(), queue.next_order
        sends = [
            Send(
                "work",
                _Assignment(
                    task=task,
                    ticket=ticket,
                    order=first + ticket,
                    wave=wave_id,
                    was_begun=task["id"] in begun,
                ),
            )
            for ticket, task in enumerate(wave)
        ]
        return Command(update=update, goto=sends)

    def work(self, job: _Assignment, config: RunnableConfig) -> Steps[Any]:
        if "wave" in job:
            gate = self._gates.by_wave[job["wave"]]
            yield wait(gate.turn(job["ticket"]))
        else:
            run = f"{config.get('configurable', {}).get('thread_id')} {context.branch(config)}"
            gate = self._gates.rejoin(run, job["ticket"])
            yield wait(gate.turn(None))
        if config.get("recursion_limit") == _STEP_LIMIT:
            config = {**config, "recursion_limit": own_step_limit(self._graph)}
        with gate.working():
            try:
                if not gate.error:
                    if gate.redactor is None:
                        gate.redactor = yield from self.worker.checker.redactor()
                    resumed = "wave" not in job
                    # A graph that is resumed goes on from its own checkpoint.
                    again = job.get("was_begun", False) or (resumed and not self._resumes)
                    beside = gate.keys if self.concurrency > 1 else set()
                    own = Job(job["task"], job["order"], resumed, again, gate.redactor, beside)
                    return (yield from self.worker.attempt(own, config))
            except GraphBubbleUp:
                raise
            except BaseException as error:
                gate.error = gate.error or error
                if not isinstance(error, Exception):
                    raise
        # LangGraph cancels the other tasks when one raises, and their work would be repeated.
        yield wait(gate.idle())
        raise gate.error


class _Input(TaskState):
    tasks_to_process: NotRequired[list[str]]
    """Declared so that it can be refused. LangGraph would silently drop an unknown key."""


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
    unordered: Unordered | None = None,
    redact: Redact = (),
    rules: Rules = (),
) -> Graph:
    """Make a graph over `TaskState` that runs `worker` once for each task.

    Args:
        worker: An agent, a graph, or a plain or async function of the state. Its state holds
            its own task and one user message with the title. If it has the task tool it must call
            `mark_done`; otherwise ending normally completes the task.
        concurrency: How many tasks run at once.
        world: Where to look for a task's `changes` when its worker has finished. With a
            concurrency of 1, a task must also leave all the rest as it was. With a `Journal`
            each task answers for all of its own writes, and an attempt that fails is undone.
        check: A further check on each task, as in `make_task_tool`.
        ignore, unordered, redact: How the world is compared and shown, as in `verify_state`.
        rules: Limits on what each task may change, as in `verify_state`.
        max_attempts: A task fails after this many exceptions or failed checks.
        stop_on: Exceptions that are no fault of one task, such as a database that is down. They
            end the run and leave the task open, so that it can be resumed.
        executor: Runs the worker elsewhere, such as in a process pool or on a Dask cluster.
        checkpointer, store, name: As in `StateGraph.compile`.

    >>> graph = task_workers(lambda state: state["current_task"].upper(), concurrency=4)
    >>> [task["result"] for task in graph.invoke({"tasks": ["a", "b"]})["tasks"]]
    ['A', 'B']
    """
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number of at least 1, not {concurrency!r}.")
    spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=rules)
    checker = TaskChecker(world, check, spec, max_attempts)
    if isinstance(checker.world, RecordingWorld):
        checker.world._check_concurrency(concurrency)
    pool = _Pool(Worker(Runner(worker, executor, stop_on), checker), concurrency)
    context.refuse_shallow(checkpointer)
    builder: Builder = StateGraph(
        _DispatchState,
        getattr(local_graph(worker), "context_schema", None),
        input_schema=_Input,
        output_schema=TaskState,
    )
    builder.add_node("dispatch", StepsNode(pool.dispatch, "dispatch"), destinations=("work", END))
    builder.add_node(
        "work", StepsNode(pool.work, "work"), input_schema=_Assignment, metadata={QUEUE_PATH: ""}
    )
    builder.add_edge(START, "dispatch").add_edge("work", "dispatch")
    graph = builder.compile(checkpointer, store=store, name=name)
    declare_subgraph(graph, "work", worker)
    # A thread for each task of a wave, and a few for the checkpointer. The gate does the limiting.
    limits = RunnableConfig(max_concurrency=pool.wave_size + 4, recursion_limit=_STEP_LIMIT)
    return WorkersGraph.of(graph, with_world(limits, checker.world))
