"""A worker that is given up on never runs beside its retry, and its late result never counts."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import QueueControl, Task, task_workers
from copilot_tools.attempts import timeouts
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn, statuses
from tests.run_modes import sync_and_async

pytestmark = sync_and_async


@pytest.fixture
def hang(monkeypatch):
    """Blocks until the test has ended. Such a worker is waited for only briefly."""
    monkeypatch.setattr(timeouts, "SHORTEST_GRACE", 0.05)
    yield (over := threading.Event()).wait
    over.set()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(timeouts, "SHORTEST_GRACE", 30)


def test_an_async_worker_is_cancelled_before_its_retry_starts(run, patient):
    events = []

    async def worker(_):
        events.append("start")
        try:
            return "in time" if len(events) > 1 else await asyncio.Future()
        except asyncio.CancelledError:
            await asyncio.sleep(0.05)
            events.append("cleaned up")
            raise

    (task,) = run(task_workers(worker, timeout=timedelta(seconds=0.3)), {"tasks": ["a"]})["tasks"]
    assert (task["result"], task["attempts"]) == ("in time", 1)
    assert events == ["start", "cleaned up", "start"] and task["usage"]["seconds"] >= 0.3


@pytest.mark.parametrize("kind", ["thread", "thread of a coroutine", "tool", "executor"])
def test_a_worker_that_hangs_fails_its_task_and_is_not_run_again(run, hang, kind):
    calls = []

    def work(state=None):
        """Work."""
        calls.append(1)
        hang()

    async def in_thread(_):
        await asyncio.to_thread(work)

    workers = {"thread of a coroutine": in_thread, "tool": agent([tool_call("work")], [tool(work)])}
    pool = ThreadPoolExecutor(1) if kind == "executor" else None
    graph = task_workers(workers.get(kind, work), timeout=0.5, executor=pool)
    # `asyncio.run` waits for its loop's threads, so the graph runs beside the test.
    finals, ended = [], threading.Event()
    graph = graph.with_listeners(on_end=lambda run: (finals.append(run.outputs), ended.set()))
    threading.Thread(target=run, args=(graph, {"tasks": ["a"]})).start()
    assert ended.wait(30)
    (task,) = finals[0]["tasks"]
    assert task["status"] == "failed" and "still running" in task["result"] and calls == [1]


def test_a_late_result_does_not_count_and_the_work_is_not_repeated(run, patient):
    calls = []
    graph = task_workers(lambda _: calls.append(time.sleep(0.3)) or "late", timeout=0.05)
    (task,) = run(graph, {"tasks": ["a"]})["tasks"]
    assert task["status"] == "failed" and "may have done the work" in task["result"]
    assert len(calls) == 1


@pytest.mark.parametrize(("late", "runs"), [("does nothing", 2), ("raises", 2), ("pays", 1)])
def test_once_the_thread_has_ended_a_check_decides(run, patient, late, runs):
    world, events = {"paid": 0}, []

    def worker(_):
        events.append("start")
        is_first = len(events) == 1
        time.sleep(0.5 * is_first)
        world["paid"] += not is_first or late == "pays"
        events.append("end")
        return 1 / 0 if is_first and late == "raises" else "Paid."

    graph = task_workers(worker, world=world, timeout=0.3)
    (task,) = run(graph, {"tasks": [Task("a", changes={"paid": 1})]})["tasks"]
    assert task["status"] == "done" and (task["result"] == "Paid.") == (runs == 2)
    assert events == ["start", "end"] * runs and world == {"paid": 1}


def test_an_agent_that_was_given_up_on_starts_no_further_tool(run, patient):
    paid, slow = [], [0.8]

    @tool
    def pay():
        """Pay."""
        paid.append(1)

    def script(messages):
        time.sleep(slow.pop() if slow else 0)
        return by_turn(tool_call("pay"), "Paid.")(messages)

    graph = task_workers(agent(script, [pay], None), timeout=0.5, check=lambda _: bool(paid))
    (task,) = run(graph, {"tasks": ["a"]})["tasks"]
    assert (task["result"], task["attempts"], paid) == ("Paid.", 1, [1])


def test_a_retry_by_hand_does_not_run_beside_the_hung_thread(run, hang, thread):
    calls = []
    graph = task_workers(
        lambda _: calls.append(1) or hang(), timeout=0.05, checkpointer=InMemorySaver()
    )
    run(graph, {"tasks": ["a"]}, thread)
    with pytest.warns(UserWarning, match="could do harm"):
        assert QueueControl(graph, thread).retry() == []
    QueueControl(graph, thread).retry("a")
    assert statuses(run(graph, None, thread)) == {"a": "failed"} and calls == [1]


@pytest.mark.parametrize("way", ["run_in_executor", "shield", "create_task"])
def test_what_a_cancelled_worker_left_running_never_runs_beside_a_retry(run, patient, way):
    running, most, pool = set(), [], ThreadPoolExecutor(2)

    @contextmanager
    def counted():
        running.add(own := object())
        most.append(len(running))
        try:
            yield
        finally:
            running.remove(own)

    async def pay():
        with counted():
            await asyncio.sleep(0.6)

    async def worker(_):
        if way == "run_in_executor":
            await asyncio.get_running_loop().run_in_executor(pool, counted()(time.sleep), 0.6)
        elif way == "shield":
            await asyncio.shield(pay())
        else:
            await asyncio.wait([asyncio.create_task(pay())])

    graph = task_workers(worker, timeout=0.2, max_attempts=2)
    assert statuses(run(graph, {"tasks": ["a"]})) == {"a": "failed"} and set(most) == {1}


def test_a_coroutine_that_blocks_its_loop_is_late_all_the_same(run, patient):
    async def worker(_):
        time.sleep(0.3)
        return "late"

    (task,) = run(task_workers(worker, timeout=0.1), {"tasks": ["a"]})["tasks"]
    assert task["status"] == "failed" and "may have done the work" in task["result"]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_cancellation_inside_a_worker_fails_its_task_alone(run, timeout):
    async def worker(state):
        if state["current_task"] == "a":
            (inner := asyncio.create_task(asyncio.sleep(9))).cancel()
            await inner

    final = run(task_workers(worker, timeout=timeout, max_attempts=1), {"tasks": ["a", "b"]})
    assert statuses(final) == {"a": "failed", "b": "done"}
