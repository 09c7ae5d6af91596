"""The task-management tool: a thin shell over the queue's rules."""

from collections.abc import Mapping
from typing import Annotated, Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool
from langgraph.prebuilt import InjectedState
from langgraph.types import Command
from pydantic import ConfigDict, Field, WithJsonSchema, model_validator

from .._errors import SetupError
from .._state import as_dict, messages_key
from .._steps import Steps, arun_steps, run_steps
from ..attempts import history
from ..attempts.checks import Check, TaskChecker
from ..attempts.endings import Limits
from ..attempts.history import TASK_TOOL_MARK, Turn
from ..attempts.log import Repeatable
from ..attempts.task_rules import TaskRules, split_rules
from ..respond.outcome import Outcome
from ..tasks import context
from ..tasks.keys import idempotency_key
from ..tasks.records import FINISHED
from ..tasks.state import uses_records
from ..tasks.todos import as_todos
from ..tasks.view import Queue, titles
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.spec import Spec
from . import positions
from .arguments import MODES
from .handoff import HANDOFF_PREFIX, Injected
from .layout import check_layout
from .modes import Reply, ToolOptions
from .positions import CallPosition
from .replies import next_step
from .siblings import play
from .updates import publish, state_update, visible_queue

_WORLD = "task_tool_world"
_DESCRIPTION = "Keeps the list of tasks, for a job of several steps. It does none of their work."
_SNAPSHOT_SIZE = 20


def _nullable(schema: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [schema, {"type": "null"}]})


class _Arguments(Injected):
    # Strict for the model, and open here: every call must reach the tool, so that it is
    # answered with what is valid and so that its siblings can count on it.
    model_config = ConfigDict(extra="allow")

    mode: Annotated[Any, WithJsonSchema({"type": "string", "enum": list(MODES)})]
    new_tasks: Annotated[Any, _nullable({"type": "array", "items": {"type": "string"}})] = Field(
        None, description="Titles, for add_tasks."
    )
    note: Annotated[Any, _nullable({"type": "string"})] = Field(
        None, description="The result or reason."
    )
    task: Annotated[Any, _nullable({"type": "string"})] = Field(
        None, description="A title, if not the current or next task."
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
    rules: TaskRules = (),
    assignee: str | None = None,
) -> StructuredTool:
    """Make a task tool that checks each task before it is marked done.

    Args:
        world: Where `mark_done` looks for a task's `changes`. See `as_world`. For a `Journal`,
            use `TaskQueueMiddleware` instead.
        check: A function of the `TaskRecord`, plain or async, run on `mark_done`. It passes with
            `None` or `True`, and fails with `False`, a reason or a failed `Report`. It may be
            run more than once for one call, so it must only read.
        ignore, unordered, redact: How the world is compared and shown, as in `verify_state`.
        rules: Limits on what each task may change, as in `verify_state`, or a function from the
            task's record to its limits.
        max_attempts: A task fails when its check has failed this many times.
        auto_advance: Finishing a task also takes the next one, which saves a model call.
        name: The name that the model sees.
        assignee: Whose tasks it takes, beside those that have no assignee. By default that is the
            `name` of `create_agent`.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools import Task, TaskState
    >>> from copilot_tools.testing import ScriptedModel, task_call
    >>> tool = make_task_tool(world={"A17": "paid"}, max_attempts=1)
    >>> idle = ScriptedModel(script=[task_call("get_next"), task_call("mark_done"), "Refunded."])
    >>> job = {"messages": "Go.", "tasks": [Task("Refund A17", changes={"A17": "refunded"})]}
    >>> create_agent(idle, [tool], state_schema=TaskState).invoke(job)["tasks"][0]["status"]
    'failed'
    """
    shared, rules_of = split_rules(rules)
    spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=shared)
    checker = TaskChecker(world, check, spec, Limits(max_attempts, Repeatable()), rules_of=rules_of)
    if checker.records:
        raise SetupError(
            "A journal must know which task each tool call belongs to, and a tool cannot see the "
            "others. Use TaskQueueMiddleware(world=journal) or task_workers(world=journal)."
        )
    return build_task_tool(ToolOptions(checker, auto_advance, name, assignee=assignee))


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

    vars(run)[_WORLD] = tool.checker.world
    return StructuredTool(
        name=tool.name,
        description=_DESCRIPTION,
        args_schema=_Arguments,
        func=run,
        coroutine=arun,
        metadata={TASK_TOOL_MARK: True},
    )


def world_of(tool: BaseTool) -> Any:
    """The world of a task tool, or of its middleware. It is `None` for any other tool."""
    return getattr(getattr(tool, "func", None), _WORLD, None)


def _answer(
    state: Any, call_id: str, args: Mapping[str, Any], tool: ToolOptions
) -> Steps[Command[Any]]:
    values = as_dict(state)
    config = ensure_config()
    start = visible_queue(state, config, tool.assignee)
    key = messages_key(values, call_id)
    messages = values.get(key) or []
    this, previous = _turns(messages, call_id)
    tampered = previous is not None and positions.was_tampered_with(previous)
    if uses_records(values) and not start.assigned and _may_be_pruned(start, previous):
        yield from context.refuse_pruned_around(config)
    check_layout(state, messages, start, None if tampered else previous, tool.checker)
    if start.subagent and not uses_records(values):  # plain lists cannot say whose a task is
        refusal = Outcome("failed", "The queue is your caller's. Just do what you were asked.")
        return Command(update={key: [refusal.to_message(call_id, name=tool.name)]})

    position = CallPosition.of(this, tool.name, call_id, args)
    before, reply = yield from play(values, messages, this, position, (call_id, args), start, tool)
    queue = before.with_changes(reply.changed)
    yield from publish(state, start, reply.changed, config)
    update: dict[str, Any] = {}
    # A plain key takes one write in a step.
    if position.is_last or (reply.changed and uses_records(values)):
        update = state_update(state, start, queue, reply.changed)
    if tool.todos and position.is_last and uses_records(values) and not start.subagent:
        update["todos"] = as_todos(queue.records)

    lines = [f"Failed: {reply.text}" if reply.status == "failed" else reply.text]
    if tampered:
        lines.append(
            "One of your earlier queue calls was denied or edited, so the answers to that "
            f"message may be wrong. The queue is now:\n{queue.summary()}"
        )
    held = before.current["id"] if before.current else None
    now = queue.current["id"] if queue.current else None
    just_taken = now not in (None, held)
    worked = just_taken and not start.current and _has_worked(messages, tool.name)
    lines.append(next_step(queue, just_taken=just_taken, worked=worked))
    message = Outcome(reply.status, reply.text).to_message(call_id, name=tool.name)
    message.content = "\n".join(filter(None, lines))
    _describe(message, args.get("mode"), reply, queue)
    if message.artifact["finished"] and held == now:
        message.artifact["kept_current"] = True
    if queue.current and not uses_records(values):  # plain lists have no other place for it
        message.artifact["idempotency_key"] = idempotency_key(queue.current)
    if position.neighbours:
        message.artifact["call"] = positions.fingerprint(call_id, args)
        message.artifact["siblings"] = position.neighbours
    return Command(update={**update, key: [message]})


def _may_be_pruned(queue: Queue, previous: Turn | None) -> bool:
    """Whether it is worth a look at the checkpoints, because the queue has lost its first tasks."""
    counted = sum(previous.artifacts()[-1]["counts"].values()) if previous else 1
    return len(queue.records) < counted or any(task["position"] for task in queue.records[:1])


def _has_worked(messages: Any, name: str) -> bool:
    """Whether another tool has been called since the last task was finished."""
    for turn in history.turns_backwards(messages):
        if turn.ends_a_task or turn.attempt:
            break
        if any(c["name"] != name and not c["name"].startswith(HANDOFF_PREFIX) for c in turn.calls):
            return True
    return False


def _turns(messages: Any, call_id: str) -> tuple[Turn | None, Turn | None]:
    """The turn that holds this call, and the last one before it that the tool answered."""
    this = None
    for index, turn in enumerate(history.turns_backwards(messages)):
        if index == 0 and any(call["id"] == call_id for call in turn.unanswered()):
            this = turn
        elif turn.artifacts():
            return this, turn
    return this, None


def _describe(message: ToolMessage, mode: Any, reply: Reply, queue: Queue) -> None:
    current = queue.current
    changed = reply.changed[:_SNAPSHOT_SIZE]
    groups = {status: queue.having(status) for status in ("pending", "current", "done", "failed")}
    message.artifact = {
        "outcome": reply.status,
        "mode": mode if mode in MODES else None,
        "current_task": current["title"] if current else None,
        "counts": {status: len(found) for status, found in groups.items()},
        "ids": [task["id"] for task in changed],
        "finished": [t["title"] for t in changed if t["status"] in FINISHED],
    }
    if mode == "status":
        groups |= {"blocked": queue.blocked(), "double_claimed": queue.double_claimed()}
        message.artifact["snapshot"] = {k: titles(v[:_SNAPSHOT_SIZE]) for k, v in groups.items()}


task_management_tool = make_task_tool()
task_management_tool.__doc__ = """The tool with which a model adds, takes and finishes tasks.

It takes the model's word that a task is done. `make_task_tool` makes one that checks.

Args:
    mode: `add_tasks`, `get_next`, `mark_done`, `mark_failed`, `cancel` or `status`.
    new_tasks: The titles to add, for `add_tasks`.
    note: The result for `mark_done`, or the reason for `mark_failed` or `cancel`.
    task: The id or the title of a task, where another than the next or the current one is meant.

>>> from langchain.agents import create_agent
>>> from copilot_tools import TaskState, task_lists
>>> from copilot_tools.testing import ScriptedModel, task_call
>>> model = ScriptedModel(script=[task_call("get_next"), task_call("mark_done"), "Done."])
>>> agent = create_agent(model, [task_management_tool], state_schema=TaskState)
>>> task_lists(agent.invoke({"messages": "Go.", "tasks": ["Refund A17"]}))["done_tasks"]
['Refund A17']
"""
