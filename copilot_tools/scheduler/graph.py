"""The graph that hands a queue's tasks to workers."""

from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from datetime import timedelta
from math import inf
from typing import Annotated, Any, NotRequired

from langchain_core.messages import AIMessage
from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.runnables import RunnableConfig
from langgraph.channels import Topic
from langgraph.graph import END, START, StateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer, Command, RetryPolicy
from typing_extensions import TypedDict

from .._errors import SetupError
from .._extras import require
from .._langgraph.checkpoints import checkpointer_of, graph_around
from .._langgraph.graphs import Graph, declare_subgraph, local_graph, name_of_agent, own_step_limit
from .._langgraph.interrupts import earlier_pause, take_bare_answer
from .._langgraph.nodes import (
    FIRST_STEP,
    graph_namespace,
    is_replay,
    node_id,
    node_step,
    read_state,
)
from .._steps import Steps, StepsNode
from .._text import plural
from ..attempts.checks import Check, TaskChecker
from ..attempts.endings import Limits
from ..attempts.log import Repeatable
from ..attempts.pipeline import Pipeline
from ..attempts.plans.planner import Planner
from ..attempts.plans.requirements import refuse_what_cannot_be_planned
from ..attempts.plans.second_opinion import SecondOpinion
from ..attempts.runner import Runner
from ..attempts.task_rules import TaskRules, split_rules
from ..attempts.team import Team
from ..attempts.work import CheckedTeam
from ..attempts.worker import Worker, WorkerLike
from ..migrations.records import assignment_from_send
from ..tasks import context
from ..tasks.admission import admit_or_fail
from ..tasks.records import TaskRecord, merge, revised
from ..tasks.state import UNDER_WAY, TaskState, read_queue
from ..tasks.todos import Todos, as_todos
from ..tasks.view import Queue
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.spec import Spec
from ..verify.worlds.recording import RecordingWorld
from . import pacing
from .assignments import Assignments
from .guarded_graph import RunContext, with_world
from .loop import Scheduler, Settings
from .recovery import (
    HAS_EFFECTS,
    IS_QUEUE,
    QUEUE_PATH,
    REPEATABLE,
    TEAM,
    WORLD,
    Invocation,
    WorkersGraph,
)
from .strays import StrayCheck
from .write_ahead import WriteAheadLog

_NO_STEP_LIMIT = 200_003
"""Stands for a `recursion_limit` that nobody has set, also in a graph that wraps this one."""


class _Input(TaskState):
    tasks_to_process: NotRequired[list[str]]
    """Declared so that it can be refused. LangGraph would silently drop an unknown key."""


class _UnderWay(TypedDict):
    tasks_under_way: NotRequired[Assignments]


class _Output(TaskState):
    verification: NotRequired[dict[str, Any] | None]
    """The report of the changes that no task names, if there are any."""


class _State(_Input, _UnderWay, _Output):
    added: Annotated[list[TaskRecord], Topic]
    """The additions of workers that an earlier release ran."""


class _OutputWithTodos(_Output):
    todos: NotRequired[Todos]


class _StateWithTodos(_State, _OutputWithTodos): ...


class _Nodes:
    """`dispatch` begins the work and sums it up. In between, `work` takes all of the steps."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def dispatch(self, state: dict[str, Any], config: RunnableConfig) -> Steps[Command[str]]:
        if state.pop("tasks_to_process", None):
            raise SetupError("task_workers works on TaskState: give the titles as `tasks`.")
        invocation = Invocation.of(config)
        queue = read_queue(state)
        update: dict[str, Any] = {}
        if invocation.scheduler is None:
            scheduler = yield from self._begin(queue, state, config)
            update = yield from scheduler.update()
            if not scheduler.is_finished or "tasks" in update:
                return Command(update=update, goto="work")
        else:
            scheduler = invocation.scheduler
        scheduler.is_at_rest = True
        if self._settings.todos:
            update["todos"] = as_todos(queue.records)
        summary = f"Worked a queue of {plural(len(queue.records), 'task')}.\n{queue.summary()}"
        report = (yield from scheduler.strays.finish(queue)) if scheduler.strays else None
        if report is not None:
            summary += (
                f"\nThe workers made changes that no task names.\n{report.to_prompt(limit=5)}"
            )
            update["verification"] = report.to_dict()
        elif state.get("verification"):
            update["verification"] = None
        update |= {"messages": [AIMessage(summary)], "current_task": None}
        return Command(update=update, goto=END)

    def work(self, state: dict[str, Any], config: RunnableConfig) -> Steps[Command[str]]:
        if "task" in state:
            return (yield from _adopt(state, config))
        scheduler = Invocation.of(config).scheduler
        if scheduler is None:
            queue = read_queue({"tasks": read_state(config, "tasks")})
            scheduler = yield from self._begin(queue, state, config)
        with RunContext.of(config).noting_a_pause(config):
            yield from scheduler.step(config)
        update = yield from scheduler.update()
        return Command(update=update, goto="dispatch" if scheduler.is_finished else "work")

    def _begin(
        self, queue: Queue, state: dict[str, Any], config: RunnableConfig
    ) -> Steps[Scheduler]:
        """A scheduler that has all that earlier runs stored, in their steps or ahead of them."""
        invocation = Invocation.of(config)
        if checkpointer_of(config):
            invocation.stored_at = graph_around(config)
        limit = invocation.step_limit
        if limit == _NO_STEP_LIMIT:
            runners = self._settings.pipeline.runners
            limit = max(own_step_limit(local_graph(runner.worker.body)) for runner in runners)
        log = WriteAheadLog(config, graph_namespace(config), node_id(config))
        tasks, handed = yield from log.replay(queue.records, state[UNDER_WAY])
        tasks += admit_or_fail(queue.records, state.get("added") or [])
        taken_over = invocation.taken_over if node_step(config) == FIRST_STEP else {}
        handed |= taken_over
        assignments = {i: a for i, a in (state[UNDER_WAY] | handed).items() if a}
        records = merge(queue.records, tasks)
        if strays := self._stray_check(config):
            yield from strays.load(records)
        scheduler = Scheduler(self._settings, records, assignments, config, limit, strays)
        scheduler.note_unstored(tasks, handed)
        invocation.scheduler = scheduler
        is_fork = is_replay(config) and not taken_over
        yield from scheduler.begin(config, invocation.bare_answer, is_fork=is_fork)
        return scheduler

    def _stray_check(self, config: RunnableConfig) -> StrayCheck | None:
        """None is needed if each task answers for the whole world, or a verification does."""
        checker = self._settings.pipeline.checker
        if checker.world is None or checker.records:
            return None
        if self._settings.concurrency == 1 or checker.has_rules_for_all:
            return None
        watched = {*context.watched_worlds.get(), Invocation.of(config).verified_world}
        if checker.world._id() in watched:
            return None
        return StrayCheck(checker, checker.world, config)


def _adopt(sent: dict[str, Any], config: RunnableConfig) -> Steps[Command[str]]:
    """Turn a `Send` that version 1 stored into an assignment with the same namespace."""
    pause = yield from earlier_pause(config)
    if pause and (answer := take_bare_answer(config)) is not None:
        Invocation.of(config).bare_answer = answer
    task = revised(sent["task"])
    assignment = assignment_from_send(sent, node_id(config), pause)
    return Command(update={"tasks": [task], UNDER_WAY: {task["id"]: assignment}}, goto="dispatch")


class _Builder(StateGraph[Any, Any, Any, Any]):
    """The nodes need a `WorkersGraph` around them, also if a user compiles the builder again."""

    workers: list[Any]
    defaults: RunnableConfig

    def compile(self, *args: Any, **kwargs: Any) -> Graph:
        graph = super().compile(*args, **kwargs)
        declare_subgraph(graph, "work", *self.workers)
        return WorkersGraph.of(graph, self.defaults)


def task_workers(
    worker: WorkerLike | Mapping[str, WorkerLike],
    *,
    concurrency: int = 1,
    world: Any = None,
    check: Check | None = None,
    ignore: Ignore | None = None,
    max_attempts: int | None = None,
    stop_on: tuple[type[Exception], ...] = (),
    executor: Executor | None = None,
    checkpointer: Checkpointer = None,
    store: BaseStore | None = None,
    name: str = "task_workers",
    unordered: Unordered | None = None,
    redact: Redact = (),
    rules: TaskRules = (),
    timeout: float | timedelta | None = None,
    retry_policy: RetryPolicy | None = None,
    rate_limiter: BaseRateLimiter | None = None,
    progress: bool = False,
    todos: bool = False,
    repeatable: bool | Collection[Any] = False,
    effects: Collection[Any] = (),
    atomic: bool = True,
    dry_run: bool = False,
    second_opinion: WorkerLike | Mapping[str, WorkerLike] | None = None,
) -> Graph:
    """Make a graph over `TaskState` that runs `worker` once for each task.

    Args:
        worker: An agent, a graph, or a plain or async function of the state. Its state holds
            its own task and one user message with the title. If it has the bare task tool it must
            call `mark_done`, and if it has the middleware, that ends the task. With neither, ending
            normally completes it. For a team, give a dict of workers by name. Each task then goes
            to its `assignee`.
        concurrency: How many tasks run at once.
        world: Where to look for a task's `changes` when its worker has finished. With a
            concurrency of 1, a task must also leave all the rest as it was. With more, a change
            that no task names fails the run when it ends. With a `Journal` each task answers for
            all of its own writes, and nobody sees them until they have been checked.
        atomic: On a `Journal`, an attempt is one transaction, which holds its locks until it has
            been checked. With `False`, each tool commits as it goes, and a failure is undone.
        dry_run: Work that has passed its checks is rolled back, and waits as its task's `plan`
            until a person approves it. It needs a `Journal` or `effects`, and `repeatable` code.
        second_opinion: Another worker, which does each task too and is rolled back. The first
            worker's plan is applied if the two agree, and else waits for a person. It has the same
            needs as `dry_run`. For a team it may be a dict with the same names.
        check: A further check on each task, as in `make_task_tool`.
        ignore, unordered, redact: How the world is compared and shown, as in `verify_state`.
        rules: Limits on what each task may change, as in `verify_state`, or a function from the
            task's record to its limits.
        effects: Each `effect` that the worker may call. The calls are held, and are sent once the
            attempt has passed its checks.
        repeatable: Your word that running the worker again does no harm, because it only reads,
            writes to the journal, calls effects, or is idempotent. A list gives that word for some
            tools, or for some nodes of a graph by name. Nothing else is started again.
        max_attempts: A task that may be tried again fails after this many attempts. The default
            is 3, or the number in `retry_policy`.
        stop_on: Exceptions that are no fault of one task, such as a database that is down. They
            end the run and leave the task open, so that it can be resumed.
        executor: Runs the worker elsewhere, such as in a process pool or on a Dask cluster.
        checkpointer, store, name: As in `StateGraph.compile`.
        timeout: The seconds that the worker has for one attempt, and an effect for one request.
        retry_policy: Which exceptions are tried again, and after what wait. By default all are,
            after half a second and then twice as long each time.
        rate_limiter: Asked before each attempt starts.
        progress: Show a progress bar. It needs the extra `progress`.
        todos: Mirror the queue in `state["todos"]`, in the shape of LangChain's `write_todos`.

    >>> graph = task_workers(lambda state: state["current_task"].upper(), concurrency=4)
    >>> [task["result"] for task in graph.invoke({"tasks": ["a", "b"]})["tasks"]]
    ['A', 'B']
    """
    if not isinstance(concurrency, int) or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number of at least 1, not {concurrency!r}.")
    if not isinstance(rate_limiter, BaseRateLimiter | None):
        raise TypeError(f"rate_limiter must be a LangChain BaseRateLimiter, not {rate_limiter!r}.")
    if not pacing.are_exception_classes(stop_on):
        raise TypeError(f"stop_on must be a tuple of exception classes, not {stop_on!r}.")
    if progress:
        require("tqdm", "progress")
    policy = pacing.checked_policy(retry_policy)
    shared, rules_of = split_rules(rules)
    spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=shared)
    for option, value in {"atomic": atomic, "dry_run": dry_run}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{option} is True or False, not {value!r}.")
    makes_plans = dry_run or second_opinion is not None
    may_repeat = replace(Repeatable.of(repeatable), is_required=makes_plans)
    limits = Limits(_lower_limit(max_attempts, policy), may_repeat)
    checker = TaskChecker(
        world, check, spec, limits, effects, is_for_workers=True, rules_of=rules_of
    )
    limits = checker.limits
    if isinstance(checker.world, RecordingWorld):
        checker.world._check_concurrency(concurrency)
    workers = _by_name(worker)
    seconds = _seconds(timeout)

    def work_of(bodies: Mapping[str, Any]) -> CheckedTeam:
        options = limits, executor, seconds, atomic and checker.records
        team = Team({name: Runner(Worker(body), *options) for name, body in bodies.items()})
        return CheckedTeam(team, checker, policy, stop_on)

    work = work_of(workers)
    planner = Planner(work, dry_run)
    if second_opinion is not None:
        planner.second_opinion = SecondOpinion(work_of(_beside(workers, second_opinion)))
    pipeline = Pipeline(work, planner)
    if makes_plans:
        refuse_what_cannot_be_planned(checker, pipeline.runners)
    nodes = _Nodes(Settings(pipeline, concurrency, rate_limiter, progress, todos))
    context.refuse_shallow(checkpointer)
    builder = _Builder(
        _StateWithTodos if todos else _State,
        _context_schema(workers.values()),
        input_schema=_Input,
        output_schema=_OutputWithTodos if todos else _Output,
    )
    builder.add_node("dispatch", StepsNode(nodes.dispatch, "dispatch"), destinations=("work", END))
    builder.add_node(
        "work",
        StepsNode(nodes.work, "work"),
        input_schema=_UnderWay,
        metadata={IS_QUEUE: False, QUEUE_PATH: ""},
        destinations=("work", "dispatch"),
    )
    builder.add_edge(START, "dispatch")
    # Workers inherit the first, and would otherwise run few of a message's tool calls at once.
    defaults = RunnableConfig(max_concurrency=concurrency + 64, recursion_limit=_NO_STEP_LIMIT)
    defaults["configurable"] = {
        REPEATABLE: limits.repeatable,
        TEAM: work.team,
        WORLD: checker.world,
        HAS_EFFECTS: bool(checker.effects),
    }
    builder.workers = list(workers.values())
    builder.defaults = with_world(defaults, checker.world)
    return builder.compile(checkpointer, store=store, name=name)


def _by_name(worker: Any) -> dict[str, Any]:
    if not isinstance(worker, Mapping):
        return {name_of_agent(local_graph(worker)): worker}
    for name in worker:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A worker's name is a text that is not empty, not {name!r}.")
    return dict(worker)


def _beside(workers: Mapping[str, Any], second: Any) -> dict[str, Any]:
    """The second opinion for each worker's name."""
    if not isinstance(second, Mapping):
        return dict.fromkeys(workers, second)
    if second.keys() != workers.keys():
        raise ValueError(
            f"second_opinion is one worker, or a dict with the names {list(workers)}, not "
            f"{list(second)}."
        )
    return dict(second)


def _context_schema(workers: Collection[Any]) -> Any:
    """The one that the workers share. If they differ, the context is passed on as it is given."""
    schemas = {getattr(local_graph(worker), "context_schema", None) for worker in workers} - {None}
    return schemas.pop() if len(schemas) == 1 else None


def _lower_limit(max_attempts: int | None, policy: RetryPolicy) -> int:
    """Either may limit the attempts. A policy cannot show that its default number was meant."""
    if max_attempts is None:
        return policy.max_attempts
    if policy.max_attempts == RetryPolicy().max_attempts:
        return max_attempts
    return min(max_attempts, policy.max_attempts)


def _seconds(timeout: Any) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (type(seconds) in (int, float) and seconds > 0):
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    return None if seconds in (None, inf) else float(seconds)
