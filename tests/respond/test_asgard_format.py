"""The parts of Asgard's format that its automation tools use. The files are our own."""

import asyncio
import time
import warnings
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
import yaml
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from copilot_tools.respond import load_workflow
from copilot_tools.testing import tool_call
from tests.helpers import agent, answers
from tests.respond.test_workflow_files import OK, link, resource, step
from tests.run_modes import sync_and_async
from tests.servers import http_server

APPROVE, REJECT = ({"decisions": [{"type": t, "message": "No."}]} for t in ("approve", "reject"))


@pytest.fixture
def load(tmp_path):
    def load(*documents, **options):
        text = documents[0] if isinstance(documents[0], str) else yaml.safe_dump_all(documents)
        (tmp_path / "flow.yaml").write_text(text)
        return load_workflow(tmp_path / "flow.yaml", **options)

    return load


def call(tool, **args):
    message = tool.invoke({"type": "tool_call", "id": "1", "args": args})
    return message.status, message.text


def with_spec(document, name="w", **fields):
    metadata = document["metadata"] | {"name": name}
    return document | {"metadata": metadata, "spec": document["spec"] | fields}


def to_exit(source, way="success", name="end"):
    return link(source, None, way) | {"to": {"exit": name}}


def test_an_exit_ends_the_run_and_hides_no_failure(load):
    def ending(processor, way):
        document = resource(processor, links=[to_exit("a", way)])
        return call(load(with_spec(document, exits=[{"name": "end", "labels": {"a": "b"}}])))

    assert ending(OK, "success") == ("success", "1")
    assert ending(step("a", payload="oops"), "failure")[0] == "error"
    assert "without a Response" in ending(step("a", "update-context"), "success")[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"relationships": [to_exit("a")]}, 'no exit "end"'),
        (
            {"relationships": [to_exit("a")], "exits": [{"name": "end", "handlingWorkflow": "x"}]},
            '"end" has a `handlingWorkflow`',
        ),
        ({"relationships": [link("a", "a") | {"when": "x"}]}, "when: this part"),
        ({"entries": [{"handlingProcessor": "a", "inputschema": "{}"}]}, "`inputSchema` meant"),
        ({"entries": [{"handlingProcessor": "a", "tooling": {"requestConsent": True}}]}, "Consent"),
        ({"variables": [{"name": "key", "valueFrom": {"secretKeyRef": {}}}]}, "'key'.*variables="),
        ({"processors": [step("a", "query-database")]}, "processors={'query-database': function}"),
        ({"processors": [step("a", "router")]}, "'router'.*workflow_tool"),
        ({"processors": [step("a", "update-context"), step("b", payload="1")]}, "`relationships`"),
    ],
)
def test_what_is_refused_is_named(load, fields, message):
    with pytest.raises(ValueError, match=message):
        load(with_spec(resource(OK), **fields))


@pytest.mark.parametrize(
    "line",
    ['{{- include "labels" . | nindent 2 }}', "a: {{ .Values.a | quote }}", 'a: "{{ .Values.a }}"'],
)
def test_a_chart_must_be_rendered(load, line):
    text = yaml.safe_dump(resource(step("a", payload={"value": "{{name}}"})))
    with pytest.raises(ValueError, match=r"line 1 .*helm template"):
        load(f"{line}\n{text}")
    assert load(f"---\n# {line}\n---\n{text}").invoke({}) == "{{name}}"


def test_what_cannot_change_behaviour_is_passed_over(load):
    idle = {"message": {"value": ""}, "flush": {"value": "false"}, "isDebug": {"value": "false"}}
    answer = step("a", payload="vars.key", **idle) | {"position": {"x": 1}, "retry": None}
    entry = {"handlingProcessor": "a", "tooling": {"allowUploadFile": False, "examples": ["x"]}}
    secret = {"name": "key", "valueFrom": {"secretKeyRef": {"name": "safe", "key": "k"}}}
    document = with_spec(resource(answer, kind=None), entries=[entry], variables=[secret])
    assert load({"kind": "Secret"}, document, variables={"key": "k"}).invoke({}) == "k"
    with pytest.raises(ValueError, match="'key'"):
        load(document, variables={"key": None})


def test_only_what_the_entry_reaches_must_be_runnable(load):
    entries = [{"name": name, "handlingProcessor": name} for name in "ab"]
    processors = OK, step("b", "router", x={"template": "{{x}}"}), step("c", "listen-message")
    links = [link("b", "c", "else"), to_exit("c")]
    exits = [{"name": "end", "handlingWorkflow": {"workflow": "x"}}]
    document = with_spec(resource(*processors, links=links), entries=entries, exits=exits)
    assert load(document, entry="a").invoke({}) == 1
    with pytest.raises(ValueError, match="router"):
        load(document, entry="b")
    with pytest.warns(UserWarning, match='"c" is unreachable'):
        assert load(resource(OK, processors[2])).invoke({}) == 1


def test_one_of_several_workflows(load):
    documents = [with_spec(resource(step("a", payload=n)), f"w{n}") for n in "12"]
    documents[1]["spec"]["entries"][0]["tooling"] = {"name": "two"}
    documents.append(resource(step("a", "listen-message"), kind="bot"))
    assert [load(*documents, entry=name).invoke({}) for name in ("w1/main", "two")] == [1, 2]
    with pytest.raises(ValueError, match=r"\['w1/main', 'w2/main'\]"):
        load(*documents)


def test_built_in_functions_and_variables_that_are_not_set(load):
    payload = (
        "[urlEncode(prevPayload.q), isoNow(), isoToday(), !(httpResponse || prevBlobs || late)]"
    )
    steps = step("a", payload=payload), step("b", "update-context", late="1")
    text = "War & Peace + 50% = é/?#!'(~)"
    tool = load(resource(*steps, links=[link("a", "b")]))
    encoded, now, today, is_unset = tool.invoke({"q": text, "context": {"httpResponse": 1}})
    assert encoded == quote(text, safe="") and is_unset is True
    assert abs(datetime.fromisoformat(now) - datetime.now(UTC)) < timedelta(minutes=5)
    assert today == now[:10] or now[11:19] == "23:59:59"
    assert "given undefined" in call(tool)[1]
    assert "ReferenceError" in call(load(resource(step("a", payload="typo && 1"))))[1]
    with pytest.warns(UserWarning, match="calls history"):
        load(resource(step("a", payload="history(0, -1)")))


@pytest.fixture(scope="module")
def server():
    def answer(request, _):
        if request.path == "/drop":
            request.connection.shutdown(2)
        return 500 if request.path == "/broken" else 200, (request.headers["X-N"] or "").encode()

    with http_server(answer) as url:
        yield url


@pytest.mark.parametrize(
    ("second", "status", "cause"),
    [
        ({"url": "vars.url + '/drop'"}, "unset", "may still have taken effect"),
        ({"url": "prevBlobs.at.all"}, "unset", "nothing was sent"),
        ({"url": "vars.url", "X-N": "null"}, "unset", "X-N must be a string"),
        ({"url": "vars.url", "X-N": "prevBlobs"}, "unset", "`X-N`"),
        ({"url": "vars.url + '/broken'"}, 500, "500"),
    ],
)
def test_a_failed_request_never_keeps_the_one_befores_reply(load, server, second, status, cause):
    payload = "[httpResponse === undefined ? 'unset' : httpResponse.statusCode, prevError]"
    first = step("a", "http-request", url="vars.url", **{"X-N": {"value": 5}})
    steps = first, step("b", "http-request", **second), step("c", payload=payload)
    document = resource(*steps, links=[link("a", "b"), link("b", "c", "failure")])
    seen, error = load(document, variables={"url": server}).invoke({})
    assert seen == status and cause in error


def test_prev_payload_after_a_request_keeps_the_arguments_and_warns(load, server):
    request = step("a", "http-request", url="vars.url + '/' + prevPayload.q")
    options = {"variables": {"url": server}}
    with pytest.warns(UserWarning, match='"b" reads prevPayload'):
        tool = load(
            resource(request, step("b", payload="prevPayload.q"), links=[link("a", "b")]), **options
        )
    assert tool.invoke({"q": "x"}) == "x"
    with warnings.catch_warnings(action="error"):
        load(resource(request, step("b", payload="1"), links=[link("a", "b")]), **options)


def toolset(consent=True, **entrypoint):
    tool = {
        "entrypoint": {"workflow": "w", "entry": "main"} | entrypoint,
        "requestConsent": consent,
    }
    return {"kind": "Toolset", "spec": {"tools": [tool]}}


@pytest.fixture
def sender(load):
    def sender(*others, **options):
        steps = step("a", "send", to="prevPayload.to"), step("b", payload="prevPayload.to")
        document = with_spec(resource(*steps, links=[link("a", "b")]))
        send = {"send": lambda configs, _: sender.sent.append(configs["to"])}
        return load(*others, document, processors=send, **options)

    sender.sent = []
    return sender


@sync_and_async
def test_each_call_waits_for_consent(run, thread, sender):
    script = [tool_call("flow", to="x"), tool_call("flow", to="y"), "end"]
    graph = agent(script, [sender(toolset())], checkpointer=InMemorySaver())

    def asked(given):
        (pause,) = run(graph, given, thread)["__interrupt__"]
        return pause.value["action_requests"][0]["args"]["to"], list(sender.sent)

    assert asked({"messages": "Go."}) == asked(Command(resume="yes")) == ("x", [])
    assert asked(Command(resume=APPROVE)) == ("y", ["x"])
    approved, rejected = answers(run(graph, Command(resume=REJECT), thread))
    assert (approved.text, rejected.status, sender.sent) == ("x", "error", ["x"])
    assert "rejected" in rejected.text and "No." in rejected.text


@pytest.mark.parametrize("in_one_node", [True, False], ids=["ToolNode", "create_agent"])
def test_calls_in_one_message_get_their_own_consent_and_run_once(thread, sender, in_one_node):
    tool, calls = sender(toolset()), [tool_call("flow", to=to) | {"id": to} for to in "wxyz"]
    if in_one_node:
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool]))
        graph = builder.set_entry_point("tools").compile(InMemorySaver())
        state = graph.invoke({"messages": [AIMessage("", tool_calls=calls)]}, thread)
    else:
        graph = agent([calls, "end"], [tool], checkpointer=InMemorySaver())
        state = graph.invoke({"messages": "Go."}, thread)
    asked = []
    while state.get("__interrupt__") and len(asked) < 9:
        pause = state["__interrupt__"][0]
        asked.append(pause.value["action_requests"][0]["args"]["to"])
        state = graph.invoke(
            Command(resume={pause.id: APPROVE if asked[-1] in "xz" else REJECT}), thread
        )
    assert sorted(asked) == list("wxyz") and sorted(sender.sent) == ["x", "z"]
    assert [m.text if m.status == "success" else None for m in answers(state)] == [
        None,
        "x",
        None,
        "z",
    ]


@sync_and_async
def test_an_answer_goes_to_the_call_that_was_shown_whichever_starts_first(run, thread, sender):
    delays = {"x": [0.1] * 5 + [0], "y": [0] * 5 + [0.1]}  # taken from the end

    def wrap(request, handle):
        time.sleep(delays[request.tool_call["id"]].pop())
        return handle(request)

    async def awrap(request, handle):
        await asyncio.sleep(delays[request.tool_call["id"]].pop())
        return await handle(request)

    node = ToolNode([sender(toolset())], wrap_tool_call=wrap, awrap_tool_call=awrap)
    builder = StateGraph(MessagesState).add_node("tools", node).set_entry_point("tools")
    graph, calls = (
        builder.compile(InMemorySaver()),
        [tool_call("flow", to=t) | {"id": t} for t in "xy"],
    )
    state = run(graph, {"messages": [AIMessage("", tool_calls=calls)]}, thread)
    while pauses := state.get("__interrupt__"):
        shown = pauses[0].value["action_requests"][0]["args"]["to"]
        state = run(graph, Command(resume=APPROVE if shown == "y" else REJECT), thread)
    assert sender.sent == ["y"] and [m.status for m in answers(state)] == ["error", "success"]


def test_a_call_under_way_ends_before_another_pauses_the_node(thread, load):
    sent = []

    async def send(configs, _):
        sent.append(configs["to"])
        await asyncio.sleep(0.1)

    steps = step("a", "send", to="prevPayload.to"), step("b", payload="1")
    tool = load(
        resource(*steps, links=[link("a", "b")]), processors={"send": send}, request_consent=True
    )
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool])).set_entry_point("tools")
    graph, calls = (
        builder.compile(InMemorySaver()),
        [tool_call("flow", to=t) | {"id": t} for t in "xyz"],
    )

    async def approve_all():
        state = await graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]}, thread)
        while state.get("__interrupt__"):
            state = await graph.ainvoke(Command(resume=APPROVE), thread)

    asyncio.run(approve_all())
    assert sorted(sent) == list("xyz")


def test_a_node_that_skips_what_it_has_sent_gets_no_other_calls_result(thread, sender):
    tool = sender(toolset())

    def node(_):
        return {"messages": [tool.invoke({"to": to}) for to in "xy" if to not in sender.sent]}

    graph = (
        StateGraph(MessagesState).add_node(node).set_entry_point("node").compile(InMemorySaver())
    )
    graph.invoke({"messages": []}, thread)
    graph.invoke(Command(resume=APPROVE), thread)
    assert graph.invoke(Command(resume=APPROVE), thread)["messages"][-1].text == "y"
    assert sender.sent == ["x", "y"]


def test_a_secret_stays_out_of_an_error_and_a_misspelt_name_is_pointed_out(load):
    secret = [{"name": "apiKey", "valueFrom": {"secretKeyRef": {}}}]
    document = with_spec(resource(step("a", payload="JSON.parse(vars.apiKey)")), variables=secret)
    assert "'<secret>'" in call(load(document, variables={"apiKey": "SEKRET"}))[1]
    with pytest.raises(ValueError, match="Is `method` meant"):
        load(resource(step("a", "http-request", url="1", Method="1")))


@pytest.mark.parametrize(
    "misplaced",
    [
        toolset(False, requestConsent=True),
        toolset() | {"kind": "ToolSet"},
        {"kind": "Toolset", "spec": {"requestConsent": True}},
    ],
)
def test_a_misplaced_consent_flag_still_counts(sender, misplaced):
    assert call(sender(misplaced), to="x")[0] == "error" and not sender.sent


def test_consent_is_never_dropped_in_silence(sender):
    for tool in (
        sender(toolset("true")),
        sender(toolset(entry="typo")),
        sender(request_consent=True),
    ):
        assert call(tool, to="x")[0] == "error" and not sender.sent
    with pytest.warns(UserWarning, match="consent"):
        sender(toolset(workflow="another"))
    for tool in (sender(toolset(False)), sender(toolset(), request_consent=False)):
        assert call(tool, to="x") == ("success", "x")
