"""Invoices from a table, with one row for each invoice, or for each line or cost centre of one."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import product
from math import gcd
from typing import Any

from ..errors import CannotRun
from ..invoice import Finding, Invoice, Line, lines_fit, squash
from .asides import TOTAL_LABEL
from .columns import Headers
from .kinds import payable
from .options import ReadOptions
from .table import Record, Table, read_tables
from .totals import line_value, refuse_doubtful_total

_SUMS = ("net", "tax", "total")
_KEY = ("supplier", "number", "date")
_HEAD = (*_KEY, "due_date", "currency", "vat_id", "order", "description", "reference")
_LINE = {"quantity", "price", "line_amount"}
_MAY_REPEAT = (
    "One may repeat another, or the whole. If rows that share a number are always the parts of one "
    "invoice, use --rows lines."
)
_NOT_OWED = re.compile(r"(?i)void|cancel|delet|revers|storn|draft|in.payment|^(fully )?paid|/ paid")
_CENT = Decimal("0.01")


def read_table_invoices(
    data: bytes, label: str, headers: Headers, options: ReadOptions, notices: list[str]
) -> list[Invoice]:
    tables = read_tables(data, label, headers, _is_enough, options, notices)
    invoices = []
    for table in tables:
        prefix = f"{label}:{table.grid.sheet}!" if len(tables) > 1 else f"{label}:"
        if absent := [name for name in _KEY if name not in table.fields]:
            notices.append(
                f"{label}: no column for the {' or '.join(absent)}, so checks that need it were "
                f"skipped; name one with --column {absent[0]}=HEADER"
            )
        refuse_doubtful_total(table, label)
        groups = _groups(table, options)
        is_told = bool(options.rows or table.grid.has_lines)
        if not is_told and len(groups) < len(table.records):
            groups = [copy for rows in groups for copy in _copies(rows, label)]
        typed = [
            (rows[0].values.get("type"), _invoice(rows, prefix, table, options, is_told))
            for rows in sorted(groups, key=lambda rows: rows[0].line)
        ]
        invoices += payable(typed, table, options, notices)
    return invoices


def _is_enough(fields: Collection[str]) -> bool:
    has_amount = any(name in fields for name in ("total", "net", "line_amount", "price", "credit"))
    return has_amount and ("supplier" in fields or "number" in fields)


def _stated(rows: list[Record], name: str) -> list[Any]:
    return [row.values[name] for row in rows if row.values.get(name) is not None]


def _groups(table: Table, options: ReadOptions) -> list[list[Record]]:
    """The rows of each invoice. They can be several only if a column says what each row is for."""
    has_parts = {*_LINE, "coding", "item"} & {*table.fields} or table.grid.has_lines
    if options.rows == "invoices" or not (has_parts or options.rows):
        return [[record] for record in table.records]
    groups: dict[Any, list[Record]] = defaultdict(list)
    key: Any = None
    for record in table.records:
        values = record.values
        above = groups[key][0].values if key is not None else {}
        supplier, number, day, kind = map(values.get, (*_KEY, "type"))
        differs = any(values.get(name) not in (None, above.get(name)) for name in (*_KEY, "type"))
        if table.grid.has_lines or not above or differs or ((day or supplier) and not number):
            is_named = number and not table.grid.has_lines
            key = (squash(supplier), number, day, kind) if is_named else record.line
        groups[key].append(record)  # with the key unchanged, it continues the invoice above it
    return list(groups.values())


def _what(row: Record, *amounts: str) -> str:
    """What a row is for, and with `amounts` what it comes to."""
    return str([row.values.get(name) for name in ("coding", "item", *sorted(_LINE), *amounts)])


def _copies(rows: list[Record], label: str) -> Iterator[list[Record]]:
    """If every row of an invoice is there twice, so is the invoice, unless its total covers all."""
    alike = defaultdict(list)
    for row in rows:
        alike[_what(row, "description", *_SUMS)].append(row)
    count = gcd(*map(len, alike.values()))
    lines = [line_value(row) for row in rows]
    totals = {abs(total) for total in _stated(rows, "total")}
    is_covered = len(totals) == 1 and all(lines) and min(totals) >= abs(sum(filter(None, lines)))
    if count < 2 or is_covered:
        yield rows
    elif len(alike) == 1 and all(lines):
        raise CannotRun(
            f"{label}: lines {rows[0].line} and {rows[1].line} are either two lines of one invoice "
            "or one invoice twice. Use --rows lines or --rows invoices."
        )
    else:
        yield from ([r for same in alike.values() for r in same[n::count]] for n in range(count))


def _line(record: Record) -> Line:
    get = record.values.get
    quantity, price, amount, off = map(get, ("quantity", "price", "line_amount", "discount"))
    item = get("item") or get("description")
    line = Line(item=item, quantity=quantity, price=price, amount=amount)
    if off and quantity and price and amount is not None:  # as a sum, or as a percentage
        ways = (-abs(off), -abs(off) * quantity * price / 100, Decimal(0))
        line.adjustment = min(ways, key=lambda way: abs(quantity * price + way - amount))
    return line


def _sums(rows: list[Record], table: Table, extra: Decimal) -> list[tuple[Any, ...]]:
    """Each net, tax and total that adds up. Equal figures may be shares, or the whole repeated."""

    def readings(name: str) -> list[Any]:
        found = _stated(rows, name)
        once = [found[0]] if len(set(found)) == 1 else []
        return once if once and table.grid.has_lines else [*once, sum(found)] if found else [None]

    values = [line_value(row) for row in rows]
    slack = _CENT * (len(rows) + 1)
    lines = None if None in values else sum(filter(None, values), Decimal(0))
    ways = list(dict.fromkeys(product(*map(readings, _SUMS))))
    sound = []
    for net, tax, total in ways if ways[1:] else ():
        gaps: Any = [abs((net or 0) + (tax or 0) + n) - abs(total or 0) for n in (0, extra)]
        if None not in (net, tax, total) and min(map(abs, gaps)) > slack:
            continue
        if lines is None or not (net or total) or lines_fit(lines, net, tax, total, extra, slack):
            sound.append((net, tax, total))
    return sound or ways[:1]


def _still_due(rows: list[Record], total: Decimal | None) -> Decimal | None:
    """What is left to pay, where the table says that this is not the total."""
    name = "amount_due" if _stated(rows, "amount_due") else "paid"
    if not total or not (found := _stated(rows, name)):
        return None
    is_repeated = len(set(found)) == 1 and (total in _stated(rows, "total") or found[0] == total)
    figure = abs(Decimal(found[0] if is_repeated else sum(found)))
    due: Decimal = abs(total) - figure if name == "paid" else figure
    return None if due == abs(total) else max(due, Decimal(0)).copy_sign(total)


def _invoice(
    rows: list[Record], prefix: str, table: Table, options: ReadOptions, is_told: bool
) -> Invoice:
    problems = [problem for row in rows for problem in row.problems]
    head: dict[str, Any] = {name: next(iter(_stated(rows, name)), None) for name in _HEAD}
    head["currency"] = head["currency"] or options.currency
    lines = [_line(row) for row in rows] if _LINE & {*table.fields} else []

    def doubt(rule: str, message: str) -> None:
        problems.append(Finding(rule=rule, severity="review", message=message))

    for name in ("currency", "order"):
        if len(found := sorted(set(_stated(rows, name)))) > 1:
            doubt("rows_disagree", f"Its rows disagree on the {name}: {', '.join(found)}.")
    extra = sum(set(_stated(rows, "freight")), Decimal(0))
    if not any(line.adjustment for line in lines):
        extra -= sum(map(abs, set(_stated(rows, "discount"))))
    *others, (net, tax, total) = _sums(rows, table, extra)
    values = [line_value(row) for row in rows]
    if "total" not in table.fields:
        if "net" not in table.fields and None not in values:
            net = sum(filter(None, values), Decimal(0))
        total = None if net is None else net + extra + (tax or 0)
    elif lines and None not in values and len(rows) > 1:
        for line, value in zip(lines, values, strict=True):
            line.amount = value  # so that the checks add them up
    if rows[1:] and not is_told and total not in _stated(rows, "total"):
        purposes = {_what(row, *["description"] * bool(lines)) for row in rows}
        filled = ({name for name, value in row.values.items() if value} for row in rows)
        # A row with little more than an amount, or with "Total" in it, may be a subtotal.
        is_bare = any(
            names <= {*_SUMS, "line_amount", "description", "currency"} for names in filled
        )
        texts = _stated(rows, "description") + _stated(rows, "item")
        is_bare |= any(map(TOTAL_LABEL.match, texts))
        if others or is_bare or len(purposes) < len(rows):
            doubt("split_invoice", f"Its {len(rows)} rows were added up. {_MAY_REPEAT}")
    for status in sorted({*_stated(rows, "status")}):
        if _NOT_OWED.search(status):
            doubt("status", f"Its status is {status}, so it may not be owed.")
    if {squash(text) for text in _stated(rows, "block")} - {"", "0", "n", "no", "false"}:
        doubt("status", "It is marked as blocked, cleared or reversed.")
    return Invoice(
        source=f"{prefix}{rows[0].line}",
        **head,
        net=net,
        tax=tax,
        adjustment=extra,
        total=total,
        amount_due=_still_due(rows, total),
        iban=", ".join(sorted(set(_stated(rows, "iban")))) or None,
        coding=", ".join(sorted(set(_stated(rows, "coding"))))[:500] or None,
        lines=lines,
        required=[*(name for name in _KEY if name in table.fields), "total"],
        problems=problems,
    )
