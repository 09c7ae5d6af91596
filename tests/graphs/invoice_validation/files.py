"""Inputs for the invoice tests, and ways to read their results."""

import random
import re
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

from graphs.invoice_validation.cli import SAMPLE

HEADER = "Supplier,Invoice number,Date,Total"
UBL = (SAMPLE / "inbox/lamps.xml").read_text(encoding="utf-8")


def write(name, *lines, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(lines).encode(encoding))
    return path


def export(name, rows):
    """A seeded export in which about one row in twenty repeats an earlier one."""
    chance, lines = random.Random(1), []
    for n in range(rows):
        day = date(2024, 1, 1) + timedelta(n % 300)
        new = f"Supplier {n % 37},INV-{n},{day},{chance.randrange(100, 999_999) / 100:.2f}"
        lines.append(chance.choice(lines) if lines and chance.random() < 0.05 else new)
    return write(name, HEADER, *lines)


def verdicts(document):
    return [
        " ".join([invoice["decision"], *(finding["rule"] for finding in invoice["findings"])])
        for invoice in document["invoices"]
    ]


def actions(document):
    return [f"{invoice['action']} {invoice['to_pay']}" for invoice in document["invoices"]]


def to_pay(document):
    return sum(Decimal(i["to_pay"]) for i in document["invoices"] if i["action"] == "pay")


def answers(*invoices):
    """A file in which a reviewer approves each of these invoices."""
    rows = (f"{invoice['id']},approved,payables,checked" for invoice in invoices)
    return write("answers.csv", "id,decision,reviewer,reason", *rows)


def einvoice(number, day, lamps=10, *, code=380, refers_to=None, prepaid=0, means=58):
    """The sample's e-invoice, for this many lamps at 47.60 with their tax."""
    figures = {"400.00": 40 * lamps, "76.00": 7.6 * lamps, "476.00": 47.6 * lamps}
    xml = re.sub(r"(?<=>)(400|76|476)\.00", lambda found: f"{figures[found[0]]:.2f}", UBL)
    deduction = f'<cbc:PrepaidAmount currencyID="EUR">{prepaid:.2f}</cbc:PrepaidAmount>'
    due = f'<cbc:PayableAmount currencyID="EUR">{47.6 * lamps - prepaid:.2f}'
    reference = (
        f"<cac:BillingReference><cac:InvoiceDocumentReference><cbc:ID>{refers_to}</cbc:ID>"
        "</cac:InvoiceDocumentReference></cac:BillingReference>"
    )
    for pattern, new in {
        "R-2024-40": number,
        "2024-05-28": day,
        "(?<=InvoiceTypeCode>)380": str(code),
        "(?<=PaymentMeansCode>)58": str(means),
        ">10</cbc:InvoicedQuantity": f">{lamps}</cbc:InvoicedQuantity",
        "<cbc:PayableAmount [^<]*": deduction + due,
        "(?=<cac:AccountingSupplierParty>)": reference if refers_to else "",
    }.items():
        xml, count = re.subn(pattern, new, xml)
        assert count, pattern
    return write(f"{number}.xml", xml)
