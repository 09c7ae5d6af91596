import csv
import io
import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphs.invoice_validation.errors import CannotRun
from graphs.invoice_validation.readers import read_invoices
from graphs.invoice_validation.readers.options import ReadOptions
from graphs.invoice_validation.readers.values import amount_readings, date_readings
from tests.graphs.invoice_validation.files import HEADER, write

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(*lines, name="a.csv", **options):
    return list(read_invoices([write(name, *lines)], ReadOptions(**options)).invoices.values())


def test_the_five_real_exports(data, command):
    folder = data / "invoices/tabular"
    manifest = list(csv.DictReader((folder / "manifest.csv").open(encoding="utf-8")))
    assert len(manifest) == 5
    for entry in manifest:
        file = folder / entry["file"]
        whole = read_invoices([file]).invoices.values()
        assert sum(invoice.total for invoice in whole) == Decimal(entry["amount_sum"])
        document = command(file, "--rows", "invoices")
        invoices = document["invoices"]
        assert document["verified"] and len(invoices) == int(entry["row_count"])
        assert sum(Decimal(invoice["total"]) for invoice in invoices) == Decimal(
            entry["amount_sum"]
        )
        if file.suffix == ".csv":
            rows = csv.DictReader(file.open(encoding=entry["encoding"]))
            days = [datetime.strptime(r[entry["date_column"]], entry["date_format"]) for r in rows]
        else:
            header, *rows = openpyxl.load_workbook(file).active.values
            days = [row[header.index(entry["date_column"])] for row in rows]
        assert [invoice["date"] for invoice in invoices] == [str(day.date()) for day in days]


AMOUNT_STYLES = [
    lambda a: f"{a}",
    lambda a: f"£{a:,}",
    lambda a: f"{a:,}".translate(str.maketrans(",.", ".,")) + " €",
    lambda a: f"{a:,}".translate(str.maketrans(",.", "\u202f,")),
    lambda a: f"({-a:,})" if a < 0 else f"{a:,}",
    lambda a: f"CHF {abs(a):,}{'-' * (a < 0)}".replace(",", "'"),
]


@in_one_folder
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["Müller & Söhne", 'The "Best"; Ltd, UK', "Total Energies", "Total"]),
            st.from_regex(r"0[0-9]{1,5}", fullmatch=True),
            st.dates(date(2000, 1, 1), date(2040, 1, 1)),
            st.decimals(-(10**7), 10**7, places=2),
        ),
        max_size=4,
    ),
    header=st.sampled_from(
        [
            ["SUPPLIER ", "invoice_no.", "InvoiceDate", "Total (GBP)"],
            ["Proveedor", "Nº de factura", "Fecha", "Importe total"],
            ["Lieferant", "Rechnungs-Nr.", "Rechnungsdatum", "Brutto"],
            ["Fournisseur", "N° de facture", "Date d'émission", "Montant TTC"],
        ]
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    day=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y"]),
    amount=st.sampled_from(AMOUNT_STYLES),
    decorated=st.booleans(),
)
def test_any_way_of_saving_gives_the_same_invoices(
    rows, header, separator, encoding, newline, day, amount, decorated
):
    rows = [*rows, ("Acme", "00123", date(2024, 4, 25), Decimal("1234.56"))]
    body = [[s, n, d.strftime(day), amount(a)] for s, n, d, a in rows]
    if decorated:
        body = [
            ["Invoices, April"],
            [],
            header,
            [],
            *body,
            ["Total", "", "", "9.99"],
            ["Made by us"],
        ]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=newline).writerows(
        body if decorated else [header, *body]
    )
    content = text.getvalue().replace("\u202f", "\xa0" if encoding == "cp1252" else "\u202f")
    invoices = read_invoices([write("a.csv", content, encoding=encoding)]).invoices.values()
    assert [(i.supplier, i.number, i.date, i.total) for i in invoices] == rows


@in_one_folder
@given(
    st.binary(max_size=30) | st.text('",;\n{}[]:1a.-', max_size=30).map(str.encode), st.booleans()
)
def test_no_bytes_crash_a_reader(content, with_header):
    for name in ("a.csv", "a.json", "a.xlsx", "a.xml", "a.pdf"):
        Path(name).write_bytes(f"{HEADER}\n".encode() * with_header + content)
        try:
            assert read_invoices([Path(name)]).invoices
        except CannotRun as error:
            assert name in str(error) or "No invoices" in str(error)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(85.00)", "-85"),
        ("-£5", "-5"),
        ("5.00 CR", "-5"),
        ("1,23,456.00", "123456"),
        ("0,125", ".125"),
    ]
    + [(bad, None) for bad in ("12 apples", "1,2,3", "20%", "--5", "(5", "NaN", "1e99", "1.2k")],
)
def test_amounts(text, value):
    assert set(amount_readings(text).values()) == ({Decimal(value)} if value else set())


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-07T10:00:00Z", "20240307", "45358", "Thu, 7 Mar 2024", "March 7th, 2024"),
        *("7. März 2024", "7 de marzo de 2024", "7 mars 2024", "2024/3/7 1:05 PM"),
    ],
)
def test_dates(text):
    assert set(date_readings(text).values()) == {date(2024, 3, 7)}


def test_what_stays_ambiguous_names_its_option():
    days, amounts = [HEADER, "A,1,01/02/2024,5"], [HEADER, "A,1,2024-01-01,1.234"]
    with pytest.raises(CannotRun, match=r"'01/02/2024' on line 2.*--date-order"):
        read(*days)
    with pytest.raises(CannotRun, match=r"'1.234' on line 2.*--decimal"):
        read(*amounts)
    with pytest.raises(CannotRun, match="line 3 and '01/13/2024' on line 4 disagree"):
        read(*days, "A,2,13/01/2024,5", "A,3,01/13/2024,5")
    assert read(*days, date_order="mdy")[0].date == date(2024, 1, 2)
    assert read(*days, "A,2,13/01/2024,5")[0].date == date(2024, 2, 1)
    assert read(*amounts, decimal=",")[0].total == 1234
    assert read(*amounts, 'A,2,2024-01-01,"7,50"')[0].total == 1234


def test_other_headers_are_mapped_with_column():
    lines = ["Who,Ref,Wie viel,VAT %", "A,1,5,20"]
    with pytest.raises(CannotRun, match=r"Wie viel.*--column"):
        read(*lines)
    (invoice,) = read(*lines, columns={"supplier": "who", "total": "Wie viel"})
    assert (invoice.supplier, invoice.total, invoice.tax) == ("A", 5, None)
    with pytest.raises(CannotRun, match="could both be the total"):
        read("Supplier,Amount GBP,Amount EUR", "A,5,6")
    with pytest.raises(CannotRun, match="no column 'Typo'"):
        read(HEADER, "A,1,2024-01-01,5", columns={"total": "Typo"})


def test_a_bad_row_is_a_finding_and_never_a_guess():
    rows = ["A,1,2024-01-01,1,234.56", "A,2,2024-02-30,tbc", "A,,,7", "A,4,2024-01-01,4"]
    invoices = read(HEADER, *rows)
    assert [[problem.rule for problem in i.problems] for i in invoices] == [
        *(["unreadable"], ["invalid_amount", "invalid_date"], [], [])
    ]
    assert [invoice.total for invoice in invoices] == [None, None, 7, 4]
    (broken,) = read(HEADER, 'A,"1,2024-01-01,5', *rows)
    assert "line 2: a quote is not closed" in broken.problems[0].message


@pytest.mark.parametrize(
    "lines",
    [
        ["Qty,Unit price,Total", "A,1,2,5,10", "A,1,1,20,20", "A,2,1,7,7"],
        ["Qty,Unit price,Total", "A,1,2,5,30", "A,1,1,20,30", "A,2,1,7,7"],
        ["Qty,Unit price,Total", "A,1,3,5,15", "A,2,1,7,7", "A,1,1,15,15"],
        ["Line total,Invoice total", "A,1,10,30", ",,20,", "A,2,7,7"],
        ["Qty,Unit price", "A,1,2,5", "A,1,1,20", "A,2,1,7"],
    ],
)
def test_one_row_for_each_line(lines):
    invoices = read(f"Supplier,Invoice,{lines[0]}", *lines[1:])
    assert [(i.number, i.total, len(i.lines)) for i in invoices] == [("1", 30, 2), ("2", 7, 1)]


def test_two_equal_lines_or_one_invoice_twice():
    lines = ["Supplier,Invoice,Qty,Price,Total", "A,1,1,5,5", "A,1,1,5,5"]
    with pytest.raises(CannotRun, match="--rows"):
        read(*lines)
    assert [invoice.total for invoice in read(*lines, rows="lines")] == [10]
    assert [invoice.total for invoice in read(*lines, rows="invoices")] == [5, 5]


def test_json_in_its_usual_shapes():
    one = {"supplier": {"name": "A"}, "invoiceNumber": "007", "total": 1.234}
    two = one | {"total": 9, "lines": [{"quantity": 1, "price": n} for n in (4, 5)]}
    for text in (
        json.dumps([one, two], indent=2),
        json.dumps({"count": 2, "invoices": [one, two]}),
        f"{json.dumps(one)}\n\n{json.dumps(two)}\n",
    ):
        found = [(i.supplier, i.number, i.total) for i in read(text, name="a.json")]
        assert found == [("A", "007", Decimal("1.234")), ("A", "007", 9)]
    assert len(read(json.dumps(two), name="a.json")[0].lines) == 2
    assert "nested too deeply" in read("[" * 100_000, name="a.json")[0].problems[0].message


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for title in ("May", "June", "Old"):
        sheet = book.create_sheet(title)
        for row in ([], HEADER.split(","), ["A", 123, datetime(2024, 2, 1), 0.1 + 0.2]):
            sheet.append(row)
        sheet["B3"].number_format, sheet["D3"].number_format = "00000", "[$€-407]#,##0.00"
    sheet.sheet_state = "hidden"
    book.save("a.xlsx")
    batch = read_invoices([Path("a.xlsx")])
    assert [(i.source, i.number, i.date, i.total, i.currency) for i in batch.invoices.values()] == [
        (f"a.xlsx:{title}!3", "00123", date(2024, 2, 1), Decimal("0.3"), "EUR")
        for title in ("May", "June")
    ]
    assert len(batch.notices) == 2
    book["May"]["D3"] = "=1+1"
    book.save("a.xlsx")
    uncalculated, _ = read_invoices([Path("a.xlsx")]).invoices.values()
    assert "a formula with no saved value" in uncalculated.problems[0].message


def test_units_and_totals_are_not_invoices_but_total_energies_is():
    rows = ["Supplier,Amount", ",EUR", "Total Energies,5", "Total:,5", ",5"]
    assert [invoice.supplier for invoice in read(*rows)] == ["Total Energies"]
