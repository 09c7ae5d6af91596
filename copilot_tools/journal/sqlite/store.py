"""The journal's tables in SQLite, and how a row is written down there.

An image is its cells with commas between them. A cell is empty for NULL, and otherwise a letter
and the value: `i` an integer, `r` a real in hexadecimal, `t` text and `b` a blob as hex bytes.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any
from uuid import uuid4

from ...verify.worlds.sqlite import shadow_tables
from ...verify.worlds.tables import JOURNAL, quote
from ..rows import Cell, ForeignKey, Row, Table
from ..store import JOURNAL_VERSION, Query, Store

ENTRIES = f"{JOURNAL}_entries"
ATTEMPTS = f"{JOURNAL}_attempts"
NOW = "((julianday('now') - 2440587.5) * 86400)"
REAL = f"{JOURNAL}_real"
"""A function of ours between a real and its cell. SQLite's own conversions can round."""
_TABLES = [
    f"create table {JOURNAL} (version integer not null, id text not null)",
    f"""create table {ENTRIES} (
  id integer primary key, scope text not null, table_schema text not null,
  table_name text not null, columns text not null, old_row text, new_row text,
  written_at real not null, undone_at real)""",
    f"create index {ENTRIES}_scope on {ENTRIES} (scope)",
    f"""create table {ATTEMPTS} (
  name text primary key, scope text not null, token text not null unique, kind text not null,
  state text not null, baseline text not null, result text, changed_at real not null)""",
    f"create index {ATTEMPTS}_scope on {ATTEMPTS} (scope)",
    f"create index {ATTEMPTS}_state on {ATTEMPTS} (state)",
]


def convert_real(value: float | str) -> float | str:
    return float.fromhex(value[1:]) if isinstance(value, str) else f"r{float(value).hex()}"


def commit_mode(driver: Any) -> Any:
    """The `autocommit` of Python 3.12. With `True`, `commit()` and `rollback()` do nothing."""
    return getattr(getattr(driver, "_conn", driver), "autocommit", None)


def text(value: str | None) -> str:
    return "null" if value is None else "'{}'".format(value.replace("'", "''").replace("\0", ""))


def image(columns: Collection[str], row: str) -> str:
    """SQL for the image of `row`, which is a table's name, `old` or `new`."""
    parts = [
        f"case typeof({cell}) when 'text' then 't' || hex({cell}) when 'integer' then 'i' || {cell}"
        f" when 'real' then {REAL}({cell}) when 'blob' then 'b' || hex({cell}) else '' end"
        for cell in (f"{row}.{quote(column)}" for column in columns)
    ]
    while len(parts) > 1:  # in groups, since SQLite limits the depth of an expression
        groups = (parts[start : start + 40] for start in range(0, len(parts), 40))
        parts = ["({})".format(" || ',' || ".join(group)) for group in groups]
    return parts[0]


def schema_names(query: Query) -> list[str]:
    """The main database and those attached to it."""
    return [name for _, name, _ in query("pragma database_list") if name != "temp"]


def has_rowid(query: Query, table: Table) -> bool:
    """A table without rowids is its own index, and so is listed as one."""
    return not query(f"pragma {quote(table.schema)}.index_xinfo({quote(table.name)})")


def read_drawn_keys(query: Query) -> list[Any]:
    has_any = query("select 1 from sqlite_master where name = 'sqlite_sequence'")
    return query("select name, seq from sqlite_sequence") if has_any else []


def read_catalog(
    query: Query, names: Collection[str] | None = None
) -> tuple[list[Table], list[tuple[str, str, str]]]:
    """The ordinary tables, and the label, name and type of each view and each other table.

    With `names`, it leaves out all others apart from the virtual tables.
    """
    tables = []
    others = []
    wanted = "type in ('table', 'view')"
    if names is not None:
        wanted += f" and (name in ({', '.join(map(text, names))}) or sql like 'create virtual%')"
    for schema in schema_names(query):
        listed = query(f"select name, type, sql from {quote(schema)}.sqlite_master where {wanted}")
        special = {shadow for name, _, sql in listed for shadow in shadow_tables(name, sql)}
        for name, kind, sql in listed:
            label = name if schema == "main" else f"{schema}.{name}"
            is_own = name in special or name.startswith(("sqlite_", JOURNAL))
            if is_own or kind == "view" or re.match(r"create\s+virtual", sql, re.I):
                others.append((label, name, kind))
                continue
            columns = query(f"pragma {quote(schema)}.table_xinfo({quote(name)})")
            key = [c[1] for c in sorted(columns, key=lambda c: c[5]) if c[5]]
            generated = {c[1] for c in columns if c[6]}
            types = {c[1]: c[2] for c in columns}
            tables.append(Table(label, schema, name, types, key, generated))
    return tables, others


def _referred(parent: Table, columns: Sequence[str | None]) -> Sequence[str]:
    """A foreign key may leave out the parent's columns, or spell them in another case."""
    names = {column.lower(): column for column in parent.types}
    return [names[c.lower()] for c in columns if c and c.lower() in names] or parent.key


class SqliteStore(Store):
    entries_table = ENTRIES
    attempts_table = ATTEMPTS
    entry_order = "id"
    last_entry = f"coalesce(max(id), 0) from {ENTRIES}"
    now = NOW
    locking = ""
    row_address = "_rowid_"
    position = "instr"

    def begin(self, *, write: bool) -> None:
        self.connection.begin()
        if write and self.in_transaction():  # the engine began one, which holds no lock
            self.execute("rollback")
        if not self.in_transaction():
            self.query("begin immediate" if write else "begin")

    @cached_property
    def _driver(self) -> Any:
        return self.connection.connection.driver_connection

    def in_transaction(self) -> bool:
        return not self.connection.invalidated and bool(self._driver.in_transaction)

    def commit(self) -> None:
        if commit_mode(self._driver) is True:
            self.execute("commit")
        super().commit()

    def end(self) -> None:
        if self.in_transaction() and commit_mode(self._driver) is True:
            self.execute("rollback")
        super().end()
        # After a failed commit SQLAlchemy takes the transaction for ended, and SQLite does not.
        if self.in_transaction():
            self.connection.connection.rollback()

    def is_installed(self) -> bool:
        return bool(self.query(f"select 1 from sqlite_master where name = '{JOURNAL}'"))

    def install_statements(self) -> list[str]:
        about = f"insert into {JOURNAL} values ({JOURNAL_VERSION}, '{uuid4().hex}')"
        return [] if self.is_installed() else [*_TABLES, about]

    def uninstall(self) -> None:
        for table in (ENTRIES, ATTEMPTS, JOURNAL):
            self.execute(f"drop table if exists {table}")

    def _about(self) -> list[Any]:
        return self.query(f"select version, id from {JOURNAL}") if self.is_installed() else []

    def _read_tables(self, names: Collection[str] | None) -> dict[tuple[str, str], Table]:
        tables, _ = read_catalog(self.query, names)
        return {(table.schema, table.name): table for table in tables}

    def unrecorded_tables(self) -> Collection[str]:
        _, others = read_catalog(self.query)
        return [label for label, _, _ in others]

    def drawn_keys(self) -> list[Any]:
        return read_drawn_keys(self.query)

    def foreign_keys(self, to: Table | None = None) -> list[tuple[Table, ForeignKey]]:
        found = []
        for schema in [to.schema] if to else schema_names(self.query):
            master = f"{quote(schema)}.sqlite_master"
            listed = self.query(
                f"""select parent.name, child.name, k.id, k."from", k."to"
                from {master} child cross join pragma_foreign_key_list(child.name, {text(schema)}) k
                  join {master} parent on parent.name = k."table" collate nocase
                where child.type = 'table' and child.sql like '%references%'
                  and parent.type = 'table' {f"and parent.name = {text(to.name)}" if to else ""}
                order by child.rowid, k.id, k.seq"""
            )
            tables = self.catalog.with_names(name for row in listed for name in row[:2])
            for (*names, _), rows in groupby(listed, key=lambda row: row[:3]):
                parent, child = (tables.get((schema, name)) for name in names)
                columns, referred = zip(*(row[3:] for row in rows), strict=True)
                if parent and child and len(keys := _referred(parent, referred)) == len(columns):
                    found.append((parent, ForeignKey(child, columns, keys)))
        return found

    def generated_columns(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        listed = self.query(f"pragma {quote(table.schema)}.table_info({quote(table.name)})")
        columns = [
            name
            for _, name, _, _, default, _ in listed
            if default is not None
            and ([name] == list(table.key) or "randomblob" in default.lower())
        ]
        if len(table.key) == 1 and self._has_numbered(table, [row[table.key[0]] for row in rows]):
            columns.append(table.key[0])
        return columns

    def _has_numbered(self, table: Table, keys: Sequence[Any]) -> bool:
        """SQLite counts on from the highest key. Any other key was chosen."""
        if table.types[table.key[0]].lower() != "integer" or not has_rowid(self.query, table):
            return False
        if not keys:
            return True
        below, highest = (
            self.query(f"select max(_rowid_) from {table.quoted} where {condition}")[0][0] or 0
            for condition in (f"_rowid_ < {min(keys)}", "1")
        )
        first = max(below, self.last_keys.get(table.name, 0)) + 1
        return sorted(keys) == list(range(first, first + len(keys))) and highest == max(keys)

    def text(self, value: str | None) -> str:
        return text(value)

    def literal(self, cell: Cell) -> str:
        if cell is None:
            return "null"
        kind = cell[0]
        value = cell[1:]
        if kind == "t":  # without the `||`, the cast would turn a column's numbers into text too
            return f"(cast(x'{value}' as text) || '')"
        return {"i": value, "b": f"x'{value}'", "r": f"{REAL}('{cell}')"}[kind]

    @cached_property
    def _encoding(self) -> str:
        return str(self.query("pragma encoding")[0][0])

    def cell(self, value: Any, kind: str) -> Cell:
        if type(value) is str:
            return f"t{value.encode(self._encoding, 'surrogateescape').hex().upper()}"
        if type(value) is bytes:
            return f"b{value.hex().upper()}"
        if type(value) is float:
            return f"r{value.hex()}"
        return f"i{value}" if type(value) is int and abs(value) <= 2**63 else None

    def is_comparable(self, kind: str) -> bool:
        return True

    def image(self, table: Table) -> str:
        return image(table.types, "t")

    def cells(self, image: str) -> list[Cell]:
        return [cell or None for cell in image.split(",")]

    def joined(self, cells: Iterable[Cell]) -> str:
        return ",".join(cell or "" for cell in cells)

    def free_rowid(self, table: Table, rowid: Cell) -> dict[str, Cell]:
        taken = f"select 1 from {table.quoted} where _rowid_ = {self.literal(rowid)}"
        return {"_rowid_": rowid} if rowid and not self.query(taken) else {}

    def values(self, table: Table, rows: Sequence[Row]) -> list[dict[str, Any]]:
        return [{column: self._value(cell) for column, cell in row.items()} for row in rows]

    def _value(self, cell: Cell) -> Any:
        if cell is None:
            return None
        if cell[0] in "ir":
            return int(cell[1:]) if cell[0] == "i" else convert_real(cell)
        data = bytes.fromhex(cell[1:])
        return data if cell[0] == "b" else data.decode(self._encoding, "surrogateescape")

    def mark(self, table: Table) -> int:
        last = has_rowid(self.query, table) and self.query(
            f"select max(_rowid_) from {table.quoted}"
        )
        return int(last[0][0] or 0) if last else 0

    def written_since(self, table: Table, mark: int) -> str:
        return f"_rowid_ > {mark}" if mark else "1 = 1"

    def defer_constraints(self) -> None:
        if not self.is_nested:  # it would last until the real commit
            self.execute("pragma defer_foreign_keys = on")

    def check_constraints(self) -> None:
        """SQLite has no deferred triggers, and checks foreign keys at the commit."""
