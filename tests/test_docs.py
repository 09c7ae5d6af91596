"""Every Python example in the README and the docs runs, and every link leads somewhere."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import DONE, by_turn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
INVOICES = ROOT / "docs/guides/invoices.md"
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.S)


def text(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(text(p)) and p != INVOICES], ids=name_of
)
def test_a_pages_examples_print_what_it_shows(page, tmp_path):
    """A page is one program. A `text` block straight after an example is that example's output."""
    examples = EXAMPLE.findall(text(page))
    (tmp_path / "page.py").write_text("\n".join(code for code, _ in examples), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "".join(output for _, output in examples)


@pytest.mark.slow
def test_a_copy_of_the_invoice_template_takes_the_documented_check(tmp_path):
    shutil.copytree(ROOT / "graphs/invoice_validation", tmp_path / "payables")
    _, (check, _) = EXAMPLE.findall(text(INVOICES))
    with (tmp_path / "payables/checks.py").open("a", encoding="utf-8") as file:
        file.write(check)
    command = [sys.executable, "-m", "payables", "--sample", "--json"]
    invoices = json.loads(subprocess.check_output(command, cwd=tmp_path))["invoices"]
    assert [i["total"] for i in invoices if "round_sum" in str(i["findings"])] == ["16800.00"]


def test_the_invoice_graph_in_a_graph_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/a.csv").write_text("Supplier,Invoice,Date,Total\nA,1,2024-01-01,5")
    (example, _), _ = EXAMPLE.findall(text(INVOICES))
    record = tool_call("record_decision", decision="approved", reason="It is sound.")
    paid = []
    yours = {
        "model": ScriptedModel(script=by_turn(record, DONE, "Done.")),
        "pay_supplier": lambda supplier, amount, idempotency_key: paid.append((supplier, amount)),
    }
    for _ in range(2):
        exec(example, yours)
    assert paid == [("A", "5.00")]


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", text(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name_of
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\((docs/[^)#]+)", text(PAGES[0]))
    assert {name_of(page) for page in PAGES[1:]} <= set(linked)
