"""An invoice is its content, wherever and however often it is read."""

import random
import shutil
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest

from graphs.invoice_validation.ledger import Ledger
from tests.graphs.invoice_validation.files import HEADER, UBL, verdicts, write

A, B, C = "A,007,2024-01-01,480.00", "B,2,2024-01-02,120.50", "C,3,2024-01-03,760.00"


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.csv", ["A,7,01-Jan-24,480", "B,2,02-Jan-24,120.5"]),
        ("a.csv", [C, B, A]),
        ("a.csv", [B]),
        ("done/a.csv", [A, B]),
        ("a (1).csv", [B, A, C]),
    ],
    ids=["saved again", "sorted and grown", "cut", "moved", "renamed and grown"],
)
def test_an_invoice_is_no_duplicate_of_itself(command, name, rows):
    command(write("a.csv", HEADER, A, B))
    document = command(write(name, HEADER, *rows))
    assert verdicts(document) == ["approved"] * len(rows)
    assert len(Ledger("invoices.db").rows()) == 2 + (C in rows)
    to_pay = [total["amount"] for total in document["totals"] if total["action"] == "pay"]
    assert to_pay == ["760.00"] * (C in rows)


def test_a_table_saved_as_a_workbook_and_xml_laid_out_again(command):
    command(write("a.csv", HEADER, A), write("b.xml", UBL))
    book = openpyxl.Workbook()
    for row in (HEADER.split(","), ["A", 7, "2024-01-01", 480]):
        book.active.append(row)
    book.save("a.xlsx")
    document = command("a.xlsx", write("c.xml", UBL.replace("\n", "\r\n  ")))
    assert len(document["approved_earlier"]) == 2


def test_an_invoice_that_is_really_sent_twice_is_caught(command):
    command(write("march.csv", HEADER, A, B))
    for _ in range(2):
        assert verdicts(command(write("april.csv", HEADER, C, A))) == [
            "approved",
            "rejected duplicate",
        ]
    assert verdicts(command(write("march.csv", HEADER, A, B, B)))[2] == "rejected duplicate"
    twice = command(write("a.xml", UBL), write("b.xml", UBL))
    assert verdicts(twice) == ["approved", "rejected duplicate"]


def test_another_account_or_a_correction_is_another_entry(command):
    header, row = "Supplier,Invoice,Date,Net,VAT,Total,IBAN", "A,{},2024-01-0{},10,{},12,{}"
    one, other = "GB82WEST12345698765432", "GB33BUKB20201555555555"
    command(write("a.csv", header, row.format(1, 1, 2, one), row.format(2, 2, 3, one)))
    edited = write("a.csv", header, row.format(1, 1, 2, other), row.format(2, 2, 2, one))
    assert verdicts(command(edited)) == [
        "review duplicate bank_account_changed",
        "review duplicate",
    ]


def test_two_scans_of_one_name_are_two_entries(command):
    for content in ("one", "two", "two"):
        command(write("scan.png", content))
    assert len(Ledger("invoices.db").rows()) == 2


def troubled_invoices(chance):
    """Each is a list of rows. Many collide: by number, by day and total, by account or by order."""
    invoices = {}
    for _ in range(40):
        supplier = chance.choice(["Acme Ltd", "ACME Limited", "Bolt", "Crane plc"])
        number = (
            f"INV-{chance.randrange(25):0{chance.choice([1, 4])}}{chance.choice(['', '', 'A'])}"
        )
        head = f"{supplier},{number},2024-01-{chance.randrange(1, 15):02}"
        account = chance.choice(["", "", "", "GB82WEST12345698765432", "GB33BUKB20201555555555"])
        tail = f"{chance.choice(['', '', 'P1'])},{account}"
        shares = chance.sample([100, 150, 200, 300, 450], chance.choice([1, 1, 2, 3]))
        invoices[head] = [f"{head},{share},Depot {n},{tail}" for n, share in enumerate(shares)]
    return list(invoices.values())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_shuffling_splitting_renaming_or_repeating_never_changes_the_total_approved(command, seed):
    chance = random.Random(seed)
    invoices = troubled_invoices(chance)
    options = ["--orders", write("o.csv", "PO,Amount", "P1,1200")]
    options += ["--policy", write("p.toml", "approval_limit = 800")]

    def approved(ledger, files, copies=1):
        shutil.rmtree("inbox", ignore_errors=True)
        for some in filter(None, files):
            rows = [row for invoice in some for row in invoice] * copies
            chance.shuffle(rows)
            write(f"inbox/{chance.random()}.csv", f"{HEADER},Cost centre,PO,IBAN", *rows)
        shown = command(Path("inbox"), "--db", ledger, *options)["invoices"]
        rows = Ledger(ledger).rows().values()
        return [
            sum(Decimal(i["total"]) for i in found if i["decision"] == "approved")
            for found in (shown, rows)
        ]

    def split():
        chance.shuffle(invoices)
        return [invoices[n::3] for n in range(3)]

    wanted = approved("first.db", [invoices])
    assert 0 < wanted[0] == wanted[1] < sum(int(row.split(",")[3]) for i in invoices for row in i)
    arrangements = [(split(), 1), ([invoices], 2), ([*split(), invoices], 1)]
    for number, arrangement in enumerate(arrangements):
        assert approved(f"{number}.db", *arrangement) == wanted
        assert approved("first.db", *arrangement) == wanted
