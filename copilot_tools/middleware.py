"""The queue for `create_agent` and deepagents, in one line."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Annotated, Any, NotRequired, Required
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import AIMessage, AnyMessage, RemoveMessage, SystemMessage
from langchain_core.messages.utils import convert_to_messages
from langchain_core.runnables import ensure_config
from langgraph.graph import add_messages
from langgraph.types import Command

from ._extras import require
from ._langgraph.channels import delta_channel
from ._langgraph.nodes import run_loop
from ._steps import Step, Steps, arun_steps, run_steps, run_steps_beside
from .agent import prompt, thinking
from .agent.call_guard import run_once
from .agent.journalled_calls import run_in_task
from .agent.reminders import Reminders, after_stop
from .agent.replies import ToolOptions
from .agent.review import failures_to_record, with_calls_disabled
from .agent.tool import build_task_tool, visible_queue
from .attempts.checks import Check, TaskChecker
from .attempts.endings import Limits
from .attempts.history import is_bookkeeping, is_from_user
from .attempts.log import Repeatable
from .tasks.context import refuse_pruned_around
from .tasks.records import digest, merge
from .tasks.state import CurrentTask, TaskQueue, read_queue
from .tasks.todos import Todos, as_todos
from .verify.diff.paths import Ignore, Redact, Unordered
from .verify.rules.files import Rules
from .verify.spec import Spec

require("langchain", "agents")

from langchain.agents.middleware import AgentMiddleware, AgentState, hook_config
from langchain.agents.middleware.types import (
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    PrivateStateAttr,
    ToolCallRequest,
)

__all__ = ["SYSTEM_PROMPT", "CompactState", "TaskQueueMiddleware"]

SYSTEM_PROMPT = (
    "You have a task queue, in task_management_tool. Add any work that has several steps. "
    "Take one task with get_next, do it, read the results, then call mark_done, or mark_failed "
    "with the reason. Go on until no task is left. Report as done only what the queue has as done."
)
"""What `TaskQueueMiddleware` adds to the agent's system prompt. Extend it or replace it.

>>> from copilot_tools.middleware import TaskQueueMiddleware
>>> middleware = TaskQueueMiddleware(system_prompt=SYSTEM_PROMPT + " Answer in French.")
>>> SYSTEM_PROMPT.split(",")[0]
'You have a task queue'
"""


def _add_all_messages(messages: Any, writes: Sequence[Any]) -> Any:
    """One merge is far quicker than many, so writes are gathered until one needs the result."""
    gathered: Any = []
    for write in writes:
        batch = convert_to_messages(write if isinstance(write, list) else [write])
        if not any(isinstance(message, RemoveMessage) or not message.id for message in batch):
            gathered += batch
            continue
        messages = add_messages(messages, gathered)
        gathered = []
        # The writes are replayed on every read, so a missing id must not be a random one.
        seed = digest(messages[-1].id if messages else None, [message.content for message in batch])
        ids = (str(uuid5(NAMESPACE_OID, f"{seed}{index}")) for index in range(len(batch)))
        named: Any = [
            m.model_copy(update={"id": m.id or new}) for m, new in zip(batch, ids, strict=True)
        ]
        messages = add_messages(messages, named)
    return add_messages(messages, gathered) if gathered else messages


class CompactState(AgentState[Any]):
    """Agent state that stores each message once, not again in every checkpoint.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools.testing import ScriptedModel
    >>> agent = create_agent(ScriptedModel(script=["Hello."]), state_schema=CompactState)
    >>> [message.content for message in agent.invoke({"messages": "Hi."})["messages"]]
    ['Hi.', 'Hello.']
    """

    messages: Required[Annotated[list[AnyMessage], delta_channel(_add_all_messages)]]


class _State(AgentState[Any]):
    tasks: NotRequired[TaskQueue]
    current_task: NotRequired[CurrentTask]
    task_reminders: NotRequired[Annotated[Reminders, PrivateStateAttr]]
    tasks_announced: NotRequired[Annotated[list[str], PrivateStateAttr]]


class _StateWithTodos(_State):
    todos: NotRequired[Todos]


class TaskQueueMiddleware(AgentMiddleware[_State, Any, Any]):
    """Gives an agent the task state, the tool and a prompt, and keeps it from stopping early.

    It yields to a guardrail, a call limit, a refusal, a `return_direct` tool and a question for
    the user. List it last, so that it sees the prompt after any trimming.

    Args:
        world, check, ignore, unordered, redact, rules, max_attempts, auto_advance: As in
            `make_task_tool`. Here the world may also be a `Journal`, which undoes the writes of a
            task that fails.
        max_reminders: How often the agent is sent back without finishing a task in between.
            After that the run ends with a message that lists the open tasks.
        fold_finished: Leave the messages about finished tasks out of the prompt, many at a time.
        system_prompt: Added to the agent's own. It never changes, so prompt caching holds.
        todos: Mirror the queue in `state["todos"]`, in the shape of LangChain's `write_todos`.
        repeatable: The tools that may run again after a crash, or `True` for all. See
            `task_workers`. If any other call was under way then, its task fails.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools.testing import ScriptedModel, task_call
    >>> script = ["All done!", task_call("get_next"), task_call("mark_done"), "Now it is."]
    >>> agent = create_agent(ScriptedModel(script=script), middleware=[TaskQueueMiddleware()])
    >>> agent.invoke({"messages": "Go.", "tasks": ["Refund A17"]})["tasks"][0]["status"]
    'done'
    """

    state_schema = _State

    def __init__(
        self,
        *,
        world: Any = None,
        check: Check | None = None,
        ignore: Ignore | None = None,
        max_attempts: int = 3,
        auto_advance: bool = False,
        max_reminders: int = 3,
        fold_finished: bool = False,
        system_prompt: str = SYSTEM_PROMPT,
        unordered: Unordered | None = None,
        redact: Redact = (),
        rules: Rules = (),
        todos: bool = False,
        repeatable: bool | Collection[Any] = False,
    ) -> None:
        if max_reminders < 0:
            raise ValueError(f"max_reminders cannot be negative: {max_reminders}.")
        spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=rules)
        self._checker = TaskChecker(
            world, check, spec, Limits(max_attempts, Repeatable.of(repeatable))
        )
        self._options = ToolOptions(self._checker, auto_advance, todos=todos)
        if todos:
            self.state_schema = _StateWithTodos
        self.tools = [build_task_tool(self._options)]
        self._max_reminders = max_reminders
        self._fold_finished = fold_finished
        self._system_prompt = system_prompt
        self._auto_advance = auto_advance

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """Start this turn's count of reminders, and note whether tasks are waiting already."""
        config = ensure_config()
        queue = visible_queue(state, config)
        if not queue.assigned and (not queue.records or queue.records[0]["position"]):
            run_steps_beside(run_loop(config), partial(refuse_pruned_around, config))
        last = state["messages"][-1:]
        update: dict[str, Any] = {"task_reminders": {"sent": 0, "finished": queue.finished_count}}
        if last and is_from_user(last[0]) and last[0].id and not queue.current and queue.ready():
            # Kept, so that later prompts begin as this one does, and the provider's cache holds.
            update["tasks_announced"] = [*state.get("tasks_announced", ()), last[0].id]
        return self._mirrored(state, update)

    def _mirrored(self, state: _State, update: dict[str, Any]) -> dict[str, Any]:
        if not self._options.todos:
            return update
        records = merge(read_queue(state).records, update.get("tasks", ()))
        return {**update, "todos": as_todos(records)}

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> Any:
        """Add the system prompt, fold finished work, and keep the current task in sight."""
        request = self._shaped(request)
        return self._with_failures(_checked(handler(request), request), request)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Any:
        """The async form of `wrap_model_call`."""
        request = self._shaped(request)
        return self._with_failures(_checked(await handler(request), request), request)

    def _with_failures(self, response: ModelResponse[Any], request: ModelRequest[Any]) -> Any:
        if records := failures_to_record(request.state, self._auto_advance):
            return ExtendedModelResponse(response, Command(update={"tasks": records}))
        return response

    def _shaped(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        announced: Any = request.state.get("tasks_announced", ())
        messages = prompt.with_tasks_announced(request.messages, announced)
        messages = prompt.fold(messages) if self._fold_finished else messages
        messages = prompt.with_current_task(messages, visible_queue(request.state, ensure_config()))
        messages = prompt.with_turns_taken(messages)
        system = request.system_message
        if self._system_prompt:
            own = system.content if system else ""
            system = SystemMessage(
                f"{own}\n\n{self._system_prompt}".lstrip()
                if isinstance(own, str)
                else [*own, {"type": "text", "text": f"\n\n{self._system_prompt}"}]
            )
        request = request.override(messages=messages, system_message=system)
        if any(map(thinking.has_thinking, messages)):
            return request.override(messages=thinking.keep_valid(_setup(request), messages)[0])
        return request

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        """Keep a call from running twice, and on a journal record its writes as the task's."""
        return run_steps(self._in_task(request, handler))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        """The async form of `wrap_tool_call`."""
        return await arun_steps(self._in_task(request, handler))

    def _in_task(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Steps[Any]:
        run = Step(partial(handler, request), partial(handler, request))
        tool_call = request.tool_call
        if is_bookkeeping(tool_call["name"], getattr(request.tool, "metadata", None)):
            return (yield run)
        recorded = run_in_task(tool_call, request.state, run, self._options)
        return (yield from run_once(tool_call, request.state, recorded, self._options))

    # After the agent, not after each model call, which would add a step to every turn.
    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """Send the agent back if it stopped with tasks open, unless the run was meant to end."""
        update = run_steps(after_stop(state, self._checker, self._max_reminders))
        return self._mirrored(state, update) or None

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """The async form of `after_agent`."""
        update = await arun_steps(after_stop(state, self._checker, self._max_reminders))
        return self._mirrored(state, update) or None


def _setup(request: ModelRequest[Any]) -> list[Any]:
    """What a thinking block's signature covers, apart from the messages."""
    tools = [str(t) if isinstance(t, dict) else [t.name, t.description] for t in request.tools]
    return [request.system_message.text if request.system_message else "", tools]


def _checked(response: ModelResponse[Any], request: ModelRequest[Any]) -> ModelResponse[Any]:
    """The response with no call that was cut off, and with a note of the prompt that it answers."""
    reply = response.result[0] if response.result else None
    if not isinstance(reply, AIMessage):
        return response
    if thinking.has_thinking(reply):
        stamp = thinking.keep_valid(_setup(request), request.messages)[1]
        reply.response_metadata[thinking.PROMPT_DIGEST] = stamp
    needs_signal = getattr(request.model, "require_finish_signal", None) is not False
    disabled = with_calls_disabled(reply, needs_signal=needs_signal)
    return ModelResponse([disabled]) if disabled else response
