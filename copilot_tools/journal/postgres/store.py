"""The journal's own work in PostgreSQL. A row's image is its text form, which is exact."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache, cached_property
from typing import Any
from uuid import UUID, uuid4

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from ..._errors import SetupError
from ..._text import some
from ...verify.worlds.postgres import as_value, exact_cursor, sqlstate
from ...verify.worlds.tables import JOURNAL, is_excluded
from ..counters import Counters
from ..rows import Cell, ForeignKey, Row, Table
from ..store import JOURNAL_VERSION, Batch, Store
from . import settings
from .schema import GUARD, IS_RECORDED, NOW, SETTING, STATEMENTS

_IS_OF_AN_EXTENSION = """exists (select from pg_depend
  where (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))"""
_IS_THE_USERS = f"""c.oid >= 16384 and c.relkind in ('r', 'p', 'f', 'v', 'm')
  and n.nspname !~ '^pg_' and n.nspname not in ('information_schema', '{JOURNAL}')"""
_UNRECORDED = f"""
select n.nspname::text, c.relname::text
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where {_IS_THE_USERS} and (c.relkind in ('v', 'm') or c.relispartition or c.relnatts = 0
  or {_IS_OF_AN_EXTENSION} and not {IS_RECORDED})"""
_ABOUT = f"select version, id from {JOURNAL}.about"
_OLDEST_TRANSACTION = "select txid_snapshot_xmin(txid_current_snapshot())"
_HIDDEN = """select (select nspname::text from pg_namespace where oid = relnamespace), relname::text
from pg_class where relrowsecurity and not relispartition and row_security_active(oid)"""
_UNDEFINED_TABLE = "42P01"
_NOT_OWNED = "select oid::bigint from pg_class where not pg_has_role(relowner, 'usage')"
_FUNCTIONS = f"{JOURNAL}.image(anyelement), {JOURNAL}.guard(boolean, text, text[])"
# Images must be read as they were written, and an undo must outlast a timeout that suits the tools.
_OWN_SETTINGS = {"array_nulls": "on", "xmloption": "content", "statement_timeout": "0"}
_OWN_SETTINGS_INSIDE = _OWN_SETTINGS | {"lock_timeout": "0"}
_TABLES = f"""
select n.nspname::text, c.relname::text, c.oid::bigint, c.relkind::text,
  coalesce(pg_partition_root(c.oid)::oid, c.oid)::bigint,
  exists (select from pg_trigger where (tgrelid, tgname, tgenabled) = (c.oid, '{JOURNAL}', 'A')),
  exists (select from pg_constraint where conrelid = c.oid and contype = 'p' and condeferrable),
  (select json_agg(json_build_array(attname,
      (select case when typtype = 'd' then format_type(typbasetype, typtypmod)
         else format_type(atttypid, atttypmod) end from pg_type where oid = atttypid),
      attgenerated <> '',
      (select array_position(conkey, attnum) from pg_constraint
       where conrelid = c.oid and contype = 'p')) order by attnum)::text
   from pg_attribute
   where attrelid = c.oid and attnum > 0 and not attisdropped
     and ({IS_RECORDED} or not {_IS_OF_AN_EXTENSION}))
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where {_IS_THE_USERS} and {{}} order by 1, 2"""
_HAS_A_NAME = """c.oid = any(array(
  select unnest(array[oid, pg_partition_root(oid)::oid]) from pg_class where relname in ({})))"""
_COLUMN_NAMES = """(select json_agg(attname order by array_position({0}key, attnum))::text
  from pg_attribute where attrelid = {0}relid and attnum = any({0}key))"""
_FOREIGN_KEYS = f"""
select pn.nspname::text, p.relname::text, cn.nspname::text, c.relname::text,
  {_COLUMN_NAMES.format("con")}, {_COLUMN_NAMES.format("conf")}
from pg_constraint
  join pg_class p on p.oid = confrelid join pg_namespace pn on pn.oid = p.relnamespace
  join pg_class c on c.oid = conrelid join pg_namespace cn on cn.oid = c.relnamespace
where contype = 'f' and conparentid = 0"""
_REFERS_TO = " and coalesce(pg_partition_root(confrelid)::oid, confrelid) = {}::regclass"
# A transaction keeps a lock on each sequence that it has drawn from.
_SEQUENCES_DRAWN = """select c.oid::bigint from pg_locks join pg_class c on c.oid = relation
  where pid = pg_backend_pid() and relkind = 'S'"""
_DEFAULTS = """
select attname::text, coalesce(pg_get_expr(adbin, adrelid), ''),
  coalesce(
    (select max(refobjid::bigint) from pg_depend join pg_sequence on seqrelid = refobjid
     where classid = 'pg_attrdef'::regclass and objid = d.oid),
    (select max(objid::bigint) from pg_depend join pg_sequence on seqrelid = objid
     where refclassid = 'pg_class'::regclass and refobjid = attrelid and refobjsubid = attnum
       and deptype = 'i'))
from pg_attribute left join pg_attrdef d on (adrelid, adnum) = (attrelid, attnum)
where attrelid = {}::regclass and attgenerated = '' and (atthasdef or attidentity <> '')"""
_FIELD = re.compile(r'(?:"((?:[^"\\]|""|\\.)*+)"|([^,]*)),', re.S)
_ESCAPE = re.compile(r'"(")|\\(.)', re.S)
_SEARCHED_BY: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["smallint", "integer", "bigint", "numeric"], (int, Decimal, float)),
    **dict.fromkeys(["text", "character", "citext"], (str,)),
    **dict.fromkeys(["date", "timestamp"], (date,)),
    "time": (time,),
    "uuid": (UUID,),
    "boolean": (bool,),
    "bytea": (bytes,),
}
_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["smallint", "integer", "bigint"], int),
    **dict.fromkeys(["text", "character"], str),
    "numeric": Decimal,
    "double": float,
    "boolean": "t".__eq__,
    "uuid": UUID,
    "date": date.fromisoformat,
    "timestamp": datetime.fromisoformat,
}


def text(value: str | None) -> str:
    if value is None:
        return "null"
    return "E'{}'".format(value.replace("\\", "\\\\").replace("'", "''").replace("\0", ""))


def reading(names: Iterable[str]) -> str:
    """The statement that gives the values of these settings."""
    return "select " + ", ".join(f"current_setting({text(name)}, true)" for name in names)


def setting(values: Mapping[str, str | None], *, is_local: bool = True) -> str:
    """The statement that gives settings these values, by default until the transaction ends."""
    calls = (
        f"set_config({text(name)}, {text(value)}, {is_local})" for name, value in values.items()
    )
    return f"select {', '.join(calls)}"


def _copying(names: Iterable[str], source: str, target: str) -> str:
    """The statement that copies settings from names with one prefix to those with another."""
    calls = (f"set_config('{target}{n}', current_setting('{source}{n}'), true)" for n in names)
    return f"select {', '.join(calls)}"


# The server keeps the tool's values meanwhile, which saves a round trip to read them.
_SET_ASIDE = _copying(_OWN_SETTINGS_INSIDE, "", f"{JOURNAL}.tools_")
_PUT_BACK = _copying(_OWN_SETTINGS_INSIDE, f"{JOURNAL}.tools_", "")


def _family(kind: str) -> str:
    return "" if kind.endswith("]") else re.split(r"[ (]", kind)[0]


@cache
def _reader(kind: str) -> Callable[[str], Any]:
    """Only the driver knows which time zone to give a time in."""
    return _READERS["" if "with time zone" in kind else _family(kind)]


class PostgresStore(Store):
    entries_table = f"{JOURNAL}.entries"
    attempts_table = f"{JOURNAL}.attempts"
    now = NOW
    locking = "for update"
    entry_order = "written_at"
    last_entry = NOW
    row_address = "tableoid::text || ' ' || ctid::text"
    position = "strpos"

    def __init__(
        self, connection: Connection, exclude: Collection[str], counters: Counters, batch: Batch
    ) -> None:
        super().__init__(connection, exclude, counters, batch)
        self._held_back: list[str] = []
        self._to_read_ahead: list[str] = []
        self._read_ahead: dict[str, list[Any]] = {}

    def query(self, sql: str) -> list[Any]:
        if sql in self._read_ahead:
            return self._read_ahead.pop(sql)
        queries = list(dict.fromkeys([sql, *self._to_read_ahead]))
        statements = [*self._held_back, *queries]
        self._held_back = []
        self._to_read_ahead = []
        rows, *ahead = self._batch(statements)[-len(queries) :]
        self._read_ahead |= zip(queries[1:], ahead, strict=True)
        return rows

    def read_ahead(self, queries: Iterable[str]) -> None:
        self._to_read_ahead += queries

    def execute_later(self, sql: str) -> None:
        self._read_ahead = {}
        self._held_back.append(sql)

    def flush(self) -> None:
        self._read_ahead = {}
        if statements := self._held_back:
            self._held_back = []
            self._batch(statements)

    def queries_of_a_start(self) -> list[str]:
        return [_HIDDEN, f"select {self.now}", _OLDEST_TRANSACTION]

    def begin(self, *, write: bool) -> None:
        level = "READ COMMITTED" if write else "REPEATABLE READ"
        self.connection.execution_options(isolation_level=level)
        self.connection.begin()
        # A lock that we wait for makes the user's own statements queue up behind us.
        self.execute_later(setting(_OWN_SETTINGS | ({"lock_timeout": "2s"} if write else {})))

    def _set(self, values: Mapping[str, str | None]) -> None:
        self.query(setting(values))

    def settings_in(self, path: str) -> Mapping[str, str]:
        return settings.in_path(path)

    @contextmanager
    def with_settings(self, values: Mapping[str, str | None]) -> Iterator[None]:
        if not values:
            yield
            return
        before = dict(zip(values, self.query(reading(values))[0], strict=True))
        self._set(values)
        yield  # after an error, the caller's rollback puts them back
        self._set(before)

    @contextmanager
    def with_own_settings(self) -> Iterator[None]:
        self.execute_later(_SET_ASIDE)
        self.execute_later(setting(_OWN_SETTINGS_INSIDE))
        yield  # after an error, the caller's rollback puts them back
        self.execute_later(_PUT_BACK)

    def locking_in(self, table: Table) -> str:
        may_lock = f"select has_any_column_privilege({text(table.quoted)}, 'update')"
        return self.locking if self.query(may_lock)[0][0] else ""

    def hidden_tables(self) -> list[str]:
        labels = {self._label(schema, name): schema for schema, name in self.query(_HIDDEN)}
        included = (each for each in labels if not is_excluded(each, labels[each], self.exclude))
        return sorted(self.catalog.with_labels(included))

    def _about(self) -> list[Any]:
        try:
            return self.query(_ABOUT)
        except DBAPIError as error:
            if sqlstate(error.orig) != _UNDEFINED_TABLE:
                raise
            return []

    def is_installed(self) -> bool:
        return bool(self.query(f"select to_regclass('{JOURNAL}.about') is not null")[0][0])

    def install_statements(self) -> list[str]:
        self.query(f"select pg_advisory_xact_lock(hashtext('{JOURNAL}'))::text")
        about = f"insert into {JOURNAL}.about values ({JOURNAL_VERSION}, '{uuid4().hex}')"
        if self.is_installed():
            statements = self._upgrades()
        else:
            self._refuse_publications()
            statements = [*STATEMENTS, f"grant execute on function {_FUNCTIONS} to public", about]
        for table in self._tables_among(self._without_trigger()):
            statements += [
                f"create or replace trigger {JOURNAL} after insert or update or delete"
                f" on {table.quoted}\n  for each row"
                f" when (current_setting('{SETTING}', true) <> '')"
                f"\n  execute function {JOURNAL}.record()",
                f"alter table {table.quoted} enable always trigger {JOURNAL}",
            ]
        return statements

    def _without_trigger(self) -> set[int]:
        return {root for _, _, _, _, root, is_recorded, *_ in self._listed if not is_recorded}

    def _tables_among(self, oids: set[int]) -> list[Table]:
        """Those that are not excluded."""
        tables = self._tables_in(self._listed)
        return [t for oid, t in tables.items() if oid in oids and not self.catalog.excludes(t)]

    def _upgrades(self) -> list[str]:
        """What a journal lacks that an earlier release installed, if this role may give it."""
        found = self.query(
            "select prosrc, has_function_privilege('public', oid, 'execute') from pg_proc where"
            f" pronamespace = '{JOURNAL}'::regnamespace and proname = 'guard'"
            " and pg_has_role(proowner, 'usage')"
        )
        statements = []
        for source, is_granted in found:
            if source not in GUARD:
                statements.append(GUARD)
            if not is_granted:
                statements.append(f"grant execute on function {_FUNCTIONS} to public")
        return statements

    def _refuse_publications(self) -> None:
        found = self.query("select pubname::text from pg_publication where puballtables")
        if names := [name for (name,) in found]:
            raise SetupError(
                f"The publication {some(names)} is FOR ALL TABLES, so it would take in the "
                "journal's own, and its subscribers would stop at the first entry. Publish a list "
                "of tables, or FOR TABLES IN SCHEMA, and then install the journal."
            )

    def refuse_others_tables(self) -> None:
        oids = self._without_trigger() & {oid for (oid,) in self.query(_NOT_OWNED)}
        if labels := [table.label for table in self._tables_among(oids)]:
            raise SetupError(
                f"This role does not own {some(labels, 20)}. Install the journal as the owner, or "
                "leave those tables out with `exclude=`."
            )

    def uninstall(self) -> None:
        self.execute(f"drop schema if exists {JOURNAL} cascade")

    @cached_property
    def _listed(self) -> list[Any]:
        return self.query(_TABLES.format("true"))

    def _label(self, schema: str, name: str) -> str:
        return name if schema == self.connection.dialect.default_schema_name else f"{schema}.{name}"

    def _tables_in(self, rows: list[Any]) -> dict[int, Table]:
        found = {}
        for schema, name, oid, kind, root, _, is_deferrable, columns in rows:
            if oid == root and kind in "rpf" and columns:
                listed = json.loads(columns)
                types = {column: kind for column, kind, _, _ in listed}
                key = [column for _, column in sorted((c[3], c[0]) for c in listed if c[3])]
                # As in a snapshot, an array or a JSON value cannot name a row.
                key = [] if any(_family(types[c]) in ("", "jsonb") for c in key) else key
                generated = {column for column, _, is_generated, _ in listed if is_generated}
                facts = (types, key, generated, kind == "p", is_deferrable)
                found[oid] = Table(self._label(schema, name), schema, name, *facts)
        return found

    def _read_tables(self, names: Collection[str] | None) -> dict[tuple[str, str], Table]:
        if names is None:
            rows = self._listed
        else:
            rows = self.query(_TABLES.format(_HAS_A_NAME.format(", ".join(map(text, names)))))
        tables = self._tables_in(rows)
        roots = {(schema, name): root for schema, name, _, _, root, *_ in rows}
        return {name: tables[root] for name, root in roots.items() if root in tables}

    def unrecorded_tables(self) -> Collection[str]:
        return [self._label(schema, name) for schema, name in self.query(_UNRECORDED)]

    def foreign_keys(self, to: Table | None = None) -> list[tuple[Table, ForeignKey]]:
        rows = self.query(_FOREIGN_KEYS + (_REFERS_TO.format(text(to.quoted)) if to else ""))
        tables = self.catalog.with_names(name for row in rows for name in (row[1], row[3]))
        found = []
        for parent_schema, parent_name, schema, name, *columns in rows:
            parent = tables.get((parent_schema, parent_name))
            child = tables.get((schema, name))
            if parent and child:
                found.append((parent, ForeignKey(child, *map(json.loads, columns))))
        return found

    def generated_columns(self, table: Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
        drawn = {oid for (oid,) in self.query(_SEQUENCES_DRAWN)}
        columns = []
        for name, default, sequence in self.query(_DEFAULTS.format(text(table.quoted))):
            if sequence is not None:
                is_generated = sequence in drawn or not rows
            elif [name] == list(table.key):  # a function of the user's, which may draw from any
                is_generated = bool(drawn) or all(type(row[name]) is not int for row in rows)
            else:
                is_generated = bool(re.search(r"uuid\w*\(", default))
            if is_generated:
                columns.append(name)
        return columns

    def transaction_age(self) -> float:
        ((age,),) = self.query("select extract(epoch from clock_timestamp() - now())::float8")
        return float(age)

    def text(self, value: str | None) -> str:
        return text(value)

    def literal(self, cell: Cell) -> str:
        return text(cell)

    def cell(self, value: Any, kind: str) -> Cell:
        family = _family(kind)
        if not issubclass(type(value), _SEARCHED_BY.get(family, ())):
            return None
        if isinstance(value, bytes):
            return f"\\x{value.hex()}"
        bits = {"smallint": 15, "integer": 31, "bigint": 63}.get(family)
        if bits or family == "numeric":
            if isinstance(value, bool) or not Decimal(value).is_finite():
                return None
            if bits:
                return str(int(value)) if -(2**bits) <= value < 2**bits else None
        return str(value).encode(errors="replace").decode()

    def is_comparable(self, kind: str) -> bool:
        return _family(kind) in _SEARCHED_BY

    def source(self, table: Table) -> str:
        return table.quoted if table.is_partitioned else f"only {table.quoted}"

    def insert(self, table: Table, columns: str, values: str) -> str:
        return f"insert into {table.quoted} ({columns}) overriding system value values ({values})"

    def at_address(self, address: Any) -> str:
        table, place = address.split(" ")
        return f"tableoid = {table} and ctid = '{place}'"

    def image(self, table: Table) -> str:
        return f"{JOURNAL}.image(t.*)"

    def cells(self, image: str) -> list[Cell]:
        return [
            found[2] or None if found[1] is None else _ESCAPE.sub(r"\1\2", found[1])
            for found in _FIELD.finditer(f"{image[1:-1]},")
        ]

    def joined(self, cells: Iterable[Cell]) -> str:
        escaped = (cell and cell.replace("\\", "\\\\").replace('"', '""') for cell in cells)
        return "({})".format(",".join("" if cell is None else f'"{cell}"' for cell in escaped))

    @cached_property
    def _cursor(self) -> Any:
        cursor = exact_cursor(self.connection)
        if getattr(cursor, "row_factory", None):  # the user's may give anything
            cursor.row_factory = lambda _: tuple
        return cursor

    def values(self, table: Table, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """The server turns the text back into values, so they are what the driver usually gives."""
        with suppress(KeyError, ValueError):  # a round trip is saved if all of the types are plain
            return [
                {
                    column: None if cell is None else _reader(table.types[column])(cell)
                    for column, cell in row.items()
                }
                for row in rows
            ]
        columns = list({column: None for row in rows for column in row})
        casts = ", ".join(f"(r ->> {n})::{table.types[c]}" for n, c in enumerate(columns))
        cells = json.dumps([[row.get(c) for c in columns] for row in rows], ensure_ascii=False)
        self.flush()
        self._cursor.execute(f"select {casts} from json_array_elements({text(cells)}) as r")
        return [
            {c: as_value(value) for c, value in zip(columns, found, strict=True) if c in row}
            for row, found in zip(rows, self._cursor.fetchall(), strict=True)
        ]

    def mark(self, table: Table) -> int:
        return int(self.query(_OLDEST_TRANSACTION)[0][0]) % 2**32

    def written_since(self, table: Table, mark: int) -> str:
        return f"age(xmin) <= age('{mark}'::xid)" if mark else "1 = 1"

    def defer_constraints(self) -> None:
        self.execute("set constraints all deferred")

    def check_constraints(self) -> None:
        self.execute("set constraints all immediate")
