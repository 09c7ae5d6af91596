"""Calls that were stored as held, or as half sent, go out as they should in every later release.

`fixtures/effects_N` was stored with version N of the held calls and of the outbox. Each thread is
named for its host. A `paused` one has held its calls, and a `killed` one died in its email's
request. `keys.json` has the `effect_key` of that request.
"""

import json
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
from langgraph.types import Command
from sqlalchemy import create_engine

from copilot_tools import QueueControl
from copilot_tools._errors import NewerVersionError
from copilot_tools.attempts.effects import calls, outbox
from copilot_tools.journal import Journal
from tests.fixtures import effect_jobs, jobs

HOSTS = ["workers", "middleware", "wrapper"]
CALLS = [
    ("pay", Decimal("19.90"), date(2026, 1, 2)),
    ("mail", {"order": 17}),
    ("pay", Decimal("0.10"), date(2026, 1, 3)),
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Given a thread's name: its graph, its config, and the requests that it goes on to make."""
    shutil.copytree(Path(jobs.__file__).parent / "effects_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    engine = create_engine("sqlite:///shop.db")

    def open_thread(name):
        requests = []
        world = Journal(engine) if "journal" in name else None
        host = name.split()[1]
        graph = effect_jobs.paying(saver, host, lambda *made: requests.append(made), world)
        return graph, {"configurable": {"thread_id": name}}, requests

    with jobs.strict_saver("checkpoints.db") as saver:
        yield open_thread
    engine.dispose()


def without_keys(requests):
    return [(name, *args) for name, _, *args in requests]


@pytest.mark.parametrize("host", HOSTS)
def test_held_calls_are_sent_as_they_were_made(stored, host):
    graph, config, requests = stored(f"paused {host}")
    graph.invoke(Command(resume="Yes."), config)
    assert repr(without_keys(requests)) == repr(CALLS)


@pytest.mark.parametrize("host", [*HOSTS, "workers on a journal"])
def test_a_half_sent_outbox_repeats_nothing(stored, host):
    graph, config, requests = stored(f"killed {host}")
    state = graph.invoke(None, config)
    listed = (state["verification"] if host == "wrapper" else state["tasks"][0])["effects"]
    assert [call["status"] for call in listed] == ["sent", "unknown", "held"]
    assert requests == []


@pytest.mark.parametrize("name", ["killed workers", "killed workers on a journal"])
def test_a_retry_sends_the_rest_under_the_keys_that_they_had(stored, name):
    graph, config, requests = stored(name)
    graph.invoke(None, config)
    QueueControl(graph, config).retry(["Refund"])
    assert graph.invoke(None, config)["tasks"][0]["result"] == "Refunded."
    assert without_keys(requests) == CALLS[1:]
    assert requests[0][1] == json.loads(Path("keys.json").read_text())[name]


@pytest.mark.parametrize(
    "module, constant, name, given",
    [
        (calls, "CALL_VERSION", "paused middleware", Command(resume="Yes.")),
        (outbox, "OUTBOX_VERSION", "killed workers", None),
    ],
)
def test_a_release_refuses_what_a_later_one_stored(
    stored, monkeypatch, module, constant, name, given
):
    monkeypatch.setattr(module, constant, 0)
    graph, config, requests = stored(name)
    with pytest.raises(NewerVersionError):
        graph.invoke(given, config)
    assert requests == []
