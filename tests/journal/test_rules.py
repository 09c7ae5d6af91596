"""On a journal, a transaction that breaks a rule is never committed."""

import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from functools import partial
from multiprocessing import get_context
from random import Random

import pytest
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import tool
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from copilot_tools import (
    SetupError,
    Task,
    VerificationError,
    task_workers,
    verify_state,
    with_verification,
)
from copilot_tools.journal import Refused
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, AtLeast, AtMost, Forbid, Number, Require
from tests.helpers import DONE, NEXT, agent, answers, by_turn, tool_node_graph
from tests.journal.shop import SHOP, on_postgres, on_sqlite, outcomes, refund_task
from tests.run_modes import sync_and_async

DESK = [
    Allow("orders.*.status", ops="update"),
    Allow("orders.*.refunded", ops="update"),
    Allow("refunds", ops="insert", to={"amount": Number(at_most=500)}),
    AtMost(1, "refunds.*"),
]
NO_DELETE = [Forbid("**", ops="delete")]
DELETE, VOID = "delete from orders where id = 4", "update orders set status = 'void' where id = 1"


def refund(amount, order=1):
    return f"insert into refunds (order_id, amount) values ({order}, {amount})"


def sql_tool(shop):
    @tool
    def sql(statement: str) -> str:
        """Run a statement."""
        shop.write(statement)
        return "ok"

    return sql


def sql(statement):
    return tool_call("sql", statement=statement)


def by_core(shop):
    with shop.engine.connect() as connection:
        connection.execute(text(DELETE))
        with suppress(Exception):
            connection.commit()
        with suppress(Exception):
            connection.connection.commit()


def by_orm(shop):
    with Session(shop.engine) as session, suppress(Exception):
        session.execute(text(DELETE))
        session.commit()


def by_driver(shop):
    with closing(shop.journal.connect()) as connection:
        connection.execute(DELETE)
        for _ in range(2):
            with suppress(Exception):
                connection.commit()


def by_savepoint(shop):
    with suppress(Exception), shop.engine.begin() as connection, connection.begin_nested():
        connection.execute(text(DELETE))


def by_autocommit(shop):
    with suppress(Exception), shop.engine.connect() as connection:
        connection.execution_options(isolation_level="AUTOCOMMIT").execute(text(DELETE))


def by_statement(shop):
    for end in ("commit", "END", "/* done */ commit"):
        with suppress(Exception):
            shop.write(DELETE, end)


def by_a_leading_with(shop):
    with suppress(Exception):
        shop.write(f"with one as (select 1) {DELETE}")


def by_script(shop):
    for script in (DELETE, f"begin; {DELETE}; commit"):
        with closing(shop.journal.connect()) as connection, suppress(Exception):
            connection.executescript(script)


@pytest.mark.parametrize(
    "write",
    [
        by_core,
        by_orm,
        by_driver,
        by_savepoint,
        by_autocommit,
        by_statement,
        by_a_leading_with,
        by_script,
    ],
)
def test_a_tool_that_swallows_the_refusal_cannot_make_the_write_land(make_shop, write):
    shop = make_shop(pool_size=1, max_overflow=0)
    with shop.journal.scope("a", rules=NO_DELETE):
        write(shop)
        shop.write(VOID)
    shop.write("update orders set views = 1")
    assert sorted(shop.snapshot()["orders"]) == [1, 2, 3, 4]
    assert shop.seen("a") == {("update", "orders", 1, "status")}


def test_the_whole_transaction_goes_and_the_error_names_the_rule(shop):
    start = shop.snapshot()
    with shop.journal.scope("a", rules=DESK), pytest.raises(Refused) as refused:
        shop.write(VOID, "update orders set note = 'hi' where id = 2")
    assert shop.snapshot() == start
    assert str(refused.value).splitlines()[2] == "  update orders[2].note"
    assert "allowed only to: update orders.*.status" in str(refused.value)


def test_rules_hold_across_a_scopes_transactions_and_its_reuse(shop):
    with shop.journal.scope("a", rules=DESK):
        shop.write(refund(10))
        shop.write("update refunds set amount = 20")  # it is still one insert
        for statement in ("update refunds set amount = 900", refund(5)):
            with pytest.raises(Refused):
                shop.write(statement)
        shop.write("delete from refunds")
        shop.write(refund(30))
    with shop.journal.scope("a", rules=DESK):
        with pytest.raises(Refused, match="The count would be 2"):
            shop.write(refund(5))
        shop.journal.undo("a")
        shop.write(refund(40))
    assert shop.read("select amount from refunds") == [(40,)]


@pytest.mark.parametrize("rule", [Allow("orders.*.status"), AtMost(1, "orders.*.*")], ids=repr)
def test_a_later_write_to_another_column_of_the_same_row_is_judged(shop, rule):
    with shop.journal.scope("a", rules=[rule]):
        shop.write(VOID)
        with pytest.raises(Refused):
            shop.write("update orders set refunded = 9 where id = 1")
    assert [change.path for change in shop.journal.changes("a")] == [("orders", 1, "status")]


def test_forbid_covers_a_row_of_the_scopes_own_and_a_delete_that_is_really_an_update(shop):
    with shop.journal.scope(
        "a", rules=[Forbid("refunds", ops="delete"), Forbid("orders", ops="update")]
    ):
        shop.write(refund(10))
        shop.write(DELETE)
        for statement in ("delete from refunds", "insert into orders (id, status) values (4, 'x')"):
            with pytest.raises(Refused, match="forbidden"):
                shop.write(statement)


@pytest.mark.parametrize("one_block", [True, False])
def test_racing_transactions_cannot_both_take_the_last_of_a_limit(shop, one_block):
    together, scope = (
        threading.Barrier(8),
        partial(shop.journal.scope, "a", rules=[AtMost(3, "refunds.*")]),
    )

    def write(_):
        together.wait()
        for _ in range(2):
            with nullcontext() if one_block else scope(), suppress(Refused):
                shop.write(refund(1))

    with scope() if one_block else nullcontext(), ContextThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(8)))
    assert len(shop.read("select id from refunds")) == 3


def test_a_scope_cannot_loosen_the_one_around_it(shop):
    inner = shop.journal.scope("b", rules=[Allow("**")])
    with shop.journal.scope("a", rules=NO_DELETE), inner, pytest.raises(Refused):
        shop.write(DELETE, scope="c")
    shop.write(DELETE, scope="a")


def test_cascades_and_keyless_tables_are_judged(make_shop):
    shop = make_shop(
        SHOP
        + "create table lines (order_id integer references orders on delete cascade, n integer);"
        "insert into lines values (4, 1), (3, 1), (3, 1)"
    )
    with shop.journal.scope("a", rules=[AtMost(1, "lines.*")]):
        with pytest.raises(Refused):
            shop.write("delete from orders where id = 3")
        shop.write(DELETE)
        with pytest.raises(Refused):
            shop.write("insert into lines values (1, 1)")


@on_postgres
def test_a_deferred_triggers_write_a_functions_and_a_part_of_json_are_judged(make_shop):
    shop = make_shop(
        postgres="""
        create table docs (id int primary key, body jsonb); insert into docs values (1, '{"a": 1}');
        create function wipe() returns void language sql as 'delete from orders where id = 4';
        create function late() returns trigger language plpgsql
          as 'begin perform wipe(); return null; end';
        create constraint trigger late after insert on refunds initially deferred
          for each row execute function late()"""
    )
    with shop.journal.scope("a", rules=[Forbid("orders"), Forbid("docs.*.body.a")]):
        shop.write("""update docs set body = body || '{"b": 2}'""")
        for statement in (
            refund(1),
            "select wipe()",
            """update docs set body = body || '{"a": 2}'""",
        ):
            with pytest.raises(Refused, match="forbidden"):
                shop.write(statement)


def test_a_scope_judges_at_least_and_require_when_it_ends(shop):
    rules = [AtLeast(1, "refunds.*"), Require(lambda changes: len(changes) == 1, "One change.")]
    with shop.journal.scope("a", rules=rules):
        shop.write(refund(1))
    with pytest.raises(VerificationError, match="at least 1"), shop.journal.scope("b", rules=rules):
        shop.write(VOID)
    with pytest.raises(VerificationError, match="One change"), shop.journal.scope("a", rules=rules):
        shop.write(refund(1))


def test_a_scope_takes_ignore(shop):
    with shop.journal.scope("a", rules=DESK, ignore={"orders.*.views": "a counter"}):
        shop.write("update orders set views = 9")
    assert len(shop.seen("a")) == 4


def test_a_typo_is_an_error_before_any_work_and_so_is_a_rename(make_shop):
    shop, calls = make_shop(exclude=["refunds"]), []
    for rule in (
        Forbid("odrers"),
        Forbid("orders.*.stauts"),
        Forbid("orders.stauts"),
        Forbid("refunds"),
    ):
        with (
            pytest.raises(SetupError, match="can never apply"),
            shop.journal.scope("a", rules=[rule]),
        ):
            calls.append(rule)
        with pytest.raises(SetupError, match="can never apply"):
            task_workers(calls.append, world=shop.journal).invoke(
                {"tasks": [Task("a", rules=[rule])]}
            )
    assert calls == []
    with shop.journal.scope("a", rules=[Forbid("orders.*.note")]):
        shop.write(VOID)
        shop.elsewhere("alter table orders rename note to memo")
        with pytest.raises(SetupError, match="'note' is no column"):
            shop.write("update orders set memo = 'x'")
    assert shop.read("select distinct memo from orders") == [(None,)]


@pytest.mark.parametrize("make_graph", [agent, tool_node_graph])
@sync_and_async
def test_the_agent_is_told_which_rule_and_can_try_something_else(run, shop, make_graph):
    inner = make_graph([sql(DELETE), sql(VOID), "Done."], [sql_tool(shop)])
    state = run(with_verification(inner, world=shop.journal, rules=NO_DELETE), {"messages": "Go."})
    refusal, success = answers(state)
    assert (refusal.status, success.status) == ("error", "success")
    assert "It is forbidden to delete **." in refusal.text
    assert state["verification"]["passed"]
    assert "forbidden" in state["verification"]["warnings"][0]
    assert len(shop.snapshot()["orders"]) == 4


def test_a_refusal_shows_no_redacted_value(shop):
    inner = agent([sql("update orders set note = 'secret'"), "Done."], [sql_tool(shop)])
    state = with_verification(inner, world=shop.journal, rules=DESK, redact=["**.note"]).invoke(
        {"messages": "Go."}
    )
    assert "update orders[1].note" in answers(state)[0].text
    assert "secret" not in answers(state)[0].text + str(state["verification"])


@pytest.mark.parametrize(
    ("calls", "outcome", "result"),
    [
        ([DELETE, VOID], ("done", 0), "Done."),
        ([VOID, DELETE], ("failed", 3), "The last call of sql failed: "),
        ([DELETE], ("failed", 3), "The journal refuses"),
    ],
)
def test_a_task_whose_last_write_was_refused_is_not_done(shop, calls, outcome, result):
    worker = agent(by_turn(*map(sql, calls), "Done."), [sql_tool(shop)])
    state = task_workers(worker, repeatable=True, world=shop.journal, rules=NO_DELETE).invoke(
        {"tasks": ["Tidy"]}
    )
    assert outcomes(state) == [outcome]
    assert state["tasks"][0]["result"].startswith(result)


def test_the_next_attempt_is_told_of_a_refusal_that_was_raised(shop):
    def work(state):
        shop.write(VOID if "forbidden" in state["messages"][0].text else DELETE)

    state = task_workers(work, repeatable=True, world=shop.journal, rules=NO_DELETE).invoke(
        {"tasks": ["Tidy"]}
    )
    assert outcomes(state) == [("done", 1)]


def test_a_task_that_fails_a_rule_at_the_end_is_undone(shop):
    workers = task_workers(lambda _: shop.write(VOID), world=shop.journal, max_attempts=1)
    start = shop.snapshot()
    state = workers.invoke({"tasks": [Task("Refund", rules=[*DESK, AtLeast(1, "refunds.*")])]})
    assert (outcomes(state), shop.snapshot()) == ([("failed", 1)], start)


def test_changes_cover_a_write_only_with_the_value_that_they_name(shop):
    refused = []

    def work(state):
        with pytest.raises(Refused) as error:
            shop.refund(1, amount=900)
        refused.append(error)
        shop.refund(1)
        shop.write("update orders set note = 'sorry' where id = 1")

    rules = [Allow("orders.*.note")]
    for options in ({}, {"rules": rules}):
        workers = task_workers(work, world=shop.journal, max_attempts=1)
        graph = with_verification(workers, world=shop.journal, **options)
        state = graph.invoke({"tasks": [refund_task(1, rules=rules)]})
        assert (outcomes(state), state["verification"]["passed"]) == ([("done", 0)], True)
        shop.journal.undo(state["verification"]["scope"])
    assert len(refused) == 2


def write_elsewhere(url, state):
    with create_engine(url).begin() as connection:
        connection.execute(text(refund(1)))


@pytest.mark.parametrize("in_processes", [False, True])
def test_a_runs_limit_holds_across_parallel_tasks(shop, in_processes):
    with (
        ProcessPoolExecutor(2, get_context("spawn")) if in_processes else nullcontext() as executor
    ):
        work = partial(write_elsewhere, shop.url) if executor else lambda _: shop.write(refund(1))
        workers = task_workers(
            work,
            world=shop.journal,
            rules=DESK,
            concurrency=4,
            executor=executor,
            max_attempts=1,
            atomic=not in_processes,
        )
        graph = with_verification(workers, world=shop.journal, rules=[AtMost(3, "refunds.*")])
        state = graph.invoke({"tasks": list("abcdef")})
    assert sorted(outcomes(state)) == [("done", 0)] * 3 + [("failed", 1)] * 3
    assert len(shop.read("select id from refunds")) == 3


def test_the_middlewares_rules_hold_with_a_task_and_without_one(shop):
    script = [sql(DELETE), NEXT, sql(DELETE), DONE, sql(refund(1)), sql(refund(2))]
    script += [sql("select 1"), DONE, "Done."]
    middleware = TaskQueueMiddleware(world=shop.journal, rules=DESK)
    state = agent(script, [sql_tool(shop)], middleware=[middleware]).invoke(
        {"messages": "Go.", "tasks": ["a"]}
    )
    assert [a.status == "error" for a in answers(state)] == [1, 0, 1, 1, 0, 1, 0, 0]
    assert (outcomes(state), shop.read("select amount from refunds")) == ([("done", 1)], [(1,)])
    assert len(shop.snapshot()["orders"]) == 4


@on_sqlite
def test_ask_needs_something_that_can_pause(shop):
    with shop.journal.scope("a", rules=[Ask("orders")]), pytest.raises(Refused, match="no graph"):
        shop.write(VOID)
    with pytest.raises(SetupError, match="on an executor"):
        task_workers(
            print, world=shop.journal, rules=[Ask("orders")], executor=ThreadPoolExecutor()
        )


@pytest.mark.parametrize("seed", range(8))
def test_a_commit_is_refused_exactly_if_the_result_would_break_a_rule(shop, seed):
    """The judge of two snapshots, which has no memory and reads no entries, is the oracle."""
    random, start = Random(seed), shop.snapshot()
    rules = [Allow("orders.*.status", to="a"), Allow("orders", ops="delete"), AtMost(2, "orders.*")]
    rules += [
        Allow("orders", ops="insert", to={"status": "a"}),
        AtMost(1, "orders.*.status", ops="update"),
    ]
    forms = [
        "update orders set status = '{1}' where id = {0}",
        "delete from orders where id = {0}",
        "insert into orders (id, status) values ({0}, '{1}') on conflict do nothing",
        "update orders set refunded = 1 where id = {0}",
    ]
    verdicts = set()
    with shop.journal.scope("a", rules=rules):
        for _ in range(40):
            statements = [
                random.choice(forms).format(random.randint(3, 6), random.choice(["a", "a", "paid"]))
                for _ in range(random.randint(1, 2))
            ]
            with shop.engine.connect() as connection:
                for statement in statements:
                    connection.execute(text(statement))
                rows = connection.execute(text("select * from orders")).mappings()
                final = {"orders": {row["id"]: dict(row) for row in rows}, "refunds": {}}
                is_sound = verify_state(start=dict(start), final=final, rules=rules).passed
                with nullcontext() if is_sound else pytest.raises(Refused):
                    connection.commit()
            verdicts.add(is_sound)
    assert verdicts == {True, False}
