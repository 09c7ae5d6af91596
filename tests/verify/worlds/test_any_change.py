"""In a real graph, on each kind of world: any one change is reported, and nothing else is."""

import sqlite3
from collections import OrderedDict, deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from copilot_tools import TaskState, with_verification
from tests.helpers import chain

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)


def assert_only_the_change_is_reported(world, change):
    for work, passes in [(lambda: None, True), (change, False)]:
        graph = with_verification(
            chain(TaskState, lambda _, work=work: (work(), {})[1]), world=world
        )
        report = graph.invoke({"messages": []})["verification"]
        assert report["passed"] is passes, report["differences"]


class Cart(dict):
    pass


class Log(list):
    pass


class Secretive:
    def __getstate__(self):
        return {}


class Slotted:
    __slots__ = ("inner",)


@dataclass
class Record:
    inner: object


def attribute_of(kind):
    def wrap(inner):
        setattr(outer := kind(), "inner", inner)  # noqa: B010
        return outer

    return wrap


WRAPPERS = [
    lambda inner: {"key": inner, 7: None},
    lambda inner: [0, inner],
    lambda inner: (inner,),
    lambda inner: deque([inner]),
    lambda inner: OrderedDict(key=inner),
    lambda inner: Cart(key=inner),
    lambda inner: type("OnClass", (), {"_inner": [inner]})(),
    Record,
    *map(attribute_of, [Cart, Log, Secretive, Slotted]),
]
scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), texts, st.binary(max_size=2), st.dates()),
    *(st.datetimes(timezones=st.none() | st.timezones()), st.uuids(), st.timedeltas()),
)


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(WRAPPERS), max_size=4),
    st.lists(scalars, min_size=2, max_size=2, unique=True),
    st.sampled_from(["set", "add", "remove"]),
    st.booleans(),
)
def test_objects_and_functions(wrappers, values, how, through_a_function):
    world = core = {"value": values[0]}
    for wrap in wrappers:
        world = wrap(world)
    change = {
        "set": lambda: core.update(value=values[1]),
        "add": lambda: core.update(more=values[1]),
        "remove": core.clear,
    }[how]
    assert_only_the_change_is_reported((lambda: world) if through_a_function else world, change)


FILE_CHANGES = [
    lambda file: file.write_bytes(file.read_bytes() + b"\xff"),
    lambda file: file.write_bytes(file.read_bytes() + b"\r\n"),
    lambda file: file.unlink(),
    lambda file: file.rename(file.with_name("renamed")),
    lambda file: file.chmod(0o751),
    lambda file: file.parent.chmod(0o711),
    lambda file: file.with_name("new\udce9").touch(),
    lambda file: file.with_name("folder").mkdir(),
    lambda file: file.with_name("link").symlink_to(file),
    lambda file: (file.unlink(), file.mkdir()),
]
paths = st.lists(st.sampled_from(["a", ".b", "ü c"]), min_size=1, max_size=3).map("/".join)


@settings(max_examples=80)
@given(st.dictionaries(paths, st.binary(max_size=4), min_size=1), st.sampled_from(FILE_CHANGES))
def test_folders(files, change):
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            (file := Path(folder, f"{name}/file")).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        assert_only_the_change_is_reported(folder, lambda: change(file))


SQL_CHANGES = [
    "update t set v = coalesce(v, '') || ' ' where a = 0",
    "update t set v = case when v is null then '' end where a = 0",
    "update t set b = b + 1000 where a = 0",
    "delete from t where a = 0",
    "insert into t values (-1, 0, null)",
    "insert into bag select * from bag limit 1",
    "alter table t rename column v to w",
    "alter table unused drop column m",
    "drop table unused",
    "create table another (n int)",
    "create unique index one on t (a)",
    "create view seen as select a from t",
]
tables = st.tuples(
    st.sampled_from(["", ", primary key (a)", ", primary key (a, b)"]),
    st.lists(st.tuples(st.integers(0, 99), st.none() | texts), min_size=1, max_size=5),
)


def check_database(connection, world, mark, table, change):
    key, rows = table
    connection.execute(f"create table t (a int, b int, v text{key})")
    connection.execute("create table bag (n int)")
    connection.execute("insert into bag values (1), (1)")
    connection.execute("create table unused (n int, m int)")
    for index, row in enumerate(rows):
        connection.execute(f"insert into t values ({mark}, {mark}, {mark})", (index, *row))
    assert_only_the_change_is_reported(world, lambda: connection.execute(change))


@settings(max_examples=80)
@given(tables, st.sampled_from(SQL_CHANGES), st.booleans())
def test_sqlite(table, change, in_memory):
    with TemporaryDirectory() as folder:
        file = ":memory:" if in_memory else f"{folder}/a.db"
        with closing(sqlite3.connect(file, isolation_level=None, check_same_thread=False)) as db:
            db.execute("pragma synchronous = off")
            check_database(db, db if in_memory else file, "?", table, change)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(table=tables, change=st.sampled_from(SQL_CHANGES))
def test_postgres(postgres, table, change):
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("drop schema public cascade; create schema public")
        check_database(connection, postgres, "%s", table, change)
