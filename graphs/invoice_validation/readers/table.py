"""Find the table in a grid, and give each row as typed fields."""

import re
from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from ..errors import Unreadable
from ..invoice import Finding, Severity, digest_of, review, squash
from ..terms import SEPARATOR, has_warning
from . import grid as grids
from .asides import warning_titles, without_asides
from .columns import AMOUNTS, INVOICE_WORDS, SEVERAL, Headers
from .conventions import Convention
from .datev import as_documents
from .grid import HEADER_SEARCH_ROWS, NO_VALUE, Grid, Row
from .options import ReadOptions
from .values import amount_readings, currency_in, date_readings, is_error, is_placeholder, text_of
from .workbook import from_workbook

_JSON = (".json", ".jsonl", ".ndjson")
_DATES = ("date", "due_date")
_CREDIT_SIDE = ("c", "cr", "credit", "h", "haben", "haber")
_UK_ACCOUNT = ("sort_code", "account_number")


class NoHeader(Unreadable):
    pass


@dataclass
class Record:
    line: int
    cells: list[Any]
    """As they are written, with one for each of the header's."""
    digest: str
    values: dict[str, Any] = field(default_factory=dict)
    """A key for each field that the table has. An empty or unreadable cell is `None`."""
    problems: list[Finding] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)
    """Those of the sheet's name, the table's titles and the heading above it that warn."""


@dataclass(frozen=True)
class Table:
    records: list[Record]
    fields: Collection[str]
    grid: Grid
    header: list[str]
    headers: dict[str, str]
    """The header that was taken for each field."""
    chosen: set[str]
    """The fields whose column the user named."""
    spare: list[int]
    """The columns that no field took."""

    @property
    def has_sides(self) -> bool:
        """Whether debit and credit give each amount its sign."""
        return "side" in self.fields or {"debit", "credit"} <= {*self.fields}

    @property
    def has_invoice_numbers(self) -> bool:
        """Whether the header of the numbers says that they are the numbers of invoices."""
        return bool(re.search(INVOICE_WORDS, self.headers.get("number", ""), re.I))


def read_tables(
    data: bytes,
    label: str,
    headers: Headers,
    is_enough: Callable[[Collection[str]], bool],
    options: ReadOptions,
    notices: list[str],
) -> tuple[list[Table], list[tuple[Grid, NoHeader]]]:
    """The file's tables, and the sheets in which there is none. Its content decides its format."""
    remarks: list[str] = []
    if data.startswith(b"PK\x03\x04"):
        found = from_workbook(data, remarks)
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
            failures.append((grid, failure))
            remarks.append(f"the sheet {grid.sheet!r} was not read: {failure}")
    if not tables:
        raise failures[0][1]
    notices += [f"{label}: {remark}" for remark in remarks]
    return tables, failures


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
    header = [text_of(cell) or "" for cell in top[at][1]]
    body = [
        row for row in grid.rows[at + 1 :] if row[1] != top[at][1] and any(map(text_of, row[1]))
    ]
    columns = headers.locate(header, [cells for _, cells in body], label)
    titles = warning_titles(grid.sheet, top[:at], body)
    body, groups = without_asides(body, columns, remarks)
    if "supplier" not in columns and re.search("(?i)supplier|vendor|lieferant", " ".join(header)):
        groups = {}  # a column that was not recognised has the supplier, so no heading does
    for line, name in groups.items() if "supplier" not in columns else ():
        # A supplier may well have "Sales" in its name.
        titles[line] = [title for title in titles[line] if title != name or has_warning(title)]
    fields = {*columns, *["supplier"] * bool(groups)}
    if not is_enough(fields):
        seen = [name[:40] for name in header[:20] if name]
        raise NoHeader(f"of its headers, {seen}, only {sorted(columns)} are recognised")

    records = [_record(row, len(header), groups.get(row[0]), titles[row[0]], grid) for row in body]
    _fill_merged_cells(records, grid, columns)
    several = {
        name: sorted({columns[name], *headers.columns_of(name, header)})
        for name in SEVERAL
        if name in columns
    }
    taken = {*columns.values(), *(index for indexes in several.values() for index in indexes)}
    sound = [record for record in records if not _has_too_many_cells(record)]
    for record in records:
        _drop_errors(record, taken, header)
        record.values = {name: text_of(record.cells[index]) for name, index in columns.items()}
        if _has_too_many_cells(record):
            record.values |= dict.fromkeys(columns.keys() & {*AMOUNTS, *_DATES})
    _read_amounts_and_dates(sound, columns, header, grid, label, options)
    priced = [columns[name] for name in (*AMOUNTS[:4], "debit", "credit") if name in columns]
    for record in sound:
        places = [place for index in priced for place in (record.cells[index], header[index])]
        _set_currency(record, places, options.currency)
        for name, indexes in several.items():
            texts = (text_of(record.cells[index]) for index in indexes)
            record.values[name] = SEPARATOR.join(filter(None, texts)) or None
        if groups and not record.values.get("supplier"):
            record.values["supplier"] = groups.get(record.line)
        if has_warning(record.values.get("iban")):  # such as "direct debit"
            record.values["means"] = record.values["iban"]
        _tidy(record.values)

    in_order = sorted(columns, key=columns.__getitem__)
    layout = "took " + ", ".join(f"{name} from {header[columns[name]]!r}" for name in in_order)
    headers.layouts.setdefault(f"{layout}.", []).append(label)
    return Table(
        records,
        fields | {*["total"] * ("credit" in columns)},
        grid,
        header,
        headers={name: header[index] for name, index in columns.items()},
        chosen={name for name in columns if headers.columns_of(name, header, chosen=True)},
        spare=[index for index in range(len(header)) if index not in taken],
    )


def _record(row: Row, width: int, heading: str | None, titles: list[str], grid: Grid) -> Record:
    line, cells = row
    is_hidden = line in grid.hidden
    digest = digest_of([text_of(cell) for cell in cells], heading, titles, is_hidden)
    record = Record(line, [*cells[:width], *[None] * (width - len(cells))], digest, titles=titles)
    if any(map(text_of, cells[width:])):
        # Most likely an unquoted separator, and then no value is sure to be in its column.
        message = "The row has more cells than the header. Is a separator not quoted?"
        record.problems.append(review("unreadable", message + grids.signs_of_pasting(str(cells))))
    if is_hidden:
        message = "Its row is hidden or struck out. If it is to be paid, show it and run again."
        record.problems.append(review("hidden_row", message))
    return record


def _has_too_many_cells(record: Record) -> bool:
    return any(problem.rule == "unreadable" for problem in record.problems)


def _fill_merged_cells(records: list[Record], grid: Grid, columns: dict[str, int]) -> None:
    """Text that is merged down several rows is true of each. An amount is there only once."""
    amounts = {columns[name] for name in AMOUNTS if name in columns}
    lines = [record.line for record in records]
    position = {line: index for index, line in enumerate(lines)}
    covered = dict[int, int]()
    sharing = []
    for merged in sorted(grid.merged, key=lambda merged: merged.top):
        overlaps = merged.top <= covered.get(merged.column, 0)
        if merged.top not in position or overlaps or merged.column >= len(records[0].cells):
            continue
        covered[merged.column] = merged.bottom
        first = position[merged.top]
        rows = records[first : bisect_right(lines, merged.bottom)]
        if merged.column in amounts:
            sharing.append(rows)
            continue
        for record in rows:
            record.cells[merged.column] = rows[0].cells[merged.column]
    for rows in sharing if "number" in columns else ():
        if len({text_of(record.cells[columns["number"]]) for record in rows} - {None}) > 1:
            for record in rows:
                message = "It shares an amount with another invoice, in merged cells. Split them."
                record.problems.append(review("merged_cell", message))


def _drop_errors(record: Record, taken: Collection[int], header: list[str]) -> None:
    """A spreadsheet's error is no supplier, no amount and no empty cell."""
    for index in sorted(taken):
        if isinstance(cell := record.cells[index], str) and is_error(cell):
            what = "a formula with no saved value" if cell == NO_VALUE else f"the error {cell}"
            message = f"{header[index]!r} has {what}. Open the file, put that right, and save it."
            record.problems.append(review("error_cell", message))
            record.cells[index] = None


def _read_amounts_and_dates(
    records: list[Record],
    columns: dict[str, int],
    header: list[str],
    grid: Grid,
    label: str,
    options: ReadOptions,
) -> None:
    decimal_mark = Convention(".,", options.decimal, "--decimal")
    date_order = Convention(("dmy", "mdy"), options.date_order, "--date-order")
    kinds: list[tuple[Any, Callable[[Any], dict[str, Any]], Convention]] = [
        (AMOUNTS, amount_readings, decimal_mark),
        (_DATES, partial(date_readings, epoch=grid.epoch), date_order),
    ]
    for names, read, convention in kinds:
        cells_of = {
            name: [(r, r.cells[columns[name]]) for r in records if r.values[name] is not None]
            for name in names
            if name in columns
        }
        readings = {n: [(r.line, c, read(c)) for r, c in found] for n, found in cells_of.items()}
        for name, column in readings.items():
            where = f"{label}, column {header[columns[name]]!r}"
            choice = convention.choose(column, readings, where)
            for (record, raw), (_, _, reading) in zip(cells_of[name], column, strict=True):
                _set(record, name, raw, reading.get(choice))


def _set_currency(record: Record, places: list[Any], given: str | None) -> None:
    """The currency column's, or else what the amounts and their headers in `places` show."""
    stated = record.values.get("currency")
    implied = next(filter(None, map(currency_in, places)), None)
    code = (currency_in(stated.upper()) or given or stated) if stated else implied
    record.values["currency"] = code
    if (code or given) in ("GBP", "EUR") and any(re.match(r"\W*\$", str(p)) for p in places):
        implied = "dollars"
    if implied not in (None, code):
        message = f"Its currency is {code or given}, but its amounts are in {implied}."
        record.problems.append(review("currency", message))


def _tidy(values: dict[str, Any]) -> None:
    """Drop placeholders, join the parts of a UK account, and give a debit a minus."""
    for name in values.keys() & {"vat_id", "iban", "order", "number", "supplier"}:
        # Neither "see invoice" nor "GB000000000" is anyone's number.
        is_filler = name in ("vat_id", "iban") and len({*re.findall(r"\d", values[name] or "")}) < 2
        if is_filler or is_placeholder(values[name] or ""):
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
    elif values.get("total") and "side" in values:
        side = squash(values["side"])
        values["total"] = values["total"].copy_sign(1 if side in _CREDIT_SIDE else -1)


def _set(record: Record, name: str, raw: Any, value: Any) -> None:
    record.values[name] = value
    text = text_of(raw) or ""
    if value is None and (name in ("total", "date") or squash(text) not in ("", "na")):
        kind = "date" if name in _DATES else "amount"
        message = f"The {name.replace('_', ' ')} {text[:60]!r} is not a valid {kind}."
        is_in_words = name == "due_date" and text[:1].isalpha() and not has_warning(text)
        severity: Severity = "note" if is_in_words else "review"  # as for "On receipt"
        record.problems.append(Finding(rule=f"invalid_{kind}", severity=severity, message=message))
