"""The files that invoices are checked against: vendors, purchase orders and goods receipts."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .errors import CannotRun, Unreadable
from .invoice import squash
from .readers import read_bytes
from .readers.columns import INVOICE_NAMES, Headers, Names
from .readers.options import ReadOptions
from .readers.table import read_tables

_VENDOR_NAMES = {field: INVOICE_NAMES[field] for field in ("supplier", "vat_id", "iban")}
_VENDOR_NAMES["supplier"] += ", name, nombre, nom"
_VENDOR_NAMES["vat_id"] += ", vat"
_ORDER_NAMES = {f: INVOICE_NAMES[f] for f in ("supplier", "currency", "item", "quantity", "price")}
_ORDER_NAMES["quantity"] += ", quantity received, received quantity, qty received"
_ORDER_NAMES["order"] = INVOICE_NAMES["order"] + ", number"
_ORDER_NAMES["net"] = ",".join(INVOICE_NAMES[field] for field in ("net", "line_amount", "total"))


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


def read_reference(
    vendors: Path | None = None,
    orders: Path | None = None,
    receipts: Path | None = None,
    options: ReadOptions | None = None,
) -> Reference:
    options = options or ReadOptions()
    if receipts and not orders:
        raise CannotRun("--receipts needs --orders: a receipt is matched through its order.")
    known = _orders(orders, options) if orders else None
    if receipts and known is not None:
        _receive(known, receipts, options)
    return Reference(_vendors(vendors, options) if vendors else None, known)


def read_rows(
    path: Path,
    names: Names,
    needs: str,
    is_enough: Callable[[Collection[str]], bool],
    options: ReadOptions,
) -> list[tuple[str, dict[str, Any]]]:
    """Each row with its place. One bad cell stops the run: every decision may depend on it."""
    try:
        headers, plain = Headers(names, {}), replace(options, columns={})
        tables = read_tables(read_bytes(path), path.name, headers, is_enough, plain, [])
    except (OSError, Unreadable) as error:
        raise CannotRun(f"{path}: {error}. It needs the columns {needs}.") from None
    records = [record for table in tables for record in table.records]
    for record in records:
        if record.problems:
            raise CannotRun(f"{path}:{record.line}: {record.problems[0].message}")
    return [(f"{path}:{record.line}", record.values) for record in records]


def _vendors(path: Path, options: ReadOptions) -> dict[str, Vendor]:
    vendors: dict[str, Vendor] = {}
    for place, row in read_rows(path, _VENDOR_NAMES, "name", lambda f: "supplier" in f, options):
        if not row["supplier"]:
            raise CannotRun(f"{place}: the vendor has no name.")
        vendor = vendors.setdefault(squash(row["supplier"]), Vendor(name=row["supplier"]))
        if row.get("iban"):
            vendor.ibans.append(row["iban"])
        if row.get("vat_id"):
            vendors.setdefault(squash(row["vat_id"]), vendor)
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


def _order_rows(path: Path, options: ReadOptions) -> list[tuple[str, dict[str, Any]]]:
    def is_enough(fields: Collection[str]) -> bool:
        return "order" in fields and ("net" in fields or "quantity" in fields)

    return read_rows(path, _ORDER_NAMES, "order, and amount or quantity", is_enough, options)


def _orders(path: Path, options: ReadOptions) -> dict[str, Order]:
    orders: dict[str, Order] = {}
    for place, row in _order_rows(path, options):
        value = _value(place, row, row.get("price"))
        new = Order(number=row["order"], supplier=row.get("supplier"), currency=row.get("currency"))
        order = orders.setdefault(squash(row["order"]), new)
        order.net += value
        if row.get("price") is not None or row.get("quantity"):
            order.prices[squash(row.get("item"))] = row.get("price") or value / (
                row.get("quantity") or 1
            )
    return orders


def _receive(orders: dict[str, Order], path: Path, options: ReadOptions) -> None:
    for order in orders.values():
        order.received = Decimal(0)
    for place, row in _order_rows(path, options):
        if row["order"] and squash(row["order"]) not in orders:
            continue  # a receipt for an order that is closed
        prices = orders[squash(row["order"])].prices if row["order"] else {}
        only = next(iter(prices.values())) if len(prices) == 1 and not row.get("item") else None
        value = _value(place, row, prices.get(squash(row.get("item")), only))
        order = orders[squash(row["order"])]
        order.received = (order.received or 0) + value
