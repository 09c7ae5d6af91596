import asyncio
import json
from typing import Annotated

import pytest
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from copilot_tools import Outcome, verify_state, with_verification
from copilot_tools.respond import Response, WorkflowState, outcome_tool, workflow_tool
from copilot_tools.respond.javascript import expression
from copilot_tools.testing import tool_call
from graphs.refund_desk import RUNS, build_graph, new_orders, scripted
from tests.helpers import agent, answers, chain
from tests.run_modes import sync_and_async

TRICKY = "注文「A17」 \"q\" 'q' `${1+1}` \\ </script> \u2028 😀 \0"


class Arguments(BaseModel):
    text: str


class State(WorkflowState):
    httpResponse: dict


def as_tool(graph):
    return workflow_tool(graph, name="flow", description="A flow.", args_schema=Arguments)


def flow(payload, first=lambda _: {}, on_failure=None):
    builder = StateGraph(State).add_node("first", first)
    builder.add_edge(START, "first").add_edge("first", "answer")
    Response("answer", payload=payload).add_to(builder, on_failure=on_failure and "sorry")
    if on_failure:
        Response("sorry", payload=on_failure).add_to(builder)
    return as_tool(builder.compile())


def ask(run, tool, **args):
    script = [tool_call(tool.name, **(args or {"text": "x"})), "end"]
    (answer,) = answers(run(agent(script, [tool]), {"messages": "Go."}))
    return answer


@pytest.mark.parametrize(
    ("status", "message_status", "guidance"),
    [
        ("done", "success", "You may tell"),
        ("requested", "success", "not that it happened"),
        ("partial", "error", "which part"),
        ("unknown", "error", "Do not repeat it"),
        ("failed", "error", "do not say that it is done"),
    ],
)
def test_outcomes(run, status, message_status, guidance):
    @outcome_tool
    def decorated(text: str) -> Outcome:
        """Act."""
        return Outcome(status, "Acted.", {"text": text})

    @tool
    def by_hand(text: str, call_id: Annotated[str, InjectedToolCallId]):
        """Act."""
        return Outcome(status, "Acted.", {"text": text}).to_message(call_id)

    for acting in (decorated, by_hand, flow(lambda _: Outcome(status, "Acted.", {"text": "x"}))):
        answer = ask(run, acting)
        assert answer.status == message_status and guidance in answer.text
        assert '{"text":"x"}' in answer.text and answer.artifact["outcome"] == status


def test_an_async_outcome_tool_and_a_tool_that_forgets():
    @outcome_tool
    async def later(text: str):
        """Act."""
        return Outcome("failed", text) if text else "ok"

    assert asyncio.run(later.ainvoke({"text": "no"})) == Outcome("failed", "no")
    with pytest.raises(TypeError, match="must return an Outcome"):
        asyncio.run(later.ainvoke({"text": ""}))
    with pytest.raises(ValueError, match="requested"):
        Outcome("ok", "")


def test_a_verified_graph_as_a_tool_cannot_claim_what_failed(run):
    schema = {"type": "object", "properties": {"messages": {"type": "string"}}}
    for work, status in zip(RUNS.values(), ["success", "error", "error"], strict=True):
        graph = build_graph(scripted(work), new_orders())
        desk = workflow_tool(graph, name="desk", description="Refunds.", args_schema=schema)
        answer = ask(run, desk, messages="Go.", tasks=["Refund A17"])
        assert answer.status == status and ("is refunded" in answer.text) == (status == "success")
    claims = with_verification(flow("'done!'").graph, world={"n": 0}, changes={"n": 1})
    assert ask(run, as_tool(claims)).status == "error"
    assert Outcome.from_report(verify_state(start={}, final={"a": 1})).status == "failed"
    assert Outcome.from_report(None).status == "failed"


def test_javascript_and_its_python_twin(run):
    def fetch(state):
        return {"httpResponse": {"json": {"text": state["prevPayload"]["text"], "n": [1.5, None]}}}

    js = "(() => { return { result: httpResponse.json, status: 'success' }; })()"
    twin = lambda v: {"result": v["httpResponse"]["json"], "status": "success"}  # noqa: E731
    first, second = (ask(run, flow(payload, fetch), text=TRICKY) for payload in (js, twin))
    assert first.text == second.text and "注文" in first.text
    assert json.loads(first.text) == first.artifact
    assert first.artifact["result"]["text"] == TRICKY


@pytest.mark.parametrize("value", [None, 0, False, "", [], {}, [{"type": "text", "text": "a"}]])
def test_an_empty_or_block_like_payload_arrives_unchanged(run, value):
    answer = ask(run, flow(lambda _: value))
    assert answer.status == "success" and json.loads(answer.text) == value


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ("(() => { throw new Error('no') })()", "Error: no"),
        ("undefined", "undefined"),
        ("nothing.here", "nothing is not defined"),
        ("({f() {}})", 'Function at "f"'),
        ("[NaN]", "NaN"),
        ("new Map()", "Map"),
        ("Promise.resolve(1)", "Promise"),
        ("(a => a.a = a)({})", "circular"),
        ("(() => { for (;;) try { for (;;); } catch {} })()", "seconds"),
        ("/^(a+)+$/.test('a'.repeat(50) + '!')", "seconds"),
        ("new Array(1e9).fill(0).length", "MB"),
        ("(function f() { return f() + 1 })()", "stack"),
        ("[require, fetch, std, os]", "not defined"),
        (lambda _: object(), "serialize"),
        (lambda v: v["gone"], "KeyError"),
    ],
)
@sync_and_async
def test_failure_takes_its_branch_or_is_an_error(run, monkeypatch, payload, cause):
    monkeypatch.setattr(expression, "TIME_LIMIT_SECONDS", 0.1 if cause == "seconds" else 30)
    handled = ask(run, flow(payload, on_failure="({error: prevError})"))
    assert handled.status == "error" and cause in handled.artifact["error"]
    unhandled = ask(run, flow(payload))
    assert unhandled.status == "error" and cause in unhandled.text


def test_nothing_carries_from_one_call_to_the_next():
    counter = flow("globalThis.n = (globalThis.n ?? 0) + 1")
    assert [counter.invoke({"text": ""}) for _ in "12"] == [1, 1]


def test_no_response_or_a_crash_is_an_error_message(run):
    for node, cause in [(lambda _: {}, "without a Response"), (lambda _: 1 / 0, "ZeroDivision")]:
        answer = ask(run, as_tool(chain(State, node)))
        assert answer.status == "error" and cause in answer.text


def test_an_interrupt_reaches_the_calling_agents_user(run, thread):
    asking = flow(lambda _: interrupt("sure?"))
    graph = agent([tool_call("flow", text="x"), "end"], [asking], checkpointer=InMemorySaver())
    assert run(graph, {"messages": "Go."}, thread)["__interrupt__"][0].value == "sure?"
    assert answers(run(graph, Command(resume="yes"), thread))[0].text == "yes"


def test_a_developers_mistakes_raise_early():
    with pytest.raises(ValueError, match=r'"answer".*SyntaxError'):
        Response("answer", payload="({")
    with pytest.raises(TypeError, match="needs a payload"):
        Response("answer", payload=None)
    with pytest.raises(ValueError, match="WorkflowState"):
        Response("answer", payload="1").add_to(StateGraph(Arguments))
    with pytest.raises(ValueError, match="cannot answer"):
        as_tool(chain(Arguments, lambda _: {}))


def test_a_workflow_keeps_its_own_step_limit_as_a_tool(run):
    builder = StateGraph(State).add_sequence([(f"n{n}", lambda _: {}) for n in range(26)])
    Response("answer", payload=lambda _: "ok").add_to(builder.set_entry_point("n0"))
    assert ask(run, as_tool(builder.add_edge("n25", "answer").compile())).text == "ok"
