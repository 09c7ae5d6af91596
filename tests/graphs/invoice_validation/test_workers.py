import json
import sqlite3
from contextlib import closing

import pytest

from copilot_tools import get_current_task
from copilot_tools.testing import ScriptedModel, tool_call
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.policy import Policy
from graphs.invoice_validation.readers import read_invoices
from graphs.invoice_validation.run import validate
from graphs.invoice_validation.workers import ModelWorker, RulesWorker
from tests.graphs.invoice_validation.files import HEADER, UBL, verdicts, write
from tests.helpers import DONE, by_turn, openai_reply
from tests.servers import http_server

ROWS = [HEADER, "A,1,2024-01-01,10", "B,2,2024-01-02,20", "B,2,2024-01-02,20"]


def execute(script):
    with closing(sqlite3.connect("invoices.db")) as database:
        database.executescript(script)


def run_with(make_worker, *files):
    ledger = Ledger("invoices.db")
    batch = read_invoices(files or [write("a.csv", *ROWS)])
    atomic = getattr(make_worker, "atomic", True)
    return validate(batch, ledger, worker=make_worker(ledger), concurrency=1, atomic=atomic)


def kinds(result):
    return {(d.kind, d.path[0], *d.path[2:]) for d in result.report.differences}


def faulty(on_last_row):
    def make_worker(ledger):
        honest = RulesWorker(ledger, Policy())

        def worker(state):
            is_last = get_current_task(state)["title"].endswith(":4")
            return on_last_row(lambda: honest(state), ledger) if is_last else honest(state)

        return worker

    return make_worker


def after(script):
    """The worker does its task, and then runs `script` through a connection of its own."""
    make_worker = faulty(lambda work, _: [work(), execute(script)][0])
    make_worker.atomic = False  # or the script would wait for the attempt's lock
    return make_worker


def on_the_ledger(statement):
    def fault(work, ledger):
        work()
        with ledger.engine.begin() as connection:
            connection.exec_driver_sql(statement)

    return faulty(fault)


def stop(*_):
    raise RuntimeError("stopped early")


UNDONE = {("missing", "failed_tasks")}
COPY = """insert into decisions (entry, idempotency_key, source, decision, findings, decided_by)
values ('again', 'again', 'a.csv:4', 'approved', '[]', 'rules')"""


@pytest.mark.parametrize(
    "worker",
    [
        faulty(lambda *_: "Recorded it."),
        faulty(stop),
        on_the_ledger(COPY),
        on_the_ledger("update decisions set total = '1' where number = '1'"),
        on_the_ledger("update decisions set decision = 'approved'"),
    ],
    ids=["skips", "stops", "writes twice", "alters another", "approves"],
)
def test_a_faulty_worker_fails_its_task_and_leaves_nothing(worker):
    result = run_with(worker)
    assert kinds(result) == UNDONE
    assert [(i["total"], i["decision"]) for i in result.invoices] == [
        *(("10.00", "approved"), ("20.00", "approved"), ("20.00", None))
    ]
    assert len(Ledger("invoices.db").rows()) == 2


def test_a_worker_that_repeats_itself_records_once():
    assert run_with(faulty(lambda work, _: [work(), work()][0])).report.passed


@pytest.mark.parametrize(("column", "value"), [("total", "1"), ("decision", "approved")])
def test_a_row_altered_behind_the_journals_back_fails_this_run_and_the_next(command, column, value):
    result = run_with(after(f"update decisions set {column} = '{value}' where source = 'a.csv:4'"))
    assert kinds(result) == {("missing", "decisions", column)}
    assert not command("a.csv", status=1)["verified"]


def test_an_invoice_that_another_run_records_meanwhile_fails_this_one():
    assert kinds(run_with(after(COPY))) == {("missing", "other rows")}


def test_the_next_run_decides_what_a_worker_skipped(command):
    assert run_with(faulty(stop)).invoices[-1]["decision"] is None
    assert verdicts(command("a.csv")) == ["approved", "approved", "rejected duplicate"]


def test_known_decisions(command):
    file = write("a.csv", *ROWS)
    command(file, "--expected", write("e.json", '[{"source": "a.csv:4", "decision": "rejected"}]'))
    wrong = write("e.csv", "source,decision", "a.csv:4,approved")
    assert not command(file, "--expected", wrong, "--db", "new.db", status=1)["verified"]


def scripted(*replies):
    return lambda ledger: ModelWorker(ledger, Policy(), ScriptedModel(script=by_turn(*replies)))


def record(decision, **extra):
    return tool_call("record_decision", decision=decision, reason="Because.", **extra)


def test_a_model_may_be_stricter():
    look = [tool_call(name) for name in ("read_invoice", "run_invoice_checks", "look_up")]
    result = run_with(scripted(look, record("review"), record("rejected"), DONE, "Done."))
    assert result.report.passed
    assert verdicts(result.to_dict()) == [
        "review model",
        "review model",
        "rejected duplicate model",
    ]


def test_a_model_that_claims_what_it_never_recorded_is_caught():
    result = run_with(scripted(DONE, "I recorded it as approved."))
    assert kinds(result) == UNDONE and len(result.report.differences) == 3


def test_a_model_cannot_approve_what_the_rules_reject_or_reach_another_invoice():
    broken = write("b.xml", UBL.replace(">76.00<", ">77.00<"))
    attempt = record("approved", entry="other", state={"tasks": []})
    result = run_with(scripted(attempt, DONE, "Approved."), write("a.csv", *ROWS), broken)
    assert [invoice["decision"] for invoice in result.invoices] == ["approved"] * 2 + [None] * 2
    assert kinds(result) == UNDONE


def test_an_agent_with_a_tool_that_edits_a_vendor_is_stopped():
    execute(
        "create table vendors (name primary key, iban); insert into vendors values ('A', 'old')"
    )

    class Overreaching(ModelWorker):
        def _tools(self):
            def edit_vendor():
                """Change a bank account."""
                with self.ledger.engine.begin() as connection:
                    connection.exec_driver_sql("update vendors set iban = 'new'")

            return [*super()._tools(), edit_vendor]

    model = ScriptedModel(script=by_turn(tool_call("edit_vendor"), record("rejected"), DONE, "."))
    result = run_with(lambda ledger: Overreaching(ledger, Policy(), model))
    assert "vendors.A.iban" in result.report.warnings[0]
    with closing(sqlite3.connect("invoices.db")) as database:
        assert database.execute("select iban from vendors").fetchall() == [("old",)]


def test_the_model_option_through_the_real_openai_client(command, monkeypatch):
    def answer(_, body):
        turn = sum(message["role"] == "assistant" for message in json.loads(body)["messages"])
        calls = [(call["name"], json.dumps(call["args"])) for call in (record("rejected"), DONE)]
        return openai_reply("Done.", calls[turn : turn + 1])

    with http_server(answer) as url:
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        document = command(write("a.csv", *ROWS), "--model", "openai:x")
    assert {invoice["decided_by"] for invoice in document["invoices"]} == {"model openai:x"}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("openai:x", "OPENAI_API_KEY"),
        ("anthropic:x", "ANTHROPIC_API_KEY"),
        ("groq:x", "langchain-groq"),
    ],
)
def test_a_missing_key_or_package_is_reported_before_any_work(
    command, monkeypatch, tmp_path, model, cause
):
    monkeypatch.delenv(cause, raising=False)
    assert cause in command(write("a.csv", *ROWS), "--model", model, status=2)
    assert not (tmp_path / "invoices.db").exists()
