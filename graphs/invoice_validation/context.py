"""What a check may know beyond the invoice itself.

It is worked out for the whole batch, oldest invoice first, before any worker starts. That is why
the decisions depend neither on the order of the input nor on how many workers there are.
"""

import datetime
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from .invoice import Decision, Invoice, squash
from .ledger import invoice_of
from .policy import Policy
from .reference import Order, Reference, Vendor

_LEGAL_FORMS = re.compile(
    r"^the\s+|([\s,&]+(and|co|company|corp|corporation|inc|incorporated|ltd|limited|plc|llp|llc|lp"
    r"|pty|gmbh|mbh|ag|kg|ohg|ug|se|ek|sarl|sas|sa|slu?|srl|spa|bv|nv|ab|oy))+$"
)
# What is added to a number to send it again: "INV-42A", "INV-42 copy", "INV-42/1", "INV-42-R2".
_SUFFIX = re.compile(r"(?<=\d)(\D+|\D+\d{1,2}\W*)$")


class Earlier(BaseModel):
    """An invoice before this one: in the ledger, or older and in this batch."""

    source: str
    number: str | None
    total: Decimal | None
    decision: Decision | None = None
    """`None` if it is in this batch."""


class Context(BaseModel):
    policy: Policy = Policy()
    today: datetime.date
    same_number: Earlier | None = None
    other_part: Earlier | None = None
    """One in this batch with this number and date, and another total or cost centre."""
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
    plain = re.sub(r"[.()]", "", (name or "").casefold().strip())
    return squash(_LEGAL_FORMS.sub("", plain).replace("&", "and")) or squash(name)


def _loose(number: str) -> str:
    """INV-0042 and inv 42 are one number."""
    return squash(re.sub(r"(?<!\d)0+(?=\d)", "", number))


def _keys(invoice: Invoice, vendor: Vendor | None) -> tuple[list[Hashable], ...]:
    """Its keys: those that a duplicate shares, those of like invoices, and all that it leaves."""
    number = (invoice.number or "").casefold()
    total = invoice.total and abs(invoice.total)
    loose = _loose(number)
    stem = _loose(_SUFFIX.sub("", number))
    same = [("number", number or None, total), ("number", number or None)]
    shared: list[tuple[Any, ...]] = [
        ("loose", loose or None),
        ("loose", squash(number) or None),
        ("digits", _loose(re.sub(r"^\D+|\D+$", "", number)) or None, total),
        (
            "reference",
            squash(invoice.reference) if re.search(r"\d", invoice.reference or "") else None,
            total,
        ),
        ("day", invoice.date or (None if number else ""), total, invoice.currency or ""),
    ]
    # Two numbers that share a stem are alike only if one of them is that stem.
    like = [*shared, ("loose", stem or None), ("stem", loose or None)]
    name = supplier_key(invoice.supplier)
    suppliers = (
        name,
        *filter(None, [squash(invoice.vat_id), vendor and supplier_key(vendor.name)]),
    )

    def keys(ways: list[Any], owners: Iterable[Any] = suppliers) -> list[Hashable]:
        # A credit note often repeats its invoice's number, and is no duplicate of it.
        return [(o, invoice.is_credit, *way) for way in ways if None not in way for o in owners]

    # With one number, date and total, a supplier may be misspelt, given by its code, or left out.
    exact = [("exact", loose or None, invoice.date, total)]
    is_named = name.isalpha()
    seeks = keys(exact, [("initial", name[:1]), ("unnamed" if is_named else "anyone",)])
    leaves = keys(exact, [("initial", name[:1]), ("anyone",), *[("unnamed",)] * (not is_named)])
    return keys(same), keys(like) + seeks, keys([*same, *shared, ("stem", stem or None)]) + leaves


class _History:
    def __init__(self) -> None:
        self._seen: dict[Hashable, Earlier] = {}
        self.accounts: dict[str, list[str]] = {}
        self.invoiced: defaultdict[str, Decimal] = defaultdict(Decimal)

    def find(self, keys: list[Hashable]) -> Earlier | None:
        """The first match, preferring one that was not rejected."""
        found = [self._seen[key] for key in keys if key in self._seen]
        return min(found, key=lambda earlier: earlier.decision == "rejected", default=None)

    def add(
        self, invoice: Invoice, keys: list[Hashable], decision: Decision | None, *, counts: bool
    ) -> None:
        earlier = _earlier(invoice, decision)
        for key in keys:
            if key not in self._seen or self._seen[key].decision == "rejected":
                self._seen[key] = earlier
        if invoice.iban and decision == "approved":
            self.accounts[supplier_key(invoice.supplier)] = invoice.accounts
        elif invoice.iban and decision is None:
            self.accounts.setdefault(supplier_key(invoice.supplier), invoice.accounts)
        if counts and invoice.order:
            amount = abs((invoice.total if invoice.net is None else invoice.net) or Decimal(0))
            self.invoiced[squash(invoice.order)] += -amount if invoice.is_credit else amount


def _earlier(invoice: Invoice, decision: Decision | None = None) -> Earlier:
    return Earlier(**invoice.model_dump(include={"source", "number", "total"}), decision=decision)


def _age(item: tuple[str, Invoice]) -> tuple[Any, ...]:
    entry, invoice = item
    number = invoice.number or ""
    return invoice.date or datetime.date.max, len(number), number, len(invoice.problems), entry


def build_contexts(
    invoices: Mapping[str, Invoice], rows: Mapping[str, Mapping[str, Any]], reference: Reference
) -> dict[str, Context]:
    """A context for each invoice that is not among the ledger's `rows` yet."""
    new = sorted((item for item in invoices.items() if item[0] not in rows), key=_age)
    history = _History()
    today = datetime.date.today()
    vendors = reference.vendors or {}
    vendors = {supplier_key(vendor.name): vendor for vendor in vendors.values()} | vendors

    def vendor_of(invoice: Invoice) -> Vendor | None:
        names = (squash(invoice.supplier), supplier_key(invoice.supplier), squash(invoice.vat_id))
        return next((vendors[name] for name in names if name and name in vendors), None)

    for row in rows.values() if new else ():
        invoice = invoice_of(row)
        decision = row["decision"]
        keys = _keys(invoice, vendor_of(invoice))[2]
        history.add(invoice, keys, decision, counts=decision != "rejected")
    bills = {e: (supplier_key(i.supplier), i.number, i.date, i.is_credit) for e, i in new}
    parts = defaultdict[Any, dict[Any, Invoice]](dict)
    for entry, invoice in new:
        if invoice.number and invoice.total is not None:
            parts[bills[entry]].setdefault((invoice.total, invoice.coding), invoice)
    contexts = {}
    for entry, invoice in new:
        name = bills[entry][0]
        own = (invoice.total, invoice.coding)
        same_keys, like_keys, own_keys = _keys(invoice, vendor := vendor_of(invoice))
        same = history.find(same_keys)
        similar = history.find(like_keys)
        others = (_earlier(other) for key, other in parts[bills[entry]].items() if key != own)
        last_used = history.accounts.get(name, [])
        is_repeat = same is not None and same.total == invoice.total and same.decision != "rejected"
        history.add(invoice, own_keys, None, counts=not is_repeat)
        order = (reference.orders or {}).get(squash(invoice.order)) if invoice.order else None
        contexts[entry] = Context(
            today=today,
            same_number=same,
            other_part=next(others, None),
            similar=None if same else similar,
            has_vendors=reference.vendors is not None,
            vendor=vendor,
            known_ibans=(vendor.ibans if vendor else []) or last_used,
            has_orders=reference.orders is not None,
            order=order,
            invoiced=history.invoiced[squash(invoice.order)] if order else None,
        )
    return contexts
