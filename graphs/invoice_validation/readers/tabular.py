"""Invoices from a table, with one row for each invoice or one for each of its lines."""

from collections.abc import Collection
from decimal import Decimal
from typing import Any

from ..errors import CannotRun
from ..invoice import Finding, Invoice, Line, squash
from .columns import Headers
from .options import ReadOptions
from .table import Record, Table, read_tables

_CREDIT_WORDS = ("credit", "gutschrift", "avoir", "abono", "rectificativa", "381")
# A figure further than this above its line's value is more than that line plus tax.
_WITH_TAX_AT_MOST = Decimal("1.3")
_SUMS = ("net", "tax", "total")
_HEAD = ("supplier", "number", "date", "due_date", "currency", "vat_id", "iban", "order", "type")


def read_table_invoices(
    data: bytes, label: str, headers: Headers, options: ReadOptions, notices: list[str]
) -> list[Invoice]:
    tables = read_tables(data, label, headers, _is_enough, options, notices)
    invoices = []
    for table in tables:
        prefix = f"{label}:{table.grid.sheet}!" if len(tables) > 1 else f"{label}:"
        if absent := [name for name in ("supplier", "number", "date") if name not in table.fields]:
            notices.append(
                f"{label}: no column for the {' or '.join(absent)}, so checks that need it were "
                f"skipped; name one with --column {absent[0]}=HEADER"
            )
        groups = _groups(table, label, options)
        summed = _summed_columns(table, groups, label)
        invoices += [_invoice(rows, prefix, table, summed, options) for rows in groups]
    return invoices


def _is_enough(fields: Collection[str]) -> bool:
    has_amount = any(name in fields for name in ("total", "net", "line_amount", "price"))
    return has_amount and ("supplier" in fields or "number" in fields)


def _has_line_columns(table: Table) -> bool:
    return any(name in table.fields for name in ("quantity", "price", "line_amount"))


def _groups(table: Table, label: str, options: ReadOptions) -> list[list[Record]]:
    if options.rows == "invoices" or not (
        _has_line_columns(table) or options.rows or table.grid.has_lines
    ):
        return [[record] for record in table.records]
    groups: dict[Any, list[Record]] = {}
    key: Any = None
    for record in table.records:
        values = record.values
        if table.grid.has_lines:
            key = record.line
        elif values.get("number"):
            key = (
                squash(values.get("supplier")),
                values["number"],
                values.get("date"),
                values.get("type"),
            )
        elif key is None or any(values.get(name) for name in ("supplier", "date")):
            key = record.line  # otherwise it continues the invoice above it
        groups.setdefault(key, []).append(record)
    several = [rows for rows in groups.values() if len(rows) > 1]
    only_repeats = all(row.values == rows[0].values for rows in several for row in rows)
    if several and only_repeats and not options.rows and not table.grid.has_lines:
        first, second = several[0][:2]
        raise CannotRun(
            f"{label}: lines {first.line} and {second.line} are either two lines of one invoice "
            "or one invoice twice. Use --rows lines or --rows invoices."
        )
    return list(groups.values())


def _line(record: Record, summed: Collection[str]) -> Line:
    values = record.values
    amount = values.get("line_amount", values.get("net") if "net" in summed else None)
    item = values.get("item") or values.get("description")
    return Line(
        item=item, quantity=values.get("quantity"), price=values.get("price"), amount=amount
    )


def _line_value(record: Record) -> Decimal | None:
    line = _line(record, ())
    if line.amount is None and line.quantity is not None and line.price is not None:
        return round(line.quantity * line.price, 2)
    return line.amount


def _summed_columns(table: Table, groups: list[list[Record]], label: str) -> set[str]:
    """The amount columns that hold a line's share, as against the invoice's figure repeated."""
    several = [rows for rows in groups if len(rows) > 1]
    if table.grid.has_lines:
        return set()
    if not several:
        return set(_SUMS)
    summed = {
        name
        for name in _SUMS
        if any(len({row.values.get(name) for row in rows} - {None}) > 1 for rows in several)
    }
    base = "net" if "net" in table.fields else "total"
    repeated = [row for rows in several if all(r.values.get(base) for r in rows) for row in rows]
    if summed or not repeated:
        return summed
    # Every invoice has equal figures on all its lines: only the lines' own values can tell.
    values = [_line_value(row) for row in repeated]
    if None in values:
        raise CannotRun(
            f"{label}: the {base} on line {repeated[0].line} may be that line's or the whole "
            "invoice's. If it is the line's, name its column with --column line_amount=HEADER."
        )
    is_own = all(
        abs(r.values[base]) < abs(v or Decimal(0)) * _WITH_TAX_AT_MOST
        for r, v in zip(repeated, values, strict=True)
    )
    return set(_SUMS) if is_own else set()


def _invoice(
    rows: list[Record], prefix: str, table: Table, summed: Collection[str], options: ReadOptions
) -> Invoice:
    problems = [problem for row in rows for problem in row.problems]

    def stated(name: str) -> list[Any]:
        return [row.values[name] for row in rows if row.values.get(name) is not None]

    def amount(name: str) -> Any:
        found = stated(name)
        return None if not found else sum(found) if name in summed else found[0]

    head: dict[str, Any] = {
        name: next(iter(stated(name)), None) for name in (*_HEAD, "description")
    }
    for name in ("currency", "iban"):
        if len(set(stated(name))) > 1:
            message = f"Its rows disagree on the {name}: {', '.join(dict.fromkeys(stated(name)))}."
            problems.append(Finding(rule="rows_disagree", severity="review", message=message))
    net, tax, total = map(amount, _SUMS)
    values = [_line_value(row) for row in rows]
    if "net" not in table.fields and "total" not in table.fields and None not in values:
        net = sum(filter(None, values), Decimal(0))
    if "total" not in table.fields and net is not None:
        # With no tax column the net figure is all that the export gives.
        total = net + (tax or 0)
    kind = squash(head.pop("type"))
    head["currency"] = head["currency"] or options.currency
    return Invoice(
        source=f"{prefix}{rows[0].line}",
        **head,
        net=net,
        tax=tax,
        total=total,
        is_credit=any(word in kind for word in _CREDIT_WORDS) or (total or 0) < 0,
        lines=[_line(row, summed) for row in rows] if _has_line_columns(table) else [],
        required=[
            *(name for name in ("supplier", "number", "date") if name in table.fields),
            "total",
        ],
        problems=problems,
    )
