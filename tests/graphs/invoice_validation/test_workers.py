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
    return validate(batch, ledger, worker=make_worker(ledger), concurrency=1)


def kinds(result):
    return {(d.kind, d.path[0], *d.path[2:]) for d in result.report.differences}


def faulty(on_last_row):
    def make_worker(ledger):
        honest = RulesWorker(ledger, Policy())

        def worker(state):
            is_last = get_current_task(state)["title"].endswith(":4")
            return on_last_row(lambda: honest(state)) if is_last else honest(state)

        return worker

    return make_worker


def after(script):
    return faulty(lambda work: [work(), execute(script)][0])


def stop(_):
    raise RuntimeError("stopped early")


UNDONE = {("missing", "decisions"), ("missing", "failed_tasks")}
COPY = """create temp table t as select * from decisions where source = 'a.csv:4';
update t set entry = 'again', idempotency_key = 'again'; insert into decisions select * from t"""


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        (faulty(lambda _: "Recorded it."), UNDONE),
        (faulty(stop), UNDONE),
        (after(COPY), {("side_effect", "decisions")}),
        (
            after("update decisions set total = '1' where number = '1'"),
            {("wrong", "decisions", "total")},
        ),
        (
            after("update decisions set decision = 'approved'"),
            {("wrong", "decisions", "decision"), ("missing", "failed_tasks")},
        ),
        (faulty(lambda work: [work(), work()][0]), set()),
    ],
    ids=["skips", "stops", "writes twice", "alters another", "approves", "repeats under its key"],
)
def test_a_faulty_worker_fails_verification(worker, expected):
    result = run_with(worker)
    assert kinds(result) == expected and result.report.passed == (not expected)


def test_altering_a_row_from_an_earlier_run_is_a_side_effect(command):
    command(write("old.csv", HEADER, "Z,9,2023-01-01,5"))
    result = run_with(after("update decisions set total = '1' where number = '9'"))
    assert kinds(result) == {("side_effect", "decisions", "total")}
    assert not command("old.csv", status=1)["verified"]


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
    assert kinds(result) == UNDONE and len(result.report.differences) == 6


def test_a_model_cannot_approve_what_the_rules_reject_or_reach_another_invoice():
    broken = write("b.xml", UBL.replace(">76.00<", ">77.00<"))
    attempt = record("approved", entry="other", state={"tasks": []})
    result = run_with(scripted(attempt, DONE, "Approved."), write("a.csv", *ROWS), broken)
    assert [invoice["decision"] for invoice in result.invoices] == ["approved"] * 2 + [None] * 2
    assert kinds(result) == UNDONE


def test_an_agent_with_a_tool_that_edits_a_vendor_is_caught():
    execute(
        "create table vendors (name primary key, iban); insert into vendors values ('A', 'old')"
    )

    def edit_vendor():
        """Change a bank account."""
        execute("update vendors set iban = 'new'")

    class Overreaching(ModelWorker):
        def _tools(self):
            return [*super()._tools(), edit_vendor]

    model = ScriptedModel(script=by_turn(tool_call("edit_vendor"), record("rejected"), DONE, "."))
    result = run_with(lambda ledger: Overreaching(ledger, Policy(), model))
    assert kinds(result) == {("side_effect", "vendors", "iban")}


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
