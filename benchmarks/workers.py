"""How far waiting workers overlap, and where the one coordinator tops out."""

import asyncio
import random
import time

from copilot_tools import Task, task_lists, task_workers

from .common import THREAD, header, row, saver, seconds


def sleeper(state):
    time.sleep(state["tasks"][0]["data"])


def run(waits, concurrency, how="invoke", checkpointer=None):
    graph = task_workers(sleeper, concurrency=concurrency, checkpointer=checkpointer)
    job = {"tasks": [Task("wait", data=wait) for wait in waits]}

    def once():
        final = graph.invoke(job, THREAD) if how == "invoke" else asyncio.run(graph.ainvoke(job))
        assert len(task_lists(final)["done_tasks"]) == len(waits)

    return seconds(once)


if __name__ == "__main__":
    chance = random.Random(0)
    loads = {
        "64 tasks of 200 ms": [0.2] * 64,
        "160 tasks: one in 16 takes 1 s, the rest 50 ms": [
            1 if chance.random() < 1 / 16 else 0.05 for _ in range(160)
        ],
    }
    header("Load", "Call", "1 worker, s", "16 workers, s", "Faster by")
    for name, waits in loads.items():
        for how in ("invoke", "ainvoke"):
            one, many = run(waits, 1, how), run(waits, 16, how)
            row(name, f"`{how}`", f"{one:.1f}", f"{many:.2f}", f"{one / many:.1f}×")

    header("Workers", "Wait, ms", "Tasks", "Tasks a second", "Of the ideal")
    for concurrency, wait, count in [(n, 0.2, 20 * n) for n in (1, 4, 16, 64)] + [(64, 0, 5000)]:
        with saver() as checkpointer:
            rate = count / run([wait] * count, concurrency, checkpointer=checkpointer)
        ideal = f"{rate * wait / concurrency:.0%}" if wait else ""
        row(concurrency, int(wait * 1000), f"{count:,}", f"{rate:.1f}", ideal)
