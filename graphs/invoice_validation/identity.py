"""An invoice is known by its content, and not by its file or row."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import count
from pathlib import PurePath
from typing import Any

from .invoice import Invoice, money, squash


def new_entry(invoice: Invoice, taken: Container[str]) -> str:
    """An id from what the checks read, in a form that survives a spreadsheet. Copies count up."""
    names = (invoice.supplier, invoice.currency, invoice.vat_id, invoice.order, *invoice.accounts)
    content = (
        [squash(name) for name in (*names, invoice.digest)],
        ((invoice.number or "").casefold().lstrip("0"), str(invoice.date), invoice.is_credit),
        [money(amount) for amount in (invoice.net, invoice.tax, invoice.total)],
        sorted(str([money(n) for n in (x.quantity, x.price, x.amount)]) for x in invoice.lines),
        sorted(problem.message for problem in invoice.problems if problem.severity == "reject"),
    )
    # The letter keeps a spreadsheet from reading the id as a number.
    first = "i" + hashlib.sha256(repr(content).encode()).hexdigest()[:19]
    return next(e for n in count(1) if (e := f"{first}-{n}" if n > 1 else first) not in taken)


def file_of(source: str) -> str:
    """The name of the file in `source`, without its folder, extension and row."""
    return PurePath(re.sub(r":([^:]*!)?\d+$", "", source)).stem


def with_ledger_entries(
    invoices: Iterable[Invoice], rows: Mapping[str, Mapping[str, Any]]
) -> dict[str, Invoice]:
    """Key each invoice by the ledger's row for it, or by a new id if it is new or was sent again.

    A row is an invoice's own if their content is equal, and the row's file is back: under the same
    name, or with most of its invoices. A row serves once, so a second copy is a duplicate.
    """
    invoices = list(invoices)
    present = {_bill(invoice.supplier, invoice.number) for invoice in invoices}
    by_content = defaultdict[Any, list[str]](list)
    balance = defaultdict[Any, int](int)
    for entry, row in sorted(rows.items(), key=lambda item: item[1]["decision"] == "rejected"):
        bill = _bill(row["supplier"], row["number"])
        balance[file_of(row["source"]), row["run"]] += 1 if bill in present else -1
        if row["details"] is not None:
            by_content[entry.partition("-")[0]].append(entry)
        else:  # version 1 named a row by its path, and kept only these facts
            by_content[bill, row["date"], row["total"] or row["source"]].append(entry)

    def rows_like(invoice: Invoice) -> list[str]:
        bill = _bill(invoice.supplier, invoice.number)
        day = invoice.date and str(invoice.date)
        old = by_content[bill, day, money(invoice.total) or invoice.source]
        old = [e for e in old if squash(rows[e]["iban"]) in ("", squash(invoice.iban))]
        return old + by_content[new_entry(invoice, ())]

    entries: dict[int, str] = {}
    free = set(rows)
    taken = set(rows)
    for needs_same_name in (True, False) if rows else ():
        for index, invoice in enumerate(invoices):
            for entry in rows_like(invoice) if index not in entries else ():
                file = file_of(rows[entry]["source"])
                is_back = not needs_same_name and balance[file, rows[entry]["run"]] > 0
                if entry in free and (is_back or file == file_of(invoice.source)):
                    entries[index] = entry
                    free.remove(entry)
                    break
    for index, invoice in enumerate(invoices):
        entries[index] = entries.get(index) or new_entry(invoice, taken)
        taken.add(entries[index])
    return {entries[index]: invoice for index, invoice in enumerate(invoices)}


def _bill(supplier: str | None, number: str | None) -> tuple[str, str]:
    return squash(supplier), squash(number).lstrip("0")
