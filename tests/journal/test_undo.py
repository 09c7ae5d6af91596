"""Undo takes back a scope's own writes, or changes nothing."""

import pytest

from copilot_tools.journal import UndoConflict
from tests.journal.shop import SHOP, on_postgres, on_sqlite


def trigger(name, moment, table, *statements):
    """The same trigger for each kind of database, as arguments of `make_shop`."""
    body = "".join(f"{statement};" for statement in statements)
    return {
        "sqlite": f"create trigger {name} {moment} on {table} begin {body} end;",
        "postgres": f"""create function {name}() returns trigger language plpgsql as
            $$ begin {body} return coalesce(new, old); end $$; create trigger {name} {moment}
            on {table} for each row execute function {name}();""",
    }


def joined(*triggers):
    return {kind: "".join(each[kind] for each in triggers) for kind in ("sqlite", "postgres")}


def assert_conflict(shop, words, *paths):
    before, seen = shop.snapshot(), shop.seen("a")
    with pytest.raises(UndoConflict, match=words) as caught:
        shop.journal.undo("a")
    assert shop.snapshot() == before and shop.seen("a") == seen
    assert set(paths) <= set(caught.value.paths) and "secret" not in str(caught.value)


def test_others_writes_to_the_same_rows_are_kept(shop):
    with shop.journal.scope("a"):
        shop.refund(1)
        shop.elsewhere("update orders set views = 5")
        shop.refund(1)
    shop.elsewhere("update orders set note = 'theirs'")
    shop.journal.undo("a")
    shop.journal.undo("a")
    assert shop.refunds() == [] and shop.journal.changes("a") == []
    assert shop.read("select distinct status, views, note from orders") == [("paid", 5, "theirs")]


@pytest.mark.parametrize(
    ("theirs", "words", "path"),
    [
        ("update orders set status = 'secret' where id = 1", "changed", ("orders", 1, "status")),
        ("update orders set note = 'secret' where id = 9", "changed", ("orders", 9, "note")),
        ("delete from orders where id = 9", "deleted", ("orders", 9)),
        ("insert into orders (id, note) values (4, 'secret')", "inserted again", ("orders", 4)),
        ("insert into refunds values (7, 9, 1)", r"refers to orders\[9\]", ("refunds", 7)),
    ],
)
def test_a_conflict_names_the_rows_and_changes_nothing(shop, theirs, words, path):
    with shop.journal.scope("a"):
        shop.refund(1)
        shop.write("insert into orders (id) values (9)", "delete from orders where id = 4")
    shop.elsewhere(theirs)
    assert_conflict(shop, words, path)


def test_a_value_that_was_changed_between_two_of_our_writes_is_a_conflict(shop):
    add = "update orders set views = views + 1 where id = 1"
    shop.write(add, scope="a")
    shop.elsewhere(add)
    shop.write(add, scope="a")
    assert_conflict(shop, "changed", ("orders", 1, "views"))


@pytest.mark.parametrize("foreign_keys", [True, False])
@pytest.mark.parametrize("action", ["on delete cascade", "on delete set null"])
def test_undo_never_cascades_to_the_rows_of_others(make_shop, action, foreign_keys):
    script = SHOP.replace("references orders", f"references orders {action}")
    shop = make_shop(script, foreign_keys=foreign_keys)
    shop.write("insert into orders (id) values (9)", scope="a")
    shop.elsewhere("insert into refunds values (7, 9, 1)")
    assert_conflict(shop, "refers", ("refunds", 7))


@pytest.mark.parametrize(
    "theirs", ["delete from orders where id = 1", "insert into refunds values (8, 2, 10)"]
)
def test_a_row_that_can_no_longer_come_back_is_a_conflict(make_shop, theirs):
    shop = make_shop(SHOP + "create unique index once on refunds (amount);")
    shop.elsewhere("insert into refunds values (7, 1, 10)")
    shop.write("delete from refunds", "update orders set note = 'a' where id = 3", scope="a")
    shop.elsewhere(theirs)
    assert_conflict(shop, "(?i)foreign key|unique")


def test_swapped_unique_values_and_cycles_are_undone(make_shop):
    shop = make_shop("""
        create table t (id integer primary key, code text unique, next integer references t);
        insert into t values (1, 'a', null), (2, 'b', null);""")
    before = shop.snapshot()
    swap = [f"update t set code = '{c}' where id = {n}" for n, c in [(1, "x"), (2, "a"), (1, "b")]]
    cycle = [
        "insert into t values (3, 'c', null), (4, 'd', 3)",
        "update t set next = 4 where id = 3",
    ]
    shop.write(*swap, *cycle, scope="a")
    shop.journal.undo("a")
    assert shop.snapshot() == before


ADD = "update orders set refunded = refunded {0} {1}.amount where id = {1}.order_id".format
AUDIT = trigger("audit", "after update", "orders", "insert into log (what) values (new.status)")


@pytest.mark.parametrize("has_inverse", [True, False])
def test_what_the_users_triggers_did_is_undone_once(make_shop, has_inverse):
    triggers = [AUDIT, trigger("plus", "after insert", "refunds", ADD("+", "new"))]
    triggers += [trigger("minus", "after delete", "refunds", ADD("-", "old"))] * has_inverse
    shop = make_shop(SHOP + "create table log (id SERIAL, what text);", **joined(*triggers))
    shop.write("insert into refunds (order_id, amount) values (2, 5)")
    before = shop.snapshot()
    shop.write("insert into refunds (order_id, amount) values (1, 10), (2, 1)", scope="a")
    assert {("update", "orders", 1, "refunded"), ("insert", "log", 2)} <= shop.seen("a")
    shop.journal.undo("a")
    assert shop.snapshot() == before


@pytest.mark.parametrize("busy", [False, True])
def test_a_value_that_a_trigger_stamps_on_each_write_moves_on(make_shop, busy):
    shop = make_shop(
        SHOP + "alter table orders add version integer default 0; alter table orders add at text;",
        sqlite="""create trigger stamp after update on orders begin update orders
            set version = old.version + 1, at = current_timestamp where id = new.id; end""",
        postgres=trigger(
            "stamp",
            "before update",
            "orders",
            "new.version = old.version + 1; new.at = current_date",
        )["postgres"],
    )
    with shop.journal.scope("a"):
        shop.refund(1)
    if busy:
        shop.elsewhere("update orders set views = 1 where id = 1")
    shop.journal.undo("a")
    assert shop.refunds() == []
    assert shop.read("select version, views from orders where id = 1") == [(2 + busy, busy)]


@pytest.mark.parametrize(
    ("in_sqlite", "in_postgres"),
    [
        ("select raise(abort, 'final')", "raise 'final'"),
        ("select raise(rollback, 'final')", "new.status = old.status"),
        ("select raise(ignore)", "return null"),
    ],
)
def test_a_trigger_that_forbids_the_undo_is_obeyed(make_shop, in_sqlite, in_postgres):
    shop = make_shop(
        sqlite=f"""create trigger final before update on orders when old.status = 'refunded'
            begin {in_sqlite}; end""",
        postgres=trigger(
            "final",
            "before update",
            "orders",
            f"if old.status = 'refunded' then {in_postgres}; end if",
        )["postgres"],
    )
    with shop.journal.scope("a"):
        shop.refund(1)
    assert_conflict(shop, "cannot be put back", ("orders", 1))


@pytest.mark.parametrize("theirs", [False, True])
def test_a_value_that_a_trigger_sets_only_sometimes_is_a_value_like_any_other(make_shop, theirs):
    shop = make_shop(
        SHOP + "update orders set note = 'ours';",
        sqlite="""create trigger clear after update on orders when new.status <> old.status
            begin update orders set note = date('now') where id = new.id; end""",
        postgres=trigger(
            "clear",
            "before update",
            "orders",
            "if new.status <> old.status then new.note = current_date; end if",
        )["postgres"],
    )
    before = shop.snapshot()
    shop.write("update orders set status = 'sent' where id = 1", scope="a")
    if theirs:
        shop.elsewhere("update orders set note = 'secret' where id = 1")
        assert_conflict(shop, "changed", ("orders", 1, "note"))
    else:
        shop.journal.undo("a")
        assert shop.snapshot() == before


@on_postgres
def test_a_value_that_a_trigger_alters_on_the_way_in_cannot_be_put_back(make_shop):
    body = "if new.status <> old.status then new.status = md5(new.status); end if"
    shop = make_shop(**trigger("hash", "before update", "orders", body))
    shop.write("update orders set status = 'sent' where id = 1", scope="a")
    assert_conflict(shop, "cannot be put back", ("orders", 1))


@pytest.mark.parametrize(
    "write", ["delete from people", "insert into people values (3, 4), (4, 3)"]
)
def test_rows_that_refer_to_each_other_come_and_go(make_shop, write):
    shop = make_shop("""
        create table people (id integer primary key, spouse integer references people);
        insert into people values (1, 2), (2, 1);""")
    before = shop.snapshot()
    shop.write(write, scope="a")
    shop.journal.undo("a")
    assert shop.snapshot() == before


def test_a_table_with_no_key_loses_only_our_rows(make_shop):
    shop = make_shop("create table log (what text); insert into log values ('a');")
    shop.write("insert into log values ('a'), ('a'), ('b')", scope="a")
    shop.elsewhere("insert into log values ('a'); update log set what = 'c' where what = 'b'")
    assert_conflict(shop, "log has a row that was changed", ("log",))
    shop.elsewhere("update log set what = 'b' where what = 'c'")
    shop.journal.undo("a")
    assert shop.read("select * from log") == [("a",), ("a",)]


@on_sqlite
def test_a_search_index_that_triggers_keep_follows_the_undo(make_shop):
    shop = make_shop(
        sqlite="""create virtual table search using fts5(note);
        create trigger add_it after insert on orders begin
          insert into search (rowid, note) values (new.id, new.note); end;
        create trigger drop_it after delete on orders begin
          delete from search where rowid = old.id; end;"""
    )
    shop.write("insert into orders (id, note) values (9, 'tea')", scope="a")
    shop.journal.undo("a")
    assert shop.read("select * from search('tea')") == []
