"""Read a SQL database's tables: all of them, or only the rows that some `changes` name."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from ..._errors import SetupError
from ..diff.details import SCHEMA
from ..diff.values import Bag, with_details
from ..expect.changes import parts_of
from ..expect.matchers import NewRecords

JOURNAL = "copilot_tools_journal"
"""The name of the journal's schema and triggers, and the start of its tables' names in SQLite."""
# Past this many lookups in one table, it is quicker to read it all.
_MOST_LOOKUPS = 200


class Table(NamedTuple):
    """Where a table is. `label` is its key in a snapshot."""

    label: str
    schema: str
    name: str


def quote(*names: str) -> str:
    """A dotted SQL name in which any text is safe."""
    return ".".join('"{}"'.format(name.replace('"', '""')) for name in names)


def is_excluded(label: str, schema: str, exclude: Collection[str]) -> bool:
    """Whether the user has left this table out, by its label or with all of its schema."""
    return label in exclude or f"{schema}.*" in exclude


def unreadable(table: Table, cause: object) -> SetupError:
    """The error for a table that cannot be read in full, which must never count as unchanged."""
    return SetupError(
        f"Cannot read the table {table.label!r}: {str(cause).splitlines()[0]}. Give the world a "
        f"connection that can, or leave it out with SqlWorld(…, exclude=[{table.label!r}])."
    )


class Reader(ABC):
    """Reads one database through one open transaction."""

    def __init__(self, connection: Any, exclude: frozenset[str]) -> None:
        self.connection = connection
        self._exclude = exclude

    @abstractmethod
    def list_tables(self) -> list[Table]:
        """Every table that holds rows of its own."""

    @abstractmethod
    def primary_key(self, table: Table) -> list[str]:
        """The columns of the table's primary key, if it has one."""

    @abstractmethod
    def rows(self, table: Table, where: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The rows with these values. It may give others too, but never fewer."""

    @abstractmethod
    def definitions(self) -> dict[str, Any]:
        """How each table and view is defined, by label."""

    def details(self, table: Table) -> dict[str, Any]:
        """What must stay the same about the table's rows, beyond their columns."""
        return {}

    def parts_and_attached(self) -> tuple[list[str], list[str]]:
        """The labels of the tables that are parts of others, and of those in attached databases."""
        return [], []

    def includes(self, table: Table) -> bool:
        """Whether it is the user's own, and the user has not excluded it."""
        is_ours = table.schema == JOURNAL or table.name.startswith(JOURNAL)
        return not is_ours and not is_excluded(table.label, table.schema, self._exclude)

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The tables to read, by label."""
        found: dict[str, Table] = {}
        for table in filter(self.includes, self.list_tables()):
            if found.setdefault(table.label, table) is not table:
                raise unreadable(table, "two tables go by that name")
        return found

    def read_all(self) -> dict[str, Any]:
        """A snapshot, with the schema as its detail."""
        tables = {label: self._read(table) for label, table in self.tables.items()}
        snapshot: dict[str, Any] = with_details(tables, {SCHEMA: self.definitions()})
        return snapshot

    def _read(self, table: Table) -> Any:
        return with_details(
            _keyed(self.rows(table, {}), self.primary_key(table)), self.details(table)
        )

    def read_part(self, changes: Any, *, exact: bool) -> dict[str, Any]:
        """The tables that `changes` names, each with at least the rows that it names."""
        if not isinstance(changes, dict) or SCHEMA in changes:
            return self.read_all()
        named = [self.tables[label] for label in changes if label in self.tables]
        return {t.label: self._look_up(t, changes[t.label], exact) for t in named}

    def _look_up(self, table: Table, changes: Any, exact: bool) -> Any:
        key = self.primary_key(table)
        if not key or not isinstance(changes, dict | NewRecords):
            return self._read(table)
        records, named = parts_of(changes)
        values = [k if isinstance(k, tuple) and len(key) > 1 else (k,) for k in named]
        lookups = [dict(zip(key, parts, strict=False)) for parts in values]
        lookups += [record if exact and isinstance(record, dict) else {} for record in records]
        if len(lookups) > _MOST_LOOKUPS:
            return self._read(table)
        found = [_keyed(self.rows(table, where), key) for where in lookups]
        if any(isinstance(rows, Bag) for rows in found):
            return self._read(table)
        return {name: row for rows in found for name, row in rows.items()}


def _keyed(rows: list[dict[str, Any]], key: Sequence[str]) -> Any:
    try:
        table = dict(zip(map(itemgetter(*key), rows), rows, strict=True)) if key else None
    except TypeError:  # a key that is an array or JSON
        table = None
    # SQLite lets a primary key be NULL more than once.
    return table if table is not None and len(table) == len(rows) else Bag(rows)
