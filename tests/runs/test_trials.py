import asyncio

import pytest

from copilot_tools import SetupError, Trials, pass_hat_k, run_trials, task_workers
from copilot_tools.testing import tool_call
from copilot_tools.verify import Forbid
from graphs.refund_desk import CHANGES, JOB, RUNS, build_agent, new_orders, scripted
from tests.helpers import agent, by_turn, refund_tool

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
def test_trials_take_a_reference(options):
    reference = A
    good, bad = (
        run_trials(doing(work), JOB, k=2, world=new_orders(), reference=reference, **options)
        for work in (A, C)
    )
    assert good.pass_hat_k(2) == 1 and bad.recurring == [("side_effect", ("B02", "status"), 2)]
    with pytest.raises(SetupError, match=r"reference is no correct run.*made_up"):
        run_trials(
            doing(A), JOB, k=1, world=new_orders(), reference=[tool_call("made_up")], **options
        )
    with pytest.raises(ValueError, match="needs a `world`"):
        run_trials(doing(A), JOB, k=1, reference=A)


def trials_of(*works, **options):
    queue = iter(works)
    make = lambda copy: build_agent(scripted(next(queue)), copy)  # noqa: E731
    return run_trials(make, JOB, k=len(works), world=new_orders(), changes=CHANGES, **options)


def test_trials_are_true_only_if_every_one_passed():
    assert trials_of(A, A)
    assert not any([trials_of(A, C), trials_of(B, B), Trials([])])


def test_pass_hat_k_takes_trials_and_stored_reports_and_nothing_vague():
    good, mixed = trials_of(A, A), trials_of(A, C)
    assert pass_hat_k([good, mixed], 1) == 0.75 and pass_hat_k(mixed, 2) == 0
    assert pass_hat_k([[report.to_dict() for report in mixed]], 1) == 0.5
    for vague in ("failed", 0.5, {"score": False}):
        with pytest.raises(TypeError, match="true, false or a report"):
            pass_hat_k([[vague]], 1)


@pytest.mark.parametrize("in_workers", [False, True])
def test_async_tools_run_on_one_loop_even_where_the_caller_has_one(in_workers):
    loops = set()

    def make_graph(orders):
        async def refund(order: str) -> None:
            """Refund an order."""
            loops.add(asyncio.get_running_loop())
            orders[order] = "refunded"

        inner = agent(by_turn(tool_call("refund", order="A"), "Done."), [refund])
        return task_workers(inner) if in_workers else inner

    async def as_in_jupyter():
        job = {"tasks": ["Refund A"]} if in_workers else {"messages": "Go."}
        return run_trials(make_graph, job, k=2, world={"A": "paid"}, changes={"A": "refunded"})

    assert asyncio.run(as_in_jupyter()) and len(loops) == 1


def test_a_single_trial_that_crashed_says_why():
    crashing = lambda _: agent(lambda messages: {}["no key"])  # noqa: E731
    trials = run_trials(crashing, {"messages": "Go."}, k=1, world={"A": "paid"})
    assert "1 trial raised KeyError: 'no key'" in str(trials)


def test_a_mistake_in_the_set_up_is_raised_and_not_scored():
    with pytest.raises(SetupError, match="nearly names"):
        trials_of(A, rules=[Forbid("*.stauts")])
