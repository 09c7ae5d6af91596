"""Keep an agent that works a queue by itself from running a tool call a second time.

LangGraph runs a call again if the run broke off before its result was stored. So each start is
stored first, and a call that finds an earlier start with no result does not run.
"""

from typing import Any
from uuid import uuid4

from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of, was_dropped
from .._langgraph.durability import durability_of, wait_until_stored
from .._langgraph.nodes import node_namespace, root_checkpoint, step_memory
from .._state import as_dict
from .._steps import Steps
from ..attempts.endings import Ending
from ..attempts.log import Action, Decision, Event, decide, entry
from ..attempts.settlement import BROKE_OFF
from ..attempts.store import LogStore
from ..respond.outcome import Outcome
from ..tasks import context
from ..tasks.keys import idempotency_key
from ..tasks.records import digest
from ..tasks.transitions import Stamp
from ..tasks.view import Queue
from .modes import ToolOptions
from .taking import end_in_conversation
from .updates import visible_queue


def run_once(tool_call: ToolCall, state: Any, run: Steps[Any], tool: ToolOptions) -> Steps[Any]:
    """Run a call of a tool, unless that could repeat an earlier one, and give its result."""
    config = ensure_config()
    queue = visible_queue(state, config, tool.assignee)
    repeatable = tool.checker.limits.repeatable
    is_harmless = repeatable.covers(tool_call["name"])
    # A pool of workers logs its own agents' calls.
    is_ours = not context.enclosing_attempt.get() and (queue.current or queue.ready())
    if not (is_ours and checkpointer_of(config)) or (is_harmless and not tool.checker.records):
        return (yield from run)
    yield from wait_until_stored(config)  # so that a resume comes back to this very call
    if is_harmless:
        return (yield from run)
    if durability_of(config) == "exit":
        raise SetupError(
            f"With durability='exit' a crash would forget that {tool_call['name']} had run. Leave "
            "`durability` out, or list the tool in TaskQueueMiddleware(repeatable=[…])."
        )
    node = node_namespace(config)
    store = LogStore.of(config, "calls", idempotency_key(queue.current) if queue.current else node)
    assert store is not None
    own = {
        "node": node,
        "id": tool_call["id"],
        "name": tool_call["name"],
        "step": root_checkpoint(config),
        "run": step_memory().setdefault(__name__, uuid4().hex),
    }
    log = yield from _without_result(store, own, state, config)
    decision = decide(log, repeatable)
    if decision.action is Action.FAIL:
        yield store.append(entry(Event.ENDED, **own))
        return (yield from _refuse(tool_call, state, queue, decision, tool))
    yield store.append(entry(Event.CALLED, **own))
    try:
        return (yield from run)
    except GraphInterrupt:
        yield store.append(entry(Event.PAUSED, **own))
        raise


def _without_result(
    store: LogStore, own: dict[str, Any], state: Any, config: RunnableConfig
) -> Steps[list[dict[str, Any]]]:
    """The earlier starts that this call could repeat: its own, or one in a dropped step."""
    latest = {(call["node"], call["id"]): call for call in (yield from store.read())}
    started = [call for call in latest.values() if call["event"] == Event.CALLED]
    messages = as_dict(state).get("messages") or []
    answered = {
        message.tool_call_id
        for message in messages
        if message.type == "tool" and message.status == "success"
    }
    found = []
    for call in started:
        if (call["node"], call["id"]) == (own["node"], own["id"]):
            # Within one run of the node, it is a retry that the user's middleware has asked for.
            found += [call] if call["run"] != own["run"] else []
        elif call["step"] != own["step"] and call["id"] not in answered:
            thread_id = config["configurable"]["thread_id"]
            if (yield from was_dropped(checkpointer_of(config), thread_id, call["step"])):
                found.append(call)
    return found


def _refuse(
    tool_call: ToolCall, state: Any, queue: Queue, decision: Decision, tool: ToolOptions
) -> Steps[Any]:
    reason = f"{BROKE_OFF.text}\n{decision.reason}"
    summary = "This call did not run, because one like it may have run before the run broke off."
    update: dict[str, Any] = {}
    if task := queue.current:
        stamp = Stamp(digest(context.branch(ensure_config()), "stopped"), queue.next_order)
        ending = Ending("stopped", reason)
        task = yield from end_in_conversation(task, ending, stamp, tool.checker, messages=[])
        context.announce([task])
        summary += f' "{task["title"]}" has failed, and a person must look at it.'
        update = {"tasks": [task], **({} if queue.subagent else {"current_task": None})}
    message = Outcome("failed", summary).to_message(tool_call["id"], name=tool_call["name"])
    return Command(update={**update, "messages": [message]})
