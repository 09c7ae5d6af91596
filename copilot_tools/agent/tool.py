"""The task-management tool: a thin shell over the queue's rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any
from uuid import uuid4

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import InjectedToolCallId, StructuredTool
from langgraph.prebuilt import InjectedState
from langgraph.types import Command
from pydantic import Field, WithJsonSchema, model_validator

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of
from .._state import as_dict
from .._steps import Steps, arun_steps, run_steps
from ..attempts import history
from ..attempts.checks import Check, TaskChecker
from ..attempts.endings import Limits
from ..attempts.history import TASK_TOOL_MARK, Turn
from ..attempts.log import Repeatable
from ..respond.outcome import Outcome, with_guidance
from ..tasks import context
from ..tasks.keys import idempotency_key
from ..tasks.records import digest
from ..tasks.state import LIST_KEYS, missing_keys, no_task, read_queue, uses_records
from ..tasks.todos import as_todos
from ..tasks.view import Queue, titles
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.rules.files import Rules
from ..verify.spec import Spec
from . import positions
from .dropped_steps import remember
from .handoff import HANDOFF_PREFIX, Injected
from .positions import CallPosition
from .replies import MODES, CallContext, Reply, ToolOptions, apply, next_step

_DESCRIPTION = """\
Keep track of the shared task queue. This tool does none of the tasks' work. Modes:
add_tasks: append new_tasks.
get_next: take the next task as your current task.
mark_done: finish the current task, once its work has really succeeded.
mark_failed: give up on the current task.
status: list current, pending, done and failed tasks."""
_SNAPSHOT_SIZE = 20


def _nullable(schema: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [schema, {"type": "null"}]})


class _Arguments(Injected):
    # Strict for the model, and open here: every call must reach the tool, so that it is
    # answered with what is valid and so that its siblings can count on it.
    mode: Annotated[Any, WithJsonSchema({"type": "string", "enum": list(MODES)})]
    new_tasks: Annotated[Any, _nullable({"type": "array", "items": {"type": "string"}})] = Field(
        None, description="Task titles. Required for add_tasks."
    )
    note: Annotated[Any, _nullable({"type": "string"})] = Field(
        None, description="The result for mark_done, or the reason for mark_failed."
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, args: dict[str, Any]) -> dict[str, Any]:
        if "state" not in args:
            raise TypeError("The task tool needs the graph's state: run it in a ToolNode or agent.")
        return {"mode": None, **args}


def make_task_tool(
    *,
    world: Any = None,
    check: Check | None = None,
    ignore: Ignore | None = None,
    max_attempts: int = 3,
    auto_advance: bool = False,
    name: str = "task_management_tool",
    unordered: Unordered | None = None,
    redact: Redact = (),
    rules: Rules = (),
) -> StructuredTool:
    """Make a task tool that checks each task before it is marked done.

    Args:
        world: Where `mark_done` looks for a task's `changes`. See `as_world`. For a `Journal`,
            use `TaskQueueMiddleware` instead.
        check: A function of the `TaskRecord`, plain or async, run on `mark_done`. It passes with
            `None` or `True`, and fails with `False`, a reason or a failed `Report`. It may be
            run more than once for one call, so it must only read.
        ignore, unordered, redact: How the world is compared and shown, as in `verify_state`.
        rules: Limits on what each task may change, as in `verify_state`.
        max_attempts: A task fails when its check has failed this many times.
        auto_advance: Finishing a task also takes the next one, which saves a model call.
        name: The name that the model sees.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools import Task, TaskState
    >>> from copilot_tools.testing import ScriptedModel, task_call
    >>> tool = make_task_tool(world={"A17": "paid"}, max_attempts=1)
    >>> idle = ScriptedModel(script=[task_call("get_next"), task_call("mark_done"), "Refunded."])
    >>> job = {"messages": "Go.", "tasks": [Task("Refund A17", changes={"A17": "refunded"})]}
    >>> create_agent(idle, [tool], state_schema=TaskState).invoke(job)["tasks"][0]["status"]
    'failed'
    """
    spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=rules)
    checker = TaskChecker(world, check, spec, Limits(max_attempts, Repeatable()))
    if checker.records:
        raise SetupError(
            "A journal must know which task each tool call belongs to, and a tool cannot see the "
            "others. Use TaskQueueMiddleware(world=journal) or task_workers(world=journal)."
        )
    return build_task_tool(ToolOptions(checker, auto_advance, name))


def build_task_tool(tool: ToolOptions) -> StructuredTool:
    """The task tool, from options that have been checked already."""

    def run(
        state: Annotated[Any, InjectedState],
        tool_call_id: Annotated[str, InjectedToolCallId],
        **args: Any,
    ) -> Command[Any]:
        return run_steps(_answer(state, tool_call_id, args, tool))

    async def arun(state: Any, tool_call_id: str, **args: Any) -> Command[Any]:
        return await arun_steps(_answer(state, tool_call_id, args, tool))

    advance = "\nmark_done and mark_failed also take the next task." if tool.auto_advance else ""
    return StructuredTool(
        name=tool.name,
        description=_DESCRIPTION + advance,
        args_schema=_Arguments,
        func=run,
        coroutine=arun,
        metadata={TASK_TOOL_MARK: True},
    )


def _answer(
    state: Any, call_id: str, args: Mapping[str, Any], tool: ToolOptions
) -> Steps[Command[Any]]:
    """Calls in one message all see the same state, so each first plays those before it."""
    values = as_dict(state)
    config = ensure_config()
    start = visible_queue(state, config)
    messages = values.get("messages") or []
    this, previous = _turns(messages, call_id)
    tampered = previous is not None and positions.was_tampered_with(previous)
    if uses_records(values) and not start.assigned and _may_be_pruned(start, previous):
        yield from context.refuse_pruned_around(config)
    _check_layout(state, start, None if tampered else previous, tool.checker)

    if start.subagent and not uses_records(values):  # plain lists cannot say whose a task is
        refusal = Outcome("failed", "The queue is your caller's. Just do what you were asked.")
        return Command(update={"messages": [refusal.to_message(call_id, name=tool.name)]})
    position = CallPosition.of(this, tool.name, call_id, args)
    adds = any(step_args.get("mode") == "add_tasks" for _, step_args in position.calls_so_far)
    source = context.origin(values, config) if adds else ""
    branch = context.branch(config)
    queue = start
    thread = config.get("configurable", {}).get("thread_id")
    reply = Reply(Outcome("failed", "Identical calls share one id. Send them one at a time."))
    held = None
    can_fail = uses_records(values) or "failed_tasks" in values
    busy = any(not other.startswith(HANDOFF_PREFIX) for other in position.other_tools)
    for step_id, step_args in position.calls_so_far:
        origin = digest(source, step_id)
        claim = digest(branch, step_id)
        # What came before this message has no bearing on a task that is taken in it.
        is_new = not (
            queue.current and start.current and queue.current["id"] == start.current["id"]
        )
        seen = messages
        if this:
            own = positions.before_next_task(this, step_id, tool.auto_advance)
            seen = [*([] if is_new else messages[: this.begin]), this.reply, *own]
        token = digest(this.reply.id if this and this.reply.id else uuid4().hex, claim, thread)
        call = CallContext(tool, can_fail, busy, origin, claim, token, seen, messages)
        held = queue.current and queue.current["id"]
        reply = yield from apply(queue, step_args, call)
        queue = reply.after(queue)
    if not start.assigned:  # task_workers reports on its own tasks, once it has checked them
        context.announce(reply.changed)
    if uses_records(values):
        yield from remember(reply.changed, config)

    update: dict[str, Any] = {}
    if uses_records(values):
        if reply.changed:
            update["tasks"] = list(reply.changed)
        if (reply.changed or position.is_last) and not start.subagent:
            update["current_task"] = queue.current["title"] if queue.current else no_task(state)
        if tool.todos and position.is_last and not start.subagent:
            update["todos"] = as_todos(queue.records)
    elif position.is_last:  # a plain key takes one write in a step
        update = _changed_lists(state, start, queue)

    if tampered:
        reply = reply.plus(
            "\nOne of your earlier queue calls was denied or edited, so the answers to that "
            f"message may be wrong. The queue is now:\n{queue.summary()}"
        )
    message = reply.outcome.to_message(call_id, name=tool.name)
    just_taken = any(t["status"] == "current" and t["id"] != held for t in reply.changed)
    worked = just_taken and not start.current and _has_worked(messages, tool.name)
    step = next_step(queue, tool.name, just_taken=just_taken, worked=worked)
    message.content = with_guidance(reply.outcome, step)
    _describe(message, args.get("mode"), reply, queue)
    if queue.current and not uses_records(values):  # plain lists have no other place for it
        message.artifact["idempotency_key"] = idempotency_key(queue.current)
    if len(position.siblings) > 1:
        message.artifact["call"] = positions.fingerprint(call_id, args)
        message.artifact["siblings"] = position.siblings
    return Command(update={**update, "messages": [message]})


def _may_be_pruned(queue: Queue, previous: Turn | None) -> bool:
    """Whether it is worth a look at the checkpoints, because the queue has lost its first tasks."""
    counted = sum(previous.artifacts()[-1]["counts"].values()) if previous else 1
    return len(queue.records) < counted or any(task["position"] for task in queue.records[:1])


def _has_worked(messages: Any, name: str) -> bool:
    """Whether another tool has been called since the last task was finished."""
    for turn in history.turns_backwards(messages):
        if any(artifact["finished"] for artifact in turn.artifacts()):
            break
        if any(c["name"] != name and not c["name"].startswith(HANDOFF_PREFIX) for c in turn.calls):
            return True
    return False


def visible_queue(state: Any, config: RunnableConfig) -> Queue:
    """The queue as the agent that is running may work it."""
    queue = read_queue(state)
    subagent = context.subagent(config)
    if uses_records(as_dict(state)):
        context.refuse_shallow(checkpointer_of(config))
    return replace(queue, subagent=subagent) if subagent else queue


def _turns(messages: Any, call_id: str) -> tuple[Turn | None, Turn | None]:
    """The turn that holds this call, and the last one before it that the tool answered."""
    this = None
    for index, turn in enumerate(history.turns_backwards(messages)):
        if index == 0 and any(call["id"] == call_id for call in turn.unanswered()):
            this = turn
        elif turn.artifacts():
            return this, turn
    return this, None


def _check_layout(state: Any, queue: Queue, previous: Turn | None, checker: TaskChecker) -> None:
    """LangGraph drops writes to undeclared keys, so a dict state gives itself away a call late."""
    values = as_dict(state)
    last = previous.artifacts()[-1] if previous else None
    if uses_records(values):
        if last and not queue.records and positions.open_tasks_reported(values.get("messages")):
            raise missing_keys("Tasks that an earlier call left open did not reach this agent.")
        shrank = last and sum(last["counts"].values()) > len(queue.records) > 0
        if last and shrank and [task["id"] for task in queue.records] == last["ids"]:
            raise missing_keys("`tasks` kept only the last write, so it lacks the queue's reducer.")
        return
    if checker.check or checker.world:
        raise missing_keys("Checked completion needs TaskState: plain lists cannot count attempts.")
    absent = [key for key in LIST_KEYS[:3] if key not in values]
    if absent and (last or not isinstance(state, Mapping)):
        raise missing_keys(f"The state lacks {absent}, so task changes are being dropped.")


def _changed_lists(state: Any, before: Queue, after: Queue) -> dict[str, Any]:
    """Unset keys are written too. The next call then sees which of them the state declares."""
    values = as_dict(state)
    old = dict(before.lists())
    return {
        key: no_task(state) if new is None else new
        for key, new in after.lists().items()
        if new != old[key] or key not in values
    }


def _describe(message: ToolMessage, mode: Any, reply: Reply, queue: Queue) -> None:
    current = queue.current
    changed = reply.changed[:_SNAPSHOT_SIZE]
    groups = {status: queue.having(status) for status in ("pending", "current", "done", "failed")}
    message.artifact = {
        "outcome": reply.outcome.status,
        "mode": mode if mode in MODES else None,
        "current_task": current["title"] if current else None,
        "counts": {status: len(found) for status, found in groups.items()},
        "ids": [task["id"] for task in changed],
        "finished": [t["title"] for t in changed if t["status"] in ("done", "failed")],
    }
    if mode == "status":
        groups |= {"blocked": queue.blocked(), "double_claimed": queue.double_claimed()}
        message.artifact["snapshot"] = {k: titles(v[:_SNAPSHOT_SIZE]) for k, v in groups.items()}


task_management_tool = make_task_tool()
task_management_tool.__doc__ = """The tool with which a model adds, takes and finishes tasks.

It takes the model's word that a task is done. `make_task_tool` makes one that checks.

Args:
    mode: `add_tasks`, `get_next`, `mark_done`, `mark_failed` or `status`.
    new_tasks: The titles to add, for `add_tasks`.
    note: The result for `mark_done`, or the reason for `mark_failed`.

>>> from langchain.agents import create_agent
>>> from copilot_tools import TaskState, task_lists
>>> from copilot_tools.testing import ScriptedModel, task_call
>>> model = ScriptedModel(script=[task_call("get_next"), task_call("mark_done"), "Done."])
>>> agent = create_agent(model, [task_management_tool], state_schema=TaskState)
>>> task_lists(agent.invoke({"messages": "Go.", "tasks": ["Refund A17"]}))["done_tasks"]
['Refund A17']
"""
