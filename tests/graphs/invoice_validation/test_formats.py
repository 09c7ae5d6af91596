"""DATEV batches, workbooks, mails and ZIP files, and text in any script."""

import csv
import io
import re
import zipfile
from datetime import date
from email.message import EmailMessage
from pathlib import Path

import openpyxl
import pytest
from openpyxl.styles import Font
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from graphs.invoice_validation.readers import files, read_invoices
from tests.graphs.invoice_validation.files import HEADER, UBL, actions, verdicts, write

DAY = date(2024, 3, 4)
FIELDS = (
    "Umsatz (ohne Soll/Haben-Kz);Soll/Haben-Kennzeichen;WKZ Umsatz;Konto;"
    "Gegenkonto (ohne BU-Schlüssel);Belegdatum;Belegfeld 1"
)
MORE = (
    *("Kurs", "BU-Schlüssel", "Skonto", "Postensperre", "Diverse Adressnummer", "Zahlweise"),
    *("SEPA-Mandatsreferenz", "Festschreibung", "Fälligkeit", "Generalumkehr (GU)", "Steuersatz"),
)


def datev(*bookings, digits=4, year="20240101", period="20240301;20240331", kind=21):
    """Each booking is its first seven fields, or those and a dict of further ones."""
    head = f'"EXTF";700;{kind};"Stapel";13;;;;;;1;1;{year};{digits};{period};;;1;0;0;"CHF"'
    pairs = (booking if isinstance(booking, tuple) else (booking, {}) for booking in bookings)
    rows = [";".join([first, *(more.get(name, "") for name in MORE)]) for first, more in pairs]
    return write("EXTF.csv", head, ";".join([FIELDS, *MORE]), *rows, encoding="cp1252")


def read(*paths):
    return list(read_invoices(paths).invoices.values())


def test_the_fields_of_a_datev_booking(command):
    cases = [
        ({"Kurs": "1,05", "BU-Schlüssel": "9", "Festschreibung": "1"}, "approved"),
        ({"Steuersatz": "19,00", "Generalumkehr (GU)": "0", "Postensperre": "0"}, "approved"),
        ({"Zahlweise": "3", "Fälligkeit": "2042024"}, "approved"),
        ({"Zahlweise": "1"}, "review direct_debit"),
        ({"SEPA-Mandatsreferenz": "M1"}, "review direct_debit"),
        ({"Postensperre": "1"}, "review status"),
        ({"Generalumkehr (GU)": "G"}, "review document_type"),
        ({"BU-Schlüssel": "29"}, "review document_type"),
    ]
    bookings = [(f"1{n},00;H;;7000{n};4930;0403;R{n}", case[0]) for n, case in enumerate(cases)]
    document = command(datev(*bookings))
    assert verdicts(document) == [verdict for _, verdict in cases]
    assert {invoice["currency"] for invoice in document["invoices"]} == {"CHF"}
    assert document["invoices"][2]["due_date"] == "2024-04-02"


@pytest.mark.parametrize("side", "SH")
def test_a_datev_reversal_holds_its_bill_on_either_side(command, side):
    reversal = (f"50,00;{side};EUR;70001;4930;1003;R1", {"Generalumkehr (GU)": "1"})
    document = command(datev("50,00;H;EUR;70001;4930;0403;R1", reversal))
    assert [invoice["action"] for invoice in document["invoices"]] == ["hold"] * 2


def test_datev_accounts_by_their_length(command):
    bookings = [
        "10,00;S;EUR;493000;7000001;0403;R1",
        "20,00;S;EUR;1000001;840000;0403;sale",
        "30,00;H;EUR;840000;120000;0403;cash",
        "40,00;H;EUR;7000002;900900;0403;R2",
        "50,00;H;EUR;7000003;493000;0403;R3",
        "20,00;S;EUR;7000003;120001;0903;R3",
    ]
    assert actions(command(datev(*bookings, digits=6))) == ["pay 10.00", "hold 40.00", "hold 30.00"]


def test_datev_dates_lie_in_the_financial_year():
    bookings = [f"1,00;H;EUR;70001;4930;{day};R{day}" for day in ("3011", "502", "0106")]
    found = read(datev(*bookings, year="20230701", period="20240201;20240229"))
    assert [str(invoice.date) for invoice in found] == ["2023-11-30", "2024-02-05", "2024-06-01"]
    assert [invoice.document_type == "Rechnung" for invoice in found] == [True, True, False]


def test_datev_data_of_another_kind_is_held():
    (held,) = read(datev("1,00;H;EUR;70001;4930;0403;R1", kind=65))
    assert "no Buchungsstapel" in held.problems[0].message


def workbook(*rows, header=HEADER):
    book = openpyxl.Workbook()
    for row in (header.split(","), *rows):
        book.active.append(row)
    return book


def saved(book):
    book.save("a.xlsx")
    return Path("a.xlsx")


def test_rows_that_a_workbook_hides_strikes_out_or_failed_to_work_out(command):
    rows = [[name, n, DAY, n, n] for n, name in enumerate("ABCDEFG", 1)]
    rows[4][0] = "#REF!"
    rows[5][4] = "=D7-1"
    rows[6][2] = "#N/A"
    book = workbook(*rows, header=f"{HEADER},Amount due")
    book.active.row_dimensions[3].hidden = True
    book.active.row_dimensions[4].height = 0.5
    book.active["B5"].font = Font(strike=True)
    assert verdicts(command(saved(book))) == [
        "approved",
        *["review hidden_row"] * 3,
        *(
            "review error_cell missing_field",
            "review error_cell",
            "review error_cell missing_field",
        ),
    ]
    book.active.row_dimensions[3].hidden = False
    assert actions(command(saved(book)))[:3] == ["approved earlier 1.00", "pay 2.00", "hold 3.00"]


def test_merged_text_is_true_of_each_row_and_a_merged_amount_is_not(command):
    rows = [["A", 1, DAY, 5, "Disputed"], [None, 2, DAY, 6], ["B", 3, DAY, 7], [None, 4]]
    book = workbook(*rows, ["C", 5, DAY, 8], [None, 6, DAY, 9], header=f"{HEADER},Status")
    for cells in ("A2:A3", "E2:E3", "A4:A5", "C4:C5", "D4:D5", "A6:A7"):
        book.active.merge_cells(cells)
    document = command(saved(book))
    assert [invoice["supplier"] for invoice in document["invoices"]] == list("AABBCC")
    assert verdicts(document) == [
        *["review status"] * 2,
        *("review merged_cell", "review merged_cell missing_field"),
        *["approved"] * 2,
    ]


def test_a_workbook_that_counts_days_from_1904():
    book = workbook(["A", 1, (DAY - date(1904, 1, 1)).days, 5], ["B", 2, DAY, 5])
    book.epoch = CALENDAR_MAC_1904
    assert [invoice.date for invoice in read(saved(book))] == [DAY] * 2


def test_a_sheet_of_figures_that_was_not_understood_is_held(command):
    book = workbook(["A", 1, DAY, 5])
    book.create_sheet("Juni").append(["Wer", "Was", 12.5])
    assert verdicts(command(saved(book))) == ["approved", "review unreadable"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</sheetData>", '<row r="2000000000"/></sheetData>', "out of place"),
        ('<row r="3"', '<row r="1"', "out of place"),
        ('r="D2"', 'r="XFD2"', "columns"),
        ("</sheetData>", '<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>', None),
        ("</sheetData>", '</sheetData><mergeCell ref="F2:XFD1048576"/>', None),
        ('ref="A1:D3"', 'ref="A1:A1"', None),
    ],
)
def test_odd_workbooks(old, new, cause):
    sound = saved(workbook(["A", 1, DAY, 5], ["B", 2, DAY, 6]))
    with zipfile.ZipFile(sound) as source, zipfile.ZipFile("b.xlsx", "w") as odd:
        assert old.encode() in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            odd.writestr(name, source.read(name).replace(old.encode(), new.encode()))
    found = read("b.xlsx")
    assert cause in found[0].problems[0].message if cause else [i.total for i in found] == [5, 6]


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def mail(**attachments):
    message = EmailMessage()
    message.set_content("Please find attached.")
    message.add_related(b"logo", maintype="image", subtype="png", cid="<logo>")
    for name, content in attachments.items():
        if isinstance(content, EmailMessage):
            message.add_attachment(content)
        else:
            message.add_attachment(content, "application", "octet-stream", filename=name)
    return message


def test_attachments_are_read_and_nothing_in_a_folder_is_passed_over(command):
    table = zipped(**{"../a.csv": f"{HEADER}\nA,1,2024-01-01,5", "__MACOSX/._a.csv": "x"})
    forwarded = mail(**{"r.xml": UBL.encode()})
    Path("in").mkdir()
    for name, content in {
        "a.eml": bytes(mail(forwarded=forwarded, **{"t.zip": table, "scan.jpg": b"x"})),
        "b.eml": bytes(mail()),
        "c.eml": bytes(forwarded)[:-400],
        "d.zip": table[:-20],
        "e.docx": b"x",
        "Thumbs.db": b"x",
    }.items():
        Path("in", name).write_bytes(content)
    Path("in/f.csv").symlink_to("gone")
    vendors = write("in/vendors.csv", "Name", "A", "Beispiel Bürobedarf GmbH")
    document = command("in", "--db", "in/ledger.db", "--vendors", vendors)
    assert [(invoice["source"], invoice["action"]) for invoice in document["invoices"]] == [
        ("a.eml/r.xml", "pay"),
        ("a.eml/t.zip/../a.csv:2", "pay"),
        *((name, "hold") for name in ("a.eml/scan.jpg", "b.eml", "c.eml", "d.zip", "e.docx")),
        ("f.csv", "hold"),
    ]
    assert not Path("a.csv").exists()


def test_the_limits_of_a_container(monkeypatch):
    content = UBL.encode()
    for name in ("r.xml", "a.zip", "b.zip", "c.zip"):
        content = zipped(**{name: content})
    Path("deep.zip").write_bytes(content)
    assert "inside 3 other" in read("deep.zip")[0].problems[0].message
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    Path("large.zip").write_bytes(zipped(**{"a.csv": "0" * 600, "b.csv": "0" * 600}))
    assert "unpacks to more than" in read("large.zip")[0].problems[0].message


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", f"```csv\n{HEADER}\nA,1,2024-01-01,5\n```", "code fence"),
        ("a.xml", f"```xml\n{UBL}\n```", "code fence"),
        ("a.json", "[{“supplier”: “A”}]", "curly quotes"),
        ("a.csv", f"{HEADER}\n“A, B”,1,2024-01-01,5", "curly quotes"),
    ],
)
def test_pasted_text_is_not_repaired(name, text, cause):
    (held,) = read(write(name, text))
    assert held.problems[0].rule == "unreadable" and cause in held.problems[0].message


NAMES = [
    "نرم\u200cافزار",
    "ශ්\u200dරී ලංකා",
    "\u095bमीन",
    "\ufa19田\u3000商店",
    "บริษัท\u200bไทย",
    "שלום\u200f (2020)",
]


def test_names_are_exported_as_they_are_spelt_and_reverse_nothing(command):
    rows = [f"{name},{n},2024-01-01,{n}" for n, name in enumerate([*NAMES, "A\u202eB\u2067"], 1)]
    file = write("a\u202e.csv", f"{HEADER},Memo\u202e", *(f"{row},\u202dx y" for row in rows))
    command(file, "--out", "out.csv", "--report", "page.html")
    command(file, "--out", "out.xlsx")
    table = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert [row["supplier"] for row in table][:-1] == NAMES
    assert [row[1] for row in openpyxl.load_workbook("out.xlsx").active.values][1:-1] == NAMES
    page = Path("page.html").read_text("utf-8")
    assert all(f"<bdi>{name}</bdi>" in page for name in NAMES)
    assert not re.search("[\u202a-\u202e\u2066-\u2069]", page)


def test_very_long_cells_are_held(command):
    texts = ["a" + " &" * 50_000 + "b", "1" * 100_000 + "a", "1." * 50_000]
    rows = [",".join([text] * 5) for text in texts]
    document = command(write("a.csv", texts[2], f"{HEADER},{texts[1]}", *rows))
    assert all("invalid_text" in verdict for verdict in verdicts(document))
