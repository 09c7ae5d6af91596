"""The docs' shell commands and sample files work as they are written."""

import io
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
from distributed import LocalCluster

from copilot_tools import verify_state
from copilot_tools.verify.command import main as verify_state_command
from graphs.invoice_validation.cli import SAMPLE
from graphs.invoice_validation.cli import main as validate_invoices
from tests.servers import execute

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)


def commands(page, program):
    """The arguments of each line on the page that runs this program."""
    lines = (shlex.split(line, comments=True) for line in "".join(blocks(page, "sh")).splitlines())
    found = [words[1:] for words in lines if words[0] == program]
    assert found
    return found


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    """A folder with the files that the examples name."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    shutil.copy(SAMPLE / "inbox/april.csv", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_the_invoice_commands_and_policy(monkeypatch, capsys):
    Path("policy.toml").write_text(*blocks("reference/invoices.md", "toml"))
    monkeypatch.setattr("sys.stdin", io.StringIO("reviewer\nq\n"))
    for arguments in commands("guides/invoices.md", "validate-invoices"):
        if "--answers" in arguments:
            book = openpyxl.load_workbook("held.xlsx")
            answer = {"decision": "rejected", "reviewer": "reviewer", "reason": "Not ours."}
            for heading, cell in zip(book.active[1], book.active[2], strict=True):
                cell.value = answer.get(heading.value, cell.value)
            book.save("held.xlsx")
        assert validate_invoices(arguments) == 0, (arguments, capsys.readouterr())
    assert "Not ours." in Path("april.html").read_text(encoding="utf-8")


def test_the_production_command(postgres, capsys):
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, **local) as cluster:
        servers = {"postgresql": postgres, "tcp": cluster.scheduler_address}
        (arguments,) = commands("reference/production.md", "validate-invoices")
        assert validate_invoices([servers.get(a.split(":")[0], a) for a in arguments]) == 0
    assert "Ledger verified" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "exit_status"), [("refunded", 0), ("paid", 1)])
def test_the_verify_state_command(status, exit_status):
    table = "create table orders (id integer primary key, status text, updated_at integer);"
    execute("before.db", f"{table} insert into orders values (1, 'paid', 1)")
    execute("after.db", f"{table} insert into orders values (1, '{status}', 2)")
    Path("changes.yaml").write_text("orders: {1: {status: refunded}}")
    assert verify_state_command(*commands("guides/evaluation.md", "verify-state")) == exit_status


@pytest.mark.parametrize(("amount", "passed"), [(500, True), (501, False)])
def test_the_rules_file(amount, passed):
    Path("rules.yaml").write_text(*blocks("reference/rules.md", "yaml"))
    Path("checks.py").write_text("def adds_up(changes):\n    return True\n")
    start = {"orders": {1: {"status": "paid", "region": "north"}}, "refunds": {}}
    final = {
        "orders": {1: {"status": "refunded", "region": "north"}},
        "refunds": {1: {"amount": amount}},
    }
    assert verify_state(start=start, final=final, rules="rules.yaml").passed is passed
