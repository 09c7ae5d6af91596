"""One transaction of the journal's own: read and write its tables, and the user's rows."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from sqlalchemy import Connection

from .._errors import SetupError, refuse_newer
from .._text import some
from ..verify.diff.paths import Path
from ..verify.worlds.tables import is_excluded, quote
from .catalog import Catalog
from .counters import Counters
from .rows import ROWID, Cell, Entry, ForeignKey, Row, Table

JOURNAL_VERSION = 1
Query = Callable[[str], list[Any]]
Batch = Callable[[Sequence[str]], list[list[Any]]]
"""Runs statements, in one round trip where the driver can, and gives the rows of each."""
ENTRY_COLUMNS = "scope, table_schema, table_name, columns, old_row, new_row"
NOWHERE = "1 = 0"
_KEYS_IN_A_QUERY = 200


class TableChanged(SetupError):
    """Entries name a table or a column that is no longer there."""


class Store(ABC):
    """What both databases share.

    Values go into statements as literals, since no style of parameter suits every driver.
    """

    entries_table: ClassVar[str]
    attempts_table: ClassVar[str]
    entry_order: ClassVar[str]
    last_entry: ClassVar[str]
    """SQL for a value of `entry_order` that only later entries exceed."""
    now: ClassVar[str]
    """SQL for the database's clock, in seconds."""
    locking: ClassVar[str]
    """What makes a `select` lock its rows."""
    row_address: ClassVar[str]
    position: ClassVar[str]
    """The function that finds one text in another."""

    def __init__(
        self, connection: Connection, exclude: Collection[str], counters: Counters, batch: Batch
    ) -> None:
        self.connection = connection
        self.exclude = exclude
        self.counters = counters
        is_sqlite = connection.dialect.name == "sqlite"
        self.catalog = Catalog(self._read_tables, exclude, counters, is_sqlite=is_sqlite)
        self.is_nested = False
        """Whether it works in a savepoint of a transaction that goes on afterwards."""
        self.last_keys: Mapping[str, int] = {}
        """SQLite's `AUTOINCREMENT` counters from before the transaction, if they were read."""
        self._batch = batch
        self._foreign_keys_to: dict[Table, list[ForeignKey]] = {}
        self._column_lists: dict[str, list[str]] = {}

    def query(self, sql: str) -> list[Any]:
        return self._batch([sql])[0]

    def execute(self, sql: str) -> int:
        """Run a statement, and give the number of rows that it wrote."""
        self.flush()
        return self.connection.exec_driver_sql(sql).rowcount

    def execute_later(self, sql: str) -> None:
        """Run a statement no later than the next one, or `flush`, whose round trip it may share."""
        self.query(sql)

    def flush(self) -> None:  # noqa: B027
        """Run what `execute_later` has held back."""

    def read_ahead(self, queries: Iterable[str]) -> None:  # noqa: B027
        """Let these queries share the next one's round trip.

        `query` then has their rows, until `execute` or `execute_later` is called.
        """

    def queries_of_a_start(self) -> list[str]:
        """What this store asks whenever an attempt begins, for `read_ahead`."""
        return []

    @abstractmethod
    def begin(self, *, write: bool) -> None:
        """Start the transaction. One that only reads sees the database at one moment."""

    def in_transaction(self) -> bool:
        """False if an error has ended the whole transaction, as a trigger in SQLite can."""
        return True

    def commit(self) -> None:
        self.connection.commit()

    def end(self) -> None:
        """Roll back whatever has not been committed."""
        self.connection.rollback()

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether the journal's tables exist."""

    @abstractmethod
    def install_statements(self) -> list[str]:
        """What is still needed to install the journal."""

    def refuse_others_tables(self) -> None:  # noqa: B027
        """Raise if a table needs a trigger that this role cannot give it."""

    @abstractmethod
    def uninstall(self) -> None:
        """Remove all that was installed."""

    @abstractmethod
    def _read_tables(self, names: Collection[str] | None) -> dict[tuple[str, str], Table]:
        """The tables with these names, or all, whose writes can be recorded, by schema and name."""

    @abstractmethod
    def unrecorded_tables(self) -> Collection[str]:
        """The labels of the views and the tables whose writes are never recorded."""

    @abstractmethod
    def foreign_keys(self, to: Table | None = None) -> list[tuple[Table, ForeignKey]]:
        """Those that refer to one table, or all, from excluded tables too. Each has its parent."""

    def foreign_keys_to(self, table: Table) -> list[ForeignKey]:
        if table not in self._foreign_keys_to:
            self._foreign_keys_to[table] = [key for _, key in self.foreign_keys(table)]
        return self._foreign_keys_to[table]

    def drawn_keys(self) -> list[Any]:
        """SQLite's `AUTOINCREMENT` counters, each as the name of a table and its last key."""
        return []

    @abstractmethod
    def generated_columns(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        """The columns for which the database makes up keys, and has made up those of these rows.

        `rows` are all that the present transaction has inserted into the table, or else none.
        """

    def transaction_age(self) -> float:
        """For how many seconds the database's `now` has stood still in this transaction."""
        return 0.0

    @abstractmethod
    def text(self, value: str | None) -> str:
        """A text literal."""

    @abstractmethod
    def literal(self, cell: Cell) -> str:
        """The SQL for a cell's value."""

    @abstractmethod
    def cell(self, value: Any, kind: str) -> Cell:
        """A cell to look for in a column of type `kind`, or `None` if `value` is of no use."""

    @abstractmethod
    def is_comparable(self, kind: str) -> bool:
        """Whether `=` works on a column of this type."""

    @abstractmethod
    def image(self, table: Table) -> str:
        """SQL for the row `t` of the table, in the form of an entry."""

    @abstractmethod
    def cells(self, image: str) -> list[Cell]:
        """Split a row's image."""

    @abstractmethod
    def joined(self, cells: Iterable[Cell]) -> str:
        """The image that has these cells."""

    @abstractmethod
    def values(self, table: Table, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Rows as a snapshot would give them."""

    @abstractmethod
    def mark(self, table: Table) -> int:
        """A number by which `written_since` knows the rows that come after this moment."""

    @abstractmethod
    def written_since(self, table: Table, mark: int) -> str:
        """A condition that holds for new rows, and perhaps for others."""

    @abstractmethod
    def defer_constraints(self) -> None:
        """Put off what checks can be put off, until `check_constraints`."""

    @abstractmethod
    def check_constraints(self) -> None:
        """Run the checks and triggers that would otherwise wait for the commit."""

    def settings_in(self, path: str) -> Mapping[str, str]:
        """The settings that an entry's path holds."""
        return {}

    def with_settings(self, values: Mapping[str, str | None]) -> AbstractContextManager[None]:
        """Run a block under these settings."""
        return nullcontext()

    def with_own_settings(self) -> AbstractContextManager[None]:
        """Run a block of the journal's own work inside a transaction of the user's."""
        return nullcontext()

    def locking_in(self, table: Table) -> str:
        """`locking`, if this role may lock the table's rows."""
        return self.locking

    def hidden_tables(self) -> list[str]:
        """The labels of the recorded tables of which this role may not see every row."""
        return []

    def free_rowid(self, table: Table, rowid: Cell) -> dict[str, Cell]:
        """The cell that gives a row this rowid, unless another row has it."""
        return {}

    def source(self, table: Table) -> str:
        """The table as it is named after `from` or `update`."""
        return table.quoted

    def insert(self, table: Table, columns: str, values: str) -> str:
        return f"insert into {table.quoted} ({columns}) values ({values})"

    def installation(self) -> str:
        """The id that this database's journal was given when it was installed."""
        if not (found := self._about()):
            raise SetupError(
                "The journal is not installed in this database. Call journal.install() once. "
                "An engine for SQLite in memory also needs poolclass=StaticPool."
            )
        ((version, identity),) = found
        refuse_newer("This database's journal", version, JOURNAL_VERSION)
        return str(identity)

    @abstractmethod
    def _about(self) -> list[Any]:
        """The row with the journal's version and id, or none if it is not installed."""

    def clock(self) -> float:
        """The database's time, in seconds since 1970."""
        return float(self.query(f"select {self.now}")[0][0])

    def check_schema(self) -> None:
        """Raise if the tables are such that no check or undo could be trusted."""
        if hidden := self.hidden_tables():
            raise SetupError(
                f"Row-level security may hide rows of {some(hidden)} from this role, so the "
                "journal could neither check nor undo writes there. Connect as a role that "
                "bypasses it, and let the tools `set local role`. Or exclude those tables."
            )
        self.catalog.check_counters()

    def under(self, path: str) -> str:
        """A condition for the paths that start with `path`, in a form that uses the index."""
        return f"(scope >= {self.text(path)} and scope < {self.text(path + chr(127))})"

    def entries(self, condition: str) -> list[Entry]:
        """The entries that meet an SQL condition, oldest first."""
        return [entry for _, entry in self.entries_with_scopes(condition)]

    def entries_with_scopes(
        self, condition: str, *, undone: bool = False, strict: bool = True
    ) -> Iterator[tuple[str, Entry]]:
        """Each entry with its path. Unless `strict`, those that cannot be read are left out."""
        rows = self.query(
            f"select {ENTRY_COLUMNS} from {self.entries_table} where {condition}"
            f" and undone_at is {'not ' * undone}null order by {self.entry_order}"
        )
        return self.read_entries(rows, strict=strict)

    def read_entries(self, rows: list[Any], *, strict: bool = True) -> Iterator[tuple[str, Entry]]:
        """Rows of `ENTRY_COLUMNS` as entries, each with its path."""
        columns_of = self._column_lists
        tables = self.catalog.with_names({name for _, _, name, *_ in rows})
        for scope, schema, name, columns, *images in rows:
            names = columns_of.get(columns) or columns_of.setdefault(columns, json.loads(columns))
            table = tables.get((schema, name))
            if table and self.catalog.excludes(table):
                continue
            if entry := table and self._entry(table, names, images, scope):
                yield scope, entry
            elif strict and not is_excluded(name, schema, self.exclude):
                raise TableChanged(
                    f"The table {name!r}, or a column of it, was dropped or renamed after "
                    "these writes, so they can no longer be read or undone."
                )

    def _entry(self, table: Table, names: list[str], images: list[Any], path: str) -> Entry | None:
        """The entry, or `None` if it has written to a column that the table no longer has."""
        old, new = (
            None if image is None else dict(zip(names, self.cells(image), strict=True))
            for image in images
        )
        rowids = (old and old.pop(ROWID, None)) or None, (new and new.pop(ROWID, None)) or None
        for gone in (name for name in names if name not in table.types and name != ROWID):
            if not (old and new) or old.pop(gone) != new.pop(gone):
                return None
        if not set(names) >= set(table.key):
            return None
        return Entry(table, old, new, rowids=rowids, settings=self.settings_in(path))

    def has_entries(self, condition: str) -> bool:
        return bool(self.query(self.query_for_an_entry(condition)))

    def query_for_an_entry(self, condition: str) -> str:
        return f"select 1 from {self.entries_table} where {condition} and undone_at is null limit 1"

    def equals(self, row: Row) -> str:
        """A condition for the rows with these cells."""
        tests = (
            f"{quote(column)} " + ("is null" if cell is None else f"= {self.literal(cell)}")
            for column, cell in row.items()
        )
        return f"({' and '.join(tests) or '1 = 1'})"

    def rows(self, table: Table, condition: str = "1 = 1", suffix: str = "") -> list[Row]:
        """The table's rows as they are now."""
        query = f"select {self.image(table)} from {self.source(table)} as t where {condition}"
        return [self._row(table, image) for (image,) in self.query(f"{query} {suffix}")]

    def _row(self, table: Table, image: str) -> Row:
        return dict(zip(table.types, self.cells(image), strict=True))

    def rows_with_keys(
        self, table: Table, keys: Iterable[Sequence[Cell]], suffix: str = ""
    ) -> dict[tuple[Cell, ...], Row]:
        """Those of these rows that exist, by key."""
        tests = [self.equals(dict(zip(table.key, key, strict=True))) for key in keys]
        return {
            table.key_of(row): row
            for start in range(0, len(tests), _KEYS_IN_A_QUERY)
            for row in self.rows(
                table, " or ".join(tests[start : start + _KEYS_IN_A_QUERY]), suffix
            )
        }

    def locate(self, table: Table, row: Row) -> str:
        """A condition for this one row. With no key, any one row with all of its values will do."""
        if table.key:
            return self.equals({column: row[column] for column in table.key})
        return self.locate_all(table, [row])[0]

    def locate_all(self, table: Table, rows: Sequence[Row]) -> list[str]:
        """A condition for a different row each, or `NOWHERE`, in a table with no key. One scan."""
        columns = [column for column in table.types if all(column in row for row in rows)]
        known = [column for column in columns if self.is_comparable(table.types[column])]
        tests = {self.equals({column: row[column] for column in known}) for row in rows}
        condition = " or ".join(tests) if len(tests) <= _KEYS_IN_A_QUERY else "1 = 1"
        addresses = defaultdict(list)
        for address, image in self.query(
            f"select {self.row_address}, {self.image(table)} from {self.source(table)} as t"
            f" where {condition}"
        ):
            addresses[tuple(map(self._row(table, image).get, columns))].append(address)
        found = (addresses[tuple(map(row.get, columns))] for row in rows)
        return [self.at_address(alike.pop()) if alike else NOWHERE for alike in found]

    def at_address(self, address: Any) -> str:
        return f"{self.row_address} = {address}"

    def keyed(self, table: Table, rows: Sequence[Row]) -> dict[Any, dict[str, Any]]:
        """Rows as a snapshot's table. With no primary key, they are numbered."""
        found = enumerate(self.values(table, rows))
        return {table.name_in_snapshot(row, number): row for number, row in found}

    def path_of(self, table: Table, row: Row) -> Path:
        """The path of a row, or of its table if that has no key."""
        if not table.key:
            return (table.label,)
        return table.label, *self.keyed(table, [{column: row[column] for column in table.key}])
