"""An attempt reads only the tables that it touches, and still follows every change to them."""

import psycopg
import pytest
from sqlalchemy import event

from copilot_tools import Refused, SetupError, Task, task_workers
from copilot_tools.journal.catalog import Catalog
from copilot_tools.verify import Allow, Forbid
from tests.journal.shop import (
    on_postgres,
    order_and_attempt,
    outcomes,
    refund_statements,
    refund_task,
)

RULES = [Allow("orders.*"), Allow("refunds.*", ops="insert"), Forbid("*", ops="delete")]


def refunds(shop, orders, **options):
    graph = task_workers(
        lambda state: shop.refund(order_and_attempt(state)[0]), world=shop.journal, **options
    )
    return graph.invoke({"tasks": [refund_task(order) for order in orders]})


def tables_read(monkeypatch):
    """The names of the tables whose definitions are read from now on."""
    read = set()
    add = Catalog._add

    def note(catalog, tables):
        read.update(name for _, name in tables)
        add(catalog, tables)

    monkeypatch.setattr(Catalog, "_add", note)
    return read


def test_later_tasks_read_only_the_tables_that_they_touch(make_shop, atomic, monkeypatch):
    unused = "create table unused (id integer primary key);"
    shop = make_shop(sqlite=unused, postgres=unused)
    refunds(shop, [1], rules=RULES, atomic=atomic)
    read = tables_read(monkeypatch)
    state = refunds(shop, [2, 3, 4], rules=RULES, atomic=atomic, concurrency=2)
    assert outcomes(state) == [("done", 0)] * 3
    assert read == {"orders", "refunds"}


def test_an_undo_reads_only_its_own_tables_and_those_that_refer_to_them(make_shop, monkeypatch):
    others = "create table a (id integer primary key); create table b (a integer references a);"
    shop = make_shop(sqlite=others, postgres=others)
    shop.write("insert into orders (id) values (9)", scope="new")
    read = tables_read(monkeypatch)
    shop.journal.undo("new")
    assert read == {"orders", "refunds"} and shop.read("select id from orders where id = 9") == []


@on_postgres
def test_a_checked_task_takes_few_round_trips(shop, monkeypatch):
    refunds(shop, [1])
    sent = []
    execute = psycopg.Cursor.execute

    def note(cursor, query, *args, **options):
        sent.append(query)
        return execute(cursor, query, *args, **options)

    monkeypatch.setattr(psycopg.Cursor, "execute", note)
    assert outcomes(refunds(shop, [2])) == [("done", 0)]
    assert len(sent) <= 18


def test_a_column_that_is_added_between_two_tasks_is_checked(shop):
    refunds(shop, [1])
    shop.elsewhere("alter table orders add column coupon text")
    coupon = "update orders set coupon = 'FREE' where id = 2"
    graph = task_workers(lambda _: shop.write(*refund_statements(2), coupon), world=shop.journal)
    (task,) = graph.invoke({"tasks": [refund_task(2)]})["tasks"]
    assert task["status"] == "failed" and "coupon" in task["result"]


def test_a_rule_whose_column_is_renamed_between_two_tasks_is_refused(shop):
    rules = [Forbid("orders.*.note")]
    assert outcomes(refunds(shop, [1], rules=rules)) == [("done", 0)]
    shop.elsewhere("alter table orders rename column note to remark")
    with pytest.raises(SetupError, match="'note' is no column"):
        refunds(shop, [2], rules=rules)


def test_a_counter_whose_column_is_renamed_between_two_tasks_is_refused(make_shop):
    shop = make_shop(counters=["orders.*.views"])
    assert outcomes(refunds(shop, [1])) == [("done", 0)]
    shop.elsewhere("alter table orders rename column views to visits")
    with pytest.raises(SetupError, match="names no column"):
        refunds(shop, [2])


@on_postgres
def test_tables_are_found_by_labels_with_dots_and_braces(make_shop):
    shop = make_shop(
        'create schema "a.b"; create table "a.b"."c.{d}" (id integer primary key, n integer);'
        'create table "c.{d}" (id integer primary key, m integer);'
        'insert into "a.b"."c.{d}" values (1, 0);'
    )
    graph = task_workers(lambda _: shop.write('update "a.b"."c.{d}" set n = 1'), world=shop.journal)
    task = Task("Count", changes={"a.b.c.{d}": {1: {"n": 1}}})
    assert outcomes(graph.invoke({"tasks": [task]})) == [("done", 0)]


@on_postgres
def test_a_check_leaves_the_tools_settings_as_they_were(shop):
    event.listen(shop.engine, "checkout", lambda c, *_: c.execute("set statement_timeout = '7s'"))
    seen = []

    def worker(_):
        shop.refund(1)
        shop.journal.changes("anything")
        seen.extend(shop.read("show statement_timeout"))

    state = task_workers(worker, world=shop.journal).invoke({"tasks": [refund_task(1)]})
    assert outcomes(state) == [("done", 0)] and seen == [("7s",)]


@on_postgres
def test_commits_are_guarded_in_a_database_with_a_large_catalog(make_shop):
    views = "".join(f"create view v{n} as select 1;" for n in range(1100))
    function = "create function grow() returns void language sql as 'create table made (n int)';"
    shop = make_shop(postgres=views + function, exclude=["audit"])
    assert shop.read("select pg_relation_size('pg_class') > 256 * 1024") == [(True,)]
    shop.elsewhere("create table audit (n integer); create table later (n integer)")
    shop.engine.dispose()  # the counters of the connection that installed it would show DDL
    shop.write("insert into audit values (1)", *refund_statements(1), scope="a")
    assert shop.refunds() == [1]
    with pytest.raises(Refused, match="'later', which has no trigger"):
        shop.write("insert into later values (1)", scope="b")
    with pytest.raises(Refused, match="DDL"):
        shop.write("select grow()", scope="c")
    shop.elsewhere("alter table orders disable trigger all")
    with pytest.raises(Refused, match="'orders', which has no trigger"):
        shop.write(*refund_statements(2), scope="d")
    assert shop.refunds() == [1] and shop.read("select * from later") == []
