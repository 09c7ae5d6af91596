"""What a service's reply says, wherever its client has put that in the error."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from math import isfinite
from typing import Any

from pydantic import BaseModel

_CODE_FIELDS = ("code", "error_code", "type", "status", "reason", "quotaId", "error")
_LONGEST_BODY = 100_000
_DEEPEST_FIELD = 8


def status_of(error: Any) -> int | None:
    """The HTTP status of a reply, or of the reply that an error is about."""
    response = getattr(error, "response", None)
    codes = [getattr(holder, "status_code", None) for holder in (error, response)]
    if hasattr(error, "headers"):  # urllib's and aiohttp's
        codes.append(getattr(error, "status", None))
    elif response is not None:
        codes.append(getattr(error, "code", None))
    return next((code for code in codes if isinstance(code, int)), None)


def codes_in(error: BaseException) -> list[str]:
    """The codes in the reply's body. They are all that an error in a stream or a 200 has."""
    return [str(value) for name, value in _fields(_bodies(error)) if name in _CODE_FIELDS]


def messages_in(error: BaseException) -> list[str]:
    return [str(value) for name, value in _fields(_bodies(error)) if name == "message"]


def asked_wait(error: BaseException) -> float | None:
    """The seconds that the reply asks us to wait, in a header or in Google's `retryDelay`."""
    reply = getattr(error, "response", error)
    waits = [_retry_after(getattr(reply, "headers", None))]
    for name, value in _fields(_bodies(error)):
        if name == "retryDelay":
            waits.append(_seconds(str(value).removesuffix("s")))
    return max((wait for wait in waits if wait is not None), default=None)


def _bodies(error: BaseException) -> list[Any]:
    # In turn: OpenAI's and Anthropic's, Google's, MCP's, and LangChain's for a gateway's 200.
    found = [getattr(error, name, None) for name in ("body", "details", "error")]
    found += error.args[:1]
    # Only what has been read already, since reading more could block.
    content = getattr(getattr(error, "response", None), "_content", None)
    if isinstance(content, bytes) and len(content) < _LONGEST_BODY:
        with suppress(ValueError, RecursionError):
            found.append(json.loads(content))
    return found


def _fields(value: Any, name: Any = None, depth: int = 0) -> Iterator[tuple[Any, str | float]]:
    """Each text and number in a body, with the name of its field."""
    if isinstance(value, str | int | float):
        yield name, value
    elif depth < _DEEPEST_FIELD and isinstance(value, Mapping | BaseModel):
        for key, item in dict(value).items():
            yield from _fields(item, key, depth + 1)
    elif depth < _DEEPEST_FIELD and isinstance(value, list):
        for item in value:
            yield from _fields(item, None, depth + 1)


def _retry_after(headers: Any) -> float | None:
    with suppress(AttributeError, TypeError, ValueError):
        found = {name.lower(): value for name, value in headers.items()}
        if (milliseconds := _seconds(found.get("retry-after-ms", ""))) is not None:
            return milliseconds / 1000
        given = found.get("retry-after", "")
        if (seconds := _seconds(given)) is not None:
            return seconds
        return max(0.0, parsedate_to_datetime(given).timestamp() - time.time())
    return None


def _seconds(text: str) -> float | None:
    with suppress(ValueError):
        if isfinite(seconds := float(text)):
            return max(0.0, seconds)
    return None
