"""The `http-request` processor."""

import json
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from .._extras import require
from .response import StepFailed

SETTINGS = ("url", "method", "body", "parseJson")


@cache
def _tls() -> Any:
    return require("httpx", "js").create_ssl_context()  # 20 ms, so only once


def http_request(configs: Mapping[str, Any], *, timeout: float, max_bytes: int) -> dict[str, Any]:
    """Send the request, and give `httpResponse`. Errors leave out the URL, which may hold a key."""
    httpx = require("httpx", "js")
    headers = {name: value for name, value in configs.items() if name not in SETTINGS}
    for name, value in headers.items():
        if not isinstance(value, str):
            given = "null" if value is None else type(value).__name__
            raise ValueError(f"nothing was sent: the header {name} must be a string, not {given}")
        if not (value.isascii() and value.replace("\t", " ").isprintable()):
            raise ValueError(
                f"nothing was sent: the header {name} has a line break, or is not ASCII"
            )
    body = configs.get("body")
    parses = str(configs.get("parseJson") or False).lower()
    if parses not in ("true", "false"):
        raise ValueError(f"nothing was sent: parseJson must be true or false, not {parses!r}")
    deadline = time.monotonic() + timeout
    content = bytearray()
    try:
        with httpx.stream(
            str(configs.get("method") or "GET").upper(),
            configs["url"],
            headers=headers,
            timeout=timeout,
            verify=_tls(),
            **{"content" if isinstance(body, str) else "json": body},
        ) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > max_bytes:
                    raise ValueError(f"the reply is larger than the limit of {max_bytes:,} bytes")
                if time.monotonic() > deadline:  # httpx times each read, not their sum
                    raise httpx.ReadTimeout("")
    except httpx.TimeoutException:
        raise ValueError(
            f"the request timed out after {timeout:g} seconds; it may still have taken effect"
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        was_sent = isinstance(error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError)
        doubt = "; it may still have taken effect" * was_sent
        raise ValueError(f"the request failed with {type(error).__name__}{doubt}") from None

    text = content.decode(reply.encoding or "utf-8", errors="replace").removeprefix("\ufeff")
    response = {"statusCode": reply.status_code, "body": text, "json": None}
    problem = None
    if text and parses == "true":
        try:
            response["json"] = json.loads(text)
        except (ValueError, RecursionError):
            problem = "the reply is not JSON"
    if not reply.is_success:
        problem = f"the server answered {reply.status_code} {reply.reason_phrase}".strip()
    if problem:
        raise StepFailed(problem, {"httpResponse": response})
    return {"httpResponse": response}
