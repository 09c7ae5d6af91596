"""The files that invoices are checked against: vendors, purchase orders and goods receipts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .errors import CannotRun, Unreadable
from .invoice import Invoice, accounts_in, squash
from .keys import names_of, supplier_key
from .readers.columns import INVOICE_NAMES, Headers, Names
from .readers.files import read_bytes
from .readers.options import ReadOptions
from .readers.table import read_tables

_RECEIVED = "quantity received, received quantity, qty received, received, delivered"
_BANK = ("iban", "sort_code", "account_number")
_VENDOR_NAMES = {name: INVOICE_NAMES[name] for name in ("supplier", "vat_id", *_BANK)}
_VENDOR_NAMES["supplier"] += ", display name, nombre, nom"
_VENDOR_NAMES["vat_id"] += ", vat, tax number, tax id"
_VENDOR_NAMES["code"] = "code, supplier code, vendor code, vendor no, vendor id, a/c, konto"
_ORDER_NAMES = {f: INVOICE_NAMES[f] for f in ("supplier", "currency", "item", "quantity", "price")}
_ORDER_NAMES["quantity"] += ", quantity ordered, ordered, " + _RECEIVED
_ORDER_NAMES["order"] = INVOICE_NAMES["order"] + ", order reference, order ref, po ref, number"
_ORDER_NAMES["net"] = ",".join(INVOICE_NAMES[name] for name in ("line_amount", "net", "total"))
_ORDER_NAMES["net"] += ", order value, order amount, order total, po value, po amount, po total"

Rows = list[tuple[str, dict[str, Any]]]


class Vendor(BaseModel):
    name: str
    ibans: list[str] = []


class Order(BaseModel):
    number: str
    supplier: str | None = None
    currency: str | None = None
    net: Decimal = Decimal(0)
    prices: dict[str, Decimal] = {}
    received: Decimal | None = None
    """The value of the goods received, or `None` if no receipts were given."""


@dataclass(frozen=True)
class Reference:
    """Keyed by squashed names and numbers. `None` means not given, and turns the checks off."""

    vendors: dict[str, Vendor] | None = None
    orders: dict[str, Order] | None = None
    columns: list[str] = field(default_factory=list)
    """For each file, which column was taken for what."""

    @cached_property
    def _by_name(self) -> dict[str, Vendor]:
        vendors = self.vendors or {}
        return {supplier_key(vendor.name): vendor for vendor in vendors.values()} | vendors

    @cached_property
    def _other_names(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name, vendor in self._by_name.items():
            names[vendor.name].append(name)
        return names

    def vendor_of(self, invoice: Invoice) -> Vendor | None:
        names = (squash(invoice.supplier), *names_of(invoice)) if self.vendors else ()
        return next((self._by_name[name] for name in names if name and name in self._by_name), None)

    def names_of(self, invoice: Invoice) -> list[str]:
        """The keys of its supplier: its own, and the vendor's name, code and VAT number."""
        vendor = self.vendor_of(invoice)
        others = self._other_names[vendor.name] if vendor else []
        return list(dict.fromkeys([*names_of(invoice), *others]))


def read_reference(
    vendors: Path | None = None,
    orders: Path | None = None,
    receipts: Path | None = None,
    options: ReadOptions | None = None,
) -> Reference:
    read = partial(read_rows, options=options or ReadOptions(), layouts=(layouts := list[str]()))
    if receipts and not orders:
        raise CannotRun("--receipts needs --orders: a receipt is matched through its order.")
    needs = ("order, and amount or quantity", _has_order_columns)
    known = _orders(read(orders, _ORDER_NAMES, *needs)) if orders else None
    if receipts and known is not None:
        names = _ORDER_NAMES | {"quantity": f"{_RECEIVED}, {INVOICE_NAMES['quantity']}"}
        _receive(known, read(receipts, names, *needs))
    listed = read(vendors, _VENDOR_NAMES, "name", lambda f: "supplier" in f) if vendors else None
    return Reference(None if listed is None else _vendors(listed), known, layouts)


def read_rows(
    path: Path,
    names: Names,
    needs: str,
    is_enough: Callable[[Collection[str]], bool],
    options: ReadOptions,
    layouts: list[str] | None = None,
) -> Rows:
    """Each row with its place. One bad cell stops the run: every decision may depend on it."""
    try:
        headers = Headers(names, {})
        plain = replace(options, columns={}, ignore=())
        tables, _ = read_tables(read_bytes(path), path.name, headers, is_enough, plain, [])
    except (OSError, Unreadable) as error:
        raise CannotRun(f"{path}: {error}. It needs the columns {needs}.") from None
    if layouts is not None:
        layouts += [f"{path.name}: {layout}" for layout in headers.layouts]
    records = [record for table in tables for record in table.records]
    for record in records:
        # A filter hides rows, and a list is no less true for that.
        if faults := [problem for problem in record.problems if problem.rule != "hidden_row"]:
            raise CannotRun(f"{path}:{record.line}: {faults[0].message}")
    return [(f"{path}:{record.line}", record.values) for record in records]


def _vendors(rows: Rows) -> dict[str, Vendor]:
    vendors: dict[str, Vendor] = {}
    for place, row in rows:
        if not row["supplier"]:
            raise CannotRun(f"{place}: the vendor has no name.")
        vendor = vendors.setdefault(squash(row["supplier"]), Vendor(name=row["supplier"]))
        vendor.ibans += accounts_in(row.get("iban"))
        for other_name in filter(None, (squash(row.get("vat_id")), squash(row.get("code")))):
            vendors.setdefault(other_name, vendor)
    return vendors


def _value(place: str, row: dict[str, Any], price: Decimal | None) -> Decimal:
    value = row.get("net")
    if value is None and price is not None and row.get("quantity") is not None:
        value = row["quantity"] * price
    if value is None or not row["order"]:
        raise CannotRun(
            f"{place}: it needs an order number, and an amount or a quantity with a price."
        )
    return Decimal(value)


def _has_order_columns(fields: Collection[str]) -> bool:
    return "order" in fields and ("net" in fields or "quantity" in fields)


def _continued(rows: Rows) -> Rows:
    """A line with no order number and no supplier belongs to the order above it."""
    for (_, above), (_, row) in pairwise(rows):
        if not row["order"] and not row.get("supplier") and (row.get("item") or row.get("price")):
            row["order"] = above["order"]
    return rows


def _orders(rows: Rows) -> dict[str, Order]:
    orders: dict[str, Order] = {}
    several = {
        n for n, count in Counter(r["order"] for _, r in _continued(rows)).items() if count > 1
    }
    for place, row in rows:
        value = _value(place, row, row.get("price"))
        if row["order"] in several and row.get("price") and row.get("quantity"):
            # The amount may be the whole order's, given again on each of its lines.
            value = min(value, row["quantity"] * row["price"])
        new = Order(number=row["order"], supplier=row.get("supplier"), currency=row.get("currency"))
        order = orders.setdefault(squash(row["order"]), new)
        order.net += value
        if row.get("price") is not None or row.get("quantity"):
            order.prices[squash(row.get("item"))] = row.get("price") or value / (
                row.get("quantity") or 1
            )
    return orders


def _receive(orders: dict[str, Order], rows: Rows) -> None:
    for order in orders.values():
        order.received = Decimal(0)
    for place, row in _continued(rows):
        if row["order"] and squash(row["order"]) not in orders:
            continue  # a receipt for an order that is closed
        prices = orders[squash(row["order"])].prices if row["order"] else {}
        only = next(iter(prices.values())) if len(prices) == 1 and not row.get("item") else None
        value = _value(place, row, prices.get(squash(row.get("item")), only))
        order = orders[squash(row["order"])]
        order.received = (order.received or 0) + value
