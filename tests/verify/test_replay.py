import gzip
import json
from collections import defaultdict

import pytest
from langchain_core.messages import convert_to_openai_messages

from copilot_tools import pass_hat_k, verify_state
from copilot_tools.verify import replay
from graphs.refund_desk import CHANGES, JOB, RUNS, build_agent, new_orders, scripted
from tests.helpers import found, refund_tool

A, B, C = RUNS.values()


def tools(orders):
    return [refund_tool(orders)]


@pytest.mark.parametrize("convert", [list, convert_to_openai_messages])
def test_a_recorded_run_is_replayed_on_a_copy(convert):
    log = convert(build_agent(scripted(C), new_orders()).invoke(JOB)["messages"])
    orders = new_orders()
    report = replay(log, world=orders, make_tools=tools, reference=A)
    assert found(report) == [("side_effect", ("B02", "status"))]
    assert report.said == "Order A17 is refunded." and orders == new_orders()


def test_a_call_that_raises_is_a_warning_but_a_missing_tool_is_an_error():
    bad = [{"name": "refund", "args": {"order": "nope"}}]
    report = replay(bad + A, world=new_orders(), make_tools=tools, changes=CHANGES)
    assert report.passed and "KeyError" in report.warnings[0]
    with pytest.raises(ValueError, match="write_note"):
        replay(B, world=new_orders(), make_tools=tools)
    with pytest.raises(ValueError, match="not a correct run"):
        replay(A, world=new_orders(), make_tools=tools, reference=bad)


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
