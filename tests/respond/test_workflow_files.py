import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from copilot_tools import effect, task_workers
from copilot_tools.respond import load_workflow
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn
from tests.respond.test_responses import TRICKY, ask
from tests.run_modes import sync_and_async
from tests.servers import free_port, http_server


@pytest.fixture(scope="module")
def shop():
    def answer(request, body):
        order = unquote(request.path.removeprefix("/orders/"))
        time.sleep(order == "slow")
        special = {"gone": (404, b"{}"), "html": (200, b"<html>"), "big": (200, b" " * 5000)}
        echo = {"order": order, "accept": request.headers["Accept"], "body": body.decode()}
        return special.get(order, (200, json.dumps(echo).encode()))

    with http_server(answer) as url:
        yield url


def test_navigate(run, data):
    tool = load_workflow(data / "workflows/navigate.yaml")
    assert tool.name == "navigate" and tool.args == {"path": {"type": "string"}}
    assert "Asked the screen to open /a." in ask(run, tool, path=" /a ").artifact["result"]
    assert ask(run, tool, path="a").artifact == {"ok": False, "error": "Error: not a page path: a"}
    for bad in ({"path": 5}, {"page": "/a"}):
        answer = ask(run, tool, **bad)
        assert answer.status == "error" and "path" in answer.text


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (TRICKY, None),
        ("gone", "404"),
        ("html", "not JSON"),
        ("slow", "timed out"),
        ("big", "limit"),
    ],
    ids=lambda value: str(value)[:4],
)
def test_order_status(run, data, shop, order, cause):
    file, timeout = data / "workflows/order_status.yaml", 0.2 if order == "slow" else 30
    tool = load_workflow(file, variables={"shop": shop}, http_timeout=timeout, http_max_bytes=1000)
    payload = ask(run, tool, order=order).artifact
    if cause:
        assert payload["status"] == "error" and cause in payload["result"]
    else:
        echo = {"order": order, "accept": "application/json", "body": ""}
        assert payload == {"status": "success", "result": echo}


def test_a_closed_port_and_a_missing_variable(data):
    file = data / "workflows/order_status.yaml"
    tool = load_workflow(file, variables={"shop": f"http://127.0.0.1:{free_port()}"})
    assert "ConnectError" in tool.invoke({"order": "a"})["result"]
    with pytest.raises(ValueError, match="'shop'"):
        load_workflow(file)


def test_32_concurrent_calls_keep_their_variables_apart(data, shop):
    tool = load_workflow(data / "workflows/order_status.yaml", variables={"shop": shop})
    calls = [{"order": str(n)} for n in range(32)]
    with ThreadPoolExecutor(32) as pool:
        threaded = list(pool.map(tool.invoke, calls))
    for results in (threaded, asyncio.run(tool.abatch(calls))):
        assert [result["result"]["order"] for result in results] == [c["order"] for c in calls]


def step(name, kind="push-message", **configs):
    listed = [
        {"name": k, **(v if type(v) is dict else {"expression": v})} for k, v in configs.items()
    ]
    return {"name": name, "type": kind, "configs": listed}


def link(source, target, way="success"):
    return {"from": {"processor": source, "relationName": way}, "to": {"processor": target}}


def resource(*processors, links=(), kind="automation_tool"):
    spec = {"entries": [{"handlingProcessor": "a"}], "processors": list(processors)}
    metadata = {"labels": {"asgard-ai.com/workflow-set-type": kind}}
    return {"kind": "Workflow", "metadata": metadata, "spec": spec | {"relationships": list(links)}}


def test_a_bare_list_with_a_registered_type_and_a_post(run, load, shop):
    async def double(configs, variables):
        return {"doubled": configs["n"] * 2}

    steps = [
        step("a", "update-context", one="prevPayload.config", two="one + 1"),
        step("b", "double", n="two"),
        step(
            "c", "http-request", url={"value": shop}, method={"value": "post"}, body="({doubled})"
        ),
        step("d", payload="JSON.parse(JSON.parse(httpResponse.body).body)"),
    ]
    tool = load(steps, kind="automation_tool", processors={"double": double})
    assert ask(run, tool, config=1).artifact == {"doubled": 4}
    assert load([step("a", payload="1")], kind="automation_tool").invoke({}) == 1


@sync_and_async
def test_a_failure_after_a_response_and_an_endless_loop_are_errors(run, load):
    late = resource(
        step("a", payload="1"), step("b", "update-context", x="y"), links=[link("a", "b")]
    )
    loop = resource(step("a", "update-context"), links=[link("a", "a")])
    assert [ask(run, load(document)).status for document in (late, loop)] == ["error", "error"]


OK = step("a", payload="1")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (resource(OK, kind="bot"), "Push Message, which talks to a user"),
        ([OK], "kind='automation_tool'"),
        (resource(step("a")), '"a": a Response needs a `payload`'),
        (resource(step("a", payload={})), '"a": `payload` needs either'),
        *(
            (resource(step("a", payload="1", **{name: "1"})), f'"a": `{name}` is refused')
            for name in ("message", "template", "flush")
        ),
        (resource(step("a", payload={"template": "{{x}}"})), '"a".*Handlebars'),
        (resource(step("a", payload="({")), '"a".*SyntaxError'),
        (resource(step("a", "llm-completion")), "\"a\": the type 'llm-completion' is unknown"),
        (resource(step("a", "http-request")), '"a".*`url`'),
        (resource(OK, links=[link("a", "ghost")]), '"a".*no processor "ghost"'),
        (resource(OK, links=[link("a", "a", "else")]), "\"a\".*not 'else'"),
        (resource(OK, links=[link("a", "a")] * 2), '"a" has two success links'),
        (resource(OK, step("b", payload="1")), '"b" is unreachable'),
        (resource(OK, OK), '"a" is defined twice'),
        (resource(OK | {"retry": 3}), '"a".*retry: this part of the format is not run'),
        ("text", "kind: Workflow"),
    ],
)
def test_mistakes_are_reported_at_load(load, document, message):
    with pytest.raises(ValueError, match=f"flow.yaml: .*{message}"):
        load(document)


@pytest.mark.parametrize("needs_consent", [False, True])
def test_a_workflow_as_an_effect_runs_once_after_the_check(load, thread, needs_consent):
    sent = []
    steps = [step("a", "send"), step("b", payload="'Sent.'")]
    document = resource(*steps, links=[link("a", "b")])
    processors = {"send": lambda *_: sent.append("sent")}
    flow = effect(load(document, processors=processors, request_consent=needs_consent))
    verdicts = iter([False])
    options = {"check": lambda _: next(verdicts, True), "checkpointer": InMemorySaver()}
    worker = agent(by_turn(tool_call("flow"), "Done."), [flow])
    workers = task_workers(worker, effects=[flow], **options)
    state = workers.invoke({"tasks": ["Send"]}, thread)
    if needs_consent:
        assert state["__interrupt__"] and not sent
        state = workers.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert sent == ["sent"] and state["tasks"][0]["effects"][0]["result"] == "Sent."
