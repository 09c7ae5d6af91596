"""A planner, two specialists and a verification, over a SQLite shop. Run: python -m graphs.team

The models are scripted. Pass any LangChain chat model to `build_graph` to use a real one.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, ToolCall
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from copilot_tools import (
    Outcome,
    Report,
    Task,
    TaskState,
    VerificationState,
    add_tasks,
    get_current_task,
    task_table,
    task_workers,
    verification_node,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import ScriptedModel, task_call, tool_call

from langchain.agents import create_agent  # isort: skip  # after the import that names the extra


class TeamState(TaskState, VerificationState):
    pass


def create_shop(path: Path, orders: int = 6) -> Path:
    """Every second order has been returned, and waits for a refund and a restock."""
    rows = [(f"A{n:02}", "paid" if n % 2 else "returned", "out") for n in range(1, orders + 1)]
    with closing(sqlite3.connect(path)) as shop, shop:
        shop.execute("create table orders (id text primary key, status text, goods text)")
        shop.executemany("insert into orders values (?, ?, ?)", rows)
    return path


def build_graph(model: BaseChatModel, shop: Path) -> CompiledStateGraph[Any, Any, Any, Any]:
    def update(statement: str, order: str, summary: str) -> Outcome:
        with closing(sqlite3.connect(shop)) as connection, connection:
            if connection.execute(statement, (order,)).rowcount:
                return Outcome("done", summary)
        return Outcome("failed", f"There is no order {order}.")

    @outcome_tool
    def restock(order: str) -> Outcome:
        """Put an order's goods back in stock."""
        return update("update orders set goods = 'in' where id = ?", order, f"Restocked {order}.")

    @outcome_tool
    def refund(order: str) -> Outcome:
        """Refund an order."""
        statement = "update orders set status = 'refunded' where id = ?"
        return update(statement, order, f"Refunded {order}.")

    def plan(state: TeamState) -> dict[str, Any]:
        """Code plans, because a model must not be the one to write its own checks."""
        with closing(sqlite3.connect(shop)) as connection:
            returned = connection.execute("select id from orders where status = 'returned'")
            tasks = [task for (order,) in returned for task in _tasks_for(order)]
        return add_tasks(state, tasks)

    specialists: StateGraph[Any, Any, Any, Any] = StateGraph(TaskState)
    for name, tool in {"warehouse": restock, "billing": refund}.items():
        specialists.add_node(name, create_agent(model, [tool], middleware=[TaskQueueMiddleware()]))
    specialists.add_conditional_edges(
        START, lambda state: get_current_task(state)["data"]["team"], ["warehouse", "billing"]
    )

    # With no expectation given, the shop must change as the tasks say, and in no other way.
    verify = verification_node(world=shop)
    builder = StateGraph(TeamState)
    builder.add_node("start", verify.start).add_node("plan", plan)
    builder.add_node("workers", task_workers(specialists.compile(), concurrency=4, world=shop))
    builder.add_node("verify", verify)
    builder.add_edge(START, "start").add_edge("start", "plan")
    builder.add_edge("plan", "workers").add_edge("workers", "verify")
    return builder.compile(name="team")


def _tasks_for(order: str) -> list[Task]:
    return [
        Task(
            f"Restock {order}",
            id=f"restock-{order}",
            data={"team": "warehouse"},
            changes={"orders": {order: {"goods": "in"}}},
        ),
        Task(
            f"Refund {order}",
            id=f"refund-{order}",
            depends_on=[f"restock-{order}"],
            data={"team": "billing"},
            changes={"orders": {order: {"status": "refunded"}}},
        ),
    ]


def scripted(delay: float = 0) -> ScriptedModel:
    """Specialists that do as their task says, except that one skips its work the first time."""

    def reply(messages: list[BaseMessage]) -> str | ToolCall:
        time.sleep(delay)
        request = next(message.text for message in messages if message.type == "human")
        action, order = request.split()[:2]
        work = [] if request == "Refund A04" else [tool_call(action.lower(), order=order)]
        script: list[str | ToolCall] = [*work, task_call("mark_done", note="Done."), "Done."]
        return script[sum(message.type == "ai" for message in messages)]

    return ScriptedModel(script=reply)


def main() -> None:
    with TemporaryDirectory() as folder:
        graph = build_graph(scripted(), create_shop(Path(folder, "shop.db")))
        state = graph.invoke({"messages": "Process the returns."})
    print(f"Scripted run\n{task_table(state)}\n\n{Report.from_dict(state['verification'])}")


if __name__ == "__main__":
    main()
