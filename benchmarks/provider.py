"""A batch against a provider that limits its rate and goes down, through the real OpenAI client."""

import asyncio

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from copilot_tools import task_lists, task_workers
from tests.scheduler.provider import Provider
from tests.servers import http_server

from .common import header, row, seconds

TASKS, WORKERS, LIMIT, OUTAGE = 500, 32, 20, 10


def run(how, retry_after, **client):
    provider = Provider(LIMIT, TASKS // 2, OUTAGE, retry_after)
    job = {"tasks": [f"Task {n}" for n in range(TASKS)]}
    with http_server(provider) as url:
        model = ChatOpenAI(model="x", api_key="none", base_url=url, **client)
        graph = task_workers(create_agent(model), concurrency=WORKERS)

        def once():
            final = graph.invoke(job) if how == "invoke" else asyncio.run(graph.ainvoke(job))
            assert len(task_lists(final)["done_tasks"]) == TASKS == provider.answered.total()

        taken = seconds(once)
    # The first second's requests may all come at once, and so may those after the outage.
    least = TASKS / LIMIT - 2 + OUTAGE
    refused = provider.statuses[429] + provider.statuses[503]
    settings = client.get("max_retries", "default"), retry_after or "none"
    row(f"`{how}`", *settings, f"{taken:.1f}", f"{taken / least:.2f}×", f"{refused:,}")


if __name__ == "__main__":
    header("Call", "Client's retries", "Retry-After", "Seconds", "Of the least", "Refused requests")
    run("invoke", None)
    run("ainvoke", None)
    run("invoke", 1)
    run("invoke", None, max_retries=0)
    run("invoke", 1, max_retries=0)
