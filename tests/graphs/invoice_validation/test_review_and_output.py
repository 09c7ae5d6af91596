import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from graphs.invoice_validation.cli import main
from graphs.invoice_validation.graph import build_graph
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.readers import read_invoices
from tests.conftest import unavailable
from tests.graphs.invoice_validation.files import HEADER, verdicts, write

ROWS = [HEADER, "A,1,2024-01-01,10", "B,2,2999-01-01,20", "C,3,2999-01-01,30"]
MARKUP = "<img src=x onerror=document.title='hit'></script>[/red]\x1b[2J"
ANSWERS = "source,decision,reviewer,reason"


def test_a_review_pauses_and_is_resumed_from_another_process(command):
    file = write("a.csv", *ROWS)
    assert command(file, "--review")["paused"]
    answers = write("r.csv", ANSWERS, "a.csv:3,Approved,payables,prepaid")
    again = [
        sys.executable,
        "-m",
        "graphs.invoice_validation",
        file,
        "--answers",
        answers,
        "--json",
    ]
    document = json.loads(subprocess.check_output(again))
    assert document["paused"] and document["verified"]
    assert document["invoices"][1]["review"].items() >= {
        ("reviewer", "payables"),
        ("reason", "prepaid"),
    }
    for row, cause in [
        ("a.csv:4,rejected,payables,", "reason"),
        ("a.csv:9,rejected,x,y", "a.csv:9"),
    ]:
        assert cause in command(file, "--answers", write("r.csv", ANSWERS, row), status=2)
    document = command(
        file, "--answers", write("r.csv", ANSWERS, "a.csv:4,rejected,payables,wrong year")
    )
    assert verdicts(document) == ["approved", "approved future_date", "rejected future_date"]
    assert not document["paused"]


def test_another_batch_can_run_while_a_review_waits(command):
    command(write("a.csv", *ROWS), "--review")
    assert verdicts(command(write("b.csv", HEADER, ROWS[2]))) == ["rejected future_date duplicate"]
    assert command("a.csv", "--answers", write("r.csv", ANSWERS, "a.csv:3,approved,x,y"))[
        "verified"
    ]


def fill_in(path, number, **changes):
    """Answer one row of a file from --out."""
    rows = list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))
    answer = {"decision": "Approved", "reviewer": "x", "reason": "y"} | changes
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | answer if row["number"] == number else row for row in rows)
    return path


def test_review_needs_only_the_ledger(command):
    file = write("a.csv", f"{HEADER},Item,Qty,Price", "B,2,2999-01-01,20,Door,2,10", ROWS[3])
    command(file)
    file.unlink()
    waiting = command("--waiting", "--out", "out.csv")["invoices"]
    assert [(i["number"], i["lines"][0].get("item")) for i in waiting] == [
        ("2", "Door"),
        ("3", None),
    ]
    assert "Door 2 × 10" in Path("out.csv").read_text()
    document = command("--answers", fill_in("out.csv", "2"))
    assert [(t["action"], t["amount"]) for t in document["totals"]] == [
        ("pay", "20.00"),
        ("hold", "30.00"),
    ]
    assert [total["action"] for total in command("--answers", "out.csv")["totals"]] == ["hold"]
    assert "no ledger" in command("--waiting", "--db", "typo.db", status=2)


def test_listing_what_waits_checks_the_ledger_and_leaves_an_unfinished_run_open(command):
    command(write("a.csv", *ROWS))
    ledger = Ledger("invoices.db")
    ledger.open_run = "unfinished"
    assert command("--waiting")["verified"] and ledger.open_run == "unfinished"
    with ledger.engine.begin() as connection:
        connection.exec_driver_sql("update decisions set decision = 'approved' where number = '2'")
    assert not command("--waiting", status=1)["verified"]


@pytest.mark.parametrize(
    "answers",
    [
        None,
        [f"{ANSWERS},supplier,number,total", "a.csv:2,approved,x,y,B,2,20.00"],
        [ANSWERS, "a.csv:2,approved,x,y"],
    ],
    ids=["by id", "as --out was in version 1", "by place alone"],
)
def test_an_answer_never_passes_to_the_invoice_that_took_its_row(command, answers):
    command(write("a.csv", HEADER, ROWS[2]), "--out", "out.csv")
    file = write("out.csv", *answers) if answers else fill_in("out.csv", "2")
    write("a.csv", HEADER, "Z,9,2999-01-01,90000", ROWS[2])
    if answers and answers[0] == ANSWERS:
        assert "more than one" in command("a.csv", "--answers", file, status=2)
    else:
        assert command("a.csv", "--answers", file)["invoices"][1]["decision"] == "approved"
    assert command("a.csv")["invoices"][0]["decision"] == "review"


def test_an_answer_that_cannot_be_applied_says_so(command):
    file = write("a.csv", f"{HEADER},Net,VAT", *ROWS[1:], "D,4,2024-01-01,9,1,1")
    for edit in ({"total": "2"}, {"amount_due": "2"}, {"iban": "GB12"}, {"reason": ""}):
        command(file, "--out", "out.csv")
        error = command("--answers", fill_in("out.csv", "2", **edit), status=2)
        assert ("give the reviewer" if "reason" in edit else "fits no invoice") in error
        assert "not applied" in command("--waiting", "--out", "out.csv", status=2)
        Path("out.csv").unlink()
    command(file, "--out", "out.csv")
    document = command(file, "--answers", fill_in("out.csv", "4"))
    assert "not applied: D 4 (a.csv:5) was rejected" in document["notices"][0]
    assert [i["decision"] for i in document["invoices"]] == [
        "approved",
        "review",
        "review",
        "rejected",
    ]


def test_approving_two_versions_of_one_invoice_is_pointed_out(command):
    command(write("a.csv", HEADER, "A,1,2024-01-01,100", "A,1,2024-01-01,110"), "--out", "out.csv")
    notices = command("--answers", fill_in("out.csv", "1"))["notices"]
    assert notices == ["A 1 is now approved more than once."]


def test_the_summary_leads_with_what_to_pay_and_never_says_it_twice(capsys):
    file = str(write("a.csv", *ROWS))
    assert main([file]) == 0
    first = capsys.readouterr().out
    assert re.match(r"\W*What to do.*?Pay\D+1 +10.00\s+Hold\D+2 +50.00", first, re.S)
    assert main([file]) == 0
    again = capsys.readouterr().out
    assert "Pay " not in again and re.search(r"Approved earlier\D+1 +10.00", again)


def test_review_at_a_terminal(command, monkeypatch):
    keyboard = io.StringIO("payables\nr\n\nwrong year\ns\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    assert main([str(write("a.csv", *ROWS)), "--review"]) == 0
    assert verdicts(command("a.csv"))[1:] == ["rejected future_date", "review future_date"]


def test_the_graph_asks_again_after_a_bad_answer(run, thread):
    graph = build_graph(Ledger("l.db"), read_invoices, checkpointer=InMemorySaver())
    run(graph, {"paths": [str(write("a.csv", *ROWS[:3]))], "ask_for_review": True}, thread)
    assert (
        "list of answers"
        in run(graph, Command(resume="yes"), thread)["__interrupt__"][0].value["problem"]
    )
    answer = {"source": "a.csv:3", "decision": "approved", "reviewer": "x", "reason": "y"}
    final = run(graph, Command(resume=[answer]), thread)
    assert "__interrupt__" not in final and final["verification"]["passed"]


def test_a_suppliers_name_stays_text_in_the_terminal_and_in_spreadsheets(capsys):
    file = write("a.csv", HEADER, "=1+1,007,2024-01-01,-5", f"{MARKUP},2,2999-01-01,20")
    for out in ("out.csv", "out.xlsx"):
        assert main([str(file), "--out", out]) == 0
    shown = capsys.readouterr().out
    assert "\x1b[2J" not in shown and "<img" in shown
    row = next(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (row["supplier"], row["total"]) == ("'=1+1", "-5.00")
    cells = openpyxl.load_workbook("out.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[1:3]] == [("=1+1", "s"), ("007", "s")]


def test_the_page_in_chromium(command, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        unavailable("Chromium is not installed")
    command(write("a.csv", *ROWS, f"{MARKUP},4,2999-01-01,5"), "--report", "r.html")
    page = tmp_path / "r.html"
    assert not re.search(r'(src|href)="', page.read_text(encoding="utf-8"))
    with page.open("a") as file:
        file.write("""<script>const seen = [];
          for (const [box, value] of [[decision, "review"], [search, "ONERROR"]]) {
            box.value = value;
            for (const kind of ["input", "change"]) box.dispatchEvent(new Event(kind));
            seen.push(count.textContent);
          }
          document.body.dataset.seen = [...seen, document.images.length];</script>""")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True
    ).stdout
    assert 'data-seen="3 of 4,1 of 4,0"' in dom and "<title>Invoice validation" in dom


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "graphs.invoice_validation", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--sample" in done.stdout and not re.search("langgraph|saxon|sqlalchemy", done.stderr)
