"""The decisions as CSV or XLSX. Text stays text: a supplier called `=1+1` is not a formula."""

import csv
import io
from datetime import date
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from ..result import Result
from .text import lines, printable

# The width of each column. A reviewer edits `decision`, `reviewer`, `reason` and `pay`.
_COLUMNS = {"source": 18, "supplier": 28, "number": 16, "kind": 12, "date": 12, "currency": 9}
_COLUMNS |= {"total": 14, "decision": 10, "findings": 60, "reviewer": 14, "reason": 30}
_COLUMNS |= {"action": 16, "amount_due": 14, "net": 12, "tax": 12, "due_date": 12, "iban": 26}
_COLUMNS |= {"vat_id": 16, "purchase_order": 15, "coding": 20, "description": 30, "lines": 50}
_COLUMNS |= {"id": 24, "pay": 12}


def _row(invoice: dict[str, Any]) -> list[Any]:
    values = invoice | (invoice["review"] or {})
    values |= {n: values[n] and date.fromisoformat(values[n]) for n in ("date", "due_date")}
    values |= {n: values[n] and Decimal(values[n]) for n in ("total", "net", "tax")}
    values |= {
        "amount_due": Decimal(invoice["to_pay"]),
        "findings": " | ".join(f"{f['rule']}: {f['message']}" for f in invoice["findings"]),
        "lines": " | ".join(lines(invoice)),
    }
    cells = [values.get(name) for name in _COLUMNS]
    return [printable(cell)[:30_000] if isinstance(cell, str) else cell for cell in cells]


def render(result: Result, suffix: str) -> bytes:
    rows = [list(_COLUMNS), *map(_row, result.invoices)]
    return _as_xlsx(rows) if suffix.lower() == ".xlsx" else _as_csv(rows)


def _as_csv(rows: list[list[Any]]) -> bytes:
    def guarded(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell

    text = io.StringIO()
    csv.writer(text).writerows([guarded(cell) for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the byte-order mark to read UTF-8


def _as_xlsx(rows: list[list[Any]]) -> bytes:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Decisions")
    sheet.freeze_panes = "D2"
    for letter, width in zip(ascii_uppercase, _COLUMNS.values(), strict=False):
        sheet.column_dimensions[letter].width = width
    for row in rows:
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell, value in zip(cells, row, strict=True):
            if isinstance(value, str):
                cell.data_type = "s"
            elif isinstance(value, Decimal):
                cell.number_format = "#,##0.00"
        sheet.append(cells)
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()
