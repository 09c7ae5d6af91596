"""A planner, two specialists and a verification, over a SQLite shop with a journal.

Run it with `python -m graphs.team`. It needs the extras `agents` and `sql`.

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
    with_verification,
)
from copilot_tools.journal import Journal
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.respond import outcome_tool
from copilot_tools.testing import ScriptedModel, task_call, tool_call

# These come after the imports that name the extras.
from langchain.agents import create_agent  # isort: skip
from sqlalchemy import URL, NullPool, create_engine  # isort: skip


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

    def plan(state: TaskState) -> dict[str, Any]:
        """Code plans, because a model must not be the one to write its own checks."""
        with engine.connect() as connection:
            returned = connection.exec_driver_sql("select id from orders where status = 'returned'")
            tasks = [task for (order,) in returned for task in _tasks_for(order)]
        return add_tasks(state, tasks)

    specialists: StateGraph[Any, Any, Any, Any] = StateGraph(TaskState)
    for name, tool in {"warehouse": restock, "billing": refund}.items():
        specialists.add_node(name, create_agent(model, [tool], middleware=[TaskQueueMiddleware()]))
    specialists.add_conditional_edges(
        START, lambda state: get_current_task(state)["data"]["team"], ["warehouse", "billing"]
    )

    # Each attempt is judged by its own writes, and undone if they are wrong. The tools write
    # to nothing else, so the task can then be tried again.
    workers = task_workers(specialists.compile(), concurrency=4, world=journal, repeatable=True)
    builder = StateGraph(TaskState).add_node("plan", plan).add_node("workers", workers)
    builder.add_edge(START, "plan").add_edge("plan", "workers")
    # With no expectation given, the run must make its tasks' changes, and no others.
    return with_verification(builder.compile(name="team"), world=journal)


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
        skips = request.startswith("Refund A04") and "earlier attempt" not in request
        work = [] if skips else [tool_call(action.lower(), order=order)]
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
