import pytest

from copilot_tools import run_trials
from copilot_tools.testing import tool_call
from graphs.refund_desk import CHANGES, JOB, RUNS, build_agent, new_orders, scripted
from tests.helpers import refund_tool

A, B, C = RUNS.values()


def doing(work):
    return lambda orders: build_agent(scripted(work), orders)


def test_trials_give_pass_hat_k_and_what_recurs():
    works, orders = iter([A, C, A, B, C, None]), new_orders()
    trials = run_trials(
        lambda copy: build_agent(scripted(next(works)), copy),
        JOB,
        k=6,
        world=orders,
        changes=CHANGES,
    )
    assert [report.passed for report in trials.reports] == [True, False, True] + [False] * 3
    assert trials.pass_hat_k(2) == pytest.approx(1 / 15)
    assert trials.recurring == [("side_effect", ("B02", "status"), 2)]
    assert "raised" in trials.reports[-1].differences[0].actual and orders == new_orders()


def test_trials_take_redact():
    trials = run_trials(doing(C), JOB, k=1, world=new_orders(), changes=CHANGES, redact=["B02"])
    assert not trials.reports[0].passed and "shipped" not in str(trials.reports[0])


@pytest.mark.parametrize("options", [{}, {"make_tools": lambda orders: [refund_tool(orders)]}])
def test_trials_take_a_reference_and_show_warnings(options):
    reference = [tool_call("made_up"), *A]
    good, bad = (
        run_trials(doing(work), JOB, k=2, world=new_orders(), reference=reference, **options)
        for work in (A, C)
    )
    assert good.pass_hat_k(2) == 1 and bad.recurring == [("side_effect", ("B02", "status"), 2)]
    assert str(good).count("Warning: In the reference") == 1
    with pytest.raises(ValueError, match="needs a `world`"):
        run_trials(doing(A), JOB, k=1, reference=A)
