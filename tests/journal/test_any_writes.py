"""Whatever is written, the journal agrees with two snapshots, and undo restores the first."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from sqlalchemy.exc import DBAPIError

from copilot_tools import task_workers
from copilot_tools.journal import Refused
from copilot_tools.testing import tool_call
from copilot_tools.verify import ABSENT
from tests.helpers import agent, by_turn
from tests.journal.shop import on_sqlite

SCHEMA = """
create table customers (
  id integer primary key, email text unique, boss integer references customers
    on delete set null on update cascade,
  photo BLOB, credit numeric(12, 4), weight double precision, seen TIME);
create table "or""ders %s :x" (
  id integer primary key, customer integer references customers on delete cascade on update cascade,
  doc json, data JSONB, note text, twice integer generated always as (id * 2) stored);
create table lines (
  "order" integer references "or""ders %s :x" on delete cascade on update cascade, n integer,
  item text, primary key ("order", n));
create table tags (name text primary key, customer integer references customers);
create table log (event text, size integer, doc json);
insert into customers (id, email, boss) values (1, 'a', null), (2, 'b', 1), (3, null, 2);
insert into "or""ders %s :x" (id, customer, note) values (1, 1, ''), (2, 2, null), (3, 2, 'x');
insert into lines values (1, 1, 'tea'), (1, 2, null), (2, 1, 'rice');
insert into log values ('a', 1, null), ('a', 1, null), (null, null, '{}');
"""
ORDERS = '"or""ders %s :x"'
IDS = ["1", "2", "3", "4", "5", "-1"]
TEXT = ["null", "''", "'a'", "'b'", "'NULL'", "'é\n\"(x,\\y)'' 😀'", "' '", "'%s :a ? $1'", "'1'"]
JSON = [
    "null",
    "'null'",
    """'{"b": 1,  "a": [1.10, "\\u00e9"]}'""",
    "'[]'",
    "'0.1234567890123456789'",
]
REALS = ["null", "0.1", "1e-300", "1.7976931348623157e308", "0.30000000000000004", "5", "-0.5"]
TIMES = ["null", "'2024-02-29 23:59:59.999999+05:30'", "'1969-12-31 00:00:00+00'", "'infinity'"]


def columns(is_sqlite):
    blobs = ["x''", "x'00ff2c'", "'text'", "7"] if is_sqlite else ["''", "'\\x00ff2c'"]
    text = [*TEXT, *["cast(x'610062ff' as text)", "x'61'"] * is_sqlite]
    maybe = [*IDS, "null"]
    return {
        "customers": {
            "id": IDS,
            "email": text,
            "boss": maybe,
            "photo": [*blobs, "null"],
            "credit": ["null", "19.99", "0", "-0.0001"],
            "weight": REALS,
            "seen": TIMES,
        },
        ORDERS: {"id": IDS, "customer": maybe, "doc": JSON, "data": JSON, "note": text},
        "lines": {'"order"': IDS, "n": IDS[:3], "item": text},
        "tags": {"name": TEXT[1:], "customer": maybe},
        "log": {"size": maybe, "event": text, "doc": JSON},
    }


def statement(rng, is_sqlite):
    table, values = rng.choice(list(columns(is_sqlite).items()))
    first = next(iter(values))
    where = f"where {first} {rng.choice(['=', '=', '>'])} {rng.choice(values[first])}"
    clause = rng.choice(["", "or replace", "or replace", "or ignore"]) if is_sqlite else ""
    kind = rng.random()
    if kind < 0.4:
        row = ", ".join(map(rng.choice, values.values()))
        upsert = f"on conflict (id) do update set note = {rng.choice(TEXT)}"
        tail = upsert if table == ORDERS and rng.random() < 0.5 else ""
        return f"insert {clause} into {table} ({', '.join(values)}) values ({row}) {tail}"
    if kind < 0.85:
        some = rng.sample(list(values), rng.randint(1, 2))
        pairs = ", ".join(f"{column} = {rng.choice(values[column])}" for column in some)
        return f"update {clause} {table} set {pairs} {where}"
    return f"delete from {table} {where}"


def write_at_random(shop, rng, transactions=4):
    for _ in range(rng.randint(1, transactions)):
        with shop.engine.connect() as connection:
            connection.execution_options(no_parameters=True)
            for _ in range(rng.randint(1, 6)):
                with suppress(DBAPIError, Refused), connection.begin_nested() as savepoint:
                    connection.exec_driver_sql(statement(rng, shop.is_sqlite))
                    if rng.random() < 0.1:
                        savepoint.rollback()
            (connection.commit if rng.random() < 0.9 else connection.rollback)()


def between(before, after):
    """The changes from one snapshot to another, worked out with none of the library's code."""
    for table in before:
        old, new = before[table], after[table]
        if isinstance(old, list):
            old, new = (Counter(map(repr, rows)) for rows in (old, new))
            yield from (("delete", table, row) for row in (old - new).elements())
            yield from (("insert", table, row) for row in (new - old).elements())
            continue
        yield from (("delete", (table, k), old[k], ABSENT) for k in old.keys() - new.keys())
        yield from (("insert", (table, k), ABSENT, new[k]) for k in new.keys() - old.keys())
        for key in old.keys() & new.keys():
            for column in (c for c in old[key] if old[key][c] != new[key][c]):
                yield "update", (table, key, column), old[key][column], new[key][column]


def recorded(changes, nulls_alike):
    for c in changes:
        if (c.before, c.after) in ((None, "null"), ("null", None)) and c.path[2] in nulls_alike:
            continue  # a snapshot of PostgreSQL does not tell SQL's NULL from JSON's
        row = c.before if c.after is ABSENT else c.after
        yield (c.op, "log", repr(row)) if c.path[0] == "log" else (c.op, c.path, c.before, c.after)


def stored_form(shop):
    """Stricter than a snapshot, which does not tell JSON's null from SQL's, or 1.0 from 1.00."""
    if shop.is_sqlite:
        return {t: sorted(map(repr, rows.values() if isinstance(rows, dict) else rows))
                for t, rows in shop.snapshot().items()}  # fmt: skip
    tables = (table.replace(":", "\\:") for table in columns(False))
    return [sorted(shop.read(f"select t::text from {table} t")) for table in tables]


def in_a_scope(shop, rng, seed):
    with shop.journal.scope(f"seed {seed}"):
        write_at_random(shop, rng)
    return f"seed {seed}"


def in_an_attempt(shop, rng, seed, atomic=True):
    """An agent writes in three calls, and pauses after the second."""
    before = stored_form(shop)

    def write() -> None:
        """Write."""
        write_at_random(shop, rng, transactions=2)

    def ask() -> None:
        """Ask."""
        interrupt("Go on?")

    script = by_turn(*map(tool_call, ["write", "write", "ask", "write"]), "Done.")
    options = {"check": lambda _: True, "max_attempts": 1, "checkpointer": InMemorySaver()}
    graph = task_workers(agent(script, [write, ask]), world=shop.journal, atomic=atomic, **options)
    thread = {"configurable": {"thread_id": str(seed)}}
    assert graph.invoke({"tasks": [f"Seed {seed}"]}, thread)["__interrupt__"], seed
    assert not atomic or stored_form(shop) == before, seed
    (task,) = graph.invoke(Command(resume="yes"), thread)["tasks"]
    assert task["status"] == "done", (seed, task["result"])
    return task["idempotency_key"]


def check_seeds(shop, seeds, write=in_a_scope):
    kinds = Counter()
    nulls_alike = () if shop.is_sqlite else ("doc", "data")
    for seed in seeds:
        rng = random.Random(seed)
        write_at_random(shop, rng)  # outside any scope, so that each seed starts somewhere new
        before, exact = shop.snapshot(), stored_form(shop)
        scope = write(shop, rng, seed)
        changes = shop.journal.changes(scope)
        wanted = sorted(map(repr, between(before, shop.snapshot())))
        assert sorted(map(repr, recorded(changes, nulls_alike))) == wanted, seed
        shop.journal.undo(scope)
        assert stored_form(shop) == exact and not shop.journal.changes(scope), seed
        kinds.update((change.op, change.path[0]) for change in changes)
    return kinds


def schema(url):
    if "sqlite" in url:
        return SCHEMA.replace("JSONB", "text").replace("TIME", "timestamp")
    return SCHEMA.replace("BLOB", "bytea").replace("TIME", "timestamptz")


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 1000])
def test_changes_are_those_of_two_snapshots_and_undo_restores_the_first(make_shop, url, first):
    kinds = check_seeds(make_shop(schema(url)), range(first, first + 100))
    assert len(kinds) >= 13  # of the 14 that there are


@pytest.mark.slow
@on_sqlite
def test_the_same_holds_for_tables_without_rowids_and_unusual_indexes(make_shop, url):
    script = (
        schema(url).replace("n));", "n)) without rowid;")
        + f"""
    create unique index by_size on {ORDERS} (lower(note) desc, coalesce(customer, 0));
    create unique index partly on tags (customer) where name > 'a';
    create unique index by_case on lines (item collate nocase);
    """
    )
    assert len(check_seeds(make_shop(script), range(150))) >= 13


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite", "postgres", "postgres behind a proxy"], indirect=True)
def test_the_same_holds_for_an_attempt_that_pauses(make_shop, url, atomic):
    write = partial(in_an_attempt, atomic=atomic)
    assert len(check_seeds(make_shop(schema(url)), range(40), write)) >= 12
