import re

import pytest

from graphs.invoice_validation.cli import SAMPLE
from tests.graphs.invoice_validation.files import HEADER, UBL, export, verdicts, write


def test_the_sample(command):
    assert verdicts(command("--sample")) == [
        *["approved"] * 3,
        *("rejected duplicate", "review over_receipt", "rejected totals", "approved"),
        *("review approval_limit", "review bank_account_changed"),
        *["approved"] * 3,
    ]


def test_fields_sums_dates_and_check_digits(command):
    rows = {
        "A,1,2024-01-01,,10,2,12.01,DE136695976,GB82 WEST 1234 5698 7654 32": "approved",
        ",2,2024-01-02,,10,2,12,,": "review missing_field",
        "B,3,2024-01-03,,10,2,12.02,,": "review totals",
        "B,8,2024-01-08,,10,2,14,,": "rejected totals",
        "B,4,2999-01-01,,10,2,12,,": "review future_date",
        "B,5,2024-01-05,2024-01-01,10,2,12,,": "review due_date",
        "B,6,soon,,10,2,12,,": "review invalid_date",
        "C,7,2024-01-07,,10,2,12,DE136695977,GB83WEST12345698765432": "review iban vat_id",
    }
    file = write("a.csv", "Supplier,Invoice,Date,Due,Net,VAT,Total,VAT ID,IBAN", *rows)
    assert verdicts(command(file)) == list(rows.values())


def test_quantity_times_price_is_for_review(command):
    assert verdicts(command(write("a.xml", UBL.replace(">40.00<", ">41.00<")))) == [
        "review line_amount"
    ]


def test_duplicates_in_the_batch_and_in_the_ledger(command):
    rows = {
        "Acme Ltd,INV-0042,2024-01-01,10": "approved",
        "ACME LTD,INV-0042,2024-01-01,10.00": "rejected duplicate",
        "ACME Limited,INV-0042,2024-02-01,10": "review duplicate",
        "Acme Ltd,INV-0042,2024-01-02,11": "review duplicate",
        "Acme Ltd,inv 42,2024-01-03,12": "review near_duplicate",
        "Acme Ltd,REF-00077,2024-01-01,10": "review near_duplicate",
        "Acme Ltd,INV-0042,2024-01-01,-10": "approved",
        "Other Ltd,INV-0042,2024-01-01,10": "approved",
    }
    first = command(write("a.csv", HEADER, *rows))
    assert verdicts(first) == list(rows.values())
    assert verdicts(command("a.csv")) == verdicts(first)
    assert (
        verdicts(command(write("a.csv", HEADER, *rows, "New,1,2024-01-01,1")))[-2:]
        == ["approved"] * 2
    )
    resent = command(write("later.csv", HEADER, next(iter(rows))))
    assert verdicts(resent) == ["rejected duplicate"]
    assert "in the ledger" in resent["invoices"][0]["findings"][0]["message"]


@pytest.mark.parametrize(
    "again",
    [
        "Acme Ltd,INV-0042A,2024-02-01,10",
        "Acme Ltd,INV-0042 copy,2024-02-01,11",
        "Acme Ltd,INV-0042/1,2024-02-01,10",
        "Acme Ltd,Copy of INV-0042,2024-02-01,10",
        "The Acme Co. Limited,42,2024-02-01,10",
        "ACME GmbH & Co. KG,INV42,2024-02-01,10",
    ],
)
def test_a_number_sent_again_in_another_form_is_held(command, again):
    others = [
        "Acme Ltd,INV-0043,2024-03-01,10",
        "Acme Ltd,24-1,2024-03-02,1",
        "Acme,24-2,2024-03-03,1",
    ]
    found = verdicts(command(write("a.csv", HEADER, again, "Acme,INV-0042,2024-01-01,10", *others)))
    assert found == ["review near_duplicate", *["approved"] * 4]


def test_parts_of_one_invoice_with_nothing_to_tell_them_apart_are_all_held(command):
    files = write("a.csv", HEADER, "A,1,2024-01-01,60"), write("b.csv", HEADER, "A,1,2024-01-01,70")
    assert verdicts(command(*files)) == ["review duplicate"] * 2


@pytest.mark.parametrize("filler", ["-", "n/a", "None", "GB000000000"])
def test_a_placeholder_matches_no_vendor(command, filler):
    vendors = write("v.csv", "Name,VAT number,IBAN", f"Acme,{filler},{filler}")
    rows = [f"Who,1,2024-01-01,1,{filler}", "Who,2,2024-01-02,2,", "Acme,3,2024-01-03,3,"]
    document = command(write("a.csv", f"{HEADER},VAT number", *rows), "--vendors", vendors)
    assert verdicts(document) == ["review unknown_vendor"] * 2 + ["approved"]


@pytest.mark.parametrize("first", ["Mueller GmbH", "70001", None])
def test_one_bill_under_two_forms_of_its_supplier_is_held(command, first):
    lines = (
        [HEADER, f"{first},7,2024-01-01,5"] if first else ["Invoice,Date,Total", "7,2024-01-01,5"]
    )
    command(write("a.csv", *lines))
    assert verdicts(command(write("a.csv", HEADER, "Müller,7,2024-01-01,5"))) == [
        "review near_duplicate"
    ]


def test_an_account_under_an_unknown_header_is_still_checked(command):
    vendors = write("v.csv", "Name,Bank details", "A,GB82WEST12345698765432")
    file = write("a.csv", f"{HEADER},Remit to", "A,1,2024-01-01,5,GB33 BUKB 2020 1555 5555 55")
    assert verdicts(command(file, "--vendors", vendors)) == ["review bank_account_changed"]


def test_receipts_count_what_was_received(command):
    orders = write("o.csv", "Order,Item,Quantity,Price", "P1,Paper,10,5")
    receipts = write("r.csv", "Order,Item,Quantity,Received", "P1,Paper,10,2")
    file = write("a.csv", f"{HEADER},PO", "A,1,2024-01-01,50,P1")
    assert verdicts(command(file, "--orders", orders, "--receipts", receipts)) == [
        "review over_receipt"
    ]


def test_an_einvoice_that_is_collected_by_direct_debit_is_held(command):
    file = write("a.xml", re.sub(r"(<cbc:PaymentMeansCode[^>]*>)\d+", r"\g<1>59", UBL))
    assert verdicts(command(file)) == ["review direct_debit"]


def test_uk_accounts(command):
    vendors = write("v.csv", "Name,Sort code,Account number", "A,01-02-03,00123456")
    rows = {
        "A,1,2024-01-01,1,10203,123456,": "approved",  # as a spreadsheet leaves them
        "A,2,2024-01-02,2,01-02-03,00123457,": "review bank_account_changed",
        "A,3,2024-01-03,3,,,GB82WEST12345698765432": "review bank_account_changed",
        "A,4,2024-01-04,4,,,GB24BARC01020300123456": "approved",
    }
    file = write("a.csv", f"{HEADER},Sort code,Account no,IBAN", *rows)
    policy = write("p.toml", "severity.IBAN = 'Note'")
    found = command(file, "--vendors", vendors, "--policy", policy)
    assert [v.removesuffix(" iban") for v in verdicts(found)] == list(rows.values())


def test_every_account_of_an_einvoice_is_checked(command):
    means = re.search(r"<cac:PaymentMeans>.*</cac:PaymentMeans>", UBL, re.S)[0]
    strange = means.replace("DE89370400440532013000", "GB33BUKB20201555555555")
    file = write("a.xml", UBL.replace(means, means + strange))
    (invoice,) = command(file, "--vendors", SAMPLE / "vendors.csv")["invoices"]
    assert [f["message"] for f in invoice["findings"]] == [
        "It asks for payment to GB33BUKB20201555555555, not DE89370400440532013000."
    ]


@pytest.mark.parametrize(
    ("tag", "amount", "due", "verdict", "action"),
    [
        ("PayableRoundingAmount", 9000, 9476, "review amount_due approval_limit", "hold"),
        ("PrepaidAmount", -100, 576, "review amount_due", "hold"),
        ("PrepaidAmount", 400, 76, "approved amount_due", "pay"),
    ],
)
def test_what_an_einvoice_asks_for_is_what_counts(command, tag, amount, due, verdict, action):
    new = (
        f'<cbc:{tag} currencyID="EUR">{amount}</cbc:{tag}><cbc:PayableAmount currencyID="EUR">{due}'
    )
    file = write("a.xml", re.sub(r"<cbc:PayableAmount [^<]*", new, UBL))
    document = command(file, "--policy", write("p.toml", "approval_limit = 1000"))
    assert verdicts(document) == [verdict]
    assert document["totals"] == [
        {"action": action, "currency": "EUR", "count": 1, "amount": f"{due}.00"}
    ]


def test_a_policy_as_people_type_it(command):
    lines = ["Approval_Limit = { gbp = 5 }", "[Severity]", "Approval-Limit = 'Reject'"]
    file = write("a.csv", HEADER, "A,1,2024-01-01,£5", "A,2,2024-01-02,£6")
    document = command(file, "--policy", write("p.toml", *lines))
    assert verdicts(document) == ["approved", "rejected approval_limit"]


@pytest.mark.parametrize(
    "orders",
    [
        ["PO Number,Order Value", "P1,480"],
        ["Order,*ContactName,PO Amount", "P1,A,480"],
        ["Order,Supplier,Item,Qty,Price", "P1,A,Door,2,200", ",,Hinge,8,10"],
        ["Order,Item,Qty,Price,Order Total", "P1,Door,2,200,480", "P1,Hinge,8,10,480"],
    ],
)
def test_orders_as_they_are_exported(command, orders):
    file = write("a.csv", f"{HEADER},PO", "A,1,2024-01-01,480,P1", "A,2,2024-01-02,1,P1")
    document = command(file, "--orders", write("o.csv", *orders))
    assert verdicts(document) == ["approved", "review over_order"]


def test_vendors_and_bank_accounts(command):
    one, other = "GB82WEST12345698765432", "GB33BUKB20201555555555"
    vendors = write("v.csv", "Name;IBAN", f"Acme Ltd;{one}", "Bolt;")
    rows = [f"ACME,1,2024-01-01,1,{other}", f"Bolt,2,2024-01-01,2,{one}", "Who,3,2024-01-01,3,"]
    assert verdicts(command(write("a.csv", f"{HEADER},IBAN", *rows), "--vendors", vendors)) == [
        *("review bank_account_changed", "approved", "review unknown_vendor")
    ]
    later = write("b.csv", f"{HEADER},IBAN", f"Bolt,4,2024-02-01,4,{other}")
    assert verdicts(command(later)) == ["review bank_account_changed"]


def test_orders_count_every_invoice_across_runs(command):
    options = [
        *("--orders", write("o.csv", "PO,Supplier,Amount", "P1,A,100", "P2,A,100")),
        *("--receipts", write("r.csv", "PO,Amount", "P1,60", "P1,40", "P2,10")),
        *("--policy", write("p.toml", "match_tolerance_percent = 2", "require_order = true")),
    ]
    assert verdicts(command(write("a.csv", f"{HEADER},PO", "A,1,2024-01-01,60,P1"), *options)) == [
        "approved"
    ]
    rows = {
        "A,1,2024-01-02,60,P1": "review duplicate",
        "A,2,2024-01-02,42,P1": "approved",
        "A,3,2024-01-03,1,p1": "review over_order over_receipt",
        "A,4,2024-01-04,-5,P1": "approved",
        "A,5,2024-01-05,4,P1": "approved",
        "B,6,2024-01-06,20,P2": "review order_supplier over_receipt",
        "A,7,2024-01-07,1,P9": "review unknown_order",
        "A,8,2024-01-08,1,": "review no_order",
    }
    assert verdicts(command(write("b.csv", f"{HEADER},PO", *rows), *options)) == list(rows.values())


def test_a_price_above_the_order_and_a_policys_own_severity(command):
    orders = write("o.csv", "Order,Item,Qty,Price", "PO-103,Desk lamp,20,35")
    policy = write("p.toml", "approval_limit = 400", "[severity]", 'over_price = "reject"')
    document = command(write("a.xml", UBL), "--orders", orders, "--policy", policy)
    assert verdicts(document) == ["rejected over_price approval_limit"]


def test_decisions_do_not_depend_on_the_number_of_workers(command):
    file = export("a.csv", 200)
    one, many = (command(file, "--concurrency", n, "--db", f"{n}.db") for n in (1, 16))
    assert one == many and "rejected duplicate" in verdicts(one)


@pytest.mark.parametrize(
    ("option", "name", "content", "cause"),
    [
        ("--policy", "p.toml", "aproval_limit = 5", "aproval_limit"),
        ("--policy", "p.toml", "approval_limit = ", "Invalid value"),
        ("--policy", "p.toml", "severity.iban = “note”", "curly quotes"),
        ("--policy", "p.toml", "```toml\napproval_limit = 5\n```", "code fence"),
        ("--vendors", "v.csv", "a,b", "needs the columns name"),
        ("--orders", "o.csv", "PO,Amount\nP1,lots", "o.csv:2"),
        ("--receipts", "r.csv", "PO,Amount", "--orders"),
        ("--expected", "e.csv", "source,decision\nb.csv:2,approved", "b.csv:2"),
        ("--db", "x.db", "not a database, but long enough to be looked at", "not a database"),
        ("--out", "a.csv", f"{HEADER}\nA,1,2024-01-01,5", "overwritten"),
    ],
)
def test_a_bad_side_file_stops_the_run_and_is_left_as_it_was(command, option, name, content, cause):
    file, side = write("a.csv", HEADER, "A,1,2024-01-01,5"), write(name, content)
    assert cause in command(file, option, side, status=2)
    assert side.read_text() == content


def test_a_broken_check_and_a_misspelt_severity_are_named(command, monkeypatch):
    file, policy = write("a.csv", HEADER, "A,1,2999-01-01,5"), "severity.futur_date = 'reject'"
    assert "future_date meant" in command(file, "--policy", write("p.toml", policy))["notices"][0]

    def typo(invoice, context):
        return invoice.vendor

    monkeypatch.setattr("graphs.invoice_validation.checks.CHECKS", [typo])
    assert "typo broke on a.csv:2" in command(file, "--db", "new.db", status=2)
