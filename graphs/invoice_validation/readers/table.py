"""Find the table in a grid, and give each row as typed fields."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ..errors import Unreadable
from ..invoice import Finding, squash
from . import grid as grids
from .asides import without_asides
from .columns import AMOUNTS, SEVERAL, Headers, money_in
from .conventions import Convention
from .datev import as_documents
from .grid import HEADER_SEARCH_ROWS, Grid
from .options import ReadOptions
from .values import amount_readings, currency_in, date_readings, text_of

_JSON = (".json", ".jsonl", ".ndjson")
_DATES = ("date", "due_date")
_UK_ACCOUNT = ("sort_code", "account_number")
_PLACEHOLDERS = {"", "na", "none", "null", "nil", "tbc", "tba", "unknown", "keine", "notapplicable"}


class NoHeader(Unreadable):
    pass


@dataclass
class Record:
    line: int
    values: dict[str, Any]
    """A key for each column that the table has. An empty or unreadable cell is `None`."""
    problems: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    records: list[Record]
    fields: Collection[str]
    grid: Grid
    headers: dict[str, str]
    """The header that was taken for each field."""
    chosen: set[str]
    """The fields whose column the user named."""
    unused: dict[str, list[Decimal | None]]
    """The amounts in each column of money that was not taken."""


def read_tables(
    data: bytes,
    label: str,
    headers: Headers,
    is_enough: Callable[[Collection[str]], bool],
    options: ReadOptions,
    notices: list[str],
) -> list[Table]:
    """The file's tables: one, or one for each sheet. Its content decides its format."""
    remarks: list[str] = []
    if data.startswith(b"PK\x03\x04"):
        found = grids.from_workbook(data, remarks)
    elif data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("it is an old XLS or a password-protected workbook; save it as plain XLSX")
    else:
        text = grids.decode(data, options.encoding)
        is_json = re.match(r"\s*(\{|\[\s*[\[{\]])", text) or label.lower().endswith(_JSON)
        found = [grids.from_json(text) if is_json else grids.from_text(text, headers.score)]
    found = [as_documents(grid) for grid in found if grid.rows]
    if not found:
        raise Unreadable("it is empty")
    tables = []
    failures = []
    for grid in found:
        try:
            tables.append(_table(grid, label, headers, is_enough, options, remarks))
        except NoHeader as failure:
            failures.append(failure)
            remarks.append(f"the sheet {grid.sheet!r} was not read: {failure}")
    if not tables:
        raise failures[0]
    notices += [f"{label}: {remark}" for remark in remarks]
    return tables


def _table(
    grid: Grid,
    label: str,
    headers: Headers,
    is_enough: Callable[[Collection[str]], bool],
    options: ReadOptions,
    remarks: list[str],
) -> Table:
    top = grid.rows[:HEADER_SEARCH_ROWS]
    at = max(range(len(top)), key=lambda i: (headers.score(top[i][1]), len(top[i][1]) > 1))
    header = top[at][1]
    body = [row for row in grid.rows[at + 1 :] if row[1] != header and any(map(text_of, row[1]))]
    columns = headers.locate(header, [cells for _, cells in body], label)
    taken = {name: text_of(header[index]) or "" for name, index in columns.items()}
    body, groups = without_asides(body, columns, remarks)
    if not is_enough({*columns, *["supplier"] * bool(groups)}):
        seen = [name[:40] for cell in header[:20] if (name := text_of(cell))]
        raise NoHeader(f"of its headers, {seen}, only {sorted(columns)} are recognised")

    def cell(cells: list[Any], name: str) -> Any:
        return cells[columns[name]] if columns[name] < len(cells) else None

    records = [
        Record(n, {name: text_of(cell(cells, name)) for name in columns}) for n, cells in body
    ]
    sound = []
    for record, (_, cells) in zip(records, body, strict=True):
        if any(map(text_of, cells[len(header) :])) and grid.sheet is None:
            # Most likely an unquoted separator, and then no value is sure to be in its column.
            message = "The row has more cells than the header. Is a separator not quoted?"
            record.problems.append(Finding(rule="unreadable", severity="review", message=message))
            record.values |= dict.fromkeys(columns.keys() & {*AMOUNTS, *_DATES})
        else:
            sound.append((record, cells))

    for names, read, convention in (
        (AMOUNTS, amount_readings, Convention(".,", options.decimal, "--decimal")),
        (_DATES, date_readings, Convention(("dmy", "mdy"), options.date_order, "--date-order")),
    ):
        cells_of = {
            name: [(r, cell(cells, name)) for r, cells in sound if r.values[name] is not None]
            for name in names
            if name in columns
        }
        readings = {n: [(r.line, c, read(c)) for r, c in found] for n, found in cells_of.items()}
        for name, column in readings.items():
            where = f"{label}, column {text_of(header[columns[name]])!r}"
            choice = convention.choose(column, readings, where)
            for (record, raw), (_, _, reading) in zip(cells_of[name], column, strict=True):
                _set(record, name, raw, reading.get(choice))

    priced = [name for name in (*AMOUNTS[:4], "debit", "credit") if name in columns]
    several = {name: headers.columns_of(name, header) for name in SEVERAL}
    for record, cells in sound:
        places = [place for name in priced for place in (cell(cells, name), header[columns[name]])]
        _set_currency(record, places, options.currency)
        for name, indexes in several.items():
            texts = (text_of(cells[index]) for index in indexes if cells[index:])
            record.values[name] = " / ".join(filter(None, texts)) or None
        if groups and not record.values.get("supplier"):
            record.values["supplier"] = groups.get(record.line)
        _tidy(record.values)
    spare = {
        text_of(name) or "": [cells[index] if cells[index:] else None for _, cells in body]
        for index, name in enumerate(header)
        if index not in columns.values()
    }
    unused = {name: found for name, cells in spare.items() if (found := money_in(name, cells))}
    in_order = sorted(taken, key=columns.__getitem__)
    layout = "took " + ", ".join(f"{name} from {taken[name]!r}" for name in in_order)
    layout += f". Money columns not used: {', '.join(map(repr, unused))}." if unused else "."
    headers.layouts.setdefault(layout, []).append(label)
    chosen = {name for name in columns if headers.columns_of(name, header, chosen=True)}
    fields = {*columns, *["supplier"] * bool(groups), *["total"] * ("credit" in columns)}
    return Table(records, fields, grid, taken, chosen, unused)


def _set_currency(record: Record, places: list[Any], given: str | None) -> None:
    """The currency column's, or else what the amounts and their headers in `places` show."""
    stated = record.values.get("currency")
    implied = next(filter(None, map(currency_in, places)), None)
    code = (currency_in(stated.upper()) or stated) if stated else implied
    record.values["currency"] = code
    if (code or given) in ("GBP", "EUR") and any(re.match(r"\W*\$", str(p)) for p in places):
        implied = "dollars"
    if implied not in (None, code):
        message = f"Its currency is {code or given}, but its amounts are in {implied}."
        record.problems.append(Finding(rule="currency", severity="review", message=message))


def _tidy(values: dict[str, Any]) -> None:
    """Drop placeholders, join the parts of a UK account, and give a debit a minus."""
    for name in values.keys() & {"vat_id", "iban", "order", "number", "supplier"}:
        # Neither "see invoice" nor "GB000000000" is anyone's number.
        is_filler = name in ("vat_id", "iban") and len({*re.findall(r"\d", values[name] or "")}) < 2
        if is_filler or squash(values[name]) in _PLACEHOLDERS:
            values[name] = None
    code, number = (re.sub(r"\D", "", values.get(name) or "") for name in _UK_ACCOUNT)
    if code and not number and re.fullmatch(r"\d{6,8}", values.get("iban") or ""):
        number = values["iban"]  # it was under "Bank account"
        values["iban"] = None
    if code or number:  # a spreadsheet drops their leading zeros
        account = f"{code and code.zfill(6)} {number and number.zfill(8)}".strip()
        values["iban"] = ", ".join(filter(None, (values.get("iban"), account)))
    if values.get("debit") or values.get("credit"):
        balance = Decimal(abs(values["credit"] or 0) - abs(values["debit"] or 0))
        values["total"] = (values.get("total") or balance).copy_sign(balance)
    elif values.get("total") and values.get("side"):
        values["total"] = values["total"].copy_sign(-1 if values["side"][0] in "DdSs" else 1)


def _set(record: Record, name: str, raw: Any, value: Any) -> None:
    record.values[name] = value
    text = text_of(raw) or ""
    if value is None and (name in ("total", "date") or squash(text) not in ("", "na")):
        kind = "date" if name in _DATES else "amount"
        message = f"The {name.replace('_', ' ')} {text[:60]!r} is not a valid {kind}."
        record.problems.append(Finding(rule=f"invalid_{kind}", severity="reject", message=message))
