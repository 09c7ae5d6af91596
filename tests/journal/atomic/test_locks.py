"""Attempts wait for each other without failing, and a timeout ends their locks."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest
from sqlalchemy import text

from copilot_tools import (
    Refused,
    Task,
    effect,
    task_workers,
)
from copilot_tools.journal import Journal
from copilot_tools.journal.atomic import hold_limit
from copilot_tools.verify import Allow
from tests.journal.atomic.jobs import (
    ADD,
    COUNTER,
    STOCK,
    clerk,
    stock,
    work,
)
from tests.journal.shop import (
    SHOP,
    on_postgres,
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_task,
)
from tests.journal.test_capture import async_engine
from tests.journal.test_rules import sql, sql_tool


def test_time_in_the_queue_for_a_lock_is_no_time_of_holding_it(make_shop, monkeypatch):
    monkeypatch.setattr(hold_limit, "LONGEST_HOLD", 1.2)
    shop = make_shop(SHOP + STOCK)

    def worker(state):
        shop.write(ADD)
        time.sleep(0.4)

    state = work(shop, worker, *"abcdefg", rules=COUNTER, concurrency=7)
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 7, 7)


@on_postgres
def test_nor_is_it_if_the_lock_comes_while_the_wait_is_looked_into(make_shop, url, monkeypatch):
    waits = hold_limit.AttemptConnection.waits_for_another_attempt

    def slowly(connection):
        time.sleep(0.3)
        return waits(connection)

    monkeypatch.setattr(hold_limit.AttemptConnection, "waits_for_another_attempt", slowly)
    test_time_in_the_queue_for_a_lock_is_no_time_of_holding_it(make_shop, monkeypatch)


def slow_query(shop):
    if not shop.is_sqlite:
        return "select pg_sleep(60)"
    return "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


def test_a_query_that_times_out_is_stopped(shop, atomic):
    def worker(state):
        order, attempt = order_and_attempt(state)
        shop.write(ADD, *[slow_query(shop)] * (order == 1 and not attempt))

    tasks = [Task("Add", data=n) for n in (1, 2)]
    state = work(shop, worker, *tasks, rules=COUNTER, timeout=0.7, repeatable=True, atomic=atomic)
    assert (outcomes(state), stock(shop)) == ([("done", 1), ("done", 0)], 2)


@on_postgres
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_query_of_an_async_engine_that_times_out_is_stopped(shop, driver):
    engine = async_engine(shop, driver)

    async def worker(state):
        async with engine.begin() as connection:
            await connection.execute(text(ADD))
            if not order_and_attempt(state)[1]:
                await connection.execute(text(slow_query(shop)))

    graph = task_workers(worker, world=Journal(engine), rules=COUNTER, timeout=0.7, repeatable=True)
    state = asyncio.run(graph.ainvoke({"tasks": [Task("Add", data=1)]}))
    assert (outcomes(state), stock(shop)) == ([("done", 1)], 1)


def test_waiting_for_another_attempt_is_no_timeout_and_no_failure(make_shop, url):
    impatient = {"connect_args": {"timeout": 0.01}}
    shop = make_shop(SHOP + STOCK, **(impatient if "sqlite" in url else {}))

    def worker(state):
        shop.write(ADD)
        time.sleep(0.35)

    state = work(shop, worker, *"abcdef", rules=COUNTER, concurrency=6, timeout=1.2)
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 6, 6)


@pytest.mark.parametrize("size", [1, 3])
def test_more_workers_than_connections(make_shop, size):
    shop = make_shop(SHOP + STOCK, pool_size=size, max_overflow=0, pool_timeout=0.05)

    def worker(state):
        shop.write(ADD)
        time.sleep(0.05)
        shop.write(ADD)

    state = work(shop, worker, *"abcdefgh", rules=COUNTER, concurrency=8)
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 8, 16)


def test_waiting_tools_do_not_use_up_the_event_loops_threads(shop):
    graph = task_workers(
        clerk([sql_tool(shop)], sql(ADD), sql(ADD)),
        world=shop.journal,
        rules=COUNTER,
        concurrency=14,
    )
    state = asyncio.run(graph.ainvoke({"tasks": list(map(str, range(14)))}))
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 14, 28)


def test_async_code_on_a_sync_engine_does_not_stop_the_loop_for_good(shop):
    async def worker(state):
        shop.write(ADD)
        await asyncio.sleep(0.05)

    graph = task_workers(worker, world=shop.journal, rules=COUNTER, concurrency=2, repeatable=True)
    state = asyncio.run(graph.ainvoke({"tasks": list("ab")}))
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 2, 2)


@on_postgres
@pytest.mark.parametrize("in_one_transaction", [True, False])
def test_a_deadlock_costs_no_attempt(shop, in_one_transaction):
    both, runs = threading.Barrier(2, timeout=10), []
    view = "update orders set views = views + 1 where id = {}".format

    def worker(state):
        order = order_and_attempt(state)[0]
        runs.append(order)
        with shop.engine.connect() as connection:
            connection.execute(text(view(order)))
            if not in_one_transaction:
                connection.commit()
            if len(runs) <= 2:
                both.wait()
            connection.execute(text(view(3 - order)))
            connection.commit()

    tasks = [Task("View", data=n) for n in (1, 2)]
    state = work(
        shop, worker, *tasks, rules=COUNTER, concurrency=2, repeatable=True, max_attempts=1
    )
    assert (outcomes(state), len(runs)) == ([("done", 0)] * 2, 3)
    assert shop.read("select views from orders where id < 3") == [(2,), (2,)]


@pytest.mark.parametrize("repeatable", [True, False])
def test_a_value_that_is_read_and_written_back_loses_no_other_tasks_addition(shop, repeatable):
    def worker(state):
        with shop.engine.begin() as connection:
            count = connection.scalar(text("select n from stock"))
            connection.execute(text("update stock set n = :n"), {"n": count + 1})
        time.sleep(0.03)

    state = work(shop, worker, *"abcdef", rules=COUNTER, concurrency=4, repeatable=repeatable)
    done = outcomes(state).count(("done", 0))
    assert stock(shop) == done and (done == 6 or not repeatable)


def test_adding_in_sql_after_a_read_is_no_conflict(shop):
    def worker(state):
        shop.write("select n from stock", ADD)
        time.sleep(0.03)

    state = work(shop, worker, *"abcdef", rules=COUNTER, concurrency=4)
    assert (outcomes(state), stock(shop)) == ([("done", 0)] * 6, 6)


@on_sqlite
def test_an_effect_that_writes_a_receipt_waits_for_the_file(make_shop):
    shop = make_shop(SHOP + STOCK, connect_args={"timeout": 0.01})

    @effect
    def pay() -> None:
        shop.write("insert into refunds (amount) values (1)")

    def worker(state):
        shop.write(ADD)
        pay()
        time.sleep(0.05)

    state = work(
        shop, worker, *"abcdef", effects=[pay], rules=[*COUNTER, Allow(pay)], concurrency=6
    )
    assert outcomes(state) == [("done", 0)] * 6 and len(shop.read("select id from refunds")) == 6


@on_postgres
def test_an_attempt_whose_connection_is_cut_is_not_done_with_half_of_its_writes(shop):
    def worker(state):
        shop.write(ADD)
        if not order_and_attempt(state)[1]:
            shop.elsewhere("""select pg_terminate_backend(pid, 5000) from pg_stat_activity
                where state = 'idle in transaction' and datname = current_database()""")
        for _ in range(2):
            try:
                return shop.write(ADD)
            except Exception:
                continue
        return None

    state = work(shop, worker, Task("Add", data=1), rules=COUNTER, repeatable=True)
    assert (outcomes(state), stock(shop)) == ([("done", 1)], 2)


def test_a_done_task_is_there_for_the_one_that_depends_on_it(shop):
    def worker(state):
        order = order_and_attempt(state)[0]
        assert shop.refunds() == list(range(1, order))
        shop.refund(order)

    tasks = refund_task(1, id="one"), refund_task(2, depends_on=["one"])
    assert outcomes(work(shop, worker, *tasks, concurrency=2)) == [("done", 0)] * 2


@pytest.mark.parametrize("reads", [["stock"], ["stock", "stock"], ["in_stock"]], ids=str)
@pytest.mark.parametrize("then", ["gives up", "writes again", "reads again"])
def test_a_stale_write_that_a_tool_swallows_is_not_taken_for_done(shop, reads, then):
    shop.elsewhere("create view in_stock as select n from stock")
    has_read, has_committed = threading.Event(), threading.Event()

    def write(count):
        with suppress(Refused):
            return shop.write(f"update stock set n = {count + 1}") or True

    def worker(state):
        if state["current_task"] == "first":
            has_read.wait(10)
            return shop.write(ADD)
        if state["current_task"] == "after it":
            return has_committed.set()
        ((count,),) = shop.read(f"select n from {reads[0]}")
        has_read.set()
        has_committed.wait(10)
        for table in reads[1:]:
            shop.read(f"select count(*) from {table}")
        if not write(count) and then != "gives up":
            write(stock(shop) if then == "reads again" else count)
        return None

    tasks = Task("slow"), Task("first", id="a"), Task("after it", depends_on=["a"])
    slow = work(shop, worker, *tasks, rules=COUNTER, concurrency=2)["tasks"][0]
    assert (slow["status"], stock(shop)) == (
        ("done", 2) if then == "reads again" else ("failed", 1)
    )


@on_postgres
def test_serializable_attempts_do_not_fail_each_other(make_shop):
    shop = make_shop(SHOP + STOCK, isolation_level="SERIALIZABLE")

    def worker(state):
        shop.write("select 1 from orders", "insert into refunds (amount) values (1)")
        time.sleep(0.02)

    assert (
        outcomes(work(shop, worker, *"abcdefgh", rules=COUNTER, concurrency=4)) == [("done", 0)] * 8
    )
