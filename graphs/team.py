"""A planner, two specialists and a verification, over a SQLite shop with a journal.

Run it with `python -m graphs.team`. It needs the extras `agents` and `sql`.

The models are scripted. Pass any LangChain chat model to `build_graph` to use a real one.
"""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, ToolCall
from langchain_core.tools import ToolException
from langgraph.graph import START, StateGraph
from langgraph.graph.state import CompiledStateGraph

from copilot_tools import (
    Outcome,
    Report,
    Task,
    TaskState,
    VerificationState,
    planning_tool,
    task_table,
    task_workers,
    with_verification,
)
from copilot_tools.journal import Journal
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import ScriptedModel, tool_call

# These come after the imports that name the extras.
from langchain.agents import create_agent  # isort: skip
from sqlalchemy import URL, NullPool, create_engine  # isort: skip

PLANNER_PROMPT = "List the returned orders, and call plan_return for each one."


class TeamState(TaskState, VerificationState):
    """What a run of the team gives back."""


def create_shop(path: Path, orders: int = 6) -> Path:
    """Every second order has been returned, and waits for a refund and a restock."""
    rows = [(f"A{n:02}", "paid" if n % 2 else "returned", "out") for n in range(1, orders + 1)]
    with closing(sqlite3.connect(path)) as shop, shop:
        shop.execute("create table orders (id text primary key, status text, goods text)")
        shop.executemany("insert into orders values (?, ?, ?)", rows)
    return path


def build_graph(model: BaseChatModel, shop: Path) -> CompiledStateGraph[Any, Any, Any, Any]:
    engine = create_engine(URL.create("sqlite", database=str(shop)), poolclass=NullPool)
    journal = Journal(engine)
    journal.install()

    def update(statement: str, order: str, summary: str) -> Outcome:
        with engine.begin() as connection:
            if connection.exec_driver_sql(statement, (order,)).rowcount:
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

    def list_returns() -> list[str]:
        """List the orders that have been returned."""
        with engine.connect() as connection:
            rows = connection.exec_driver_sql("select id from orders where status = 'returned'")
            return [order for (order,) in rows]

    # The model picks the orders. Code writes the tasks, so that no model writes its own checks.
    @planning_tool
    def plan_return(order: str) -> list[Task]:
        """Plan the restock and the refund of a returned order."""
        if order not in list_returns():
            raise ToolException(f"{order} is not a returned order.")
        return _tasks_for(order)

    def expected_changes(_: Any) -> dict[str, Any]:
        settled = {"status": "refunded", "goods": "in"}
        return {"orders": dict.fromkeys(list_returns(), settled)}

    planner = create_agent(
        model, [list_returns, plan_return], system_prompt=PLANNER_PROMPT, state_schema=TaskState
    )
    specialists = {
        "warehouse": create_agent(model, [restock]),
        "billing": create_agent(model, [refund]),
    }
    # Each attempt is judged by its own writes, and undone if they are wrong. The tools write
    # to nothing else, so the task can then be tried again.
    workers = task_workers(specialists, concurrency=4, world=journal, repeatable=True)
    builder = StateGraph(TaskState).add_node("plan", planner).add_node("workers", workers)
    builder.add_edge(START, "plan").add_edge("plan", "workers")
    # The run has an expectation of its own, so that an order which the planner skips is caught.
    return with_verification(builder.compile(name="team"), world=journal, changes=expected_changes)


def _tasks_for(order: str) -> list[Task]:
    return [
        Task(
            f"Restock {order}",
            id=f"restock-{order}",
            assignee="warehouse",
            changes={"orders": {order: {"goods": "in"}}},
        ),
        Task(
            f"Refund {order}",
            id=f"refund-{order}",
            depends_on=[f"restock-{order}"],
            assignee="billing",
            changes={"orders": {order: {"status": "refunded"}}},
        ),
    ]


def scripted(delay: float = 0) -> ScriptedModel:
    """A team that does as it is told, except that billing skips one refund the first time."""

    def reply(messages: list[BaseMessage]) -> str | ToolCall | list[ToolCall]:
        time.sleep(delay)
        last = messages[-1]
        if messages[0].text == PLANNER_PROMPT:
            if last.type == "human":
                return tool_call("list_returns")
            orders = json.loads(last.text or "[]") if last.name == "list_returns" else []
            return [tool_call("plan_return", order=order) for order in orders] or "Planned."
        skips = last.text.startswith("Refund A04") and "earlier attempt" not in last.text
        if last.type == "tool" or skips:
            return "Done."
        action, order = last.text.split()[:2]
        return tool_call(action.lower(), order=order)

    return ScriptedModel(script=reply)


def main() -> None:
    with TemporaryDirectory() as folder:
        graph = build_graph(scripted(), create_shop(Path(folder, "shop.db")))
        state = graph.invoke({"messages": "Process the returns."})
    print(f"Scripted run\n{task_table(state)}\n\n{Report.from_dict(state['verification'])}")


if __name__ == "__main__":
    main()
