"""One step of a refund that needs approval, run as a program of its own."""

import asyncio
import json
import sys

from langchain_core.tools import StructuredTool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from copilot_tools import task_workers
from copilot_tools.journal import Journal
from copilot_tools.testing import tool_call
from copilot_tools.verify import Ask
from tests.helpers import agent, by_turn

REFUND = text("insert into refunds (order_id, amount) select id, views from orders where id = 1")
THREAD = {"configurable": {"thread_id": "desk"}}


def build(engine, checkpointer):
    def refund():
        with engine.begin() as connection:
            connection.execute(REFUND)

    async def arefund():
        async with engine.begin() as connection:
            await connection.execute(REFUND)

    tool = StructuredTool.from_function(refund, arefund, description="Refund.")
    worker = agent(by_turn(tool_call("refund"), "Done."), [tool])
    rules = [Ask("refunds")]
    return task_workers(worker, world=Journal(engine), rules=rules, checkpointer=checkpointer)


async def run_async(url, file, given):
    engine = create_async_engine(
        url.replace("sqlite:", "sqlite+aiosqlite:").replace("psycopg", "asyncpg")
    )
    async with AsyncSqliteSaver.from_conn_string(file) as checkpointer:
        state = await build(engine, checkpointer).ainvoke(given, THREAD)
    await engine.dispose()
    return state


def main(url, file, mode, step):
    approval = Command(resume={"decisions": [{"type": "approve"}]})
    given = {"tasks": ["Refund"]} if step == "start" else approval
    if mode == "async":
        state = asyncio.run(run_async(url, file, given))
    else:
        with SqliteSaver.from_conn_string(file) as checkpointer:
            state = build(create_engine(url), checkpointer).invoke(given, THREAD)
    pauses = [pause.value["action_requests"][0] for pause in state.get("__interrupt__", ())]
    amounts = [request["args"]["changes"][0]["after"]["amount"] for request in pauses]
    print(json.dumps(amounts or state["tasks"][0]["status"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
