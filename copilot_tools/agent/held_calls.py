"""Hold the calls of effects that a tool makes under the middleware, in the current task's record.

They get there with the tool's result, so a step that is dropped or run again leaves none behind.
"""

import weakref
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import ensure_config
from langgraph.types import Command

from .._langgraph.nodes import node_namespace, node_step
from .._state import as_dict
from .._steps import Steps
from ..attempts.effects.calls import with_held
from ..attempts.effects.held import HeldCalls, lock
from ..attempts.effects.scope import CallScope, Kind, current_scope
from ..attempts.history import turns_backwards
from ..attempts.store import LogStore
from ..tasks import context
from ..tasks.helpers import as_running
from ..tasks.records import HeldCall, TaskRecord, as_items, revised
from .modes import ToolOptions
from .updates import visible_queue

_by_reply: dict[int, dict[Any, dict[Any, HeldCalls]]] = {}
"""For each reply of a model that is still in memory: what its tool calls have held."""


def run_holding_calls(
    tool_call: ToolCall, state: Any, run: Steps[Any], tool: ToolOptions
) -> Steps[Any]:
    """Run a call of any tool but the task tool, and give its result."""
    queue = visible_queue(state, ensure_config(), tool.assignee)
    task = None if queue.assigned else queue.current
    running = as_running(task, queue) if task else context.running_task.get()
    token = context.running_task.set(running)
    try:
        if task and (tool.checker.effects or current_scope.get()):
            return (yield from _in_task(task, tool_call, state, run, tool))
        return (yield from _outside_tasks(queue.assigned, run, tool))
    finally:
        context.running_task.reset(token)


def _outside_tasks(assigned: TaskRecord | None, run: Steps[Any], tool: ToolOptions) -> Steps[Any]:
    """The calls are those of the work around the agent, if any. Its own rules hold for them too."""
    checker = tool.checker
    if not checker.effects:
        return (yield from run)
    around = current_scope.get()
    spec = checker.spec_of(assigned) if assigned else checker.spec
    held = around.held if around else HeldCalls()
    needs_task = checker.rules_of is not None and not assigned
    with CallScope(Kind.RULES, "", checker.effects, spec, held, needs_task=needs_task).entered():
        result = yield from run
    if held.mistake:
        raise held.mistake
    return result


def _in_task(
    task: TaskRecord, tool_call: ToolCall, state: Any, run: Steps[Any], tool: ToolOptions
) -> Steps[Any]:
    config = ensure_config()
    checker = tool.checker
    namespace = node_namespace(config)
    earlier = task.get("held", [])
    held = HeldCalls(namespace=namespace)
    # A graph inside the tool may have held calls before it paused.
    yield from held.keep_in(LogStore.of(config, "held", namespace, tool_call["id"]), resumes=True)
    rank, siblings = _beside(task, tool_call, state, held)
    key = task["idempotency_key"]
    scope = CallScope(Kind.TASK, key, checker.effects, checker.spec_of(task), held, siblings)
    try:
        with scope.entered():
            result = yield from run
    except BaseException:
        held.clear()
        raise
    if held.mistake:
        raise held.mistake
    calls = held.close()
    if not calls:
        return result
    # The reducer puts the calls of one message in the order of their ids.
    new: list[HeldCall] = [
        {**call, "id": f"{len(earlier):06}-{rank:04}-{number:06}-{call['id']}"}
        for number, call in enumerate(calls)
    ]
    record = with_held(task, [*earlier, *new], (yield from checker.redactor()))
    return _with_record(result, revised(record))


def _beside(
    task: TaskRecord, tool_call: ToolCall, state: Any, own: HeldCalls
) -> tuple[int, dict[Any, HeldCalls]]:
    """A tool call's rank in its message, and the calls of the task that it must count with."""
    earlier = {None: HeldCalls(task.get("held", ()))}
    turn = next(turns_backwards(as_dict(state)["messages"]), None)
    ids = [call["id"] for call in turn.calls] if turn else []
    if turn is None or tool_call["id"] not in ids:
        return 0, earlier
    with lock:
        if id(turn.reply) not in _by_reply:
            weakref.finalize(turn.reply, _by_reply.pop, id(turn.reply), None)
        steps = _by_reply.setdefault(id(turn.reply), {})
        step = task["idempotency_key"], task["revision"], node_step(ensure_config())
        siblings = steps.setdefault(step, earlier)
        siblings[tool_call["id"]] = own
    return ids.index(tool_call["id"]), siblings


def _with_record(result: Any, record: TaskRecord) -> Any:
    if isinstance(result, list):
        return [*result, Command(update={"tasks": [record]})]
    if not isinstance(result, Command):
        return Command(update={"messages": [result], "tasks": [record]})
    update = dict(result.update or {})
    return replace(result, update=update | {"tasks": [*as_items(update.get("tasks")), record]})
