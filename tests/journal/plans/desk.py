"""A refund desk whose workers run SQL and call effects, as a list of steps says."""

from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import QueueControl, effect, get_current_task, task_workers
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow
from tests.helpers import agent
from tests.journal.shop import refund_statements

THREAD = {"configurable": {"thread_id": "night"}}
ANYTHING = [Allow("**")]


class Desk:
    """`runs` has the name of each worker that was started, and `sent` each call that went out."""

    def __init__(self, shop=None):
        self.shop = shop
        self.runs = []
        self.sent = []
        self.saver = InMemorySaver()

        @effect
        def pay(customer: int, cents: int, refund_id: int = 0, note: str = "") -> None:
            """Pay."""
            self.sent.append((customer, cents))

        self.pay = pay

    def worker(self, *steps, name="first"):
        """A step is SQL, or a function of the task's `data`."""

        def work(state):
            self.runs.append(name)
            for step in steps:
                self.shop.write(step) if isinstance(step, str) else step(get_current_task()["data"])
            return "Refunded."

        return work

    def refund(self, order):
        if self.shop:
            self.shop.write(*refund_statements(order))
        self.pay(order, 10)

    def agent(self, *orders, name="first"):
        """It refunds these orders, or else its task's."""

        def refund(order: int) -> str:
            """Refund."""
            self.refund(order)
            return "OK"

        def reply(messages):
            self.runs.append(name)
            own = orders or [get_current_task()["data"]]
            return (
                "Done."
                if messages[-1].type == "tool"
                else [tool_call("refund", order=n) for n in own]
            )

        return agent(reply, [refund], state=None)

    def graph(self, worker, **options):
        defaults = {
            "world": self.shop and self.shop.journal,
            "effects": [self.pay],
            "repeatable": True,
            "checkpointer": self.saver,
            "dry_run": "second_opinion" not in options,
        }
        if options.get("dry_run") is False and "second_opinion" not in options:
            defaults["rules"] = ANYTHING
        self.built = task_workers(worker, **defaults | options)
        return self.built

    @property
    def control(self):
        return QueueControl(self.built, THREAD)

    def start(self, *orders):
        tasks = [{"title": f"Refund {n}", "id": str(n), "data": n} for n in orders or [1]]
        return self.built.invoke({"tasks": tasks}, THREAD)

    def approve(self, *ids):
        self.control.approve(list(map(str, ids or [1])), by="ops")
        return self.built.invoke(None, THREAD)


def statuses(state):
    return [task["status"] for task in state["tasks"]]


def description(state):
    return state["__interrupt__"][0].value["action_requests"][0]["description"]
