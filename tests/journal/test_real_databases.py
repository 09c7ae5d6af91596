"""Policies, triggers, grants, replication and outages, as databases in use have them."""

import threading
import time
from pathlib import Path
from uuid import uuid4

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.exc import OperationalError

from copilot_tools import QueueControl, Refused, SetupError, Task, task_workers, with_verification
from copilot_tools.journal import Journal, UndoConflict, database, recording
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask
from tests.helpers import agent, answers, by_turn
from tests.journal.shop import (
    SHOP,
    Shop,
    on_postgres,
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_task,
)
from tests.journal.test_approval import APPROVE, amounts
from tests.journal.test_rules import refund, sql, sql_tool

PAGE = (Path(__file__).parents[2] / "docs/reference/journal.md").read_text(encoding="utf-8")
GRANTS = PAGE.partition("```sql\n")[2].partition("```")[0]


def as_role(shop, grants):
    """The shop as an application sees it that has these grants, and the documented ones."""
    role = f"app_{uuid4().hex[:8]}"
    shop.elsewhere(f"create role {role} login; {GRANTS} {grants};".replace(" app;", f" {role};"))
    app = Shop.__new__(Shop)
    vars(app).update(vars(shop), engine=create_engine(make_url(shop.url).set(username=role)))
    app.journal = Journal(app.engine)
    return app


@on_postgres
def test_row_level_security_that_binds_the_role_is_refused_before_any_work(make_shop):
    shop = make_shop(f"{SHOP} alter table orders enable row level security")
    app = as_role(shop, "grant all on orders, refunds to app")
    with pytest.raises(SetupError, match=r"Row-level security.*orders"):
        task_workers(pytest.fail, world=app.journal).invoke({"tasks": ["Work"]})
    with pytest.raises(SetupError, match="Row-level security"):
        app.write("select 1", scope="a")
    with Journal(app.engine, exclude=["orders"]).scope("a"):
        assert app.read("select id from orders") == []


@on_postgres
def test_tools_may_take_a_role_that_a_policy_binds(make_shop, atomic):
    shop = make_shop(f"""{SHOP} alter table orders enable row level security;
        create policy own on orders using (id = current_setting('app.own')::int)""")
    role = as_role(shop, "grant all on orders to app").engine.url.username

    def worker(state):
        order = 1 if order_and_attempt(state)[1] else 2
        shop.write(
            f"set local role {role}",
            f"set local app.own = {order}",
            "update orders set views = 1",
        )

    task = Task("View", data=1, changes={"orders": {1: {"views": 1}}})
    graph = task_workers(worker, world=shop.journal, repeatable=True, atomic=atomic)
    assert outcomes(graph.invoke({"tasks": [task]})) == [("done", 1)]
    assert shop.read("select id from orders where views = 1") == [(1,)]


@on_postgres
@pytest.mark.parametrize(
    "setting",
    [
        text("set local app.who = 'ann'"),
        text("SET app.who TO 'ann'"),
        text("select set_config('app.who', 'ann', true)"),
        text("select set_config(:name, :value, true)").bindparams(name="app.who", value="ann"),
    ],
)
def test_an_undo_runs_triggers_under_the_writers_settings(make_shop, setting):
    shop = make_shop(f"""{SHOP} create function who() returns trigger language plpgsql as $$ begin
        if current_setting('app.who', true) is distinct from 'ann' then raise 'Who?'; end if;
        return null; end $$;
        create trigger who after update on orders for each row execute function who()""")
    with shop.journal.scope("a", rules=[Allow("orders")]), shop.engine.begin() as connection:
        connection.execute(setting)
        connection.execute(text("update orders set views = 1"))
    shop.engine.dispose()
    shop.journal.undo("a")
    assert shop.read("select sum(views) from orders") == [(0,)]


@on_postgres
@pytest.mark.parametrize("setting", ["array_nulls=off", "xmloption=document"])
def test_an_undo_reads_its_images_the_same_under_any_settings(make_shop, setting):
    shop = make_shop(
        """create table t (id int primary key, tags text[], body xml);
        insert into t values (1, array[null, 'b'], 'text <b/>')""",
        connect_args={"options": f"-c {setting}"},
    )
    shop.write("delete from t", scope="a")
    shop.journal.undo("a")
    assert shop.read("select tags[1], body::text from t") == [(None, "text <b/>")]


@on_sqlite
@pytest.mark.parametrize("key", ["primary key", "unique"])
@pytest.mark.parametrize("write", ["delete from t where k > 'a'", "replace into t values ('b', 9)"])
def test_rows_get_their_rowids_back(make_shop, key, write):
    shop = make_shop(f"""create table t (k text {key}, n);
        insert into t (rowid, k, n) values (5, 'a', 1), (7, 'b', 2), (9, 'c', 3)""")
    shop.write(write, scope="a")
    shop.journal.undo("a")
    assert shop.read("select rowid, k, n from t order by k") == [
        (5, "a", 1),
        (7, "b", 2),
        (9, "c", 3),
    ]


@on_postgres
def test_sql_null_and_json_null_are_told_apart(make_shop):
    shop = make_shop(
        "create table t (id int primary key, ban jsonb); insert into t values (1, 'null')"
    )
    state = task_workers(
        lambda _: shop.write("update t set ban = null"), world=shop.journal
    ).invoke({"tasks": ["Change nothing"]})
    assert "t[1].ban" in state["tasks"][0]["result"]
    assert shop.read("select ban::text from t") == [("null",)]


@on_postgres
def test_a_sequence_cannot_be_set(shop):
    with pytest.raises(Refused, match="setval"):
        shop.write("""SELECT pg_catalog."setval" ('refunds_id_seq', 50)""", scope="a")
    shop.write("insert into refunds (amount) values (1)", "select 'setval(1)'", scope="a")
    assert shop.read("select id from refunds") == [(1,)]


@on_postgres
@pytest.mark.filterwarnings("ignore")
def test_a_publication_of_all_tables_is_refused_and_one_of_a_schema_is_not(shop):
    shop.journal.uninstall()
    shop.elsewhere("create publication everything for all tables")
    with pytest.raises(SetupError, match=r"everything.*FOR ALL TABLES"):
        shop.journal.install()
    shop.elsewhere("drop publication everything; create publication p for tables in schema public")
    shop.journal.install()
    assert shop.read("select distinct schemaname from pg_publication_tables") == [("public",)]


@on_postgres
def test_installing_passes_over_an_extensions_table_and_names_one_of_another_role(shop):
    app = as_role(shop, f"alter database {shop.engine.url.database} owner to app")
    shop.journal.uninstall()
    shop.elsewhere("create extension citext; alter extension citext add table refunds")
    with pytest.raises(SetupError, match=r'does not own "orders"\.'):
        app.journal.install()
    shop.elsewhere(f"alter table orders owner to {app.engine.url.username}")
    app.journal.install()
    with pytest.raises(Refused, match="refunds"):
        shop.write("insert into refunds (amount) values (1)", scope="a")


@on_postgres
def test_the_documented_grants_do_not_rest_on_default_privileges(make_shop):
    shop = make_shop(f"{SHOP} alter default privileges revoke execute on functions from public")
    app = as_role(shop, "grant all on orders, refunds, refunds_id_seq to app")
    state = task_workers(lambda _: app.refund(1), world=app.journal).invoke(
        {"tasks": [refund_task(1)]}
    )
    assert outcomes(state) == [("done", 0)]


@on_postgres
def test_a_role_that_may_only_insert_ends_no_run(shop, atomic):
    app = as_role(
        shop, "grant select, insert on refunds to app; grant usage on refunds_id_seq to app"
    )
    graph = task_workers(
        lambda state: app.write(refund(state["current_task"]).replace("(1,", "(null,")),
        world=app.journal,
        check=lambda task: task["title"] == "5",
        atomic=atomic,
    )
    state = graph.invoke({"tasks": ["900", "5"]})
    assert outcomes(state) == [("failed", 1), ("done", 0)]
    assert amounts(shop) == ([5] if atomic else [5, 900])
    assert atomic or "permission denied" in state["tasks"][0]["result"]


@on_postgres
def test_a_table_that_the_role_may_not_read_is_named_before_any_work(shop):
    app = as_role(shop, "grant update on orders to app")
    with pytest.raises(SetupError, match="permission denied for table orders"):
        task_workers(pytest.fail, world=app.journal).invoke({"tasks": [refund_task(1)]})


@on_sqlite
def test_hundreds_of_tables_are_all_recorded(make_shop):
    tables = "".join(f"create table t{n} (id integer primary key);" for n in range(120))
    shop = make_shop(f"begin; {tables} commit")
    for table in ("t0", "t119"):
        shop.write(f"insert into {table} values (1)", scope="a")
        shop.elsewhere(f"alter table {table} add column x")
    assert shop.seen("a") == {("insert", "t0", 1), ("insert", "t119", 1)}
    shop.write("drop table t5", "insert into t6 values (1)")
    shop.journal.undo("a")
    assert shop.read("pragma writable_schema") == [(0,)] and not shop.read("select id from t0")


def test_a_helper_with_no_checkpoints_is_a_part_of_the_tool_that_calls_it(shop, thread, atomic):
    helper = agent(by_turn(sql(refund(5)), "Done."), [sql_tool(shop)], checkpointer=False)

    def settle() -> None:
        """Settle."""
        helper.invoke({"messages": "Go."})
        shop.write(refund(900))

    graph = task_workers(
        agent(by_turn(tool_call("settle"), "Done."), [settle]),
        world=shop.journal,
        rules=[Allow("refunds"), Ask("refunds", to={"amount": 900})],
        atomic=atomic,
        checkpointer=InMemorySaver(),
    )
    graph.invoke({"tasks": ["Settle"]}, thread)
    assert (outcomes(graph.invoke(APPROVE, thread)), amounts(shop)) == ([("done", 0)], [5, 900])


def test_under_the_middleware_a_write_needs_a_task(shop, run):
    script = by_turn(sql("select 1"), sql(refund(5)), "Done.")
    graph = agent(script, [sql_tool(shop)], middleware=[TaskQueueMiddleware(world=shop.journal)])
    read, write = answers(run(graph, {"messages": "Go."}))
    assert (read.status, write.status, amounts(shop)) == ("success", "error", [])
    assert "No task is current" in write.text


def test_a_stuck_task_runs_again_once_its_rows_are_put_right(shop, thread):
    wrong = [2]

    def worker(state):
        shop.refund(order := wrong.pop() if wrong else 1)
        shop.elsewhere(f"update orders set status = 'disputed' where id = {order} and id = 2")

    graph = task_workers(worker, world=shop.journal, atomic=False, checkpointer=InMemorySaver())
    (task,) = graph.invoke({"tasks": [refund_task(1)]}, thread)["tasks"]
    with pytest.raises(UndoConflict):
        shop.journal.undo(task["idempotency_key"])
    shop.elsewhere("update orders set status = 'paid'; delete from refunds")
    QueueControl(graph, thread).retry([task["id"]])
    assert (graph.invoke(None, thread)["tasks"][0]["status"], shop.refunds()) == ("done", [1])


def test_undos_that_cannot_succeed_do_not_wait_for_each_other(shop, monkeypatch):
    monkeypatch.setattr(recording, "WAIT_FOR_OTHER_TASKS", 3600)
    both = threading.Barrier(2, lambda: shop.elsewhere("update orders set note = 'theirs'"), 10)

    def worker(state):
        shop.write(f"update orders set note = '{state['current_task']}' where id = 1")
        both.wait()

    graph = task_workers(worker, world=shop.journal, concurrency=2, atomic=False)
    assert outcomes(graph.invoke({"tasks": ["a", "b"]})) == [("failed", 1)] * 2


@pytest.mark.parametrize("patience", [0, 10])
def test_an_undo_that_an_outage_prevents_is_made_later_or_reported(shop, monkeypatch, patience):
    monkeypatch.setattr(database, "OUTAGE_PATIENCE", patience)
    up_at = []

    @event.listens_for(shop.engine, "engine_connect")
    def refuse(_):
        if up_at and time.monotonic() < up_at[0]:
            raise OperationalError("", None, ConnectionError())

    def fail() -> None:
        """Fail."""
        shop.refund(1)
        up_at.append(time.monotonic() + 0.5)
        raise ZeroDivisionError

    inner = agent(by_turn(tool_call("fail")), [fail])
    with pytest.raises(ZeroDivisionError) as raised:
        with_verification(inner, world=shop.journal, on_failure="undo").invoke({"messages": "Go."})
    up_at.clear()
    advice = [note for note in raised.value.__notes__ if "journal.undo(" in note]
    assert (shop.refunds(), len(advice)) == (([], 0) if patience else ([1], 1))
    for note in advice:
        shop.journal.undo(note.split("'")[-2])
    assert shop.refunds() == []


def test_a_full_pool_makes_the_journal_wait(make_shop):
    shop = make_shop(pool_size=1, max_overflow=0, pool_timeout=0.02)
    shop.write("update orders set views = 1", scope="a")
    threading.Timer(0.2, shop.engine.connect().close).start()
    shop.journal.undo("a")
    assert shop.read("select sum(views) from orders") == [(0,)]


@on_postgres
def test_the_right_to_delete_is_enough_to_undo_an_insert(shop):
    app = as_role(shop, "grant select, insert, delete on refunds to app")
    app.write("insert into refunds (id) values (1)", scope="a")
    app.journal.undo("a")
    assert amounts(shop) == []


@on_sqlite
@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("migration", ["drop table t0", "alter table t0 rename to u"])
def test_another_program_may_drop_or_rename_a_table(make_shop, count, migration):
    shop = make_shop(SHOP + "".join(f"create table t{n} (x);" for n in range(count)))
    shop.write(refund(1), scope="a")
    shop.elsewhere(migration)
    shop.write(refund(2), scope="a")
    shop.journal.undo("a")
    assert amounts(shop) == []
