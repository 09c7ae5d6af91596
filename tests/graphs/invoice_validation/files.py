"""Inputs for the invoice tests, and ways to read their results."""

import random
from datetime import date, timedelta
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
