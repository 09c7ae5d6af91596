"""A value goes through JavaScript exactly, or the step takes Failure."""

import json
from collections import UserString
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum, StrEnum
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from pydantic import BaseModel, Field

from copilot_tools.respond import Response, WorkflowState, load_workflow, workflow_tool
from copilot_tools.respond.javascript.expression import Expression
from copilot_tools.testing import tool_call
from tests.helpers import agent, answers
from tests.respond.test_workflow_files import step
from tests.servers import http_server

ID = 1234567890123456789
LONG = Decimal("0.12345678901234567890123")


class Bill(BaseModel):
    net: Decimal
    tax: Decimal = Field(alias="vat")
    score: float = 0


@dataclass
class Line:
    prices: tuple


class Name(str): ...


class Measure(float): ...


def evaluate(source, **variables):
    return Expression(source)(variables)


@pytest.mark.parametrize(
    ("source", "x", "expected"),
    [
        ("`/orders/${x}`", ID, f"/orders/{ID}"),
        ("'/orders/' + x.id", {"id": -ID}, f"/orders/-{ID}"),
        ("urlEncode(x[0])", [ID], str(ID)),
        ("({x, next: x + 1n})", ID, {"x": ID, "next": ID + 1}),
        ("JSON.stringify({x})", ID, f'{{"x":{ID}}}'),
        ("JSON.stringify({x, y: 1}, ['x'])", 5, '{"x":5}'),
        ("JSON.parse(x)", f'[{ID}, 0.5, "{ID}", {LONG}]', [ID, 0.5, str(ID), LONG]),
        ("JSON.parse(x, (_, v) => typeof v)", str(ID), "bigint"),
        (f"[x === {ID}n, '{ID}', Number(x / 1000000n)]", ID, [True, str(ID), ID // 10**6]),
        (
            "[['1', '2'].map(Number), parseInt('ff', 16), Number.isInteger(x)]",
            1,
            [[1, 2], 255, True],
        ),
        (
            "[x[0] === x[1], x[0].toFixed(2), 1 / 3]",
            [LONG, Decimal(f"{LONG}0")],
            [True, "0.12", 1 / 3],
        ),
        ("x + 1", 2**53 - 2, 2**53 - 1),
        ("x", [1.2e18, 6.02e23], [1.2e18, 6.02e23]),
        ("x.net + x.vat", Bill(net="10.50", vat="2.25"), 12.75),
        ("x.prices[0] + x.prices[1]", Line((Decimal(1), Decimal(2))), 3),
        ("[x === 0, !x]", Decimal("0.00"), [True, True]),
        ("(x * 3).toFixed(2)", Decimal("0.10"), "0.30"),
        ("x", [Decimal("0.10"), 0.1 + 0.2], [0.1, 0.1 + 0.2]),
        ("[x, `${x}`]", LONG, [LONG, str(LONG)]),
        ("[Number.isNaN(x), x === null]", float("nan"), [True, False]),
        ("x.score < 0", Bill(net=1, vat=1, score="-inf"), True),
        ("x[0] + x[1]", [np.int64(5), np.float32(3)], 8),
        ("x", [Name("a"), Measure(1.5), UserString("b")], ["a", 1.5, "b"]),
        ("x", [IntEnum("N", "one").one, StrEnum("S", "a").a], [1, "a"]),
        ("x.__proto__", {"__proto__": ID}, ID),
    ],
)
def test_it_goes_in_exactly(source, x, expected):
    assert evaluate(source, x=x) == expected


@pytest.mark.parametrize(
    ("source", "x", "cause"),
    [
        ("x + 1", ID, "BigInt|bigint"),
        ("Number(x)", ID, "2\\^53"),
        ("`/orders/${parseInt(x)}`", str(ID), "2\\^53"),
        (f"x == {ID}", ID, f"write {ID}n"),
        ("+x", str(ID), "2\\^53"),
        ("JSON.stringify({id: Number(x)})", 10**26 + 1, "2\\^53"),
        ("Number.parseFloat(x).toFixed(0)", ID, "2\\^53"),
        ("x + 2", 2**53 - 1, "2\\^53"),
        ("x[0] + x[1]", [Decimal("0.10"), Decimal("0.20")], "rounding error"),
        ("`${x * 100} cents`", Decimal("19.99"), "rounding error"),
        ("x * 1", LONG, "more digits"),
        ("JSON.parse(x) > 0", "1e400", "more digits"),
        ("({x})", float("nan"), 'NaN at "x"'),
        ("x", [Decimal("-Infinity")], "-Infinity"),
        ("JSON.stringify({x})", float("inf"), "Infinity"),
        ("({at: new Date(x)})", "soon", 'Invalid Date at "at"'),
        ("x + x", Fraction(1, 3), "Fraction"),
    ],
)
def test_or_it_fails(source, x, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(source, x=x)


NUMBERS = (
    st.integers(-(10**30), 10**30)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.decimals(allow_nan=False, allow_infinity=False)
)


@settings(max_examples=200, derandomize=True)
@given(NUMBERS)
def test_any_number_comes_back_as_it_went_in(number):
    exact = Decimal(str(number))
    back, text = evaluate("[x.n[0], `${x.n[0]}`]", x={"n": [number]})
    assert Decimal(str(back)) == Decimal(text) == exact


def test_a_tools_decimal_arguments_are_added():
    builder = StateGraph(WorkflowState).set_entry_point("sum")
    Response("sum", payload="prevPayload.net + prevPayload.tax").add_to(builder)

    class Sum(BaseModel):
        net: Decimal
        tax: Decimal

    tool = workflow_tool(builder.compile(), name="sum", description="Add.", args_schema=Sum)
    assert tool.invoke({"net": "10.50", "tax": "2.25"}) == 12.75


class Costly:
    def __str__(self):
        raise AssertionError("It was read.")

    tolist = __str__


def test_only_what_is_read_is_paid_for():
    variables = {"reply": {"status": 200, "json": Costly()}, "other": Costly()}
    assert evaluate("`this is ${reply?.status}`", **variables) == "this is 200"


@pytest.mark.parametrize(
    "source",
    [
        "globalThis['b' + 'c']",
        "eval('b' + 'c')",
        "a.x && globalThis['\\x61'].y",
        "a.x && Object.values(this['\\x61'])[1]",
        "a.hasOwnProperty('y') ? 2 : 0",
        "(() => { try { return this['b' + 'c'] } catch { return 0 } })()",
        "// See a.\nbc",
    ],
)
def test_what_is_read_without_being_named_is_there(source):
    assert evaluate(source, a={"x": 1, "y": 2}, bc=2) == 2


def fetching(tmp_path, url, payload):
    request = step("a", "http-request", url={"value": url}, parseJson={"value": True})
    (tmp_path / "flow.json").write_text(json.dumps([request, step("b", payload=payload)]))
    return load_workflow(tmp_path / "flow.json", kind="automation_tool")


def test_a_replys_numbers_keep_their_digits(tmp_path):
    body = f"[{ID}, {LONG}, 0.10000000000000001]".encode()
    with http_server(lambda *_: (200, body)) as url:
        assert fetching(tmp_path, url, "httpResponse.json").invoke({}) == [ID, LONG, 0.1]


def test_long_numbers_are_stored_and_sent_as_numbers(load, thread):
    text = f'{{"wei":{10**25},"rate":{LONG}}}'
    received = []

    def answer(request, body):
        received.append((request.headers["Content-Type"], body.decode()))
        return 200, text.encode()

    with http_server(answer) as url:
        known = {"url": {"value": url}, "parseJson": {"value": True}}
        steps = [
            step("a", "http-request", **known),
            step("b", "http-request", method={"value": "POST"}, body="httpResponse.json", **known),
            step("c", payload="httpResponse.json"),
        ]
        tools = [load(steps, kind="automation_tool")]
        graph = agent([tool_call("flow"), "Done."], tools, checkpointer=InMemorySaver())
        (message,) = answers(graph.invoke({"messages": "Go."}, thread))
    assert received == [(None, ""), ("application/json", text)]
    assert message.text.replace(" ", "") == text


@pytest.mark.slow
def test_a_reply_at_the_size_limit_can_be_read(tmp_path):
    rows = [{"id": n, "a": [1], "b": {"c": 1}, "t": []} for n in range(240_000)]
    body = json.dumps(rows, separators=(",", ":")).encode()
    assert 9_500_000 < len(body) < 10_000_000
    with http_server(lambda *_: (200, body)) as url:
        assert fetching(tmp_path, url, "httpResponse.json.at(-1).id").invoke({}) == 239_999
