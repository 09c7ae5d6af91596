"""`Ask`: a person approves a change, and only that change is ever committed."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from uuid import uuid4

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from copilot_tools import SetupError, TaskState, task_workers, verify_state, with_verification
from copilot_tools.journal import Journal
from copilot_tools.journal.approval import fingerprints
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.verify import Allow, Ask, Forbid, Number
from tests.helpers import DONE, NEXT, agent, answers, by_turn, chain, found, tool_node_graph
from tests.journal.shop import SHOP, on_sqlite, outcomes
from tests.journal.test_rules import VOID, refund, sql, sql_tool
from tests.run_modes import sync_and_async

LARGE = [Ask("refunds", to={"amount": Number(above=500)})]
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
REJECT = Command(resume={"decisions": [{"type": "reject", "message": "Too much."}]})
BY_VIEWS = "insert into refunds (order_id, amount) select id, 900 + views from orders where id = 1"
JOB = {"messages": "Go.", "tasks": ["Refund"]}


def request(state):
    (pause,) = state["__interrupt__"]
    return pause.value["action_requests"][0]


def amounts(shop):
    return sorted(amount for (amount,) in shop.read("select amount from refunds"))


def verified(shop, *calls, rules=LARGE, make=agent, **options):
    inner = make(by_turn(*calls, "Done."), [sql_tool(shop)], checkpointer=InMemorySaver())
    return with_verification(inner, world=shop.journal, rules=rules, **options)


def workers(shop, work, rules=LARGE, **options):
    return task_workers(
        work, world=shop.journal, rules=rules, checkpointer=InMemorySaver(), **options
    )


@sync_and_async
def test_it_pauses_with_the_rows_holds_no_lock_and_commits_once_approved(run, shop, thread):
    graph = workers(shop, lambda _: shop.refund(1, 900), [*LARGE, Allow("orders")])
    (pause,) = run(graph, JOB, thread)["__interrupt__"]
    assert pause.value["review_configs"] == [
        {"action_name": "commit_changes", "allowed_decisions": ["approve", "reject"]}
    ]
    insert, update = json.loads(json.dumps(pause.value))["action_requests"][0]["args"]["changes"]
    assert (insert["op"], insert["before"], insert["after"]["amount"]) == ("insert", None, 900)
    assert (update["before"]["status"], update["after"]["status"]) == ("paid", "refunded")
    shop.elsewhere("update orders set views = 5; insert into refunds (amount) values (1)")
    assert amounts(shop) == [1]
    assert outcomes(run(graph, APPROVE, thread)) == [("done", 0)]
    assert amounts(shop) == [1, 900]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_approval_survives_a_restart_and_a_stale_one_never_commits(shop, tmp_path, mode):
    def step(name):
        command = [
            sys.executable,
            "-m",
            "tests.journal.desk",
            shop.url,
            tmp_path / "c.db",
            mode,
            name,
        ]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))

    assert step("start") == [0]
    shop.elsewhere("update orders set views = 7")
    assert (step("approve"), amounts(shop)) == ([7], [])
    assert (step("approve"), amounts(shop)) == ("done", [7])


def test_it_asks_again_if_the_value_that_is_replaced_has_moved(shop, thread):
    graph = verified(shop, sql(VOID), rules=[Ask("orders.*.status")])
    graph.invoke({"messages": "Go."}, thread)
    shop.elsewhere("update orders set status = 'shipped'")
    again = request(graph.invoke(APPROVE, thread))
    assert again["description"].splitlines() == [
        "It needs approval to change orders.*.status.",
        "  update orders[1].status from 'shipped' to 'void'",
        "    in the row {'id': 1, 'refunded': 0, 'views': 0, 'note': None}",
        "This differs from the change that was approved last, in orders.*.status.",
    ]
    assert graph.invoke(APPROVE, thread)["verification"]["passed"]


def test_an_answer_to_a_question_that_showed_two_changes_approves_neither(shop, thread):
    graph = verified(shop, sql(BY_VIEWS))
    graph.invoke({"messages": "Go."}, thread)
    shop.elsewhere("update orders set views = 7")
    graph.invoke(None, thread)  # the person is still looking at 900
    assert "907" in request(graph.invoke(APPROVE, thread))["description"]
    assert amounts(shop) == []
    graph.invoke(APPROVE, thread)
    assert amounts(shop) == [907]


@pytest.mark.parametrize(
    "answer", [True, "yes", {"decisions": []}, {"decisions": [{"type": "edit"}]}, {"type": "no"}]
)
@on_sqlite
def test_an_answer_that_is_not_understood_approves_nothing(shop, thread, answer):
    graph = verified(shop, sql(refund(900)))
    graph.invoke({"messages": "Go."}, thread)
    assert (
        "last answer was not"
        in request(graph.invoke(Command(resume=answer), thread))["description"]
    )
    assert amounts(shop) == []
    graph.invoke(APPROVE, thread)
    assert amounts(shop) == [900]


@sync_and_async
def test_a_rejection_is_final_and_the_agent_is_told(run, shop, thread):
    graph = verified(shop, sql(refund(900)), sql(refund(900)), sql(refund(100)))
    run(graph, {"messages": "Go."}, thread)
    state = run(graph, REJECT, thread)
    assert ["Too much." in answer.text for answer in answers(state)] == [True, True, False]
    assert [answer.status for answer in answers(state)] == ["error", "error", "success"]
    assert amounts(shop) == [100]
    assert "a person rejected it" in state["verification"]["warnings"][0]


def test_a_rejection_holds_when_the_data_has_moved(shop, thread):
    graph = verified(shop, sql(BY_VIEWS))
    graph.invoke({"messages": "Go."}, thread)
    shop.elsewhere("update orders set views = 7")
    for bare in ("approve", "reject"):
        assert "__interrupt__" in graph.invoke(Command(resume=bare), thread)
    rejection = Command(resume={"decisions": [{"type": "reject"}]})
    assert answers(graph.invoke(rejection, thread))[0].status == "error"


@pytest.mark.parametrize("then", [[], [sql(refund(100))]])
@pytest.mark.parametrize("in_pool", [True, False])
def test_a_rejected_task_fails_at_once_and_is_undone(shop, thread, then, in_pool):
    calls, start = [sql(VOID), sql(refund(900)), *then], shop.snapshot()
    if in_pool:
        graph = workers(shop, agent(by_turn(*calls, "Done."), [sql_tool(shop)]))
    else:
        middleware = [TaskQueueMiddleware(world=shop.journal, rules=LARGE)]
        script = by_turn(NEXT, *calls, DONE, "Done.")
        graph = agent(script, [sql_tool(shop)], middleware=middleware, checkpointer=InMemorySaver())
    graph.invoke(JOB, thread)
    (task,) = graph.invoke(REJECT, thread)["tasks"]
    assert (task["status"], "Too much." in task["result"]) == ("failed", True)
    assert shop.snapshot() == start


def test_one_approval_is_for_one_commit(shop, thread, atomic):
    graph = workers(
        shop, lambda _: [shop.write(refund(900)) for _ in range(2)] and None, atomic=atomic
    )
    graph.invoke(JOB, thread)
    assert "was used" in request(graph.invoke(APPROVE, thread))["description"]
    assert amounts(shop) == ([] if atomic else [900])
    assert outcomes(graph.invoke(APPROVE, thread)) == [("done", 0)]
    assert amounts(shop) == [900, 900]


@pytest.mark.parametrize("make", [agent, tool_node_graph])
def test_parallel_calls_each_get_their_own_answer(shop, thread, make):
    graph = verified(shop, [sql(refund(n)) for n in (600, 700, 800, 5)], make=make)
    state = graph.invoke({"messages": "Go."}, thread)
    for _ in range(5):
        if pauses := state.get("__interrupt__"):
            decisions = {
                p.id: (
                    REJECT if "700" in p.value["action_requests"][0]["description"] else APPROVE
                ).resume
                for p in pauses
            }
            state = graph.invoke(Command(resume=decisions), thread)
    assert [answer.status == "error" for answer in answers(state)] == [0, 1, 0, 0]
    assert (amounts(shop), state["verification"]["passed"]) == ([5, 600, 800], True)


def test_the_answer_to_a_tools_own_question_approves_no_change(shop, thread):
    def work(state):
        interrupt("Go on?")
        shop.write(refund(900))

    graph = workers(shop, work)
    graph.invoke(JOB, thread)
    assert (request(graph.invoke(APPROVE, thread))["name"], amounts(shop)) == ("commit_changes", [])
    assert (outcomes(graph.invoke(APPROVE, thread)), amounts(shop)) == ([("done", 0)], [900])


def test_a_small_insert_cannot_grow_past_the_limit_unasked(shop, thread):
    rules = [Ask("refunds", ops="insert", to={"amount": Number(above=500)})]
    graph = verified(shop, sql(refund(5)), sql("update refunds set amount = 900"), rules=rules)
    assert request(graph.invoke({"messages": "Go."}, thread))
    assert amounts(shop) == [5]


@pytest.mark.parametrize(
    ("rule", "statement"),
    [
        (LARGE[0], refund("null")),
        (Ask("refunds.*.amount", to=Number(above=500)), refund(900)),
        (Ask("refunds.*", to={"amount": {"above": 500}}), refund(900)),
        (Ask("refunds.*", to={"amount": "> 500"}), refund(900)),
        (Ask("orders.*.status", to=["void", "cancelled"]), VOID),
        (Ask("orders.*.views", to=True), "update orders set views = 1"),
    ],
)
@on_sqlite
def test_it_asks_when_in_doubt(shop, thread, rule, statement):
    assert request(verified(shop, sql(statement), rules=[rule]).invoke({"messages": "Go."}, thread))


@on_sqlite
def test_what_is_forbidden_is_not_asked_about(shop, thread):
    graph = verified(shop, sql(refund(900)), rules=[*LARGE, Forbid("refunds")])
    assert "forbidden" in answers(graph.invoke({"messages": "Go."}, thread))[0].text


@pytest.mark.parametrize("together", [True, False])
def test_generated_keys_and_clocks_may_differ(make_shop, thread, monkeypatch, together):
    slips = "slips (id text primary key, at timestamp, refund integer references refunds)"
    shop = make_shop(f"{SHOP}create table {slips};")
    monkeypatch.setattr(fingerprints, "CLOCK_TOLERANCE", 5)

    def work(state):
        now = datetime.now(UTC).replace(tzinfo=None)
        slip = f"insert into slips select '{uuid4()}', '{now}', id from refunds where amount = 10"
        for statements in [[refund(10), slip]] if together else [[refund(10)], [slip]]:
            shop.write(*statements)

    graph = workers(shop, work, [Ask("slips")])
    graph.invoke(JOB, thread)
    shop.elsewhere(refund(1))
    assert outcomes(graph.invoke(APPROVE, thread)) == [("done", 0)]
    assert (amounts(shop), len(shop.read("select id from slips"))) == ([1, 10], 1)


@pytest.mark.parametrize("key", ["SERIAL", "integer primary key references orders"])
def test_a_key_that_was_chosen_is_a_part_of_the_change(make_shop, thread, key):
    shop = make_shop(
        SHOP + f"create table banned (id {key}); update orders set views = 1 where id = 3"
    )
    graph = verified(
        shop, sql("insert into banned select id from orders where views = 1"), rules=[Ask("banned")]
    )
    graph.invoke({"messages": "Go."}, thread)
    shop.elsewhere("update orders set views = id / 4")
    assert "banned[4]" in request(graph.invoke(APPROVE, thread))["description"]


def test_a_random_value_needs_ignore(shop, thread):
    def work(state):
        shop.write(f"update orders set status = 'void', note = '{uuid4()}' where id = 1")

    graph = workers(shop, work, [Ask("orders")])
    graph.invoke(JOB, thread)
    assert request(graph.invoke(APPROVE, thread))["description"].endswith("in orders.*.note.")
    graph = workers(shop, work, [Ask("orders")], ignore={"orders.*.note": "random"})
    thread = {"configurable": {"thread_id": "two"}}
    graph.invoke(JOB, thread)
    assert outcomes(graph.invoke(APPROVE, thread)) == [("done", 0)]


def test_a_tool_that_swallows_the_pause_writes_nothing_and_is_not_done(shop, thread):
    def work(state):
        for statement in (refund(900), refund(900), VOID):
            with suppress(Exception):
                shop.write(statement)

    start = shop.snapshot()
    (task,) = workers(shop, work).invoke(JOB, thread)["tasks"]
    assert (task["status"], "GraphInterrupt" in task["result"]) == ("failed", True)
    assert shop.snapshot() == start


def test_a_commit_that_goes_round_the_journal_is_not_taken_for_approved(shop, thread):
    def work(state):
        with shop.engine.connect() as connection:
            connection.execute(text(refund(900)))
            connection.connection.driver_connection.commit()

    graph = with_verification(
        chain(TaskState, work), world=shop.journal, rules=LARGE, on_failure="undo"
    )
    assert (found(graph.invoke({})), amounts(shop)) == ([("side_effect", ("refunds", 1))], [])


@pytest.mark.parametrize("is_async", [False, True])
def test_in_a_bare_scope_the_steps_earlier_writes_are_not_repeated(shop, thread, is_async):
    def work(state):
        with shop.journal.scope("a", rules=LARGE):
            shop.write(refund(5))
            shop.write(refund(900))

    async def awork(state):
        engine = create_async_engine(shop.url.replace("sqlite:", "sqlite+aiosqlite:"))
        try:
            with Journal(engine).scope("a", rules=LARGE):
                for amount in (5, 900):
                    async with engine.begin() as connection:
                        await connection.execute(text(refund(amount)))
        finally:
            await engine.dispose()

    graph = chain(TaskState, awork if is_async else work, checkpointer=InMemorySaver())
    for given, stored in [({}, []), (APPROVE, [5, 900])]:
        asyncio.run(graph.ainvoke(given, thread))
        assert amounts(shop) == stored


@on_sqlite
def test_a_request_shows_no_redacted_value(shop, thread):
    shop.elsewhere("update orders set note = 'secret'")
    graph = verified(shop, sql(VOID), rules=[Ask("orders")], redact=["**.note"])
    shown = str(request(graph.invoke({"messages": "Go."}, thread)))
    assert ("secret" in shown, "[redacted]" in shown) == (False, True)


@pytest.mark.parametrize("answer", [APPROVE, REJECT])
def test_an_answer_holds_when_the_change_has_shrunk_below_the_limit(shop, thread, answer):
    graph = workers(shop, lambda _: [shop.write(q) for q in (refund(5), BY_VIEWS)] and None)
    graph.invoke(JOB, thread)
    shop.elsewhere("update orders set views = -500")
    state = graph.invoke(answer, thread)
    if answer is REJECT:
        assert (outcomes(state)[0][0], amounts(shop)) == ("failed", [])
    else:
        assert "400" in request(state)["description"] and amounts(shop) == []
        assert (outcomes(graph.invoke(APPROVE, thread)), amounts(shop)) == ([("done", 0)], [5, 400])


def test_a_uuid_that_was_looked_up_is_a_part_of_the_change(make_shop, thread):
    tables = "create table accounts (id uuid primary key); create table paid (id uuid primary key);"
    shop = make_shop(f"{SHOP}{tables}insert into accounts values ('{uuid4()}')")
    graph = verified(shop, sql("insert into paid select id from accounts"), rules=[Ask("paid")])
    graph.invoke({"messages": "Go."}, thread)
    shop.elsewhere(f"update accounts set id = '{uuid4()}'")
    assert request(graph.invoke(APPROVE, thread))["description"].endswith("in paid.*.id.")


@on_sqlite
def test_a_plain_rejection_is_not_reported_as_a_swallowed_pause(shop, thread):
    graph = verified(shop, sql(refund(900)))
    graph.invoke({"messages": "Go."}, thread)
    (warning,) = graph.invoke(REJECT, thread)["verification"]["warnings"]
    assert "a person rejected it" in warning


def test_a_rule_on_updates_of_a_table_with_no_key_is_refused(make_shop):
    shop, rules = make_shop("create table log (line text)"), [Forbid("log", ops="update")]
    with pytest.raises(SetupError, match="no primary key"), shop.journal.scope("a", rules=rules):
        pass
    with pytest.raises(SetupError, match="no primary key"):
        verify_state(start=shop.snapshot(), final=shop.snapshot(), rules=rules)
