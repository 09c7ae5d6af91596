"""Run the user's agent or function on one task, here or on an executor."""

import inspect
import pickle
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp

from .._compat import (
    bound_tools,
    is_remote,
    local_graph,
    node_namespace,
    state_channels,
)
from .._errors import SetupError
from .._steps import Steps, call, method, run_steps, wait
from ..agent.tool import TASK_TOOL_MARK
from ..queue import context
from ..queue.records import TaskRecord, copy_of
from ..queue.state import missing_keys
from ..verify.recording import Writer, writers
from .endings import Returned, of_value
from .observer import Observer, current_observer

WorkerLike: TypeAlias = Runnable[Any, Any] | Callable[[Any], Any]


@dataclass
class Runner:
    """The user's agent or function, and where it runs."""

    body: WorkerLike
    executor: Executor | None
    stop_on: tuple[type[Exception], ...]

    def __post_init__(self) -> None:
        if not isinstance(self.body, Runnable) and not callable(self.body):
            raise TypeError(f"A worker is a graph, an agent or a function, not {self.body!r}.")
        if inspect.isgeneratorfunction(self.body) or inspect.isasyncgenfunction(self.body):
            raise TypeError("A worker must return its result. With `yield`, it would never run.")
        graph = local_graph(self.body)
        tools = bound_tools(graph) if graph else []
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

    def run(self, task: TaskRecord, config: RunnableConfig) -> Steps[Returned]:
        """Give it the task, and return what came of that."""
        prompt, body = task["title"], self.body
        if task["result"] and not task.get("crashed"):
            prompt += f"\n\nAn earlier attempt was not accepted:\n{task['result']}"
        messages = [HumanMessage(prompt)]
        state = {"messages": messages, "tasks": [copy_of(task)], "current_task": task["title"]}
        scope = context.Scope(node_namespace(config), task["idempotency_key"])
        returned: Returned
        if self.executor is not None:
            returned = yield wait(
                self.executor.submit(_run_elsewhere, body, state, scope, dict(writers.get()))
            )
        elif is_remote(body):
            # A RemoteGraph would put every task on our thread, and so in one conversation.
            returned = Returned((yield call(Context().run, body.invoke, state)))  # type: ignore[union-attr]
        else:
            returned = yield from _observed(body, state, scope, config)
        stop_on: tuple[type[Exception], ...] = (SetupError, *self.stop_on)
        if returned.record and isinstance(returned.value, stop_on):
            raise returned.value
        return returned._replace(has_tool=self._has_tool, is_remote=is_remote(body))


def _observed(
    body: WorkerLike, state: dict[str, Any], scope: context.Scope, config: RunnableConfig | None
) -> Steps[Returned]:
    observer = Observer(scope.key)
    current_observer.set(observer)
    context.enclosing_attempt.set(scope)
    run = method(body, "invoke", state, config) if isinstance(body, Runnable) else call(body, state)
    try:
        value = yield run
    except GraphBubbleUp:
        raise
    except Exception as error:
        status = observer.record and observer.record["status"]
        if status not in ("done", "failed"):
            raise
        only_words_lost = error is observer.model_error or of_value(error).kind == "cut_short"
        value = None if status == "failed" or only_words_lost else error
    return Returned(value, observer.ending, observer.text, observer.record, observer.rejection)


def _run_elsewhere(
    body: WorkerLike, state: dict[str, Any], scope: context.Scope, scopes: dict[str, Writer]
) -> Returned:
    # A forked process inherits the context of whichever node was running at the fork.
    fresh = Context()
    fresh.run(writers.set, {world: writer.arrive() for world, writer in scopes.items()})
    return fresh.run(run_steps, _observed(body, state, scope, None))
