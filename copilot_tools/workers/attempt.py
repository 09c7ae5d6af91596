"""One attempt: run the worker on a task, wherever it lives, and check what it did."""

import logging
import pickle
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp

from .._compat import bound_tools, is_remote, local_graph, state_channels
from .._errors import SetupError
from .._steps import Steps, call, invoke, wait
from ..agent.tool import TASK_TOOL_MARK
from ..queue import context
from ..queue.checks import TaskChecker, needs_world
from ..queue.records import TaskRecord, digest, without
from ..queue.state import missing_keys
from ..queue.transitions import Ending, Stamp, end_attempt
from ..verify.values import plain
from .endings import read_output

logger = logging.getLogger(__name__)

WorkerLike: TypeAlias = Runnable[Any, Any] | Callable[[Any], Any]


@dataclass
class Worker:
    """The user's agent or function, with where it runs and how its work is checked."""

    body: WorkerLike
    executor: Executor | None
    checker: TaskChecker
    stop_on: tuple[type[Exception], ...]

    def __post_init__(self) -> None:
        if not isinstance(self.body, Runnable) and not callable(self.body):
            raise TypeError(f"A worker is a graph, an agent or a function, not {self.body!r}.")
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

    def attempt(self, task: TaskRecord, order: int, config: RunnableConfig) -> Steps[Any]:
        """Make one attempt at `task`, and give the state update that records it."""
        checker, stamp = self.checker, Stamp(digest(context.branch(config)), order)
        handed: TaskRecord = {
            **without(task, "depends_on", "claims"),
            "status": "current",
            "idempotency_key": context.idempotency_key(task),
            "assigned": "checked_later" if checker.applies_to(task) else "checked_here",
        }
        stop_on: Any = (GraphBubbleUp, SetupError, BrokenExecutor, *self.stop_on)
        context.announce([handed], "started")
        verdict, added = None, list[TaskRecord]()
        try:
            output = yield from self._run(handed, config)
            ending, added, marked_done = read_output(handed, output, self._has_tool)
            if ending.kind == "finished":
                if "changes" in task and checker.world is None and not marked_done:
                    raise needs_world(task)
                verdict = yield from checker.verdict({**handed, "result": ending.text})
        except stop_on:
            raise
        except Exception as error:
            logger.info("Task %r raised", task["title"], exc_info=error)
            ending = Ending("raised", f"{type(error).__name__}: {error}")
        task = end_attempt(task, ending, verdict, checker.max_attempts, stamp)
        context.announce([task])
        return {"tasks": [task], "added": added} if added else {"tasks": [task]}

    def _run(self, task: TaskRecord, config: RunnableConfig) -> Steps[Any]:
        prompt, body = task["title"], self.body
        if task["result"] and not task.get("crashed"):
            prompt += f"\n\nAn earlier attempt was not accepted:\n{task['result']}"
        messages = [HumanMessage(prompt)]
        state = {"messages": messages, "tasks": [plain(task)], "current_task": task["title"]}
        if self.executor is not None:
            return (yield wait(self.executor.submit(_run_elsewhere, body, state)))
        if not isinstance(body, Runnable):
            return (yield call(body, state))
        if is_remote(body):
            # A RemoteGraph would put every task on our thread, and so in one conversation.
            return (yield call(Context().run, body.invoke, state))
        return (yield invoke(body, state, config))


def _run_elsewhere(body: WorkerLike, state: dict[str, Any]) -> Any:
    return call(body.invoke if isinstance(body, Runnable) else body, state).run()
