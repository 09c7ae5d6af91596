"""The queue for `create_agent` and deepagents, in one line."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, NotRequired, Required

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
)
from langgraph.graph import add_messages
from typing_extensions import TypedDict

from ._compat import delta_channel
from ._extras import require
from .agent import prompt
from .agent.history import turns_backwards
from .agent.replies import ToolOptions
from .agent.tool import build_task_tool
from .queue.checks import Check, TaskChecker
from .queue.state import CurrentTask, TaskQueue, read_queue
from .respond.outcome import Outcome
from .verify.paths import Ignore, Redact, Unordered
from .verify.spec import Spec

require("langchain", "agents")

from langchain.agents.middleware import AgentMiddleware, AgentState, hook_config
from langchain.agents.middleware.types import ModelRequest, ModelResponse, PrivateStateAttr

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


def _add_all_messages(messages: list[Any], writes: Sequence[Any]) -> Any:
    batches = [list(write) if isinstance(write, list) else [write] for write in writes]
    # One merge is far quicker than many, but a removal must see the messages written before it.
    if not any(isinstance(item, RemoveMessage) for batch in batches for item in batch):
        batches = [[item for batch in batches for item in batch]]
    merged: Any = messages
    for batch in batches:
        merged = add_messages(merged, batch)
    return merged


class CompactState(AgentState[Any]):
    """Agent state that stores each message once, not again in every checkpoint.

    >>> from langchain.agents import create_agent
    >>> from copilot_tools.testing import ScriptedModel
    >>> agent = create_agent(ScriptedModel(script=["Hello."]), state_schema=CompactState)
    >>> [message.content for message in agent.invoke({"messages": "Hi."})["messages"]]
    ['Hi.', 'Hello.']
    """

    messages: Required[Annotated[list[AnyMessage], delta_channel(_add_all_messages)]]


class _Reminders(TypedDict):
    sent: int
    finished: int


class _State(AgentState[Any]):
    tasks: NotRequired[TaskQueue]
    current_task: NotRequired[CurrentTask]
    task_reminders: NotRequired[Annotated[_Reminders, PrivateStateAttr]]


class TaskQueueMiddleware(AgentMiddleware[_State, Any, Any]):
    """Gives an agent the task state, the tool and a prompt, and keeps it from stopping early.

    List it last, so that it sees the prompt after any trimming.

    Args:
        world, check, ignore, unordered, redact, max_attempts, auto_advance: As in `make_task_tool`.
        max_reminders: How often the agent is sent back without finishing a task in between.
            After that the run ends with a message that lists the open tasks.
        fold_finished: Leave the messages about finished tasks out of the prompt.
        system_prompt: Added to the agent's own. It never changes, so prompt caching holds.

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
    ) -> None:
        if max_reminders < 0:
            raise ValueError(f"max_reminders cannot be negative: {max_reminders}.")
        spec = Spec.of(ignore=ignore, unordered=unordered, redact=redact)
        checker = TaskChecker(world, check, spec, max_attempts)
        self.tools = [build_task_tool(ToolOptions(checker, auto_advance))]
        self._max_reminders, self._fold_finished = max_reminders, fold_finished
        self._system_prompt = system_prompt

    def before_agent(self, state: _State, runtime: Any) -> dict[str, Any]:
        """Start this turn's count of reminders."""
        return {"task_reminders": {"sent": 0, "finished": read_queue(state).finished_count}}

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        """Add the system prompt, fold finished work, and keep the current task in sight."""
        return handler(self._shaped(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """The async form of `wrap_model_call`."""
        return await handler(self._shaped(request))

    def _shaped(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        queue = read_queue(request.state)
        messages = prompt.fold(request.messages, queue) if self._fold_finished else request.messages
        system = request.system_message
        if self._system_prompt:
            own = system.content if system else ""
            system = SystemMessage(
                f"{own}\n\n{self._system_prompt}".lstrip()
                if isinstance(own, str)
                else [*own, {"type": "text", "text": f"\n\n{self._system_prompt}"}]
            )
        messages = prompt.with_current_task(messages, queue)
        return request.override(messages=messages, system_message=system)

    # After the agent, not after each model call, which would add a step to every turn.
    @hook_config(can_jump_to=["model"])
    def after_agent(self, state: _State, runtime: Any) -> dict[str, Any] | None:
        """Send the agent back if it stopped with tasks open, or say which tasks those are."""
        queue = read_queue(state)
        answers, cut_off = _answer_loose_calls(state["messages"])
        can_work = queue.current is not None or bool(queue.ready())
        reminders = state.get("task_reminders", {"sent": 0, "finished": 0})
        sent = reminders["sent"] if reminders["finished"] == queue.finished_count else 0
        if (can_work or cut_off) and sent < self._max_reminders:
            advice = "Your last tool call was cut off and did not run. Send it again." * cut_off
            if can_work:
                advice += " Tasks are still open. Finish each one, or mark it failed."
            text = f"{advice.strip()}\n{queue.summary()}"
            return {
                "messages": [*answers, HumanMessage(text, name=prompt.REMINDER_NAME)],
                "task_reminders": {"sent": sent + 1, "finished": queue.finished_count},
                "jump_to": "model",
            }
        if can_work or (queue.having("pending") and not queue.assigned):
            ending = "The run ended with tasks still open."
        elif cut_off:
            ending = "The run ended on a tool call that was cut off and did not run."
        else:
            return None
        closing = AIMessage(f"{ending}\n{queue.summary()}", name=prompt.REMINDER_NAME)
        return {"messages": [*answers, closing]}


def _answer_loose_calls(messages: Sequence[AnyMessage]) -> tuple[list[AnyMessage], bool]:
    """Providers refuse a conversation that goes on past a call with no result."""
    turn = next(turns_backwards(messages), None)
    if turn is None or turn.end != len(messages):
        return [], False
    broken = getattr(messages[turn.begin], "invalid_tool_calls", [])
    answered = {answer.tool_call_id for answer in turn.answers}
    answers: list[AnyMessage] = [
        Outcome("failed", "This call did not run.").to_message(call["id"], name=call["name"])
        for call in [*broken, *turn.calls]
        if call["id"] and call["id"] not in answered
    ]
    return answers, bool(broken)
