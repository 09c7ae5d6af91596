"""Timeouts, cancelling and retrying by hand, where a journal fences and undoes."""

import threading

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from copilot_tools import QueueControl, Task, VerificationError, task_workers, with_verification
from copilot_tools.journal import Refused
from copilot_tools.verify import Allow
from tests.helpers import found
from tests.journal.shop import order_and_attempt, outcomes, refund_task
from tests.journal.test_approval import APPROVE, LARGE, amounts, request
from tests.run_modes import sync_and_async

pytestmark = sync_and_async


def test_a_retry_runs_beside_a_hung_thread_which_can_no_longer_write(shop, run):
    retried, ended, errors = threading.Event(), threading.Event(), []

    def refund(state):
        if order_and_attempt(state)[1]:
            retried.set()
            assert ended.wait(30)
            shop.refund(1)
            return
        shop.refund(2)
        assert retried.wait(30)
        try:
            shop.refund(1)
        except Exception as error:
            errors.append(error)
        ended.set()

    state = run(
        task_workers(refund, repeatable=True, world=shop.journal, timeout=1),
        {"tasks": [refund_task(1)]},
    )
    assert outcomes(state) == [("done", 1)] and shop.refunds() == [1]
    assert [isinstance(error, Refused) for error in errors] == [True]


@pytest.mark.parametrize("verified", [False, True])
def test_a_cancelled_task_is_undone_and_can_be_retried(shop, run, thread, verified, atomic):
    asks = {1}

    def refund(state):
        shop.refund(order := order_and_attempt(state)[0])
        if order in asks:
            interrupt("?")

    options = {"concurrency": 2, "atomic": atomic, "checkpointer": InMemorySaver()}
    graph = task_workers(refund, world=shop.journal, **options)
    graph = with_verification(graph, world=shop.journal) if verified else graph
    run(graph, {"tasks": [refund_task(1), refund_task(2)]}, thread)
    assert shop.refunds() == ([2] if atomic else [1, 2])
    QueueControl(graph, thread).cancel(["Refund 1"])
    assert outcomes(run(graph, None, thread)) == [("cancelled", 0), ("done", 0)]
    assert shop.refunds() == [2]
    asks.clear()
    QueueControl(graph, thread).retry(["Refund 1"])
    state = run(graph, None, thread)
    assert outcomes(state) == [("done", 0)] * 2 and shop.refunds() == [1, 2]
    assert not verified or state["verification"]["passed"]


@pytest.mark.parametrize("verified", [False, True])
def test_going_on_without_an_answer_does_not_reuse_the_last_approval(shop, run, thread, verified):
    def refund(state):
        shop.write(f"insert into refunds (order_id, amount) values (1, {state['current_task']})")

    options = {"world": shop.journal, "rules": [Allow("refunds", ops=["insert"]), *LARGE]}
    graph = task_workers(refund, checkpointer=InMemorySaver(), **options)
    graph = with_verification(graph, **options) if verified else graph
    run(graph, {"tasks": ["900"]}, thread)
    QueueControl(graph, thread).add(["901"])
    for given in (APPROVE, None, None):
        assert "901" in request(run(graph, given, thread))["description"]
        assert amounts(shop) == [900]
    run(graph, Command(resume=APPROVE.resume), thread)
    assert amounts(shop) == [900, 901]


@pytest.mark.parametrize("strays", [False, True])
@pytest.mark.parametrize("on_failure", ["record", "raise", "undo"])
def test_a_failed_turn_goes_on_with_all_that_it_wrote(shop, run, thread, on_failure, strays):
    works = []

    def refund(state):
        if state["current_task"] == "Tidy up":
            return shop.refund(3) if strays else None
        return shop.refund(1) if works else False

    def turn(given):
        try:
            return found(run(graph, given, thread))
        except VerificationError as error:
            return found(error.report)

    options = {"world": shop.journal, "check": lambda _: True, "checkpointer": InMemorySaver()}
    workers = task_workers(refund, repeatable=True, **options)
    graph = with_verification(workers, world=shop.journal, on_failure=on_failure)
    assert turn({"tasks": [Task("Tidy up"), refund_task(1)]})
    works.append(QueueControl(graph, thread).retry())
    assert {kind for kind, _ in turn(None)} == ({"side_effect"} if strays else set())
    is_undone = strays and on_failure == "undo"
    assert shop.refunds() == ([] if is_undone else [1, 3] if strays else [1])
