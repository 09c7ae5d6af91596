"""A counter is only ever added to, so other writers are no conflict."""

import random
from decimal import Decimal

import pytest

from copilot_tools import SetupError, task_workers
from copilot_tools.journal import Journal, UndoConflict
from tests.journal.shop import SHOP, on_postgres

STOCK = """create table stock (id integer primary key, n integer, value numeric(12, 2), name text);
insert into stock values (1, 0, 0, 'tea'), (2, 0, 0, 'rice');"""
COUNTERS = ["stock.*.n", "stock.*.value"]


@pytest.fixture
def shop(make_shop):
    return make_shop(SHOP + STOCK, counters=COUNTERS)


def totals(shop):
    rows = shop.read("select n, value from stock order by id")
    return [(count, round(Decimal(value), 2)) for count, value in rows]


def test_an_undo_subtracts_whatever_others_have_added_in_between(shop):
    rng = random.Random(29)
    theirs = [[0, Decimal(0)], [0, Decimal(0)]]
    for number in range(25):
        ours = 0
        for _ in range(rng.randint(1, 6)):
            row, count, value = (
                rng.randint(1, 2),
                rng.randint(-3, 3),
                Decimal(rng.randint(-8, 8)) / 4,
            )
            add = f"update stock set n = n + {count}, value = value + {value} where id = {row}"
            if rng.random() < 0.5:
                shop.write(add, scope=str(number))
                ours += count
            else:
                shop.elsewhere(add)
                theirs[row - 1] = [theirs[row - 1][0] + count, theirs[row - 1][1] + value]
        changes = [c for c in shop.journal.changes(str(number)) if c.path[2] == "n"]
        assert sum(change.after - change.before for change in changes) == ours
        shop.journal.undo(str(number))
        assert totals(shop) == list(map(tuple, theirs))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("update stock set n = n + 1, name = 'a'", "update stock set name = 'b'"),
        ("update stock set n = n + 1", "update stock set n = null"),
        ("insert into stock (id, n) values (3, 1)", "update stock set n = n + 1"),
    ],
)
def test_what_is_no_addition_is_still_a_conflict(shop, ours, theirs):
    shop.write(ours, scope="a")
    shop.elsewhere(theirs)
    with pytest.raises(UndoConflict):
        shop.journal.undo("a")


def test_an_undo_keeps_to_a_constraint_on_the_counter(make_shop):
    table = "create table stock (id integer primary key, n integer check (n >= 0));"
    shop = make_shop(f"{table} insert into stock values (1, 0)", counters=["stock.*.n"])
    shop.write("update stock set n = n + 5", scope="a")
    shop.elsewhere("update stock set n = n - 3")
    with pytest.raises(UndoConflict, match="cannot be put back"):
        shop.journal.undo("a")
    assert shop.read("select n from stock") == [(2,)]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("stock.*.quantity", "names no column"),
        ("stock.n", "names no column"),
        ("stock.1.n", "names no column"),
        ("stock.*.name", "its type is"),
        ("stock.*.id", "it is a key"),
    ],
)
def test_a_pattern_that_names_no_counter_is_refused_before_any_work(shop, pattern, words):
    journal = Journal(shop.engine, counters=[pattern])
    with pytest.raises(SetupError, match=words):
        task_workers(pytest.fail, world=journal).invoke({"tasks": ["Work"]})
    with pytest.raises(SetupError, match=words), journal.scope("a"):
        pytest.fail("The block ran.")


@on_postgres
def test_a_float_cannot_be_subtracted_exactly(make_shop):
    shop = make_shop("create table t (id int primary key, x float8)", counters=["t.*.x"])
    with pytest.raises(SetupError, match="double precision"):
        shop.write("select 1", scope="a")
