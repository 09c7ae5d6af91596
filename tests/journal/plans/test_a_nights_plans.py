"""200 plans are made, decided on and applied, each in another process, and through kills."""

import multiprocessing
import signal

from copilot_tools import QueueControl
from tests.journal.plans import night
from tests.journal.plans.desk import THREAD
from tests.journal.plans.night import APPROVED, REJECTED, STALE, TICKETS
from tests.journal.shop import on_postgres

DEATHS = [(3, "checkpoint"), (41, "commit"), (30, "request"), (18, "checkpoint"), (106, "commit")]


@on_postgres
def test_exactly_the_approved_plans_that_are_not_stale_are_applied(make_desk, url, tmp_path):
    orders = ", ".join(f"({n}, 'paid')" for n in TICKETS[4:])
    shop = make_desk(f"insert into orders (id, status) values {orders};").shop
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([night.__name__])

    def exit_code(function, *death):
        process = processes.Process(target=function, args=(url, tmp_path, *death))
        process.start()
        process.join()
        return process.exitcode

    before = shop.snapshot()
    assert exit_code(night.plan) == exit_code(night.decide) == 0
    after = shop.snapshot()
    assert (after["orders"], after["refunds"]) == (before["orders"], {})
    assert not (tmp_path / "payments").exists()
    (tmp_path / "model calls").unlink()

    shop.elsewhere(f"update orders set status = 'shipped' where id in {tuple(STALE)}")
    assert [exit_code(night.apply, *death) for death in DEATHS] == [-signal.SIGKILL] * len(DEATHS)
    assert exit_code(night.apply) == 0

    applied = [n for n in APPROVED if n not in STALE]
    assert shop.refunds() == applied and len(applied) == 145
    assert set(map(int, (tmp_path / "model calls").read_text().split())) == set(STALE)
    payments = {tuple(line.split()) for line in (tmp_path / "payments").read_text().splitlines()}
    paid = sorted((int(order), int(refund)) for order, refund, _ in payments)
    assert paid == shop.read("select order_id, id from refunds order by 1")
    with night.desk(url, tmp_path) as graph:
        tasks = QueueControl(graph, THREAD).tasks()
        assert len(graph.get_state(THREAD).interrupts) == 45
    expected = dict.fromkeys(applied, "done") | dict.fromkeys(REJECTED, "failed")
    assert [task["status"] for task in tasks] == [expected.get(n, "current") for n in TICKETS]
    assert [len(task.get("decisions", ())) for task in tasks] == [1] * 160 + [0] * 40
