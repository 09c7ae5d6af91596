"""Tables in the layouts of accounting systems. The suppliers and figures are our own."""

import pytest

from tests.graphs.invoice_validation.files import HEADER, verdicts, write

DATEV = (
    "Umsatz (ohne Soll/Haben-Kz);Soll/Haben-Kennzeichen;WKZ Umsatz;Konto;"
    "Gegenkonto (ohne BU-Schlüssel);Belegdatum;Belegfeld 1;Buchungstext"
)
# Each has bill 1 from A for 576, bill 1 from B for 120, and a credit note from A for 96.
EXPORTS = {
    "xero": """*ContactName,*InvoiceNumber,*InvoiceDate,Total,TaxTotal,InvoiceAmountDue,\
Description,Quantity,UnitAmount,LineAmount,AccountCode,TaxAmount,Type
A,1,28/03/2024,576,96,576,Door,1,240,240,473,48,Bill
A,1,28/03/2024,576,96,576,Door,1,240,240,473,48,Bill
B,1,28/03/2024,120,20,120,Lunch,1,100,100,420,20,Bill
A,C1,29/03/2024,-96,-16,-96,Hinge,1,-80,-80,473,-16,Bill credit note
Z,9,29/03/2024,60,10,60,Sold,1,50,50,200,10,Sales invoice""",
    "quickbooks": """Unpaid Bills

,Date,Transaction Type,Num,Due Date,Amount,Open Balance
A,,,,,,
,03/14/2024,Bill,1,04/13/2024,576.00,576.00
,03/15/2024,Bill Payment (Check),77,,-10.00,0.00
Total for A,,,,,$566.00,
B,,,,,,
,03/15/2024,Bill,1,04/14/2024,120.00,120.00
Total for B,,,,,$120.00,
A,,,,,,
,03/18/2024,Vendor Credit,C1,,-96.00,-96.00
Total for A,,,,,-$96.00,
TOTAL,,,,,$590.00,""",
    "sage": """No,Type,Supplier,Name,Date,Ref,Debit,Credit
1,PI,A001,A,14/03/2024,1,,576.00
2,PI,B001,B,14/03/2024,1,,120.00
3,PC,A001,A,18/03/2024,C1,96.00,
4,PP,A001,A,01/03/2024,BACS,480.00,""",
    "sap": """St;Vendor;Name 1;Reference;Document Type;Document Date;Amount in doc. curr.
;100234;A;1;KR;14.03.2024;576,00-
*;100234;;;;;576,00-
;100377;B;1;RE;15.03.2024;120,00-
;100234;A;C1;KG;18.03.2024;96,00
;100234;A;;KZ;01.03.2024;480,00""",
    "odoo": """Reference,Vendor,Invoice Date,Invoice lines/Label,Invoice lines/Subtotal,\
Untaxed Amount Signed,Tax Signed,Total Signed
1,A,2024-03-14,Door,400,-480,-96,-576
,,,Hinge,80,,,
1,B,2024-03-15,Lunch,100,-100,-20,-120
C1,A,2024-03-18,Hinge,80,80,16,96""",
    "cost centres": """Supplier,Invoice,Date,Expense Area,Amount
A,1,2024-03-14,North,500
B,1,2024-03-14,North,120
A,C1,2024-03-18,South,-96
A,1,2024-03-14,South,76""",
    "datev": f""""EXTF";700;21;"Buchungsstapel";13;;;;;;1;1;20240101;4;20240301;20240331
{DATEV}
500,00;H;EUR;70001;4930;1403;1;Papier
76,00;H;EUR;70001;4940;1403;1;Bücher
120,00;S;EUR;4930;70002;503;1;Papier
96,00;S;EUR;70001;4930;1803;C1;Retoure
480,00;S;EUR;70001;1200;0103;7;Zahlung
50,00;S;EUR;10001;8400;2803;9;Verkauf""",
}


@pytest.mark.parametrize("system", EXPORTS)
def test_an_export_gives_its_bills_and_nothing_else(command, system):
    document = command(write("a.csv", EXPORTS[system]))
    a, b = ("70001", "70002") if system == "datev" else "AB"
    found = [(i["supplier"], i["number"], i["kind"], i["total"]) for i in document["invoices"]]
    assert found == [
        (a, "1", "invoice", "576.00"),
        (b, "1", "invoice", "120.00"),
        (a, "C1", "credit_note", "-96.00"),
    ]
    assert verdicts(document) == ["approved"] * 3
    assert all(invoice["date"].startswith("2024-03") for invoice in document["invoices"])


@pytest.mark.parametrize(
    ("columns", "rows", "wanted"),
    [
        ("Net,VAT @ 20%,Total Due", ["900,180,1080"], ["1080.00 approved"]),
        ("Total", ['"£1,500"'], ["1500.00 approved"]),
        ("Net,VAT,Total", ['"1,250",250,"1,500"'], ["1500.00 approved"]),
        ("Net,Freight,Discount,VAT,Total", ["400,25,40,77,462"], ["462.00 approved"]),
        ("Net,Freight,VAT,Total", ["400,25,85,610"], ["610.00 rejected totals"]),
        ("Net,Freight,VAT", ["400,25,85"], ["510.00 approved"]),
        ("Shipping,Total", ["by air,5"], ["5.00 approved"]),
        ("Qty,Price,Discount,Line amount", ["2,50,10,90"], ["90.00 approved"]),
        ("Type,Total", ["Credit card,5"], ["5.00 review document_type"]),
        ("Type,Total", ["Payment,5"], ["5.00 review document_type"]),
        ("Type,Total", ["Direct Debit,5"], ["5.00 review document_type"]),
        ("Type,Total", ["Stornorechnung,5"], ["5.00 review document_type"]),
        ("Status,Total", ["Voided,5"], ["5.00 review status"]),
        ("Status,Payment block,Total", ["Not Paid,,5"], ["5.00 approved"]),
        ("Payment block,Total", ["A,5"], ["5.00 review status"]),
        ("Net,VAT,Amount Paid", ["100,20,0"], ["120.00 approved"]),
        ("Total,Qty,Price", [",2,5"], ["10.00 approved"]),
        ("Open Balance", ["5"], ["5.00 approved"]),
        ("Currency,Total (GBP)", ["USD,5"], ["5.00 review currency"]),
        ("Cost centre,Amount", ["N,60", "S,60"], ["120.00 review split_invoice"]),
        ("Cost centre,Amount", ["N,60", "N,70"], ["130.00 review split_invoice"]),
        ("Cost centre,Amount", ["N,60", "N,60"], ["60.00 approved", "60.00 rejected duplicate"]),
        ("Item,Line amount", ["D,4", "H,8"] * 2, ["12.00 approved", "12.00 rejected duplicate"]),
        ("Item,Line amount", ["D,4", "H,8", "D,4"], ["16.00 review split_invoice"]),
        ("Item,Line amount,Total", ["D,4,12", "H,8,13"], ["25.00 review line_sum"]),
    ],
)
def test_what_an_invoice_comes_to(command, columns, rows, wanted):
    file = write(
        "a.csv", f"Supplier,Invoice,Date,{columns}", *(f"A,1,2024-01-01,{r}" for r in rows)
    )
    document = command(file)
    totals = [invoice["total"] for invoice in document["invoices"]]
    assert list(map(" ".join, zip(totals, verdicts(document), strict=True))) == wanted


@pytest.mark.parametrize("row", ["Carried forward,,300", "Total station hire,20,300"])
def test_a_row_that_may_be_a_line_or_a_subtotal_holds_its_invoice(command, row):
    header = "Supplier,Invoice,Date,Description,Cost centre,Amount"
    document = command(write("a.csv", header, "A,1,2024-01-01,Bolts,10,200", f",,,{row}"))
    assert verdicts(document) == ["review split_invoice"]


@pytest.mark.parametrize(("column", "cell"), [("Amount Due", 200), ("Amount Paid", 400)])
def test_only_what_is_still_due_is_to_pay(command, column, cell):
    document = command(write("a.csv", f"{HEADER},{column}", f"A,1,2024-01-01,600,{cell}"))
    assert [(t["action"], t["amount"]) for t in document["totals"]] == [("pay", "200.00")]


@pytest.mark.parametrize("columns", ["MwSt 7%,MwSt 19%", "GST,PST", "IVA,IRPF", "VAT,Discount"])
def test_a_total_is_not_worked_out_without_one_of_its_parts(command, columns):
    last = "10%" if "Discount" in columns else "19.00"
    file = write(
        "a.csv", f"Supplier,Invoice,Date,Net,{columns}", f"A,1,2024-01-01,200.00,7.00,{last}"
    )
    assert set(verdicts(command(file))[0].split()) >= {"review", "unread_column"}


def test_an_amount_in_local_currency_is_in_that_currency(command):
    header = "Vendor,Ref,Amount in local currency,Local Currency,Document currency"
    assert command(write("a.csv", header, "A,1,5,EUR,USD"))["invoices"][0]["currency"] == "EUR"


def test_a_quickbooks_invoice_is_a_sale(command):
    rows = ["A,1,2024-01-01,5,Bill", "Z,2,2024-01-02,9,Invoice"]
    document = command(write("a.csv", f"{HEADER},Type", *rows))
    assert verdicts(document) == ["approved", "review document_type"]


def test_a_bill_that_is_booked_twice_under_two_document_numbers_is_held(command):
    header = "Vendor,Document Number,Reference,Date,Amount"
    command(write("a.csv", header, "A,1900001,INV-77,2024-04-15,500"))
    again = write("b.csv", header, "A,1900042,INV-77,2024-04-18,500")
    assert verdicts(command(again)) == ["review near_duplicate"]


def test_the_limit_is_for_the_whole_invoice(command):
    policy = write("p.toml", "approval_limit = 550")
    document = command(write("a.csv", EXPORTS["cost centres"]), "--policy", policy)
    assert verdicts(document)[0] == "review approval_limit"


@pytest.mark.parametrize(
    ("columns", "cells", "choice"),
    [
        ("Net,Zu zahlen", "900,1080.00", "total=Zu zahlen"),
        ("Amount,Final figure", "900,1080.00", "total=Final figure"),
        ("Net,Output tax", "900,180.00", "tax=Output tax"),
        ("Amount,VAT", "900,180", "net=Amount"),
    ],
)
def test_a_column_that_could_be_the_total_holds_until_it_is_named(command, columns, cells, choice):
    file = write("a.csv", f"Supplier,Invoice,Date,{columns}", f"A,1,2024-01-01,{cells}")
    (held,) = command(file)["invoices"]
    assert held["action"] == "hold"
    assert repr(choice.partition("=")[2]) in held["findings"][0]["message"]
    (settled,) = command(file, "--column", choice)["invoices"]
    assert (settled["action"], settled["to_pay"]) == ("pay", "1080.00")
    assert command("--waiting")["invoices"] == []


def test_each_run_says_which_columns_it_took(command):
    document = command(write("a.csv", f"{HEADER},Note", "A,1,2024-01-01,5,by the gate"))
    assert document["notices"] == [
        "a.csv: took supplier from 'Supplier', number from 'Invoice number', date from 'Date', "
        "total from 'Total'."
    ]


def test_negative_totals_with_no_type_need_the_users_word(command):
    file = write("a.csv", HEADER, "A,1,2024-01-01,-5", "A,2,2024-01-02,-6", "A,3,2024-01-03,1")
    assert "--sign negative" in command(file, status=2)
    kinds = [invoice["kind"] for invoice in command(file, "--sign", "negative")["invoices"]]
    assert kinds == ["invoice", "invoice", "credit_note"]


def test_a_debit_with_no_type_may_be_a_payment(command):
    rows = ["A,1,2024-01-01,,5", "A,2,2024-01-02,,6", "A,BACS,2024-01-03,11,"]
    document = command(write("a.csv", "Supplier,Ref,Date,Debit,Credit", *rows))
    assert verdicts(document) == ["review open_credit"] * 2 + ["review document_type"]
