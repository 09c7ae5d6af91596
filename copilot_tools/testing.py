"""A scripted chat model, for testing graphs with no key and no network."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolCall
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic import PrivateAttr, SkipValidation

__all__ = ["ScriptedModel", "task_call", "tool_call"]

Reply: TypeAlias = str | AIMessage | ToolCall | list[ToolCall]


def tool_call(name: str, /, **args: Any) -> ToolCall:
    """Make a call of the tool `name` with `args`, for a script. The model gives it an id.

    >>> tool_call("refund", order="A17")["args"]
    {'order': 'A17'}
    """
    return ToolCall(name=name, args=args, id=None, type="tool_call")


def task_call(mode: str, /, **args: Any) -> ToolCall:
    """Make a call of `task_management_tool` in this `mode`, with further `args`, for a script.

    >>> task_call("add_tasks", new_tasks=["Refund A17"])["name"]
    'task_management_tool'
    """
    return tool_call("task_management_tool", mode=mode, **args)


class ScriptedModel(BaseChatModel):
    """A chat model that replies from a script.

    Args:
        script: A list of replies, played once in order, or a function from the prompt's messages
            to a reply. Parallel workers need the function. A reply is text, a call, a list of
            calls or an `AIMessage`.

    >>> from copilot_tools.testing import tool_call
    >>> ScriptedModel(script=[tool_call("refund", order="A17"), "Done."]).invoke("Go").tool_calls
    [{'name': 'refund', 'args': {'order': 'A17'}, 'id': 'call_1_1', 'type': 'tool_call'}]
    """

    script: SkipValidation[Sequence[Reply] | Callable[[list[BaseMessage]], Reply]]
    _replies: int = PrivateAttr(0)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Self:
        """Accept `tools` and ignore them, since the script decides what is called.

        >>> ScriptedModel(script=["Hello."]).bind_tools([]).invoke("Hi.").content
        'Hello.'
        """
        return self

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []  # LangChain takes the repr on every call, and a script can be long

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        with _COUNTING:
            self._replies = number = self._replies + 1
        if callable(self.script):
            reply = self.script(messages)
        elif number <= len(self.script):
            reply = self.script[number - 1]
        else:
            raise IndexError(f"The script has {len(self.script)} replies; the agent wants more.")
        if isinstance(reply, str):
            message = AIMessage(reply)
        elif isinstance(reply, AIMessage):
            message = reply.model_copy(deep=True)
        else:
            calls = enumerate(reply if isinstance(reply, list) else [reply], 1)
            named = [{**call, "id": call["id"] or f"call_{number}_{n}"} for n, call in calls]
            message = AIMessage("", tool_calls=named)
        return ChatResult(generations=[ChatGeneration(message=message)])


_COUNTING = threading.Lock()
