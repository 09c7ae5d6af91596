"""The columns of a table that no field took: their text, and which of them hold a row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from openpyxl.utils import get_column_letter

from ..invoice import squash
from .columns import Headers
from .table import Record, Table
from .totals import line_value
from .unread import is_about_tax, rows_in_doubt
from .values import amount_readings, is_error, text_of

# Beside a total, a second column for one of these fields is a part of it, or is no money.
_WITHIN_A_TOTAL = ("net", "tax", "line_amount", "price", "quantity", "freight", "discount")
_NO_MONEY = {"supplier", "number", "date", "due_date", "order", "description", "item", "currency"}
_NO_MONEY |= {"vat_id", "account_number"}
_MOST_TEXT = 500


@dataclass
class Spare:
    texts: dict[str, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def spare_cells(table: Table, headers: Headers) -> dict[int, Spare]:
    """By the line of each record, what it has in the spare columns."""
    found = {record.line: Spare() for record in table.records}
    repeats = Counter(table.header)
    for index in table.spare:
        header = table.header[index]
        texts = [text_of(record.cells[index]) for record in table.records]
        if not any(texts):
            continue
        is_plain = header and repeats[header] == 1
        name = header if is_plain else f"{header} column {get_column_letter(index + 1)}".strip()
        if index in table.grid.understood or headers.is_ignored(header) or headers.is_ignored(name):
            in_doubt = [False] * len(texts)
        else:
            in_doubt = list(_in_doubt(table, index, texts, headers.field_of(header)))
        for record, text, is_unread in zip(table.records, texts, in_doubt, strict=True):
            if text:
                found[record.line].texts[name] = text[:_MOST_TEXT]
            if is_unread:
                found[record.line].unread.append(name)
    return found


def _in_doubt(
    table: Table, index: int, texts: list[str | None], known_as: str | None
) -> Iterator[bool]:
    header = table.header[index]
    is_part = known_as in _WITHIN_A_TOTAL and "total" in table.fields
    is_converted = known_as == "total" and "local" in header.lower()
    is_overruled = known_as == "total" and "total" in table.chosen
    if is_part or is_converted or is_overruled:
        return (False for _ in texts)
    if known_as in ("total", "balance"):
        return (
            not _repeats_the_total(record, record.cells[index], known_as)
            for record in table.records
        )
    if known_as in _NO_MONEY:  # a number is no amount here, and a word may still be a warning
        return iter(rows_in_doubt("reference", [None if is_error(t or "") else t for t in texts]))
    in_doubt = rows_in_doubt(header, texts)
    if "total" not in table.fields and is_about_tax(header):
        rows = zip(in_doubt, texts, table.records, strict=True)
        return (is_unread or _changes_the_tax(text, record) for is_unread, text, record in rows)
    return iter(in_doubt)


def _changes_the_tax(text: str | None, record: Record) -> bool:
    """Where the total is worked out, a rate or a code may add a tax, or take one away."""
    return bool(text) and (record.values.get("tax") is None or "reverse" in squash(text))


def _repeats_the_total(record: Record, cell: object, known_as: str) -> bool:
    total, net, tax = map(record.values.get, ("total", "net", "tax"))
    if total is None and not text_of(cell):  # a further line of the invoice above it
        return True
    figures = [total]
    if known_as == "total" and total is not None:
        figures += [net, line_value(record), total - (tax or Decimal(0))]
    sizes = {abs(figure) for figure in figures if figure is not None}
    return any(abs(amount) in sizes for amount in amount_readings(cell).values())
