"""Run each tool call as a part of the current task, and on a journal record it as that."""

from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import ensure_config

from .._langgraph.checkpoints import has_inner_checkpoint
from .._langgraph.nodes import node_namespace
from .._state import as_dict
from .._steps import Step, Steps, call
from ..attempts.checks import TaskChecker
from ..attempts.history import turns_backwards
from ..respond.outcome import Outcome
from ..tasks.context import redactor_for
from ..tasks.records import digest
from ..verify.worlds.recording import RecordingWorld, writing_as
from .modes import ToolOptions
from .updates import visible_queue

_TAKE_FIRST = (
    "This call did not run. Take the task with get_next, and send the call in the next message."
)
_NO_TASK = (
    "No task is current, so nothing would check it. Add a task, take it with get_next, and then "
    "send the call again."
)


def run_in_task(tool_call: ToolCall, state: Any, run: Step, tool: ToolOptions) -> Steps[Any]:
    """Run a call of any tool but the task tool, and give its result."""
    config = ensure_config()
    checker = tool.checker
    if checker.world is None:
        return (yield run)
    queue = visible_queue(state, config, tool.assignee)
    if queue.current is None and (ready := queue.ready()):
        # The task's check would not see this work, and would ask for it a second time.
        is_checked = any("changes" in task for task in ready)
        if is_checked or (checker.records and _takes_a_task(state, tool.name)):
            refusal = _reply(Outcome("failed", _TAKE_FIRST), tool_call)
            refusal.content = _TAKE_FIRST  # without the advice to report a failure
            return refusal
    if not checker.records or queue.assigned:  # a pool of workers has a scope around its agent
        return (yield run)
    if (task := queue.current) is None or (recording := checker.recording(task)) is None:
        return (yield from _outside_tasks(checker, run))
    own = recording.part(digest(node_namespace(config), tool_call["id"]))
    scopes = yield call(checker.open, task, own)
    # The call has run before if the process died, or it paused. A graph inside it goes on itself.
    repeats = (yield call(own.has_writes)) and not (yield from has_inner_checkpoint(config))
    if repeats and (conflict := (yield call(own.undo))):
        summary = f"This call ran before, in whole or in part, and was not run again. {conflict}"
        return _reply(Outcome("partial", redactor_for(checker.spec).scrub(summary)), tool_call)
    with writing_as(scopes):
        return (yield run)


def _outside_tasks(checker: TaskChecker, run: Step) -> Steps[Any]:
    """No check would see a write that belongs to no task, and nothing would undo it."""
    assert isinstance(checker.world, RecordingWorld)
    with (yield call(checker.world._refusing_writes, _NO_TASK)):
        return (yield run)


def _takes_a_task(state: Any, tool_name: str) -> bool:
    turn = next(turns_backwards(as_dict(state).get("messages") or []), None)
    calls = turn.calls if turn else ()
    return any(c["name"] == tool_name and c["args"].get("mode") == "get_next" for c in calls)


def _reply(outcome: Outcome, tool_call: ToolCall) -> Any:
    return outcome.to_message(tool_call["id"] or "", name=tool_call["name"])
