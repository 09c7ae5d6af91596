"""Whether the column that was taken for the total is the total, and what is still due of it."""

import re
from decimal import Decimal
from typing import Any

from ..invoice import Finding, review, squash
from ..terms import each_of, meaning
from .table import Record, Table

_SAYS_TOTAL = re.compile("total|gross|incl|payable|to pay|due|brut|gesamt|summe|ttc", re.I)
_ZERO = Decimal(0)


def stated(rows: list[Record], name: str) -> list[Any]:
    return [row.values[name] for row in rows if row.values.get(name) is not None]


def line_value(record: Record) -> Decimal | None:
    amount, quantity, price = map(record.values.get, ("line_amount", "quantity", "price"))
    value: Decimal | None = amount
    return round(quantity * price, 2) if amount is None and quantity and price else value


def doubtful_total(table: Table) -> list[Finding]:
    """A plain `Amount` beside a tax may be the net. It is the total only if the tax shows that."""
    header = table.headers.get("total")
    is_confirmed = "total" in table.chosen or {"net", "line_amount", "price"} & {*table.fields}
    if not header or is_confirmed or _SAYS_TOTAL.search(header):
        return []
    pairs = ((record.values.get("tax"), record.values["total"]) for record in table.records)
    rates = [abs(tax * 100 / total) for tax, total in pairs if tax and total]
    if 2 * sum(abs(rate - round(rate)) < Decimal("0.02") for rate in rates) <= len(rates):
        return []
    options = f"--column 'net={header}' or --column 'total={header}'"
    message = f"The tax is a round share of {header!r}, which may be the net."
    return [review("doubtful_total", f"{message} Say which with {options}.")]


def still_due(
    rows: list[Record], total: Decimal | None, status: str | None, table: Table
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
    if any(meaning("status", each) == "closed" for each in each_of(status)):
        left.append(_ZERO)
    least = min(left, default=abs(total))
    return None if least == abs(total) else least.copy_sign(total) or _ZERO, problems
