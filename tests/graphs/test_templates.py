import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk import get_sync_client

from copilot_tools import task_lists, task_workers
from copilot_tools.testing import ScriptedModel
from copilot_tools.verify import as_world
from graphs import refund_desk, team
from tests.helpers import found
from tests.servers import free_port

ROOT = Path(__file__).parents[2]


def test_the_refund_desk_plays_the_three_runs(capsys):
    refund_desk.main()
    verdicts = [line[:6] for line in capsys.readouterr().out.splitlines() if line[6:7] == ":"]
    assert verdicts == ["PASSED", "FAILED", "FAILED"]


def test_the_team_catches_and_mends_a_skipped_refund(run, tmp_path):
    shop = team.create_shop(tmp_path / "shop.db")
    final = run(team.build_graph(team.scripted(), shop), {"messages": "Go."})
    assert final["verification"]["passed"] and len(task_lists(final)["done_tasks"]) == 6
    assert [task["title"] for task in final["tasks"] if task["attempts"]] == ["Refund A04"]


def test_the_team_is_not_verified_if_its_planner_skips_the_orders(tmp_path):
    idle = ScriptedModel(script=["There is nothing to plan."])
    final = team.build_graph(idle, team.create_shop(tmp_path / "shop.db")).invoke(
        {"messages": "Go."}
    )
    assert ("missing", ("orders", "A02", "status")) in found(final)


def test_the_team_is_not_verified_if_its_work_changes_something_else(run, tmp_path):
    shop = team.create_shop(tmp_path / "shop.db")
    with closing(sqlite3.connect(shop)) as database:
        database.execute(
            "create trigger stray after update of status on orders"
            " begin update orders set goods = 'lost' where id = 'A01'; end"
        )
    final = run(team.build_graph(team.scripted(), shop), {"messages": "Go."})
    failed = [task["result"] for task in final["tasks"] if task["status"] == "failed"]
    assert not final["verification"]["passed"] and "orders.A01.goods" in "".join(failed)
    assert as_world(shop).snapshot()["orders"]["A01"]["goods"] == "out"


@pytest.fixture
def server(tmp_path):
    """`langgraph dev` on the project's langgraph.json, plus a few worker graphs."""
    config = json.loads((ROOT / "langgraph.json").read_text())
    config["graphs"] |= {name: f"./echo.py:{name}" for name in ("echo", "quitter", "pool")}
    (tmp_path / "langgraph.json").write_text(json.dumps(config))
    (tmp_path / "echo.py").write_text(
        "from langchain.agents import create_agent\n"
        "from copilot_tools.middleware import TaskQueueMiddleware\n"
        "from copilot_tools.testing import ScriptedModel, task_call\n"
        "def reply(m): return task_call('mark_done', note=m[1].text * 2) if len(m) == 2 else '.'\n"
        "echo = create_agent(ScriptedModel(script=reply), middleware=[TaskQueueMiddleware()])\n"
        "from copilot_tools import TaskState, task_management_tool as tool, task_workers\n"
        "quitter = create_agent(ScriptedModel(script=['.'] * 9), [tool], state_schema=TaskState)\n"
        "from langgraph.types import interrupt\n"
        "pool = task_workers(lambda s: interrupt('?') if s['current_task'] == 'ask' else None)\n"
    )
    url = f"http://127.0.0.1:{(port := free_port())}"
    program = Path(sys.executable).with_name("langgraph")
    command = [program, "dev", "--no-browser", "--no-reload", "--port", str(port)]
    quiet = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true"}
    with (tmp_path / "log").open("w") as log:
        options = {"cwd": tmp_path, "env": os.environ | quiet, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, start_new_session=True, **options)
    try:
        while process.poll() is None:
            try:
                httpx.get(f"{url}/ok", timeout=60)
                break
            except httpx.TransportError:
                time.sleep(0.2)
        assert process.poll() is None, (tmp_path / "log").read_text()
        yield url
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_under_langgraph_server(server):
    client = get_sync_client(url=server, api_key=None)
    for name, given, passed, tasks in [
        ("invoice_validation", {"paths": ["april.csv", "lamps.xml"]}, True, 10),
        ("team", {"messages": "Go."}, True, 6),
        ("refund_desk", refund_desk.JOB, False, 1),
    ]:
        thread = client.threads.create()["thread_id"]
        final = client.runs.wait(thread, name, input=given)
        assert final["verification"]["passed"] is passed
        assert len(task_lists(final)["done_tasks"]) == tasks
        assert client.threads.get_state(thread)["values"]["tasks"] == final["tasks"]
        assistant = client.assistants.search(graph_id=name)[0]["assistant_id"]
        schemas = client.assistants.get_schemas(assistant)
        assert ("paths" if "paths" in given else "tasks") in schemas["input_schema"]["properties"]
    with pytest.raises(Exception, match=r"CannotRun"):
        client.runs.wait(None, "invoice_validation", input={"paths": ["../vendors.csv"]})

    workers = task_workers(RemoteGraph("echo", url=server, api_key=None), concurrency=3)
    final = workers.invoke({"tasks": ["a", "b", "c"]}, {"configurable": {"thread_id": "ours"}})
    assert [task["result"] for task in final["tasks"]] == ["aa", "bb", "cc"]
    quitter = task_workers(RemoteGraph("quitter", url=server, api_key=None))
    assert task_lists(quitter.invoke({"tasks": ["a"]}))["failed_tasks"] == ["a"]
    # The server lends its checkpointer through the config, and a second turn must still work.
    thread = client.threads.create()["thread_id"]
    assert "__interrupt__" in client.runs.wait(thread, "pool", input={"tasks": ["a", "ask"]})
    with pytest.raises(Exception, match=r"unfinished run|SetupError"):
        client.runs.wait(thread, "pool", input={"tasks": ["b"]})
    client.runs.wait(thread, "pool", command={"resume": "yes"})
    final = client.runs.wait(thread, "pool", input={"tasks": ["b"]})
    assert task_lists(final)["done_tasks"] == ["a", "ask", "b"]
