"""What an attempt's locks cost: the time of a batch, and the longest wait of another program."""

import multiprocessing
import random
import sqlite3
import time
from contextlib import closing
from statistics import median

import psycopg
from langchain.agents import create_agent
from sqlalchemy import text

from benchmarks.common import header, row
from benchmarks.journal import DurablePostgres, shop
from copilot_tools import Task, get_current_task, task_workers
from copilot_tools.journal import Journal
from copilot_tools.testing import ScriptedModel, tool_call
from tests.servers import execute

TASKS = 160
WORKERS = 8
MODEL_CALL = 0.2
RUNS = 3
STOCK = "create table stock (id integer primary key, n integer); insert into stock values (1, 0)"


def is_wrong_at_first(order):
    return order % 5 == 0


def reply(messages):
    """One call of the tool, and then an answer. A wrong attempt takes an order that has no task."""
    time.sleep(MODEL_CALL)
    task = get_current_task()
    is_wrong = is_wrong_at_first(task["data"]) and not task["attempts"]
    if messages[-1].type == "tool":
        return "Done."
    return tool_call("refund", order=task["data"] + TASKS * is_wrong)


def other_program(address, is_hot, stop, results):
    """Write to the tasks' rows every 20 ms, and look for wrong refunds."""
    rng = random.Random(0)
    longest, wrong = 0.0, set()
    is_postgres = address.startswith("postgres")
    with closing(psycopg.connect(address) if is_postgres else sqlite3.connect(address, 600)) as db:
        results.put("ready")
        while not stop.wait(0.02):
            view = f"update orders set views = views + 1 where id = {rng.randint(1, TASKS)}"
            began = time.perf_counter()
            db.execute("update stock set n = n + 1" if is_hot else view)
            db.commit()
            longest = max(longest, time.perf_counter() - began)
            found = db.execute(f"select id from orders where status = 'refunded' and id > {TASKS}")
            wrong.update(found.fetchall())
            db.commit()
    results.put((longest, len(wrong)))


def run(server, is_hot, atomic):
    """The time against the ideal, the other program's longest wait, and the wrong rows it saw."""
    with shop(server, 2 * TASKS) as (engine, address):
        execute(address, STOCK)
        journal = Journal(engine, counters=["stock.*.n"])
        journal.install()

        def refund(order: int) -> str:
            """Refund an order."""
            with engine.begin() as db:
                db.execute(
                    text("update orders set status = 'refunded' where id = :n"), {"n": order}
                )
                if is_hot:
                    db.execute(text("update stock set n = n + 1"))
            return "Refunded."

        workers = task_workers(
            create_agent(ScriptedModel(script=reply), [refund]),
            world=journal,
            ignore={"stock": "every task adds to it"},
            concurrency=WORKERS,
            repeatable=True,
            atomic=atomic,
        )
        orders = range(1, TASKS + 1)
        tasks = [
            Task("Refund", data=n, changes={"orders": {n: {"status": "refunded"}}}) for n in orders
        ]
        processes = multiprocessing.get_context("spawn")
        stop, results = processes.Event(), processes.Queue()
        other = processes.Process(target=other_program, args=(address, is_hot, stop, results))
        other.start()
        results.get()
        began = time.perf_counter()
        state = workers.invoke({"tasks": tasks})
        took = time.perf_counter() - began
        stop.set()
        longest, wrong = results.get()
        other.join()
        outcomes = [(task["status"], task["attempts"]) for task in state["tasks"]]
        assert outcomes == [("done", int(is_wrong_at_first(n))) for n in orders]
        refunded = journal.snapshot()["orders"].values()
        assert sorted(o["id"] for o in refunded if o["status"] == "refunded") == list(orders)
    attempts = TASKS + sum(map(is_wrong_at_first, orders))
    return took / (attempts * 2 * MODEL_CALL / WORKERS), longest, wrong


def main():
    header("Database", "`atomic`", "Time, against the ideal", "Longest wait", "Wrong rows seen")
    with DurablePostgres() as postgres:
        for name, server, is_hot in [
            ("PostgreSQL, separate rows", postgres, False),
            ("PostgreSQL, one hot row", postgres, True),
            ("SQLite", None, False),
        ]:
            for atomic in (True, False):
                runs = [run(server, is_hot, atomic) for _ in range(RUNS)]
                ratio, longest, wrong = map(median, zip(*runs, strict=True))
                row(name, atomic, f"{ratio:.2f}x", f"{longest:.2f} s", wrong)


if __name__ == "__main__":
    main()
