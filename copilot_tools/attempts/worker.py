"""The user's agent or function: what is known of it, and how it is given a task."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, TypeAlias

from langchain_core.runnables import Runnable, RunnableConfig

from .._langgraph.channels import state_channels
from .._langgraph.graphs import bound_tools, is_remote, local_graph
from .._langgraph.user_code import resumable_graph, user_nodes, with_stored_run_limits
from .._steps import Steps, call, is_async, method
from .._text import shorten
from ..tasks.context import EnclosingAttempt, enclosing_attempt, running_task
from ..tasks.records import TaskRecord, feedback_of
from ..tasks.state import missing_keys
from .history import TASK_TOOL_MARK
from .model_calls import only_calls_models
from .observer import Observer, current_calls, current_observer

WorkerLike: TypeAlias = Runnable[Any, Any] | Callable[[Any], Any]
MOST_INPUT_CHARACTERS = 100_000


class Worker:
    """What can be learnt of a worker without running it."""

    def __init__(self, body: WorkerLike) -> None:
        if not isinstance(body, Runnable) and not callable(body):
            raise TypeError(f"A worker is a graph, an agent or a function, not {body!r}.")
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise TypeError("A worker must return its result. With `yield`, it would never run.")
        body = with_stored_run_limits(body)
        self.body = body
        self.is_remote = is_remote(body)
        self.graph = resumable_graph(body)
        """Set if it can go on from a checkpoint of its own."""
        self.user_nodes = frozenset(user_nodes(self.graph) if self.graph else ())
        self.shows_calls = bool(self.graph) or only_calls_models(body)
        """Whether the callbacks report on all that it does. They cannot see into a function."""
        self.name = f"the worker {getattr(body, '__name__', type(body).__name__)}"
        tools = bound_tools(graph) if (graph := local_graph(body)) else []
        self.tools = {tool.name: tool for tool in tools}
        self.has_async_code = inspect.iscoroutinefunction(body) or any(
            getattr(tool, "coroutine", None) and TASK_TOOL_MARK not in (tool.metadata or {})
            for tool in tools
        )
        """Whether an async run is known to make some of its calls on the event loop."""
        self.has_task_tool = any(TASK_TOOL_MARK in (tool.metadata or {}) for tool in tools)
        if self.has_task_tool and "tasks" not in state_channels(graph):
            raise missing_keys("A worker that has the task tool needs TaskState.")


def run_worker(
    body: Any,
    state: Any,
    attempt: EnclosingAttempt,
    config: RunnableConfig | None,
    observer: Observer,
) -> Steps[Any]:
    """Run it in this context, with the observer listening, and give what it returns."""
    if is_remote(body):
        # A RemoteGraph would put every task on our thread, and so in one conversation.
        return (yield call(Context().run, body.invoke, state))
    own_task = asyncio.current_task() if (yield is_async()) else None
    observer_around = current_observer.get()
    calls_around = current_calls.get()
    current_observer.set(observer)
    current_calls.set(observer.calls)
    enclosing_attempt.set(attempt)
    running_task.set(state["tasks"][0])
    try:
        if isinstance(body, Runnable):
            return (yield method(body, "invoke", state, config))
        return (yield call(body, state))
    except Exception as error:
        observer.on_worker_error(error)
        raise
    except asyncio.CancelledError as error:
        if own_task and own_task.cancelling():
            raise
        raise RuntimeError("Something that the worker waited for was cancelled.") from error
    finally:  # a check may call a model, which a worker that has ended may not
        current_observer.set(observer_around)
        current_calls.set(calls_around)


def first_message(task: TaskRecord, inputs: Sequence[tuple[TaskRecord, Any]]) -> str:
    """The task's title, what its dependencies produced, and why its last attempt failed."""
    parts = [task["title"]]
    if given := [(other["title"], value) for other, value in inputs if value is not None]:
        share = max(200, MOST_INPUT_CHARACTERS // len(given))
        lines = (f"- {title}: {shorten(_as_text(value), share)}" for title, value in given)
        parts.append("\n".join(["Results of the tasks that this one depends on:", *lines]))
    if task["result"] and not task.get("crashed"):
        parts.append(f"An earlier attempt was not accepted:\n{feedback_of(task)}")
    return "\n\n".join(parts)


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\n", "\n  ")  # so that one result cannot pass for several
