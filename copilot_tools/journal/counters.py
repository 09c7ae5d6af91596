"""Columns that are only ever added to. What counts of a write to one is the amount that it adds."""

import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal

from .._errors import SetupError
from ..verify.diff.paths import PathPattern, Selector, as_pattern
from .rows import Cell, Entry, Row, Table

_EXACT = Context(prec=1000)
_POSTGRES_NUMBER = re.compile(r"(smallint|integer|bigint|numeric)(\(.*\))?")
_SQLITE_TEXT = re.compile("char|clob|text|blob", re.I)


class Counters:
    """The user's patterns, each of the form `table.*.column`."""

    def __init__(self, patterns: Iterable[PathPattern] | str = ()) -> None:
        given = [patterns] if isinstance(patterns, str) else patterns
        self._selectors = {pattern: Selector(as_pattern(pattern)) for pattern in given}
        self.labels: set[str] = set()
        """Those of the tables that had counters when they were last checked."""

    def __bool__(self) -> bool:
        return bool(self._selectors)

    def in_table(self, table: Table, *, is_sqlite: bool) -> frozenset[str]:
        named = (c for s in self._selectors.values() for c in _selected(s, table))
        return frozenset(c for c in named if not _why_no_counter(table, c, is_sqlite))

    def check(self, tables: Iterable[Table], *, is_sqlite: bool) -> None:
        """Raise for a pattern that names no column, or one to which nothing can be added."""
        tables = list(tables)
        labels = set()
        for pattern, selector in self._selectors.items():
            found = [(table, column) for table in tables for column in _selected(selector, table)]
            if not found:
                raise SetupError(
                    f"The counter {pattern!r} names no column of a recorded table. Write it as "
                    "'table.*.column'."
                )
            for table, column in found:
                if problem := _why_no_counter(table, column, is_sqlite):
                    raise SetupError(f"{table.label}.*.{column} cannot be a counter: {problem}.")
                labels.add(table.label)
        self.labels = labels


def _selected(selector: Selector, table: Table) -> list[str]:
    return [name for name in table.types if selector.selects((table.label, "<any row>", name))]


def _why_no_counter(table: Table, column: str, is_sqlite: bool) -> str | None:
    kind = table.types[column]
    if not table.key:
        return "its table has no primary key"
    if column in table.key or column in table.generated:
        return "it is a key, or is generated"
    is_number = not _SQLITE_TEXT.search(kind) if is_sqlite else _POSTGRES_NUMBER.fullmatch(kind)
    return None if is_number else f"its type is {kind}, and not an integer or a decimal"


def _number(cell: Cell) -> Decimal | None:
    """A finite number in a cell of either database. SQLite's cells start with their type."""
    if cell is None or not re.match(r"i?-?\d|r-?0x", cell):
        return None
    if cell[0] == "r":
        return Decimal(repr(float.fromhex(cell[1:])))
    return Decimal(cell.removeprefix("i"))


def _cell(number: Decimal, like: str, kind: str) -> Cell:
    if like[0] not in "ir":
        return format(number, "f")
    # SQLite stores a whole number as an integer, unless the column is one of reals.
    is_real = number != number.to_integral_value() or re.search("real|floa|doub", kind, re.I)
    return f"r{float(number).hex()}" if is_real else f"i{int(number)}"


def before_adding(present: Cell, steps: Iterable[tuple[Cell, Cell]], kind: str) -> Cell:
    """What a counter would hold without these steps, or `None` if any value is no number."""
    total = _number(present)
    for old, new in steps:
        before, after = _number(old), _number(new)
        if total is None or before is None or after is None:
            return None
        total = _EXACT.subtract(total, _EXACT.subtract(after, before))
    return None if total is None or present is None else _cell(total, present, kind)


def ending_at(entries: Sequence[Entry], present: dict[object, Row]) -> list[Entry]:
    """The entries as if they had been made last, on rows that are `present` by their identity.

    Each still adds the same amount. Others' writes to a counter then come before, and not between.
    """
    rows = {name: dict(row) for name, row in present.items()}
    moved = []
    for entry in reversed(entries):
        name = entry.table.identity(entry.row)
        if not (entry.old and entry.new) or entry.moves_key():
            rows.pop(name, None)
        elif name in rows:
            entry = _ending_at(entry, rows[name])
        moved.append(entry)
    return moved[::-1]


def _ending_at(entry: Entry, row: dict[str, Cell]) -> Entry:
    """It also sets the counters of `row` to what they were before the entry."""
    old, new = dict(entry.old or {}), dict(entry.new or {})
    for column in entry.table.counters & new.keys():
        if row[column] != new[column]:
            step = old[column], new[column]
            before = before_adding(row[column], [step], entry.table.types[column])
            if before is None:
                continue
            old[column], new[column] = before, row[column]
        row[column] = old[column]
    return entry._replace(old=old, new=new)
