"""A world that is an API: async, slow to show a write, and rate limited."""

import asyncio
import time

import httpx
import pytest
from langgraph.graph import MessagesState

from copilot_tools import Task, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import tool_call
from copilot_tools.verify import World, as_world
from copilot_tools.verify.worlds import base
from tests.helpers import agent, chain
from tests.run_modes import sync_and_async
from tests.servers import http_server

CLOSED = {"ticket": "closed"}
on_each_host = pytest.mark.parametrize("host", ["workers", "middleware", "wrapper"])


def passes(host, world, close, run=lambda graph, job: graph.invoke(job)):
    def close_ticket() -> str:
        """Close the ticket."""
        close()
        return "Closed."

    job = {"messages": "Go.", "tasks": [Task("Close", changes=CLOSED)]}
    if host == "wrapper":
        inner = chain(MessagesState, lambda _: close() and None)
        graph = with_verification(inner, world=world, changes=CLOSED)
        return run(graph, {"messages": []})["verification"]["passed"]
    if host == "workers":
        graph = task_workers(lambda _: close_ticket(), world=world)
    else:
        middleware = [TaskQueueMiddleware(world=world, max_attempts=1)]
        graph = agent([tool_call("close_ticket"), "Done."], [close_ticket], middleware=middleware)
    return run(graph, job)["tasks"][0]["status"] == "done"


@on_each_host
@sync_and_async
@pytest.mark.parametrize("kind", ["function", "subclass"])
def test_an_async_world_is_read_on_one_event_loop(host, run, kind):
    desk = {"ticket": "open"}
    loops = set()

    async def read():
        loops.add(asyncio.get_running_loop())
        return dict(desk)

    class Desk(World):
        async def snapshot(self):
            return await read()

    assert passes(
        host, read if kind == "function" else Desk(desk), lambda: desk.update(CLOSED), run
    )
    assert len(loops) == 1


@on_each_host
def test_under_ainvoke_that_is_the_callers_loop(host):
    loops = set()

    async def read():
        loops.add(asyncio.get_running_loop())
        return CLOSED

    async def main(graph, job):
        loops.add(asyncio.get_running_loop())
        return await graph.ainvoke(job)

    passes(host, read, lambda: None, lambda *args: asyncio.run(main(*args)))
    assert len(loops) == 1


@on_each_host
@pytest.mark.parametrize("lag", [None, 0])
def test_a_write_that_shows_later_is_waited_for(host, lag, real_waits):
    reads_since_write = []

    def read():
        if reads_since_write:
            reads_since_write.append(None)
        return CLOSED if len(reads_since_write) > 3 else {"ticket": "open"}

    world = as_world(read, lag=lag)
    assert passes(host, world, lambda: reads_since_write.append(None)) == (lag is None)


@on_each_host
def test_a_side_effect_is_not_waited_on(host):
    desk = {"ticket": "open"}
    reads = []

    def read():
        reads.append(None)
        return dict(desk)

    assert not passes(host, as_world(read, lag=5), lambda: desk.update(other=1))
    assert len(reads) == 2


@pytest.mark.parametrize("lag", [-1, "3", float("inf"), float("nan")])
def test_a_lag_is_a_number_of_seconds(lag):
    with pytest.raises(ValueError, match="number of seconds"):
        as_world({}, lag=lag)


@on_each_host
def test_every_read_waits_as_long_as_a_rate_limit_asks(host):
    desk = {"ticket": "open"}
    times = []

    def answer(request, _):
        times.append(time.monotonic())
        if len(times) % 2:
            return 429, b"{}", ("Retry-After", "0.1")
        return 200, httpx.Response(200, json=desk).content

    with http_server(answer) as url, httpx.Client() as client:

        def read():
            return client.get(url).raise_for_status().json()

        assert passes(host, read, lambda: desk.update(CLOSED))
    assert all(after - before >= 0.1 for before, after in zip(times[::2], times[1::2], strict=True))


def test_a_rate_limit_that_would_last_too_long_is_raised():
    wait = ("Retry-After", str(base.LONGEST_RATE_LIMIT + 1))
    with http_server(lambda *_: (429, b"{}", wait)) as url:

        def read():
            return httpx.get(url).raise_for_status()

        with pytest.raises(httpx.HTTPStatusError):
            passes("workers", read, pytest.fail)
