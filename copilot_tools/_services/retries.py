"""Whether a `RetryPolicy` allows another try after an error, and after what wait."""

import random

from langgraph.types import RetryPolicy

from .._langgraph.errors import is_retried
from .reading import read_error
from .wrapping import members


def is_retryable(policy: RetryPolicy, error: Exception) -> bool:
    """LangGraph's default for `retry_on` leaves out some providers' errors, such as httpx's 429."""
    if policy.retry_on is RetryPolicy().retry_on and read_error(error).is_temporary:
        return True
    inside = (member for member in members(error) if isinstance(member, Exception))
    return is_retried(policy, error) or all(is_retried(policy, member) for member in inside)


def backoff(policy: RetryPolicy, failures: int, error: BaseException | None) -> float:
    """How many seconds to wait after this many failures, of which `error` was the last."""
    growth = policy.backoff_factor ** min(failures - 1, 64)
    seconds = min(policy.max_interval, policy.initial_interval * growth)
    seconds *= random.uniform(1, 1.5) if policy.jitter else 1
    return max(seconds, read_error(error).retry_after or 0)
