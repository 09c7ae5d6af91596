"""The one reading of an error: wait, stop the run, or count it against this task."""

import re
import traceback
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from .arrival import NOT_CONNECTED
from .replies import asked_wait, codes_in, messages_in, status_of
from .wrapping import causes, class_names


class Kind(StrEnum):
    """What an error means. In a group of errors, the first kind in this order counts."""

    # A model's provider takes no request until a person mends the key or the account.
    LOCKED_OUT = "locked out"
    # Access was refused. Only other tasks can show whether that is so for all of them.
    DENIED = "denied"
    # A model's provider has refused the request, and no code says that the account is at fault.
    BAD_REQUEST = "bad request"
    # The request is more than the model can take.
    TOO_LONG = "too long"
    # Nothing shows that it is more than one task's error.
    OTHER = "other"
    # Nothing shows whether the request was carried out.
    NO_ANSWER = "no answer"
    # The service asks for fewer requests.
    RATE_LIMIT = "rate limit"
    # The service is down or overloaded.
    UNAVAILABLE = "unavailable"


class Reading(NamedTuple):
    """What an error says."""

    kind: Kind = Kind.OTHER
    retry_after: float | None = None
    """The seconds that the service has asked us to wait."""
    is_from_model: bool = False

    @property
    def is_locked_out(self) -> bool:
        return self.kind is Kind.LOCKED_OUT

    @property
    def is_temporary(self) -> bool:
        """Whether other tasks would fail now too, and waiting may help."""
        return self.kind in (Kind.NO_ANSWER, Kind.RATE_LIMIT, Kind.UNAVAILABLE)


READING = "__service_error_reading__"
"""The attribute in which an error from another process has the reading that was made there."""

_MODEL_PACKAGES = (
    "langchain_core.language_models.",
    "langchain_openai.",
    "langchain_anthropic.",
    "langchain_google_genai.",
    "openai.",
    "anthropic.",
    "google.genai.",
)
# The HTTP status that a class of error or a code stands for, where the reply had none, or had 200.
# A name counts by its ending, since LangGraph Server sends only the name of the provider's class.
_STATUS_BY_NAME = {
    "AuthenticationError": 401,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "billing_error": 402,
    "PermissionDeniedError": 403,
    "permission_error": 403,
    "ModelNotFoundError": 404,
    "RateLimitError": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "slow_down": 429,
    "ModelTimeoutError": 504,
    "APITimeoutError": 504,
    "timeout_error": 504,
    "ModelAPIError": 503,
    "OpenAIAPIError": 503,
    "AnthropicAPIError": 503,
    "GoogleAPIError": 503,
    "OverloadedError": 503,
    "ModelConnectionError": 503,
    "APIConnectionError": 503,
    "OpenAIConnectionError": 503,
    "AnthropicConnectionError": 503,
    "api_error": 503,
    "server_error": 503,
    "overloaded_error": 503,
    "overloaded": 503,
    "flex_unavailable": 503,
}
# These come with a status, such as 400 or 429, that says something else.
_NO_ACCOUNT_CODES = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_hard_limit_reached|billing_not_active|"
    r"\w*(spend|usage)_limit_(reached|exceeded)|organization_on_hold|cmek_key_disabled|"
    r"exceeded_current_quota_error|budget_exceeded|"
    r"API_KEY_INVALID|API_KEY_EXPIRED|BILLING_DISABLED|\w+PerDay.*"
)
# These have no code of their own, so only the words with which their message begins are left.
_NO_ACCOUNT_WORDS = re.compile(
    "Your credit balance is too low|You have reached your specified( workspace)? API usage limits|"
    "This organization has been disabled|Your prepayment credits are depleted|"
    "Your project has exceeded its monthly spending cap|API key (not valid|expired)"
)
# The clients raise these before they send anything.
_NO_KEY_WORDS = re.compile("Could not resolve authentication|Missing credentials|API key required")
_NO_CREDENTIALS = {"CredentialsError", "DefaultCredentialsError"}
# LangChain turns an error in a stream of OpenAI's Responses API into a plain text.
_CODE_IN_TEXT = re.compile(r"(?:ResponseError\(code=')?([a-z_]+)[:']")
_UNAVAILABLE = (500, 502, 503, 520, 521, 522, 523, 529)
_NO_ANSWER = (408, 504, 524)
_BROKEN_CONNECTION = {
    "TransportError",  # httpx
    "ConnectionError",  # Python and requests
    "Timeout",  # requests
    "ChunkedEncodingError",  # requests
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",  # aiohttp
    "BrokenResourceError",  # anyio, under MCP
    "ClosedResourceError",  # anyio, under MCP
}
_MCP_CONNECTION_CLOSED = "Connection closed"


def read_error(error: BaseException | None) -> Reading:
    """Read an error of LangChain, a provider, MCP or an HTTP client, however it is wrapped."""
    # An error's own properties, or its `__str__`, may raise.
    with suppress(Exception):
        if error is not None:
            return _read(error)
    return Reading()


def _read(error: BaseException) -> Reading:
    chain = causes(error)
    for cause in chain:
        if isinstance(made_elsewhere := getattr(cause, READING, None), Reading):
            return made_elsewhere
    if isinstance(group := chain[-1], BaseExceptionGroup):
        return _of_group([read_error(member) for member in group.exceptions])
    is_from_model = any(map(_is_from_model, chain))
    waits = [wait for cause in chain if (wait := asked_wait(cause)) is not None]
    wait = max(waits, default=None)
    return Reading(_kind(chain, is_from_model, has_wait=bool(wait)), wait, is_from_model)


def _of_group(readings: list[Reading]) -> Reading:
    kind = min((reading.kind for reading in readings), key=list(Kind).index)
    waits = [reading.retry_after for reading in readings if reading.retry_after is not None]
    is_from_model = all(reading.is_from_model for reading in readings)
    return Reading(kind, max(waits, default=None), is_from_model)


def _is_from_model(error: BaseException) -> bool:
    modules = [kind.__module__ for kind in type(error).__mro__]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        modules.append(frame.f_globals.get("__name__", ""))
    is_a_clients = any(f"{module}.".startswith(_MODEL_PACKAGES) for module in modules)
    return is_a_clients or "ModelError" in class_names(error)


def _kind(chain: list[BaseException], is_from_model: bool, *, has_wait: bool) -> Kind:
    names = {name for cause in chain for name in class_names(cause)}
    codes = [code for cause in chain for code in codes_in(cause)]
    text = str(chain[-1])
    if is_from_model and (flattened := _CODE_IN_TEXT.match(text)):
        codes.append(flattened[1])
    status = _status(chain, codes, names)
    messages = (message for cause in chain for message in messages_in(cause))
    has_no_account = any(map(_NO_ACCOUNT_CODES.fullmatch, codes))
    if status == 401 or has_no_account or any(map(_NO_ACCOUNT_WORDS.match, messages)):
        return Kind.LOCKED_OUT if is_from_model else Kind.DENIED
    if status == 429 or (status == 403 and has_wait):
        return Kind.RATE_LIMIT
    # From any other service, these are about one thing, such as a card or a page.
    if is_from_model:
        has_no_key = names & _NO_CREDENTIALS or (status is None and _NO_KEY_WORDS.search(text))
        if status == 402 or has_no_key:
            return Kind.LOCKED_OUT
        if status in (403, 404) or "FAILED_PRECONDITION" in codes:
            return Kind.DENIED
    if "ContextOverflowError" in names or "context_length_exceeded" in codes:
        return Kind.TOO_LONG
    if is_from_model and status == 400 and "content_filter" not in codes:
        return Kind.BAD_REQUEST
    if status in _NO_ANSWER:
        return Kind.NO_ANSWER
    if status in _UNAVAILABLE or "ModelAPIError" in names or names & NOT_CONNECTED:
        return Kind.UNAVAILABLE
    if names & _BROKEN_CONNECTION or (is_from_model and "TimeoutError" in names):
        return Kind.NO_ANSWER
    if "McpError" in names and text == _MCP_CONNECTION_CLOSED:
        return Kind.NO_ANSWER
    return Kind.OTHER


def _status(chain: list[BaseException], codes: list[str], names: set[str]) -> int | None:
    """The reply's status if that is an error's, and else the one that its body or class means."""
    statuses = [status_of(cause) or 0 for cause in chain]
    statuses += [int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)]
    for ending, status in _STATUS_BY_NAME.items():
        if any(name.endswith(ending) for name in (*names, *codes)):
            statuses.append(status)
    return next((status for status in statuses if status >= 400), None)
