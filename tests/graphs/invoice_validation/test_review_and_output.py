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
