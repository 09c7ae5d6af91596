"""A shop's database with a journal, and the refunds that are made in it."""

import pytest
from sqlalchemy import NullPool, create_engine, event, make_url, text

from copilot_tools import Task, get_current_task
from copilot_tools.journal import Journal
from copilot_tools.verify import NewRecords, SqlWorld
from tests.servers import execute

SHOP = """
create table orders (
  id integer primary key, status text, refunded integer default 0, views integer default 0,
  note text);
create table refunds (id SERIAL, order_id integer references orders, amount integer);
insert into orders (id, status) values (1, 'paid'), (2, 'paid'), (3, 'paid'), (4, 'paid');
"""

BEHIND_A_PROXY = "pooled"
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
without_atomic = pytest.mark.parametrize("atomic", [False], ids=["undone"], indirect=True)


def engine_for(url, foreign_keys=True, **options):
    if BEHIND_A_PROXY in url:  # which cannot keep a prepared statement
        options["connect_args"] = {"prepare_threshold": None}
    engine = create_engine(url, **options)
    if foreign_keys and engine.dialect.name == "sqlite":
        event.listen(engine, "connect", lambda c, _: c.execute("pragma foreign_keys = on"))
    return engine


class Shop:
    def __init__(self, url, script="", exclude=(), counters=(), installs=True, **options):
        self.url, self.is_sqlite = url, url.startswith("sqlite")
        self.address = make_url(url).database if self.is_sqlite else url.replace("+psycopg", "")
        serial = "integer primary key" if self.is_sqlite else "serial primary key"
        if script:
            self.elsewhere(script.replace("SERIAL", serial))
        self.engine = engine_for(url, **options)
        self.other_engine = engine_for(url, poolclass=NullPool)
        """Another program's."""
        self.journal = Journal(self.engine, exclude=exclude, counters=counters)
        if installs:
            self.journal.install()

    def elsewhere(self, script):
        """Write as another program does."""
        execute(self.address, script)

    def write(self, *statements, scope=None):
        """Write as a tool does, in one transaction."""
        if scope:
            with self.journal.scope(scope):
                return self.write(*statements)
        with self.engine.begin() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        return None

    def read(self, query):
        with self.engine.connect() as connection:
            return [tuple(row) for row in connection.execute(text(query))]

    def snapshot(self):
        return SqlWorld(self.address).snapshot()

    def seen(self, scope):
        return {(change.op, *change.path) for change in self.journal.changes(scope)}

    def refund(self, order, amount=10):
        self.write(*refund_statements(order, amount))

    def refunds(self):
        """The orders in `refunds`, once it is sure that `orders` agrees."""
        paid = self.read("select order_id, sum(amount) from refunds group by 1 order by 1")
        assert paid == self.read("select id, refunded from orders where refunded <> 0 order by 1")
        assert len(paid) == len(self.read("select id from orders where status = 'refunded'"))
        return [order for (order,) in self.read("select order_id from refunds order by 1")]


def refund_statements(order, amount=10):
    """These are not idempotent, and use no key."""
    return [
        f"update orders set status = 'refunded', refunded = refunded + {amount} where id = {order}",
        f"insert into refunds (order_id, amount) values ({order}, {amount})",
    ]


def refund_task(order, **options):
    changes = {
        "orders": {order: {"status": "refunded", "refunded": 10}},
        "refunds": NewRecords({"order_id": order, "amount": 10}),
    }
    return Task(f"Refund {order}", data=order, changes=changes, **options)


def order_and_attempt(state):
    task = get_current_task(state)
    return task["data"], task["attempts"]


def outcomes(state):
    return [(task["status"], task["attempts"]) for task in state["tasks"]]
