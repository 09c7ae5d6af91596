"""One attempt: run the worker on a task, wherever it lives, and check what it did."""

import inspect
import logging
import pickle
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextvars import Context
from dataclasses import dataclass
from typing import Any, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from .._compat import (
    bound_tools,
    checkpointer_of,
    is_remote,
    local_graph,
    node_namespace,
    state_channels,
    was_interrupted,
)
from .._errors import SetupError
from .._steps import Steps, call, method, run_steps, wait
from ..agent.tool import TASK_TOOL_MARK
from ..queue import context
from ..queue.checks import TaskChecker, check_broke, scrubbed
from ..queue.records import TaskRecord, copy_of, digest, revised, without
from ..queue.state import missing_keys
from ..queue.transitions import Ending, Stamp, Verdict, end_attempt
from ..verify.redaction import Redactor
from .endings import Returned, of_value, read_ending
from .observer import Observer, current_observer

logger = logging.getLogger(__name__)
_BROKE_OFF = Ending("abandoned", "The run broke off while the task was under way.")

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

    def attempt(
        self,
        task: TaskRecord,
        order: int,
        may_have_run: bool,
        redactor: Redactor,
        config: RunnableConfig,
    ) -> Steps[Any]:
        """Make one attempt at `task`, and give the state update that records it."""
        checker, stamp = self.checker, Stamp(digest(context.branch(config)), order)
        handed: TaskRecord = {
            **without(task, "depends_on", "claims", "subagent"),
            "status": "current",
            "idempotency_key": context.idempotency_key(task),
            "assigned": "checked_later" if checker.applies_to(task) else "checked_here",
        }
        stop_on: Any = (GraphBubbleUp, SetupError, BrokenExecutor, *self.stop_on)
        redactor, added = Redactor([], redactor), list[TaskRecord]()
        if "unchecked" in task:
            ending = Ending(*task["unchecked"])
        elif may_have_run and (yield from self._has_landed(handed, redactor, config)):
            ending = _BROKE_OFF
        else:
            context.announce([handed], "started")
            try:
                ending, added = read_ending(handed, (yield from self._run(handed, config)))
            except ParentCommand:
                ending = Ending(
                    "unknown", "The worker handed off, and there is nobody to take over."
                )
            except stop_on:
                raise
            except Exception as error:
                # A traceback could quote a redacted value.
                logger.info("Task %r raised", task["title"], exc_info=None if redactor else error)
                ending = of_value(error)
        untouched = False
        try:
            verdict, untouched = yield from checker.verdict(handed, ending, redactor, stop_on)
        except stop_on:
            if "unchecked" in task:
                raise
            # Raising now would lose the fact that the work was done. So that is stored, and the
            # check runs again in the next wave, where it may stop the run.
            task = revised(task, unchecked=list(scrubbed(ending, redactor)))
            return {"tasks": [task], "added": added}
        except Exception as error:
            verdict = Verdict(False, redactor.scrub(check_broke(error)), repeatable=False)
        # With nothing to answer for, a retry starts from the world as it will be then.
        task = without(task, "baseline") if untouched else task
        task = end_attempt(task, scrubbed(ending, redactor), verdict, checker.max_attempts, stamp)
        context.announce([task])
        return {"tasks": [task], "added": added} if added else {"tasks": [task]}

    def _has_landed(
        self, task: TaskRecord, redactor: Redactor, config: RunnableConfig
    ) -> Steps[bool]:
        """Whether a run that broke off had made the task's changes. One that paused must go on."""
        if not task.get("changes") or not self.checker.watches(task):
            return False
        verdict, _ = yield from self.checker.verdict(
            task, _BROKE_OFF._replace(kind="failed"), redactor
        )
        if verdict.repeatable:
            return False
        return not (checkpointer_of(config) and (yield from was_interrupted(config)))

    def _run(self, task: TaskRecord, config: RunnableConfig) -> Steps[Returned]:
        prompt, body = task["title"], self.body
        if task["result"] and not task.get("crashed"):
            prompt += f"\n\nAn earlier attempt was not accepted:\n{task['result']}"
        messages = [HumanMessage(prompt)]
        state = {"messages": messages, "tasks": [copy_of(task)], "current_task": task["title"]}
        scope = context.Scope(node_namespace(config), task["idempotency_key"])
        returned: Returned
        if self.executor is not None:
            returned = yield wait(self.executor.submit(_run_elsewhere, body, state, scope))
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


def _run_elsewhere(body: WorkerLike, state: dict[str, Any], scope: context.Scope) -> Returned:
    # A forked process inherits the context of whichever node was running at the fork.
    return Context().run(run_steps, _observed(body, state, scope, None))
