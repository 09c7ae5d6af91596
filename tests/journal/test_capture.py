"""A scope sees exactly its own writes, however they are made."""

import asyncio
import sqlite3
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from copilot_tools import SetupError, task_workers
from copilot_tools.journal import Journal, Refused
from copilot_tools.testing import ScriptedModel, tool_call
from copilot_tools.verify import ABSENT, Change
from tests.helpers import answers, by_turn
from tests.journal.shop import (
    SHOP,
    on_postgres,
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_statements,
    refund_task,
)

NOTE = "update orders set note = 'a' where id = {}".format


def noted(*orders):
    return {("update", "orders", order, "note") for order in orders}


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    note: Mapped[str]


def test_changes_are_net_and_leave_out_what_others_wrote(shop):
    with shop.journal.scope("a"):
        shop.write("update orders set status = 'held' where id = 1")
        shop.elsewhere("update orders set views = 7")
        shop.write("update orders set status = 'sent' where id = 1", NOTE(2))
        shop.write("update orders set note = null where id = 2", "delete from orders where id = 3")
        shop.write("insert into orders (id) values (8)", "delete from orders where id = 8")
    shop.write(NOTE(4))
    gone = {"id": 3, "status": "paid", "refunded": 0, "views": 7, "note": None}
    assert shop.journal.changes("a") == [
        Change(("orders", 1, "status"), "update", "paid", "sent"),
        Change(("orders", 3), "delete", gone, ABSENT),
    ]


def test_a_scope_includes_those_inside_it_and_any_text_is_a_name(shop):
    names = ["a/b", "a", "#x' %s \\ é\n", "b"]
    with shop.journal.scope(names[0]), shop.journal.scope(names[1]):
        shop.write(NOTE(1), scope=names[2])
        shop.write(NOTE(2))
    shop.write(NOTE(3), scope="a")
    assert list(map(shop.seen, names)) == [noted(1, 2), noted(1, 2, 3), noted(1), set()]


def test_threads_keep_their_scopes_apart(shop):
    def work(n):
        shop.write(f"insert into orders (id) values ({n})", scope=str(n))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(10, 50)))
    assert all(shop.seen(str(n)) == {("insert", "orders", n)} for n in range(10, 50))


def test_one_transaction_can_cross_scopes(shop):
    with shop.engine.connect() as connection:
        connection.execute(text(NOTE(1)))
        with shop.journal.scope("a"):
            savepoint = connection.begin_nested()
            connection.execute(text(NOTE(2)))
        with shop.journal.scope("b"):
            connection.execute(text(NOTE(4)))
            savepoint.rollback()
            connection.execute(text(NOTE(3)))
        connection.execute(text(NOTE(2)))
        connection.commit()
    assert (shop.seen("a"), shop.seen("b")) == (set(), noted(3))


def test_the_orm_and_a_copy_of_the_engine_are_seen(shop):
    with shop.journal.scope("a"):
        with Session(shop.engine) as session:
            session.get(Order, 1).note = "a"
            session.add_all([Order(id=n, note="new") for n in (7, 8)])
            session.commit()
        with shop.engine.execution_options(isolation_level="SERIALIZABLE").begin() as connection:
            connection.connection.cursor().execute(NOTE(2))
    assert shop.seen("a") == noted(1, 2) | {("insert", "orders", n) for n in (7, 8)}


def test_a_connection_that_is_handed_to_a_plain_thread_stays_in_its_scope(shop):
    with shop.journal.scope("a"), shop.engine.begin() as connection:
        thread = threading.Thread(target=connection.execute, args=[text(NOTE(1))])
        thread.start()
        thread.join()
    assert shop.seen("a") == noted(1)


def test_two_databases_do_not_mix(make_shop, tmp_path):
    one = make_shop()
    other = type(one)(f"sqlite:///{tmp_path}/other.db", SHOP)
    with one.journal.scope("a"):
        other.write(NOTE(1))
        with other.journal.scope("b"):
            one.write(NOTE(2))
            other.write(NOTE(3))
    assert (one.seen("a"), other.seen("a"), other.seen("b")) == (noted(2), set(), noted(3))


def async_engine(shop, driver):
    base = "sqlite+aiosqlite" if shop.is_sqlite else f"postgresql+{driver}"
    return create_async_engine(base + shop.url[shop.url.index(":") :])


@pytest.mark.parametrize(
    ("url", "driver"),
    [("sqlite", ""), ("postgres", "psycopg"), ("postgres", "asyncpg")],
    indirect=["url"],
)
def test_async_engines(shop, driver):
    engine = async_engine(shop, driver)
    journal = Journal(engine)
    journal.install()

    async def refund(state):
        order, attempt = order_and_attempt(state)
        async with engine.begin() as connection:
            for statement in refund_statements(order, 10 if attempt or order > 1 else 99):
                await connection.execute(text(statement))

    async def main():
        with journal.scope("a"):
            async with AsyncSession(engine) as session:
                (await session.get(Order, 4)).note = "a"
                await session.commit()
            with pytest.raises(Refused, match="DROP"):
                async with engine.begin() as connection:
                    await connection.execute(text("drop table refunds"))
        assert [change.after for change in journal.changes("a")] == ["a"]
        journal.undo("a")
        workers = task_workers(refund, repeatable=True, concurrency=3, world=journal)
        state = await workers.ainvoke({"tasks": [refund_task(n) for n in (1, 2, 3)]})
        await engine.dispose()
        return state

    assert outcomes(asyncio.run(main())) == [("done", 1), ("done", 0), ("done", 0)]
    assert shop.refunds() == [1, 2, 3] and journal.snapshot() == shop.snapshot()
    with pytest.raises(SetupError, match="sync engine"):
        journal.connect()


@on_postgres
def test_psycopg2(shop):
    engine = create_engine(shop.url.replace("psycopg", "psycopg2"))
    journal, before = Journal(engine), shop.snapshot()
    with journal.scope("a"), engine.begin() as connection:
        connection.execute(text("update orders set note = '100%' where id = 1"))
        connection.execute(text("delete from orders where id = 2"))
    assert len(journal.changes("a")) == 2
    journal.undo("a")
    with journal.scope("b"), pytest.raises(Refused), engine.begin() as connection:
        connection.execute(text("select * into copied from orders"))
    assert shop.snapshot() == before
    engine.dispose()


def test_a_tool_is_given_its_own_last_generated_key(shop):
    last = "last_insert_rowid()" if shop.is_sqlite else "lastval()"
    shop.write(*["insert into refunds (order_id) values (1)"] * 5)
    update = f"update orders set views = {last} where id = 1"
    shop.write("insert into refunds (order_id) values (1)", update, scope="a")
    assert shop.read("select views from orders where id = 1") == [(6,)]


@on_postgres
def test_locks_are_not_taken_for_ddl(shop):
    shop.journal.uninstall()
    shop.journal.install()  # so that this connection has DDL in its counters
    shop.write(
        "set transaction isolation level serializable", "select * from refunds", NOTE(1), scope="a"
    )
    shop.write("lock table orders", NOTE(2), scope="a")
    assert shop.seen("a") == noted(1, 2)


def test_the_threads_of_a_tool_node_are_seen(shop):
    @tool
    def annotate(order: int) -> str:
        """Put a note on an order."""
        shop.write(NOTE(order))
        return threading.current_thread().name

    calls = [tool_call("annotate", order=n) for n in (1, 2, 3)]
    with shop.journal.scope("a"):
        state = create_agent(ScriptedModel(script=[calls, "Done."]), [annotate]).invoke(
            {"messages": "Go."}
        )
    assert "MainThread" not in [answer.text for answer in answers(state)]
    assert shop.seen("a") == noted(1, 2, 3)


def test_langchains_sql_toolkit_is_seen_and_hears_of_a_refusal(shop, run):
    with warnings.catch_warnings(action="ignore"):
        from langchain_community.agent_toolkits import SQLDatabaseToolkit
        from langchain_community.utilities import SQLDatabase

    queries = ["drop table refunds", *refund_statements(1)]
    heard = []

    def script(messages):
        heard[:] = [message.text for message in messages if message.type == "tool"]
        return by_turn(*(tool_call("sql_db_query", query=q) for q in queries), "Done.")(messages)

    model = ScriptedModel(script=script)
    tools = SQLDatabaseToolkit(db=SQLDatabase(shop.engine), llm=model).get_tools()
    workers = task_workers(create_agent(model, tools), world=shop.journal)
    assert outcomes(run(workers, {"tasks": [refund_task(1)]})) == [("done", 0)]
    assert shop.refunds() == [1] and "refuses DROP" in heard[0]


def test_a_plain_connection_is_seen(shop):
    mark = "?" if shop.is_sqlite else "%s"
    with shop.journal.scope("a"):
        with closing(shop.journal.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(f"update orders set note = {mark} where id = 1", ["a"])
            connection.commit()
            cursor.executemany(f"update orders set note = 'a' where id = {mark}", [[2]])
            cursor.connection.commit()
            cursor.execute(NOTE(4))
            connection.rollback()
            with pytest.raises(Refused, match="ALTER"):
                cursor.execute("alter table orders add column x integer")
            assert list(connection.execute("select count(*) from orders")) == [(4,)]
        with closing(shop.journal.connect()) as connection, connection:
            connection.execute(NOTE(3))
    assert shop.seen("a") == noted(1, 2, 3)


@on_sqlite
def test_a_plain_connections_settings_stay_out_of_the_pool(shop):
    with shop.journal.scope("a"), closing(shop.journal.connect()) as connection:
        connection.row_factory = lambda _, row: {"first": row[0]}
        connection.executescript(f"{NOTE(1)}; {NOTE(2)};")
        connection.execute(NOTE(3))
        connection.commit()
        assert connection.execute("select 1").fetchone() == {"first": 1}
        with pytest.raises(Refused, match="DROP"):
            connection.executescript(f"{NOTE(4)}; drop table refunds")
    assert shop.seen("a") == noted(1, 2, 3) and shop.read("select 1") == [(1,)]


@on_postgres
def test_psycopgs_own_transaction_blocks_and_copy_are_seen(shop):
    with shop.journal.scope("a"), closing(shop.journal.connect()) as connection:
        with connection.transaction():
            connection.execute(NOTE(1))
        with connection.transaction(), connection.cursor().copy("copy orders (id) from stdin") as c:
            c.write_row([9])
    assert shop.seen("a") == noted(1) | {("insert", "orders", 9)}


@on_postgres
def test_a_tool_can_choose_its_isolation_level_and_time_zone(make_shop):
    shop = make_shop("create table t (id integer primary key, at timestamptz, x float8, n numeric)")
    with shop.journal.scope("a"):
        shop.write(
            "set transaction isolation level serializable",
            "set local timezone = 'Asia/Kolkata'; set local extra_float_digits = -5",
            "set local intervalstyle = 'sql_standard'",
            "insert into t values (1, '2024-03-01 05:30', 0.1::float8 + 0.2, 1.10)",
        )
        shop.write("update t set n = 2.50")
    (change,) = shop.journal.changes("a")
    assert change.after == shop.snapshot()["t"][1] and change.after["n"] == Decimal("2.50")
    shop.journal.undo("a")
    assert shop.snapshot() == {"t": {}}


@on_postgres
def test_partitions_schemas_identities_and_unusual_types(make_shop):
    shop = make_shop("""
        create schema "a b"; create type mood as enum ('ok', 'sad');
        create table "a b".t (id bigint generated always as identity primary key, m mood,
          tags text[], r int4range, ip inet, i interval, c char(3), b boolean, p point, u uuid);
        insert into "a b".t (m, tags, r, ip, i, c, b, p, u) values ('ok', '{a,"b,\\"",NULL}',
          '[1,5)', '10.0.0.1', '1 mon -2 days', 'a', true, '(1,2)', gen_random_uuid());
        create table p (id integer primary key, n integer) partition by range (id);
        create table low partition of p for values from (0) to (10);
        create table swap (id integer primary key deferrable, name text);
        insert into p values (1, 1); insert into swap values (1, 'a'), (2, 'b');""")
    shop.elsewhere(
        "create table high (n integer, id integer not null);"
        "alter table p attach partition high for values from (10) to (20)"
    )
    before = shop.snapshot()
    shop.write(
        'delete from "a b".t', "update p set id = 11", "update swap set id = 3 - id", scope="a"
    )
    assert shop.journal.changes("a")[0].before == before["a b.t"][1]
    assert shop.seen("a") == {
        *[("delete", "a b.t", 1), ("delete", "p", 1), ("insert", "p", 11)],
        *[("update", "swap", 1, "name"), ("update", "swap", 2, "name")],
    }
    shop.journal.undo("a")
    assert shop.snapshot() == before


@on_sqlite
def test_attached_databases_wide_tables_and_an_engine_that_begins_by_itself(url, tmp_path):
    engine = create_engine(url, connect_args={"isolation_level": None})
    event.listen(engine, "connect", lambda c, _: c.execute("attach ? as more", [f"{tmp_path}/b"]))
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("begin"))
    with engine.begin() as connection:
        columns = ", ".join(f"c{n}" for n in range(1500))
        connection.exec_driver_sql(f"create table more.wide (id integer primary key, {columns})")
    journal = Journal(engine)
    journal.install()
    with journal.scope("a"):
        with pytest.raises(IntegrityError), engine.begin() as connection:
            connection.exec_driver_sql("insert into wide (id) values (1), (1)")
        with engine.begin() as connection:
            connection.exec_driver_sql("insert into wide (id, c1499) values (1, 'x')")
    (change,) = journal.changes("a")
    assert change.path == ("more.wide", 1) and change.after["c1499"] == "x"
    journal.undo("a")
    with closing(sqlite3.connect(tmp_path / "b")) as plain:
        assert plain.execute("select count(*) from wide").fetchone() == (0,)
