"""The temporary triggers that record a SQLite connection's writes. No other connection has them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from uuid import uuid4

from ..._errors import SetupError
from ...verify.worlds.tables import JOURNAL, quote
from ..errors import GIVEN_UP, not_recordable, unjudged
from ..rows import ROWID, Table
from ..store import Query
from .store import ATTEMPTS, ENTRIES, NOW, has_rowid, image, text

PATH = f"{JOURNAL}_path"
TOKEN = f"{JOURNAL}_token"
STATEMENT = f"{JOURNAL}_statement"
"""Functions of ours that give the running statement's scope, and its number."""
UNJUDGED = f"{JOURNAL}_unjudged"
# REPLACE deletes rows without firing a trigger. So before each write the rows that it collides
# with are noted here, and those that are gone afterwards are recorded as deleted.
_IN_THE_WAY = f"{JOURNAL}_in_the_way"
_FENCE = (
    f"select raise(abort, {text(GIVEN_UP)}) where {TOKEN}() <> '' and not exists"
    f" (select 1 from {ATTEMPTS} where token = {TOKEN}() and state = 'open');"
    f" select raise(abort, {text(str(unjudged('autocommit')))}) where {UNJUDGED}();"
)
_IS_OURS = f"type = 'trigger' and name like '{JOURNAL}%'"
_FEWEST_IN_BULK = 250
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/|[(),]""", re.S)


def installed(query: Query) -> list[str]:
    """The names of our triggers on this connection."""
    return [name for (name,) in query(f"select name from sqlite_temp_master where {_IS_OURS}")]


def drop_triggers(query: Query) -> None:
    names = installed(query)
    with _in_bulk(query, len(names)) as is_bulk:
        if is_bulk:
            query(f"delete from sqlite_temp_master where {_IS_OURS}")
        for name in () if is_bulk else names:
            query(f"drop trigger if exists temp.{quote(name)}")
    query(f"drop table if exists temp.{_IN_THE_WAY}")


def create_triggers(query: Query, tables: Sequence[Table]) -> None:
    widest = max((len(table.key) for table in tables), default=0)
    keys = "".join(f", k{n}" for n in range(max(widest, 1)))
    query(f"create temp table {_IN_THE_WAY} (statement, source, cause, image{keys})")
    triggers = []
    for number, table in enumerate(tables):
        for moment, body in _bodies(query, table, number):
            # A new name each time: a trigger whose table was dropped elsewhere cannot be dropped.
            name = f"{JOURNAL}_{uuid4().hex}"
            action = f"{moment} on {table.quoted} when {PATH}() is not null begin {body} end"
            triggers.append((name, table.name, f"trigger {name} {action}"))
    with _in_bulk(query, len(triggers)) as is_bulk:
        for name, table_name, definition in triggers:
            row = ", ".join(map(text, ["trigger", name, table_name, "0", f"create {definition}"]))
            in_bulk = f"insert into sqlite_temp_master values ({row})"
            query(in_bulk if is_bulk else f"create temp {definition}")
    if not {name for name, _, _ in triggers} <= set(installed(query)):
        raise SetupError("SQLite has not taken the journal's triggers, so nothing can be recorded.")


@contextmanager
def _in_bulk(query: Query, count: int) -> Iterator[bool]:
    """Whether the block may write to the connection's temporary schema, which is then read anew.

    Each `create trigger` and `drop trigger` scans all the others: 6 seconds for 600 tables.
    """
    if count < _FEWEST_IN_BULK:
        yield False
        return
    query("savepoint triggers")
    query("pragma writable_schema = on")
    try:
        yield bool(query("pragma writable_schema")[0][0])  # a defensive build keeps it off
    finally:
        query("pragma writable_schema = reset")
        query("release triggers")


def _bodies(query: Query, table: Table, number: int) -> Iterator[tuple[str, str]]:
    """When each of the table's triggers fires, and what it does."""
    collisions = _collisions(query, table)
    parents = query(f"pragma {quote(table.schema)}.foreign_key_list({quote(table.name)})")
    has_cascades = any({*key[5:7]} - {"NO ACTION", "RESTRICT"} for key in parents)
    key = [quote(column) for column in table.key] or ["_rowid_"]
    slots = [f"k{n}" for n in range(len(key))]
    # A search index may know a row by its rowid, so an undo must give that back too.
    is_numbered = len(table.key) == 1 and table.types[table.key[0]].lower() == "integer"
    has_own_rowid = not is_numbered and has_rowid(query, table)
    stored = [*table.types, *["_rowid_"] * has_own_rowid]
    names = [*table.types, *[ROWID] * has_own_rowid]
    old, new = (image(stored, row) for row in ("old", "new"))
    record = (
        f"insert into {ENTRIES} (scope, table_schema, table_name, columns, written_at, old_row,"
        f" new_row) select {PATH}(), {text(table.schema)}, {text(table.name)},"
        f" {text(json.dumps(names))}, {NOW},"
    )

    def noted_is(row: str) -> str:
        pairs = zip(key, slots, strict=True)
        return " and ".join(f"{row}.{k} = {_IN_THE_WAY}.{slot}" for k, slot in pairs)

    def checks(*rows: str) -> str:
        nulls = " or ".join(f"{row}.{column} is null" for row in rows for column in key)
        refusal = not_recordable(f"a write to a row of {table.label!r} whose primary key is NULL")
        return f"{_FENCE} select raise(abort, {text(str(refusal))}) where {nulls};"

    own = f"source = {number}"
    forget_old = f"delete from {_IN_THE_WAY} where {own} and {noted_is('old')};"
    yield "after delete", f"{checks('old')} {record} {old}, null; {forget_old}"
    for event in ("insert", "update"):
        is_update = event == "update"
        cause = " || ',' || ".join(f"quote(old.{k})" for k in key) if is_update else "''"
        noted = f"{own} and cause = {cause}"
        itself = " and ".join(f"{k} = old.{k}" for k in key) if is_update else "0"
        found = " union ".join(
            f"select {STATEMENT}(), {number}, {cause}, {image(stored, quote(table.name))},"
            f" {', '.join(key)} from {table.quoted} where {collision} and not ({itself})"
            for collision in collisions
        )
        forget = f"delete from {_IN_THE_WAY} where {noted} or statement <> {STATEMENT}();"
        is_gone = f"not exists (select 1 from {table.quoted} as t where {noted_is('t')})"
        note = f"insert into {_IN_THE_WAY} (statement, source, cause, image, {', '.join(slots)})"
        replaced = f"from {_IN_THE_WAY} where {noted} and (({noted_is('new')}) or {is_gone});"
        guard = ""
        body = [checks("old", "new") if is_update else checks("new")]
        if is_update and has_cascades:
            # If that cascades to the row being updated, SQLite gives its triggers stale values.
            refusal = not_recordable(f"an UPDATE that replaces another row of {table.label!r}")
            refuse = f"select raise(abort, {text(str(refusal))})"
            is_midway = f"{noted} and statement = {STATEMENT}() and {is_gone}"
            guard = f"{refuse} from {_IN_THE_WAY} where {is_midway};"
            body.append(f"{refuse} {replaced}")
        yield f"before {event}", f"{guard} {forget} {note} {found};"
        body += [f"{record} image, null {replaced}", forget]
        body.append(f"{record} {old if is_update else 'null'}, {new};")
        if is_update and has_cascades:
            body.append(
                f"update {_IN_THE_WAY} set image = {new} where {own} and {noted_is('old')};"
            )
        yield f"after {event}", " ".join(body)


def _collisions(query: Query, table: Table) -> list[str]:
    """For each unique index, a condition for the rows that the new row could collide with."""
    schema = quote(table.schema)
    conditions = ["_rowid_ = new._rowid_"] * has_rowid(query, table)
    for _, name, is_unique, _, is_partial in query(
        f"pragma {schema}.index_list({quote(table.name)})"
    ):
        if not is_unique:
            continue
        parts = [row for row in query(f"pragma {schema}.index_xinfo({quote(name)})") if row[5]]
        terms = [quote(part[2] or "") for part in parts]
        rest = ""
        if is_partial or any(part[2] is None for part in parts):
            ((sql,),) = query(f"select sql from {schema}.sqlite_master where name = {text(name)}")
            terms, rest = _index_terms(sql)
        new_row = ", ".join(f"new.{quote(column)} as {quote(column)}" for column in table.types)
        tests = [
            f"({term}\n) collate {quote(collation)} = "
            + (f"new.{quote(column)}" if column else f"(select {term}\n from (select {new_row}))")
            for term, (_, _, column, _, collation, _) in zip(terms, parts, strict=True)
        ]
        conditions.append(" and ".join([*tests, *[f"({rest}\n)"] * is_partial]))
    return conditions


def _index_terms(sql: str) -> tuple[list[str], str]:
    """The expressions of a `create index` statement, and its `where` condition."""
    terms = []
    depth = 0
    start = 0
    for token in _TOKENS.finditer(sql):
        if token[0] in (",", ")") and depth == 1:
            terms.append(re.sub(r"\b(asc|desc)\s*$", "", sql[start : token.start()], flags=re.I))
        depth += (token[0] == "(") - (token[0] == ")")
        if (token[0] in ("(", ",") and depth == 1) or (token[0] == ")" and not depth):
            start = token.end()
        if terms and not depth:
            break
    return terms, re.sub(r"^.*?\bwhere\b", "", sql[start:], flags=re.I | re.S)
