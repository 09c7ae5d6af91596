"""A workflow that fails says how far it got."""

import socket
import threading
import time
from contextlib import suppress

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from copilot_tools import effect, task_workers
from copilot_tools.testing import tool_call
from tests.helpers import agent, answers, by_turn, statuses
from tests.respond.test_responses import flow
from tests.respond.test_workflow_files import link, resource, step
from tests.run_modes import sync_and_async
from tests.servers import free_port, http_server

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def shop():
    """Its path is the status that it answers with, or else how it misbehaves."""

    def answer(request, _):
        how = request.path[1:]
        answer.paths.append(how)
        if how == "drop":
            request.connection.shutdown(socket.SHUT_RDWR)
        endless = {
            "processing": (b"", b"HTTP/1.1 102 Processing\r\n\r\n"),
            "headers": (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a"),
            "body": (b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n", b"a"),
        }
        if how in endless:
            with suppress(OSError):
                request.wfile.write(endless[how][0])
                while True:
                    request.wfile.write(endless[how][1])
                    time.sleep(0.02)
        if how == "gzip":
            return 201, b"plain", ("Content-Encoding", "gzip")
        if how == "flaky":
            return (503 if answer.paths.count(how) % 2 else 200), b"{}"
        special = {"text": (201, b"Created"), "big": (201, b" " * 2000)}
        return special.get(how) or (int(how) if how.isdigit() else 200, b"{}")

    answer.paths = []
    with http_server(answer) as url:
        yield url


def request(name, url, method="POST"):
    values = {"url": url, "method": method, "parseJson": True}
    return step(name, "http-request", **{key: {"value": value} for key, value in values.items()})


def call(tool):
    return tool.invoke({"type": "tool_call", "id": "1", "args": {}})


def in_turn(load, *steps, **options):
    return call(load(list(steps), kind="automation_tool", http_max_bytes=1000, **options))


@pytest.mark.parametrize(
    "how", ["text", "big", "gzip", "drop", "303", "409", "500", "processing", "headers", "body"]
)
def test_a_post_that_has_left_may_have_taken_effect(load, shop, how):
    is_endless = how in ("processing", "headers", "body")
    steps = request("a", f"{shop}/{how}"), step("b", payload="1")
    message = in_turn(load, *steps, http_timeout=0.5 if is_endless else 30)
    assert message.status == "error" and message.artifact["outcome"] == "unknown"
    assert ("timed out after 0.5 seconds" in message.text) == is_endless


@pytest.mark.parametrize(
    "later",
    [
        step("b", payload="httpResponse.json.order.id"),
        step("b", "update-context", x="1"),
        step("b", "http-request", url="missing"),
        request("b", f"http://127.0.0.1:{free_port()}", "GET"),
    ],
    ids=["a Response throws", "no Response", "no URL", "no connection"],
)
def test_a_later_failure_names_the_request_that_was_answered(load, shop, later):
    message = in_turn(load, request("a", f"{shop}/201"), later)
    assert message.artifact["outcome"] == "unknown" and "nothing was sent" not in message.text
    assert 'the POST of the step "a" (answered 201)' in message.text


def test_it_has_plainly_failed_if_nothing_can_have_changed(load, shop):
    for first in [
        request("a", f"http://127.0.0.1:{free_port()}"),
        request("a", "ftp://127.0.0.1"),
        request("a", f"{shop}/429"),
        request("a", f"{shop}/404", "GET"),
        request("a", f"{shop}/200", "GET"),
        step("a", "update-context", x="1"),
    ]:
        assert in_turn(load, first, step("b", payload="y")).artifact["outcome"] == "failed"


def test_the_timeout_covers_a_name_lookup_that_hangs(load, monkeypatch):
    has_ended = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: has_ended.wait() and [])
    message = in_turn(load, request("a", f"http://localhost:{free_port()}"), http_timeout=0.2)
    has_ended.set()
    assert "nothing was sent: the request timed out" in message.text


def test_the_users_own_code_may_have_done_anything(load):
    steps = step("a", "pay"), step("b", payload="y")
    for pay in (lambda *_: None, lambda *_: 1 / 0, lambda *_: interrupt("Again?")):
        assert in_turn(load, *steps, processors={"pay": pay}).artifact["outcome"] == "unknown"
    graph = flow("y").invoke({"text": ""})
    assert graph.status == "unknown"


def test_a_failure_branch_is_an_error_with_its_payload_and_is_told_of_the_request(load, shop):
    steps = [
        request("a", f"{shop}/201"),
        step("b", payload="y"),
        step("c", "update-context", why="prevError"),
        request("d", f"{shop}/200"),
        step("e", payload="({why})"),
    ]
    links = [link("a", "b"), link("b", "c", "failure"), link("c", "d"), link("d", "e")]
    message = call(load(resource(*steps, links=links)))
    why = (
        "ReferenceError: y is not defined; "
        'before that, the POST of the step "a" (answered 201) may have taken effect'
    )
    assert message.status == "error" and message.artifact == {"why": why}


def test_only_the_file_can_say_that_a_failure_has_been_put_right(load, shop):
    steps = [request("a", f"{shop}/flaky"), step("b", payload="[typeof prevError, typeof acts]")]
    again = resource(*steps, links=[link("a", "b"), link("a", "a", "failure")])
    assert call(load(again)).status == "error"
    steps.append(step("c", "update-context", prevError="null"))
    mended = resource(*steps, links=[link("a", "b"), link("a", "c", "failure"), link("c", "a")])
    message = call(load(mended))
    assert message.status == "success" and message.artifact == ["object", "undefined"]


def test_as_an_effect_it_has_failed_only_if_nothing_left(load, shop):
    def status(*steps, links=()):
        send = effect(load(resource(*steps, links=links)))
        worker = agent(by_turn(tool_call("flow"), "Done."), [send])
        (task,) = task_workers(worker, effects=[send]).invoke({"tasks": ["a"]})["tasks"]
        return task["effects"][0]["status"]

    assert status(request("a", f"http://127.0.0.1:{free_port()}")) == "failed"
    assert status(request("a", f"{shop}/500")) == "unknown"
    sorry = step("b", payload="({outcome: 'failed'})")
    assert (
        status(request("a", f"{shop}/500"), sorry, links=[link("a", "b", "failure")]) == "unknown"
    )


@pytest.mark.parametrize("shown", ["urlEncode(vars.key)", "JSON.stringify(vars)", "vars.key"])
def test_a_secret_is_masked_however_it_was_escaped(load, shown):
    def send(configs, _):
        raise ValueError(f"Refused: {configs['text']} {configs['key']!r}")

    document = resource(step("a", "send", text=shown, key="vars.key"))
    document["spec"]["variables"] = [{"name": "key", "valueFrom": {"secretKeyRef": {}}}]
    tool = load(document, variables={"key": 'SEK/"+\\\nRET=='}, processors={"send": send})
    assert call(tool).text.count("<secret>") == 2 and "SEK" not in call(tool).text


@sync_and_async
def test_a_failure_branch_does_not_make_a_task_done(run):
    tool = flow(lambda _: 1 / 0, on_failure="'Sorry.'")
    for worker in (agent(by_turn(tool_call("flow", text=""), "Done."), [tool]), tool.graph):
        assert statuses(run(task_workers(worker), {"tasks": ["a"]})) == {"a": "failed"}


DECLARED = [{"name": "environment", "value": "live"}]


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        ("vars.environment", {"enviroment": "test"}, "no variable 'enviroment'. Is 'environment'"),
        ("vars.environment", {"ENV": "test"}, r"no variable 'ENV'.*\['environment'\]"),
        ("vars.enviroment ?? 'live'", {}, "reads vars.enviroment.*Is 'environment'"),
        ("({...vars?.enviroment})", {}, "reads vars.enviroment"),
        ("vars['api-key']", {}, "reads vars.api-key"),
        ("(() => { const {environment, tokn: t} = vars; return t })()", {}, "reads vars.tokn"),
        ("`/orders/${prevPayload.ordr}`", {}, "reads prevPayload.ordr.*Is 'order'"),
    ],
)
def test_a_misspelt_variable_is_refused(load, source, given, message):
    document = resource(step("a", payload=source))
    document["spec"]["variables"] = DECLARED
    document["spec"]["entries"][0]["inputSchema"] = {"properties": {"order": {"type": "string"}}}
    with pytest.raises(ValueError, match=message):
        load(document, variables=given)


def test_what_only_looks_like_a_variable_is_not_refused(load):
    source = (
        "[vars.hasOwnProperty('b'), vars['a'], 'see vars.c', /* vars.d */ prevPayload.vars?.e ?? 0]"
    )
    tool = load(resource(step("a", payload=source)), variables={"a": 1})
    assert tool.invoke({}) == [False, 1, "see vars.c", 0]


@pytest.mark.slow
def test_a_thousand_steps_run_also_after_consent_and_a_loop_is_ended(load, thread):
    steps = [step(f"p{n}", payload={"value": n}) for n in range(1000)]
    tool = load(steps, kind="automation_tool", request_consent=True)
    graph = agent([tool_call("flow"), "Done."], [tool], checkpointer=InMemorySaver())
    graph.invoke({"messages": "Go."}, thread)
    state = graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert answers(state)[0].artifact == 999
    runs = []
    endless = resource(step("a", "count"), links=[link("a", "a")])
    message = call(load(endless, processors={"count": lambda *_: runs.append(1)}))
    assert message.artifact["outcome"] == "unknown" and len(runs) == 1001
