"""A second worker must make the same plan, or else a person decides."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest
from langgraph.types import interrupt

from copilot_tools import Task, get_current_task, task_table
from copilot_tools.testing import ScriptedModel
from copilot_tools.verify import Ask, Only
from tests.journal.plans.desk import ANYTHING, THREAD, Desk, description, statuses
from tests.journal.shop import on_postgres, on_sqlite, outcomes
from tests.run_modes import sync_and_async


@sync_and_async
@pytest.mark.parametrize("concurrency", [1, 4])
def test_plans_that_agree_are_applied_once(run, desk, concurrency):
    second = desk.agent(name="second")
    graph = desk.graph(desk.agent(), second_opinion=second, concurrency=concurrency)
    state = run(graph, {"tasks": [Task(f"Refund {n}", data=n) for n in (1, 2, 3, 4)]}, THREAD)
    assert (
        outcomes(state) == [("done", 0)] * 4 and sorted(desk.runs) == ["first"] * 8 + ["second"] * 8
    )
    assert (desk.shop.refunds(), sorted(desk.sent)) == (
        [1, 2, 3, 4],
        [(n, 10) for n in range(1, 5)],
    )
    assert all(len(task["plan"]) == 3 and "other_plan" not in task for task in state["tasks"])


def test_plans_that_differ_wait_with_both_and_approval_applies_the_first(desk):
    desk.graph(desk.agent(1), second_opinion=desk.agent(1, 2))
    state = desk.start()
    (task,) = state["tasks"]
    assert (len(task["plan"]), len(task["other_plan"]), desk.shop.refunds()) == (3, 6, [])
    marked = [line for line in repr(task_table(state)).splitlines() if line.startswith("!")]
    assert "orders[2]" in marked[0] and not any("orders[1]" in line for line in marked)
    assert "The second worker's plan differs." in description(state)
    desk.runs.clear()
    assert statuses(desk.approve()) == ["done"]
    assert (desk.shop.refunds(), desk.sent, desk.runs) == ([1], [(1, 10)], [])


def test_the_second_sees_nothing_of_the_first_and_has_the_same_key(desk):
    seen = []

    def look(state):
        task = get_current_task()
        seen.append((state["messages"][0].text, desk.shop.refunds(), task["idempotency_key"]))
        desk.refund(1 if task["attempts"] or len(seen) > 2 else 2)

    desk.graph(look, second_opinion=look, check=lambda _: desk.shop.refunds() == [1])
    assert outcomes(desk.start()) == [("done", 1)]
    assert seen[2] == seen[0] != seen[1]


def test_a_row_that_moves_between_the_two_is_no_disagreement(desk):
    view = "update orders set views = views + 1 where id = 1"
    writes = [view]

    def interfere(_):
        if writes:
            desk.shop.elsewhere(writes.pop())

    desk.graph(desk.worker(view), second_opinion=desk.worker(interfere, view))
    assert outcomes(desk.start()) == [("done", 0)]
    assert desk.shop.read("select views from orders where id = 1") == [(2,)]


def fail(_):
    raise RuntimeError("No idea.")


@pytest.mark.parametrize(
    "step, cause, runs",
    [
        (fail, "No idea.", 3),
        (lambda _: interrupt("Which?"), "It paused", 1),
        ("update orders set status = 'void' where id = 2", "only where", 3),
    ],
)
def test_a_second_worker_that_fails_agrees_to_nothing(desk, step, cause, runs):
    rules = [*ANYTHING, Only("orders.*", where={"id": 1})]
    second = desk.worker(desk.refund, step, name="second")
    desk.graph(desk.worker(desk.refund), second_opinion=second, rules=rules)
    state = desk.start()
    assert cause in description(state) and state["tasks"][0]["other_plan"] == []
    assert (desk.runs.count("second"), desk.shop.refunds(), desk.sent) == (runs, [], [])


@pytest.mark.parametrize("needs", ["dry run", "Ask for rows", "Ask for calls"])
def test_agreement_does_not_stand_in_for_a_person(desk, needs):
    asks = {"Ask for rows": [Ask("refunds.*")], "Ask for calls": [Ask(desk.pay)]}.get(needs, [])
    work = desk.worker(desk.refund)
    desk.graph(work, second_opinion=work, dry_run=not asks, rules=[*ANYTHING, *asks])
    assert (statuses(desk.start()), desk.sent) == (["current"], [])
    assert (statuses(desk.approve()), desk.sent) == (["done"], [(1, 10)])


def test_with_effects_alone_no_checkpointer_an_executor_and_a_team():
    desk = Desk()
    team = {"a": desk.agent(), "b": desk.agent()}
    with ThreadPoolExecutor(2) as pool:
        graph = desk.graph(team, second_opinion=desk.agent(1), checkpointer=None, executor=pool)
        state = graph.invoke(
            {"tasks": [Task(n, data=i, assignee=n) for i, n in enumerate("ab", 1)]}
        )
    assert (statuses(state), desk.sent) == (["done", "current"], [(1, 10)])


def test_a_check_may_ask_a_model():
    desk = Desk()
    judge = ScriptedModel(script=lambda _: "yes")
    desk.graph(
        desk.agent(), second_opinion=desk.agent(), check=lambda _: judge.invoke("?").text == "yes"
    )
    assert statuses(desk.start()) == ["done"]


def agree(desk, first, second=None, **options):
    """Whether two workers with these steps are taken to have made the same plan."""
    desk.graph(desk.worker(*first), second_opinion=desk.worker(*second or first), **options)
    return statuses(desk.start()) == ["done"]


NEW = "insert into refunds (order_id, amount) values (1, 10)"


def newest(desk):
    return desk.shop.read("select max(id) from refunds")[0][0]


def test_new_keys_may_differ_wherever_they_are_quoted(make_desk):
    desk = make_desk("create table slips (id text primary key, refund_id integer, line text);")

    def quote(_):
        key = newest(desk)
        slip = uuid4()
        desk.shop.write(f"insert into slips values ('{slip}', {key}, 'Refund {key}, 1 item')")
        desk.pay(1, 2, refund_id=key, note=f"https://shop.example/slips/{slip}")

    assert agree(desk, [NEW, quote])


def test_a_number_that_only_happens_to_equal_the_new_key_must_agree(desk):
    assert not agree(desk, [NEW, lambda _: desk.pay(newest(desk), 10)])


@pytest.mark.parametrize("text", ["You get {} free months.", "We have refunded {} EUR.", "${}"])
def test_so_must_such_a_number_in_a_text(desk, text):
    assert not agree(desk, [NEW, lambda _: desk.pay(1, 10, note=text.format(newest(desk)))])


def test_the_order_of_calls_must_agree(desk):
    calls = [lambda _: desk.pay(1, 10), lambda _: desk.pay(1, -10)]
    assert not agree(desk, calls, calls[::-1])


def test_after_a_rejection_agreement_is_not_enough(desk):
    amounts = iter([9, 10, 9, 9])
    assert not agree(desk, [lambda _: desk.pay(1, next(amounts))])
    desk.control.reject(["1"], by="ops")
    desk.built.invoke(None, THREAD)
    desk.control.retry(["1"])
    assert "has rejected" in description(desk.built.invoke(None, THREAD)) and desk.sent == []


def test_a_chosen_key_must_agree(desk):
    insert = "insert into refunds (id, amount) values ({}, 10)"
    assert not agree(desk, [insert.format(500)], [insert.format(600)])


def test_the_order_of_the_work_and_what_is_ignored_may_differ(desk):
    other = "insert into refunds (order_id, amount) values (2, 20)"
    ignore = {"orders.*.note": "free text", "<effects>.pay.*.note": "free text"}
    first = [NEW, other, "update orders set note = 'a'", lambda _: desk.pay(1, 1, note="Hi")]
    assert agree(desk, first, [lambda _: desk.pay(1, 1, note="Dear"), other, NEW], ignore=ignore)


def test_the_same_change_twice_is_not_the_same_as_once(desk):
    assert not agree(desk, [NEW], [NEW, NEW])


@on_postgres
def test_clocks_may_differ(make_desk):
    desk = make_desk("""create table vouchers (
        id bigint generated always as identity, at timestamptz default now(),
        code uuid default gen_random_uuid(), ends timestamp default now() + interval '30 days',
        primary key (at, id)) partition by range (at);
        create table rest partition of vouchers default;""")
    assert agree(desk, ["insert into vouchers default values"])


@on_sqlite
@pytest.mark.parametrize(
    "one, other",
    [
        ("2031-05-01 10:00", "2031-05-01 10:01"),
        ("Meet at 2031-05-01T10:00:00Z", "Meet at 2031-05-01T10:00:00+01:00"),
        ("customer-1@example.com", "customer-2@example.com"),
        ("pay 10 euros", "pay 11 euros"),
    ],
)
def test_chosen_times_and_numbers_must_agree(desk, one, other):
    note = "update orders set note = '{}' where id = 1"
    assert not agree(desk, [NEW, note.format(one)], [NEW, note.format(other)])
