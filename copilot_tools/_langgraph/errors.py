"""How LangGraph treats the errors of nodes and tools."""

import traceback

from langgraph.prebuilt.tool_node import ToolInvocationError
from langgraph.pregel import _retry
from langgraph.types import RetryPolicy


class ErrorForTheModel(ToolInvocationError):
    """An error that `ToolNode` gives to the model as a message. Any other kind ends the run."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.message = message


def is_retried(policy: RetryPolicy, error: Exception) -> bool:
    """Whether the policy's `retry_on` covers the error."""
    return _retry._should_retry_on(policy, error)


def is_bad_tool_input(error: BaseException) -> bool:
    """Whether a tool raised this while it read its arguments, so that its own code never ran."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return names[1:2] == ["_to_args_and_kwargs"]
