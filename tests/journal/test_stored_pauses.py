"""Runs that have paused on a journal go on, and can be undone, in every later release.

`paused_journal_1` is from commit 1a20902, whose attempts committed as they went.
`paused_attempts_1` has version 1 of the rows that an atomic attempt sets aside.
"""

import shutil
from pathlib import Path

import pytest
from langgraph.types import Command

from copilot_tools import QueueControl
from copilot_tools._errors import NewerVersionError
from copilot_tools.journal import Journal
from copilot_tools.journal.atomic import held_rows
from tests.fixtures import jobs
from tests.fixtures.journal_jobs import THREADS, refunding
from tests.journal.shop import Shop, outcomes
from tests.journal.test_approval import APPROVE
from tests.servers import execute


@pytest.fixture(params=["paused_journal_1", "paused_attempts_1"])
def stored(request, url, tmp_path):
    """The shop, on which the journal has not been installed again, and each thread's graph."""
    folder = Path(jobs.__file__).parent / request.param
    kind = "sqlite" if "sqlite" in url else "postgres"
    shop = Shop(url, installs=False)
    execute(shop.address, (folder / f"{kind}.sql").read_text(encoding="utf-8"))

    def thread(name):
        graph = refunding(saver, Journal(shop.engine), shop.engine, THREADS[name])
        return graph, {"configurable": {"thread_id": f"{kind} {name}"}}

    with jobs.strict_saver(shutil.copy(folder / "checkpoints.db", tmp_path)) as saver:
        yield shop, thread
    shop.engine.dispose()


def test_they_go_on_and_can_be_undone(stored):
    shop, thread = stored
    graph, config = thread("cancelled")
    QueueControl(graph, config).cancel(["Refund"])
    assert outcomes(graph.invoke(None, config)) == [("cancelled", 0)]
    tasks = []
    for name, answer in [("question", Command(resume="Yes.")), ("approval", APPROVE)]:
        graph, config = thread(name)
        tasks += graph.invoke(answer, config)["tasks"]
    assert (outcomes({"tasks": tasks}), shop.refunds()) == ([("done", 0)] * 2, [1, 2])
    assert shop.read("select line from log order by 1") == [("é 1",), ("é 2",)]
    shop.journal.install()
    assert shop.journal.install_sql() == ""
    for task in tasks:
        shop.journal.undo(task["idempotency_key"])
    assert shop.refunds() == shop.read("select line from log") == []


@pytest.mark.parametrize("stored", ["paused_attempts_1"], indirect=True)
def test_rows_that_a_newer_release_has_set_aside_are_refused(stored, monkeypatch):
    graph, config = stored[1]("question")
    with monkeypatch.context() as patch, pytest.raises(NewerVersionError):
        patch.setattr(held_rows, "HELD_ROWS_VERSION", 0)
        graph.invoke(Command(resume="Yes."), config)
