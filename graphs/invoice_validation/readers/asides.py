"""Rows of a table that are not invoices: units, headings, totals and closing notes."""

import re

from ..invoice import squash
from ..terms import has_warning, meaning
from .columns import AMOUNTS
from .grid import Row
from .values import date_readings, text_of

TOTAL_LABEL = re.compile(
    r"(grand |sub-? ?|sous-)?"
    r"(totals?|totaux|sum|suma|somme|(gesamt|zwischen|end)?summe|gesamt(betrag)?)\b",
    re.I,
)
_TOTAL_OF = re.compile(r"^(sub)?total( for)? | total$", re.I)


def warning_titles(sheet: str | None, above: list[Row], body: list[Row]) -> dict[int, list[str]]:
    """For each row, the titles and the heading above it which suggest that it is not to be paid."""

    def warnings(cells: list[object]) -> list[str]:
        texts = filter(None, map(text_of, cells))
        return [text for text in texts if has_warning(text, "title") or _is_other_type(text)]

    of_table = warnings([sheet, *(cell for _, cells in above for cell in cells)])
    titles = {}
    current = of_table
    for line, cells in body:
        if sum(cell not in (None, "") for cell in cells) == 1:
            current = of_table + warnings(cells)
        titles[line] = current
    return titles


def _is_other_type(text: str) -> bool:
    return len(text) > 3 and meaning("type", text) == "unrelated"


def without_asides(
    body: list[Row], columns: dict[str, int], remarks: list[str]
) -> tuple[list[Row], dict[int, str]]:
    """The other rows, and for those under a heading that names their supplier, that name."""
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
            return any(TOTAL_LABEL.fullmatch(text.rstrip(":")) for text in words)
        labels = [t for t in words if TOTAL_LABEL.match(t) or t.lower().endswith(" total")]
        is_unnumbered = field(row, "number") in (None, *labels)
        is_charged = field(row, "coding") not in (None, *labels) or field(row, "price")
        if is_charged and {field(row, "description"), field(row, "item")} & {*labels}:
            return all(map(TOTAL_LABEL.fullmatch, labels))  # "Total station hire" is a line
        return bool(labels) and is_unnumbered and not date_readings(field(row, "date"))

    def is_units(row: dict[int, str]) -> bool:
        has_digits = any(char.isdigit() for text in row.values() for char in text)
        return bool(row.keys() & amounts) and not has_digits and not field(row, "supplier")

    def is_closing(row: dict[int, str]) -> bool:
        is_note = row.keys() == {0} and len(columns) > 1 and not row[0].isalnum()
        return bool(amounts) and (is_note or row.keys() <= amounts or is_total(row))

    def is_subtotal(row: dict[int, str]) -> bool:
        """SAP marks one with stars, and Odoo with a count, as in "Example Ltd (2)"."""
        is_marked = any(re.fullmatch(r"\*+|.* \(\d+\)", text) for text in row.values())
        return is_total(row) or (
            is_marked
            and not date_readings(field(row, "date"))
            and field(row, "number") in (None, row[min(row)])
        )

    end = len(rows)
    while end and is_closing(rows[end - 1]):
        end -= 1
    totalled = {squash(_TOTAL_OF.sub("", t)) for row in rows if is_total(row) for t in row.values()}
    kept = []
    left_out = []
    groups = dict[int, str]()
    heading = None
    for index, row in enumerate(rows):
        (at, text), *others = row.items()
        is_alone = bool(amounts) and not others and len(columns) > 1
        if is_alone and (
            at not in columns.values() or (squash(text) in totalled and at not in amounts)
        ):
            is_name = squash(text) in totalled and columns.get("supplier", at) == at
            heading = text if is_name else None
        elif index >= end or (amounts and is_subtotal(row)) or (index == 0 and is_units(row)):
            heading = None
        else:
            kept.append(body[index])
            groups |= {body[index][0]: heading} if heading else {}
            continue
        left_out.append(str(body[index][0]))
    if left_out:
        listed = ", ".join(left_out[:10]) + f" and {len(left_out) - 10} more" * (len(left_out) > 10)
        remarks.append(f"not read, as headings, totals or notes: line {listed}")
    return kept, groups
