"""One bill is paid once, for what is due by the latest that is known."""

import re
from decimal import Decimal
from pathlib import Path

import pytest

from graphs.invoice_validation.cli import main
from graphs.invoice_validation.ledger import Ledger
from tests.graphs.invoice_validation.files import (
    HEADER,
    actions,
    answers,
    einvoice,
    to_pay,
    verdicts,
    write,
)

SELLER = "Beispiel Bürobedarf GmbH"
BILL = "A,1,2024-01-01,900"
ONE, OTHER = "GB82WEST12345698765432", "GB33BUKB20201555555555"


@pytest.fixture
def limit():
    return "--policy", write("p.toml", "approval_limit = 100")


def approve_all(command):
    return command("--answers", answers(*command("--waiting")["invoices"]))


@pytest.mark.parametrize(
    "booking",
    [
        ["Number,Partner,Reference,Date,Total", f"BILL/2024/7,{SELLER},R-1,2024-05-09,476"],
        ["Number,Partner,Reference,Date,Total", f"BILL/2024/7,{SELLER},R-1,2024-05-09,400"],
        [HEADER, "70001,R-1,2024-05-09,476"],
        [HEADER, "Beispiel Nord,R1,2024-05-09,476"],
    ],
    ids=["by reference", "booked net", "by creditor", "under another name"],
)
def test_an_einvoice_and_its_booking_in_either_order(command, booking):
    files = [einvoice("R-1", "2024-05-01"), write("books.csv", *booking)]
    for database, (first, second) in {"a.db": files, "b.db": files[::-1]}.items():
        assert to_pay(command(first, "--db", database)) > 0
        assert to_pay(command(second, "--db", database)) == 0


@pytest.mark.parametrize(
    ("column", "cell", "due"),
    [("Status", "Paid", 0), ("Amount due", "76", 76), ("Status", "Disputed", 476)],
)
def test_what_the_books_say_is_true_of_the_einvoice(command, column, cell, due):
    books = write("books.csv", f"{HEADER},{column}", f"{SELLER},R-1,2024-05-01,476,{cell}")
    xml = einvoice("R-1", "2024-05-01")
    document = command(xml, books)
    assert actions(document)[0] == f"hold {due}.00" and to_pay(document) <= due % 476
    assert command(xml, books)["invoices"][0]["id"] == document["invoices"][0]["id"]
    assert to_pay(command(xml)) == 0


@pytest.mark.parametrize(
    ("name", "later", "due"),
    [
        ("a.csv", [f"{HEADER},Amount due", f"{BILL},300"], 300),
        ("b.csv", [f"{HEADER},Amount paid", f"{BILL},600", "Z,9,2024-01-01,1,1"], 300),
        ("a.csv", [f"{HEADER},Status", f"{BILL},Paid"], 0),
        ("b.csv", ["Supplier,Number,Reference,Date,Total,Status", "A,77,1,2024-01-05,900,Paid"], 0),
        ("b.csv", [f"{HEADER},Type", "A,1,2024-02-01,600,Payment", "Z,9,2024-01-01,1,Bill"], 300),
    ],
    ids=["less due", "in another file", "paid", "booked and paid", "a payment"],
)
def test_a_waiting_bill_follows_the_latest(command, limit, name, later, due):
    first = write("monday/a.csv", HEADER, BILL, "Y,8,2024-01-01,2")
    stale, _ = command(first, *limit)["invoices"]
    for _ in range(2):
        command(write(name, *later), *limit)
    command(first, *limit)  # the older export takes nothing back
    refused = command("--answers", answers(stale))
    assert to_pay(refused) == 0 and "has changed since" in refused["notices"][0]
    assert to_pay(approve_all(command)) == due


def test_a_dispute_that_has_ended_frees_the_bill_and_a_payment_does_not(command):
    header = f"{HEADER},Status"
    command(write("a.csv", header, f"{BILL},Disputed", "B,2,2024-01-01,5,Paid"))
    document = command(write("a.csv", header, f"{BILL},Open", "B,2,2024-01-01,5,Open"))
    assert actions(document) == ["pay 900.00", "hold 5.00"]


def test_an_export_without_the_column_does_not_end_a_dispute(command):
    command(write("a.csv", f"{HEADER},Status", f"{BILL},Disputed"))
    for _ in range(2):
        assert verdicts(command(write("a.csv", HEADER, BILL))) == ["review held_earlier"]


def test_a_payment_in_the_same_table(command):
    rows = {
        "A,1,2024-01-01,900,Bill": "hold 300.00",
        "A,2,2024-01-02,50,Bill": "pay 50.00",
        "B,3,2024-01-01,70,Bill": "hold 70.00",
        "B,4,2024-03-01,80,Bill": "pay 80.00",
    }
    payments = ["A,1,2024-02-01,600,Payment", "B,BACS,2024-02-01,70,Payment"]
    assert actions(command(write("a.csv", f"{HEADER},Type", *rows, *payments))) == [*rows.values()]


def test_a_correction_adds_only_its_difference(command):
    assert to_pay(command(einvoice("R-1", "2024-05-01"))) == 476
    command(einvoice("R-2", "2024-05-02", 15, code=384, refers_to="R-1"))
    assert to_pay(approve_all(command)) == 238
    command(einvoice("R-3", "2024-05-03", 20, code=384, refers_to="R-2"))
    assert to_pay(approve_all(command)) == 238


@pytest.mark.parametrize("number", ["R-2", "R-1"])
def test_a_correction_takes_the_place_of_a_bill_that_was_not_paid(command, limit, number):
    original = einvoice("R-1", "2024-05-01").rename("original.xml")
    correction = einvoice(number, "2024-05-02", 5, code=384, refers_to="R-1")
    assert actions(command(original, correction, "--db", "both.db")) == [
        "hold 476.00",
        "hold 238.00",
    ]
    command(original, *limit)
    assert "now has the id" in command(correction)["notices"][0]
    assert to_pay(approve_all(command)) == 238


def test_an_original_that_comes_after_its_correction_is_held(command):
    command(einvoice("R-2", "2024-05-02", 5, code=384, refers_to="R-1"))
    assert to_pay(approve_all(command)) == 238
    assert verdicts(command(einvoice("R-1", "2024-05-01"))) == ["review corrected"]
    assert to_pay(approve_all(command)) == 0


def test_rejecting_a_correction_leaves_the_original_to_pay(command):
    files = (
        einvoice("R-1", "2024-05-01"),
        einvoice("R-2", "2024-05-02", 5, code=384, refers_to="R-1"),
    )
    original, correction = command(*files)["invoices"]
    rows = [f"{correction['id']},rejected,x,y", f"{original['id']},approved,x,y"]
    assert to_pay(command("--answers", write("r.csv", "id,decision,reviewer,reason", *rows))) == 476


@pytest.mark.parametrize("order", ["102", "021", "210"])
def test_a_chain_of_corrections_in_any_order_pays_the_last(command, order):
    files = [einvoice("R-0", "2024-05-01")]
    for n in (1, 2):
        files.append(
            einvoice(f"R-{n}", f"2024-05-0{n + 1}", 10 + n, code=384, refers_to=f"R-{n - 1}")
        )
    paid = sum(to_pay(command(files[int(n)])) for n in order)
    assert paid + to_pay(approve_all(command)) == Decimal("571.20")


@pytest.mark.parametrize(
    ("rows", "owed"),
    [
        (["R-1,2024-05-01,476,Paid"], 238),
        (["R-1,2024-05-01,476,Void"], 714),
        (["R-1,2024-05-01,476,Open", "R-2,2024-05-02,714,Open"], 714),
    ],
    ids=["paid elsewhere", "void", "booked as a new bill"],
)
def test_a_correction_counts_what_the_books_know(command, rows, owed):
    books = write("books.csv", f"{HEADER},Status", *(f"{SELLER},{row}" for row in rows))
    paid = to_pay(command(books))
    correction = command(einvoice("R-2", "2024-05-02", 15, code=384, refers_to="R-1"))["invoices"]
    assert paid + to_pay(command("--answers", answers(*correction))) == owed


def test_a_credit_note_counts_once_and_only_against_what_was_paid(command):
    credit = einvoice("G-1", "2024-05-02", 5, code=384, refers_to="R-1")
    credit.write_text(as_credit_note(credit.read_text("utf-8")), "utf-8")
    assert actions(command(credit)) == ["pay -238.00"]
    books = write("books.csv", f"{HEADER},Amount due", f"{SELLER},R-1,2024-05-01,476,238")
    assert actions(command(books)) == ["hold 238.00"]
    command(einvoice("R-1", "2024-05-01", means=48), "--db", "held.db")
    assert verdicts(command(credit, "--db", "held.db")) == ["review related"]


def as_credit_note(xml):
    xml = re.sub(r"<cbc:DueDate>.*?</cbc:DueDate>", "", xml).replace(">384<", ">381<")
    xml = xml.replace("InvoicedQuantity", "CreditedQuantity")
    return re.sub(r"Invoice(?=Line|TypeCode|-2|[ >\n])", "CreditNote", xml)


def test_a_payment_is_remembered_for_a_bill_that_comes_later(command):
    books = write("a.csv", f"{HEADER},Type", "A,1,2024-02-01,600,Payment", "Z,9,2024-01-01,1,Bill")
    for _ in range(2):
        command(books)
    assert actions(command(write("b.csv", HEADER, BILL))) == ["hold 300.00"]


def test_a_table_of_payments_alone_counts_against_a_bill_and_a_correction(command):
    rows = ["A,1,2024-02-01,600,Payment", f"{SELLER},R-1,2024-05-02,476,Payment"]
    listed = command(write("a.csv", f"{HEADER},Type", *rows))["invoices"]
    rejections = (f"{payment['id']},rejected,x,y" for payment in listed)
    command("--answers", write("r.csv", "id,decision,reviewer,reason", *rejections))
    command(
        write("b.csv", HEADER, BILL), einvoice("R-2", "2024-05-03", 15, code=384, refers_to="R-1")
    )
    assert actions(approve_all(command)) == ["pay 300.00", "pay 238.00"]


def payments(number, *amounts):
    rows = (f"{SELLER},{number},2024-06-01,{amount},Payment" for amount in amounts)
    return write("books.csv", f"{HEADER},Type", *rows, "Z,9,2024-01-01,1,Bill")


def test_a_payment_of_an_approval_is_not_deducted_again(command):
    command(einvoice("R-1", "2024-05-01"))
    command(payments("R-1", 476))
    command(einvoice("R-1", "2024-05-02", 15, code=384))
    assert to_pay(approve_all(command)) == 238


def test_payments_add_up_to_what_a_prepayment_has_left(command, limit):
    command(einvoice("R-1", "2024-05-01", prepaid=200), *limit)
    for amounts, due in [([138], "138.00"), ([138, 138], "0.00")]:
        command(payments("R-1", *amounts))
        assert actions(command("--waiting")) == [f"hold {due}"]


def test_a_review_knows_the_vendors_code_without_the_list(command):
    vendors = "--vendors", write("v.csv", "Name,Code", f"{SELLER},70001")
    command(write("books.csv", HEADER, "70001,R-1,2024-05-01,476"), *vendors)
    command(einvoice("R-2", "2024-05-02", 15, code=384, refers_to="R-1"), *vendors)
    assert to_pay(approve_all(command)) == 238


def test_a_reference_with_other_punctuation_is_the_same(command):
    rows = ["BILL/7,A,INV-2024-007,2024-05-01,5", "BILL/31,A,INV2024007,2024-05-19,5"]
    document = command(write("a.csv", "Number,Partner,Reference,Date,Total", *rows))
    assert verdicts(document) == ["approved", "review near_duplicate"]


def test_bills_wait_for_as_long_as_their_suppliers_credit_note_does(command):
    bill = write("a.csv", HEADER, BILL)
    (credit,) = command(write("b.csv", f"{HEADER},Status", "A,2,2024-01-02,-400,Zq"))["invoices"]
    assert verdicts(command(bill)) == ["review open_credit"]
    assert to_pay(command("--answers", answers(credit))) == -400
    assert to_pay(command(bill)) == 900


@pytest.mark.slow
def test_a_bills_history_on_postgresql(command, postgres, limit):
    def run(*args):
        return command(*args, "--db", postgres)

    assert to_pay(run(einvoice("R-1", "2024-05-01", 1))) == Decimal("47.60")
    run(
        einvoice("R-2", "2024-05-02"),
        einvoice("R-3", "2024-05-03", 6, code=384, refers_to="R-1"),
        *limit,
    )
    run(payments("R-2", 400))
    assert actions(approve_all(run)) == ["pay 76.00", "pay 238.00"]
    elsewhere = write("a.csv", f"{HEADER},IBAN", f"{SELLER},R-4,2024-06-04,5,{ONE}")
    assert verdicts(run(elsewhere)) == ["review bank_account_changed"]


def test_a_second_copy_is_paid_only_for_an_amount_that_the_reviewer_writes(command):
    rows = [f"{BILL},2024-02-01", f"{BILL},2024-03-01"]
    first, second = command(write("a.csv", f"{HEADER},Due date", *rows))["invoices"]
    assert (first["action"], second["action"]) == ("pay", "hold")
    refused = command("--answers", answers(second))
    assert to_pay(refused) == 0 and "approved already" in refused["notices"][0]

    def paying(amount):
        return write(
            "r.csv", "id,decision,reviewer,reason,pay", f"{second['id']},approved,x,y,{amount}"
        )

    assert "at most its total" in command("--answers", paying("901"), status=2)
    assert "more than nothing" in command("--answers", paying("-5"), status=2)
    assert "two decimals" in command("--answers", paying("1.000"), status=2)
    assert to_pay(command("--answers", paying("450.00"))) == 450


def test_a_prepayment_that_is_known_late_still_counts(command):
    advance = einvoice("V-1", "2024-05-01", 5, code=386)
    final = einvoice("R-9", "2024-05-20")
    assert to_pay(command(write("books.csv", HEADER, f"{SELLER},V-1,2024-05-01,238"))) == 238
    assert [to_pay(command(file)) for file in (advance, final)] == [0, 0]
    assert [to_pay(command(file, "--db", "b.db")) for file in (final, advance)] == [476, 0]


@pytest.mark.parametrize(
    ("final", "wanted"),
    [
        ({"prepaid": 238}, "pay 238.00"),
        ({"prepaid": 238, "refers_to": "V-1"}, "pay 238.00"),
        ({"prepaid": 100}, "hold 376.00"),
        ({}, "hold 476.00"),
    ],
)
def test_a_final_invoice_must_deduct_its_prepayment(command, final, wanted):
    orders = "--orders", write("o.csv", "Order,Amount", "PO-103,400")
    assert to_pay(command(einvoice("V-1", "2024-05-01", 5, code=386), *orders)) == 238
    document = command(einvoice("R-9", "2024-05-20", **final), *orders)
    assert actions(document) == [wanted]
    assert ("prepayment" in verdicts(document)[0]) == wanted.startswith("hold")
    if wanted.startswith("hold"):
        assert to_pay(approve_all(command)) == 238
    assert verdicts(command(einvoice("R-10", "2024-05-21", 1))) == ["approved"]


def test_two_copies_with_two_accounts_are_both_held_and_neither_is_lost(command):
    file = write("a.csv", f"{HEADER},IBAN", f"{BILL},{ONE}", f"{BILL},{OTHER}")
    document = command(file)
    assert actions(document) == ["hold 900.00"] * 2
    assert to_pay(command("--answers", answers(document["invoices"][1]))) == 900


def test_the_account_of_a_credit_note_is_not_the_suppliers(command):
    header = f"{HEADER},IBAN"
    command(write("a.csv", header, f"{BILL},{ONE}"))
    rows = [f"A,2,2024-01-02,-5,{OTHER}", f"A,3,2024-01-03,6,{ONE}"]
    assert verdicts(command(write("b.csv", header, *rows))) == ["approved"] * 2
    later = write("c.csv", header, f"A,4,2024-01-04,7,{OTHER}")
    assert verdicts(command(later)) == ["review bank_account_changed"]


def test_a_vendors_code_and_its_name_are_one_supplier(command):
    vendors = "--vendors", write("v.csv", "Name,Code", "Alder Ltd,V100")
    command(write("a.csv", HEADER, "V100,1,2024-01-01,5"), *vendors)
    again = write("b.csv", HEADER, "Alder,1,2024-02-01,6")
    assert verdicts(command(again, *vendors)) == ["review duplicate"]


@pytest.fixture
def full_disk():
    if not Path("/dev/full").exists():
        pytest.skip("This system has no /dev/full.")
    Path("full.csv").symlink_to("/dev/full")
    return "--out", "full.csv"


def test_output_that_cannot_be_written_loses_no_bill(command, full_disk):
    file = write("a.csv", HEADER, BILL, "Y,8,2999-01-01,1", "Z,9,2999-01-01,2")
    assert "No space" in command(file, "--report", "r.html", *full_disk, status=2)
    assert not Path("r.html").read_text()
    other = command(write("b.csv", HEADER, "B,2,2024-01-01,5"))
    assert to_pay(other) == 5 and "approved 1 more" in other["notices"][0]
    renamed = write("c.csv", HEADER, BILL)
    assert [to_pay(command(given)) for given in (renamed, file)] == [900, 0]


def test_nor_does_it_lose_a_reviewers_approval(command, limit, full_disk):
    signed = answers(*command(write("a.csv", HEADER, BILL), *limit)["invoices"])
    command("--answers", signed, *full_disk, status=2)
    assert to_pay(command("--waiting")) == 0
    assert [to_pay(command("--answers", signed)) for _ in range(2)] == [900, 0]


def test_a_bill_that_nobody_was_told_to_pay_still_follows_the_latest(command, full_disk):
    command(write("a.csv", f"{HEADER},Status", f"{BILL},Open"), *full_disk, status=2)
    assert actions(command(write("a.csv", f"{HEADER},Status", f"{BILL},Paid"))) == ["hold 0.00"]


@pytest.mark.parametrize(
    ("part", "options", "is_given_back"),
    [("totals", [], True), ("totals", ["--out", "pay.csv"], False), ("details", [], False)],
)
def test_a_closed_pipe_gives_the_bill_back_if_nobody_saw_it(
    monkeypatch, part, options, is_given_back
):
    def closed(_):
        raise BrokenPipeError

    monkeypatch.setattr(f"graphs.invoice_validation.output.terminal.show_{part}", closed)
    assert main([str(write("a.csv", HEADER, BILL)), *options]) == (2 if is_given_back else 0)
    assert bool(Ledger("invoices.db").not_handed_over()) == is_given_back


def test_a_batch_reads_only_the_rows_that_bear_on_it(command, monkeypatch):
    rows = [f"A,{n}00,2024-01-01,{n},{ONE}" for n in range(1, 100)]
    command(write("a.csv", f"{HEADER},IBAN", *rows))
    read = set()
    select = Ledger._select

    def counting(ledger, queries):
        found = select(ledger, queries)
        read.update(row["number"] for row in found.values())
        return found

    monkeypatch.setattr(Ledger, "_select", counting)
    later = write("b.csv", f"{HEADER},IBAN", f"A,0700,2024-03-01,1000,{OTHER}")
    assert verdicts(command(later)) == ["review near_duplicate bank_account_changed"]
    assert read == {"700", "0700"}
