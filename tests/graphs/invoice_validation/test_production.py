"""Real processes, killed; real databases, stopped."""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psycopg
import pytest
import sqlalchemy

from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.storage import exclusive
from tests.graphs.invoice_validation.files import export, write
from tests.servers import Postgres, free_port

pytestmark = pytest.mark.slow
INVOICES = 500
KILLS = int(os.environ.get("COPILOT_TOOLS_KILLS", 2))
STRICT = os.environ | {"LANGGRAPH_STRICT_MSGPACK": "true"}


@pytest.fixture(params=["sqlite", "postgres"])
def new_ledger(request):
    server = request.getfixturevalue("postgres_server") if request.param == "postgres" else None

    def new():
        name = f"ledger_{os.urandom(6).hex()}"
        return server.create_database(name) if server else f"{name}.db"

    return new


def contents(database):
    ledger = Ledger(database)
    try:
        return ledger.rows()
    finally:
        ledger.close()


@contextmanager
def running(*args):
    command = [sys.executable, "-m", *map(str, args)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=STRICT) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def validating(database, rows, *options, module="graphs.invoice_validation"):
    """A run in its own process, handed over once it has recorded `rows` decisions."""
    with running(module, "a.csv", "--db", database, "--json", *options) as process:
        engine = sqlalchemy.create_engine(Ledger(database).url, poolclass=sqlalchemy.NullPool)
        recorded = -1
        while recorded < rows:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
            try:
                with engine.connect() as connection:
                    recorded = connection.scalar(sqlalchemy.text("select count(*) from decisions"))
            except sqlalchemy.exc.DBAPIError:
                continue  # no table yet
        yield process


def undisturbed(command, database):
    command(export("a.csv", INVOICES), "--db", database)
    return contents(database)


@pytest.mark.timeout(1800)
def test_kill_9_loses_nothing_and_repeats_nothing(command, new_ledger):
    expected = undisturbed(command, new_ledger())
    for point in [0, *random.Random(0).sample(range(INVOICES - 150), KILLS - 1)]:
        database = new_ledger()
        with validating(database, point):
            pass
        assert point == 0 or len(contents(database)) < INVOICES  # at 0 the tables may be half made
        assert command("a.csv", "--db", database)["verified"]
        assert contents(database) == expected


def test_after_ctrl_c_the_verification_covers_both_halves(command):
    export("a.csv", INVOICES)
    with validating("invoices.db", 50) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and "same command" in process.stderr.read()
    with closing(sqlite3.connect("invoices.db")) as database, database:
        database.execute("update decisions set total = '6.00' where source = 'a.csv:2'")
    document = command("a.csv", status=1)
    assert [d["actual"] for d in document["verification"]["differences"]] == ["6.00"]
    assert not document["approved_earlier"]  # nobody was ever told to pay the first half


def test_a_second_command_on_one_ledger_is_refused(command, new_ledger):
    database, file = new_ledger(), export("a.csv", 5)
    with exclusive(Ledger(database)):
        assert "Another run is using" in command(file, "--db", database, status=2)
    assert command(file, "--db", database)["verified"]


def test_postgres_stopped_mid_run(command, postgres):
    expected = undisturbed(command, postgres)
    with Postgres() as server:
        database = server.create_database("ledger")
        with validating(database, 100) as process:
            server.stop()
            error = process.communicate()[1]
        assert process.returncode == 2 and "cannot be used" in error and "Traceback" not in error
        assert "cannot be used" in command("a.csv", "--db", database, status=2)
        server.start()
        assert command("a.csv", "--db", database)["verified"] and contents(database) == expected


def test_a_database_locked_mid_run(command):
    expected = undisturbed(command, "other.db")
    # The journal would wait a minute for the lock.
    patience = "import copilot_tools.journal.database as d; d.PATIENCE = 1"
    write("impatient.py", patience, "import graphs.invoice_validation.__main__")
    with (
        validating("invoices.db", 20, module="impatient") as process,
        closing(sqlite3.connect("invoices.db", 60)) as lock,
    ):
        process.send_signal(signal.SIGSTOP)
        lock.execute("pragma busy_timeout = 0")
        while not lock.in_transaction:  # it may have been stopped in the middle of a write
            try:
                lock.execute("begin exclusive")
            except sqlite3.OperationalError:
                for sent in (signal.SIGCONT, signal.SIGSTOP):
                    process.send_signal(sent)
                    time.sleep(0.002)
        process.send_signal(signal.SIGCONT)
        error = process.communicate()[1]
    assert process.returncode == 2 and "locked" in error and "Traceback" not in error
    assert command("a.csv")["verified"] and contents("invoices.db") == expected


def test_a_locked_postgres_table(command, postgres):
    command(export("a.csv", 1), "--db", postgres)
    with psycopg.connect(postgres) as other:
        other.execute("lock table decisions")
        assert "lock timeout" in command(export("a.csv", 5), "--db", postgres, status=2)
    assert command("a.csv", "--db", postgres)["verified"]


def test_a_read_only_database(command, postgres):
    file = export("a.csv", 5)
    read_only = f"{postgres}?options=-cdefault_transaction_read_only%3Don"
    assert "read-only" in command(file, "--db", read_only, status=2)
    assert command(file, "--db", postgres)["verified"]

    command(export("b.csv", 1))
    with closing(sqlite3.connect("invoices.db")) as database:
        database.execute("pragma journal_mode = delete")
    with open("invoices.db", "r+b", buffering=0) as raw:
        # File permissions do not bind root. SQLite also treats this header byte as read-only.
        os.pwrite(raw.fileno(), b"\x03", 18)
        assert "readonly" in command(file, status=2)
        os.pwrite(raw.fileno(), b"\x01", 18)
    assert command(file)["verified"]


def test_a_dask_cluster_with_one_worker_killed(command):
    expected = undisturbed(command, "other.db")
    port = free_port()
    address, local = f"tcp://127.0.0.1:{port}", ("--host", "127.0.0.1", "--no-dashboard")
    web = ("--dashboard-address", "127.0.0.1:0")
    worker = ("distributed.cli.dask_worker", address, *local, *web, "--no-nanny", "--nthreads", 2)
    with (
        running("distributed.cli.dask_scheduler", *local, *web, "--port", port),
        running(*worker) as victim,
        validating("invoices.db", 20, "--scheduler", address) as process,
        running(*worker),
    ):
        victim.kill()  # it has done all the work so far
        output = process.communicate()[0]
    assert json.loads(output)["verified"] and contents("invoices.db") == expected
