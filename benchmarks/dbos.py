"""Tasks a second beside a DBOS queue, with the same PostgreSQL and the same empty worker."""

import time
from itertools import product
from statistics import median
from uuid import uuid4

import sqlalchemy
from dbos import DBOS, DBOSClient
from langgraph.checkpoint.postgres import PostgresSaver

from copilot_tools import task_workers

from .common import THREAD, header, row, seconds
from .journal import DurablePostgres
from .workers import assert_done

TASKS, WORKERS = 2000, 16
ran = []


def worker(_):
    ran.append(None)


DBOS.workflow(name="worker")(worker)


def ours(server, repeatable):
    with PostgresSaver.from_conn_string(server.create_database(f"d{uuid4().hex}")) as saver:
        saver.setup()
        graph = task_workers(worker, concurrency=WORKERS, repeatable=repeatable, checkpointer=saver)
        job = {"tasks": [f"Task {n}" for n in range(TASKS)]}
        return TASKS / seconds(lambda: assert_done(graph.invoke(job, THREAD)))


def theirs(server, limit, polling, threads, workflow="worker"):
    """From the first task's enqueueing until the last result is stored. Start-up is left out."""
    url = server.create_database(f"d{uuid4().hex}")
    settings = {"sys_db_pool_size": 20, "max_executor_threads": threads, "log_level": "ERROR"}
    DBOS(config={"name": "benchmark", "system_database_url": url, **settings})
    DBOS.launch()
    DBOS.register_queue("tasks", worker_concurrency=limit, polling_interval_sec=polling)
    client = DBOSClient(system_database_url=url)
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    options = {"queue_name": "tasks", "workflow_name": workflow}
    stored = sqlalchemy.text("select count(*) from dbos.workflow_status where status = 'SUCCESS'")

    def work(count):
        ran.clear()
        with engine.begin() as connection:
            before = connection.scalar(stored)
            for n in range(count):
                client.enqueue_in_transaction(connection, options, f"Task {n}")
        DBOS.wake_queue("tasks")
        while len(ran) < count:
            time.sleep(0.005)
        with engine.connect() as connection:
            while connection.scalar(stored) < before + count:
                time.sleep(0.005)

    try:
        work(20)  # until its queue is being polled
        return TASKS / seconds(lambda: work(TASKS))
    finally:
        engine.dispose()
        client.destroy()
        DBOS.destroy()


def best_settings(server, workflow="worker"):
    header("DBOS: `worker_concurrency`", "Polls every, s", "Threads", "Tasks a second")
    rates = {}
    for settings in product((WORKERS, None), (0.001, 0.05, 0.25), (4, WORKERS)):
        rates[settings] = theirs(server, *settings, workflow)
        row(*settings, f"{rates[settings]:,.0f}")
    return max(rates, key=rates.get)


def main():
    with DurablePostgres() as server:
        best = best_settings(server)
        turns = [(theirs(server, *best), ours(server, False), ours(server, True)) for _ in range(5)]
        header("Median of 5 turns", "Tasks a second", "Of DBOS at its best")
        for n, name in enumerate(("DBOS", "`task_workers`", "With `repeatable=True`")):
            rate, ratio = median(t[n] for t in turns), median(t[n] / t[0] for t in turns)
            row(name, f"{rate:,.0f}", f"{ratio:.1f}×")


if __name__ == "__main__":
    main()
