"""Tables, and rows in the exact text form in which the journal keeps them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from ..verify.worlds.tables import quote

Cell: TypeAlias = str | None
"""A value in a form that gives it back exactly. Equal cells are identical values."""
Row: TypeAlias = Mapping[str, Cell]
ROWID = "<rowid>"
"""The last of an entry's columns, if its images end with SQLite's rowid."""


@dataclass(frozen=True)
class Table:
    """A table as the database defines it now. `label` is its key in a snapshot."""

    label: str
    schema: str
    name: str
    types: Mapping[str, str] = field(compare=False)
    """The type of each column, in the table's order."""
    key: Sequence[str] = field(compare=False)
    generated: Collection[str] = field(compare=False)
    is_partitioned: bool = False
    has_deferred_key: bool = False
    counters: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def quoted(self) -> str:
        return quote(self.schema, self.name)

    def key_of(self, row: Row) -> tuple[Cell, ...]:
        return tuple(row[column] for column in self.key)

    def identity(self, row: Row) -> tuple["Table", tuple[Cell, ...]]:
        """What tells a row from all others: its key, or with no key all of its values."""
        return self, self.key_of(row) or tuple(row.values())

    def name_in_snapshot(self, values: Mapping[str, Any], number: int) -> Any:
        """A row's key as a snapshot has it. With no primary key, the row goes by `number`."""
        key = tuple(values[column] for column in self.key)
        return (key if len(key) > 1 else key[0]) if key else number


class ForeignKey(NamedTuple):
    """The `columns` of `child` refer to the `parent_columns` of some other table."""

    child: Table
    columns: Sequence[str]
    parent_columns: Sequence[str]


class Entry(NamedTuple):
    """One row written: `old` is `None` for an insert, and `new` for a delete."""

    table: Table
    old: Row | None
    new: Row | None
    contested: frozenset[str] = frozenset()
    """In a net entry, the columns that someone else changed between two of our writes."""
    rowids: tuple[Cell, Cell] = (None, None)
    """In SQLite, the rowid of `old` and of `new`, where that is not the table's key."""
    settings: Mapping[str, str] = MappingProxyType({})
    """In PostgreSQL, the settings under which it was written, for the triggers that read them."""

    @property
    def row(self) -> Row:
        """The row after the write, or before it if it was deleted."""
        return self.new or self.old or {}

    def moves_key(self) -> bool:
        key_of = self.table.key_of
        return bool(self.old and self.new and key_of(self.old) != key_of(self.new))

    def by_key(self) -> list["Entry"]:
        """This entry, or a delete and an insert if it changed the row's key."""
        return [self._replace(new=None), self._replace(old=None)] if self.moves_key() else [self]

    def inverted(self) -> "Entry":
        """The write that would take this one back."""
        return self._replace(old=self.new, new=self.old, rowids=(self.rowids[1], self.rowids[0]))

    def changed(self) -> list[str]:
        """The columns whose values differ. For an insert or a delete, that is all of them."""
        if self.old is None or self.new is None:
            return list(self.row)
        return [column for column, cell in self.new.items() if self.old[column] != cell]


def by_table(entries: Iterable[Entry]) -> Mapping[Table, list[Entry]]:
    """The entries of each table, in their order."""
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.table].append(entry)
    return grouped
