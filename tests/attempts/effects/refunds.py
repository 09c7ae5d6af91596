"""200 refunds that each pay, mail and may write rows, by a faulty agent that is killed."""

import json
import random

import httpx
from langchain.agents import create_agent
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import RetryPolicy

from copilot_tools import Task, effect, effect_key, get_current_task, task_workers
from copilot_tools.testing import ScriptedModel, tool_call
from copilot_tools.verify import NewRecords
from tests.helpers import dying_at
from tests.journal.shop import Shop

ORDERS = range(1, 201)
FAULTS = ["wrong customer", "wrong amount", "paid twice", "wrong address", "no email", "raises"]
CONFIG = {"configurable": {"thread_id": "refunds"}}


def payment(order):
    return {"order": order, "customer": 1000 + order, "cents": 100 * order}


def email(order):
    return {"order": order, "to": f"customer-{order}@example.com"}


def fault(order, attempt):
    rng = random.Random(f"{order} {attempt}")
    return rng.choice(FAULTS) if rng.random() < 0.2 else None


def reply(messages):
    task = get_current_task()
    order = task["data"]
    mistake = fault(order, task["attempts"])
    paid = payment(order) | {"wrong customer": {"customer": 1}, "wrong amount": {"cents": 1}}.get(
        mistake, {}
    )
    mailed = email(order) | ({"to": "other@example.com"} if mistake == "wrong address" else {})
    calls = [tool_call("pay", **paid)] * (2 if mistake == "paid twice" else 1)
    calls += [] if mistake == "no email" else [tool_call("mail", **mailed)]
    if task["title"].endswith("in the shop"):
        row = order % len(ORDERS) + 1 if mistake == "wrong customer" else order
        calls.append(tool_call("refund", order=row, cents=paid["cents"]))
    script = [calls, tool_call("crash") if mistake == "raises" else "Done."]
    return script[sum(message.type == "ai" for message in messages)]


def crash() -> None:
    """Fail."""
    raise RuntimeError("The tool broke.")


def changes_for(order, has_rows):
    calls = {"<effects>": {"pay": [payment(order)], "mail": [email(order)]}}
    refund = NewRecords({"order_id": order, "amount": payment(order)["cents"]})
    rows = {"orders": {order: {"status": "refunded"}}, "refunds": refund}
    return calls | rows if has_rows else calls


def run(saver_url, shop_url, server, output, dies_at=None, kind=None):
    """Work the queue, and die at the `dies_at`-th point of this `kind`."""
    around = dying_at(dies_at, kind)
    client = httpx.Client(base_url=server, verify=False)
    post = around("request", client.post)

    @effect(idempotent=True)
    def pay(order: int, customer: int, cents: int) -> None:
        """Pay."""
        body = {"order": order, "customer": customer, "cents": cents}
        post("/pay", json=body, headers={"Idempotency-Key": effect_key()}).raise_for_status()

    @effect
    def mail(order: int, to: str) -> None:
        """Mail."""
        post("/mail", json={"order": order, "to": to}).raise_for_status()

    shop = shop_url and Shop(shop_url)
    if shop:  # before and after each commit, the journal's own too
        shop.engine.dialect.do_commit = around("commit", shop.engine.dialect.do_commit)

    def refund(order: int, cents: int) -> None:
        """Refund."""
        shop.write(f"update orders set status = 'refunded' where id = {order}")
        shop.write(f"insert into refunds (order_id, amount) values ({order}, {cents})")

    saver_class = PostgresSaver if saver_url.startswith("postgresql") else SqliteSaver
    with saver_class.from_conn_string(saver_url) as saver:
        saver.setup()
        if saver_class is SqliteSaver:
            saver.conn.execute("pragma synchronous = normal")  # enough for a process that dies
        saver.put = around("checkpoint", saver.put)
        saver.put_writes = around("result", saver.put_writes)
        workers = task_workers(
            create_agent(ScriptedModel(script=reply), [pay, mail, crash, refund]),
            world=shop and shop.journal,
            effects=[pay, mail],
            repeatable=[crash, refund],
            concurrency=4,
            retry_policy=RetryPolicy(initial_interval=0.001, max_attempts=8, retry_on=Exception),
            checkpointer=saver,
        )
        title = "Refund {} in the shop" if shop else "Refund {}"
        tasks = [Task(title.format(n), data=n, changes=changes_for(n, shop)) for n in ORDERS]
        job = {"tasks": tasks}
        state = workers.invoke(None if saver.get_tuple(CONFIG) else job, CONFIG)
    output.write_text(json.dumps(state["tasks"]))
