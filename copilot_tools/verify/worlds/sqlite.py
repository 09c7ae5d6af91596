"""Read a SQLite database. Values come as stored: converting them would round some."""

import hashlib
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..diff.details import ROWIDS
from .tables import Reader, Table, quote, unreadable

# The tables in which SQLite's own virtual tables keep their indexes.
_SHADOWS = {
    "fts5": "data idx docsize config content",
    **dict.fromkeys(["fts3", "fts4"], "segments segdir docsize stat content"),
    **dict.fromkeys(["rtree", "rtree_i32", "geopoly"], "node parent rowid"),
}
_VIRTUAL = re.compile(r"create\s+virtual\s+table\s.*?\busing\s+(\w+)", re.I | re.S)


def database_files(connection: sqlite3.Connection) -> dict[str, str]:
    """The file of the main database and of each attached one. It is empty for one in memory."""
    cursor = connection.cursor()
    cursor.row_factory = None
    listed = cursor.execute("pragma database_list").fetchall()
    return {name: file for _, name, file in listed if name != "temp"}


class SqliteReader(Reader):
    """Reads the main database and those attached to it. Close it to end its transaction."""

    def __init__(self, connection: sqlite3.Connection, exclude: frozenset[str]) -> None:
        super().__init__(connection, exclude)
        self._cursor = connection.cursor()
        self._cursor.row_factory = None
        self._cursor.execute("savepoint snapshot")

    def close(self) -> None:
        self._cursor.execute("release snapshot")

    @cached_property
    def _catalog(self) -> list[tuple[Table, str, str, str]]:
        """Each table, view, index and trigger: what it belongs to, its type, name and SQL."""
        catalog = []
        for schema in database_files(self.connection):
            query = f"select tbl_name, type, name, sql from {quote(schema)}.sqlite_master"
            entries = self._cursor.execute(f"{query} where sql is not null order by 1").fetchall()
            shadows = {shadow for _, _, name, sql in entries for shadow in shadow_tables(name, sql)}
            # A trigger may spell its table's name in another case.
            names = {name.lower(): name for _, _, name, _ in entries}
            for owner, kind, name, sql in entries:
                owner = names.get(owner.lower(), owner)
                if owner not in shadows and not owner.startswith("sqlite_"):
                    label = owner if schema == "main" else f"{schema}.{owner}"
                    catalog.append((Table(label, schema, owner), kind, name, sql))
        return catalog

    @cached_property
    def _full_text(self) -> set[Table]:
        modules = ((table, _VIRTUAL.match(sql)) for table, _, _, sql in self._catalog)
        return {table for table, found in modules if found and found[1].lower().startswith("fts")}

    def list_tables(self) -> list[Table]:
        return [table for table, kind, _, _ in self._catalog if kind == "table"]

    def parts_and_attached(self) -> tuple[list[str], list[str]]:
        listed = self._cursor.execute("select name, sql from sqlite_master where type = 'table'")
        parts = [part for name, sql in listed.fetchall() for part in shadow_tables(name, sql)]
        return parts, [table.label for table in self.list_tables() if table.schema != "main"]

    def _query(self, table: Table, sql: str, values: Any = ()) -> list[Any]:
        try:
            return self._cursor.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            if "locked" in str(error):  # no fault of this table
                raise
            if "decode" not in str(error) or self.connection.text_factory is not str:
                raise unreadable(table, error) from None
        # This way is slower, and keeps each byte that is not UTF-8.
        self.connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        try:
            return self._query(table, sql, values)
        finally:
            self.connection.text_factory = str

    def _columns(self, table: Table) -> list[Any]:
        query = "select name, type, pk from pragma_table_info(?, ?) order by pk"
        return self._query(table, query, (table.name, table.schema))

    def primary_key(self, table: Table) -> list[str]:
        return [name for name, _, position in self._columns(table) if position]

    def rows(self, table: Table, where: Mapping[str, Any]) -> list[dict[str, Any]]:
        columns = {name for name, _, _ in self._columns(table)} if where else set()
        usable = {k: v for k, v in where.items() if k in columns and _is_searchable(v)}
        tests = " and ".join(f"{quote(name)} = ?" for name in usable) or "1"
        query = f"select * from {quote(table.schema, table.name)} where {tests}"
        rows = self._query(table, query, list(usable.values()))
        names = [column[0] for column in self._cursor.description]
        for index, row in enumerate(rows):  # in place, so that a large table is held only once
            rows[index] = dict(zip(names, row, strict=True))
        return rows

    def details(self, table: Table) -> dict[str, Any]:
        """A full-text row has no key column, but other tables refer to it by its rowid."""
        if table not in self._full_text:
            return {}
        rows = self._query(table, f"select rowid, * from {quote(table.schema, table.name)}")
        names = [
            hashlib.blake2b(ascii(row[1:]).encode(), digest_size=6).hexdigest() for row in rows
        ]
        counts = Counter(names)
        return {ROWIDS: {n: row[0] for n, row in zip(names, rows, strict=True) if counts[n] == 1}}

    def definitions(self) -> dict[str, Any]:
        version = self._cursor.execute("pragma user_version").fetchone()[0]
        found: dict[str, Any] = {"<user_version>": version}
        for table, kind, name, sql in self._catalog:
            if self.includes(table):
                entry = found.setdefault(table.label, {})
                entry["definition" if kind in ("table", "view") else name] = _normal(sql)
                if kind == "table":
                    entry["columns"] = {n: kind.lower() for n, kind, _ in self._columns(table)}
        return found


def _is_searchable(value: Any) -> bool:
    if type(value) is str:
        return value.isprintable()
    return type(value) is int and abs(value) < 2**63


def shadow_tables(name: str, sql: str) -> Iterator[str]:
    virtual = _VIRTUAL.match(sql)
    if re.search(r"\bcontent\s*=\s*(''|\"\")", sql, re.I):  # the index is then the only copy
        return iter(())
    # With `content=`, a table of that name is the user's own.
    own = "content" if re.search(r"\bcontent\s*=", sql, re.I) else None
    suffixes = _SHADOWS.get(virtual[1].lower(), "").split() if virtual else []
    return (f"{name}_{suffix}" for suffix in suffixes if suffix != own)


def _normal(sql: str) -> str:
    """The statement without differences of case, spacing and quoting, outside its literals."""
    tokens = re.findall(r"'(?:[^']|'')*'|\w+|[^\s\w\"`\[\]]", sql)
    return " ".join(token if token[0] == "'" else token.lower() for token in tokens)
