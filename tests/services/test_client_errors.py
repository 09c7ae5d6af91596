"""One table of the errors that the real clients raise, and of how each is read."""
# ruff: noqa: E501

import asyncio
import pickle

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from copilot_tools._services.reading import read_error
from copilot_tools.attempts.sent_errors import SentError
from tests.servers import free_port
from tests.services.clients import (
    HANG_UP,
    REFUSE,
    SILENCE,
    Reply,
    Service,
    error_of,
    mcp_tool,
    model,
)

WHOLE = ("invoke", "ainvoke")
STREAMED = ("stream", "astream")
ALL = (*WHOLE, *STREAMED)
ASYNC = ("ainvoke",)  # MCP's client has no other mode
WAIT = (("Retry-After", "7"),)


def openai(status, code, message="No.", headers=()):
    return Reply(status, {"error": {"code": code, "message": message}}, headers)


def chat_stream(code):
    chunk = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Hm"}}]}
    return Reply(200, [chunk, {"error": {"code": code, "message": "No."}}])


def response(code):
    error = {"code": code, "message": "No."}
    required = {"parallel_tool_calls": False, "tool_choice": "auto", "tools": [], "output": []}
    known = {"id": "r", "object": "response", "created_at": 1, "model": "m", "status": "failed"}
    return {"error": error, **required, **known}


def response_failed(code):
    return Reply(
        200, [{"type": "response.failed", "sequence_number": 1, "response": response(code)}]
    )


def response_error(code):
    return Reply(200, [{"type": "error", "sequence_number": 1, "code": code, "message": "No."}])


def anthropic(status, kind, message="No.", headers=(), code=None):
    error = {"type": kind, "message": message, "details": {"error_code": code}}
    return Reply(status, {"type": "error", "error": error}, headers)


def anthropic_stream(kind):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
    return Reply(200, [{"type": "message_start", "message": message}, anthropic(200, kind).body])


def google(status, name, *details, message="No."):
    error = {"code": status, "status": name, "message": message, "details": details}
    return Reply(status, {"error": error})


def google_stream(*arguments):
    return Reply(200, [google(*arguments).body])


def quota(period):
    return {"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}]}


def json_rpc(code, message):
    error = {"code": code, "message": message}
    return lambda request: Reply(200, {"jsonrpc": "2.0", "id": request["id"], "error": error})


DELAY = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7.5s"}
NO_CREDIT = "Your credit balance is too low to access the Anthropic API."
DEPLETED = "Your prepayment credits are depleted."
TOO_MANY = "The input token count exceeds the maximum number of tokens allowed."
BAD = "invalid_request_error"

# fmt: off
TABLE = [
    # client     reply                                                  modes     kind          wait
    ("openai",    openai(429, "rate_limit_exceeded", headers=WAIT),      ALL,      "rate limit", 7),
    ("openai",    openai(429, "insufficient_quota"),                     ALL,      "locked out", None),
    ("openai",    openai(429, "project_spend_limit_exceeded"),           ALL,      "locked out", None),
    ("openai",    openai(401, "invalid_api_key"),                        ALL,      "locked out", None),
    ("openai",    openai(402, 402),                                      ALL,      "locked out", None),
    ("openai",    openai(400, "billing_hard_limit_reached"),             ALL,      "locked out", None),
    ("openai",    openai(403, "unsupported_country_region_territory"),   ALL,      "denied", None),
    ("openai",    openai(404, "model_not_found"),                        ALL,      "denied", None),
    ("openai",    openai(400, "context_length_exceeded"),                ALL,      "too long", None),
    ("openai",    openai(400, "invalid_image"),                          ALL,      "bad request", None),
    ("openai",    openai(400, "invalid_value", f"Bad: {NO_CREDIT}"),     ALL,      "bad request", None),
    ("openai",    openai(400, "content_filter"),                         ALL,      "other", None),
    ("openai",    openai(503, None, headers=WAIT),                       ALL,      "unavailable", 7),
    ("openai",    openai(504, None),                                     ALL,      "no answer", None),
    ("openai",    openai(200, 429),                                      WHOLE,    "rate limit", None),
    ("openai",    openai(200, 402),                                      WHOLE,    "locked out", None),
    ("openai",    openai(200, "502"),                                    WHOLE,    "unavailable", None),
    ("openai",    openai(200, "rate_limit_exceeded"),                    WHOLE,    "rate limit", None),
    ("openai",    openai(200, 400),                                      WHOLE,    "bad request", None),
    ("openai",    chat_stream("rate_limit_exceeded"),                    STREAMED, "rate limit", None),
    ("openai",    chat_stream("insufficient_quota"),                     STREAMED, "locked out", None),
    ("openai",    chat_stream("server_error"),                           STREAMED, "unavailable", None),
    ("openai",    chat_stream(429),                                      STREAMED, "rate limit", None),
    ("openai",    chat_stream("invalid_prompt"),                         STREAMED, "other", None),
    ("openai",    Reply(200, [], is_cut=True),                           STREAMED, "unavailable", None),
    ("openai",    REFUSE,                                                ALL,      "unavailable", None),
    ("openai",    HANG_UP,                                               ALL,      "unavailable", None),
    ("openai",    SILENCE,                                               ALL,      "no answer", None),
    ("responses", openai(429, "rate_limit_exceeded", headers=WAIT),      ALL,      "rate limit", 7),
    ("responses", openai(401, "invalid_api_key"),                        ALL,      "locked out", None),
    ("responses", Reply(200, response("rate_limit_exceeded")),           WHOLE,    "rate limit", None),
    ("responses", Reply(200, response("server_error")),                  WHOLE,    "unavailable", None),
    ("responses", response_failed("rate_limit_exceeded"),                STREAMED, "rate limit", None),
    ("responses", response_failed("insufficient_quota"),                 STREAMED, "locked out", None),
    ("responses", response_failed("server_error"),                       STREAMED, "unavailable", None),
    ("responses", response_failed("invalid_prompt"),                     STREAMED, "other", None),
    ("responses", response_error("rate_limit_exceeded"),                 STREAMED, "rate limit", None),
    ("responses", response_error("insufficient_quota"),                  STREAMED, "locked out", None),
    ("anthropic", anthropic(429, "rate_limit_error", headers=WAIT),      ALL,      "rate limit", 7),
    ("anthropic", anthropic(429, "rate_limit_error",
                            code="enforced_spend_limit_reached"),        ALL,      "locked out", None),
    ("anthropic", anthropic(401, "authentication_error"),                ALL,      "locked out", None),
    ("anthropic", anthropic(402, "billing_error"),                       ALL,      "locked out", None),
    ("anthropic", anthropic(400, BAD, NO_CREDIT),                        ALL,      "locked out", None),
    ("anthropic", anthropic(400, BAD, code="organization_on_hold"),      ALL,      "locked out", None),
    ("anthropic", anthropic(403, "permission_error"),                    ALL,      "denied", None),
    ("anthropic", anthropic(404, "not_found_error"),                     ALL,      "denied", None),
    ("anthropic", anthropic(400, BAD, "prompt is too long"),             ALL,      "too long", None),
    ("anthropic", anthropic(400, BAD),                                   ALL,      "bad request", None),
    ("anthropic", anthropic(500, "api_error"),                           ALL,      "unavailable", None),
    ("anthropic", anthropic(529, "overloaded_error"),                    ALL,      "unavailable", None),
    # This client drops the body of a 200 that is no message.
    ("anthropic", anthropic(200, "overloaded_error"),                    WHOLE,    "other", None),
    ("anthropic", anthropic_stream("overloaded_error"),                  STREAMED, "unavailable", None),
    ("anthropic", anthropic_stream("api_error"),                         STREAMED, "unavailable", None),
    ("anthropic", anthropic_stream("rate_limit_error"),                  STREAMED, "rate limit", None),
    ("anthropic", anthropic_stream("billing_error"),                     STREAMED, "locked out", None),
    ("anthropic", anthropic_stream(BAD),                                 STREAMED, "other", None),
    ("anthropic", Reply(200, [], is_cut=True),                           STREAMED, "unavailable", None),
    ("anthropic", REFUSE,                                                ALL,      "unavailable", None),
    ("anthropic", HANG_UP,                                               ALL,      "unavailable", None),
    ("anthropic", SILENCE,                                               ALL,      "no answer", None),
    ("google",    google(429, "RESOURCE_EXHAUSTED", quota("Minute"),
                         DELAY),                                         ALL,      "rate limit", 7.5),
    ("google",    google(429, "RESOURCE_EXHAUSTED", quota("Day")),       ALL,      "locked out", None),
    ("google",    google(400, "INVALID_ARGUMENT",
                         {"reason": "API_KEY_INVALID"}),                 ALL,      "locked out", None),
    ("google",    google(429, "RESOURCE_EXHAUSTED", message=DEPLETED),   ALL,      "locked out", None),
    ("google",    google(401, "UNAUTHENTICATED"),                        ALL,      "locked out", None),
    ("google",    google(400, "FAILED_PRECONDITION"),                    ALL,      "denied", None),
    ("google",    google(403, "PERMISSION_DENIED"),                      ALL,      "denied", None),
    ("google",    google(404, "NOT_FOUND"),                              ALL,      "denied", None),
    ("google",    google(400, "INVALID_ARGUMENT", message=TOO_MANY),     ALL,      "too long", None),
    ("google",    google(400, "INVALID_ARGUMENT"),                       ALL,      "bad request", None),
    ("google",    google(503, "UNAVAILABLE"),                            ALL,      "unavailable", None),
    ("google",    google(504, "DEADLINE_EXCEEDED"),                      ALL,      "no answer", None),
    ("google",    google_stream(429, "RESOURCE_EXHAUSTED", DELAY),       STREAMED, "rate limit", 7.5),
    ("google",    google_stream(503, "UNAVAILABLE"),                     STREAMED, "unavailable", None),
    ("google",    Reply(200, [], is_cut=True),                           STREAMED, "no answer", None),
    ("google",    REFUSE,                                                ALL,      "unavailable", None),
    ("google",    HANG_UP,                                               ALL,      "no answer", None),
    ("google",    SILENCE,                                               ALL,      "no answer", None),
    ("mcp",       Reply(429, {}, WAIT),                                  ASYNC,    "rate limit", 7),
    ("mcp",       Reply(503, {}),                                        ASYNC,    "unavailable", None),
    ("mcp",       Reply(401, {}),                                        ASYNC,    "denied", None),
    ("mcp",       Reply(400, {}),                                        ASYNC,    "other", None),
    ("mcp",       json_rpc(429, "Slow down."),                           ASYNC,    "rate limit", None),
    ("mcp",       json_rpc(-32000, "Connection closed"),                 ASYNC,    "no answer", None),
    ("mcp",       json_rpc(-32602, "No such order."),                    ASYNC,    "other", None),
    ("mcp",       Reply(200, [{"jsonrpc": "2.0", "id": 1, "error":
                               {"code": 503, "message": "Down."}}]),     ASYNC,    "unavailable", None),
    ("mcp",       REFUSE,                                                ASYNC,    "unavailable", None),
    ("mcp",       HANG_UP,                                               ASYNC,    "no answer", None),
    ("mcp",       SILENCE,                                               ASYNC,    "no answer", None),
]
# fmt: on


@pytest.fixture(scope="module")
def service():
    with Service() as server:
        server.closed_url = f"http://127.0.0.1:{free_port()}"
        yield server


@pytest.fixture(scope="module")
def loop():
    """An async client stays bound to the first loop that it meets."""
    with asyncio.Runner() as runner:
        yield runner


def forms_of(error):
    """The error as it was raised, and as it may reach a scheduler."""
    wrapper = RuntimeError("The step failed.")
    wrapper.__cause__ = ExceptionGroup("tasks", [ExceptionGroup("more", [error])])
    sent = [pickle.loads(pickle.dumps(SentError.of(each))).restored() for each in (error, wrapper)]
    return [error, wrapper, *sent]


@pytest.mark.parametrize(
    ("client", "reply", "modes", "kind", "wait"),
    TABLE,
    ids=[f"{number}-{row[0]}-{row[3]}" for number, row in enumerate(TABLE)],
)
def test_the_error_is_read(service, loop, client, reply, modes, kind, wait):
    service.reply = reply
    url = service.closed_url if reply is REFUSE else service.url
    timeout = 0.05 if reply is SILENCE else 30
    runnable = mcp_tool(url, timeout) if client == "mcp" else model(client, url, timeout)
    for mode in modes:
        error = error_of(runnable, mode, loop)
        for form in forms_of(error):
            assert read_error(form) == (kind, wait, client != "mcp"), (mode, error)


@pytest.mark.parametrize("client", [ChatOpenAI, ChatAnthropic, ChatGoogleGenerativeAI])
def test_no_key_at_all_is_read_as_locked_out(service, monkeypatch, client):
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE", "GEMINI"):
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
    with pytest.raises(Exception) as raised:
        client(model="m", base_url=service.url).invoke("Hi.")
    assert {read_error(form).kind for form in forms_of(raised.value)} == {"locked out"}
