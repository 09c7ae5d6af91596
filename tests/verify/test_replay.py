import gzip
import json
from collections import defaultdict

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_openai_messages, messages_to_dict

from copilot_tools import pass_hat_k, verify_state
from copilot_tools.verify import replay
from graphs.refund_desk import CHANGES, JOB, RUNS, build_agent, new_orders, scripted
from tests.helpers import found, refund_tool

A, B, C = RUNS.values()


def tools(orders):
    return [refund_tool(orders)]


@pytest.mark.parametrize(
    "convert",
    [list, convert_to_openai_messages, messages_to_dict, lambda log: list(map(dumpd, log))],
)
def test_a_recorded_run_is_replayed_on_a_copy(convert):
    log = convert(build_agent(scripted(C), new_orders()).invoke(JOB)["messages"])
    orders = new_orders()
    report = replay(log, world=orders, make_tools=tools, reference=A)
    assert found(report) == [("side_effect", ("B02", "status"))]
    assert orders == new_orders()
    assert report.said == "Order A17 is refunded." or convert not in (
        list,
        convert_to_openai_messages,
    )


@pytest.mark.parametrize(
    "message",
    [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "refund", "input": {"order": "A17"}}],
        },
        {
            "role": "model",
            "parts": [{"functionCall": {"name": "refund", "args": {"order": "A17"}}}],
        },
        {"role": "assistant", "function_call": {"name": "refund", "arguments": '{"order": "A17"}'}},
    ],
)
def test_the_providers_own_formats(message):
    assert replay([message], world=new_orders(), make_tools=tools, changes=CHANGES).passed


@pytest.mark.parametrize(
    ("bad", "warning"),
    [
        ({"name": "refund", "args": {"order": "nope"}}, "KeyError"),
        ({"name": "refund_all", "args": {}}, "'refund_all' is not among the tools"),
        ({"function": {"arguments": "{}"}}, "None is not among the tools"),
        ({"function": {"name": "refund", "arguments": '{"ord'}}, "JSONDecodeError"),
    ],
)
def test_a_call_that_raises_or_names_no_tool_is_a_warning(bad, warning):
    for log, reference in [([bad, *A], A), (A, [bad, *A])]:
        report = replay(log, world=new_orders(), make_tools=tools, reference=reference)
        assert report.passed and warning in report.warnings[0]
    assert not replay([bad], world=new_orders(), make_tools=tools, reference=[bad, *A]).passed


def test_a_reference_that_does_nothing_for_want_of_a_tool_is_refused():
    with pytest.raises(ValueError, match=r"changed nothing.*write_note"):
        replay(B, world=new_orders(), make_tools=tools, reference=B)


def test_replay_takes_redact():
    report = replay(C, world=new_orders(), make_tools=tools, reference=A, redact=["B02"])
    assert not report.passed and "shipped" not in str(report)


def test_the_200_tau_bench_airline_runs(data):
    start = json.loads(gzip.decompress((data / "tau_airline/start.json.gz").read_bytes()))
    runs = gzip.decompress((data / "tau_airline/runs.jsonl.gz").read_bytes()).splitlines()
    verdicts = defaultdict(list)
    for run in map(json.loads, runs):
        expected, final = (
            {table: rows | run[key].get(table, {}) for table, rows in start.items()}
            for key in ("expected_records", "actual_records")
        )
        report = verify_state(start=start, final=final, expected=expected)
        labels = {"missing": "missing", "wrong": "wrong", "side_effects": "side_effect"}
        listed = {tuple(name.split("/")): labels[key] for key in labels for name in run[key]}
        assert report.passed == run["state_matches"] and report.records == listed, run["id"]
        assert {d.path[:2] for d in report.differences} == set(listed)
        assert all(listed[d.path[:2]] in ("wrong", d.kind) for d in report.differences)
        verdicts[run["task_id"]].append(report)
    assert len(runs) == 200
    rates = [pass_hat_k(verdicts.values(), k) for k in (1, 2, 3, 4)]
    assert rates == pytest.approx([0.440, 0.300, 0.245, 0.220])
