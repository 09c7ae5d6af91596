"""An attempt that must wait sets its rows aside, and writes them again when it goes on."""

import threading
from contextlib import suppress

import psycopg
import pytest
from langchain.agents import create_agent
from langgraph.types import Command, RetryPolicy, interrupt
from sqlalchemy import text

from copilot_tools import (
    QueueControl,
    Refused,
    Task,
    effect,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.journal import UndoConflict
from copilot_tools.journal.atomic import held_rows, hold_limit, stale_reads
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, tool_call
from copilot_tools.verify import Allow, Ask, AtMost, NewRecords
from tests.helpers import by_turn
from tests.journal.atomic.jobs import (
    ADD,
    COUNTER,
    STOCK,
    THREAD,
    accepted,
    clerk,
    seen_elsewhere,
    stock,
    work,
    workers,
)
from tests.journal.shop import (
    SHOP,
    on_postgres,
    on_sqlite,
    outcomes,
)
from tests.journal.test_approval import APPROVE, REJECT, amounts
from tests.journal.test_real_databases import as_role
from tests.journal.test_rules import sql, sql_tool

YES = Command(resume="yes")
VOID = "update orders set status = 'void' where id = 1"
ASK = tool_call("ask")


def ask() -> str:
    """Ask a person."""
    return interrupt("Go on?")


def paused(shop, *replies, tasks=("Work",), **options):
    graph = workers(shop, clerk([sql_tool(shop), ask], *replies), rules=[Allow("**")], **options)
    assert graph.invoke({"tasks": list(tasks)}, THREAD)["__interrupt__"]
    return graph


def test_a_pause_holds_no_lock_and_shows_no_row(shop):
    graph = paused(shop, sql(VOID), sql(ADD), ASK, sql(ADD))
    assert shop.read("select 1 from orders where status = 'void'") == []
    shop.elsewhere("update orders set views = 5; update stock set n = n + 100")
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert (task["status"], stock(shop)) == ("done", 102)
    assert shop.read("select status, views from orders where id = 1") == [("void", 5)]
    shop.journal.undo(task["idempotency_key"])
    assert (stock(shop), shop.read("select distinct status from orders")) == (100, [("paid",)])


def test_an_attempt_whose_rows_have_moved_during_a_pause_fails(shop):
    graph = paused(shop, sql(ADD), sql(VOID), ASK)
    shop.elsewhere("update orders set status = 'sent'")
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert (task["status"], stock(shop)) == ("failed", 0)
    assert "orders[1].status was changed by someone else" in task["result"]
    assert shop.read("select distinct status from orders") == [("sent",)]


def test_the_writes_of_the_step_that_paused_are_not_in_the_way(shop):
    graph = workers(shop, lambda _: shop.refund(1) or ask(), check=lambda _: True)
    graph.invoke({"tasks": ["Refund"]}, THREAD)
    shop.elsewhere("update orders set status = 'sent' where id = 1")
    assert (outcomes(graph.invoke(YES, THREAD)), shop.refunds()) == ([("done", 0)], [1])


def test_a_pause_keeps_what_triggers_wrote_once_and_can_still_be_undone(make_shop):
    shop = make_shop(
        f"{SHOP} create table log (id SERIAL, o integer);"
        "alter table orders add version integer default 0;",
        sqlite="""create trigger t after update of status on orders begin
            insert into log (o) values (new.id);
            update orders set version = version + 1 where id = new.id; end""",
        postgres="""create function f() returns trigger language plpgsql as $$ begin
            if new.status <> old.status then insert into log (o) values (new.id); end if;
            new.version = old.version + 1; return new; end $$;
            create trigger t before update on orders for each row execute function f()""",
    )
    (task,) = paused(shop, sql(VOID), ASK).invoke(YES, THREAD)["tasks"]
    assert (task["status"], shop.read("select id, o from log")) == ("done", [(1, 1)])
    shop.journal.undo(task["idempotency_key"])
    assert shop.read("select status from orders where id = 1") == [("paid",)]


def after_update(columns, body):
    """The same trigger on `orders` for each database."""
    return {
        "sqlite": f"create trigger t after update of {columns} on orders begin {body}; end;",
        "postgres": f"""create function f() returns trigger language plpgsql as $$ begin
            if pg_trigger_depth() = 1 then {body}; end if; return null; end $$;
            create trigger t after update of {columns} on orders
            for each row execute function f();""",
    }


def test_an_excluded_audit_table_gets_each_step_once_across_a_pause(make_shop):
    trigger = after_update("status", "insert into audit (line) values (old.status || new.status)")
    shop = make_shop(
        f"{SHOP} create table audit (id SERIAL, line text);", exclude=["audit"], **trigger
    )
    steps = [sql(f"update orders set status = '{status}' where id = 1") for status in "ab"]
    assert outcomes(paused(shop, *steps, ASK).invoke(YES, THREAD)) == [("done", 0)]
    assert shop.read("select line from audit order by id") == [("paida",), ("ab",)]


def test_an_audit_table_that_only_takes_inserts_gets_its_row_anew(make_shop):
    trigger = after_update("status", "insert into audit (o) values (new.id)")
    trigger["sqlite"] += (
        "create trigger k before delete on audit begin select raise(abort, 'no'); end"
    )
    trigger["postgres"] += """create function no() returns trigger language plpgsql
        as $$ begin raise 'no'; end $$;
        create trigger k before delete on audit execute function no()"""
    shop = make_shop(f"{SHOP} create table audit (id SERIAL, o integer);", **trigger)
    graph = paused(shop, sql(VOID), ASK)
    shop.elsewhere("update orders set status = 'sent' where id = 2")
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    (change,) = (c for c in shop.journal.changes(task["idempotency_key"]) if c.op == "insert")
    assert (task["status"], shop.read("select o from audit order by id")) == ("done", [(2,), (1,)])
    assert shop.read("select id from audit where o = 1") == [change.path[1:]]


def test_a_trigger_that_alters_the_value_is_never_applied_twice(make_shop):
    shop = make_shop(
        **after_update("views", "update orders set views = views + 5 where id = new.id")
    )
    write = "update orders set views = 100 where id = 1"
    (task,) = paused(shop, sql(write), ASK, repeatable=True).invoke(YES, THREAD)["tasks"]
    assert (task["status"], task["attempts"], "atomic=False" in task["result"]) == (
        "failed",
        1,
        True,
    )
    shop.write(write, scope="a")
    with pytest.raises(UndoConflict):
        shop.journal.undo("a")
    assert shop.read("select sum(views) from orders") == [(105,)]


@on_postgres
@pytest.mark.parametrize("moves", [False, True])
def test_rows_are_written_again_under_the_writers_role(make_shop, moves):
    shop = make_shop(f"""{SHOP} alter table orders enable row level security;
        create policy own on orders using (views = 0)""")
    role = as_role(shop, "grant all on orders to app").engine.url.username

    def void() -> None:
        """Void an order."""
        shop.write(f"set local role {role}", VOID)

    graph = workers(shop, clerk([void, ask], tool_call("void"), ASK), rules=[Allow("orders")])
    graph.invoke({"tasks": ["Void"]}, THREAD)
    shop.elsewhere(f"update orders set views = {int(moves)}")
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert task["status"] == ("failed" if moves else "done")
    assert len(shop.read("select 1 from orders where status = 'void'")) == (not moves)


@pytest.mark.parametrize(
    "write", ["delete from orders where id = 1", "insert into orders (id) values (9)"]
)
def test_an_excluded_table_that_refers_to_a_recorded_one(make_shop, write):
    child = "create table child (o integer references orders on delete cascade);"
    shop = make_shop(f"{SHOP} {child} insert into child values (1)", exclude=["child"])
    is_delete = write.startswith("delete")
    calls = [sql(write), *[sql("insert into child values (9)")] * (not is_delete), ASK]
    graph = workers(
        shop, clerk([sql_tool(shop), ask], *calls), rules=[Allow("**")], repeatable=True
    )
    state = graph.invoke({"tasks": ["Work"]}, THREAD)
    if is_delete:
        assert outcomes(graph.invoke(YES, THREAD)) == [("done", 0)]
    else:  # nobody is asked, since it could not go on
        assert outcomes(state) == [("failed", 1)] and "excluded" in state["tasks"][0]["result"]
    assert shop.read("select o from child") == ([] if is_delete else [(1,)])


@on_postgres
@pytest.mark.parametrize("setting", ["statement_timeout", "lock_timeout"])
def test_a_timeout_for_the_tools_does_not_stop_the_journal(make_shop, setting):
    shop = make_shop(connect_args={"options": f"-c {setting}=300"})
    graph = paused(shop, sql(VOID), ASK)

    def hold_the_row():
        connection = shop.other_engine.connect()
        connection.execute(text("select 1 from orders where id = 1 for update"))
        threading.Timer(0.7, connection.close).start()

    hold_the_row()
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    hold_the_row()
    shop.journal.undo(task["idempotency_key"])
    assert (task["status"], shop.read("select distinct status from orders")) == (
        "done",
        [("paid",)],
    )


def test_a_write_to_an_excluded_table_is_not_lost_in_a_pause(make_shop):
    shop = make_shop(f"{SHOP} create table audit (line text);", exclude=["audit"])
    graph = paused(shop, sql(VOID), sql("insert into audit values ('voided')"), ASK)
    assert shop.read("select distinct status from orders") == [("paid",)]
    assert outcomes(graph.invoke(YES, THREAD)) == [("done", 0)]
    assert shop.read("select line, status from audit, orders where id = 1") == [("voided", "void")]


@pytest.mark.parametrize(
    ("migration", "status"),
    [
        ("alter table orders drop column note", "done"),
        ("alter table orders add column code text default 'x'", "done"),
        ("alter table orders rename column status to state", "failed"),
        ("alter table orders rename to sales", "failed"),
    ],
)
def test_a_migration_during_a_pause_ends_at_most_its_own_task(shop, atomic, migration, status):
    graph = paused(shop, sql(VOID), ASK, atomic=atomic)
    shop.elsewhere(migration)
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert task["status"] == status and (status == "done" or "renamed" in task["result"])


def test_a_paused_attempt_ends_in_the_way_in_which_it_began(shop, atomic):
    saver = paused(shop, sql(ADD), ASK, sql(ADD), atomic=atomic).checkpointer
    agent = clerk([sql_tool(shop), ask], sql(ADD), ASK, sql(ADD))
    graph = workers(shop, agent, rules=[Allow("**")], atomic=not atomic, checkpointer=saver)
    assert (outcomes(graph.invoke(YES, THREAD)), stock(shop)) == ([("done", 0)], 2)


def test_rows_that_come_back_from_a_pause_count_against_the_runs_limit(shop):
    def void(state):
        order = get_current_task(state)["data"]
        calls = [
            sql(f"update orders set status = 'void' where id = {order}"),
            *[ASK] * (order == 1),
        ]
        return clerk([sql_tool(shop), ask], *calls).invoke(state)

    graph = with_verification(
        workers(shop, void, rules=[Allow("orders")]),
        world=shop.journal,
        rules=[AtMost(1, "orders.*")],
    )
    graph.invoke({"tasks": [Task("Void", data=1), Task("Void", data=2)]}, THREAD)
    assert outcomes(graph.invoke(YES, THREAD)) == [("failed", 1), ("done", 0)]
    assert shop.read("select id from orders where status = 'void'") == [(2,)]


@pytest.mark.parametrize("answer", [APPROVE, REJECT])
def test_a_question_about_an_effect_comes_before_any_row_is_committed(shop, answer):
    paid = []

    @effect
    def pay() -> None:
        paid.append(seen_elsewhere(shop, "select order_id from refunds"))

    def worker(state):
        shop.refund(1)
        pay()

    graph = workers(shop, worker, effects=[pay], rules=[*COUNTER, Ask(pay)])
    assert graph.invoke({"tasks": ["Refund"]}, THREAD)["__interrupt__"]
    shop.elsewhere("update orders set views = 1")
    assert shop.refunds() == []
    graph.invoke(answer, THREAD)
    assert (shop.refunds(), paid) == (([1], [[(1,)]]) if answer is APPROVE else ([], []))


def test_an_approval_of_a_counter_is_of_the_amount(shop, atomic):
    graph = workers(shop, lambda _: shop.write(ADD), rules=[Ask("stock.*.n")], atomic=atomic)
    graph.invoke({"tasks": ["Add"]}, THREAD)
    shop.elsewhere("update stock set n = n + 100")
    assert (outcomes(graph.invoke(APPROVE, THREAD)), stock(shop)) == ([("done", 0)], 101)


def test_no_lock_is_held_while_a_model_call_waits_to_be_tried_again(shop):
    errors = [ConnectionError()]

    def script(messages):
        if len(messages) > 1 and errors:
            raise errors.pop()
        if len(messages) > 1:
            shop.elsewhere("update stock set n = n + 100")
        return by_turn(sql(ADD), "Done.")(messages)

    accepted(shop, create_agent(ScriptedModel(script=script), [sql_tool(shop)]))
    assert stock(shop) == 101


def test_no_lock_is_held_for_longer_than_the_limit(shop, monkeypatch):
    monkeypatch.setattr(hold_limit, "LONGEST_HOLD", 0.2)

    def worker(state):
        shop.write(ADD)
        shop.elsewhere("update stock set n = n + 100")
        shop.write(ADD)

    accepted(shop, worker)
    assert stock(shop) == 102


def test_rows_that_could_not_be_set_aside_are_not_taken_for_written(shop, monkeypatch):
    monkeypatch.setattr(hold_limit, "LONGEST_HOLD", 0.2)
    monkeypatch.setattr(held_rows.KeptAfterRollback, "write", lambda *_: 1 / 0)

    def worker(state):
        shop.write(ADD)
        with suppress(Refused):  # which leaves a note to be kept
            shop.write("delete from stock")
        shop.elsewhere("update stock set n = n + 100")
        shop.write(VOID)

    (task,) = work(shop, worker, "Add", rules=COUNTER)["tasks"]
    assert (task["status"], "could not be set aside" in task["result"]) == ("failed", True)


def test_a_tool_that_keeps_its_transaction_open_past_the_limit_fails(shop, monkeypatch):
    monkeypatch.setattr(hold_limit, "LONGEST_HOLD", 0.2)

    def worker(state):
        with shop.engine.begin() as connection:
            connection.execute(text(ADD))
            shop.elsewhere("update stock set n = n + 100")

    (task,) = work(shop, worker, "Add", rules=COUNTER)["tasks"]
    assert (task["status"], stock(shop), "held locks" in task["result"]) == ("failed", 100, True)


def test_tasks_that_pause_with_a_new_row_each_all_get_done(shop):
    if shop.is_sqlite:
        columns = "id integer primary key autoincrement, order_id, amount"
        shop.elsewhere(f"drop table refunds; create table refunds ({columns})")
    insert = sql("insert into refunds (order_id, amount) values (1, 1)")
    task = Task("Pay", changes={"refunds": NewRecords({"order_id": 1, "amount": 1})})
    graph = workers(shop, clerk([sql_tool(shop), ask], insert, ASK))
    pauses = graph.invoke({"tasks": [task] * 3}, THREAD)["__interrupt__"]
    state = graph.invoke(Command(resume={pause.id: "yes" for pause in pauses}), THREAD)
    assert outcomes(state) == [("done", 0)] * 3 and len(shop.read("select id from refunds")) == 3


@on_sqlite
def test_a_new_row_whose_key_was_given_out_again_is_not_written(shop):
    graph = paused(shop, sql("insert into refunds (amount) values (1)"), ASK)
    shop.elsewhere("insert into refunds (amount) values (2)")
    (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert (task["status"], "AUTOINCREMENT" in task["result"]) == ("failed", True)
    assert shop.read("select amount from refunds") == [(2,)]


def test_a_transaction_that_is_open_over_a_pause_never_commits_in_part(shop):
    with shop.engine.connect() as connection:

        def begin() -> None:
            """Write, and do not commit."""
            connection.execute(text(VOID))

        def end() -> None:
            """Write, and commit."""
            connection.execute(text(ADD))
            connection.commit()

        agent = clerk([begin, ask, end], tool_call("begin"), ASK, tool_call("end"))
        graph = workers(shop, agent, rules=COUNTER)
        graph.invoke({"tasks": ["Work"]}, THREAD)
        (task,) = graph.invoke(YES, THREAD)["tasks"]
    assert (task["status"], stock(shop), "left its transaction open" in task["result"]) == (
        "failed",
        0,
        True,
    )


@on_postgres
def test_a_notification_is_neither_sent_early_nor_lost_in_silence(shop):
    with psycopg.connect(shop.address, autocommit=True) as listener:
        listener.execute("listen news")
        (task,) = paused(shop, sql("select pg_notify('news', 'a')"), ASK).invoke(YES, THREAD)[
            "tasks"
        ]
        assert (task["status"], "NOTIFY" in task["result"]) == ("failed", True)
        accepted(shop, lambda _: shop.write("notify news, 'b'"))
        assert [note.payload for note in listener.notifies(timeout=2, stop_after=1)] == ["b"]


def test_a_worker_with_the_middleware_on_the_same_journal_goes_on_after_a_pause(shop, atomic):
    script = by_turn(sql(VOID), ASK, "Done.")
    middleware = [TaskQueueMiddleware(world=shop.journal)]
    agent = create_agent(ScriptedModel(script=script), [sql_tool(shop), ask], middleware=middleware)
    graph = workers(shop, agent, atomic=atomic)
    graph.invoke({"tasks": [Task("Void", changes={"orders": {1: {"status": "void"}}})]}, THREAD)
    assert outcomes(graph.invoke(YES, THREAD)) == [("done", 0)]


def test_the_next_task_does_not_take_the_place_of_one_in_a_backoff(make_shop):
    shop = make_shop(SHOP + STOCK)
    errors = [ConnectionError()]

    def script(messages):
        if len(messages) > 3 and errors:
            raise errors.pop()
        return by_turn(sql(ADD), sql("insert into refunds (amount) values (1)"), "Done.")(messages)

    agent = create_agent(ScriptedModel(script=script), [sql_tool(shop)])
    policy = RetryPolicy(initial_interval=0.3, retry_on=Exception)
    state = work(shop, agent, "a", "b", rules=COUNTER, retry_policy=policy)
    assert ([task["status"] for task in state["tasks"]], stock(shop)) == (["done"] * 2, 2)


@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_value_that_was_read_before_a_pause_is_not_written_back_over_another(
    shop, is_new_process
):
    calls = sql("select n from stock"), ASK, sql("update stock set n = 10")
    graph = workers(shop, clerk([sql_tool(shop), ask], *calls), rules=COUNTER)
    first, second = graph.invoke({"tasks": ["a", "b"]}, THREAD)["__interrupt__"]
    graph.invoke(Command(resume={first.id: "yes"}), THREAD)
    if is_new_process:
        stale_reads.commits.clear()
    state = graph.invoke(Command(resume={second.id: "yes"}), THREAD)
    assert outcomes(state) == [("done", 0), ("failed", 1)]
    graph.invoke({"tasks": ["c"]}, THREAD)  # which reads after the others have ended
    assert outcomes(graph.invoke(YES, THREAD))[2] == ("done", 0)


def test_attempts_under_the_rules_of_one_run_do_not_deadlock_after_a_pause(shop):
    agent = clerk([sql_tool(shop), ask], sql(ADD), ASK, sql(ADD))
    inner = workers(shop, agent, rules=COUNTER, concurrency=4)
    graph = with_verification(inner, world=shop.journal, rules=COUNTER)
    pauses = graph.invoke({"tasks": list("abcdef")}, THREAD)["__interrupt__"]
    QueueControl(graph, THREAD).add(list("ghij"))
    state = graph.invoke(Command(resume={pause.id: "yes" for pause in pauses}), THREAD)
    state = graph.invoke(Command(resume={p.id: "yes" for p in state["__interrupt__"]}), THREAD)
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 10, 20)


def test_a_function_around_an_agent_keeps_the_order_of_their_writes_and_calls(shop, run):
    sent = []

    @effect
    def send(name: str) -> None:
        """Send."""
        sent.append(name)

    insert = "insert into refunds (amount) values ({})".format
    first = [sql(insert(1)), sql(VOID), tool_call("send", name="ship")]
    agent = clerk([sql_tool(shop), ask, send], *first, ASK, sql(insert(2)), ASK)

    def worker(state):
        shop.write("delete from refunds", "update orders set status = 'new' where id = 1")
        send("charge")
        agent.invoke(state)
        assert amounts(shop) == [1, 2]
        send("mail")

    graph = workers(shop, worker, effects=[send], rules=[*COUNTER, Allow(send)])
    for given in ({"tasks": ["Work"]}, YES, YES):
        state = run(graph, given, THREAD)
    assert (outcomes(state), amounts(shop), sent) == (
        [("done", 0)],
        [1, 2],
        ["charge", "ship", "mail"],
    )
    assert shop.read("select status from orders where id = 1") == [("void",)]


def test_an_agent_that_reads_again_after_a_refusal_may_pause_again(shop):
    steps = [sql("select n from stock"), ASK, sql("update stock set n = 10")]
    graph = paused(shop, *steps, *steps)
    task_workers(lambda _: shop.write(ADD), world=shop.journal, rules=COUNTER).invoke(
        {"tasks": ["Add"]}
    )
    assert graph.invoke(YES, THREAD)["__interrupt__"] and stock(shop) == 1
    assert (outcomes(graph.invoke(YES, THREAD)), stock(shop)) == ([("done", 0)], 10)
