"""What a check may know beyond the invoice itself.

It is worked out for the whole batch, in file order, before any worker starts. That is why the
decisions do not depend on how many workers there are.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from decimal import Decimal
from itertools import chain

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


_Likenesses = dict[str, list[Hashable]]


def _likenesses(invoice: Invoice) -> _Likenesses:
    """For each way of being alike, the keys that a like invoice would share."""
    number = (invoice.number or "").casefold() or None
    ways = {
        "number and total": (number, invoice.total),
        "number": (number,),
        # INV-0042 and inv 42.
        "loose number": (squash(re.sub(r"(?<!\d)0+(?=\d)", "", number or "")) or None,),
        "date and total": (invoice.date, invoice.total, invoice.currency or ""),
    }
    suppliers = (supplier_key(invoice.supplier), *filter(None, [squash(invoice.vat_id)]))
    # A credit note often repeats its invoice's number, and is no duplicate of it.
    return {
        way: [(way, name, invoice.is_credit, *parts) for name in suppliers if None not in parts]
        for way, parts in ways.items()
    }


class _History:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Earlier] = {}
        self.ibans: dict[str, str] = {}
        self.invoiced: defaultdict[str, Decimal] = defaultdict(Decimal)

    def find(self, keys: list[Hashable]) -> Earlier | None:
        """The first match, preferring one that was not rejected."""
        found = [self._seen[key] for key in keys if key in self._seen]
        return min(found, key=lambda earlier: earlier.decision == "rejected", default=None)

    def add(
        self, invoice: Invoice, keys: _Likenesses, decision: Decision | None, *, counts: bool
    ) -> None:
        earlier = Earlier(
            source=invoice.source, number=invoice.number, total=invoice.total, decision=decision
        )
        for key in chain.from_iterable(keys.values()):
            if key not in self._seen or self._seen[key].decision == "rejected":
                self._seen[key] = earlier
        if invoice.iban and decision == "approved":
            self.ibans[supplier_key(invoice.supplier)] = invoice.iban
        elif invoice.iban and decision is None:
            self.ibans.setdefault(supplier_key(invoice.supplier), invoice.iban)
        if counts and invoice.order:
            amount = abs((invoice.total if invoice.net is None else invoice.net) or Decimal(0))
            self.invoiced[squash(invoice.order)] += -amount if invoice.is_credit else amount


def build_contexts(
    invoices: Mapping[str, Invoice],
    recorded: Mapping[str, tuple[Invoice, Decision]],
    reference: Reference,
) -> dict[str, Context]:
    """A context for each invoice that the ledger does not hold yet."""
    history, today = _History(), datetime.date.today()
    for invoice, decision in recorded.values():
        history.add(invoice, _likenesses(invoice), decision, counts=decision != "rejected")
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
        keys = _likenesses(invoice)
        same = history.find(keys["number and total"] + keys["number"])
        similar = history.find(keys["loose number"] + keys["date and total"])
        last_used = [history.ibans[name]] if name in history.ibans else []
        is_repeat = same is not None and same.total == invoice.total and same.decision != "rejected"
        history.add(invoice, keys, None, counts=not is_repeat)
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
