"""What a check may know beyond the invoice itself.

It is worked out for the whole batch, oldest invoice first, before any worker starts. That is why
the decisions depend neither on the order of the input nor on how many workers there are.
"""

import datetime
from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from .bills import have_other_accounts, is_correction
from .identity import file_of
from .invoice import Decision, Invoice, squash
from .keys import (
    key,
    left_keys,
    like_keys,
    loose,
    names_of,
    numbered_keys,
    numbers_of,
    referring_keys,
    same_keys,
    size_of,
    supplier_key,
)
from .lookup import concerns_a_prepayment
from .policy import Policy
from .reference import Order, Reference, Vendor
from .terms import meaning

_ZERO = Decimal(0)


class Earlier(BaseModel):
    """An invoice before this one: in the ledger, or older and in this batch."""

    source: str
    number: str | None
    total: Decimal | None
    decision: Decision | None = None
    """`None` if it is in this batch."""
    differs_in: list[str] = []
    """The fields that both invoices fill, and fill differently."""


class Context(BaseModel):
    policy: Policy = Policy()
    today: datetime.date
    same_number: Earlier | None = None
    other_part: Earlier | None = None
    """One in this batch with this number and date, and another total or cost centre."""
    similar: Earlier | None = None
    """One with nearly this number, or with this date and total."""
    referred_to_by: Earlier | None = None
    """One that came first, and yet refers to this one or may complete it."""
    credited: Earlier | None = None
    """For a credit note, the invoice that it refers to."""
    open_prepayment: Earlier | None = None
    """One that asked for money in advance, which this invoice should deduct and does not."""
    has_vendors: bool = False
    vendor: Vendor | None = None
    known_ibans: list[str] = []
    has_orders: bool = False
    order: Order | None = None
    invoiced: Decimal | None = None
    """The net billed against the order so far, this invoice included."""


_Seen = tuple[Invoice, Decision | None]


def _earlier(seen: _Seen | None, invoice: Invoice) -> Earlier | None:
    if seen is None:
        return None
    other, decision = seen
    names = ["date", "due_date", "currency", "net", "tax", "order"]
    if decision is None and file_of(other.source) == file_of(invoice.source):
        names += ["description", "other_columns"]  # these may tell two lines of one invoice apart
    pairs = {name: (getattr(other, name), getattr(invoice, name)) for name in names}
    differs = [name for name, (a, b) in pairs.items() if a and b and a != b]
    if have_other_accounts(invoice, other):
        differs.append("account")
    if is_correction(invoice) and not is_correction(other):
        differs.append("type")
    return Earlier(
        source=other.source,
        number=other.number,
        total=other.total,
        decision=decision,
        differs_in=[name.replace("_", " ") for name in differs],
    )


def _day(invoice: Invoice) -> datetime.date:
    return invoice.date or datetime.date.max


def _order_of(invoice: Invoice) -> str:
    return key(supplier_key(invoice.supplier), squash(invoice.order))


def _is_prepayment(invoice: Invoice) -> bool:
    return not invoice.is_credit and meaning("type", invoice.document_type) == "prepayment"


class _History:
    """The invoices before the one that is being judged."""

    def __init__(self) -> None:
        self._seen: dict[tuple[bool, str], _Seen] = {}
        self.accounts: dict[str, list[str]] = {}
        self._billed = defaultdict[str, Decimal](Decimal)
        self._in_advance = defaultdict[str, Decimal](Decimal)
        self._last_on_order: dict[str, _Seen] = {}
        self._prepayments = defaultdict[str, dict[str | None, _Seen]](dict)

    def find(self, keys: Iterable[str], is_credit: bool) -> _Seen | None:
        """The first match, preferring one that was not rejected."""
        found = filter(None, (self._seen.get((is_credit, sought)) for sought in keys))
        return min(found, key=lambda seen: seen[1] == "rejected", default=None)

    def add(self, invoice: Invoice, decision: Decision | None) -> None:
        for left in (*same_keys(invoice, names_of(invoice)), *left_keys(invoice)):
            # A credit note often repeats its invoice's number, and is no duplicate of it.
            place = (invoice.is_credit, left)
            if place not in self._seen or self._seen[place][1] == "rejected":
                self._seen[place] = (invoice, decision)
        if (
            invoice.order
            and decision != "rejected"
            and not (invoice.is_credit or _is_prepayment(invoice))
        ):
            self._last_on_order[_order_of(invoice)] = (invoice, decision)
        if invoice.iban and not invoice.is_credit and decision is None:
            self.accounts.setdefault(supplier_key(invoice.supplier), invoice.accounts)

    def completing(self, invoice: Invoice) -> _Seen | None:
        """For a prepayment that comes late, a later bill on its order."""
        last = self._last_on_order.get(_order_of(invoice)) if _is_prepayment(invoice) else None
        return last if last and _day(last[0]) >= _day(invoice) else None

    def count(self, invoice: Invoice) -> None:
        """Add the invoice to its order. What it deducts was counted when that was billed."""
        order = squash(invoice.order)
        net = abs((invoice.total if invoice.net is None else invoice.net) or _ZERO)
        if invoice.prepaid and invoice.total:
            self._in_advance[order] -= abs(net * invoice.prepaid / invoice.total)
        if meaning("type", invoice.document_type) in ("prepayment", "instalment"):
            self._in_advance[order] += net
        else:
            self._billed[order] += -net if invoice.is_credit else net

    def invoiced(self, order: str) -> Decimal:
        return self._billed[order] + round(max(self._in_advance[order], _ZERO), 2)

    def settle_prepayments(self, invoice: Invoice, decision: Decision | None) -> _Seen | None:
        """Note a prepayment, or end those that this invoice completes. It gives one undeducted."""
        waiting = self._prepayments[supplier_key(invoice.supplier)]
        if _is_prepayment(invoice):
            waiting.setdefault(invoice.number, (invoice, decision))
            return None
        if invoice.is_credit:
            return None
        order = squash(invoice.order)
        own = [
            seen for seen in waiting.values() if not order or squash(seen[0].order) in ("", order)
        ]
        asked = sum((advance.total or _ZERO for advance, _ in own), _ZERO)
        is_deducted = (invoice.prepaid or 0) >= asked
        for seen in own:
            # A bill that names no order may be for something else, and the final one may follow.
            if is_deducted or order or not seen[0].order:
                del waiting[seen[0].number]
        return own[0] if own and not is_deducted else None


def _age(item: tuple[str, Invoice]) -> tuple[Any, ...]:
    entry, invoice = item
    number = invoice.number or ""
    return _day(invoice), not _is_prepayment(invoice), len(number), number, entry


def build_contexts(
    new: Mapping[str, Invoice],
    recorded: Iterable[tuple[Mapping[str, Any], Invoice]],
    accounts: Mapping[str, list[str]],
    reference: Reference,
) -> dict[str, Context]:
    """A context for each new invoice.

    Args:
        recorded: The ledger's rows that bear on them, oldest first, each with its invoice.
        accounts: For each supplier's key, the accounts of its last approved bill.
    """
    history = _History()
    history.accounts |= accounts
    for row, invoice in recorded:
        decision = row["decision"]
        as_copy = [f["severity"] for f in row["findings"] if f["rule"] == "duplicate"]
        if "reject" not in as_copy:  # an exact copy adds nothing to the invoice that it repeats
            history.add(invoice, decision)
        if decision != "rejected":
            history.count(invoice)
        # A rejected copy may be the only document which says that the bill was a prepayment.
        stands = decision != "rejected" or (as_copy and _is_prepayment(invoice))
        if stands and concerns_a_prepayment(row, invoice):
            history.settle_prepayments(invoice, decision)
    parts = defaultdict[str, dict[Any, Invoice]](dict)
    in_order = sorted(new.items(), key=_age)
    for _, invoice in in_order:
        if invoice.number and invoice.total is not None:
            parts[_bill(invoice)].setdefault((invoice.total, invoice.coding), invoice)
    return {
        entry: _next_context(invoice, history, parts[_bill(invoice)], reference)
        for entry, invoice in in_order
    }


def _bill(invoice: Invoice) -> str:
    return key(supplier_key(invoice.supplier), invoice.number, invoice.date, invoice.is_credit)


def _next_context(
    invoice: Invoice, history: _History, parts: Mapping[Any, Invoice], reference: Reference
) -> Context:
    """The invoice's context. It then joins the history."""
    names = reference.names_of(invoice)
    vendor = reference.vendor_of(invoice)
    same = history.find(same_keys(invoice, names), invoice.is_credit)
    similar = None if same else history.find(like_keys(invoice, names), invoice.is_credit)
    referring = history.find(referring_keys(numbers_of(invoice), names), False)
    if referring and is_correction(referring[0]):  # the bill has been told of that already
        referring = None
    referring = referring or history.completing(invoice)
    cited = numbered_keys(filter(None, map(loose, invoice.refers_to)), names)
    credited = history.find(cited, False) if invoice.is_credit else None
    own_part = (invoice.total, invoice.coding)
    other_part = next(((other, None) for part, other in parts.items() if part != own_part), None)
    last_used = history.accounts.get(supplier_key(invoice.supplier), [])
    is_repeat = bool(same and size_of(same[0]) == size_of(invoice) and same[1] != "rejected")
    history.add(invoice, None)
    prepayment = None
    if not is_repeat:
        history.count(invoice)
    if not is_repeat or _is_prepayment(invoice):
        prepayment = history.settle_prepayments(invoice, None)
    order = (reference.orders or {}).get(squash(invoice.order)) if invoice.order else None
    return Context(
        today=datetime.date.today(),
        same_number=_earlier(same, invoice),
        other_part=_earlier(other_part, invoice),
        similar=_earlier(similar, invoice),
        referred_to_by=None if invoice.is_credit else _earlier(referring, invoice),
        credited=_earlier(credited, invoice),
        open_prepayment=_earlier(prepayment, invoice),
        has_vendors=reference.vendors is not None,
        vendor=vendor,
        known_ibans=(vendor.ibans if vendor else []) or last_used,
        has_orders=reference.orders is not None,
        order=order,
        invoiced=history.invoiced(squash(invoice.order)) if order else None,
    )
