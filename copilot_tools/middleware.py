"""The queue for `create_agent` and deepagents, in one line."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NotRequired, Required
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import AIMessage, AnyMessage, RemoveMessage, SystemMessage
from langchain_core.messages.utils import convert_to_messages
from langchain_core.runnables import ensure_config
from langgraph.graph import add_messages
from langgraph.types import Command

from ._errors import SetupError
from ._extras import require
from ._langgraph.builders import builder_of_caller, replace_messages_channel
from ._langgraph.channels import delta_channel
from ._langgraph.checkpoints import checkpointer_of, graph_around
from ._steps import Step, Steps, arun_steps, run_steps
from .agent import prompt, thinking
from .agent.call_guard import run_once
from .agent.evidence import mark_queue_changes
from .agent.handoff import carrying_queue
from .agent.handout import Handout
from .agent.held_calls import run_holding_calls
from .agent.journalled_calls import run_in_task
from .agent.layout import refuse_lost_in_handoff
from .agent.modes import ToolOptions
from .agent.review import failures_to_record, with_calls_disabled, with_whole_arguments
from .agent.stopping import TURN_KEY, Stop, TurnCounts, counts_at_start
from .agent.stuck import STUCK_KEY, why_stuck
from .agent.tool import build_task_tool
from .agent.updates import visible_queue
from .attempts.checks import Check, TaskChecker
from .attempts.effects.declaration import refuse_namesakes
from .attempts.endings import Limits
from .attempts.history import (
    ATTEMPT_KEY,
    REMINDER_NAME,
    WORK_KEY,
    attempt_name,
    attempt_turns,
    is_bookkeeping,
)
from .attempts.log import Repeatable
from .attempts.stops import is_by_model
from .attempts.task_rules import TaskRules, split_rules
from .tasks.context import refuse_pruned, refuse_pruned_around
from .tasks.records import TaskRecord, digest, revised
from .tasks.state import CurrentTask, TaskQueue
from .tasks.todos import Todos
from .tasks.view import Queue
from .verify.diff.paths import Ignore, Redact, Unordered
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

# With each sentence that we tried to add, a small model wrote more of its calls as text.
SYSTEM_PROMPT = "You have a task queue."
"""What `TaskQueueMiddleware` adds to the agent's system prompt. Extend it or replace it.

>>> from copilot_tools.middleware import TaskQueueMiddleware
>>> middleware = TaskQueueMiddleware(system_prompt=SYSTEM_PROMPT + " Answer in French.")
>>> SYSTEM_PROMPT
'You have a task queue.'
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
    task_turn: NotRequired[Annotated[TurnCounts, PrivateStateAttr]]
    messages_are_deltas: NotRequired[Annotated[bool, PrivateStateAttr]]


class _StateWithTodos(_State):
    todos: NotRequired[Todos]


class TaskQueueMiddleware(AgentMiddleware[_State, Any, Any]):
    """Hands an agent its tasks one at a time, and keeps it from stopping early.

    The agent gets the task state, the tool and a prompt. The middleware yields to a guardrail, a
    call limit, a refusal, a `return_direct` tool and a question for the user. List it last, so that
    it sees the prompt after any trimming.

    Args:
        world, check, ignore, unordered, redact, rules, max_attempts, auto_advance, assignee: As in
            `make_task_tool`. Here the world may also be a `Journal`, which undoes the writes of a
            task that fails.
        max_reminders: How often the agent is sent back to one task. Then that task fails.
        fold_finished: Leave the messages about finished tasks out of the prompt.
        system_prompt: Added to the agent's own. It never changes, so prompt caching holds.
        todos: Mirror the queue in `state["todos"]`, in the shape of LangChain's `write_todos`.
        repeatable: The tools that may run again, or `True` for all. See `task_workers`. If any
            other call was under way in a crash, its task fails.
        effects: Each `effect` that the agent may call. The calls are held, and are sent once the
            current task has passed its checks.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools.testing import ScriptedModel, tool_call
    >>> def refund(order: str) -> str:
    ...     "Refund an order."
    ...     return "Refunded."
    >>> model = ScriptedModel(script=["All done!", tool_call("refund", order="A17"), "Now it is."])
    >>> agent = create_agent(model, [refund], middleware=[TaskQueueMiddleware()])
    >>> agent.invoke({"messages": "Go.", "tasks": ["Refund A17"]})["tasks"][0]["result"]
    'Now it is.'
    """

    state_schema = _State

    def __init__(
        self,
        *,
        world: Any = None,
        check: Check | None = None,
        ignore: Ignore | None = None,
        max_attempts: int = 3,
        auto_advance: bool = True,
        max_reminders: int = 3,
        fold_finished: bool = True,
        system_prompt: str = SYSTEM_PROMPT,
        unordered: Unordered | None = None,
        redact: Redact = (),
        rules: TaskRules = (),
        todos: bool = False,
        repeatable: bool | Collection[Any] = False,
        assignee: str | None = None,
        effects: Collection[Any] = (),
    ) -> None:
        if max_reminders < 0:
            raise ValueError(f"max_reminders cannot be negative: {max_reminders}.")
        shared, rules_of = split_rules(rules)
        spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact, rules=shared)
        limits = Limits(max_attempts, Repeatable.of(repeatable))
        checker = TaskChecker(world, check, spec, limits, effects, rules_of=rules_of)
        self._options = ToolOptions(
            checker, auto_advance, todos=todos, assignee=assignee, has_middleware=True
        )
        if todos:
            self.state_schema = _StateWithTodos
        self.tools = [build_task_tool(self._options)]
        self._max_reminders = max_reminders
        self._fold_finished = fold_finished
        self._system_prompt = system_prompt
        self._has_seen_builder = False

    @property
    def name(self) -> str:
        """The name of the middleware's nodes.

        `create_agent` asks for it while it builds the graph, which is the one chance to make the
        graph store messages as `CompactState` does.
        """
        if builder := builder_of_caller():
            replace_messages_channel(builder, delta_channel(_add_all_messages))
            self._has_seen_builder = True
        return super().name

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """Go on with the current task, or hand out the next."""
        return run_steps(self._begin_turn(state))

    async def abefore_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """The async form of `before_agent`."""
        return await arun_steps(self._begin_turn(state))

    def _begin_turn(self, state: _State) -> Steps[dict[str, Any]]:
        config = ensure_config()
        handout = Handout(state, self._options)
        queue = handout.queue
        if state.get("messages_are_deltas") and not self._has_seen_builder:
            raise SetupError(
                "This thread's messages are stored as `CompactState` stores them, and this agent "
                "cannot read them. Build it with `state_schema=CompactState`."
            )
        if not queue.assigned:
            if not queue.records or queue.records[0]["position"]:
                yield from refuse_pruned_around(config)
            if checkpointer_of(config):
                yield from refuse_pruned(graph_around(config), "messages")
        refuse_lost_in_handoff(state["messages"], queue)
        yield from handout.begin_turn()
        facts = {TURN_KEY: counts_at_start(queue), "messages_are_deltas": self._has_seen_builder}
        return handout.update() | facts

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> Any:
        """Ask the model about the current task, unless it is stuck there."""
        return run_steps(self._ask(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Any:
        """The async form of `wrap_model_call`."""
        return await arun_steps(self._ask(request, handler))

    def _ask(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Steps[Any]:
        state = request.state
        records = failures_to_record(state, self._options.assignee)
        queue = visible_queue(state, ensure_config(), self._options.assignee).with_changes(records)
        task = queue.current
        if task and (stuck := why_stuck(attempt_turns(state["messages"], task))):
            facts = {ATTEMPT_KEY: attempt_name(task), STUCK_KEY: stuck}
            response = ModelResponse(
                [AIMessage(stuck, name=REMINDER_NAME, response_metadata=facts)]
            )
        else:
            request = self._shaped(request, queue)
            response = yield Step(partial(handler, request), partial(handler, request))
            response = _checked(response, request, task)
        work = response.result[0].response_metadata.get(WORK_KEY, ()) if response.result else ()
        if task and "tools" in task and not set(work) <= set(task["tools"]):
            # In the record too, since a summary may replace the message.
            records.append(revised(task, tools=sorted({*task["tools"], *work})))
        if records:
            return ExtendedModelResponse(response, Command(update={"tasks": records}))
        return response

    def _shaped(self, request: ModelRequest[Any], queue: Queue) -> ModelRequest[Any]:
        messages = prompt.for_current_task(request.messages, queue, folds=self._fold_finished)
        messages = prompt.with_turns_taken(list(map(with_whole_arguments, messages)))
        system = request.system_message
        if self._system_prompt:
            own = system.content if system else ""
            system = SystemMessage(
                f"{own}\n\n{self._system_prompt}".lstrip()
                if isinstance(own, str)
                else [*own, {"type": "text", "text": f"\n\n{self._system_prompt}"}]
            )
        request = request.override(messages=messages, system_message=system)
        if not any(map(thinking.has_thinking, messages)):
            return request
        valid = thinking.keep_valid(_setup(request), messages)[0]
        if thinking.breaks_tool_loop(messages, valid):
            valid.append(prompt.note("Go on."))
        return request.override(messages=valid)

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
            return carrying_queue((yield run), request.state)
        refuse_namesakes(filter(None, [request.tool]), self._options.checker.effects)
        work = self._work(request, run)
        return (yield from run_holding_calls(tool_call, request.state, work, self._options))

    def _work(self, request: ToolCallRequest, run: Step) -> Steps[Any]:
        recorded = run_in_task(request.tool_call, request.state, run, self._options)
        result = yield from run_once(request.tool_call, request.state, recorded, self._options)
        mark_queue_changes(result)
        return carrying_queue(result, request.state)

    # After the agent, not after each model call, which would add a step to every turn.
    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """End the task and hand out the next, or send the agent back, or let the run end."""
        return run_steps(Stop(state, self._options, self._max_reminders).update()) or None

    @hook_config(can_jump_to=["model"])
    async def aafter_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """The async form of `after_agent`."""
        return await arun_steps(Stop(state, self._options, self._max_reminders).update()) or None


def _setup(request: ModelRequest[Any]) -> list[Any]:
    """What a thinking block's signature covers, apart from the messages."""
    tools = [str(t) if isinstance(t, dict) else [t.name, t.description] for t in request.tools]
    return [request.system_message.text if request.system_message else "", tools]


def _checked(
    response: ModelResponse[Any], request: ModelRequest[Any], task: TaskRecord | None
) -> ModelResponse[Any]:
    """The response with no call that was cut off, and with notes of what it answers."""
    reply = response.result[0] if response.result else None
    if not isinstance(reply, AIMessage):
        return response
    needs_signal = getattr(request.model, "require_finish_signal", None) is not False
    if disabled := with_calls_disabled(reply, needs_signal=needs_signal):
        reply = disabled
        response = ModelResponse([disabled])
    notes: dict[str, Any] = {}
    if thinking.has_thinking(reply):
        notes[thinking.PROMPT_DIGEST] = thinking.keep_valid(_setup(request), request.messages)[1]
    if task and is_by_model(reply):
        tools = (tool for tool in request.tools if not isinstance(tool, dict))
        for_work = {tool.name for tool in tools if not is_bookkeeping(tool.name, tool.metadata)}
        notes[ATTEMPT_KEY] = attempt_name(task)
        if work := sorted(for_work & {call["name"] for call in reply.tool_calls}):
            notes[WORK_KEY] = work
    reply = reply.model_copy(update={"response_metadata": reply.response_metadata | notes})
    return replace(response, result=[with_whole_arguments(reply), *response.result[1:]])
