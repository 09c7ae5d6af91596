import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy

from copilot_tools import SetupError, verify_state
from copilot_tools.verify import NewRecords, SqlWorld, as_world
from tests.helpers import changes_seen, found
from tests.servers import SCHEMA, execute


def test_every_kind_of_database_change_is_seen(database):
    world = as_world(database)
    start = world.snapshot()
    execute(
        database,
        """update "li""nes" set item = 'ale'; insert into log values ('a'); drop table old;
        create table new (x text); update orders set total = 20.01 where id = 1""",
    )
    changes = {"orders": {1: {"total": Decimal("20.01")}}}
    assert set(found(verify_state(start=start, final=world.snapshot(), changes=changes))) == {
        ("side_effect", path)
        for path in [('li"nes', (1, 1), "item"), ("log", 2), ("old",), ("new",)]
    }


def test_a_table_with_no_key_has_no_order(database):
    world = as_world(database)
    start = world.snapshot()
    execute(database, "delete from log; insert into log values ('c'), ('b'), ('a')")
    changes = {"log": NewRecords({"event": "c"})}
    assert verify_state(start=start, final=world.snapshot(), changes=changes).passed


def test_a_database_copy_is_isolated(database):
    world = as_world(database)
    start = world.snapshot()
    with world.copy() as copy:
        assert copy.snapshot() == start
        execute(copy.target, "delete from orders")
        assert copy.snapshot()["orders"] == {}
    assert world.snapshot() == start


def test_postgres_is_copied_while_in_use_and_other_schemas_are_read(postgres):
    execute(postgres, SCHEMA + "create schema s; create table s.t (a inet, b jsonb, c int4range);")
    execute(postgres, "insert into s.t values ('127.0.0.1', '{\"k\": true}', '[1,3)')")
    with psycopg.connect(postgres), as_world(postgres).copy() as copy:
        assert copy.snapshot()["s.t"] == [{"a": "127.0.0.1", "b": {"k": True}, "c": "[1, 3)"}]
    with pytest.raises(psycopg.OperationalError, match="does not exist"):
        psycopg.connect(copy.target)


def test_a_snapshot_is_one_consistent_read(database):
    if not isinstance(database, str):
        execute(database, "pragma journal_mode = wal")
    stop = threading.Event()

    def write():
        for n in range(2000):
            if stop.is_set():
                return
            both = f"insert into log values ('x'); insert into old values ({n})"
            execute(database, f"begin; {both}; commit")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        snapshots = [as_world(database).snapshot() for _ in range(25)]
    finally:
        stop.set()
        writer.join()
    assert {len(s["log"]) - len(s["old"]) for s in snapshots} == {2}


def test_each_way_to_name_a_sqlite_database(tmp_path):
    file = tmp_path / "shop.db"
    execute(file, SCHEMA)
    memory = sqlite3.connect(":memory:")
    memory.executescript(SCHEMA)
    url = f"sqlite:///{file}"
    for target in (str(file), url, sqlalchemy.create_engine(url), sqlite3.connect(file), memory):
        with as_world(target).copy() as copy:
            assert copy.snapshot() == as_world(target).snapshot() == as_world(file).snapshot()
    assert "log" not in SqlWorld(file, exclude=["log"]).snapshot()
    with pytest.raises(FileNotFoundError, match="typo"):
        as_world(tmp_path / "typo.db")


@pytest.mark.parametrize(
    "change",
    [
        "alter table old add column note text",
        "create index by_total on orders (total)",
        "create view paid as select id from orders",
    ],
)
def test_a_schema_change_is_seen_unless_it_is_ignored(database, change):
    world = as_world(database)
    start = world.snapshot()
    assert [path[0] for path in changes_seen(world, lambda: execute(database, change))] == [
        "<schema>"
    ]
    assert verify_state(
        start=start, final=world.snapshot(), ignore={"<schema>": "migrating"}
    ).passed


def test_a_column_that_shows_in_the_rows_is_judged_there(database):
    change = lambda: execute(database, "alter table orders add column note text")  # noqa: E731
    changes = {"orders": {1: {"note": None}, 2: {"note": None}}}
    assert changes_seen(as_world(database), change, changes=changes) == []


@pytest.mark.parametrize("file", ["books.db", ":memory:"])
def test_attached_databases_are_read_also_from_another_thread(tmp_path, monkeypatch, file):
    monkeypatch.chdir(tmp_path)
    with closing(sqlite3.connect("shop.db", check_same_thread=file != ":memory:")) as shop:
        shop.execute("attach ? as books", (file,))
        shop.executescript("create table books.paid (n); insert into paid values (5)")
        world = as_world(shop)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(world.snapshot).result() == {"books.paid": [{"n": 5}]}
        assert SqlWorld(shop, exclude=["books.*"]).snapshot() == {}
        with pytest.raises(ValueError, match="attached"), world.copy():
            pass


def test_text_that_is_not_utf_8_is_compared_by_its_bytes(tmp_path):
    execute(
        file := tmp_path / "a.db",
        "create table t (id primary key, v); insert into t values (1, cast(x'e9ff' as text))",
    )
    change = lambda: execute(file, "update t set v = cast(x'e9fe' as text)")  # noqa: E731
    assert changes_seen(as_world(file), lambda: None) == []
    assert changes_seen(as_world(file), change) == [("t", 1, "v")]


def test_an_unknown_virtual_table_is_refused_by_name_until_it_is_excluded(tmp_path):
    row = "('table', 'v', 'v', 0, 'create virtual table v using vectors(x)')"
    execute(
        file := tmp_path / "a.db",
        f"pragma writable_schema = on; insert into sqlite_master values {row}",
    )
    with pytest.raises(SetupError, match=r"no such module: vectors.*exclude=\['v'\]"):
        as_world(file).snapshot()
    assert SqlWorld(file, exclude=["v"]).snapshot() == {}


def test_shadow_tables_are_left_out_but_a_users_own_content_table_is_not(tmp_path):
    execute(
        file := tmp_path / "a.db",
        """create virtual table a using fts5(x); create virtual table b using fts4(x);
        create virtual table c using rtree(id, x, y); create table d_content (x);
        create virtual table d using fts5(x, content='d_content')""",
    )
    assert list(as_world(file).snapshot()) == ["a", "b", "c", "d", "d_content"]


def test_an_engine_in_memory_is_read_only_where_it_is_the_same_database():
    private = as_world(sqlalchemy.create_engine("sqlite://"))
    options = {"poolclass": sqlalchemy.StaticPool, "connect_args": {"check_same_thread": False}}
    shared = as_world(sqlalchemy.create_engine("sqlite://", **options))
    for world in (private, shared):
        with world.target.begin() as connection:
            connection.exec_driver_sql("create table t (n)")
    with ThreadPoolExecutor(1) as pool:
        assert private.snapshot() == pool.submit(shared.snapshot).result() == {"t": []}
        assert "empty database in memory" in str(pool.submit(private.snapshot).exception())


@pytest.mark.parametrize("url", ["sqlite:///{}?timeout=30", "sqlite:///file:{}?mode=ro&uri=true"])
def test_a_sqlite_url_with_options(tmp_path, url):
    execute(tmp_path / "a.db", "create table t (n)")
    assert as_world(url.format(tmp_path / "a.db")).snapshot() == {"t": []}


@pytest.mark.parametrize(
    ("script", "cause", "exclude"),
    [
        ("alter table log enable row level security", "'log': row-level security", "log"),
        ("revoke select on log from public", "'log': permission denied", "log"),
        ("create schema s; create table s.t (n int)", "'s.t': permission denied", "s.*"),
    ],
)
def test_what_a_postgres_role_cannot_read_in_full_is_refused_by_name(
    postgres, script, cause, exclude
):
    role = f"clerk_{postgres[-8:]}"
    execute(
        postgres,
        f"""{SCHEMA} create role {role} login;
        grant select on all tables in schema public to public; {script}""",
    )
    url = postgres.replace("postgres@", f"{role}@")
    with pytest.raises(SetupError, match=cause):
        as_world(url).snapshot()
    assert len(SqlWorld(url, exclude=[exclude]).snapshot()["orders"]) == 2
    assert len(as_world(postgres).snapshot()["log"]) == 2


def test_each_postgres_row_is_read_once(postgres):
    execute(
        postgres,
        """create schema app; create table app.t (id int primary key);
        create table public.t (n int);
        create table sales (id int primary key) partition by range (id);
        create table low partition of sales for values from (0) to (10);
        create table "100%" (n int); create table child () inherits ("100%");
        insert into sales values (1); insert into child values (2); insert into app.t values (3)""",
    )
    engine = sqlalchemy.create_engine(
        postgres.replace("://", "+psycopg://"),
        connect_args={"options": "-c search_path=app,public"},
    )
    assert as_world(engine).snapshot() == {
        "t": {3: {"id": 3}},
        "public.t": [],
        "public.sales": {1: {"id": 1}},
        "public.100%": [],
        "public.child": [{"n": 2}],
    }

    def move():
        with engine.begin() as connection:
            connection.exec_driver_sql("set search_path = public")

    assert changes_seen(as_world(engine), move) == []
    engine.dispose()


def test_postgres_values_that_python_lacks(postgres):
    execute(
        postgres,
        """create table t (id int primary key, a timestamptz, b date[], c tsrange, d jsonb);
        insert into t values (1, 'infinity', '{-infinity,2024-01-02}',
        '[2024-01-01,infinity)', '1.000000000000000001')""",
    )
    world = as_world(postgres)
    row = world.snapshot()["t"][1]
    assert (row["a"], row["b"]) == ("infinity", ["-infinity", date(2024, 1, 2)])
    change = lambda: execute(postgres, "update t set a = '-infinity', d = '1.000000000000000002'")  # noqa: E731
    assert changes_seen(world, change) == [("t", 1, "a"), ("t", 1, "d")]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ("", "update f set rowid = 2"),
        (
            ", content=''",
            "insert into f (f, rowid, x) values ('delete', 1, 'a'); insert into f values ('b')",
        ),
        ("", "pragma user_version = 7"),
    ],
)
def test_changes_that_a_full_text_tables_rows_do_not_show(tmp_path, options, change):
    execute(
        file := tmp_path / "a.db",
        f"create virtual table f using fts5(x{options}); insert into f values ('a')",
    )
    assert changes_seen(as_world(file), lambda: execute(file, change)) != []


def test_a_snapshot_does_not_roll_back_a_shared_connection():
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.StaticPool)
    with engine.connect() as connection:
        connection.exec_driver_sql("create table t (n)")
        connection.exec_driver_sql("insert into t values (1)")
        as_world(engine).snapshot()
        connection.commit()
    assert as_world(engine).snapshot() == {"t": [{"n": 1}]}


MORE = """
create sequence numbers;
create view totals as select total from orders;
create table events (id integer) partition by range (id);
create table early partition of events for values from (0) to (10);
"""
FEE = "create or replace function fee() returns int language sql as 'select {}'"


@pytest.mark.parametrize(
    ("statement", "place"),
    [
        (FEE.format(0), "<functions>"),
        ("drop function fee", "<functions>"),
        ("alter function fee security definer", "<functions>"),
        ("revoke execute on function fee from public", "<functions>"),
        ("create procedure tidy() language sql as 'delete from log'", "<functions>"),
        ("grant select on orders to public", "orders"),
        ("grant update (total) on orders to public", "orders"),
        ("alter table orders owner to pg_monitor", "orders"),
        ("grant create on schema public to public", "<grants>"),
        ("revoke usage on schema public from public", "<grants>"),
        ("grant usage on sequence numbers to public", "<grants>"),
        ("grant select on pg_authid to public", "<grants>"),
        ("grant execute on function pg_read_file(text) to public", "<grants>"),
        ("grant all on early to public", "<grants>"),
        ("alter view totals set (security_barrier)", "totals"),
        ("alter function plpgsql_validator security definer", "<functions>"),
        ("alter default privileges grant select on tables to public", "<grants>"),
    ],
)
def test_functions_and_grants_belong_to_the_schema(postgres, statement, place):
    execute(postgres, f"{SCHEMA} {MORE} {FEE.format(5)}")
    world = SqlWorld(postgres)
    same = f"{FEE.format(5)}; grant select on orders to public; revoke select on orders from public"
    assert changes_seen(world, lambda: execute(postgres, same)) == []
    seen = changes_seen(world, lambda: execute(postgres, statement))
    assert {path[:2] for path in seen} == {("<schema>", place)}
