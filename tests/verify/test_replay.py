import gzip
import json
from collections import defaultdict

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import ToolMessage, convert_to_openai_messages, messages_to_dict

from copilot_tools import Outcome, pass_hat_k, verify_state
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


RAISING = [
    {"id": "bad", "name": "refund", "args": {"order": "nope"}},
    {"id": "bad", "function": {"name": "refund", "arguments": '{"ord'}},
]
UNKNOWN = [{"id": "bad", "name": "refund_all", "args": {}}, {"id": "bad", "function": {}}]
WORKED = ToolMessage("Refunded.", tool_call_id="bad")
FAILED = [
    ToolMessage("No.", tool_call_id="bad", status="error"),
    {"role": "tool", "tool_call_id": "bad", "content": "Error: no such thing"},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "bad", "is_error": True}]},
]


def replayed(log, reference=A):
    return replay(log, world=new_orders(), make_tools=tools, reference=reference)


@pytest.mark.parametrize("bad", RAISING + UNKNOWN)
def test_a_call_that_failed_in_the_run_too_is_only_a_warning(bad):
    for answer in FAILED:
        report = replayed([bad, answer, *A])
        assert report.passed and "Call 1" in report.warnings[0]
        assert replayed(A, reference=[bad, answer, *A]).passed


@pytest.mark.parametrize("bad", RAISING + UNKNOWN)
def test_a_call_whose_effect_cannot_be_replayed_fails_the_report(bad):
    assert found(replayed([bad, WORKED, *A])) == [("wrong", ("<unverified>",))]
    assert replayed([bad, *A]).passed == (bad in RAISING)


@pytest.mark.parametrize("bad", RAISING + UNKNOWN)
def test_a_reference_with_a_call_that_fails_is_refused(bad):
    with pytest.raises(ValueError, match=r"reference is no correct run\. Call 2"):
        replayed(A, reference=[*A[:1], bad])


def test_a_reference_whose_tool_reports_a_failure_is_refused():
    def refund(order):
        return Outcome("failed", "The bank is closed.")

    with pytest.raises(ValueError, match="The bank is closed"):
        replay([], world=new_orders(), make_tools=lambda _: [refund], reference=A)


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


def test_a_call_that_was_rejected_in_the_run_does_not_pass_by_working_in_the_replay():
    call = {"id": "bad", "name": "refund", "args": {"order": "A17"}}
    assert "had failed, and now it worked" in str(replayed([call, FAILED[0]]))
    assert not replayed([call, FAILED[0]]) and replayed([call, WORKED])


@pytest.mark.parametrize(
    "item",
    [
        {"name": "refund", "kwargs": {"order": "B02"}},
        {
            "role": "assistant",
            "content": [{"toolUse": {"name": "refund", "input": {"order": "B02"}}}],
        },
    ],
)
def test_no_call_of_another_format_is_dropped(item):
    assert found(replayed([*A, item])) == [("side_effect", ("B02", "status"))]


def test_a_look_up_that_had_failed_and_now_works_is_no_departure():
    def look(order):
        return "It is paid."

    log = [{"id": "bad", "name": "look", "args": {"order": "A17"}}, FAILED[0], *A]
    make_tools = lambda orders: [look, *tools(orders)]  # noqa: E731
    assert replay(log, world=new_orders(), make_tools=make_tools, reference=A).passed
