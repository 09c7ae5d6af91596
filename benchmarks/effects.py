"""What a task with one effect costs beside a DBOS workflow with one step, on one PostgreSQL."""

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


def ours(server, count, concurrency):
    """Seconds for each task. Each expects its call, so that the check is paid for too."""
    with PostgresSaver.from_conn_string(server.create_database(f"d{uuid4().hex}")) as saver:
        saver.setup()
        graph = task_workers(
            lambda state: held(state["current_task"]),
            effects=[held],
            concurrency=concurrency,
            checkpointer=saver,
        )
        titles = [f"Task {n}" for n in range(count)]
        tasks = [Task(t, changes={"<effects>": {"post": [{"title": t}]}}) for t in titles]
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
            "One after another": lambda: (called_directly(server), ours(server, IN_TURN, 1)),
            f"A queue, on {WORKERS} workers": lambda: (
                1 / dbos.theirs(server, *best, "posting"),
                ours(server, TASKS, WORKERS),
            ),
        }
        header("Median of 5 turns", "DBOS, ms", "`task_workers`, ms", "Of DBOS")
        for name, turn in arms.items():
            turns = [turn() for _ in range(5)]
            times = (f"{1000 * median(each[n] for each in turns):.1f}" for n in (0, 1))
            row(name, *times, f"{median(own / peer for peer, own in turns):.2f}×")


if __name__ == "__main__":
    main()
