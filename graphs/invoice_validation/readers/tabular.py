"""Invoices from a table, with one row for each invoice, or for each line or cost centre of one.

The rows below an invoice that leave its supplier, number and date empty belong to it. Amounts are
added up, but a total that stands beside each of its lines counts once. Where the sum is in doubt,
the invoice is held. With no total column, the total is net + freight - discount + tax.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import product
from math import gcd
from typing import Any

from ..errors import CannotRun
from ..invoice import Invoice, Line, Origin, digest_of, lines_fit, review, squash
from ..terms import CLOSED, SEPARATOR, each_of, meaning
from .asides import TOTAL_LABEL
from .columns import Headers
from .grid import Grid
from .kinds import Documents, sort_documents
from .options import ReadOptions
from .spare import Spare, spare_cells
from .table import Record, Table, read_tables
from .totals import doubtful_total, line_value, stated, still_due
from .values import NO, YES, amount_readings, text_of

_SUMS = ("net", "tax", "total")
_KEY = ("supplier", "number", "date")
_HEAD = (*_KEY, "due_date", "currency", "vat_id", "order", "description", "reference")
_LINE = {"quantity", "price", "line_amount"}
_MAY_REPEAT = (
    "One may repeat another, or the whole. If rows that share a number are always the parts of one "
    "invoice, use --rows lines."
)
_CENT = Decimal("0.01")


def read_table_documents(
    data: bytes, label: str, headers: Headers, options: ReadOptions, notices: list[str]
) -> Documents:
    tables, failures = read_tables(data, label, headers, _is_enough, options, notices)
    found = Documents()
    for table in tables:
        prefix = f"{label}:{table.grid.sheet}!" if len(tables) > 1 else f"{label}:"
        spare = spare_cells(table, headers)
        groups = _groups(table, options)
        is_told = bool(options.rows or table.grid.has_lines)
        if not is_told and len(groups) < len(table.records):
            groups = [copy for rows in groups for copy in _copies(rows, label)]
        _mark_empty_statuses(groups)
        layout = digest_of(sorted(map(squash, table.header)))
        doubts = doubtful_total(table)
        documents = []
        for rows in sorted(groups, key=lambda rows: rows[0].line):
            document = _invoice(rows, prefix, table, options, is_told)
            document.problems += doubts
            _add_spare_cells(document, [spare[row.line] for row in rows])
            cells = digest_of(table.header, sorted(row.digest for row in rows))
            document.origin = Origin(layout=layout, cells=cells)
            documents.append(document)
        of_table = sort_documents(documents, table, options, notices)
        found.invoices += of_table.invoices
        found.payments += of_table.payments
    found.invoices += [_unread_sheet(g, label, cause) for g, cause in failures if _has_amounts(g)]
    return found


def _has_amounts(grid: Grid) -> bool:
    return any(amount_readings(cell) for _, cells in grid.rows for cell in cells)


def _unread_sheet(grid: Grid, label: str, cause: Exception) -> Invoice:
    advice = "Name its columns with --column FIELD=HEADER, or hide the sheet."
    problem = review("unreadable", f"The sheet has figures, and {cause}. {advice}")
    digest = digest_of([[text_of(cell) for cell in cells] for _, cells in grid.rows])
    return Invoice(source=f"{label}:{grid.sheet}!1", problems=[problem], digest=digest)


def _add_spare_cells(document: Invoice, rows: list[Spare]) -> None:
    texts = defaultdict[str, dict[str, None]](dict)
    for row in rows:
        for name, text in row.texts.items():
            texts[name][text] = None
    document.other_columns = {name: SEPARATOR.join(found)[:500] for name, found in texts.items()}
    document.unread = list(dict.fromkeys(name for row in rows for name in row.unread))


def _mark_empty_statuses(groups: list[list[Record]]) -> None:
    """Where other invoices are marked as open or approved, one with no mark is not."""
    statuses = {s for rows in groups for text in stated(rows, "status") for s in each_of(text)}
    if any(meaning("status", status) not in (*CLOSED, "stopped") for status in statuses):
        for rows in groups:
            if not stated(rows, "status"):
                rows[0].values["status"] = "(empty)"


def _marks(rows: list[Record], table: Table, name: str, status: str) -> Iterator[str]:
    """The status that each mark in a column such as "On hold" or "Paid" stands for."""
    for mark in _all_of(rows, name):
        word = squash(mark)
        if mark == "-" or word in (*NO, "0", "na", "none") or meaning("status", mark) == "open":
            continue
        is_yes = word in YES or not word.isalpha() or meaning("status", mark) in CLOSED
        yield status if is_yes else f"{mark} under {table.headers[name]}"


def _all_of(rows: list[Record], name: str) -> list[str]:
    return sorted({each for text in stated(rows, name) for each in each_of(text)})


def _is_enough(fields: Collection[str]) -> bool:
    has_amount = any(name in fields for name in ("total", "net", "line_amount", "price", "credit"))
    return has_amount and ("supplier" in fields or "number" in fields)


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
    totals = {abs(total) for total in stated(rows, "total")}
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
        found = stated(rows, name)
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


def _invoice(
    rows: list[Record], prefix: str, table: Table, options: ReadOptions, is_told: bool
) -> Invoice:
    problems = [problem for row in rows for problem in row.problems]
    head: dict[str, Any] = {name: next(iter(stated(rows, name)), None) for name in _HEAD}
    head["currency"] = head["currency"] or options.currency
    lines = [_line(row) for row in rows] if _LINE & {*table.fields} else []

    def doubt(rule: str, message: str) -> None:
        problems.append(review(rule, message))

    for name in ("currency", "order"):
        if len(found := sorted(set(stated(rows, name)))) > 1:
            doubt("rows_disagree", f"Its rows disagree on the {name}: {', '.join(found)}.")
    extra = sum(set(stated(rows, "freight")), Decimal(0))
    if not any(line.adjustment for line in lines):
        extra -= sum(map(abs, set(stated(rows, "discount"))))
    *others, (net, tax, total) = _sums(rows, table, extra)
    values = [line_value(row) for row in rows]
    if "total" not in table.fields:
        if "net" not in table.fields and None not in values:
            net = sum(filter(None, values), Decimal(0))
        total = None if net is None else net + extra + (tax or 0)
    elif lines and None not in values and len(rows) > 1:
        for line, value in zip(lines, values, strict=True):
            line.amount = value  # so that the checks add them up
    if rows[1:] and not is_told and total not in stated(rows, "total"):
        purposes = {_what(row, *["description"] * bool(lines)) for row in rows}
        filled = ({name for name, value in row.values.items() if value} for row in rows)
        # A row with little more than an amount, or with "Total" in it, may be a subtotal.
        is_bare = any(
            names <= {*_SUMS, "line_amount", "description", "currency"} for names in filled
        )
        texts = stated(rows, "description") + stated(rows, "item")
        is_bare |= any(map(TOTAL_LABEL.match, texts))
        if others or is_bare or len(purposes) < len(rows):
            doubt("split_invoice", f"Its {len(rows)} rows were added up. {_MAY_REPEAT}")
    statuses = _all_of(rows, "status") + [title.replace(SEPARATOR, " ") for title in rows[0].titles]
    statuses += dict.fromkeys(_marks(rows, table, "block", "blocked"))
    statuses += dict.fromkeys(_marks(rows, table, "settled", "settled"))
    amount_due, doubts = still_due(rows, total, table)
    return Invoice(
        source=f"{prefix}{rows[0].line}",
        **head,
        net=net,
        tax=tax,
        adjustment=extra,
        total=total,
        amount_due=amount_due,
        document_type=rows[0].values.get("type"),
        status=SEPARATOR.join(statuses) or None,
        payment_means=SEPARATOR.join(_all_of(rows, "means")) or None,
        iban=", ".join(sorted(set(stated(rows, "iban")))) or None,
        coding=", ".join(sorted(set(stated(rows, "coding"))))[:500] or None,
        lines=lines,
        problems=problems + doubts,
    )
