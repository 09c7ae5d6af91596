"""What the journal cannot record is refused by name. It never passes unseen."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import StaticPool, create_engine, make_url, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from copilot_tools import (
    SetupError,
    Task,
    get_current_task,
    make_task_tool,
    task_workers,
    verification_node,
    verify_state,
    with_verification,
)
from copilot_tools.journal import Journal, Refused, UndoConflict
from copilot_tools.verify import SqlWorld
from tests.helpers import agent
from tests.journal.shop import SHOP, Shop, on_postgres, on_sqlite, outcomes, refund_task

NOTE = "update orders set note = 'a' where id = 1"


def assert_refused(shop, statements, name):
    before = shop.snapshot()
    with pytest.raises(Refused, match=name):
        shop.write(*statements, scope="a")
    shop.write("update orders set note = note")  # on the same pooled connection
    assert verify_state(start=before, final=shop.snapshot()) and not shop.journal.changes("a")


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("create table t (n integer)", "CREATE"),
        ("create table if not exists t (n integer)", "CREATE|DDL"),
        ("-- tidy up\n/* ; */ DROP table refunds", "DROP"),
        ("alter table orders add column x integer", "ALTER"),
        ("create index i on orders (note)", "CREATE"),
    ],
)
def test_ddl_is_refused(shop, statement, name):
    assert_refused(shop, [NOTE, statement], name)


def test_harmless_statements_that_look_like_ddl_pass(shop):
    shop.write(
        "create table if not exists orders (id integer)",
        "create temp table scratch (n integer)",
        "insert into scratch values (1)",
        "update orders set note = '; drop table orders; commit' where id = 1",
        scope="a",
    )
    assert shop.seen("a") == {("update", "orders", 1, "note")}


@on_postgres
def test_a_temporary_table_that_goes_with_the_commit_is_allowed(shop):
    shop.write("create temp table t on commit drop as select 1", NOTE, scope="a")
    assert shop.seen("a") == {("update", "orders", 1, "note")}


def test_the_journals_own_tables_are_out_of_reach(shop):
    table = "copilot_tools_journal_entries" if shop.is_sqlite else "copilot_tools_journal.entries"
    assert_refused(shop, [NOTE, f"delete from {table}"], "journal's own")


@on_postgres
@pytest.mark.parametrize(
    ("statements", "name"),
    [
        (["truncate refunds"], "TRUNCATE"),
        (["select 1; truncate refunds"], "TRUNCATE"),
        (["select run('truncate refunds')"], "TRUNCATE on 'refunds"),
        (["select run('alter table orders add x text')"], "DDL"),
        (["select run('drop table refunds')"], "DDL"),
        (["savepoint s", "select run('alter table orders drop note')", "release s"], "DDL"),
        (["savepoint s", "select run('truncate refunds')", "release s"], "TRUNCATE"),
        (["select run('alter table refunds disable trigger copilot_tools_journal')"], "DDL"),
        (["select run('create type t as enum ()')"], "DDL"),
        (["select * into copied from orders"], "DDL"),
        (["do $$ begin null; end $$"], "DO"),
        (["commit", NOTE], "COMMIT"),
        (["select lo_from_bytea(0, 'a')"], "pg_largeobject"),
    ],
)
def test_what_postgres_hides_from_triggers_is_refused(make_shop, statements, name):
    run = "create function run(s text) returns void language plpgsql as 'begin execute s; end';"
    assert_refused(make_shop(postgres=run), [NOTE, *statements], name)


@on_postgres
@pytest.mark.parametrize("end", ["connection", "session"])
def test_a_refused_commit_does_not_stay_on_the_connection(shop, end):
    shop.elsewhere("create table later (id integer primary key)")
    with shop.engine.connect() if end == "connection" else Session(shop.engine) as user:
        with shop.journal.scope("a"), pytest.raises(Refused, match=r"'later'.*install"):
            user.execute(text("insert into later values (1)"))
            user.commit()
        user.rollback()
        user.execute(text(NOTE))
        user.commit()
    assert shop.read("select * from later") == []


def test_a_commit_that_fails_does_not_stay_on_the_connection(make_shop):
    shop = make_shop(
        SHOP.replace("references orders", "references orders deferrable initially deferred")
    )
    with shop.journal.scope("a"), pytest.raises(IntegrityError), shop.engine.connect() as user:
        user.execute(text("insert into refunds values (1, 9, 1)"))
        user.commit()
    shop.write("insert into orders (id) values (9)")
    assert shop.read("select * from refunds") == []


@on_postgres
def test_a_commit_behind_the_engines_back_does_not_hide_what_follows(shop):
    with pytest.raises(Refused, match="restarted"), shop.journal.scope("a"):  # noqa: SIM117
        with shop.engine.begin() as connection:
            connection.connection.commit()
            connection.execute(text(NOTE))
    assert shop.read("select count(note) from orders") == [(0,)]


@on_postgres
def test_a_disabled_trigger_is_noticed_and_replica_mode_hides_nothing(shop):
    shop.write("set local session_replication_role = replica", NOTE, scope="b")
    assert shop.seen("b")
    shop.elsewhere("alter table orders disable trigger all")
    assert_refused(shop, ["update orders set note = 'b'"], "'orders'")


def test_autocommit_is_recorded_or_refused(shop):
    engine = shop.engine.execution_options(isolation_level="AUTOCOMMIT")
    with shop.journal.scope("a"), engine.connect() as connection:
        if shop.is_sqlite:
            connection.execute(text(NOTE))
        else:
            with pytest.raises(Refused, match="AUTOCOMMIT"):
                connection.execute(text(NOTE))
    assert len(shop.seen("a")) == shop.read("select count(note) from orders")[0][0]
    Journal(engine).undo("a")
    assert shop.read("select count(note) from orders") == [(0,)]


def test_tables_and_columns_that_are_added_later(shop):
    shop.write(NOTE, scope="first")
    shop.elsewhere("create table later (id integer primary key); alter table orders add x text")
    if not shop.is_sqlite:
        assert_refused(shop, ["insert into later values (1)"], "later")
        shop.journal.install()
    shop.write("insert into later values (1)", "update orders set x = 'a' where id = 1", scope="a")
    assert shop.seen("a") == {("insert", "later", 1), ("update", "orders", 1, "x")}
    shop.journal.undo("first")
    assert shop.read("select note, x from orders where id = 1") == [(None, "a")]


@pytest.mark.parametrize("how", ["write", "elsewhere"])
def test_migrations_and_other_writers_are_not_hindered(shop, how):
    shop.write(NOTE, scope="a")
    getattr(shop, how)("alter table orders drop column note")
    shop.write("update orders set views = 1")
    getattr(shop, how)("drop table refunds")
    getattr(shop, how)("create table refunds (n integer primary key)")
    shop.journal.install()
    shop.write("insert into refunds values (1)", scope="b")
    assert shop.seen("b") == {("insert", "refunds", 1)}
    with pytest.raises(UndoConflict, match="'orders', or a column of it, was dropped"):
        shop.journal.undo("a")


@on_sqlite
def test_a_table_that_is_added_during_a_transaction_is_not_missed(shop):
    with pytest.raises(Refused, match="schema changed"), shop.journal.scope("a"):  # noqa: SIM117
        with shop.engine.begin() as connection:
            connection.exec_driver_sql("begin")
            shop.elsewhere("create table later (id integer primary key)")
            connection.exec_driver_sql("insert into later values (1)")
    assert shop.read("select * from later") == []


@on_sqlite
@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("insert into search values ('a')", "virtual"),
        ("with x as (select 1) delete from 'search'", "virtual"),
        ("insert into codes values (null)", "NULL"),
        ("pragma user_version = 3", "USER_VERSION"),
        ("attach ':memory:' as other", "ATTACH"),
    ],
)
def test_what_sqlite_hides_from_triggers_is_refused(make_shop, statement, name):
    more = "create virtual table search using fts5(body); create table codes (c text primary key);"
    assert_refused(make_shop(sqlite=more), [statement], name)


@on_sqlite
def test_rows_that_replace_removes_are_seen_also_beside_the_users_triggers(make_shop):
    shop = make_shop("""
        create table t (id integer primary key, code text unique on conflict replace, n);
        create table latest (id integer primary key, code);
        create trigger keep after insert on t begin
          insert or replace into latest values (1, new.code); end;
        insert into t values (-1, 'z', 0), (1, 'a', 0), (2, 'b', 0);""")
    before = shop.snapshot()
    shop.write("replace into t values (1, 'b', 5)", "insert into t (code) values ('c')", scope="a")
    updates = {("update", "t", *path) for path in [(1, "code"), (1, "n"), (2, "code"), (2, "n")]}
    assert shop.seen("a") == updates | {("update", "latest", 1, "code")}
    shop.journal.undo("a")
    assert shop.snapshot() == before


def test_an_excluded_table_is_left_alone_and_cannot_be_named(make_shop):
    shop = make_shop(exclude=["refunds"])
    with shop.journal.scope("a"):
        shop.refund(1)
    assert {path[1] for path in shop.seen("a")} == {"orders"}
    with pytest.raises(SetupError, match="'refunds', which the journal does not record"):
        task_workers(print, world=shop.journal).invoke({"tasks": [refund_task(2)]})


def schema_text(shop):
    if shop.is_sqlite:
        return shop.read("select * from sqlite_master")
    dump = subprocess.check_output(["pg_dump", "-s", shop.address], text=True)
    return [line for line in dump.splitlines() if not line.startswith("\\")]


def test_install_is_quiet_and_repeatable_and_uninstall_leaves_nothing(shop, capfd):
    shop.journal.uninstall()
    before, snapshot, sql = schema_text(shop), shop.snapshot(), shop.journal.install_sql()
    assert schema_text(shop) == before
    with pytest.raises(SetupError, match=r"journal\.install"):
        shop.write(NOTE, scope="a")
    shop.elsewhere(sql)  # as an administrator would
    assert shop.journal.install_sql() == "" and schema_text(shop) != before
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: shop.journal.install(), range(4)))
    assert verify_state(start=snapshot, final=SqlWorld(shop.engine).snapshot())
    with shop.engine.connect(), shop.engine.connect():
        shop.write(NOTE, scope="a")
    assert shop.seen("a")
    shop.journal.uninstall()
    shop.journal.uninstall()
    for _ in range(4):
        shop.write(NOTE)
    assert schema_text(shop) == before and capfd.readouterr() == ("", "")


def test_a_newer_journal_is_refused(shop):
    about = "copilot_tools_journal" + ("" if shop.is_sqlite else ".about")
    shop.elsewhere(f"update {about} set version = 2")
    with pytest.raises(ValueError, match="has version 2"):
        shop.journal.install()


def test_a_version_1_journal_still_opens(url):
    """The fixture has a scope, and a task that broke off after its writes."""
    folder = Path(__file__).parents[1] / "fixtures/journal_1"
    kind = "sqlite" if "sqlite" in url else "postgres"
    shop = Shop(url, (folder / f"{kind}.sql").read_text(encoding="utf-8"))
    config = {"configurable": {"thread_id": "stored"}}
    assert shop.seen("import") == {("insert", "orders", 9), ("update", "orders", 4, "note")}
    shop.journal.undo("import")
    assert shop.read("select id, note from orders where id > 3") == [(4, None)]
    workers = task_workers(lambda _: shop.refund(1), world=shop.journal, repeatable=True)
    state = workers.invoke({"tasks": [refund_task(1, id="one")]}, config)
    assert outcomes(state) == [("done", 0)] and shop.refunds() == [1]
    shop.engine.dispose()


def test_pruning_takes_whole_scopes_and_spares_unfinished_tasks(shop):
    keys = []

    def crash(state):
        keys.append(get_current_task(state)["idempotency_key"])
        shop.refund(2)
        raise ConnectionError

    shop.write(NOTE, scope="old")
    shop.write("update orders set note = 'b' where id = 3", scope="both")
    with pytest.raises(ConnectionError):
        workers = task_workers(crash, world=shop.journal, atomic=False, stop_on=(ConnectionError,))
        workers.invoke({"tasks": [refund_task(2)]})
    entries = "copilot_tools_journal" + ("_entries" if shop.is_sqlite else ".entries")
    shop.elsewhere(f"update {entries} set written_at = written_at - 7200")
    shop.write("update orders set note = 'b' where id = 4", scope="both")
    assert shop.journal.prune(timedelta(hours=1)) == 1
    assert not shop.seen("old") and len(shop.seen("both")) == 2
    time.sleep(0.01)
    assert shop.journal.prune(timedelta(0)) == 2
    shop.journal.undo(keys[0])
    time.sleep(0.01)
    assert shop.journal.prune(timedelta(0)) == 2


@on_postgres
def test_a_role_with_the_documented_grants_can_use_it(shop):
    role = f"app_{make_url(shop.url).database}"
    page = (Path(__file__).parents[2] / "docs/reference/journal.md").read_text(encoding="utf-8")
    grants = page.partition("```sql\n")[2].partition("```")[0].replace(" app;", f" {role};")
    shop.elsewhere(f"""create role {role} login; {grants}
        grant all on all tables in schema public to {role};
        grant all on all sequences in schema public to {role}""")
    app = Shop(shop.url.replace("//postgres@", f"//{role}@"))
    state = task_workers(lambda _: app.refund(2), repeatable=True, world=app.journal).invoke(
        {"tasks": [refund_task(1)]}
    )
    assert outcomes(state) == [("failed", 3)] and shop.refunds() == []
    app.engine.dispose()


@pytest.mark.parametrize("url", ["postgres behind a proxy"], indirect=True)
def test_a_transaction_pooling_proxy_mixes_nothing_up(shop):
    def work(n):
        shop.write(f"insert into orders (id) values ({n})", scope=str(n) if n % 2 else None)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(10, 90)))
    assert all(shop.seen(str(n)) == {("insert", "orders", n)} for n in range(11, 90, 2))
    assert shop.read("select count(*) from copilot_tools_journal.entries") == [(40,)]
    workers = task_workers(
        lambda _: shop.refund(1), repeatable=True, concurrency=4, world=shop.journal
    )
    assert outcomes(workers.invoke({"tasks": [refund_task(2)]})) == [("failed", 3)]
    assert shop.refunds() == []


def test_mistakes_in_the_set_up_raise_early():
    journal = Journal(create_engine("sqlite://", poolclass=StaticPool))
    for build, words in [
        (lambda: make_task_tool(world=journal), "TaskQueueMiddleware"),
        (lambda: verification_node(world=journal), "with_verification"),
        (lambda: with_verification(agent([]), world={}, on_failure="undo"), "needs world=Journal"),
        (lambda: task_workers(print, world=journal, concurrency=2), "StaticPool"),
        (lambda: task_workers(print, world=journal).invoke({"tasks": [Task("a")]}), "install"),
    ]:
        with pytest.raises(SetupError, match=words):
            build()
    with pytest.raises(TypeError, match="create_engine"):
        Journal("sqlite:///shop.db")


@on_postgres
@pytest.mark.parametrize("action", ["truncate refunds", "insert into later values (1)"])
def test_what_a_deferred_trigger_does_is_refused_like_the_tools_own_writes(shop, action):
    shop.refund(1)
    shop.elsewhere(f"""create table later (n integer);
        create function late() returns trigger language plpgsql
          as 'begin {action}; return null; end';
        create constraint trigger late after update on orders deferrable initially deferred
          for each row execute function late()""")
    with pytest.raises(Refused):
        shop.write(NOTE, scope="a")
    assert shop.refunds() == [1] and shop.read("select * from later") == []


@on_postgres
def test_replica_mode_is_refused_once_a_bulk_load_has_reset_the_trigger(shop):
    shop.elsewhere(
        "alter table orders disable trigger user; alter table orders enable trigger user"
    )
    with pytest.raises(Refused, match="has no trigger"):
        shop.write("set local session_replication_role = replica", NOTE, scope="a")
    shop.journal.install()
    shop.write("set local session_replication_role = replica", NOTE, scope="b")
    assert len(shop.seen("b")) == 1
