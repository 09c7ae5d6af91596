"""Plans that are stored can be shown and applied in every later release.

`fixtures/plans_N` has version N of a plan, in a thread for each database. The plans of orders 1, 2
and 4 wait, and that of order 3 has been approved.
"""

import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from copilot_tools import QueueControl, task_table
from copilot_tools._errors import NewerVersionError
from copilot_tools.attempts.plans import plan
from copilot_tools.journal import Journal
from tests.fixtures import jobs
from tests.fixtures.plan_jobs import planning
from tests.journal.plans.desk import statuses
from tests.journal.shop import Shop
from tests.servers import execute


def test_they_are_shown_and_applied_unless_they_are_stale(url, tmp_path, monkeypatch):
    folder = Path(jobs.__file__).parent / "plans_1"
    kind = "sqlite" if "sqlite" in url else "postgres"
    shop = Shop(url, installs=False)
    execute(shop.address, (folder / f"{kind}.sql").read_text(encoding="utf-8"))
    config = {"configurable": {"thread_id": kind}}
    runs = []
    sent = []
    with jobs.strict_saver(shutil.copy(folder / "checkpoints.db", tmp_path)) as saver:
        graph = planning(saver, Journal(shop.engine), shop.engine, runs, sent)
        control = QueueControl(graph, config)
        assert "amount='0.99'" in repr(task_table(control.tasks()))
        with monkeypatch.context() as patch, pytest.raises(NewerVersionError):
            patch.setattr(plan, "PLAN_VERSION", 0)
            graph.invoke(None, config)
        control.approve(["2", "4"], by="ops")
        shop.elsewhere("update orders set note = 'stale' where id = 4")
        assert statuses(graph.invoke(None, config)) == ["current", "done", "done", "current"]
        control.approve(["4"], by="ops")
        assert statuses(graph.invoke(None, config)) == ["current", "done", "done", "done"]
    assert (runs, shop.refunds()) == ([4, 4], [2, 3, 4])  # once by each worker
    assert sorted(sent) == [Decimal("2.50"), Decimal("3.50"), Decimal("4.50")]
    shop.engine.dispose()
