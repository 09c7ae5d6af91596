"""Refunds on 16 workers, with faults, another program and kills. `make crash-test` has 1,000."""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.journal.night import ORDERS, fault
from tests.journal.shop import SHOP

KILLS = int(os.environ.get("COPILOT_TOOLS_KILLS", "3"))
NIGHT = [sys.executable, "-m", "tests.journal.night"]
OPTIONS = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("url", "kills"),
    [
        pytest.param("sqlite", 0, id="sqlite-undisturbed"),
        pytest.param("sqlite", KILLS, id="sqlite-kill_9"),
        pytest.param("postgres", KILLS, id="postgres-kill_9"),
        pytest.param("postgres behind a proxy", KILLS, id="postgres behind a proxy-kill_9"),
    ],
    indirect=["url"],
)
def test_each_order_is_refunded_exactly_once(make_shop, tmp_path, kills, atomic):
    orders = ", ".join(f"({n}, 'paid')" for n in range(5, ORDERS + 1))
    script = f"{SHOP} insert into orders (id, status) values {orders};"
    shop, rng = make_shop(script, sqlite="pragma journal_mode = wal"), random.Random(13)
    refund = [*NIGHT, "refund", shop.url, tmp_path, "atomic" if atomic else "undone"]
    with subprocess.Popen(
        [*NIGHT, "other", shop.address], stdin=subprocess.PIPE, **OPTIONS
    ) as other:
        for _ in range(kills):
            point = str(rng.randint(100, (6 if atomic else 16) * ORDERS // kills))
            assert subprocess.run([*refund, point], **OPTIONS).returncode == -signal.SIGKILL
        output = subprocess.run(refund, check=True, **OPTIONS).stdout
        theirs = json.loads(other.communicate("stop\n")[0])
    state = json.loads(output)
    assert [task["result"] for task in state["tasks"] if task["status"] != "done"] == []
    assert state["verification"]["passed"], state["verification"]
    assert shop.refunds() == list(range(1, ORDERS + 1))
    views = shop.read(f"select views from orders where id <= {ORDERS} order by id")
    assert [count for (count,) in views] == theirs["views"] and theirs["added"] > 100
    assert shop.read("select count(*) from orders where status = 'theirs'") == [(theirs["added"],)]
    shown = output + (tmp_path / "told").read_text()
    assert "was not accepted" in shown and "theirs" not in shown and "views" not in shown
    if not kills:  # only a task that made a mistake is blamed for one
        blamed = {task["data"] for task in state["tasks"] if task["attempts"]}
        at_fault = {n for n in range(1, ORDERS + 1) if fault(n, 0)}
        assert len(blamed) > ORDERS / 10 and blamed <= at_fault
