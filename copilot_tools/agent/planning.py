"""A tool with which a model adds tasks that the user's code describes."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException
from langgraph.prebuilt import InjectedState
from langgraph.types import Command
from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import SkipJsonSchema

from .._errors import SetupError
from .._state import as_dict, has_sibling_calls, messages_key
from .._steps import Steps, arun_steps, call, run_steps
from .._text import plural, some
from ..attempts.history import PLANNING_TOOL_MARK
from ..respond.outcome import Outcome
from ..tasks.admission import admit, changed_while_open
from ..tasks.helpers import new_records, to_write
from ..tasks.records import TaskRecord
from ..tasks.state import missing_keys, uses_records
from ..tasks.view import Queue, titles
from .modes import as_planned
from .updates import visible_queue


class _Injected(BaseModel):
    """The arguments that the graph supplies, under names that a user's function will not have."""

    planning_state: Annotated[Any, InjectedState, SkipJsonSchema()] = Field(exclude=True)
    planning_call_id: Annotated[str, InjectedToolCallId, SkipJsonSchema()]


def planning_tool(function: Callable[..., Any]) -> BaseTool:
    """Make a tool from a function that returns a `Task`, or several. The tool adds them.

    So the model picks the work and its arguments, and your code supplies the check, the assignee
    and the dependencies. The function should only read. To turn a call down, it raises
    `ToolException`, whose message goes to the model.

    Args:
        function: A plain or async function with a docstring, as for `@tool`.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools import Task, TaskState
    >>> from copilot_tools.testing import ScriptedModel, tool_call
    >>> @planning_tool
    ... def plan_refund(order: str) -> Task:
    ...     "Plan the refund of an order."
    ...     return Task(f"Refund {order}", assignee="billing", changes={order: "refunded"})
    >>> model = ScriptedModel(script=[tool_call("plan_refund", order="A17"), "Planned."])
    >>> planner = create_agent(model, [plan_refund], state_schema=TaskState)
    >>> planner.invoke({"messages": "Refund A17."})["tasks"][0]["assignee"]
    'billing'
    """
    if isinstance(function, BaseTool) or not callable(function):
        raise TypeError(f"planning_tool takes a function, in place of @tool, not {function!r}.")
    if inspect.iscoroutinefunction(function):
        plain = StructuredTool.from_function(coroutine=function)
    else:
        plain = StructuredTool.from_function(function)
    own: Any = plain.args_schema

    def run(
        planning_state: Annotated[Any, InjectedState], planning_call_id: str, **args: Any
    ) -> Any:
        plan = partial(function, **args)
        return run_steps(_plan(plan, plain.name, planning_state, planning_call_id))

    async def arun(planning_state: Any, planning_call_id: str, **args: Any) -> Any:
        plan = partial(function, **args)
        return await arun_steps(_plan(plan, plain.name, planning_state, planning_call_id))

    return StructuredTool(
        name=plain.name,
        description=plain.description,
        args_schema=create_model(plain.name, __base__=(own, _Injected)),
        func=run,
        coroutine=arun,
        metadata={PLANNING_TOOL_MARK: True},
    )


def _plan(plan: Callable[[], Any], name: str, state: Any, call_id: str) -> Steps[Command[Any]]:
    values = as_dict(state)
    if not uses_records(values):
        raise missing_keys(f"The planning tool {name} needs TaskState.")
    queue = visible_queue(state, ensure_config())
    update: dict[str, Any] = {}
    try:
        tasks = _as_tasks((yield call(plan)), name)
        records = as_planned(new_records(values, queue, tasks), queue)
        _refuse_mistakes(records, queue, may_wait=has_sibling_calls(values, call_id))
    except ToolException as error:
        message = Outcome("failed", f"{error} No task was added.").to_message(call_id, name=name)
    else:
        update["tasks"] = to_write(values, queue, records)
        text = (
            f"Planned {plural(len(records), 'task')}: {some(titles(records)) or 'none is needed'}."
        )
        message = Outcome("done", text).to_message(call_id, name=name)
        message.content = f"{text} The work has yet to be done." if records else text
    return Command(update={**update, messages_key(values, call_id): [message]})


def _as_tasks(value: Any, name: str) -> list[Any]:
    if isinstance(value, str | Mapping):
        return [value]
    if not isinstance(value, Iterable):
        raise SetupError(f"The planning tool {name} must return a Task or several, not {value!r}.")
    return list(value)


def _refuse_mistakes(records: list[TaskRecord], queue: Queue, *, may_wait: bool) -> None:
    """The model's arguments can lead to each of these, so each goes back to the model."""
    team = queue.assigned.get("team") if queue.assigned else None
    for task in records:
        if team and task.get("assignee") not in team:
            raise ToolException(f"{task['title']!r} must be for one of {some(team, len(team))}.")
    try:
        admitted = admit(queue.records, records, may_wait=may_wait or bool(queue.assigned))
    except ValueError as error:
        raise ToolException(str(error)) from None
    known = {task["id"]: task for task in queue.records}
    for task in (known[record["id"]] for record in records if record["id"] in known):
        if task["status"] not in ("pending", "current"):
            raise ToolException(f"{task['title']!r} is {task['status']} already.")
    for task in changed_while_open(records, admitted):
        # Or a model could loosen a check, by planning its task again.
        if "planned" not in task or task["status"] != "pending" or task["attempts"]:
            raise ToolException(f"{task['title']!r} is in the queue, and you cannot change it.")
