"""With one agent on a journal, run each tool call as a part of the current task."""

from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.runnables import ensure_config

from .._compat import checkpointer_of, has_inner_checkpoint, node_namespace, was_interrupted
from .._state import as_dict
from .._steps import Step, Steps, call
from ..queue.checks import TaskChecker
from ..queue.context import redactor_for
from ..queue.records import TaskRecord, digest
from ..respond.outcome import Outcome
from ..verify.recording import Recording, writing_as
from .history import turns_backwards
from .replies import ToolOptions
from .tool import visible_queue


def run_in_task(tool_call: ToolCall, state: Any, run: Step, tool: ToolOptions) -> Steps[Any]:
    """Run a call of any tool but the task tool, and give its result."""
    config, checker = ensure_config(), tool.checker
    queue = visible_queue(state, config)
    if queue.assigned:  # a pool of workers has a scope around the whole agent
        return (yield run)
    if queue.current is None and queue.ready() and _takes_a_task(state, tool.name):
        reason = (
            "This call did not run. Take the task first, and send the call in the next message."
        )
        return _reply(Outcome("failed", reason), tool_call)
    if (task := queue.current) is None or (recording := checker.recording(task)) is None:
        return (yield run)
    own = recording.part(digest(node_namespace(config), tool_call["id"]))
    scopes = yield call(own.open)
    # The call has run before if the process died, or it paused. A graph inside it goes on itself.
    repeats = (yield call(own.has_writes)) and not (yield from has_inner_checkpoint(config))
    if repeats and (outcome := (yield from _instead_of_repeating(checker, task, own))):
        return _reply(outcome, tool_call)
    with writing_as(scopes):
        return (yield run)


def _instead_of_repeating(
    checker: TaskChecker, task: TaskRecord, own: Recording
) -> Steps[Outcome | None]:
    config, redactor = ensure_config(), redactor_for(checker.spec)
    if not (checkpointer_of(config) and (yield from was_interrupted(config))):
        verdict, _ = yield call(checker.compare, task, redactor)
        if verdict.passed and verdict.proof:
            summary = (
                "This call ran before, and its reply was lost. The task's changes are all made."
            )
            return Outcome("done", summary)
    if conflict := (yield call(own.undo)):
        summary = f"This call ran before, in whole or in part, and was not run again. {conflict}"
        return Outcome("partial", redactor.scrub(summary))
    return None


def _takes_a_task(state: Any, tool_name: str) -> bool:
    turn = next(turns_backwards(as_dict(state).get("messages") or []), None)
    calls = turn.calls if turn else ()
    return any(c["name"] == tool_name and c["args"].get("mode") == "get_next" for c in calls)


def _reply(outcome: Outcome, tool_call: ToolCall) -> Any:
    return outcome.to_message(tool_call["id"] or "", name=tool_call["name"])
