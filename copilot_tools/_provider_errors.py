"""Tell the errors that are a provider's from those that are one task's."""

import random
import time
import traceback
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import Any, Literal, NamedTuple

from langgraph.types import RetryPolicy

from ._langgraph.errors import is_retried

_RATE_LIMITED = {"ModelRateLimitError", "RateLimitError"}
_UNAVAILABLE = {"ModelAPIError", "ModelConnectionError", "APIConnectionError", "ConnectError"}
_NOT_CONNECTED = {
    "ConnectionRefusedError",
    "gaierror",
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "NewConnectionError",
    "ClientConnectorError",
}
_NO_ANSWER = {"ModelTimeoutError", "APITimeoutError", "TransportError", "ConnectionError"}


class ProviderFailure(NamedTuple):
    """A sign that other tasks would fail now too."""

    kind: Literal["rate limit", "unavailable", "no answer"]
    """With no answer, nothing shows whether the request was carried out."""
    retry_after: float | None = None


def provider_failure(error: BaseException | None) -> ProviderFailure | None:
    """Read an error of LangChain, OpenAI, Anthropic, Google, httpx or requests, or its cause."""
    for _ in range(5):
        if error is None:
            break
        if found := _read(error):
            return found
        error = error.__cause__
    return None


def status_of(error: Any) -> int | None:
    """The HTTP status of a reply, or of the reply that an error is about."""
    response = getattr(error, "response", None)
    codes = [getattr(holder, "status_code", None) for holder in (error, response)]
    if response is not None:
        codes.append(getattr(error, "code", None))
    if hasattr(error, "headers"):  # urllib's and aiohttp's
        codes.append(getattr(error, "status", None))
    return next((code for code in codes if isinstance(code, int)), None)


def _read(error: BaseException) -> ProviderFailure | None:
    names = {kind.__name__ for kind in type(error).__mro__}
    status = status_of(error)
    # A wrapper, such as LangChain's for Google, leaves the reply with the error that it wraps.
    replies = (getattr(error, "response", error), getattr(error.__cause__, "response", None))
    waits = (_retry_after(getattr(reply, "headers", None)) for reply in replies)
    wait = next((wait for wait in waits if wait is not None), None)
    if status == 429 or names & _RATE_LIMITED:
        return ProviderFailure("rate limit", wait)
    if status in (408, 504) or names & {"ModelTimeoutError", "APITimeoutError"}:
        return ProviderFailure("no answer", wait)
    if status in (500, 502, 503, 529) or names & _UNAVAILABLE:
        return ProviderFailure("unavailable", wait)
    return ProviderFailure("no answer") if names & _NO_ANSWER else None


def never_arrived(error: BaseException) -> bool:
    """Whether the error shows that a request was not carried out, and may be later."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(never_arrived, error.exceptions))
    names = {kind.__name__ for kind in type(error).__mro__}
    if _follows_a_redirect(error):  # so an earlier request did arrive
        return False
    if status := status_of(error):
        return status == 429
    if names & (_NOT_CONNECTED | _RATE_LIMITED):
        return True
    # Not `__context__`: an error that was handled says nothing of a request that followed it.
    wrapped = [error.__cause__, getattr(error, "reason", None), *error.args[:1]]
    cause = next((each for each in wrapped if isinstance(each, BaseException)), None)
    return cause is not None and cause is not error and never_arrived(cause)


def _follows_a_redirect(error: BaseException) -> bool:
    """A reply lists the earlier ones. An error with no reply shows them only in its traceback."""
    if any(
        getattr(holder, "history", None) for holder in (error, getattr(error, "response", None))
    ):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_client = frame.f_globals.get("__name__", "").startswith(("httpx", "aiohttp"))
        if is_client and frame.f_locals.get("history"):
            return True
        if frame.f_code.co_name in ("resolve_redirects", "http_error_302"):  # requests, urllib
            return True
    return False


def _retry_after(headers: Any) -> float | None:
    """The wait that a reply asks for, in seconds."""
    with suppress(AttributeError, TypeError, ValueError):
        found = {name.lower(): value for name, value in headers.items()}
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                seconds = float(found[name]) * unit
                return max(0.0, seconds) if isfinite(seconds) else None
        date = parsedate_to_datetime(found.get("retry-after", ""))
        return max(0.0, date.timestamp() - time.time())
    return None


def is_retryable(policy: RetryPolicy, error: Exception, failure: ProviderFailure | None) -> bool:
    """LangGraph's default for `retry_on` leaves out some providers' errors, such as httpx's 429."""
    is_default = policy.retry_on is RetryPolicy().retry_on
    return bool(failure and is_default) or is_retried(policy, error)


def backoff(policy: RetryPolicy, failures: int, failure: ProviderFailure | None) -> float:
    """How many seconds to wait after this many failures."""
    growth = policy.backoff_factor ** min(failures - 1, 64)
    seconds = min(policy.max_interval, policy.initial_interval * growth)
    seconds *= random.uniform(1, 1.5) if policy.jitter else 1
    return max(seconds, (failure and failure.retry_after) or 0)
