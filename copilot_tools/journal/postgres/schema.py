"""What the journal installs in PostgreSQL: its tables, and the functions that its triggers call."""

from ...verify.worlds.tables import JOURNAL
from ..errors import GIVEN_UP, not_recordable

SETTING = f"{JOURNAL}.scope"
"""Holds an attempt's token, a space and a path. It is set for one transaction at a time."""
NOW = "extract(epoch from clock_timestamp())"
_EXACT = """set search_path = pg_catalog, pg_temp set datestyle = 'ISO' set timezone = 'UTC'
  set intervalstyle = 'postgres' set extra_float_digits = 3 set bytea_output = 'hex'"""
IS_RECORDED = f"""exists (select from pg_catalog.pg_trigger
      where tgrelid = c.oid and tgname = '{JOURNAL}' and (tgenabled = 'A'
        or tgenabled = 'O' and current_setting('session_replication_role') <> 'replica'))"""
_WRITES = """pg_stat_get_xact_tuples_inserted({0})
    + pg_stat_get_xact_tuples_updated({0}) + pg_stat_get_xact_tuples_deleted({0})"""
_CATALOGS = "class attribute depend proc trigger constraint namespace enum largeobject"
_CATALOG_WRITES = "\n    + ".join(_WRITES.format(f"'pg_{n}'::regclass") for n in _CATALOGS.split())


def _refuse(what: str, advice: str = "") -> str:
    return f"raise '{not_recordable(what, advice)}'"


_INSTALL_AGAIN = "Call journal.install() again after you add a table, or exclude it."
_BYTES_OF_A_SMALL_CATALOG = 256 * 1024
# It runs before each commit in a scope. PostgreSQL's write counters may include earlier
# transactions, so they only decide what to look at. The locks are exact, but reading them costs
# every other session something. So where there are few tables, their counters are read first.
GUARD = f"""create or replace function {JOURNAL}.guard(
  is_marked boolean, home text, excluded text[]) returns void language plpgsql as $$
declare held record; has_temporary boolean; has_object boolean; may_have_ddl boolean;
begin
  if pg_current_xact_id_if_assigned() is null then return; end if;
  if is_marked and coalesce(current_setting('{SETTING}', true), '') = '' then
    {_refuse("a transaction that the tool restarted, or whose settings it reset,")};
  end if;
  may_have_ddl := current_setting('track_counts') <> 'on' or {_CATALOG_WRITES} > 0;
  if not may_have_ddl and pg_relation_size('pg_class') <= {_BYTES_OF_A_SMALL_CATALOG} then
    perform from pg_class c where c.oid >= 16384 and c.relkind in ('r', 'f')
      and case when c.relkind = 'f' or {_WRITES.format("c.oid")} > 0
      then c.relnamespace <> '{JOURNAL}'::regnamespace and not {IS_RECORDED} end;
    if not found then return; end if;
  end if;
  for held in
    select l.locktype, l.mode, c.relpersistence, n.nspname,
      case when n.nspname = home then c.relname else n.nspname || '.' || c.relname end as label
    from pg_locks l left join pg_class c on c.oid = l.relation
      left join pg_namespace n on n.oid = c.relnamespace
    where l.pid = pg_backend_pid() and (l.locktype = 'object' or l.locktype = 'relation' and (
      l.mode not in ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock', 'SIReadLock')
        and may_have_ddl
        and (c.oid is null or exists (select from (
          select c.xmin union all select xmin from pg_attribute where attrelid = c.oid
          union all select xmin from pg_trigger where tgrelid = c.oid
          union all select xmin from pg_policy where polrelid = c.oid
          union all select xmin from pg_constraint where conrelid = c.oid
        ) as defined where age(defined.xmin) <= 0))
      or l.mode = 'RowExclusiveLock' and c.relkind in ('r', 'f') and c.relpersistence <> 't'
        and (may_have_ddl or c.oid >= 16384 and (c.relkind = 'f' or {_WRITES.format("c.oid")} > 0))
        and n.nspname <> '{JOURNAL}' and not {IS_RECORDED}))
    order by l.mode, c.relkind <> 'r'
  loop
    if held.locktype = 'object' then has_object := true;
    elsif held.relpersistence = 't' then has_temporary := true;
    elsif held.mode <> 'RowExclusiveLock' then
      {_refuse("DDL or TRUNCATE%")}, coalesce(' on ' || quote_literal(held.label), '');
    elsif not excluded && array[held.label::text, held.nspname || '.*'] then
      {_refuse("a write to %, which has no trigger,", _INSTALL_AGAIN)}, quote_literal(held.label);
    end if;
  end loop;
  if not may_have_ddl then return; end if;
  if has_temporary is null and (has_object or exists (select from (
    select xmin from pg_class union all select xmin from pg_type
    union all select xmin from pg_proc union all select xmin from pg_namespace
  ) as made where case when age(made.xmin) <= 0 then pg_xact_status(
    (pg_current_xact_id()::text::bigint - age(made.xmin))::text::xid8) = 'in progress' end)) then
    {_refuse("DDL")};
  end if;
end $$"""
STATEMENTS = [
    f"create schema {JOURNAL}",
    f"create table {JOURNAL}.about (version integer not null, id text not null)",
    # It has no serial number, because drawing one would change what the tool's `lastval()` gives.
    f"""create table {JOURNAL}.entries (
  scope text collate "C" not null,
  token text not null, table_schema text not null, table_name text not null,
  columns text not null, old_row text, new_row text,
  written_at double precision not null, undone_at double precision)""",
    f"create index on {JOURNAL}.entries (scope)",
    f"alter table {JOURNAL}.entries replica identity full",
    f"""create table {JOURNAL}.attempts (
  name text primary key, scope text collate "C" not null, token text not null unique,
  kind text not null, state text not null, baseline text not null, result text,
  changed_at double precision not null)""",
    f"create index on {JOURNAL}.attempts (scope)",
    f"create index on {JOURNAL}.attempts (state)",
    f"""create function {JOURNAL}.image(anyelement) returns text language sql stable
  {_EXACT}
  as 'select $1::text'""",
    f"""create function {JOURNAL}.record() returns trigger language plpgsql security definer
  {_EXACT} as $$
declare setting text := current_setting('{SETTING}');
begin
  insert into {JOURNAL}.entries
    (scope, token, table_schema, table_name, columns, old_row, new_row, written_at)
  select split_part(setting, ' ', 2), split_part(setting, ' ', 1), tg_table_schema, tg_table_name,
    to_json(array(select attname from pg_attribute
      where attrelid = tg_relid and attnum > 0 and not attisdropped order by attnum)),
    old::text, new::text, {NOW};
  return null;
end $$""",
    # The lock makes whoever closes the attempt wait for a commit that is under way.
    f"""create function {JOURNAL}.fence() returns trigger language plpgsql security definer
  set search_path = pg_catalog, pg_temp as $$
begin
  perform from {JOURNAL}.attempts where token = new.token and state = 'open' for share;
  if not found then raise '{GIVEN_UP}'; end if;
  return null;
end $$""",
    f"""create constraint trigger fence after insert on {JOURNAL}.entries initially deferred
  for each row when (new.token <> '') execute function {JOURNAL}.fence()""",
    f"alter table {JOURNAL}.entries enable always trigger fence",
    GUARD,
]
