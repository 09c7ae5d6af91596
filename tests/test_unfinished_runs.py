"""A run that an earlier release left unfinished goes on, and repeats nothing.

`fixtures/jobs.py` has the jobs. Each `fixtures/unfinished_N` was stored with version N of the
task record, and version 3 also has version 1 of the attempt log. `unfinished_invoices_2` has a
graph and a command that broke off on version 2 of the ledger.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from langgraph.types import Command

from copilot_tools import QueueControl, VerificationError, task_lists, task_workers
from copilot_tools.testing import tool_call
from graphs.invoice_validation.graph import build_graph
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.readers import read_invoices
from graphs.invoice_validation.run import validate
from tests.fixtures import jobs
from tests.helpers import found, lists, statuses, write_files
from tests.servers import execute

REFUND = "update orders set status = 'refunded' where id = 1;"
in_each_version = pytest.mark.parametrize("saver", [1, 2, 3], indirect=True)


@pytest.fixture
def saver(request, tmp_path, monkeypatch):
    folder = Path(jobs.__file__).parent / f"unfinished_{getattr(request, 'param', 1)}"
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with jobs.strict_saver("checkpoints.db") as saver:
        yield saver


def named(thread_id):
    return {"configurable": {"thread_id": thread_id}}


@in_each_version
@pytest.mark.parametrize("shape", jobs.SHAPES)
def test_a_paused_task_keeps_its_key(saver, shape):
    keys = []
    final = jobs.keyed(saver, keys, shape).invoke(Command(resume="Yes."), named(shape))
    assert keys == [json.loads(Path("keys.json").read_text())[shape]]
    assert "__interrupt__" not in final
    if shape != "a queue in a node":  # that queue is private to its node
        assert task_lists(final) == lists(done=["Pay"])


@in_each_version
@pytest.mark.parametrize("repeatable", [False, True])
def test_after_a_kill_in_a_tool_the_rest_is_done(saver, repeatable):
    sent = []
    final = jobs.mailing(saver, sent.append, repeatable=repeatable).invoke(None, named("killed"))
    assert statuses(final) == {"a": "done", "b": "done" if repeatable else "failed", "c": "done"}
    assert sent == ["b"] * repeatable + ["c"]


@pytest.mark.parametrize("saver", [2], indirect=True)
@pytest.mark.parametrize("repeatable", [False, True])
def test_what_a_failed_task_may_have_done_is_in_its_log(saver, repeatable):
    control = QueueControl(
        task_workers(print, checkpointer=saver, repeatable=repeatable), named("failed")
    )
    assert not any(task.keys() & {"landed", "requested"} for task in control.tasks())
    with pytest.warns(UserWarning, match='"landed", "requested"'):
        assert [task["title"] for task in control.retry()] == ["plain"] * repeatable
    assert control.retry(["requested"])[0]["status"] == "pending"


@pytest.mark.parametrize(
    ("stray", "path"),
    [("", None), ("insert into notes values ('x');", "notes"), ("drop table notes;", "notes")],
)
def test_a_version_1_start_with_a_search_index_and_an_attached_database(saver, stray, path):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as shop:
        shop.executescript(jobs.SHOP + jobs.SEARCH_AND_ARCHIVE)
        graph = jobs.refund_when_told(saver, shop, shop.executescript)
        final = graph.invoke(Command(resume=REFUND + stray), named("sqlite"))
    assert statuses(final) == {"Refund": "failed" if stray else "done"}
    assert (path in {path[0] for _, path in found(final)}) if stray else found(final) == []


@pytest.mark.parametrize("stray", ["", "insert into events values (2);"])
def test_a_version_1_start_with_partitions(saver, postgres, stray):
    execute(postgres, jobs.SHOP + jobs.PARTITIONS)
    graph = jobs.refund_when_told(saver, postgres, partial(execute, postgres))
    final = graph.invoke(Command(resume=REFUND + stray), named("postgres"))
    failures = [("missing", ("failed_tasks", "Refund")), ("side_effect", ("events", 2))]
    assert sorted(found(final)) == failures * bool(stray)


@pytest.mark.parametrize("node", ["start", "workers", "verify"])
def test_a_version_1_invoice_run_goes_on_from_where_it_broke_off(saver, node):
    execute("ledger.db", Path(f"ledger_at_{node}.sql").read_text())
    with closing(Ledger("ledger.db")) as ledger:
        earlier = ledger.rows()
        graph = build_graph(ledger, read_invoices, checkpointer=saver)
        final = graph.invoke(None, named(f"invoices at {node}"))
        rows = ledger.rows()
    assert final["verification"]["passed"] and earlier.items() <= rows.items()
    assert sorted(row["number"] for row in rows.values()) == ["1", "2", "3"]
    assert final["entries"].keys() == rows.keys()


@pytest.mark.parametrize("saver", ["invoices_2"], indirect=True)
def test_a_version_2_invoice_run_goes_on_under_todays_checks(saver):
    with closing(Ledger("graph.db")) as ledger:
        final = build_graph(ledger, checkpointer=saver).invoke(None, named("invoices"))
    assert final["verification"]["passed"]
    assert [bill["action"] for bill in final["invoices"]] == ["approved earlier", "pay", "hold"]


@pytest.mark.parametrize("saver", ["invoices_2"], indirect=True)
def test_what_a_version_2_command_approved_before_it_broke_off_is_still_to_pay(saver):
    result = validate(read_invoices(["earlier.csv", "a.csv"]), Ledger("command.db"))
    assert result.report.passed
    assert [bill["action"] for bill in result.invoices] == [
        "approved earlier",
        "pay",
        "pay",
        "hold",
    ]


@pytest.mark.parametrize("saver", ["invoices_2"], indirect=True)
def test_what_a_version_2_graph_approved_is_not_taken_for_a_commands(saver):
    with closing(Ledger("graph.db")) as ledger:
        ledger.open_run = "a command that broke off"
        assert (
            validate(read_invoices(["a.csv"]), ledger).invoices[0]["action"] == "approved earlier"
        )


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_chat_goes_on_after_its_question(tmp_path, version):
    """`chat_2` has all messages in each checkpoint. `chat_3` has deltas, and a waiting start."""
    file = shutil.copy(Path(jobs.__file__).parent / f"chat_{version}/checkpoints.db", tmp_path)
    orders = {"A": "refunded", "B": "paid"}
    with jobs.strict_saver(file) as saver:
        graph = jobs.chat(saver, orders, tool_call("refund", order="B"), "Refunded.")
        final = graph.invoke({"messages": "Visa."}, named("chat"))
        assert graph.get_state(named("chat")).values["messages"] == final["messages"]
    said = [message.text for message in final["messages"] if message.type == "human"]
    assert said == ["Go.", "Visa."] and "Which card?" in str(final["messages"])
    assert task_lists(final) == lists(done=["Refund A", "Refund B"])
    assert final["verification"]["passed"]


@pytest.fixture(params=[2, 3])
def snapshots(request, tmp_path_factory):
    """Version 2 has every file's text, and no functions or grants. Version 3 has digests."""
    stored = Path(jobs.__file__).parent / f"snapshots_{request.param}/checkpoints.db"
    with jobs.strict_saver(shutil.copy(stored, tmp_path_factory.mktemp("saver"))) as saver:
        yield saver


@pytest.mark.parametrize("stray", [{}, {"b.py": "two\n"}])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stored_start_of_a_folder(snapshots, tmp_path, concurrency, stray):
    write_files(tmp_path, jobs.FILES)
    for name in jobs.FILES:
        (tmp_path / name).chmod(0o644)
    edit = partial(write_files, tmp_path, {"a.py": "two\n", **stray})
    graph = jobs.editing(snapshots, tmp_path, edit, concurrency=concurrency)
    resume = partial(graph.invoke, Command(resume=True), named(f"folder {concurrency}"))
    if stray and concurrency > 1:
        with pytest.raises(VerificationError, match=r"b\.py"):
            resume()
    else:
        assert statuses(resume()) == {"Edit": "failed" if stray else "done"}


@pytest.mark.parametrize("stray", ["", "drop table orders;"])
def test_a_stored_start_of_a_database_with_functions_and_grants(snapshots, postgres, stray):
    execute(postgres, jobs.SHOP + jobs.FUNCTION_AND_GRANT)
    graph = jobs.refund_when_told(snapshots, postgres, partial(execute, postgres))
    final = graph.invoke(Command(resume=REFUND + stray), named("postgres"))
    assert final["verification"]["passed"] == (not stray)
