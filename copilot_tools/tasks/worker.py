"""Run one worker on one task, wherever it lives, and read what came of it."""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextvars import Context
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel.protocol import PregelProtocol
from langgraph.types import Command

from .._state import as_dict, last_words
from .._steps import Steps, call, invoke, wait
from ..respond.outcome import Outcome
from ..verify.report import Report
from ..verify.values import plain
from .history import is_ours
from .prompt import REMINDER_NAME
from .records import TASK_FIELDS, TaskRecord, as_items, check_version, create, digest, is_record
from .state import missing_keys
from .tool import TASK_TOOL_MARK

WorkerLike: TypeAlias = Runnable[Any, Any] | Callable[[Any], Any]


@dataclass(frozen=True)
class Account:
    """What the worker says. `unfinished` may be tried again, and `failed` is final."""

    status: Literal["done", "unfinished", "failed"]
    result: str | None
    added: list[TaskRecord]
    checked: bool = False
    """Whether the worker's own task tool accepted it."""


class Worker:
    def __init__(self, worker: WorkerLike, executor: Executor | None) -> None:
        if not isinstance(worker, Runnable) and not callable(worker):
            raise TypeError(
                f"A worker is a compiled graph, an agent or a function, not {worker!r}."
            )
        self._worker, self._executor = worker, executor
        graph: Any = worker
        while isinstance(graph, RunnableBindingBase):  # as from `with_retry`
            graph = graph.bound
        self._has_tool = isinstance(graph, Pregel) and _has_task_tool(graph)
        if self._has_tool and "tasks" not in graph.channels:
            raise missing_keys("A worker that has the task tool needs TaskState.")
        if isinstance(executor, ProcessPoolExecutor):
            try:
                pickle.dumps(worker)
            except Exception as error:
                raise TypeError(
                    f"The worker cannot be sent to another process ({error}). "
                    "Use a module-level function that builds what it needs."
                ) from None

    def run(self, task: TaskRecord, config: RunnableConfig) -> Steps[Account]:
        prompt = task["title"]
        if task["result"] and not task.get("crashed"):
            prompt += f"\n\nAn earlier attempt was not accepted:\n{task['result']}"
        state = {
            "messages": [HumanMessage(prompt)],
            "tasks": [plain(task)],
            "current_task": task["title"],
        }
        worker = self._worker
        if self._executor is not None:
            output = yield wait(self._executor.submit(_run_elsewhere, worker, state))
        elif isinstance(worker, PregelProtocol) and not isinstance(worker, Pregel):
            # A RemoteGraph would put every task on our thread, and so in one conversation.
            output = yield call(Context().run, worker.invoke, state)
        elif isinstance(worker, Runnable):
            output = yield invoke(worker, state, config)
        else:
            output = yield call(worker, state)
        return self._account(task, output)

    def _account(self, task: TaskRecord, output: Any) -> Account:
        if isinstance(output, Outcome):
            if output.status == "done":
                return Account("done", output.summary, [])
            # Not tried again: a request or a part of the work is already out there.
            return Account("failed", str(output).split("\n")[0], [])
        if isinstance(output, Report):
            return Account("done" if output.passed else "unfinished", str(output), [])
        if output is False:
            return Account("unfinished", "The worker returned False.", [])
        if isinstance(output, Command):
            output = output.update
        try:
            values: Mapping[str, Any] = as_dict(output)
        except TypeError:
            return Account("done", None if output is None else str(output), [])
        items = as_items(values.get("tasks"))
        own = [item for item in items if is_record(item) and item["id"] == task["id"]]
        added = _added(task, [item for item in items if item not in own])
        mine = max(own, key=lambda record: record["revision"], default=task)
        verification = values.get("verification")
        if isinstance(verification, Mapping) and verification.get("passed") is False:
            return Account("unfinished", str(Outcome.from_report(verification)), added)
        response = values.get("response")
        if isinstance(response, Mapping) and "error" in response:
            return Account("unfinished", str(response["error"]), added)
        if isinstance(response, Mapping) and "outcome" in response:
            return replace(self._account(task, Outcome(**response["outcome"])), added=added)
        if mine["status"] == "failed":
            return Account("failed", mine["result"], added)
        if mine["status"] == "done":
            return Account("done", mine["result"], added, checked=True)
        if "__interrupt__" in values:
            return Account("failed", "The worker paused where it cannot be resumed.", added)
        # A function may have run an agent, which shows that it has the tool only by these signs.
        messages = as_items(values.get("messages"))
        has_tool = any(is_ours(m) or getattr(m, "name", None) == REMINDER_NAME for m in messages)
        if self._has_tool or has_tool or mine["revision"] > task["revision"]:
            objection = mine["result"] if mine["attempts"] > task["attempts"] else None
            return Account("unfinished", objection or "The worker ended without mark_done.", added)
        return Account("done", last_words(values.get("messages")), added)


def _added(parent: TaskRecord, items: list[Any]) -> list[TaskRecord]:
    """New tasks, with ids that are the same if the worker adds them again on a retry."""
    added, seen, renamed = [], Counter[str](), dict[str, str]()
    for item in items:
        fields = item
        if is_record(item):
            check_version(item)
            fields = {name: item[name] for name in TASK_FIELDS if name in item}
            if "named" not in item:
                del fields["id"]
        (record,) = create([], [fields], origin="")
        if "named" not in record:
            content = digest(record["title"], record.get("data"))
            seen[content] += 1
            record["id"] = digest(parent["id"], content, seen[content])
        if is_record(item):
            renamed[item["id"]] = record["id"]
        added.append(record)
    for record in added:
        if "depends_on" in record:
            record["depends_on"] = [renamed.get(name, name) for name in record["depends_on"]]
    return added


def _run_elsewhere(worker: WorkerLike, state: dict[str, Any]) -> Any:
    return call(worker.invoke if isinstance(worker, Runnable) else worker, state).run()


def _has_task_tool(graph: Pregel[Any, Any, Any, Any]) -> bool:
    graphs = [graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))]
    return any(
        TASK_TOOL_MARK in (tool.metadata or {})
        for member in graphs
        for node in getattr(member, "nodes", {}).values()
        if isinstance(node.bound, ToolNode)
        for tool in node.bound.tools_by_name.values()
    )
