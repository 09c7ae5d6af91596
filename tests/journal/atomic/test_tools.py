"""Tools stay as they are, and all that they write in one attempt is one transaction."""

import asyncio
import sqlite3
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from sqlalchemy import StaticPool, create_engine, event, select, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from copilot_tools import Refused, SetupError, Task, task_workers
from copilot_tools.journal import Journal
from copilot_tools.journal.atomic import turns
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Forbid
from tests.journal.atomic.jobs import STOCK, THREAD, accepted, clerk, seen_elsewhere, work, workers
from tests.journal.shop import (
    SHOP,
    on_postgres,
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_task,
)
from tests.journal.test_capture import NOTE, Order, async_engine

NOTED = "select id from orders where note = 'a' order by id"


def by_core(shop, order):
    shop.write(NOTE(order))


def by_the_orm(shop, order):
    with Session(shop.engine) as session:
        session.get(Order, order).note = "a"
        session.commit()


def by_a_copy_of_the_engine(shop, order):
    with shop.engine.execution_options(logging_token="copy").begin() as connection:
        query = select(Order.id).where(Order.id == order).execution_options(stream_results=True)
        for (found,) in connection.execute(query):
            connection.execute(text(NOTE(found)))


def by_journal_connect(shop, order):
    with closing(shop.journal.connect()) as connection:
        connection.execute(NOTE(order))
        connection.commit()


def by_raw_connection(shop, order):
    with closing(shop.engine.raw_connection()) as connection:
        connection.cursor().execute(NOTE(order))
        connection.commit()


def by_the_drivers_own_commit(shop, order):
    with shop.engine.connect() as connection:
        driver = connection.connection.driver_connection
        driver.cursor().execute(NOTE(order))
        driver.commit()


def by_a_thread(shop, order):
    thread = threading.Thread(target=by_core, args=[shop, order])
    thread.start()
    thread.join()


def by_an_older_pool_of_threads(shop, order):
    shop.threads.submit(by_core, shop, order).result()


def by_an_older_connection(shop, order):
    shop.connection.execute(text(NOTE(order)))
    shop.connection.commit()


def by_an_older_cursor(shop, order):
    shop.cursor.execute(NOTE(order))
    shop.cursor.connection.commit()


def by_a_session_that_stays_open(shop, order):
    shop.session.get(Order, order).note = "a"
    shop.session.commit()
    assert shop.session.get(Order, order).note == "a"


def by_a_second_engine(shop, order):
    engine = create_engine(shop.url)
    Journal(engine)
    with engine.begin() as connection:
        connection.execute(text(NOTE(order)))
    engine.dispose()


WAYS = [value for name, value in dict(globals()).items() if name.startswith("by_")]


@pytest.fixture
def older(shop):
    """Connections and threads from before any attempt."""
    with (
        ThreadPoolExecutor(1) as shop.threads,
        shop.engine.connect() as shop.connection,
        Session(shop.engine) as shop.session,
        closing(shop.journal.connect()) as plain,
    ):
        shop.threads.submit(int).result()
        shop.cursor = plain.cursor()
        yield


@pytest.mark.parametrize("write", WAYS)
def test_nobody_else_sees_a_row_until_its_attempt_has_passed(shop, older, write):
    seen = []

    def worker(state):
        for order in (1, 2 if order_and_attempt(state)[1] else 4):
            write(shop, order)
        seen.append((shop.read(NOTED), seen_elsewhere(shop, NOTED)))

    task = Task("Note", data=1, changes={"orders": {1: {"note": "a"}, 2: {"note": "a"}}})
    assert outcomes(work(shop, worker, task, repeatable=True)) == [("done", 1)]
    assert seen == [([(1,), (4,)], []), ([(1,), (2,)], [])]
    assert seen_elsewhere(shop, NOTED) == [(1,), (2,)]
    write(shop, 3)  # and outside an attempt, all is as it was
    assert seen_elsewhere(shop, NOTED) == [(1,), (2,), (3,)]


@pytest.mark.parametrize(
    ("write", "atomic"),
    [(way, True) for way in WAYS]
    + [(way, False) for way in WAYS if way is not by_the_drivers_own_commit],
)
def test_no_way_of_writing_gets_past_a_rule(shop, older, write, atomic, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)

    def worker(state):
        with suppress(Refused):
            write(shop, 1)

    state = work(shop, worker, "Note", rules=[Forbid("orders")], atomic=atomic)
    assert (outcomes(state), seen_elsewhere(shop, NOTED)) == ([("failed", 1)], [])


def test_a_tools_rollback_or_error_takes_back_only_its_own_transaction(shop):
    def worker(state):
        shop.write(NOTE(1))
        with pytest.raises(IntegrityError):
            shop.write(NOTE(2), "insert into orders (id) values (1)")
        with pytest.raises(DBAPIError):
            shop.read("select nothing from nowhere")
        with shop.engine.connect() as connection:
            connection.execute(text(NOTE(2)))  # and never commits
        with shop.engine.begin() as connection:
            with connection.begin_nested() as savepoint:
                connection.execute(text(NOTE(2)))
                savepoint.rollback()
            connection.execute(text(NOTE(3)))

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (3,)]


def test_a_refusal_leaves_the_earlier_transactions_in_place(shop):
    def worker(state):
        shop.write(NOTE(1))
        with pytest.raises(Refused, match="forbidden"):
            shop.write(NOTE(2), "delete from orders where id = 4")
        shop.write(NOTE(3))

    accepted(shop, worker, rules=[Allow("orders.*.note"), Forbid("orders", ops="delete")])
    assert shop.read(NOTED) == [(1,), (3,)]


def test_parallel_calls_take_turns(make_shop, run):
    shop = make_shop(SHOP + STOCK)

    def add() -> None:
        """Add one."""
        with shop.engine.begin() as connection:
            count = connection.scalar(text("select n from stock"))
            time.sleep(0.02)
            connection.execute(text("update stock set n = :n"), {"n": count + 1})

    task = Task("Add", changes={"stock": {1: {"n": 6}}})
    graph = workers(shop, clerk([add], [tool_call("add") for _ in range(6)]))
    assert outcomes(run(graph, {"tasks": [task]}, THREAD)) == [("done", 0)]


def test_a_tool_may_read_on_a_second_connection_and_write_while_it_reads(shop):
    def worker(state):
        with shop.engine.connect() as reading:
            for (order,) in reading.execute(text("select id from orders where id < 3")):
                with shop.engine.begin() as writing:
                    writing.execute(text(NOTE(order)))
                    assert len(shop.read("select id from orders")) == 4
                    with pytest.raises(Refused, match="second connection"):
                        shop.write(NOTE(4))

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (2,)]


def test_a_connection_that_has_only_read_does_not_hold_up_the_tools_threads(shop, monkeypatch):
    monkeypatch.setattr(turns, "IDLE", 0.05)

    def worker(state):
        with shop.engine.connect() as connection, ThreadPoolExecutor(3) as threads:
            orders = connection.scalars(text("select id from orders")).all()
            list(threads.map(lambda order: shop.write(NOTE(order)), orders))

    accepted(shop, worker)
    assert len(shop.read(NOTED)) == 4


def test_the_check_reads_the_attempts_writes_and_nobody_else_does(shop):
    seen = []

    def check(task):
        changes = shop.journal.changes(task["idempotency_key"])
        seen.append((shop.read(NOTED), len(changes), seen_elsewhere(shop, NOTED)))
        return False

    state = work(shop, lambda _: shop.write(NOTE(1)), "Note", check=check)
    assert (outcomes(state), seen, shop.read(NOTED)) == ([("failed", 1)], [([(1,)], 1, [])], [])


@pytest.mark.parametrize(
    ("url", "driver"),
    [("sqlite", ""), ("postgres", "psycopg"), ("postgres", "asyncpg")],
    indirect=["url"],
)
@pytest.mark.parametrize("is_async_run", [True, False])
def test_async_tools_that_run_side_by_side(shop, driver, is_async_run):
    engine = async_engine(shop, driver)
    seen = []

    async def note(order):
        async with AsyncSession(engine) as session:
            (await session.get(Order, order)).note = "a"
            await asyncio.sleep(0.01)
            await session.commit()

    async def worker(state):
        first, attempt = order_and_attempt(state)
        await asyncio.gather(note(first), note(first + 1))
        async with engine.connect() as connection:
            rows = await connection.stream(text(NOTED))
            assert (first,) in [tuple(row) async for row in rows]
        seen.append((first,) in seen_elsewhere(shop, NOTED))
        return bool(attempt)

    changes = {n: {"orders": {n: {"note": "a"}, n + 1: {"note": "a"}}} for n in (1, 3)}
    job = {"tasks": [Task("Note", data=n, changes=changes[n]) for n in changes]}
    graph = task_workers(worker, world=Journal(engine), concurrency=2, repeatable=True)
    state = asyncio.run(graph.ainvoke(job)) if is_async_run else graph.invoke(job)
    assert (outcomes(state), seen) == ([("done", 1)] * 2, [False] * 4)
    assert len(shop.read(NOTED)) == 4


@on_postgres
def test_psycopg2_and_its_helpers(shop):
    from psycopg2.extras import execute_values

    engine = create_engine(shop.url.replace("psycopg", "psycopg2"))
    shop.journal = Journal(engine)

    def worker(state):
        with engine.begin() as connection:
            connection.execute(text(NOTE(1)))
        with closing(engine.raw_connection()) as raw:
            execute_values(raw.cursor(), "insert into orders (id, note) values %s", [(7, "a")])
            raw.commit()
        assert not seen_elsewhere(shop, NOTED)

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (7,)]
    engine.dispose()


@on_postgres
def test_psycopgs_blocks_and_copy(shop):
    def worker(state):
        with shop.journal.connect() as connection:
            with connection.transaction():
                connection.execute(NOTE(1))
            with suppress(ZeroDivisionError), connection.transaction():
                connection.execute(NOTE(2))
                raise ZeroDivisionError
            with connection.cursor().copy("copy orders (id, note) from stdin") as copy:
                copy.write_row([9, "a"])
        assert not seen_elsewhere(shop, NOTED)

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (9,)]


@on_postgres
def test_what_a_commit_ends_is_ended_although_it_is_a_savepoint(make_shop):
    shop = make_shop(f"""{SHOP}
        create table lines (id int primary key, o int references orders initially deferred)""")
    settings = "select current_setting('app.shop', true), current_setting('search_path')"

    def worker(state):
        for order in (1, 2):
            with shop.engine.begin() as connection:
                connection.execute(text("set local search_path = public, other"))
                connection.execute(
                    text("select set_config(:k, :v, true)"), {"k": "app.shop", "v": "n"}
                )
                connection.execute(text("create temp table scratch (n int) on commit drop"))
                connection.execute(text(f"insert into lines values ({order}, {order + 10})"))
                connection.execute(text(f"insert into orders (id) values ({order + 10})"))
            assert shop.read(settings) == [("", '"$user", public')]
            with pytest.raises(IntegrityError):
                shop.write("insert into lines values (9, 99)")

    accepted(shop, worker)
    assert shop.read("select id from lines order by 1") == [(1,), (2,)]


@on_postgres
def test_the_first_write_chooses_the_isolation_level(shop):
    strict = shop.engine.execution_options(isolation_level="SERIALIZABLE")

    def worker(state):
        shop.read("select 1")
        for order in (1, 2):
            with strict.begin() as connection:
                assert connection.scalar(text("show transaction_isolation")) == "serializable"
                connection.execute(text(NOTE(order)))
        with pytest.raises(Refused, match="isolation level"):
            shop.write("set transaction isolation level repeatable read")

    accepted(shop, worker)
    assert len(shop.read(NOTED)) == 2


@on_postgres
def test_ddl_inside_a_function_is_refused_in_a_savepoint_too(make_shop):
    make = "create function made() returns int language sql as ''select 1''"
    shop = make_shop(f"""{SHOP} create function make() returns void language plpgsql
        as $$ begin execute '{make}'; end $$""")

    def worker(state):
        shop.write(NOTE(1))
        with pytest.raises(Refused, match="DDL"):
            shop.write("select make()")
        shop.write(NOTE(2))

    accepted(shop, worker)
    assert not shop.read("select 1 from pg_proc where proname = 'made'")


@on_sqlite
def test_sqlites_own_ways_to_begin_and_commit(make_shop):
    shop = make_shop(connect_args={"isolation_level": None})

    def worker(state):
        with shop.engine.connect() as connection:
            connection.execute(text(NOTE(1)))  # in autocommit mode
        event.listen(shop.engine, "begin", lambda c: c.exec_driver_sql("begin immediate"))
        with suppress(ZeroDivisionError), shop.engine.begin() as connection:
            connection.execute(text(NOTE(4)))
            raise ZeroDivisionError
        with closing(shop.engine.raw_connection()) as raw:
            raw.executescript(f"{NOTE(2)}; begin; {NOTE(4)}; rollback; begin; {NOTE(3)}; commit")
        with closing(shop.journal.connect()) as plain:
            plain.row_factory = sqlite3.Row
            assert plain.execute(NOTED).fetchone()["id"] == 1
        assert not seen_elsewhere(shop, NOTED)

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (2,), (3,)]


@on_sqlite
def test_an_older_connection_in_autocommit_mode_loses_no_write(shop):
    with closing(shop.journal.connect()) as connection:
        connection.isolation_level = None
        accepted(shop, lambda _: connection.execute(NOTE(1)) and None)
    assert shop.read(NOTED) == [(1,)]


@on_sqlite
def test_an_error_that_rolls_everything_back_fails_the_attempt(shop):
    def worker(state):
        shop.refund(1)
        with suppress(Exception):
            shop.write("insert or rollback into orders (id) values (1)")

    (task,) = work(shop, worker, "Refund", check=lambda _: True)["tasks"]
    assert (task["status"], shop.refunds()) == ("failed", [])
    assert "rolled its transaction back" in task["result"]


@on_sqlite
def test_a_deferred_key_that_is_broken_fails_the_attempt_and_not_the_run(make_shop):
    shop = make_shop(f"{SHOP} create table t (o references orders deferrable initially deferred)")

    def worker(state):
        shop.write(f"insert into t values ({state['current_task']})")

    state = work(shop, worker, "99", "1", check=lambda _: True)
    assert outcomes(state) == [("failed", 1), ("done", 0)]
    assert "FOREIGN KEY" in state["tasks"][0]["result"] and shop.read("select o from t") == [(1,)]


@on_sqlite
def test_a_large_write_does_not_shut_readers_out(shop):
    def worker(state):
        shop.write("update orders set note = hex(randomblob(2000000))")
        assert seen_elsewhere(shop, "select count(note) from orders") == [(0,)]

    accepted(shop, worker)


def test_a_database_in_memory():
    engine = create_engine(
        "sqlite://", poolclass=StaticPool, connect_args={"check_same_thread": False}
    )
    with engine.begin() as connection:
        connection.execute(text("create table notes (id integer primary key)"))
    journal = Journal(engine)
    journal.install()

    def worker(state):
        with engine.begin() as connection:
            connection.execute(text(f"insert into notes values ({order_and_attempt(state)[1]})"))

    task = Task("Note", data=0, changes={"notes": {1: {"id": 1}}})
    state = task_workers(worker, world=journal, repeatable=True).invoke({"tasks": [task]})
    assert outcomes(state) == [("done", 1)] and list(journal.snapshot()["notes"]) == [1]


def test_a_thread_that_outlives_its_attempt_cannot_write(shop, atomic):
    go, errors = threading.Event(), []

    def late():
        go.wait(10)
        with pytest.raises(Refused, match="has ended") as error:
            shop.write(NOTE(1))
        errors.append(error)

    threads = [threading.Thread(target=late)]
    accepted(shop, lambda _: threads[0].start(), atomic=atomic)
    go.set()
    threads[0].join()
    assert errors and not shop.read(NOTED)


def test_a_pool_of_threads_that_a_tool_starts_serves_others_afterwards(shop):
    with ThreadPoolExecutor(1) as threads:
        accepted(shop, lambda _: threads.submit(shop.write, NOTE(1)).result())
        threads.submit(shop.write, NOTE(2)).result()
    assert len(shop.read(NOTED)) == 2


def test_a_pool_of_threads_as_the_executor(shop):
    with ThreadPoolExecutor(2) as executor:
        state = work(shop, lambda _: shop.refund(2), refund_task(1), executor=executor)
    assert (outcomes(state), shop.refunds()) == ([("failed", 1)], [])


@on_sqlite
def test_what_cannot_be_one_transaction_is_refused_before_any_work(shop):
    with ProcessPoolExecutor(1) as executor, pytest.raises(SetupError, match="atomic=False"):
        workers(shop, print, executor=executor)
    with pytest.raises(TypeError, match="True or False"):
        workers(shop, print, atomic="no")
    refusal = pytest.raises(SetupError, match="a file of its own")
    with SqliteSaver.from_conn_string(shop.address) as saver, refusal:
        work(shop, clerk([]), checkpointer=saver)


TENANTS = "create schema a; create table a.t (n int); create schema b; create table b.t (n int);"


def tenants(shop):
    return [[n for (n,) in shop.read(f"select n from {name}.t order by n")] for name in "ab"]


@on_postgres
def test_each_connection_keeps_its_own_settings(make_shop):
    shop = make_shop(TENANTS)

    def worker(state):
        with shop.engine.connect() as one, shop.engine.connect() as other:
            for connection, name in [(one, "a"), (other, "b")]:
                connection.execute(text(f"set search_path = {name}"))
                connection.commit()
            for number, connection in enumerate([one, other, one]):
                connection.execute(text(f"insert into t values ({number})"))
                connection.commit()
        assert shop.read("show search_path") == [('"$user", public',)]

    accepted(shop, worker)
    assert tenants(shop) == [[0, 2], [1]]


@on_postgres
def test_a_checkout_listener_runs_for_each_connection_of_a_tool(make_shop, atomic):
    shop = make_shop(TENANTS)
    tenant = ContextVar("tenant", default="public")
    shop.engine.dispose()
    event.listen(shop.engine, "connect", lambda _, record: record.info.update(made=True))

    @event.listens_for(shop.engine, "checkout")
    def choose(connection, record, _):
        assert record.info["made"]
        connection.cursor().execute(f"set search_path = {tenant.get()}")

    def worker(state):
        for number, name in enumerate("aba"):
            tenant.set(name)
            shop.write(f"insert into t values ({number})")

    accepted(shop, worker, atomic=atomic)
    assert tenants(shop) == [[0, 2], [1]]


@on_postgres
def test_a_table_that_each_commit_empties(shop):
    make = "create temp table if not exists staged (n int) on commit delete rows"
    add = "update orders set views = views + (select count(*) from staged) where id = 1"
    accepted(
        shop,
        lambda _: [shop.write(make, "insert into staged values (1)", add) for _ in "ab"] and None,
    )
    assert shop.read("select sum(views) from orders") == [(2,)]


def test_autocommit_and_the_drivers_own_block(shop):
    def worker(state):
        with shop.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text(NOTE(1)))
        with closing(shop.engine.raw_connection()) as raw, raw.driver_connection as driver:
            driver.execute(NOTE(2))
        assert not seen_elsewhere(shop, NOTED)

    accepted(shop, worker)
    assert shop.read(NOTED) == [(1,), (2,)]
