"""Run the user's agent or function on one task, here or on an executor."""

import asyncio
import inspect
import json
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp

from .._errors import SetupError
from .._langgraph.channels import state_channels
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.graphs import bound_tools, is_remote, local_graph
from .._langgraph.nodes import node_namespace
from .._steps import Background, Steps, call, is_async, method, run_steps, wait
from .._text import shorten
from ..agent.tool import TASK_TOOL_MARK
from ..tasks import context
from ..tasks.records import TaskRecord, copy_of
from ..tasks.state import missing_keys
from ..verify.worlds.recording import Writer, writers
from .observer import Observer, current_observer
from .results import Returned, Unsendable, of_value
from .timeouts import within

WorkerLike: TypeAlias = Runnable[Any, Any] | Callable[[Any], Any]
MOST_INPUT_CHARACTERS = 100_000


@dataclass
class Runner:
    """The user's agent or function, and where it runs."""

    body: WorkerLike
    executor: Executor | None
    stop_on: tuple[type[Exception], ...]
    timeout: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.body, Runnable) and not callable(self.body):
            raise TypeError(f"A worker is a graph, an agent or a function, not {self.body!r}.")
        if inspect.isgeneratorfunction(self.body) or inspect.isasyncgenfunction(self.body):
            raise TypeError("A worker must return its result. With `yield`, it would never run.")
        graph = local_graph(self.body)
        self._is_remote = is_remote(self.body)
        self.resumes = graph is not None and self.executor is None
        """Whether it goes on from its own checkpoint, if the run has a checkpointer."""
        tools = bound_tools(graph) if graph else []
        self._tools = frozenset(tool.name for tool in tools)
        self._has_tool = any(TASK_TOOL_MARK in (tool.metadata or {}) for tool in tools)
        if self._has_tool and "tasks" not in state_channels(graph):
            raise missing_keys("A worker that has the task tool needs TaskState.")
        if isinstance(self.executor, ProcessPoolExecutor):
            try:
                pickle.dumps(self.body)
            except Exception as error:
                raise TypeError(
                    f"The worker cannot be sent to another process ({error}). "
                    "Use a module-level function that builds what it needs."
                ) from None

    def is_stored(self, config: RunnableConfig) -> bool:
        """Whether, in this run, it keeps checkpoints of its own from which it can go on."""
        return self.resumes and checkpointer_of(config, local_graph(self.body)) is not None

    def run(
        self, task: TaskRecord, prompt: str, config: RunnableConfig, observer: Observer
    ) -> Steps[Returned]:
        """Give it the task, and return what came of that."""
        body = self.body
        messages = [HumanMessage(prompt)]
        state = {"messages": messages, "tasks": [copy_of(task)], "current_task": task["title"]}
        scope = context.Scope(node_namespace(config), task["idempotency_key"])
        returned: Returned
        if self.executor is not None:
            try:
                returned = yield from self._on_executor(self.executor, state, scope)
            except _RaisedMidway as midway:
                observer.has_work_under_way = True
                raise midway.args[0] from midway.args[0].__cause__
            observer.tokens += returned.tokens
            observer.has_work_under_way |= returned.has_work_under_way
        else:
            steps = (
                _remote(body, state)
                if self._is_remote
                else _observed(body, state, scope, config, observer)
            )
            returned = yield from (
                steps if self.timeout is None else self._in_time(steps, self.timeout, observer)
            )
        stop_on: tuple[type[Exception], ...] = (SetupError, *self.stop_on)
        if returned.record and isinstance(returned.value, stop_on):
            raise returned.value
        tools = self._tools | returned.tools
        return returned._replace(has_tool=self._has_tool, is_remote=self._is_remote, tools=tools)

    def _in_time(self, steps: Steps[Returned], seconds: float, observer: Observer) -> Steps[Any]:
        worker = Background(steps)
        yield worker.start(cancellable=inspect.iscoroutinefunction(self.body))
        return (yield from within(seconds, worker.future, worker.cancel, observer))

    def _on_executor(
        self, executor: Executor, state: dict[str, Any], scope: context.Scope
    ) -> Steps[Any]:
        # Others, such as Dask's, say that they have cancelled what is still running.
        is_standard = isinstance(executor, ProcessPoolExecutor | ThreadPoolExecutor)
        run = _run_elsewhere if is_standard else _run_without_raising
        run = _run_in_process if isinstance(executor, ProcessPoolExecutor) else run
        future = executor.submit(run, self.body, state, scope, dict(writers.get()))
        if self.timeout is None:
            returned = yield wait(future)
        else:
            cancel = future.cancel if is_standard else bool
            returned = yield from within(self.timeout, future, cancel, None)
        if isinstance(returned, Exception):
            raise returned
        return returned


def first_message(task: TaskRecord, inputs: Sequence[tuple[TaskRecord, Any]]) -> str:
    """The task's title, what its dependencies produced, and why its last attempt failed."""
    parts = [task["title"]]
    if given := [(other["title"], value) for other, value in inputs if value is not None]:
        share = max(200, MOST_INPUT_CHARACTERS // len(given))
        lines = (f"- {title}: {shorten(_as_text(value), share)}" for title, value in given)
        parts.append("\n".join(["Results of the tasks that this one depends on:", *lines]))
    if task["result"] and not task.get("crashed"):
        parts.append(f"An earlier attempt was not accepted:\n{task['result']}")
    return "\n\n".join(parts)


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\n", "\n  ")  # so that one result cannot pass for several


def _remote(body: Any, state: dict[str, Any]) -> Steps[Returned]:
    # A RemoteGraph would put every task on our thread, and so in one conversation.
    return Returned((yield call(Context().run, body.invoke, state)))


def _observed(
    body: WorkerLike,
    state: dict[str, Any],
    scope: context.Scope,
    config: RunnableConfig | None,
    observer: Observer,
) -> Steps[Returned]:
    observer.task = asyncio.current_task() if (yield is_async()) else None
    current_observer.set(observer)
    context.enclosing_attempt.set(scope)
    run = method(body, "invoke", state, config) if isinstance(body, Runnable) else call(body, state)
    try:
        value = yield run
    except GraphBubbleUp:
        raise
    except asyncio.CancelledError as error:
        if observer.task and observer.task.cancelling():
            raise
        raise RuntimeError("Something that the worker waited for was cancelled.") from error
    except Exception as error:
        status = observer.record and observer.record["status"]
        if status not in ("done", "failed"):
            raise
        only_words_lost = error is observer.model_error or of_value(error).kind == "cut_short"
        value = None if status == "failed" or only_words_lost else error
    returned = Returned(value, observer.ending, observer.text, observer.record, observer.rejection)
    return returned._replace(tools=frozenset(observer.tools))


def _run_elsewhere(
    body: WorkerLike, state: dict[str, Any], scope: context.Scope, scopes: dict[str, Writer]
) -> Returned:
    # A forked process inherits the context of whichever node was running at the fork.
    fresh = Context()
    fresh.run(writers.set, {world: writer.arrive() for world, writer in scopes.items()})
    observer = Observer(scope.key)
    try:
        returned = fresh.run(run_steps, _observed(body, state, scope, None, observer))
    except Exception as error:
        if observer.has_work_under_way:
            raise _RaisedMidway(error) from error
        raise
    return returned._replace(tokens=observer.tokens, has_work_under_way=observer.has_work_under_way)


class _RaisedMidway(Exception):
    """Carries an error back from an executor, from a worker that has work under way."""

    def __reduce__(self) -> tuple[Any, ...]:
        (error,) = self.args
        try:
            return type(self), (pickle.loads(pickle.dumps(error)),)
        except Exception:  # the fact must arrive even if the error cannot
            return type(self), (RuntimeError(repr(error)),)


def _run_in_process(*args: Any) -> Returned:
    """A result that cannot be sent back must not look like a crash, which would be tried again."""
    returned = _run_elsewhere(*args)
    try:
        pickle.dumps(returned)
    except Exception as error:
        return returned._replace(value=Unsendable(str(error)))
    return returned


def _run_without_raising(*args: Any) -> Returned | Exception:
    """Dask's executor waits for ever if it loses a result, runs the call again, and that raises."""
    try:
        return _run_elsewhere(*args)
    except Exception as error:
        with suppress(Exception):  # Dask has its own way to send one that cannot be pickled
            copy: Exception = pickle.loads(pickle.dumps(error))
            return copy
        raise
