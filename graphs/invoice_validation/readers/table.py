"""Find the table in a grid, and give each row as typed fields."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import CannotRun, Unreadable
from ..invoice import Finding
from . import grid as grids
from .asides import without_asides
from .columns import AMOUNTS, Headers
from .grid import HEADER_SEARCH_ROWS, Grid
from .options import ReadOptions
from .values import amount_readings, currency_in, date_readings, evidence, text_of

_JSON = (".json", ".jsonl", ".ndjson")
_DATES = ("date", "due_date")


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
    found = [grid for grid in found if grid.rows]
    if not found:
        raise Unreadable("it is empty")
    tables, failures = [], []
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
    if not is_enough(columns):
        seen = [name[:40] for cell in header[:20] if (name := text_of(cell))]
        raise NoHeader(f"of its headers, {seen}, only {sorted(columns)} are recognised")
    body = without_asides(body, columns, remarks)

    def cell(cells: list[Any], name: str) -> Any:
        return cells[columns[name]] if columns[name] < len(cells) else None

    records = [
        Record(n, {name: text_of(cell(cells, name)) for name in columns}) for n, cells in body
    ]
    sound = []
    for record, (line, cells) in zip(records, body, strict=True):
        if any(map(text_of, cells[len(header) :])) and grid.sheet is None:
            # Most likely an unquoted separator, and then no value is sure to be in its column.
            message = f"Line {line} has more cells than the header. Is a separator not quoted?"
            record.problems.append(Finding(rule="unreadable", severity="review", message=message))
            record.values |= dict.fromkeys(columns.keys() & {*AMOUNTS, *_DATES})
        else:
            sound.append((record, cells))

    for names, read, convention in (
        (
            AMOUNTS,
            amount_readings,
            _Convention(".,", options.decimal, "--decimal . or --decimal ,"),
        ),
        (_DATES, date_readings, _Convention(("dmy", "mdy"), options.date_order, _DATE_OPTIONS)),
    ):
        cells_of = {
            name: [(r, cell(cells, name)) for r, cells in sound if r.values[name] is not None]
            for name in names
            if name in columns
        }
        readings = {n: [(r.line, c, read(c)) for r, c in found] for n, found in cells_of.items()}
        for name, column in readings.items():
            where = f"{label}, column {text_of(header[columns[name]])!r}"
            choice = convention.choose(column, list(readings.values()), where)
            for (record, raw), (_, _, reading) in zip(cells_of[name], column, strict=True):
                _set(record, name, raw, reading.get(choice))

    priced = [name for name in AMOUNTS[:4] if name in columns]
    for record, cells in sound:
        places = [place for name in priced for place in (cell(cells, name), header[columns[name]])]
        stated = record.values.get("currency")
        implied = next(filter(None, map(currency_in, places)), None)
        record.values["currency"] = (currency_in(stated.upper()) or stated) if stated else implied
    return Table(records, columns, grid)


def _set(record: Record, name: str, raw: Any, value: Any) -> None:
    record.values[name] = value
    if value is None and not (
        name not in ("total", "date") and text_of(raw) in ("-", "n/a", "N/A")
    ):
        kind = "date" if name in _DATES else "amount"
        message = (
            f"The {name.replace('_', ' ')} {(text_of(raw) or '')[:60]!r} is not a valid {kind}."
        )
        record.problems.append(Finding(rule=f"invalid_{kind}", severity="reject", message=message))


_DATE_OPTIONS = "--date-order dmy or --date-order mdy"
_Column = Sequence[tuple[int, Any, dict[str, Any]]]


@dataclass(frozen=True)
class _Convention:
    choices: Sequence[str]
    given: str | None
    option: str

    def choose(self, column: _Column, all_columns: Sequence[_Column], where: str) -> str:
        """The user's word, else the column's own evidence, else that of the columns like it."""
        if self.given:
            return self.given
        shown = evidence(column, self.choices)
        if len(shown) > 1:
            raise CannotRun(f"{where}: {' and '.join(shown.values())} disagree. Use {self.option}.")
        doubtful = [
            (line, cell)
            for line, cell, readings in column
            if len({readings[choice] for choice in self.choices if choice in readings}) > 1
        ]
        shown = shown or evidence((c for other in all_columns for c in other), self.choices)
        if doubtful and len(shown) != 1:
            # Nobody writes the month first with dots.
            if "dmy" in self.choices and all("." in str(cell)[:3] for _, cell in doubtful):
                return "dmy"
            line, cell = doubtful[0]
            raise CannotRun(
                f"{where}: {text_of(cell)!r} on line {line} can be read in two ways, and no other "
                f"value settles it. Use {self.option}."
            )
        return next(iter(shown), self.choices[0])
