"""Whether the column that was taken for the total is the total, and what is still due of it."""

import re
import shlex
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from ..invoice import Finding, review, squash
from .table import Record, Table

_SAYS_TOTAL = re.compile("total|gross|incl|payable|to pay|due|brut|gesamt|summe|ttc", re.I)
_ZERO = Decimal(0)
_RATES = {*range(4, 28), *map(Decimal, ("5.5", "7.7", "8.1", "13.5", "25.5"))}


def stated(rows: list[Record], name: str) -> list[Any]:
    return [row.values[name] for row in rows if row.values.get(name) is not None]


def line_value(record: Record) -> Decimal | None:
    amount, quantity, price = map(record.values.get, ("line_amount", "quantity", "price"))
    value: Decimal | None = amount
    return round(quantity * price, 2) if amount is None and quantity and price else value


def doubtful_total(table: Table) -> list[Finding]:
    """Why the figures that were taken for the table's totals may not be what is owed."""
    doubts = (_may_be_net, _may_be_rates, _may_be_converted, _may_be_paid)
    return [review("doubtful_total", message) for doubt in doubts if (message := doubt(table))]


def _may_be_paid(table: Table) -> str | None:
    header = table.headers.get("date", "")
    if "payment" not in header.lower() or "date" in table.chosen:
        return None
    return (
        f"Its only date is under {header!r}, so it may have been paid. If it is still to pay, "
        f"give --column {shlex.quote(f'date={header}')}."
    )


def _is_mostly(verdicts: Iterable[bool]) -> bool:
    found = list(verdicts)
    return 2 * sum(found) > len(found)


def _may_be_net(table: Table) -> str | None:
    """A plain `Amount` beside a tax is the total only if the tax does not show otherwise."""
    header = table.headers.get("total")
    is_confirmed = "total" in table.chosen or {"net", "line_amount", "price"} & {*table.fields}
    if not header or is_confirmed or _SAYS_TOTAL.search(header):
        return None
    pairs = ((record.values.get("tax"), record.values["total"]) for record in table.records)
    rates = [abs(tax * 100 / total) for tax, total in pairs if tax and total]
    if not _is_mostly(abs(rate - round(rate)) < Decimal("0.02") for rate in rates):
        return None
    options = f"--column 'net={header}' or --column 'total={header}'"
    return (
        f"The tax is a round share of {header!r}, which may be the net. Say which with {options}."
    )


def _may_be_rates(table: Table) -> str | None:
    """With no total to check it by, a tax of 19 beside a net of 1,000 is more likely 19%."""
    if "total" in table.fields or "tax" in table.chosen or "tax" not in table.fields:
        return None
    pairs = ((r.values["tax"], r.values.get("net") or line_value(r)) for r in table.records)
    taxes = [(tax, round(abs(tax * 100 / net), 1)) for tax, net in pairs if tax and net]
    if not _is_mostly(tax in _RATES and share not in _RATES for tax, share in taxes):
        return None
    header = table.headers["tax"]
    return f"{header!r} may hold rates. If it holds amounts, use --column 'tax={header}'."


def _may_be_converted(table: Table) -> str | None:
    """Odoo and SAP give amounts both in the document's currency and in the company's."""
    total = squash(table.headers.get("total"))
    currencies = {*stated(table.records, "currency")}
    is_converted = total == "totalsigned" and len(currencies) > 1
    has_wrong_currency = "doc" in total and "local" in squash(table.headers.get("currency"))
    if "total" in table.chosen or not (is_converted or has_wrong_currency):
        return None
    header = table.headers["total"]
    return f"{header!r} may be in another currency. If it is not, use --column 'total={header}'."


def still_due(
    rows: list[Record], total: Decimal | None, table: Table
) -> tuple[Decimal | None, list[Finding]]:
    """What is left to pay, where the table says that this is not the total, and any doubts."""
    if not total:
        return None, []

    def figure(name: str) -> Decimal | None:
        if not (found := stated(rows, name)):
            return None
        is_repeated = len(set(found)) == 1 and total in (found[0], *stated(rows, "total"))
        return found[0] if is_repeated else sum(found, _ZERO)

    due = figure("amount_due")
    paid = figure("paid")
    problems = []
    if "amount_due" in table.fields and due is None and not any(row.problems for row in rows):
        option = f"--ignore-column '{table.headers['amount_due']}'"
        message = (
            f"Its amount due is empty, so it may be paid. If that means nothing, use {option}."
        )
        problems.append(review("missing_field", message))
    has_own_sign = table.has_sides or "signed" in squash(table.headers.get("amount_due"))
    if due and due * total < 0 and not has_own_sign:
        problems.append(review("amount_due", f"Its total is {total}, and its amount due is {due}."))
    left = [] if due is None else [abs(due)]
    if paid:
        left.append(max(abs(total) - abs(paid), _ZERO))
    least = min(left, default=abs(total))
    return None if least == abs(total) else least.copy_sign(total) or _ZERO, problems
