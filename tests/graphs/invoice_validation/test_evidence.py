"""Only what was understood is approved."""

import csv
import random
import shlex
from collections import defaultdict
from datetime import date
from decimal import Decimal

import pytest

from graphs.invoice_validation.invoice import Invoice
from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.readers import Batch, read_invoices
from graphs.invoice_validation.run import validate
from tests.graphs.invoice_validation.files import (
    HEADER,
    UBL,
    actions,
    einvoice,
    verdicts,
    write,
)

# A column, its cell beside a total of 100, and the verdict.
COLUMNS = [
    *(("Status", word, "approved") for word in ("Open", "AUTHORISED", "Überfällig", "")),
    *(("Status", word, "review status") for word in ("Disputed", "Paid", "Zq", "3", "Partial")),
    ("Currency", "Points", "review currency"),
    ("Type", "Purchase invoice", "approved"),
    *(("Type", word, "review document_type") for word in ("Pro forma invoice", "Sales", "Zq")),
    ("Payment method", "BACS", "approved"),
    ("Payment method", "Direct Debit", "review direct_debit"),
    *(("Payment method", word, "review payment_means") for word in ("Amex 1005", "SEPA")),
    *((header, "no", "approved") for header in ("On hold", "Disputed", "Reversed")),
    *((header, "✓", "review status") for header in ("On hold", "Disputed", "Reversed")),
    *(("Paid", mark, "review status") for mark in ("✓", "Yes", "1")),
    *(("Paid", mark, "approved") for mark in ("No", "0", "")),
    ("Paid", "Unpaid", "approved"),
    ("Remarks", "do not pay", "review remark"),
    ("Account", "1100 Accounts Receivable", "review remark"),
    ("Approved", "No", "review unread_column"),
    ("Paid", "40", "approved amount_due"),
    *(("Memo", text, "review remark") for text in ("PAID", "Void: wrong firm", "200.00")),
    *(("Memo", text, "approved") for text in ("To be paid by Friday", "Unpaid leave")),
    ("IBAN", "Direct debit", "review direct_debit"),
    ("Due date", "On receipt", "approved invalid_date"),
    ("Date paid", "2024-02-01", "review status"),
    ("Payment date", "2024-02-01", "review status"),
    ("Balance", "100.00", "approved"),
    ("Amount due", "40", "approved amount_due"),
    ("Amount due", "", "review missing_field"),
    ("Amount due", "0", "review amount_due"),
    ("Amount due", "-40", "review amount_due amount_due"),
    ("Amount due", "see note", "review invalid_amount"),
    ("Amount due", "#REF!", "review error_cell"),
    *(
        (header, cell, "review unread_column")
        for header, cell in {
            "Balance": "40.00",
            "Total to pay": "40",
            "Retention": "5",
            "Retention %": "5",
            "Einbehalt": "5,00 €",
            "Remaining": "0",
            "On account": "50.00",
            "Received to date": "50",
            "Exchange loss": "3",
            "Paid so far": "100",
            "Zq": "#N/A",
            "Checked": "N",
            "Done": "✔️",
            "Quote number": "Q7",
            "Workflow stage": "Zq",
            "DocKind": "Zq",
            "Cleared on": "2024-02-01",
            "Terms": "Cash",
            "Customer": "Birch Ltd",
            "": "12.50",
        }.items()
    ),
    *(
        (header, cell, "approved")
        for header, cell in {
            "Requested by": "Stores",
            "Approved by": "Stores",
            "Financial year": "2024",
            "Terms": "30",
            "Past Due": "30",
            "Approved": "Yes",
            "Email": "receivables@example.com",
            "Credit terms": "30 days",
            "Tel": "01632960000",
            "Adjustment": "0.00",
            "VAT rate": "20%",
            "Exchange rate": "1.17",
            "TaxType": "20% (VAT on Expenses)",
            "Created": "2024-01-02",
            "Approval state": "Approved",
            "Customer number": "4711",
            "Retention": "",
            "": "0",
        }.items()
    ),
]


def test_what_each_further_column_does_to_a_bill(command):
    files = [
        write(f"{n}.csv", f"{HEADER},{header}", f'S{n},{n + 1},2024-01-01,100,"{cell}"')
        for n, (header, cell, _) in enumerate(COLUMNS)
    ]
    found = verdicts(command(*files))
    assert [(*case[:2], verdict) for case, verdict in zip(COLUMNS, found, strict=True)] == COLUMNS


@pytest.mark.parametrize(
    ("header", "mark"), [("Signed off", "x"), ("Left", "12.50"), ("Status", "Approved")]
)
def test_an_empty_cell_beside_marked_ones_says_something_too(command, header, mark):
    file = write("a.csv", f"{HEADER},{header}", f"A,1,2024-01-01,5,{mark}", "B,2,2024-01-01,6,")
    assert actions(command(file))[1] == "hold 6.00"


@pytest.mark.parametrize("remark", ["Already paid", "250"])
def test_one_odd_remark_holds_only_its_own_row(command, remark):
    rows = [f"A,1,2024-01-01,5,{remark}", "B,2,2024-01-01,6,", "C,3,2024-01-01,7,"]
    document = command(write("a.csv", f"{HEADER},Remarks", *rows))
    assert actions(document) == ["hold 5.00", "pay 6.00", "pay 7.00"]


def test_a_list_of_payments_is_held_until_it_is_said_to_be_unpaid(command):
    file = write("a.csv", "Supplier,Invoice,Payment date,Total", "A,1,2024-01-01,5")
    document = command(file)
    assert actions(document) == ["hold 5.00"]
    assert "--column 'date=Payment date'" in document["invoices"][0]["findings"][0]["message"]
    assert actions(command(file, "--column", "date=Payment date")) == ["pay 5.00"]


def test_documents_that_are_no_bills(command):
    tables = [
        ["Supplier,Date,Total", "A,2024-01-01,5"],
        ["Invoice,Date,Total", "1,2024-01-01,6"],
        ["Supplier,Invoice,Total", "B,1,7"],
        ["Supplier,Reference,Order,Date,Total", "C,Desks 2,P1,2024-01-01,8"],
        ["Partner,Number,Date,Total", "D,INV/2024/0001,2024-01-01,9"],
        ["Sales invoices", "Name,Invoice,Date,Total", "E,1,2024-01-01,10"],
    ]
    document = command(*(write(f"{n}.csv", *lines) for n, lines in enumerate(tables)))
    assert verdicts(document) == ["review missing_field"] * 3 + ["review document_type"] * 2 + [
        "review status"
    ]


def test_a_title_or_a_heading_is_true_of_the_rows_below_it(command):
    rows = ["A,1,2024-01-01,5", "Already paid", "B,2,2024-01-01,6", "Not paid", "C,3,2024-01-01,7"]
    credit = write("b.csv", "Credit notes, May", HEADER, "D,4,2024-01-01,8")
    record = '{"name": "E", "invoice": "5", "date": "2024-01-01", "total": 9}'
    sales = write("c.json", f'{{"sales_invoices": [{record}]}}')
    document = command(write("a.csv", "Unpaid bills", HEADER, *rows), credit, sales)
    numbered = {"invoices": [invoice for invoice in document["invoices"] if invoice["number"]]}
    assert actions(numbered) == ["pay 5.00", "hold 0.00", "pay 7.00", "hold -8.00", "hold 9.00"]


@pytest.mark.parametrize(
    ("column", "wanted"), [("Note", "pay 5.00"), ("Vendor label", "hold 5.00")]
)
def test_a_heading_names_the_supplier_only_if_no_column_may(command, column, wanted):
    rows = ["Alder Sales,,,,", ",1,2024-01-01,5,Birch", "Total for Alder Sales,,,5,"]
    assert actions(command(write("a.csv", f",Invoice,Date,Total,{column}", *rows))) == [wanted]


def test_an_option_cannot_take_back_what_was_handed_over(command):
    file = write("a.csv", f"{HEADER},Other", "A,1,2024-01-01,5,7")
    command(file, "--ignore-column", "Other")
    document = command(file, "--column", "total=Other")
    assert actions(document) == ["approved earlier 5.00"]
    assert "another total" in document["notices"][1]


def test_a_total_is_not_worked_out_from_a_rate(command):
    tables = {
        ("Net,VAT", "1000,19"): "review doubtful_total",
        ("Net,VAT", "100,19"): "approved",
        ("Net,VAT rate", "1000,20%"): "review unread_column",
        ("Net,VAT,Tax code", "1000,200,Reverse charge"): "review unread_column",
        ("Net,VAT,Tax code", "1000,200,T1"): "approved",
        ("Amount in doc. curr.,Local currency", "9200,EUR"): "review doubtful_total",
    }
    files = [
        write(f"{n}.csv", f"Supplier,Invoice,Date,{header}", f"S{n},{n},2024-01-01,{cells}")
        for n, (header, cells) in enumerate(tables, 1)
    ]
    assert verdicts(command(*files)) == list(tables.values())


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("Status", "Signed off"),
        ("Type", "Goods"),
        ("Payment method", "Giro"),
        ("Loyalty points", "12"),
    ],
)
def test_the_option_in_the_message_settles_it(command, header, cell):
    file = write("a.csv", f"{HEADER},{header}", f"A,1,2024-01-01,5,{cell}")
    (held,) = command(file)["invoices"]
    option = shlex.split(held["findings"][0]["message"].rpartition(" use ")[2].rstrip("."))
    assert actions(command(file, *option)) == ["pay 5.00"]
    assert actions(command(file)) == ["approved earlier 5.00"]
    assert len(Ledger("invoices.db").rows()) == 1


def test_an_option_settles_only_what_it_is_about(command):
    file = write("a.csv", f"{HEADER},Points", "A,1,2024-01-01,500,12")
    command(file, "--policy", write("p.toml", "approval_limit = 100"))
    assert verdicts(command(file, "--ignore-column", "Points")) == ["review approval_limit"]


def test_a_status_about_credit_makes_no_credit_note(command):
    file = write("a.csv", f"{HEADER},Status", "A,1,2024-01-01,5,Credit checked")
    assert actions(command(file, "--accept", "status=Credit checked")) == ["pay 5.00"]


def test_a_policy_accepts_words_too(command):
    file = write("a.csv", f"{HEADER},Status", "A,1,2024-01-01,5,Signed off")
    policy = write("p.toml", "[accept]", "status = ['Signed Off']")
    assert verdicts(command(file, "--policy", policy)) == ["approved"]


def test_an_invoice_that_is_made_in_code_needs_the_same_evidence():
    cases = [
        ({}, "approved"),
        ({"other_columns": {"Site": "North"}}, "approved"),
        *(({name: None}, "review missing_field") for name in ("supplier", "date", "total")),
        *(({"number": text}, "review missing_field") for text in (None, " ", "n/a", "#REF!")),
        ({"total": -5}, "review sign"),
        ({"status": "disputed"}, "review status"),
        ({"document_type": "quote"}, "review document_type"),
        ({"payment_means": "card"}, "review payment_means"),
        ({"other_columns": {"Deposit": "2.00"}}, "review unread_column"),
    ]
    sound = {"source": "scan", "date": date(2024, 1, 1)}
    invoices = {
        str(n): Invoice(**sound | {"supplier": f"S{n}", "number": f"{n}", "total": n + 1} | fields)
        for n, (fields, _) in enumerate(cases)
    }
    result = validate(Batch(invoices), Ledger("invoices.db"))
    assert verdicts(result.to_dict()) == [verdict for _, verdict in cases]
    with pytest.raises(ValueError, match="is_paid"):
        Invoice(source="scan", is_paid=True)


def test_the_type_codes_and_means_of_an_einvoice(command):
    cases = [
        *(({"code": code}, "approved") for code in (326, 383, 388, 877)),
        *(({"code": code}, "review document_type") for code in (325, 389, 751, 130)),
        *(({"means": means}, "approved") for means in (1, 30, 42)),
        *(({"means": means}, "review payment_means") for means in (10, 20, 54, 57, 68, 97, "ZZZ")),
    ]
    files = [einvoice(f"R{n}", "2024-05-01", n + 1, **case) for n, (case, _) in enumerate(cases)]
    assert verdicts(command(*files)) == [verdict for _, verdict in cases]


@pytest.mark.parametrize(
    ("before", "element", "verdict"),
    [
        ("<cbc:IssueDate>", "<cbc:CopyIndicator>true</cbc:CopyIndicator>", "review status"),
        ("<cbc:IssueDate>", "<cbc:CopyIndicator>false</cbc:CopyIndicator>", "approved"),
        ("<cbc:DocumentCurrencyCode>", "<cbc:Note>Already paid.</cbc:Note>", "review remark"),
        ("<cbc:DocumentCurrencyCode>", "<cbc:Note>Try direct debit.</cbc:Note>", "approved"),
        ("</cac:PaymentMeans>", "<cac:PaymentMandate/>", "review direct_debit"),
        ("<cac:LegalMonetaryTotal>", "<cac:WithholdingTaxTotal/>", "review unread_column"),
    ],
)
def test_what_else_an_einvoice_can_say(command, before, element, verdict):
    assert verdicts(command(write("a.xml", UBL.replace(before, element + before)))) == [verdict]


def test_a_gap_in_the_sum_is_certain_only_if_nothing_can_explain_it(command):
    header = "Supplier,Invoice,Date,Net,VAT,Total"
    sums = ["200,38,250", "200,38,200", "2000,19,2380", "200,38,-238"]
    bare = write(
        "a.csv", header, *(f"S{n},{n},2024-01-01,{cells}" for n, cells in enumerate(sums, 1))
    )
    explained = write("b.csv", f"{header},Levy", "B,9,2024-01-01,100,20,135,15")
    assert verdicts(command(bare, explained)) == [
        "rejected totals",
        *["review totals"] * 3,
        "review unread_column totals",
    ]


def test_ubl_that_does_not_claim_the_standard_is_not_rejected_by_it(command):
    xml = UBL.replace("urn:cen.eu:en16931:2017", "OIOUBL-2.02").replace(">76.00<", ">77.00<")
    assert actions(command(write("a.xml", xml))) == ["hold 476.00"]


def test_an_einvoice_in_peppols_envelope(command):
    body = UBL.partition("?>")[2]
    xml = f"<StandardBusinessDocument><Header/>{body}</StandardBusinessDocument>"
    assert actions(command(write("a.xml", xml))) == ["pay 476.00"]


def test_a_mark_that_was_misread_as_paid_can_be_put_right(command):
    file = write("a.csv", f"{HEADER},Paid", "A,1,2024-01-01,5,2nd run")
    assert actions(command(file)) == ["hold 0.00"]
    assert actions(command(file, "--ignore-column", "Paid")) == ["pay 5.00"]


def nonsense(chance):
    return "".join(chance.choices("bdfgkpqvwz", k=6)).title()


def random_table(chance):
    """Bills and credit notes, some of which repeat each other or have several rows."""
    header = ["Supplier", "Invoice", "Date", "Cost centre", "Total"]
    rows = []
    for number in range(1, 16):
        head = [chance.choice(["Alder", "Birch", "Cedar"]), f"N{number}", f"2024-01-{number:02}"]
        sign = chance.choice([1, 1, 1, -1]) if number > 8 else 1
        parts = chance.sample(["North", "South"], chance.choice([1, 1, 2]))
        new = [[*head, part, f"{sign * chance.randrange(100, 90_000) / 100:.2f}"] for part in parts]
        rows += new * chance.choice([1, 1, 1, 2])
    return [header, *rows]


def unknown_column(chance, kind, length):
    forms = ["{:.0f}", "{:.2f}", "£{:,.2f}", "({:.2f})", "0"]
    form = chance.choice(forms)
    header, cell = {
        "money": (nonsense(chance), lambda: form.format(chance.uniform(1, 2000))),
        "status": ("Status", lambda: chance.choice(["Open", "Open", nonsense(chance)])),
        "type": ("Document type", lambda: chance.choice(["Bill", "Bill", nonsense(chance)])),
    }[kind]
    filled = chance.choice([0.2, 1])
    cells = [cell() if chance.random() < filled else "" for _ in range(length - 1)]
    return [header, cell() if kind == "money" else nonsense(chance), *cells]


@pytest.mark.parametrize("seed", range(8))
def test_a_column_that_is_not_known_never_raises_what_is_paid(seed):
    chance = random.Random(seed)
    table = random_table(chance)

    def paid(name, rows):
        """What each supplier is sent. A credit note is set off against its own supplier's bills."""
        with open(f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
        result = validate(read_invoices([f"{name}.csv"]), Ledger(f"{name}.db"))
        sums = defaultdict(Decimal)
        for invoice in result.invoices:
            sums[invoice["supplier"]] += Decimal(invoice["to_pay"]) * (invoice["action"] == "pay")
        return {supplier: max(amount, 0) for supplier, amount in sums.items()}

    before = paid("plain", table)
    assert sum(before.values()) > 0
    for kind in ("money", "status", "type"):
        column = unknown_column(chance, kind, len(table) - 1)
        at = chance.randrange(6)
        rows = [[*row[:at], cell, *row[at:]] for row, cell in zip(table, column, strict=True)]
        after = paid(kind, rows)
        assert all(after[supplier] <= before[supplier] for supplier in after), kind
        assert sum(after.values()) < sum(before.values())
