"""Rows of a table that are not invoices: units, totals and closing notes."""

import re

from .columns import AMOUNTS
from .grid import Row
from .values import date_readings, text_of

_TOTAL_LABEL = re.compile(
    r"(grand |sub-? ?|sous-)?"
    r"(totals?|totaux|sum|suma|somme|(gesamt|zwischen|end)?summe|gesamt(betrag)?)\b",
    re.I,
)


def without_asides(body: list[Row], columns: dict[str, int], remarks: list[str]) -> list[Row]:
    """The other rows. Each one that is left out gets a remark."""
    amounts = {columns[name] for name in AMOUNTS if name in columns}
    rows = [
        {i: text for i, cell in enumerate(cells) if (text := text_of(cell))} for _, cells in body
    ]

    def field(row: dict[int, str], name: str) -> str | None:
        return row.get(columns.get(name, -1))

    def is_total(row: dict[int, str]) -> bool:
        words = [text for index, text in row.items() if index not in amounts]
        # A supplier may well be called Total Energies. Only a number or a date can show that.
        if "number" not in columns and "date" not in columns:
            return any(_TOTAL_LABEL.fullmatch(text.rstrip(":")) for text in words)
        labels = [t for t in words if _TOTAL_LABEL.match(t) or t.lower().endswith(" total")]
        is_unnumbered = field(row, "number") in (None, *labels)
        return bool(labels) and is_unnumbered and not date_readings(field(row, "date"))

    def is_units(row: dict[int, str]) -> bool:
        has_digits = any(char.isdigit() for text in row.values() for char in text)
        return bool(row.keys() & amounts) and not has_digits and not field(row, "supplier")

    def is_closing(row: dict[int, str]) -> bool:
        is_note = row.keys() == {0} and len(columns) > 1 and not row[0].isalnum()
        return bool(amounts) and (is_note or row.keys() <= amounts or is_total(row))

    end = len(rows)
    while end and is_closing(rows[end - 1]):
        end -= 1
    kept = []
    for index, row in enumerate(rows):
        if index >= end or (amounts and is_total(row)) or (index == 0 and is_units(row)):
            remarks.append(f"line {body[index][0]} is a total or a note, not an invoice")
        else:
            kept.append(body[index])
    return kept
