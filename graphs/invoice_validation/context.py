"""What a check may know beyond the invoice itself.

It is worked out for the whole batch, in file order, before any worker starts. That is why the
decisions do not depend on how many workers there are.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from .invoice import Decision, Invoice, squash
from .policy import Policy
from .reference import Order, Reference, Vendor

_LEGAL_FORM = re.compile(
    r"[\s,]+(ltd|limited|plc|llp|inc|llc|gmbh|ag|s\.?a\.?r\.?l|s\.?a|s\.?l|b\.?v)\.?$", re.I
)


class Earlier(BaseModel):
    """An invoice before this one: in the ledger, or further up the batch."""

    source: str
    number: str | None
    total: Decimal | None
    decision: Decision | None = None
    """`None` if it is in this batch."""


class Context(BaseModel):
    policy: Policy = Policy()
    today: datetime.date
    same_number: Earlier | None = None
    similar: Earlier | None = None
    """One with nearly this number, or with this date and total."""
    has_vendors: bool = False
    vendor: Vendor | None = None
    known_ibans: list[str] = []
    has_orders: bool = False
    order: Order | None = None
    invoiced: Decimal | None = None
    """The net billed against the order so far, this invoice included."""


def supplier_key(name: str | None) -> str:
    return squash(_LEGAL_FORM.sub("", name or ""))


class _History:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Earlier] = {}
        self.ibans: dict[str, str] = {}
        self.invoiced: defaultdict[str, Decimal] = defaultdict(Decimal)

    def find(self, invoice: Invoice, *likenesses: str) -> Earlier | None:
        """The closest match, preferring one that was not rejected."""
        found = [
            self._seen[k] for like in likenesses for k in _keys(invoice, like) if k in self._seen
        ]
        return min(found, key=lambda earlier: earlier.decision == "rejected", default=None)

    def add(self, invoice: Invoice, decision: Decision | None, *, counts: bool) -> None:
        earlier = Earlier(
            source=invoice.source, number=invoice.number, total=invoice.total, decision=decision
        )
        for like in ("number and total", "number", "loose number", "date and total"):
            for key in _keys(invoice, like):
                if key not in self._seen or self._seen[key].decision == "rejected":
                    self._seen[key] = earlier
        if invoice.iban and decision == "approved":
            self.ibans[supplier_key(invoice.supplier)] = invoice.iban
        elif invoice.iban and decision is None:
            self.ibans.setdefault(supplier_key(invoice.supplier), invoice.iban)
        if counts and invoice.order:
            amount = abs((invoice.total if invoice.net is None else invoice.net) or Decimal(0))
            self.invoiced[squash(invoice.order)] += -amount if invoice.is_credit else amount


def _keys(invoice: Invoice, likeness: str) -> Iterator[Hashable]:
    number = (invoice.number or "").casefold()
    parts: dict[str, tuple[Any, ...]] = {
        "number and total": (number or None, invoice.total),
        "number": (number or None,),
        # INV-0042 and inv 42.
        "loose number": (squash(re.sub(r"(?<!\d)0+(?=\d)", "", number)) or None,),
        "date and total": (invoice.date, invoice.total, invoice.currency or ""),
    }
    if None not in parts[likeness]:
        # A credit note often repeats its invoice's number, and is no duplicate of it.
        for supplier in (supplier_key(invoice.supplier), *filter(None, [squash(invoice.vat_id)])):
            yield likeness, supplier, invoice.is_credit, *parts[likeness]


def build_contexts(
    invoices: Mapping[str, Invoice],
    recorded: Mapping[str, tuple[Invoice, Decision]],
    reference: Reference,
) -> dict[str, Context]:
    """A context for each invoice that the ledger does not hold yet."""
    history, today = _History(), datetime.date.today()
    for invoice, decision in recorded.values():
        history.add(invoice, decision, counts=decision != "rejected")
    vendors = reference.vendors or {}
    vendors = {supplier_key(vendor.name): vendor for vendor in vendors.values()} | vendors
    contexts = {}
    for entry, invoice in invoices.items():
        if entry in recorded:
            continue
        name = supplier_key(invoice.supplier)
        vendor = (
            vendors.get(squash(invoice.supplier))
            or vendors.get(name)
            or vendors.get(squash(invoice.vat_id))
        )
        same = history.find(invoice, "number and total", "number")
        similar = history.find(invoice, "loose number", "date and total")
        last_used = [history.ibans[name]] if name in history.ibans else []
        is_repeat = same is not None and same.total == invoice.total and same.decision != "rejected"
        history.add(invoice, None, counts=not is_repeat)
        order = (reference.orders or {}).get(squash(invoice.order)) if invoice.order else None
        contexts[entry] = Context(
            today=today,
            same_number=same,
            similar=None if same else similar,
            has_vendors=reference.vendors is not None,
            vendor=vendor,
            known_ibans=(vendor.ibans if vendor else []) or last_used,
            has_orders=reference.orders is not None,
            order=order,
            invoiced=history.invoiced[squash(invoice.order)] if order else None,
        )
    return contexts
