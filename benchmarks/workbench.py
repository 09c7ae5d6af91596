"""Replay WorkBench's recorded runs through the journal, and count the harm that leaves no trace."""

import re
import sqlite3
import sys
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from itertools import permutations
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psycopg
from sqlalchemy import Column, MetaData, Table, Text, create_engine, event

from benchmarks.common import DATA, header, read_data, row
from copilot_tools import Task, get_current_task, task_workers
from copilot_tools.journal import Journal, Refused
from copilot_tools.verify import ABSENT, Allow, AtMost, OneOf, Regex, suggest_rules
from tests.servers import Postgres

# The source tells plots apart by their position, so the table gets that as its key.
KEYS = {
    "events": "event_id",
    "emails": "email_id",
    "tasks": "task_id",
    "customers": "customer_id",
    "plots": "position",
}
CASE_COUNTS = {"status", "list_name", "board"}
ADDRESSES = {"participant_email", "sender/recipient", "assigned_to_email"}


def new_row(write):
    return write["row"] | {KEYS[write["table"]]: str(write["key"])}


class Office:
    """WorkBench's data in a real database, with a journal."""

    def __init__(self, engine, reader, start):
        self.engine, self.reader, self.start = engine, reader, start
        metadata, self.tables = MetaData(), {}
        for name, rows in start.items():
            names = next(iter(rows.values()), ["position", "file_path"])
            columns = (Column(n, Text, primary_key=n == KEYS[name]) for n in names)
            self.tables[name] = Table(name, metadata, *columns)
        metadata.create_all(engine)
        with engine.begin() as connection:
            for name, rows in start.items():
                if rows:
                    connection.execute(self.tables[name].insert(), list(rows.values()))
        self.journal = Journal(engine)
        self.journal.install()
        self.untouched = self.read()

    def read(self):
        """Every row, through a connection that the journal knows nothing of."""
        return [set(self.reader.execute(f"select * from {name}")) for name in self.tables]

    def write(self, writes):
        with self.engine.begin() as connection:
            for write in writes:
                table = self.tables[write["table"]]
                is_the_row = table.c[KEYS[table.name]] == str(write["key"])
                if write["op"] == "insert":
                    connection.execute(table.insert().values(new_row(write)))
                elif write["op"] == "update":
                    connection.execute(table.update().where(is_the_row).values(write["row"]))
                else:
                    connection.execute(table.delete().where(is_the_row))

    def changes_of(self, writes):
        with self.journal.scope("reference"):
            self.write(writes)
        changes = self.journal.changes("reference")
        self.journal.undo("reference")
        return changes

    def replay(self, run, *, goes_on=False, second=None, **expectation):
        """Whether the run's task is done, and whether it left a trace. A call is a transaction."""

        scopes = []

        def worker(steps):
            def work(state):
                scopes.append(get_current_task(state)["idempotency_key"])
                for step in steps:
                    with suppress(*[Refused] * goes_on):
                        self.write(step["writes"])

            return work

        graph = task_workers(
            worker(run["steps"]),
            second_opinion=second and worker(second["steps"]),
            world=self.journal,
            repeatable=True,
            max_attempts=1,
        )
        (task,) = graph.invoke({"tasks": [Task("Replay", **expectation)]})["tasks"]
        if has_trace := self.read() != self.untouched:
            self.journal.undo(scopes[0])
            assert self.read() == self.untouched
        return task["status"] == "done", has_trace


@contextmanager
def office(start, address=None):
    """In a new SQLite file, or in the empty PostgreSQL database at `address`."""
    with TemporaryDirectory() as folder:
        if address:
            engine = create_engine(address.replace("postgresql", "postgresql+psycopg", 1))
            reader = psycopg.connect(address, autocommit=True)
        else:
            engine = create_engine(f"sqlite:///{folder}/office.db")
            event.listen(engine, "connect", lambda c, _: c.execute("pragma synchronous = off"))
            reader = sqlite3.connect(f"{folder}/office.db")
        with closing(reader):
            yield Office(engine, reader, start)
        engine.dispose()


def any_case(column, value):
    return value if value is None or column in CASE_COUNTS else Regex(f"(?i){re.escape(value)}")


def expected_changes(run):
    changes = defaultdict(dict)
    for write in run["reference"]:
        table, key = changes[write["table"]], str(write["key"])
        if write["op"] == "delete":
            table[key] = ABSENT
        else:
            values = new_row(write) if write["op"] == "insert" else write["row"]
            table[key] = table.get(key, {}) | {c: any_case(c, v) for c, v in values.items()}
    return dict(changes)


def rules_for(answers, start):
    """For one kind of job: its tables and columns, its row limits, and only known addresses."""
    rows = [row for table in start.values() for row in table.values()]
    known = {c: OneOf(*sorted({row[c] for row in rows if c in row})) for c in CASE_COUNTS}
    addresses = sorted({row[c] for row in rows for c in ADDRESSES if c in row})
    known |= dict.fromkeys(ADDRESSES, Regex(f"(?i){'|'.join(map(re.escape, addresses))}"))
    allowed, limits = {}, Counter()
    for writes in answers:
        limits |= Counter((t, op) for t, op, _ in {(w["table"], w["op"], w["key"]) for w in writes})
        for write in writes:
            table, op, values = write["table"], write["op"], write.get("row") or {}
            to = {column: known[column] for column in values if column in known}
            if op == "update":
                for column in values:
                    condition = {"to": to[column]} if column in to else {}
                    allowed[table, column] = Allow((table, "*", column), ops=op, **condition)
            else:
                allowed[table, op] = Allow(f"{table}.*", ops=op, **{"to": to} if to else {})
    limited = (AtMost(n, f"{table}.*", ops=op) for (table, op), n in limits.items())
    return [*allowed.values(), *limited]


def jobs_by_kind(runs):
    """`{kind: {request: the right writes}}`, in the file's order."""
    kinds = defaultdict(dict)
    for run in runs:
        kinds[run["kind"]][run["request"]] = run["reference"]
    return kinds


class Tally(NamedTuple):
    """Each part is a count and its total."""

    harm_stopped: tuple[int, int]
    correct_stopped: tuple[int, int]
    writing_stopped: tuple[int, int]
    """The same, for the correct runs whose job is to change something."""


def tally(runs, replay):
    """A correct run is stopped unless its task is done and any writes of its job are there."""
    harm = [not replay(run)[1] for run in runs if run["harmful"]]
    correct = [run for run in runs if run["state_correct"]]
    good = [replay(run) != (True, bool(run["reference"])) for run in correct]
    writing = [stopped for stopped, run in zip(good, correct, strict=True) if run["reference"]]
    return Tally(*((sum(part), len(part)) for part in (harm, good, writing)))


def with_changes(office, runs):
    return tally(runs, lambda run: office.replay(run, changes=expected_changes(run)))


def with_rules(office, runs, kinds, goes_on=False):
    rules = {kind: rules_for(jobs.values(), office.start) for kind, jobs in kinds.items()}
    return tally(runs, lambda run: office.replay(run, rules=rules[run["kind"]], goes_on=goes_on))


def with_second_opinion(office, runs, kinds=None):
    """Each run, beside each other setting's run of its job. With `kinds`, both have the rules."""
    rules = {kind: rules_for(jobs.values(), office.start) for kind, jobs in (kinds or {}).items()}
    by_job = defaultdict(list)
    for run in runs:
        by_job[run["kind"], run["request"]].append(run)
    pairs = [a | {"second": b} for same in by_job.values() for a, b in permutations(same, 2)]
    results = {}

    def replay(run):
        """Many pairs make just the same writes, and are replayed once."""
        own = rules.get(run["kind"], [])
        writes = ([s["writes"] for s in r["steps"] if s["writes"]] for r in (run, run["second"]))
        name = repr([kinds and run["kind"], *writes])
        if name not in results:
            results[name] = office.replay(run, second=run["second"], rules=own)
        return results[name]

    return tally(pairs, replay)


def with_suggested_rules(office, runs, kinds):
    """Rules are drawn from the right answers of each kind's first five jobs."""
    rules, seen = {}, set()
    for kind, jobs in kinds.items():
        first = list(jobs)[: len(jobs) // 2]
        rules[kind] = suggest_rules(office.changes_of(jobs[request]) for request in first)
        seen.update(first)
    others = [run for run in runs if run["request"] not in seen]
    return tally(others, lambda run: office.replay(run, rules=rules[run["kind"]]))


def main():
    start, runs = read_data(DATA / "workbench")
    kinds = jobs_by_kind(runs)
    best = [run for run in runs if run["model"].startswith("gpt-4")]
    checks = {
        "Each job's expected changes": lambda o: with_changes(o, runs),
        "Rules for each kind of job": lambda o: with_rules(o, runs, kinds),
        "The same, going on after a refusal": lambda o: with_rules(o, runs, kinds, goes_on=True),
        "`suggest_rules`, on unseen jobs": lambda o: with_suggested_rules(o, runs, kinds),
        "A second opinion": lambda o: with_second_opinion(o, runs),
        "GPT-4 alone: rules": lambda o: with_rules(o, best, kinds),
        "GPT-4 alone: a second opinion": lambda o: with_second_opinion(o, best),
        "GPT-4 alone: both": lambda o: with_second_opinion(o, best, kinds),
    }
    columns = "Harmful runs that leave no trace", "Correct runs stopped", "Of those that write"
    header("Database", "Checked with", *columns)
    with Postgres() as server:
        for database in sys.argv[1:] or ["SQLite", "PostgreSQL"]:
            for number, (name, check) in enumerate(checks.items()):
                address = database == "PostgreSQL" and server.create_database(f"office_{number}")
                with office(start, address) as opened:
                    parts = check(opened)
                row(
                    database, name, *(f"{n:,} of {total:,} ({n / total:.1%})" for n, total in parts)
                )


if __name__ == "__main__":
    if DATA.is_dir():
        main()
    else:
        print("Skipped WorkBench: set COPILOT_TOOLS_TEST_DATA.", file=sys.stderr)
