"""The decisions as CSV or XLSX. Text stays text: a supplier called `=1+1` is not a formula."""

import csv
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from ..run import Result
from .text import printable

# The width of each column. A reviewer can fill in the last two, and pass the file to --answers.
_COLUMNS = {"source": 22, "supplier": 32, "number": 18, "kind": 12, "date": 12, "currency": 9}
_COLUMNS |= {"total": 14, "decision": 10, "findings": 70, "reviewer": 16, "reason": 40}


def _row(invoice: dict[str, Any]) -> list[Any]:
    values = invoice | (invoice["review"] or {})
    values |= {
        "date": invoice["date"] and date.fromisoformat(invoice["date"]),
        "total": invoice["total"] and Decimal(invoice["total"]),
        "findings": " | ".join(f"{f['rule']}: {f['message']}" for f in invoice["findings"]),
    }
    cells = [values.get(name) for name in _COLUMNS]
    return [printable(cell) if isinstance(cell, str) else cell for cell in cells]


def write(result: Result, path: Path) -> None:
    rows = [list(_COLUMNS), *map(_row, result.invoices)]
    (_write_xlsx if path.suffix.lower() == ".xlsx" else _write_csv)(rows, path)


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    def guarded(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell

    # Excel needs the byte-order mark to read UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([guarded(cell) for cell in row] for row in rows)


def _write_xlsx(rows: list[list[Any]], path: Path) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Decisions")
    sheet.freeze_panes = "A2"
    for letter, width in zip("ABCDEFGHIJK", _COLUMNS.values(), strict=True):
        sheet.column_dimensions[letter].width = width
    for row in rows:
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell, value in zip(cells, row, strict=True):
            if isinstance(value, str):
                cell.data_type = "s"
            elif isinstance(value, Decimal):
                cell.number_format = "#,##0.00"
        sheet.append(cells)
    book.save(path)
