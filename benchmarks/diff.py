"""`verify_state` on three states, beside general differs on two."""

import json
import random
import sqlite3
import sys
import tracemalloc
from contextlib import closing
from statistics import median
from tempfile import TemporaryDirectory

import dictdiffer
import jsonpatch
from deepdiff import DeepDiff
from sqlalchemy import quoted_name

from copilot_tools import verify_state
from copilot_tools.verify import as_world

from .common import DATA, header, read_data, row, seconds


def airline(times):
    """The start, expected and final states of a failed τ-bench run, each parsed on its own."""
    start, (run, *_) = read_data(DATA / "tau_airline")

    def state(records):
        tables = {
            name: {f"{key}#{n}": record for n in range(1, times) for key, record in table.items()}
            | table
            | records.get(name, {})
            for name, table in start.items()
        }
        return json.loads(json.dumps(tables))

    return state({}), state(run["expected_records"]), state(run["actual_records"]), state({})


def against_peers(times):
    start, expected, final, _ = airline(times)
    assert not verify_state(start=start, expected=expected, final=final).passed
    ours = seconds(lambda: verify_state(start=start, expected=expected, final=final), 7)
    peers = [
        seconds(lambda: jsonpatch.make_patch(expected, final), 2),
        seconds(lambda: list(dictdiffer.diff(expected, final)), 2),
        seconds(lambda: DeepDiff(expected, final)),
    ]
    cells = [f"{peer * 1e3:,.0f} ({peer / ours:.0f}×)" for peer in peers]
    row(
        f"{sum(map(len, start.values())):,}",
        f"{ours * 1e3:.0f}",
        *cells,
    )


def with_named_keys(value):
    """Each key becomes a subclass of `str`, as the names of SQLAlchemy's columns are."""
    if isinstance(value, dict):
        return {quoted_name(key, None): with_named_keys(item) for key, item in value.items()}
    return list(map(with_named_keys, value)) if isinstance(value, list) else value


def against_equality(name, states):
    start, expected, final, twin = states
    turns = [
        (
            seconds(lambda: start == twin, 3),
            seconds(lambda: verify_state(start=start, expected=expected, final=final), 3),
        )
        for _ in range(15)
    ]
    times = (f"{median(side) * 1e3:.1f}" for side in zip(*turns, strict=True))
    row(name, *times, f"{median(ours / bare for bare, ours in turns):.1f}×")


def time_and_memory(name, function):
    took = seconds(function)
    tracemalloc.start()
    function()
    row(name, f"{took:.2f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:,.0f}")
    tracemalloc.stop()


def large_worlds():
    with TemporaryDirectory() as folder, closing(sqlite3.connect(f"{folder}/a.db")) as database:
        with database:
            database.execute("create table t (id integer primary key, name text, total real)")
            rows = ((n, f"row {n}", n / 100) for n in range(1_000_000))
            database.executemany("insert into t values (?, ?, ?)", rows)
        world = as_world(f"{folder}/a.db")

        def sql():
            start = world.snapshot()
            with database:
                database.execute("update t set total = total + 1 where id = 500000")
            assert len(verify_state(start=start, final=world.snapshot()).differences) == 1

        time_and_memory("SQLite, a million rows: two snapshots and the diff", sql)
    items = [{"id": n, "name": f"item {n}"} for n in range(10_000)]
    shuffled = json.loads(json.dumps(random.Random(0).sample(items, len(items) - 1)))

    def unordered():
        report = verify_state(start={"l": items}, final={"l": shuffled}, unordered=["l"])
        assert len(report.differences) == 1

    time_and_memory("10,000 unordered records, one removed", unordered)


if __name__ == "__main__":
    if DATA.is_dir():
        header("Keys", "Bare `==`, ms", "`verify_state`, ms", "Ratio")
        against_equality("`str`", airline(1))
        against_equality("A subclass of `str`", list(map(with_named_keys, airline(1))))
        header("Records", "`verify_state`, ms", "jsonpatch", "dictdiffer", "DeepDiff")
        for times in (1, 10):
            against_peers(times)
    else:
        print("Skipped the airline database: set COPILOT_TOOLS_TEST_DATA.", file=sys.stderr)
    header("World", "Seconds", "Peak MB")
    large_worlds()
