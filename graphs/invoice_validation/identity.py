"""An invoice is known by its content, and not by its file or row.

That is its supplier, number, date, currency, amounts, lines, VAT number, accounts and order, or all
of an e-invoice's XML. In a file of another name, it is the same invoice if the run has more than
half of those that first came with it, as when a file is renamed, split or merged.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import PurePath
from typing import Any

from .invoice import Invoice, Origin, money, squash
from .keys import key

Row = Mapping[str, Any]


def content_id(invoice: Invoice) -> str:
    """An id from what the invoice bills, in a form that survives a spreadsheet."""
    names = (invoice.supplier, invoice.currency, invoice.vat_id, invoice.order, *invoice.accounts)
    invalid = ("invalid_amount", "invalid_date")
    content = (
        [squash(name) for name in (*names, invoice.digest)],
        ((invoice.number or "").casefold().lstrip("0"), str(invoice.date), invoice.is_credit),
        [money(amount) for amount in (invoice.net, invoice.tax, invoice.total)],
        sorted(str([money(n) for n in (x.quantity, x.price, x.amount)]) for x in invoice.lines),
        sorted(problem.message for problem in invoice.problems if problem.rule in invalid),
    )
    # The letter keeps a spreadsheet from reading the id as a number.
    return "i" + hashlib.sha256(repr(content).encode()).hexdigest()[:19]


def content_of(entry: str) -> str:
    return entry.partition("-")[0]


class Entries:
    """It gives out entries. Copies and later versions of one content count up."""

    def __init__(self, taken: Container[str] = ()) -> None:
        self._taken = taken
        self._copies = defaultdict[str, Iterator[int]](lambda: count(1))

    def new(self, content: str) -> str:
        numbered = (f"{content}-{n}" if n > 1 else content for n in self._copies[content])
        return next(entry for entry in numbered if entry not in self._taken)


def file_of(source: str) -> str:
    """The name of the file in `source`, without its folder, extension and row."""
    return PurePath(re.sub(r":([^:]*!)?\d+$", "", source)).stem


def file_key(row: Row) -> str:
    """What the rows that came in one file and one run share."""
    return key("file", file_of(row["source"]), row["run"])


def own_keys(invoice: Invoice) -> list[str]:
    """The keys of the rows that may be this invoice's own."""
    day = invoice.date and str(invoice.date)
    bill = _bill(invoice.supplier, invoice.number)
    found = [key("version 1", *bill, day, money(invoice.total) or invoice.source)]
    found.append(key("content", content_id(invoice)))
    if invoice.origin.cells:
        found.append(key("cells", invoice.origin.cells))
    return found


def row_keys(row: Row, origin: Origin) -> list[str]:
    """The keys that a row leaves for `own_keys`."""
    found = [key("content", content_of(row["entry"]))]
    if row["details"] is None:  # version 1 named a row by its path, and kept only these facts
        bill = _bill(row["supplier"], row["number"])
        found.append(key("version 1", *bill, row["date"], row["total"] or row["source"]))
    # The same cells may give a sound invoice when they are read with another option.
    if origin.cells and row["decision"] != "rejected":
        found.append(key("cells", origin.cells))
    return found


def own_rows(
    invoices: Sequence[Invoice],
    rows: Mapping[str, Row],
    recorded: Mapping[str, Invoice],
    size_of_file: Callable[[str], int],
) -> dict[int, str]:
    """By its position, the entry of each invoice that the ledger holds already.

    A row is an invoice's own if their content or their cells are equal, and the row's file is back:
    under the same name, or with most of its invoices. A row serves once, so a second copy is a
    duplicate.

    Args:
        rows: The current rows that are related to the invoices.
        recorded: The invoice in each of those rows.
        size_of_file: How many current rows the ledger has under a `file_key`.
    """
    present = {_bill(invoice.supplier, invoice.number) for invoice in invoices}
    returned = Counter[str]()
    by_key = defaultdict[str, list[str]](list)
    for entry, row in sorted(rows.items(), key=lambda item: item[1]["decision"] == "rejected"):
        returned[file_key(row)] += _bill(row["supplier"], row["number"]) in present
        for found in row_keys(row, recorded[entry].origin):
            by_key[found].append(entry)

    def is_own(invoice: Invoice, entry: str, by_name: bool, by_cells: bool) -> bool:
        row = rows[entry]
        if by_cells and recorded[entry].origin.cells != invoice.origin.cells:
            return False
        if row["details"] is None and squash(row["iban"]) not in ("", squash(invoice.iban)):
            return False
        is_same_file = file_of(row["source"]) == file_of(invoice.source)
        if by_name or is_same_file:
            return is_same_file
        if row["decision"] == "approved" and not row["is_handed_over"]:
            return True  # nobody was told to pay it, so it must not be lost as a duplicate
        return 2 * returned[file_key(row)] > size_of_file(file_key(row))

    size_of_file = cache(size_of_file)
    own: dict[int, str] = {}
    free = set(rows)
    sought = [own_keys(invoice) for invoice in invoices] if rows else []
    # The surest matches take their rows first: by the file's name, and then by the very cells.
    for by_name, by_cells in [(True, True), (True, False), (False, True), (False, False)]:
        for index, keys in enumerate(sought):
            if index in own:
                continue
            candidates = (entry for found in keys for entry in by_key[found] if entry in free)
            for entry in candidates:
                if is_own(invoices[index], entry, by_name, by_cells):
                    own[index] = entry
                    free.remove(entry)
                    break
    return own


def _bill(supplier: str | None, number: str | None) -> tuple[str, str]:
    return squash(supplier), squash(number).lstrip("0")
