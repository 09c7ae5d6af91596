"""The real clients of OpenAI, Anthropic, Google and MCP, and a loopback server that fails them."""

import contextlib
import json
import threading
from datetime import timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_mcp_adapters.tools import convert_mcp_tool_to_langchain_tool
from langchain_openai import ChatOpenAI
from mcp.types import Tool


class Reply(NamedTuple):
    """A body that is a list is sent as a stream of events."""

    status: int
    body: object = None
    headers: tuple = ()
    is_cut: bool = False


HANG_UP = Reply(0)
SILENCE = Reply(-1)
REFUSE = Reply(-2)


class Service(ThreadingHTTPServer):
    """Gives `reply` to every request, apart from MCP's greeting."""

    reply = None
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        reply = _greeting(request)
        if reply is None:
            self.server.requests.append(request)
            reply = self.server.reply
            reply = reply(request) if callable(reply) else reply
        with contextlib.suppress(ConnectionError):
            if reply is SILENCE:
                self.rfile.read(1)  # until the client gives up
            elif reply is not HANG_UP:
                self._send(reply)

    def _send(self, reply):
        is_stream = isinstance(reply.body, list)
        text = "".join(map(_event, reply.body)) if is_stream else json.dumps(reply.body)
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.send_header("Content-Length", str(len(text) + 100 * reply.is_cut))
        for header in reply.headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _greeting(request):
    if request.get("method") == "notifications/initialized":
        return Reply(202)
    if request.get("method") != "initialize":
        return None
    server = {"name": "shop", "version": "1"}
    version = request["params"]["protocolVersion"]
    result = {"protocolVersion": version, "capabilities": {}, "serverInfo": server}
    return Reply(200, {"jsonrpc": "2.0", "id": request["id"], "result": result})


@cache
def model(client, url, timeout=30):
    options = {"model": "m", "api_key": "k", "base_url": url, "timeout": timeout, "max_retries": 0}
    if client == "anthropic":
        return ChatAnthropic(**options)
    if client == "google":
        return ChatGoogleGenerativeAI(**options | {"max_retries": 1})
    return ChatOpenAI(**options, use_responses_api=client == "responses")


def mcp_tool(url, timeout=30):
    def client(headers=None, timeout=None, auth=None):
        return httpx.AsyncClient(headers=headers, timeout=timeout, verify=False)  # saves 20 ms

    session = {"read_timeout_seconds": timedelta(seconds=timeout)}
    connection = {"transport": "streamable_http", "url": url, "session_kwargs": session}
    connection["httpx_client_factory"] = client
    schema = Tool(name="refund", inputSchema={"type": "object", "properties": {}})
    return convert_mcp_tool_to_langchain_tool(None, schema, connection=connection)


async def _drain(stream):
    return [chunk async for chunk in stream]


def error_of(runnable, mode, loop):
    """What it raises when it is called in this mode."""
    given = {} if hasattr(runnable, "args_schema") else "Hi."
    calls = {
        "invoke": lambda: runnable.invoke(given),
        "stream": lambda: list(runnable.stream(given)),
        "ainvoke": lambda: loop.run(runnable.ainvoke(given)),
        "astream": lambda: loop.run(_drain(runnable.astream(given))),
    }
    try:
        result = calls[mode]()
    except Exception as error:
        return error
    raise AssertionError(f"It did not raise, and gave {result!r}")
