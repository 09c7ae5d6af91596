"""How far waiting workers overlap, and where the one coordinator tops out."""

import asyncio
import heapq
import random
import time
from functools import partial
from statistics import median
from typing import NamedTuple

from langchain.agents import create_agent

from copilot_tools import Task, TaskState, task_lists, task_management_tool, task_workers
from copilot_tools.testing import task_call, tool_call

from .common import THREAD, header, row, saver, seconds, stored_bytes
from .queue import Meter, send_loop, worker, workers


class Cost(NamedTuple):
    ms: float
    stored: float


def sleeper(state):
    time.sleep(state["tasks"][0]["data"])


def run(waits, concurrency, how="invoke", checkpointer=None):
    graph = task_workers(
        sleeper, concurrency=concurrency, repeatable=True, checkpointer=checkpointer
    )
    job = {"tasks": [Task("wait", data=wait) for wait in waits]}

    def once():
        final = graph.invoke(job, THREAD) if how == "invoke" else asyncio.run(graph.ainvoke(job))
        assert len(task_lists(final)["done_tasks"]) == len(waits)

    return seconds(once)


def best_in_order(waits, width):
    """The seconds that it takes with no overhead, if each free worker takes the next task."""
    free_at = [0] * width
    for wait in waits:
        heapq.heapreplace(free_at, free_at[0] + wait)
    return max(free_at)


def uneven(count):
    chance = random.Random(0)
    return [1 if chance.random() < 1 / 16 else 0.05 for _ in range(count)]


def overlap():
    loads = {
        "64 tasks of 200 ms": [0.2] * 64,
        "160 tasks: one in 16 takes 1 s, the rest 50 ms": uneven(160),
        "1,600 such tasks": uneven(1600),
    }
    header("Load", "1 worker, s", "16 workers, `invoke`", "`ainvoke`", "With no overhead")
    for name, waits in loads.items():
        one = run(waits, 1)
        many = run(waits, 16), run(waits, 16, "ainvoke"), best_in_order(waits, 16)
        row(name, f"{one:.1f}", *(f"{one / taken:.1f}×" for taken in many))


def ceiling():
    header("Workers", "Wait, ms", "Tasks", "Tasks a second", "Of the ideal")
    for concurrency, wait, count in [(n, 0.2, 20 * n) for n in (4, 16, 64, 256)] + [
        (64, 0, 10_000)
    ]:
        with saver() as checkpointer:
            rate = count / run([wait] * count, concurrency, checkpointer=checkpointer)
        ideal = f"{rate * wait / concurrency:.0%}" if wait else ""
        row(concurrency, int(wait * 1000), f"{count:,}", f"{rate:,.0f}", ideal)


def each(tasks, *, concurrency=16, repeatable=True):
    """Milliseconds, and bytes of checkpoints, for each task that does nothing."""
    with saver() as checkpointer:
        graph = task_workers(
            lambda _: None,
            concurrency=concurrency,
            repeatable=repeatable,
            checkpointer=checkpointer,
        )
        took = seconds(lambda: assert_done(graph.invoke({"tasks": tasks}, THREAD)))
        return Cost(took / len(tasks) * 1e3, stored_bytes(checkpointer) / len(tasks))


def assert_done(state):
    assert len(task_lists(state)["done_tasks"]) == len(state["tasks"])


def chained(count):
    return [Task("t", id=str(n), depends_on=[str(n - 1)] if n else []) for n in range(count)]


def growth():
    header(
        "Queue",
        "Tasks",
        "ms a task",
        "With ten times as many",
        "Bytes a task",
        "With ten times as many",
    )
    for name, make, count in [
        ("A chain", chained, 200),
        ("Independent", lambda n: ["t"] * n, 10_000),
    ]:
        turns = [(each(make(count)), each(make(10 * count))) for _ in range(3)]
        row(
            name,
            f"{count:,}",
            f"{median(small.ms for small, _ in turns):.2f}",
            f"{median(large.ms / small.ms for small, large in turns):.2f}×",
            f"{median(small.stored for small, _ in turns):,.0f}",
            f"{median(large.stored / small.stored for small, large in turns):.2f}×",
        )


def storing_each_start():
    """Work that is not repeatable is stored before it starts."""
    header("2,000 empty functions", "`repeatable=True`, ms a task", "Default", "Ratio")
    for concurrency in (1, 16):
        measure = partial(each, ["t"] * 2000, concurrency=concurrency)
        turns = [(measure(repeatable=True).ms, measure(repeatable=False).ms) for _ in range(5)]
        times = (f"{median(side):.2f}" for side in zip(*turns, strict=True))
        ratio = median(default / repeatable for repeatable, default in turns)
        row(f"{concurrency} at a time", *times, f"{ratio:.2f}×")


def mailer(meter):
    """An agent with a tool that is not repeatable, so that each call is stored before it runs."""

    def send_email() -> str:
        """Send an email."""
        return "Sent."

    script = [tool_call("send_email"), task_call("mark_done"), "Done."]
    model = meter.model(lambda messages: script[len(messages) // 2])
    return create_agent(model, [task_management_tool, send_email], state_schema=TaskState)


def beside_a_send_loop():
    def turn(design, make):
        with saver() as checkpointer:
            return seconds(lambda: design(Meter(), titles, checkpointer, make)) / len(titles) * 1e3

    titles = [f"Task {n}" for n in range(300)]
    header("300 tasks for an agent, 4 at a time", "Bare `Send` loop, ms a task", "`task_workers`")
    for name, make in [("It only marks its task", worker), ("It first calls a tool", mailer)]:
        turns = [(turn(workers, make), turn(send_loop, make)) for _ in range(15)]
        ratio = median(ours / bare for ours, bare in turns)
        row(name, f"{median(bare for _, bare in turns):.1f}", f"{ratio:.2f}×")


if __name__ == "__main__":
    for measure in (beside_a_send_loop, storing_each_start, growth, ceiling, overlap):
        measure()
