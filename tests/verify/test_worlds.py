import os
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import psycopg
import pytest
import sqlalchemy

from copilot_tools import verify_state
from copilot_tools.verify import NewRecords, SqlWorld, as_world
from tests.helpers import found

SCHEMA = """
create table orders (id integer primary key, total numeric);
create table "li""nes" (order_id integer, n integer, item text, primary key (order_id, n));
create table log (event text);
create table old (id integer primary key);
insert into orders values (1, 19.99), (2, 0);
insert into "li""nes" values (1, 1, 'tea');
insert into log values ('a'), ('b');
"""


def execute(target, script):
    if str(target).startswith("postgresql"):
        with psycopg.connect(target) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(target)) as connection:
            connection.executescript(script)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    sqlite = request.param == "sqlite"
    target = tmp_path / "a shop?.db" if sqlite else request.getfixturevalue("postgres")
    execute(target, SCHEMA)
    return target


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


def test_an_object_snapshot_and_copy_never_alias_it():
    orders = {"A": {"tags": ["x"]}}
    world = as_world(orders)
    start = world.snapshot()
    with world.copy() as copy:
        copy.target["A"]["tags"].append("copy")
    orders["A"]["tags"].append("live")
    assert (start["A"]["tags"], orders["A"]["tags"]) == (["x"], ["x", "live"])
    with pytest.raises(TypeError, match="cannot be copied"):
        as_world(lambda: orders).copy()


def test_a_folder(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "sub").mkdir(parents=True)
    outside.mkdir()
    for name, content in {"sub/a.txt": b"one", "b.bin": b"\xff", "gone": b""}.items():
        (root / name).write_bytes(content)
    (root / "link").symlink_to(outside)
    os.mkfifo(root / "pipe")
    world = as_world(root)
    start = world.snapshot()
    for path in (root / "sub/a.txt", root / "new", root / "run.log", outside / "unseen"):
        path.write_text("two")
    (root / "b.bin").write_bytes(b"\xfe")
    (root / "gone").unlink()
    report = verify_state(
        start=start, final=world.snapshot(), changes={"sub/a.txt": "two"}, ignore={"*.log": "noise"}
    )
    assert {path for _, path in found(report)} == {("b.bin", "sha256"), ("gone",), ("new",)}


def test_a_folder_copy_cannot_write_through_a_link(tmp_path):
    (tmp_path / "a").write_text("one")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with as_world(tmp_path).copy() as copy:
        (copy.target / "link").write_text("two")
        assert copy.snapshot()["a"] == "two"
    assert (tmp_path / "a").read_text() == "one"
    (tmp_path / "out").symlink_to(tmp_path.parent)
    with pytest.raises(ValueError, match="leads out"), as_world(tmp_path).copy():
        pass


def test_data_outside_the_declared_fields_is_seen():
    @dataclass
    class Shop:
        shared = {"A": 1}  # noqa: RUF012

        def __post_init__(self):
            self.own = {"B": 1}

    assert as_world(Shop()).snapshot() == {"shared": {"A": 1}, "own": {"B": 1}}
