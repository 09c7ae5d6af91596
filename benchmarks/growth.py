"""How time grows from 1,000 to 10,000 items, beside the growth of n log n."""

import random
import sqlite3
from contextlib import closing
from math import log
from tempfile import TemporaryDirectory

from copilot_tools import Task, get_current_task, task_lists, task_workers, verify_state
from copilot_tools.verify import Anything, NewRecords

from .common import header, row, seconds

SIZES = (1000, 10_000)


def mean_seconds(run, size):
    """Over equally many items, so that each size pays its share of garbage collection."""
    repeats = 50_000 // size
    return seconds(lambda: [run() for _ in range(repeats)], 3) / repeats


def shuffled_new_records(size):
    rows = [{"order": n, "status": "sent", "at": n} for n in range(size)]
    final = {"mails": dict(enumerate(random.Random(0).sample(rows, size)))}
    changes = {"mails": NewRecords(*({**row, "at": Anything()} for row in rows))}

    def run():
        assert verify_state(start={"mails": {}}, final=final, changes=changes).passed

    return mean_seconds(run, size)


def shuffled_list(size):
    start = [{"id": n} for n in range(size)]
    final = random.Random(0).sample(start, size)

    def run():
        assert not verify_state(start=start, final=final).passed

    return mean_seconds(run, size)


def every_other_item_changed(size):
    start = [{"id": n, "paid": False} for n in range(size)]
    final = [{"id": n, "paid": bool(n % 2)} for n in range(size)]

    def run():
        assert len(verify_state(start=start, final=final).differences) == size // 2

    return mean_seconds(run, size)


def tasks_on_their_own_rows(size):
    with TemporaryDirectory() as folder, closing(sqlite3.connect(f"{folder}/a.db")) as shop:
        shop.execute("pragma journal_mode = wal")
        shop.execute("create table orders (id integer primary key, status)")
        with shop:
            shop.executemany("insert into orders values (?, 'paid')", zip(range(size)))

        def refund(state):
            with closing(sqlite3.connect(f"{folder}/a.db", timeout=60)) as own, own:
                own.execute("pragma synchronous = off")
                order = get_current_task(state)["data"]
                own.execute("update orders set status = 'refunded' where id = ?", (order,))

        graph = task_workers(refund, concurrency=4, world=f"{folder}/a.db")
        tasks = [
            Task(f"Refund {n}", data=n, changes={"orders": {n: {"status": "refunded"}}})
            for n in range(size)
        ]

        def run():
            assert len(task_lists(graph.invoke({"tasks": tasks}))["done_tasks"]) == size

        return seconds(run)


if __name__ == "__main__":
    small, large = SIZES
    bound = large * log(large) / (small * log(small))
    header("Work", f"{small:,} items, s", f"{large:,} items, s", "Grows by", "n log n grows by")
    for name, measure in {
        "Shuffled `NewRecords`": shuffled_new_records,
        "A shuffled list whose order counts": shuffled_list,
        "A list with every other item changed": every_other_item_changed,
        "Parallel tasks that each check a row of SQLite": tasks_on_their_own_rows,
    }.items():
        first, second = map(measure, SIZES)
        row(name, f"{first:.3f}", f"{second:.3f}", f"{second / first:.1f}×", f"{bound:.1f}×")
