"""The two programs of a busy night. Run: python -m tests.journal.night ROLE URL …"""

import json
import os
import random
import select
import signal
import sqlite3
import sys
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from sqlalchemy import event

from copilot_tools import task_workers, with_verification
from tests.journal.shop import (
    BEHIND_A_PROXY,
    Shop,
    order_and_attempt,
    refund_statements,
    refund_task,
)

ORDERS = int(os.environ.get("COPILOT_TOOLS_REFUNDS", "200"))
FAULTS = ["wrong row", "twice", "raises midway", "raises at the end"]


def fault(order, attempt):
    rng = random.Random(f"{order} {attempt}")
    return rng.choice(FAULTS) if rng.random() < 0.2 else None


def other_program(address):
    """Write to the same rows, and add orders, until told to stop. Then print what was written."""
    is_postgres = address.startswith("postgres")
    rng, views = random.Random(0), [0] * (ORDERS + 1)
    with closing(
        psycopg.connect(address, prepare_threshold=None)
        if is_postgres
        else sqlite3.connect(address, 60)
    ) as shop:
        for number in count(1):
            order = rng.randint(1, ORDERS)
            shop.execute(f"update orders set views = views + 1, note = 'theirs' where id = {order}")
            shop.execute(f"insert into orders (id, status) values ({ORDERS + number}, 'theirs')")
            shop.commit()
            views[order] += 1
            if select.select([sys.stdin], [], [], 0.002)[0]:
                return print(json.dumps({"added": number, "views": views[1:]}))
    return None


def refund_all(url, folder, way, kill_after=0):
    """Refund every order, or go on with that. The process kills itself at a numbered commit."""
    options = {"connect_args": {"timeout": 60}} if url.startswith("sqlite") else {}
    shop, commits = Shop(url, **options), count(1)

    def maybe_die(*_):
        if next(commits) == int(kill_after):
            os.kill(os.getpid(), signal.SIGKILL)

    # Just before and just after a commit, the journal's own too.
    event.listen(shop.engine, "commit", maybe_die)
    event.listen(shop.engine, "checkin", maybe_die)

    def refund(state):
        order, attempt = order_and_attempt(state)
        with Path(folder, "told").open("a") as told:
            told.write(state["messages"][0].text + "\n")
        mistake = fault(order, attempt)
        # A neighbour's task is likely to be running too.
        target = order % ORDERS + 1 if mistake == "wrong row" else order
        for statement in refund_statements(target) * (2 if mistake == "twice" else 1):
            shop.write(statement)
            if mistake == "raises midway":
                raise ConnectionError
        if mistake == "raises at the end":
            raise ConnectionError

    config = {"configurable": {"thread_id": "night"}}
    if shop.is_sqlite or BEHIND_A_PROXY in url:  # the checkpointer prepares its statements
        saving = SqliteSaver.from_conn_string(f"{folder}/checkpoints.db")
    else:
        saving = PostgresSaver.from_conn_string(shop.address)
    with saving as saver, nullcontext(saver.setup()):
        workers = task_workers(
            refund,
            concurrency=16,
            world=shop.journal,
            max_attempts=10,
            repeatable=True,
            atomic=way == "atomic",
            checkpointer=saver,
        )
        graph = with_verification(workers, world=shop.journal)
        tasks = [refund_task(order) for order in range(1, ORDERS + 1)]
        state = graph.invoke(None if saver.get_tuple(config) else {"tasks": tasks}, config)
    print(json.dumps({key: state[key] for key in ("tasks", "verification")}))


if __name__ == "__main__":
    {"other": other_program, "refund": refund_all}[sys.argv[1]](*sys.argv[2:])
