"""Stop a run in which the wrong column may have been taken for the total."""

import re
from decimal import Decimal

from ..errors import CannotRun
from .table import Record, Table

_TOTAL = re.compile("total|gross|incl|payable|to pay|due|brut|gesamt|summe|ttc", re.I)
_TAX = re.compile(r"vat|tax|\b[ghpqu]st\b|steuer|mwst|iva|tva", re.I)
_EXTRA = re.compile(r"\b([pq]st|cis|irpf)\b|%|disc|rabatt|reten|withh|charge|fee", re.I)
_NO_TOTAL = re.compile("balance|saldo|limit|ytd|cumul|running|budget|order|local|hausw|basis", re.I)


def line_value(record: Record) -> Decimal | None:
    amount, quantity, price = map(record.values.get, ("line_amount", "quantity", "price"))
    value: Decimal | None = amount
    return round(quantity * price, 2) if amount is None and quantity and price else value


def _taken(record: Record) -> Decimal:
    total, net, tax = map(record.values.get, ("total", "net", "tax"))
    return abs(Decimal(total or (net or line_value(record) or 0) + (tax or 0)))


def refuse_doubtful_total(table: Table, label: str) -> None:
    """A total is sure if the user named its column, or if net and tax columns can confirm it."""
    fields = set(table.fields)
    header = table.headers.get("total")
    if table.chosen & {"total", "net", "line_amount"} or {"net", "tax", "total"} <= fields:
        return
    for name, amounts in table.unused.items():
        pairs = zip(amounts, map(_taken, table.records), strict=True)
        ratios = [abs(amount) / taken for amount, taken in pairs if amount and taken]
        is_larger = sum(r > 1 for r in ratios) > sum(r < 1 for r in ratios)
        if header:  # a larger column may be this one with its tax
            could_be = is_larger and bool(_TOTAL.search(name) or max(ratios) < Decimal("1.35"))
        else:
            is_tax = _TAX.search(name) and "tax" not in fields
            is_named = is_tax or _TOTAL.search(name) or _EXTRA.search(name)
            could_be = is_larger or bool(is_named and set(ratios) - {1})
        if could_be and not _NO_TOTAL.search(name):
            raise CannotRun(
                f"{label}: the column {name!r} is not used, and could be the total or part of it. "
                "Name the right one with --column total=HEADER or --column tax=HEADER. If the "
                "table has no total, say so with --column net=HEADER."
            )
    if header and not _TOTAL.search(header) and not fields & {"net", "line_amount", "price"}:
        rates = [
            abs(r.values["tax"]) * 100 / _taken(r)
            for r in table.records
            if r.values.get("tax") and _taken(r)
        ]
        if rates and all(abs(rate - round(rate)) < Decimal("0.05") for rate in rates):
            raise CannotRun(
                f"{label}: the tax is a round share of {header!r}, which may be the net. Say which "
                f"with --column 'net={header}' or --column 'total={header}'."
            )
