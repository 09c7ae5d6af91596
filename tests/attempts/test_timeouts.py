"""A worker that is given up on is never done, and starts again only if that is known to be safe."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import QueueControl, Task, task_workers
from copilot_tools.attempts import timeouts
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn, statuses, wait_until
from tests.run_modes import sync_and_async

pytestmark = sync_and_async


@pytest.fixture
def hang(monkeypatch):
    """Blocks until the test has ended. Such a worker is waited for only briefly."""
    monkeypatch.setattr(timeouts, "GRACE", 0.05)
    yield (over := threading.Event()).wait
    over.set()


def test_an_async_worker_is_cancelled_before_its_retry_starts(run):
    events = []

    async def worker(_):
        events.append("start")
        try:
            return "in time" if len(events) > 1 else await asyncio.Future()
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)
            events.append("cleaned up")
            raise

    graph = task_workers(worker, timeout=timedelta(seconds=0.3), repeatable=True)
    (task,) = run(graph, {"tasks": ["a"]})["tasks"]
    assert (task["result"], task["attempts"]) == ("in time", 1)
    assert events == ["start", "cleaned up", "start"] and task["usage"]["seconds"] >= 0.3


@pytest.mark.parametrize(
    "kind", ["thread", "thread of a coroutine", "tool", "executor", "tool on an executor"]
)
def test_a_worker_that_hangs_fails_its_task_and_is_not_run_again(run, hang, kind):
    calls = []

    def work(state=None):
        """Work."""
        calls.append(1)
        hang()

    async def in_thread(_):
        await asyncio.to_thread(work)

    worker = in_thread if "coroutine" in kind else work
    worker = agent([tool_call("work")], [tool(work)]) if "tool" in kind else worker
    pool = ThreadPoolExecutor(1) if "executor" in kind else None
    graph = task_workers(worker, timeout=0.5, executor=pool, check=lambda _: True)
    # `asyncio.run` waits for its loop's threads, so the graph runs beside the test.
    finals, ended = [], threading.Event()
    graph = graph.with_listeners(on_end=lambda run: (finals.append(run.outputs), ended.set()))
    threading.Thread(target=run, args=(graph, {"tasks": ["a"]})).start()
    assert ended.wait(30)
    (task,) = finals[0]["tasks"]
    assert (task["status"], task["attempts"], calls) == ("failed", 1, [1])
    assert "timeout of 0.5 s" in task["result"] and "repeatable=" in task["result"]


def test_a_late_result_does_not_count_even_if_its_changes_are_there(run):
    world = {"paid": 0}

    def worker(_):
        time.sleep(0.2)
        world["paid"] += 1

    graph = task_workers(worker, world=world, timeout=0.05)
    (task,) = run(graph, {"tasks": [Task("a", changes={"paid": 1})]})["tasks"]
    wait_until(lambda: world["paid"])
    assert (task["status"], task["attempts"], world) == ("failed", 1, {"paid": 1})
    assert "may yet do the work" in task["result"]


def test_an_agent_that_was_given_up_on_starts_no_further_tool(run):
    paid, slow = [], [1.2]

    @tool
    def pay():
        """Pay."""
        paid.append(1)

    def script(messages):
        time.sleep(slow.pop() if slow else 0)
        return by_turn(tool_call("pay"), "Paid.")(messages)

    graph = task_workers(agent(script, [pay], None), timeout=1)
    (task,) = run(graph, {"tasks": ["a"]})["tasks"]
    assert (task["result"], task["attempts"], paid) == ("Paid.", 1, [1])


def test_a_task_that_timed_out_is_retried_only_by_name(run, hang, thread):
    calls = []

    def worker(_):
        calls.append(1)
        return len(calls) > 1 or hang()

    graph = task_workers(worker, timeout=0.3, checkpointer=InMemorySaver())
    run(graph, {"tasks": ["a"]}, thread)
    with pytest.warns(UserWarning, match="could do harm"):
        assert QueueControl(graph, thread).retry() == []
    QueueControl(graph, thread).retry("a")
    assert statuses(run(graph, None, thread)) == {"a": "done"} and calls == [1, 1]


def test_a_coroutine_that_blocks_its_loop_is_late_all_the_same(run):
    async def worker(_):
        time.sleep(0.3)
        return "late"

    (task,) = run(task_workers(worker, timeout=0.1), {"tasks": ["a"]})["tasks"]
    assert task["status"] == "failed" and "timeout" in task["result"]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_cancellation_inside_a_worker_fails_its_task_alone(run, timeout):
    async def worker(state):
        if state["current_task"] == "a":
            (inner := asyncio.create_task(asyncio.sleep(9))).cancel()
            await inner

    final = run(task_workers(worker, timeout=timeout, max_attempts=1), {"tasks": ["a", "b"]})
    assert statuses(final) == {"a": "failed", "b": "done"}
