"""A night's tickets in a dry run. Each function is run in a process of its own."""

from contextlib import contextmanager

from langgraph.checkpoint.postgres import PostgresSaver

from copilot_tools import QueueControl, Task, effect, effect_key, get_current_task, task_workers
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, AtMost, Only
from tests.helpers import agent, dying_at
from tests.journal.plans.desk import THREAD
from tests.journal.shop import Shop

TICKETS = range(1, 201)
APPROVED = range(1, 151)
REJECTED = range(151, 161)
STALE = [3, 40, 77, 111, 150]


def append(file, line):
    with file.open("a") as opened:
        opened.write(f"{line}\n")


@contextmanager
def desk(url, folder, dies_at=None, kind=None):
    """It dies at the `dies_at`-th point of this `kind`. Calls and model calls are put in files."""
    around = dying_at(dies_at, kind)
    shop = Shop(url, installs=False)
    shop.engine.dialect.do_commit = around("commit", shop.engine.dialect.do_commit)

    @effect(idempotent=True)
    def pay(order: int, refund_id: int) -> None:
        """Pay."""
        around("request", append)(folder / "payments", f"{order} {refund_id} {effect_key()}")

    def refund(order: int) -> str:
        """Refund an order."""
        shop.refund(order)
        pay(order, shop.read(f"select id from refunds where order_id = {order}")[0][0])
        return "Refunded."

    def reply(messages):
        order = get_current_task()["data"]
        append(folder / "model calls", order)
        return "Done." if messages[-1].type == "tool" else tool_call("refund", order=order)

    def limits(task):
        order = task["data"]
        own = [Only("orders.*", where={"id": order}), Only(pay, where={"order": order})]
        return [Allow("orders.*"), Allow("refunds.*"), Allow(pay), AtMost(1, pay), *own]

    with PostgresSaver.from_conn_string(shop.address) as saver:
        saver.setup()
        saver.put = around("checkpoint", saver.put)
        yield task_workers(
            agent(reply, [refund], state=None),
            world=shop.journal,
            effects=[pay],
            rules=limits,
            repeatable=[refund],
            dry_run=True,
            concurrency=4,
            checkpointer=saver,
        )
    shop.engine.dispose()


def plan(url, folder):
    with desk(url, folder) as graph:
        graph.invoke({"tasks": [Task(f"Refund {n}", id=str(n), data=n) for n in TICKETS]}, THREAD)


def decide(url, folder):
    with desk(url, folder) as graph:
        control = QueueControl(graph, THREAD)
        control.approve(map(str, APPROVED), by="ops")
        control.reject(map(str, REJECTED), by="audit", reason="Too late.")


def apply(url, folder, *death):
    with desk(url, folder, *death) as graph:
        graph.invoke(None, THREAD)
