"""The `http-request` processor.

Redirects are not followed. If no whole reply came, `httpResponse` is `undefined`, even after an
earlier request. Otherwise it has `statusCode`, `body` and `json`.
"""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from ..._documents import exact_number
from ..._extras import require
from ..._steps import on_own_loop
from ..data import read_json, write_json

SETTINGS = ("url", "method", "body", "parseJson")


class NotSent(ValueError):
    """The step has failed before any of its request left."""


class HttpLimits(NamedTuple):
    seconds: float
    max_bytes: int


@cache
def _tls() -> Any:
    return require("httpx", "js").create_ssl_context()  # 20 ms, so only once


class Exchange:
    """One request, and how far it got. Its errors leave out the URL, which may hold a key."""

    def __init__(self, limits: HttpLimits) -> None:
        self._httpx = require("httpx", "js")
        self._limits = limits
        self.method = "GET"
        self.has_left = False
        self.status: int | None = None
        self.variables: dict[str, Any] = {}
        """It has `httpResponse` once a whole reply has come."""

    def send(self, configs: Mapping[str, Any]) -> None:
        """Send the request. It raises unless a whole reply says that it succeeded."""
        self.method = str(configs.get("method") or "GET").upper()
        parses = str(configs.get("parseJson") or False).lower()
        if parses not in ("true", "false"):
            raise NotSent(f"parseJson must be true or false, not {parses!r}")
        client = self._httpx.AsyncClient(verify=_tls(), timeout=None)
        request = self._request(client, configs)
        # Only a coroutine can be ended wherever it waits. httpx times each read, and not their sum.
        reply, content = on_own_loop(self._in_time(client, request))
        text = content.decode(reply.encoding or "utf-8", errors="replace").removeprefix("\ufeff")
        response = {"statusCode": reply.status_code, "body": text, "json": None}
        self.variables = {"httpResponse": response}
        answered = f"the server answered {reply.status_code} {reply.reason_phrase}".strip()
        if text and parses == "true":
            try:
                response["json"] = read_json(text, _number)
            except (ValueError, RecursionError):
                if reply.is_success:
                    raise ValueError(f"{answered}, but the reply is not JSON") from None
        if not reply.is_success:
            raise ValueError(answered)

    def _request(self, client: Any, configs: Mapping[str, Any]) -> Any:
        headers = {name: value for name, value in configs.items() if name not in SETTINGS}
        for name, value in headers.items():
            if not isinstance(value, str):
                given = "null" if value is None else type(value).__name__
                raise NotSent(f"the header {name} must be a string, not {given}")
            if not (value.isascii() and value.replace("\t", " ").isprintable()):
                raise NotSent(f"the header {name} has a line break, or is not ASCII")
        body = configs.get("body")
        try:
            if not isinstance(body, str | None):
                body = write_json(body, separators=(",", ":"))
                if "content-type" not in map(str.lower, headers):
                    headers["Content-Type"] = "application/json"
            options = {"headers": headers, "content": body, "extensions": {"trace": self._on}}
            return client.build_request(self.method, configs["url"], **options)
        except (self._httpx.InvalidURL, TypeError, ValueError) as error:
            raise NotSent(f"the URL or the body is not valid ({type(error).__name__})") from None

    async def _on(self, event: str, details: Any) -> None:
        self.has_left |= event.endswith("send_request_headers.started")

    async def _in_time(self, client: Any, request: Any) -> tuple[Any, bytearray]:
        try:
            async with asyncio.timeout(self._limits.seconds), client:
                reply = await client.send(request, stream=True)
                self.has_left = True
                self.status = reply.status_code
                async with aclosing(reply):
                    return reply, await self._content(reply)
        except TimeoutError:
            cause = f"the request timed out after {self._limits.seconds:g} seconds"
        except self._httpx.HTTPError as error:
            cause = f"the request failed with {type(error).__name__}"
        raise ValueError(cause) if self.has_left else NotSent(cause)

    async def _content(self, reply: Any) -> bytearray:
        content = bytearray()
        limit = self._limits.max_bytes
        async for chunk in reply.aiter_bytes():
            content += chunk
            if len(content) > limit:
                raise ValueError(f"the reply is larger than the limit of {limit:,} bytes")
        return content


def _number(text: str) -> float | Decimal:
    """A float, unless that would lose digits. Many servers write a float with 17 of them."""
    number = float(text)
    return number if f"{number:.17g}" == text else exact_number(text)
