"""How LangGraph treats the errors of nodes and tools."""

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
