"""What the journal costs: a transaction, other writers, and a checked task as a database grows."""

import sqlite3
import tracemalloc
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory

import psycopg
from sqlalchemy import create_engine, event, text

from benchmarks.common import header, row, seconds
from copilot_tools import Task, get_current_task, task_workers
from copilot_tools.journal import Journal
from copilot_tools.verify import NewRecords
from tests.servers import Postgres, execute

TABLES = """
create table orders (id integer primary key, status text, total integer, views integer);
create table refunds (id {key} primary key, order_id integer, amount integer);
with recursive n(i) as (select 1 union all select i + 1 from n where i < {rows})
insert into orders select i, 'paid', 10, 0 from n;
insert into refunds (order_id, amount) select id, 1 from orders;
"""
VIEW = "update orders set views = views + 1 where id = 7"
REFUND = [
    text("update orders set status = 'refunded', views = views + 1 where id = :order"),
    text("insert into refunds (order_id, amount) values (:order, 10)"),
]
names, orders = count(), count(1)


@contextmanager
def shop(server, rows, durable=True) -> Iterator[tuple]:
    """An engine and an address. SQLite is in WAL mode, as a shared database should be."""
    with TemporaryDirectory(dir=".") as folder:
        if server:
            address = server.create_database(f"shop_{next(names)}")
            execute(address, TABLES.format(key="serial", rows=rows) + "analyze")
            address += "" if durable else "?options=-csynchronous_commit%3Doff"
            engine = create_engine(address.replace("postgresql", "postgresql+psycopg"))
        else:
            address = f"{folder}/shop.db"
            execute(address, "pragma journal_mode = wal;" + TABLES.format(key="integer", rows=rows))
            engine = create_engine(f"sqlite:///{address}")
            if not durable:
                event.listen(engine, "connect", lambda c, _: c.execute("pragma synchronous = off"))
        yield engine, address
        engine.dispose()


def installed(engine):
    journal = Journal(engine)
    journal.install()
    return journal


def refund(engine, order=7):
    with engine.begin() as connection:
        for statement in REFUND:
            connection.execute(statement, {"order": order})


def plain_write(connection):
    connection.execute(VIEW)
    connection.commit()


def compare(ours, bare, scope=nullcontext):
    """The median time of each, and of their ratio, over 41 turns of 50 calls."""
    times = []
    for _ in range(41):
        with scope():
            own = seconds(lambda: [ours() for _ in range(50)])
        times.append((own / 50, seconds(lambda: [bare() for _ in range(50)]) / 50))
    ratio = median(own / other for own, other in times)
    return f"{ratio:.2f}× of {median(other for _, other in times) * 1e6:.0f} µs"


def transactions(name, server, durable):
    with shop(server, 1000, durable) as (ours, here), shop(server, 1000, durable) as (bare, there):
        journal, connect = installed(ours), psycopg.connect if server else sqlite3.connect
        both = partial(refund, ours), partial(refund, bare)
        cells = [compare(*both, partial(journal.scope, "benchmark")), compare(*both)]
        with closing(connect(here)) as one, closing(connect(there)) as other:
            for connection in () if server or durable else (one, other):
                connection.execute("pragma synchronous = off")
            cells.append(compare(partial(plain_write, one), partial(plain_write, other)))
        row(name, "yes" if durable else "no", *cells)


def refund_task(order):
    changes = {
        "orders": {order: {"status": "refunded", "views": 1}},
        "refunds": NewRecords({"order_id": order, "amount": 10}),
    }
    return Task(f"Refund {order}", data=order, changes=changes)


def refund_current(engine, state):
    refund(engine, get_current_task(state)["data"])


def assert_all_done(state):
    assert {task["status"] for task in state["tasks"]} == {"done"}


def work(engine, world, tasks):
    """Seconds for each of `tasks` refunds, one at a time."""
    job = [refund_task(next(orders)) for _ in range(tasks)]
    graph = task_workers(
        partial(refund_current, engine), world=world, repeatable=isinstance(world, Journal)
    )
    return seconds(lambda: assert_all_done(graph.invoke({"tasks": job}))) / tasks


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def checked_tasks(name, server):
    global orders
    orders = count(1)
    with shop(server, 1000) as (small, _), shop(server, 1_000_000) as (large, _):
        runs = [partial(work, engine, installed(engine)) for engine in (small, large)]
        times = [[run(20) for run in runs] for _ in range(11)]
        few, many = (median(column) for column in zip(*times, strict=True))
        low, high = (median(peak_bytes(partial(run, 1)) for _ in range(5)) for run in runs)
        snapshots = work(large, large, 1)
    row(
        name,
        f"{few * 1e3:.1f} ms",
        f"{many * 1e3:.1f} ms ({many / few:.2f}×)",
        f"{high / 1e3:.0f} kB ({high / low:.2f}×)",
        f"{snapshots:.1f} s ({snapshots / many:,.0f}×)",
    )


def add_tables(address, total):
    columns = "id serial primary key, name text, amount integer, note text"
    for first in range(2, total, 100):  # a transaction has room for only so many locks
        numbers = range(first, min(first + 100, total))
        execute(address, "".join(f"create table other_{n} ({columns});" for n in numbers))
    execute(address, "analyze")


def beside_its_transaction(name, server):
    """A checked task, the transaction that it makes, and the task among 1,000 tables, in turns."""
    global orders
    orders = count(1)
    with (
        shop(server, 2000) as (bare, _),
        shop(server, 2000) as (few, _),
        shop(server, 2000) as (many, address),
    ):
        if server:
            add_tables(address, 1000)
        else:
            tables = (f"create table other_{n} (id integer primary key, name);" for n in range(998))
            execute(address, f"begin; {''.join(tables)} commit")
        runs = [partial(work, engine, installed(engine), 40) for engine in (few, many)]
        runs.insert(0, lambda: seconds(lambda: [refund(bare) for _ in range(200)]) / 200)
        times = [[run() for run in runs] for _ in range(21)]
    alone, task, among_many = (median(column) * 1e3 for column in zip(*times, strict=True))
    row(
        name,
        f"{alone:.2f} ms",
        f"{task:.1f} ms ({median(t[1] / t[0] for t in times):.1f}×)",
        f"{among_many:.1f} ms ({median(t[2] / t[1] for t in times):.2f}×)",
    )


class DurablePostgres(Postgres):
    options = ""


def main():
    with DurablePostgres() as server:
        kinds = {"SQLite": None, "PostgreSQL": server}
        header(
            "Database",
            "Waits for the disk",
            "In a scope",
            "Same engine, no scope",
            "Another program",
        )
        for name, kind in kinds.items():
            for durable in (True, False):
                transactions(name, kind, durable)
        header("Database", "Bare transaction", "Checked task", "With 1,000 tables in place of 2")
        for name, kind in kinds.items():
            beside_its_transaction(name, kind)
        header("Database", "1,000 rows", "1,000,000 rows", "Peak memory there", "`SqlWorld` there")
        for name, kind in kinds.items():
            checked_tasks(name, kind)


if __name__ == "__main__":
    main()
