"""Rules in graphs, on worlds that are judged afterwards, and the evaluator."""

import time
from types import SimpleNamespace
from uuid import uuid4

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langsmith.evaluation import run_evaluator

from copilot_tools import (
    SetupError,
    Task,
    VerificationState,
    make_task_tool,
    run_trials,
    task_workers,
    verification_evaluator,
    verification_node,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, AtLeast, AtMost, Forbid, Number, Require, Where, replay
from tests.helpers import DONE, NEXT, agent, chain, found, refund_tool, statuses
from tests.run_modes import sync_and_async

ONE_ORDER = [Allow("*.status", to="refunded"), AtMost(1, "*")]
A, B = (tool_call("refund", order=order) for order in "AB")


@pytest.fixture
def orders():
    return {"A": {"status": "paid"}, "B": {"status": "paid"}}


@pytest.mark.parametrize(("calls", "passed"), [([A], True), ([A, B], False)])
def test_a_run_is_judged_by_rules_alone(run, orders, calls, passed):
    graph = with_verification(
        agent([*calls, "Done."], [refund_tool(orders)]), world=orders, rules=ONE_ORDER
    )
    assert run(graph, {"messages": "Go."})["verification"]["passed"] is passed


def test_rules_on_graph_state():
    class State(VerificationState):
        stock: int
        price: int

    verify = verification_node(rules=[Allow("stock", to=Number(at_least=0))])
    for update, wrong in [({"stock": 0}, []), ({"stock": -1, "price": 0}, ["stock", "price"])]:
        graph = chain(State, verify.start, lambda _, update=update: update, verify)
        assert found(graph.invoke({"stock": 1, "price": 1})) == [
            ("side_effect", (k,)) for k in wrong
        ]


def test_replay_and_trials_take_rules(orders):
    def tools(copy):
        return [refund_tool(copy)]

    assert replay([A], world=orders, make_tools=tools, rules=ONE_ORDER)
    assert not replay([A, B], world=orders, make_tools=tools, rules=ONE_ORDER)
    scripts = iter([[A, "Done."], [A, B, "Done."]])
    trials = run_trials(
        lambda copy: agent(next(scripts), tools(copy)),
        {"messages": "Go."},
        k=2,
        world=orders,
        rules=ONE_ORDER,
    )
    assert list(map(bool, trials.reports)) == [True, False]


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("with_middleware", [False, True])
def test_mark_done_is_refused_while_a_rule_is_broken(orders, own, with_middleware):
    rules, script = [*ONE_ORDER, AtLeast(1, "*")], [NEXT, DONE, A, DONE, "Done."]
    options = {"world": orders, "rules": [] if own else rules}
    if with_middleware:
        graph = agent(script, [refund_tool(orders)], middleware=[TaskQueueMiddleware(**options)])
    else:
        graph = agent(script, [refund_tool(orders), make_task_tool(**options)])
    state = graph.invoke({"messages": "Go.", "tasks": [Task("Refund", rules=rules * own)]})
    assert [(task["status"], task["attempts"]) for task in state["tasks"]] == [("done", 1)]


@sync_and_async
def test_tasks_with_rules_take_turns_so_that_each_answers_for_its_own_work(run, orders):
    def refund(state):
        time.sleep(0.02)
        for order in state["current_task"]:
            orders[order] = {"status": "refunded"}

    orders |= {"C": {"status": "paid"}, "D": {"status": "paid"}}
    workers = task_workers(refund, world=orders, concurrency=4, rules=ONE_ORDER)
    state = run(workers, {"tasks": ["A", "BC", "D"]})
    assert statuses(state) == {"A": "done", "BC": "failed", "D": "done"}


@pytest.mark.parametrize("rule", [AtLeast(1, "refunds.*"), AtLeast(2, "refunds.*")])
@pytest.mark.parametrize("error", [TimeoutError(), KeyboardInterrupt()])
def test_rules_never_prove_a_broken_attempt_done_and_its_change_is_not_repeated(
    rule, error, thread
):
    world = {"refunds": []}

    def refund(state):
        world["refunds"].append(10)
        raise error

    workers = task_workers(
        refund, world=world, rules=[Allow("refunds"), rule], checkpointer=InMemorySaver()
    )
    try:
        state = workers.invoke({"tasks": ["Refund"]}, thread)
    except KeyboardInterrupt:
        state = workers.invoke(None, thread)
    assert (statuses(state), world) == ({"Refund": "failed"}, {"refunds": [10]})


def test_a_verified_worker_that_was_cut_short_is_not_proven_by_rules(orders):
    worker = with_verification(agent(lambda _: "", []), world=orders, rules=ONE_ORDER)
    assert statuses(task_workers(worker).invoke({"tasks": ["Refund"]})) == {"Refund": "failed"}


def test_a_run_allows_what_its_tasks_own_rules_allow_unless_it_has_an_allow_itself(orders):
    def verified(**options):
        orders["A"]["status"] = "paid"
        workers = task_workers(lambda _: orders["A"].update(status="refunded"), world=orders)
        job = {"tasks": [Task("Refund", rules=ONE_ORDER)]}
        return with_verification(workers, world=orders, **options).invoke(job)["verification"]

    assert verified()["passed"]
    assert not verified(rules=[Allow("B")])["passed"]


def test_a_typo_in_a_tasks_rule_is_not_silent(orders, database):
    with pytest.warns(UserWarning, match=r"Forbid\('\*\.coupon'\) matched nothing"):
        task_workers(lambda _: None, world=orders, rules=[Forbid("*.coupon")]).invoke(
            {"tasks": ["a"]}
        )
    calls, options = [], {"world": database, "rules": [Forbid("odrers")]}
    for graph in (
        task_workers(calls.append, **options),
        with_verification(task_workers(calls.append), **options),
    ):
        with pytest.raises(SetupError, match="no table"):
            graph.invoke({"tasks": ["a"]})
    assert calls == []


def test_what_cannot_be_judged_raises_early(orders):
    ask = [Ask("*")]
    for make, cause in [
        (lambda: task_workers(print, rules=ONE_ORDER), "need a `world`"),
        (lambda: task_workers(print, world=orders, rules=ask), "needs world=Journal"),
        (lambda: with_verification(agent([]), world=orders, rules=ask), "needs world=Journal"),
        (
            lambda: task_workers(print).invoke({"tasks": [Task("a", rules=ONE_ORDER)]}),
            "has `rules`",
        ),
        (
            lambda: task_workers(print, world=orders).invoke({"tasks": [Task("a", rules=ask)]}),
            "Journal",
        ),
        (lambda: Task("a", rules=[Require(bool, "x")]), "Give such a rule to task_workers"),
        (lambda: Task("a", rules=[Allow("a", to=Where(bool))]), "holds code"),
    ]:
        with pytest.raises((SetupError, TypeError), match=cause):
            make()


def test_a_task_that_arrives_as_json_cannot_name_code_to_run(orders):
    task = {"title": "a", "rules": [{"require": "checks.py:f", "reason": "x"}]}
    with pytest.raises(ValueError, match="only in a file"):
        task_workers(print, world=orders).invoke({"tasks": [task]})


@pytest.mark.parametrize(("calls", "score"), [([A], True), ([A, B], False)])
def test_the_evaluator_under_langsmiths_own_wrapper(orders, calls, score):
    graph = with_verification(
        agent([*calls, "Done."], [refund_tool(orders)]), world=orders, rules=ONE_ORDER
    )
    state = graph.invoke({"messages": "Go."})
    run = SimpleNamespace(id=uuid4(), outputs=state, inputs={}, session_id=None)
    result = run_evaluator(verification_evaluator).evaluate_run(run, None)
    assert (result.key, result.score) == ("final_state", score)
    assert ("Broken rule" in result.comment) is not score
    assert (
        verification_evaluator(outputs=state["verification"], reference_outputs={})["score"]
        is score
    )


@pytest.mark.parametrize("outputs", [None, "Done.", {}, {"verification": None}, {"passed": True}])
def test_the_evaluator_fails_a_run_with_no_report(outputs):
    result = verification_evaluator(outputs)
    assert (result["score"], "no verification report" in result["comment"]) == (False, True)
