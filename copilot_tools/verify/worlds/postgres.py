"""Read and copy a PostgreSQL database. Other servers are read through SQLAlchemy's reflection."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any
from uuid import UUID, uuid4

from ..._documents import exact_number
from ..._extras import require
from ..diff.values import SCALARS, plain
from .tables import JOURNAL, Reader, Table, quote, unreadable

# The system catalog, unlike information_schema, also lists what we may not read. A partition is
# left out because its rows are read through its parent.
_RELATIONS = """
select n.nspname, c.relname, c.oid, c.relkind::text, row_security_active(c.oid)
from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = c.relnamespace
where c.relkind in ('r', 'p', 'f', 'v', 'm') and not c.relispartition
  and n.nspname !~ '^pg_' and n.nspname <> 'information_schema' order by 1, 2"""
_PARTITIONS = """
select n.nspname, c.relname from pg_catalog.pg_class c
join pg_catalog.pg_namespace n on n.oid = c.relnamespace where c.relispartition"""
_COLUMNS = """
select a.attname, a.atttypid::regtype::text, array_position(k.conkey, a.attnum)
from pg_catalog.pg_attribute a
left join pg_catalog.pg_constraint k on k.conrelid = a.attrelid and k.contype = 'p'
where a.attrelid = {} and a.attnum > 0 and not a.attisdropped order by 3"""
_DEFINITIONS = """
select attrelid, 'columns', attname::text, concat_ws(' ', format_type(atttypid, atttypmod),
  case when attnotnull then 'not null' end, 'default ' || pg_get_expr(adbin, adrelid))
from pg_attribute left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
where attnum > 0 and not attisdropped and attrelid = any({0})
union all select conrelid, null, conname, pg_get_constraintdef(oid) from pg_constraint
where contype <> 'n' and conrelid = any({0})
union all select indrelid, null, relname, pg_get_indexdef(indexrelid)
from pg_index join pg_class on oid = indexrelid
where indrelid = any({0}) and not exists (
  select from pg_constraint where conindid = indexrelid and conrelid = indrelid and contype <> 'f')
union all select tgrelid, null, tgname, pg_get_triggerdef(oid) || ' ' || tgenabled::text
from pg_trigger where not tgisinternal and tgname <> '{1}' and tgrelid = any({0})
union all select polrelid, null, polname, concat_ws(' ', 'policy', polcmd::text, polroles::text,
  pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
from pg_policy where polrelid = any({0})
union all select ev_class, null, rulename, pg_get_ruledef(oid) from pg_rewrite
where rulename <> '_RETURN' and ev_class = any({0})
union all select oid, null, 'row security', 'on' from pg_class
where relrowsecurity and oid = any({0})
union all select oid, null, 'definition', pg_get_viewdef(oid) from pg_class
where relkind in ('v', 'm') and oid = any({0})
union all select oid, null, '<options>', array(select unnest(reloptions) order by 1)::text
from pg_class where reloptions is not null and oid = any({0})
union all select oid, null, '<grants>', grants from (
  select oid, string_agg(item, ', ' order by item) as grants from (
    select oid, unnest(relacl)::text as item from pg_class
    union all select attrelid, unnest(attacl)::text || ' on ' || attname from pg_attribute
    union all select oid, 'owner ' || relowner::regrole from pg_class) as items
  where oid = any({0}) and not exists (
    select from pg_class c, unnest(acldefault('r', relowner)) as usual
    where c.oid = items.oid and item = usual::text)
  group by oid) as tables"""
# An extension's own functions are many, so they are one digest.
_FUNCTIONS = """
select n.nspname, p.proname || '(' || pg_get_function_identity_arguments(p.oid) || ')',
  case when p.prokind <> 'a' then pg_get_functiondef(p.oid) else 'an aggregate' end,
  array(select unnest(coalesce(p.proacl, acldefault('f', p.proowner)))::text order by 1)::text
from pg_proc p join pg_namespace n on n.oid = p.pronamespace
where n.nspname !~ '^pg_' and n.nspname <> 'information_schema' and not exists (
  select from pg_depend where (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e'))
union all select n.nspname, 'extension ' || extname, extversion, (
  select md5(string_agg(item, ',' order by item)) from (
    select (proname, prosrc, prosecdef, proconfig, proacl)::text as item
    from pg_proc p join pg_depend on (classid, objid) = ('pg_proc'::regclass, p.oid)
    where (refobjid, deptype) = (e.oid, 'e')) as functions)
from pg_extension e join pg_namespace n on n.oid = extnamespace
union all select n.nspname, 'event trigger ' || evtname,
  concat_ws(' ', evtevent, evttags::text, evtfoid::regproc, evtenabled::text), ''
from pg_event_trigger join pg_proc p on p.oid = evtfoid
join pg_namespace n on n.oid = pronamespace"""
# What others than its owner may do with anything that the two queries above leave out.
_OTHER_GRANTS = """
select space, name, string_agg(item, ', ' order by item) from (
  select nspname::text, 'schema ' || nspname, nspacl, acldefault('n', nspowner) from pg_namespace
  where nspname !~ '^pg_' and nspname <> 'information_schema'
  union all select nspname, c.oid::regclass::text, relacl,
    acldefault(case relkind when 'S' then 's' else 'r' end::"char", relowner)
  from pg_class c join pg_namespace n on n.oid = relnamespace
  where relacl is not null and (relkind = 'S' or relispartition or nspname = 'pg_catalog')
  union all select '', oid::regprocedure::text, proacl, null
  from pg_proc where proacl is not null and pronamespace = 'pg_catalog'::regnamespace
  union all select '', 'database', datacl, acldefault('d', datdba) from pg_database
  where datname = current_database()
  union all select coalesce(nspname, ''),
    concat_ws(' ', 'default for', defaclrole::regrole, defaclobjtype::text, nspname),
    defaclacl, null
  from pg_default_acl left join pg_namespace n on n.oid = defaclnamespace
) as objects (space, name, given, usual), lateral (
  select unnest(given)::text except select unnest(usual)::text) as items (item)
group by 1, 2"""
_SEARCHABLE: dict[str, type] = {
    **dict.fromkeys(["smallint", "integer", "bigint"], int),
    **dict.fromkeys(["text", "character varying"], str),
    "uuid": UUID,
}


class PostgresReader(Reader):
    """Reads every schema. Tables outside the connection's default schema are `schema.table`."""

    @cached_property
    def _cursor(self) -> Any:
        return exact_cursor(self.connection)

    def _query(self, sql: str, values: Any = None) -> list[Any]:
        self._cursor.execute(sql, values)
        return list(self._cursor.fetchall())

    @cached_property
    def _relations(self) -> dict[Table, tuple[int, str, bool]]:
        return {
            Table(self._label(schema, name), schema, name): tuple(facts)
            for schema, name, *facts in self._query(_RELATIONS)
        }

    def list_tables(self) -> list[Table]:
        return [table for table, (_, kind, _) in self._relations.items() if kind in "rpf"]

    def parts_and_attached(self) -> tuple[list[str], list[str]]:
        return [self._label(*partition) for partition in self._query(_PARTITIONS)], []

    def _label(self, schema: str, name: str) -> str:
        is_default = schema == self.connection.dialect.default_schema_name
        return name if is_default else f"{schema}.{name}"

    def _columns(self, table: Table) -> list[Any]:
        return self._query(_COLUMNS.format(self._relations[table][0]))

    def primary_key(self, table: Table) -> list[str]:
        return [name for name, _, position in self._columns(table) if position]

    def rows(self, table: Table, where: Mapping[str, Any]) -> list[dict[str, Any]]:
        _, kind, is_filtered = self._relations[table]
        if is_filtered:
            raise unreadable(table, "row-level security may hide rows from this role")
        types = {name: _SEARCHABLE.get(t) for name, t, _ in self._columns(table)} if where else {}
        usable = {
            k: v for k, v in where.items() if type(v) is types.get(k) and str(v).isprintable()
        }
        # ONLY, or the rows of a table that inherits from this one would be read twice.
        source = f"{'' if kind == 'p' else 'only '}{quote(table.schema, table.name)}"
        tests = " and ".join(f"{quote(name).replace('%', '%%')} = %s" for name in usable)
        query = f"select * from {source.replace('%', '%%')} where {tests}"
        values = [str(v) if isinstance(v, UUID) else v for v in usable.values()]
        try:
            rows = self._query(query, values) if usable else self._query(f"select * from {source}")
        except Exception as error:
            code = sqlstate(error)
            if code == "42501" or type(error).__name__ == "DataError":  # not permitted, or no value
                raise unreadable(table, error) from None
            raise
        names = [column[0] for column in self._cursor.description]
        return [dict(zip(names, map(as_value, row), strict=True)) for row in rows]

    def definitions(self) -> dict[str, Any]:
        labels = {facts[0]: t.label for t, facts in self._relations.items() if self.includes(t)}
        found: dict[str, Any] = {label: {"columns": {}} for label in labels.values()}
        # Definitions are printed relative to the search path, which a tool may have changed.
        self._cursor.execute("set local search_path = pg_catalog")
        oids = f"array[{','.join(map(str, labels))}]::oid[]"
        for oid, group, name, text in self._query(_DEFINITIONS.format(oids, JOURNAL)):
            (found[labels[oid]][group] if group else found[labels[oid]])[name] = text
        found["<functions>"] = {
            self._label(schema, name): {"definition": text, "grants": grants}
            for schema, name, text, grants in self._query(_FUNCTIONS)
            if self.includes(Table(self._label(schema, name), schema, name))
        }
        found["<grants>"] = {
            name: grants
            for schema, name, grants in self._query(_OTHER_GRANTS)
            if self.includes(Table(name, schema, name))
        }
        return found


def sqlstate(error: BaseException | None) -> str | None:
    """The server's code for a driver's error. Drivers keep it under different names."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def exact_cursor(connection: Any) -> Any:
    """A cursor of the driver's that rounds nothing, for the rest of this transaction."""
    cursor = connection.connection.cursor()
    cursor.execute("set local extra_float_digits = 3")
    if connection.dialect.driver == "psycopg":
        _read_exactly(getattr(cursor, "_cursor", cursor))  # an async one is wrapped
    return cursor


def _read_exactly(cursor: Any) -> None:
    """Keep JSON numbers' digits, and read as text the times that Python lacks, such as infinity."""
    psycopg = require("psycopg", "postgres")
    psycopg.types.json.set_json_loads(partial(json.loads, parse_float=exact_number), cursor)
    for name in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
        usual = cursor.adapters.get_loader(cursor.adapters.types[name].oid, psycopg.pq.Format.TEXT)
        cursor.adapters.register_loader(name, _lenient(usual))


@cache
def _lenient(usual: Any) -> Any:
    psycopg = require("psycopg", "postgres")

    class Lenient(psycopg.adapt.Loader):  # type: ignore[name-defined,misc]
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            self._usual = usual(oid, context)

        def load(self, data: Any) -> Any:
            try:
                return self._usual.load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return Lenient


def as_value(value: Any) -> Any:
    """Ranges, addresses and other values of the driver's own are compared as text."""
    if type(value) in SCALARS:
        return value
    if type(value) is list:
        return list(map(as_value, value))
    is_drivers = type(value).__module__.startswith(("psycopg", "ipaddress"))
    return str(value) if is_drivers else plain(value)


class ReflectingReader(Reader):
    """Reads the default schema of any other server that SQLAlchemy knows."""

    @cached_property
    def _inspector(self) -> Any:
        return require("sqlalchemy", "sql").inspect(self.connection)

    def list_tables(self) -> list[Table]:
        return [Table(name, "", name) for name in sorted(self._inspector.get_table_names())]

    def primary_key(self, table: Table) -> list[str]:
        return list(self._inspector.get_pk_constraint(table.name)["constrained_columns"])

    def rows(self, table: Table, where: Mapping[str, Any]) -> list[dict[str, Any]]:
        sqlalchemy = require("sqlalchemy", "sql")
        query = sqlalchemy.select("*").select_from(sqlalchemy.table(table.name))
        rows = self.connection.execute(query).mappings()
        return [{column: as_value(value) for column, value in row.items()} for row in rows]

    def definitions(self) -> dict[str, Any]:
        columns = {name: self._inspector.get_columns(name) for name in self.tables}
        return {n: {"columns": {c["name"]: repr(c["type"]) for c in columns[n]}} for n in columns}


@contextmanager
def copy_postgres(engine: Any) -> Iterator[str]:
    """Make a scratch copy of the database, give its URL, and drop it afterwards."""
    if engine.dialect.name != "postgresql":
        raise TypeError(f"Only SQLite and PostgreSQL can be copied, not {engine.dialect.name}.")
    name = f"copilot_tools_copy_{uuid4().hex}"
    copy_url = engine.url.set(database=name)
    others = (
        "select count(*) from pg_stat_activity"
        " where datname = current_database() and pid <> pg_backend_pid()"
    )

    def execute(statement: str) -> Any:
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            result = connection.exec_driver_sql(statement)
            return result.scalar() if result.returns_rows else None

    # A template is the faster way, but PostgreSQL allows it only with nobody else connected.
    busy = execute(others)
    source = engine.dialect.identifier_preparer.quote(execute("select current_database()"))
    execute(f"create database {name} template {'template0' if busy else source}")
    try:
        if busy:
            _pipe(["psql", "-qXv", "ON_ERROR_STOP=1"], copy_url, _pipe(["pg_dump"], engine.url))
        yield copy_url.render_as_string(hide_password=False).replace("+psycopg://", "://", 1)
    finally:
        execute(f"drop database {name} with (force)")


def _pipe(command: list[str], url: Any, feed: bytes = b"") -> bytes:
    if not shutil.which(command[0]):
        raise RuntimeError(f"Copying a database that is in use needs {command[0]} on the PATH.")
    # The password goes in the environment, where other users cannot list it.
    bare = url.create("postgresql", url.username, None, url.host, url.port, url.database, url.query)
    env = os.environ | ({"PGPASSWORD": url.password} if url.password else {})
    done = subprocess.run([*command, "-d", str(bare)], input=feed, env=env, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout
