"""Short ways to run atomic attempts on a shop."""

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import task_workers
from copilot_tools.testing import ScriptedModel
from copilot_tools.verify import Allow
from tests.helpers import by_turn
from tests.journal.shop import refund_task

ADD = "update stock set n = n + 1"
COUNTER = [Allow("stock.*.n"), Allow("orders"), Allow("refunds")]
THREAD = {"configurable": {"thread_id": "job"}}
STOCK = "create table stock (id integer primary key, n integer); insert into stock values (1, 0);"


def workers(shop, worker, **options):
    options = {"checkpointer": InMemorySaver(), **options}
    return task_workers(worker, world=shop.journal, **options)


def work(shop, worker, *tasks, **options):
    return workers(shop, worker, **options).invoke(
        {"tasks": list(tasks) or [refund_task(1)]}, THREAD
    )


def accepted(shop, worker, **options):
    """Run a worker whose writes all pass, and fail the test unless its task is done."""
    (task,) = work(shop, worker, "Work", check=lambda _: True, **options)["tasks"]
    assert task["status"] == "done", task["result"]
    return task


def clerk(tools, *replies):
    return create_agent(ScriptedModel(script=by_turn(*replies, "Done.")), tools)


def seen_elsewhere(shop, query):
    """What another program reads now."""
    with shop.other_engine.connect() as connection:
        return [tuple(row) for row in connection.exec_driver_sql(query)]


def stock(shop):
    return shop.read("select n from stock")[0][0]
