import gc
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from copilot_tools.attempts.effects import sending
from copilot_tools.scheduler import pacing
from copilot_tools.verify.worlds.objects import FunctionWorld
from tests.run_modes import RUN_MODES
from tests.servers import SCHEMA, Postgres, execute

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the garbage collector from walking every imported module and test, again and again."""
    gc.freeze()


def unavailable(reason):
    """CI has everything, so there a skip would hide a broken set-up."""
    (pytest.fail if os.environ.get("COPILOT_TOOLS_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(
    params=[
        pytest.param(mode, marks=() if mode in ("invoke", "ainvoke") else pytest.mark.slow)
        for mode in RUN_MODES
    ]
)
def run(request):
    """Run a graph, once in each way that LangGraph offers. The quick suite takes two of them."""
    return RUN_MODES[request.param]


@pytest.fixture
def thread():
    return {"configurable": {"thread_id": "one"}}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Making a database for each test is slow, so the quick suite keeps to SQLite."""
    for item in items:
        if "postgres_server" in item.fixturenames or "postgres" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.slow)
    items[:] = [item for item in items if not repeats_version_1(item)]


def repeats_version_1(item):
    """That deprecated mode takes four times as long, so only our own graphs' tests use it."""
    is_of_our_graphs = item.path.name in ("test_dispatch.py", "test_wrapper.py")
    return "astream_events_v1" in item.name.partition("[")[2] and not is_of_our_graphs


@pytest.fixture(scope="session")
def data():
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("COPILOT_TOOLS_TEST_DATA", default)).resolve()
    if not folder.is_dir():
        unavailable("the public test data is absent; set COPILOT_TOOLS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def postgres_server():
    if not Postgres.binaries():
        unavailable("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The URL of a new, empty database."""
    return postgres_server.create_database(f"test_{uuid.uuid4().hex}")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """A small shop, as a SQLite file and as a PostgreSQL URL."""
    sqlite = request.param == "sqlite"
    target = tmp_path / "a shop?.db" if sqlite else request.getfixturevalue("postgres")
    execute(target, SCHEMA)
    return target


@pytest.fixture(autouse=True)
def short_waits(request, monkeypatch):
    """Retries come at once, unless a test asks for `real_waits`."""
    if "real_waits" not in request.fixturenames:
        monkeypatch.setattr(
            pacing, "DEFAULT_POLICY", pacing.DEFAULT_POLICY._replace(initial_interval=0)
        )
        monkeypatch.setattr(sending, "DEFAULT_POLICY", pacing.DEFAULT_POLICY)
        monkeypatch.setattr(FunctionWorld, "lag", 0)
        monkeypatch.setattr("copilot_tools.journal.database.OUTAGE_PATIENCE", 0)


@pytest.fixture
def real_waits():
    """Keep the default retry policy."""


@pytest.fixture(params=["sqlite", "postgres"])
def saver_url(request, tmp_path):
    """Where a checkpointer that several connections share can be."""
    is_sqlite = request.param == "sqlite"
    return f"{tmp_path}/c.db" if is_sqlite else request.getfixturevalue("postgres")
