"""What a release has stored must open in every later one.

Never rewrite a folder of `fixtures/`. A new format gets a new folder beside the old ones.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from collections import OrderedDict
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    QueueControl,
    Report,
    SetupError,
    Task,
    get_current_task,
    task_lists,
    task_workers,
    with_verification,
)
from copilot_tools.verify import OneOf
from graphs.invoice_validation.cli import SAMPLE, main
from graphs.invoice_validation.errors import CannotRun
from graphs.invoice_validation.graph import build_graph
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.readers import read_invoices
from graphs.invoice_validation.run import validate
from tests.helpers import found, lists

THREAD = {"configurable": {"thread_id": "stored"}}
# The fixture's thread is this job, paused in "b", on a world where a, b and c began at 0.
JOB = {
    "tasks": [
        Task("a", changes={"a": 1}),
        Task("b", changes={"b": OneOf(1, 2)}, data={"n": 1}, priority=1),
        Task("c", changes={"c": 1}, depends_on=["b"]),
    ]
}


@contextmanager
def checkpointed(file, world):
    def worker(state):
        title = state["current_task"]
        world[title] = interrupt("How many?") if title == "b" else 1

    strict = JsonPlusSerializer(pickle_fallback=False, allowed_msgpack_modules=None)
    with closing(sqlite3.connect(file, check_same_thread=False)) as connection:
        saver = SqliteSaver(connection, serde=strict)
        workers = task_workers(worker, concurrency=2, world=world, checkpointer=saver)
        yield with_verification(workers, world=world)


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "fixtures/version_1", tmp_path / "copy"))


def test_a_paused_checkpoint_resumes_under_strict_loading(stored, caplog):
    world = {"a": 1, "b": 0, "c": 0, "stray": 1}
    with checkpointed(stored / "checkpoints.db", world) as graph:
        assert len(list(graph.get_state_history(THREAD))) == 3
        final = graph.invoke(Command(resume=2), THREAD)
    assert task_lists(final) == lists(done="bac") and final["tasks"][1]["data"] == {"n": 1}
    assert found(final) == [("side_effect", ("stray",))] and not caplog.records


@contextmanager
def version_2(file, world, check):
    """The fixture's thread is JOB, with "a" and "b" paused in their checks and a card redacted."""

    def worker(state):
        world[state["current_task"]] += 1

    strict = JsonPlusSerializer(pickle_fallback=False, allowed_msgpack_modules=None)
    with closing(sqlite3.connect(file, check_same_thread=False)) as connection:
        options = {"world": world, "redact": ["card"]}
        saver = SqliteSaver(connection, serde=strict)
        workers = task_workers(worker, concurrency=2, check=check, checkpointer=saver, **options)
        yield with_verification(workers, **options)


@pytest.mark.parametrize(
    ("card", "differences"), [("4111", []), ("4112", [("side_effect", ("card",))])]
)
def test_a_version_2_checkpoint_resumes_at_its_checks(tmp_path, card, differences):
    file = shutil.copy(Path(__file__).parent / "fixtures/version_2/checkpoints.db", tmp_path)
    world = OrderedDict(a=1, b=1, c=0, card=card)
    with version_2(file, world, check=lambda _: True) as graph:
        final = graph.invoke(None, THREAD)
    assert task_lists(final) == lists(done="bac") and found(final) == differences
    assert [world[name] for name in "abc"] == [1, 1, 1]


@contextmanager
def batch_2(file, ran):
    """The fixture's thread has "a" done, "b" at its second question, and "c" waiting for both.

    Its thread "running" holds only the lease of a run on another machine, until the year 2200.
    """

    def worker(state):
        task = get_current_task(state)
        ran.append(task["id"])
        if task["id"] == "b":
            return [interrupt("First?"), interrupt("Second?")]
        return {"inputs": task.get("inputs", {})}

    strict = JsonPlusSerializer(pickle_fallback=False, allowed_msgpack_modules=None)
    with closing(sqlite3.connect(file, check_same_thread=False)) as connection:
        yield task_workers(
            worker, concurrency=2, checkpointer=SqliteSaver(connection, serde=strict)
        )


def test_stored_assignments_and_leases(tmp_path):
    file, ran = shutil.copy(Path(__file__).parent / "fixtures/batch_2/checkpoints.db", tmp_path), []
    with batch_2(file, ran) as graph:
        with pytest.raises(SetupError, match="being run"):
            QueueControl(graph, {"configurable": {"thread_id": "running"}}).add(["d"])
        control = QueueControl(graph, THREAD)
        assert [task["status"] for task in control.tasks()] == ["done", "current", "pending"]
        control.add([Task("d", id="d")])
        final = graph.invoke(Command(resume=2), THREAD)
    assert final["tasks"][2]["output"] == {"inputs": {"a": {"inputs": {}}, "b": [1, 2]}}
    assert sorted(ran) == ["b", "c", "d"]


def test_a_stored_report(stored):
    report = Report.from_dict(json.loads((stored / "report.json").read_text()))
    assert found(report) == [("missing", ("A17", "status"))]
    assert "still 'paid'" in str(report) and report.said == "Order A17 is refunded."


def test_a_ledger_and_its_paused_review(stored):
    ledger = Ledger(stored / "ledger.db")
    rows = {row["source"]: row for row in ledger.rows().values()}
    assert len(rows) == 12 and rows["april.csv:3"]["number"] == "00123"
    assert rows["april.csv:9"]["review"]["reviewer"] == "payables"
    with SqliteSaver.from_conn_string(str(stored / "ledger.db.checkpoints")) as saver:
        graph = build_graph(ledger, read_invoices, checkpointer=saver)
        thread = {"configurable": {"thread_id": ledger.open_run}}
        answer = {"source": "april.csv:6", "decision": "rejected", "reviewer": "x", "reason": "y"}
        final = graph.invoke(Command(resume=[answer]), thread)
    assert final["verification"]["passed"] and len(task_lists(final)["done_tasks"]) == 12
    resent = stored / "resent.csv"
    resent.write_text("Supplier,Invoice,Total\nExample Freight Ltd,00123,1080.00\n")
    assert validate(read_invoices([resent]), ledger).invoices[0]["decision"] == "rejected"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_ledgers_input_run_again_is_nothing_new(version, tmp_path, capsys):
    file = shutil.copy(Path(__file__).parent / f"fixtures/version_{version}/ledger.db", tmp_path)
    query = (
        "select entry, source, total, decision, findings from decisions",
        "select * from reviews",
    )
    with closing(sqlite3.connect(file)) as database:
        before = [database.execute(text).fetchall() for text in query]
    moved = shutil.copytree(SAMPLE / "inbox", tmp_path / "moved")
    (moved / "mai.csv").rename(moved / "renamed.csv")
    for given in (["--sample"], [str(moved)]):
        assert main([*given, "--db", file, "--json"]) == 0
        invoices = json.loads(capsys.readouterr().out)["invoices"]
        assert [i["source"] for i in invoices if i["decision"] == "rejected"] == [
            "april.csv:5",
            "april.csv:7",
        ]
    with closing(sqlite3.connect(file)) as database:
        assert [database.execute(text).fetchall() for text in query] == before
    answers = tmp_path / "answers.csv"
    answers.write_text("source,decision,reviewer,reason\napril.csv:6,rejected,x,y\n")
    assert main(["--answers", str(answers), "--db", file]) == 0
    assert sum(bool(row["review"]) for row in Ledger(file).rows().values()) == 2


def test_a_version_3_ledger_keeps_its_versions_payments_and_amounts(tmp_path):
    """A's bill was revised by a payment, and B's was approved for less than its total."""
    file = shutil.copy(Path(__file__).parent / "fixtures/ledger_3/ledger.db", tmp_path)
    bills = tmp_path / "bills.csv"
    rows = ["A,1,2024-01-01,900", "B,2,2024-01-02,500", "C,3,2024-01-03,50", "D,4,2024-01-04,70"]
    bills.write_text("\n".join(["Supplier,Invoice,Date,Total", *rows]))
    result = validate(read_invoices([bills]), Ledger(file))
    assert result.report.passed
    assert [(invoice["action"], invoice["to_pay"]) for invoice in result.invoices] == [
        ("hold", "300.00"),
        ("approved earlier", "450.00"),
        ("approved earlier", "50.00"),
        ("hold", "40.00"),
    ]


def test_data_from_a_newer_release_is_refused(stored):
    (record,) = task_workers(lambda _: None).invoke({"tasks": ["a"]})["tasks"]
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        task_lists({"tasks": [record | {"version": 4}]})
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        Report.from_dict({"version": 2})
    with closing(sqlite3.connect(stored / "ledger.db")) as database, database:
        database.execute("update ledger_state set value = '4' where name = 'version'")
    with pytest.raises(CannotRun, match=r"version 4.*Upgrade"):
        Ledger(stored / "ledger.db").prepare()


@pytest.mark.slow
def test_the_command_pauses_and_resumes_in_strict_mode_with_no_warning(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", "-m", "graphs.invoice_validation"]
    command += ["--sample", "--review", "--json", "--db", tmp_path / "l.db"]
    for _ in range(2):
        env = os.environ | {"LANGGRAPH_STRICT_MSGPACK": "true"}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        assert json.loads(done.stdout)["paused"]
        assert all(line.startswith("Validating") for line in done.stderr.splitlines())
    with closing(sqlite3.connect(tmp_path / "l.db.checkpoints")) as database:
        kinds = database.execute("select type from checkpoints union select type from writes")
        assert {kind for (kind,) in kinds} <= {"msgpack", "null"}
