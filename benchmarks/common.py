import gzip
import json
import os
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from langgraph.checkpoint.sqlite import SqliteSaver

THREAD = {"configurable": {"thread_id": "benchmark"}}
DATA = Path(os.environ.get("COPILOT_TOOLS_TEST_DATA", Path(__file__).parents[2] / "shared/data"))


def read_data(folder):
    """The starting state and the runs of one set of the public data."""
    start, runs = (
        gzip.decompress((folder / name).read_bytes()) for name in ("start.json.gz", "runs.jsonl.gz")
    )
    return json.loads(start), [json.loads(line) for line in runs.splitlines()]


def seconds(function, repeats=1):
    """The best of `repeats` runs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


@contextmanager
def saver():
    """As the invoice template sets it up, so that the disk's sync time does not hide the rest."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "checkpoints.db")
        with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            connection.execute("pragma synchronous = normal")
            yield SqliteSaver(connection)


def stored_bytes(checkpointer):
    checkpoints = "select sum(length(checkpoint) + length(metadata)) from checkpoints"
    writes = "select sum(length(value)) from writes"
    return sum(checkpointer.conn.execute(query).fetchone()[0] for query in (checkpoints, writes))


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
