"""What the ledger's index holds for a row, and what a batch asks it for.

A batch reads only the rows that share a key with it, so its time does not grow with the ledger.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from .identity import file_key, own_keys, row_keys
from .invoice import Invoice, squash
from .keys import (
    key,
    left_keys,
    like_keys,
    loose,
    numbered_keys,
    numbers_of,
    referring_keys,
    supplier_key,
)
from .terms import meaning

EVERY_ROW = "every row"


def hashed(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def account_of(supplier: str) -> str:
    """The key of the bills that name an account, for a supplier's key."""
    return key("account of", supplier)


def concerns_a_prepayment(row: Mapping[str, Any], invoice: Invoice) -> bool:
    """Whether it asks for one, deducts one, or should have deducted one."""
    was_held = any(finding["rule"] == "prepayment" for finding in row["findings"])
    return (
        was_held or bool(invoice.prepaid) or meaning("type", invoice.document_type) == "prepayment"
    )


def keys_of_row(row: Mapping[str, Any], invoice: Invoice) -> Iterator[str]:
    supplier = supplier_key(invoice.supplier)
    yield EVERY_ROW
    yield file_key(row)
    yield from row_keys(row, invoice.origin)
    yield from left_keys(invoice)
    if invoice.order:
        yield key("order", squash(invoice.order))
    if invoice.iban and not invoice.is_credit:
        yield account_of(supplier)
    if invoice.is_credit and row["decision"] == "review":
        yield key("held credit", supplier)
    if concerns_a_prepayment(row, invoice):
        yield key("prepayment", supplier)


def keys_sought(invoice: Invoice, names: list[str]) -> Iterator[str]:
    """The keys of every row that could bear on the invoice, given its supplier's `names`."""
    yield from own_keys(invoice)
    yield from like_keys(invoice, names)
    yield from referring_keys(numbers_of(invoice), names)
    yield from numbered_keys(filter(None, map(loose, invoice.refers_to)), names)
    yield key("prepayment", supplier_key(invoice.supplier))
    yield from (key("held credit", name) for name in names)
    if invoice.order:
        yield key("order", squash(invoice.order))
