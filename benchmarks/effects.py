"""What a task with one effect costs beside a DBOS workflow with one step, on one PostgreSQL."""

from functools import partial
from statistics import median
from uuid import uuid4

from dbos import DBOS
from langgraph.checkpoint.postgres import PostgresSaver

from copilot_tools import Task, effect, task_workers

from . import dbos
from .common import THREAD, header, row, seconds
from .dbos import TASKS, WORKERS, ran
from .journal import DurablePostgres
from .workers import assert_done

IN_TURN = 500


def post(title: str) -> None:
    ran.append(None)


held = effect(post)
step = DBOS.step(name="post")(post)


@DBOS.workflow(name="posting")
def posting(title):
    step(title)


def ours(server, count, concurrency, *, is_checked):
    """Seconds for each task. DBOS checks nothing, so the cost of a check is shown apart."""
    with PostgresSaver.from_conn_string(server.create_database(f"d{uuid4().hex}")) as saver:
        saver.setup()
        graph = task_workers(
            lambda state: held(state["current_task"]),
            effects=[held],
            concurrency=concurrency,
            checkpointer=saver,
        )
        tasks = [f"Task {n}" for n in range(count)]
        if is_checked:
            tasks = [Task(t, changes={"<effects>": {"post": [{"title": t}]}}) for t in tasks]
        ran.clear()
        took = seconds(lambda: assert_done(graph.invoke({"tasks": tasks}, THREAD)))
        assert len(ran) == count
        return took / count


def called_directly(server):
    """Seconds for each workflow, where one thread calls them with no queue."""
    url = server.create_database(f"d{uuid4().hex}")
    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        posting("Warm up")
        return seconds(lambda: [posting(f"Task {n}") for n in range(IN_TURN)]) / IN_TURN
    finally:
        DBOS.destroy()


def main():
    with DurablePostgres() as server:
        best = dbos.best_settings(server, "posting")
        arms = {
            "One after another": (IN_TURN, 1, lambda: called_directly(server)),
            f"A queue, on {WORKERS} workers": (
                TASKS,
                WORKERS,
                lambda: 1 / dbos.theirs(server, *best, "posting"),
            ),
        }
        header("Median of 5 turns", "DBOS, ms", "`task_workers`, ms", "With `changes`, ms")
        for name, (count, concurrency, peer) in arms.items():
            own = partial(ours, server, count, concurrency)
            turns = [(peer(), own(is_checked=False), own(is_checked=True)) for _ in range(5)]
            times = [f"{1000 * median(turn[n] for turn in turns):.1f}" for n in range(3)]
            ratios = [f"{median(turn[n] / turn[0] for turn in turns):.2f}" for n in range(3)]
            row(name, times[0], *(f"{times[n]} ({ratios[n]}×)" for n in (1, 2)))


if __name__ == "__main__":
    main()
