"""On a journal, `Only` and a function of the task keep each task to its own records."""

from contextlib import suppress

import pytest

from copilot_tools import Refused, SetupError, Task, effect, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, Only
from tests.helpers import agent, answers, by_turn
from tests.journal.shop import on_sqlite, outcomes
from tests.journal.test_rules import sql, sql_tool


def limits(task):
    own = {"order_id": task["data"]}
    return [Allow("**"), Only("orders", where={"id": task["data"]}), Only("refunds.*", where=own)]


@pytest.mark.parametrize(
    "statement",
    [
        "update orders set status = 'void'",
        "delete from orders where id = 3",
        "update orders set id = 9 where id = 4",
        "insert into refunds (order_id) values (2)",
        "update refunds set order_id = 1",
        "update refunds set order_id = 2 where order_id = 1",
    ],
)
def test_a_write_to_anothers_record_never_commits(shop, statement):
    shop.elsewhere("insert into refunds (order_id, amount) values (2, 5)")
    rules = [*limits({"data": 1}), Ask("orders.*", ops="delete")]
    with shop.journal.scope("ticket", rules=rules):
        shop.refund(1)
        before = shop.snapshot()
        with pytest.raises(Refused, match="only where"):
            shop.write(statement)
    assert shop.snapshot() == before


def test_each_task_gets_the_rules_of_its_own_data(shop, atomic):
    def work(state):
        with suppress(Refused):
            shop.refund(2)

    graph = task_workers(work, world=shop.journal, rules=limits, atomic=atomic, concurrency=2)
    state = graph.invoke({"tasks": [Task(f"Refund {n}", data=n) for n in (1, 2)]})
    assert (outcomes(state), shop.refunds()) == ([("failed", 1), ("done", 0)], [2])


@on_sqlite
def test_the_middleware_takes_a_function_too(shop):
    void = "update orders set status = 'void' where id = {}".format
    script = by_turn(sql(void(2)), sql(void(1)), "Done.", "Done.")
    queue = TaskQueueMiddleware(world=shop.journal, rules=limits)
    job = {"messages": "Go.", "tasks": [Task("Void my order", data=1)]}
    state = agent(script, [sql_tool(shop)], middleware=[queue]).invoke(job)
    assert "only where {'id': 1}" in answers(state)[0].text
    assert shop.read("select id from orders where status = 'void'") == [(1,)]


def test_a_call_is_held_to_its_task_and_one_with_no_task_is_refused():
    sent = []

    @effect
    def pay(customer: int) -> None:
        """Pay."""
        sent.append(customer)

    def own(task):
        return [Allow(pay), Only(pay, where={"customer": task["data"]})]

    script = by_turn(tool_call("pay", customer=8), tool_call("pay", customer=7), "Done.", "Done.")
    job = {"messages": "Go.", "tasks": [Task("Pay", data=7)]}
    task_workers(agent(script, [pay]), effects=[pay], rules=own).invoke(job)
    chat = agent(script, [pay], middleware=[TaskQueueMiddleware(effects=[pay], rules=own)])
    with_verification(chat, effects=[pay], rules=[Allow(pay)]).invoke({"messages": "Go."})
    assert sent == [7]


@on_sqlite
@pytest.mark.parametrize(
    "rules, message",
    [
        (lambda task: task["data"]["order"], "`rules` failed for the task 'a'. KeyError"),
        (lambda task: None, "returned None"),
        (lambda task: [Only("orders.*.status", where={"costumer": 1})], "`where` names 'costumer'"),
        (lambda task: [Only("order.*", where={"id": 1})], "no table"),
    ],
)
def test_a_mistake_in_the_function_stops_the_run_before_any_work(shop, rules, message):
    with pytest.raises(SetupError, match=message):
        task_workers(lambda _: shop.refund(1), world=shop.journal, rules=rules).invoke(
            {"tasks": ["a"]}
        )
    assert shop.refunds() == []
    with pytest.raises(TypeError, match="function of the task is for"):
        with_verification(agent([]), world=shop.journal, rules=rules)
