"""200 refunds against a loopback server, with faults and 20 kills."""

import json
import multiprocessing
import random
import signal
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.attempts.effects import refunds
from tests.attempts.effects.refunds import ORDERS, email, payment
from tests.journal.shop import SHOP, Shop
from tests.servers import http_server

KILLS = 20
# For each kind of point, about how many of them six refunds pass.
POINTS = {"request": 24, "checkpoint": 120, "result": 60}
REFUNDED = """select o.id, status, array_agg(amount)
    from orders o left join refunds on order_id = o.id
    where status <> 'paid' or amount is not null group by o.id order by o.id"""


@pytest.mark.slow
def test_kill_9_sends_no_wrong_call_and_none_twice(saver_url, tmp_path):
    refund_with_kills(saver_url, None, tmp_path, POINTS)


def test_kill_9_shows_no_wrong_row_and_leaves_rows_and_calls_in_step(postgres, tmp_path):
    orders = ", ".join(f"({n}, 'paid')" for n in ORDERS[4:])
    script = f"{SHOP} insert into orders (id, status) values {orders}"
    shop = Shop(postgres.replace("postgresql:", "postgresql+psycopg:"), script)
    wrong, counts, stop = [], set(), threading.Event()

    def poll():
        with psycopg.connect(postgres, autocommit=True) as connection:
            while not stop.wait(0.002):
                rows = connection.execute(REFUNDED).fetchall()
                counts.add(len(rows))
                wrong.extend(row for row in rows if row[1:] != ("refunded", [100 * row[0]]))

    def has_its_row(order):
        return (order, "refunded", [100 * order]) in shop.read(REFUNDED)

    with ThreadPoolExecutor(1) as thread:
        polling = thread.submit(poll)
        try:
            refund_with_kills(postgres, shop.url, tmp_path, POINTS | {"commit": 80}, has_its_row)
        finally:
            stop.set()
    polling.result()
    assert not wrong and len(counts) > 100
    assert shop.read(REFUNDED) == [(n, "refunded", [100 * n]) for n in ORDERS]
    shop.engine.dispose()


def refund_with_kills(saver_url, shop_url, tmp_path, points, may_be_sent=lambda order: True):
    early = []
    rng = random.Random(28)
    payments = defaultdict(list)
    emails = []
    requests = Counter()

    def answer(request, body):
        if not body:  # the process died between the headers and the body
            return 400, b"{}"
        sent = json.loads(body)
        if not may_be_sent(sent["order"]):
            early.append(sent)
        requests[request.path, sent["order"]] += 1
        is_first = requests[request.path, sent["order"]] == 1
        if is_first and sent["order"] % 23 == 0:
            return 429, b"{}"
        if request.path == "/mail":
            emails.append(sent)
            return 200, b"{}"
        payments[request.headers["Idempotency-Key"]].append(sent)
        return 500 if is_first and sent["order"] % 17 == 0 else 200, b"{}"

    # Each process is forked from one that has done the imports, which take most of a short run.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([refunds.__name__])
    output = tmp_path / "tasks.json"

    def exit_code(server, *death):
        process = processes.Process(
            target=refunds.run, args=(saver_url, shop_url, server, output, *death)
        )
        process.start()
        process.join()
        return process.exitcode

    with http_server(answer) as server:
        for _ in range(KILLS):
            kind = rng.choice(list(points))
            point = rng.randint(points[kind] // 2, 2 * points[kind])
            assert exit_code(server, point, kind) == -signal.SIGKILL
        assert exit_code(server) == 0
    tasks = json.loads(output.read_text())

    assert not early
    assert all(sent == payment(sent["order"]) for same in payments.values() for sent in same)
    assert all(sent == email(sent["order"]) for sent in emails)
    assert sorted(same[0]["order"] for same in payments.values()) == list(ORDERS)
    mailed = Counter(sent["order"] for sent in emails)
    assert set(mailed.values()) == {1}
    unknown = []
    for task in tasks:
        statuses = [call["status"] for call in task["effects"]]
        if task["status"] == "done":
            assert statuses == ["sent", "sent"] and task["data"] in mailed
        else:
            assert (task["status"], statuses) == ("failed", ["sent", "unknown"])
            assert "mail (2 of 2) may or may not have gone out" in task["result"]
            unknown.append(task["data"])
    assert 0 < len(unknown) <= 4 * KILLS
    assert sum(task["attempts"] > 0 for task in tasks) > 30
    assert any(len(same) > 1 for same in payments.values())
    print(
        f"{len(unknown)} emails are unknown, of which {len(set(unknown) & set(mailed))} went out."
    )
