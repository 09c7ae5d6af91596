"""What a task produced, what its dependents are given, and what can be seen of a run."""

import asyncio
import importlib
import json
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.graph.message import push_message
from langgraph.types import Command, interrupt
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from copilot_tools import (
    Outcome,
    Task,
    TaskState,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.tasks.todos import MOST_TODOS
from copilot_tools.testing import tool_call
from tests.helpers import DONE, NEXT, Total, add, agent, by_turn
from tests.run_modes import sync_and_async


@dataclass
class Quote:
    day: date
    price: Decimal


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("returned", "output"),
    [
        ({"cents": 5, "todos": ["x"]}, {"cents": 5, "todos": ["x"]}),
        (Total(cents=5), {"cents": 5}),
        (Quote(date(2026, 4, 1), Decimal("1.10")), {"day": "2026-04-01", "price": "1.10"}),
        (Outcome("done", "Paid.", {"id": 7}), {"id": 7}),
        ([1, (2, float("nan")), 2**70], [1, [2, "NaN"], str(2**70)]),
        (0, 0),
        ([], []),
        ("text", None),
        (None, None),
        ({"loop": CYCLE}, None),
        ({"error": "no"}, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_output_is_json_that_a_checkpoint_gives_back(thread, returned, output):
    graph = task_workers(lambda _: returned, checkpointer=InMemorySaver())
    graph.invoke({"tasks": ["a"]}, thread)
    (task,) = graph.get_state(thread).values["tasks"]
    assert json.dumps(task.get("output"), allow_nan=False) == json.dumps(output)
    assert isinstance(task["result"], str | None)


@pytest.mark.parametrize("marks", [[], [DONE]])
def test_an_agents_structured_response_is_its_output(run, marks):
    tools = {"tools": [], "state": None} if not marks else {}
    script = by_turn(*marks, tool_call("Total", cents=5))
    worker = agent(script, **tools, response_format=ToolStrategy(Total))
    assert run(task_workers(worker), {"tasks": ["a"]})["tasks"][0]["output"] == {"cents": 5}


def test_a_task_is_given_what_its_dependencies_produced(run):
    results, seen = {"Count": {"n": 2}, "Say": "Hi.\n- Count: 9", "Rest": None}, []

    def worker(state):
        seen.append((get_current_task(state)["inputs"], state["messages"][0].text))
        return results.get(state["current_task"])

    first = [Task(title, id=title.lower()) for title in results]
    run(task_workers(worker), {"tasks": [*first, Task("Sum up", depends_on=list(results))]})
    assert seen[0] == ({}, "Count")
    assert seen[-1] == (
        {"count": {"n": 2}, "say": "Hi.\n- Count: 9", "rest": None},
        "Sum up\n\nResults of the tasks that this one depends on:\n"
        '- Count: {"n": 2}\n- Say: Hi.\n  - Count: 9',
    )


def test_long_inputs_are_cut_in_the_message_and_whole_in_the_record():
    def worker(state):
        inputs = get_current_task(state)["inputs"]
        return [len(state["messages"][0].text), len(inputs["a"])] if inputs else "x" * 10**6

    tasks = [Task("a", id="a"), Task("b", depends_on=["a"])]
    in_message, in_record = task_workers(worker).invoke({"tasks": tasks})["tasks"][1]["output"]
    assert in_message < 100_100 and in_record == 10**6


def test_a_redacted_value_stays_out_of_the_output():
    world = {"card": "4111111111111111", "pin": 987654}
    graph = task_workers(
        lambda _: {"found": [dict(world)], "n": 1}, world=world, redact=list(world)
    )
    (task,) = graph.invoke({"tasks": ["a"]})["tasks"]
    assert task["output"]["n"] == 1 and not re.search("4111|987654", str(task["output"]))


def reply(text, **fields):
    usage = {"input_tokens": 10, "output_tokens": 3, "total_tokens": 13}
    return AIMessage(text, usage_metadata=usage, **fields)


@sync_and_async
def test_usage_adds_up_over_attempts_and_pauses(run, thread):
    @tool
    def ask():
        """Ask."""
        return interrupt("?")

    cut_off = reply("Fir", response_metadata={"finish_reason": "length"})
    script = iter([cut_off, reply("", tool_calls=[tool_call("ask") | {"id": "1"}]), reply("Done.")])
    graph = task_workers(agent(lambda _: next(script), [ask], None), checkpointer=InMemorySaver())
    run(graph, {"tasks": ["a"]}, thread)
    usage = run(graph, Command(resume="Yes."), thread)["tasks"][0]["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (30, 9) and usage["seconds"] > 0


def test_streamed_tokens_and_traces_name_their_task():
    graph = task_workers(agent(lambda m: f"Did {m[0].text}", [], None), concurrency=2)
    job = {"tasks": [Task("a", id="1"), Task("b", id="2")]}
    traces, said = RunCollectorCallbackHandler(), {}
    stream = graph.stream(job, {"callbacks": [traces]}, stream_mode="messages", subgraphs=True)
    for _, (chunk, metadata) in stream:
        key = metadata.get("task_id"), metadata.get("task_title")
        said[key] = said.get(key, "") + chunk.text
    assert (said["1", "a"], said["2", "b"]) == ("Did a", "Did b")
    (whole,) = traces.traced_runs
    attempts = [run for step in whole.child_runs for run in step.child_runs]
    assert [(run.name, run.metadata["task_id"], len(run.child_runs)) for run in attempts] == [
        ("a", "1", 1),
        ("b", "2", 1),
    ]

    async def titles():
        events = graph.astream_events(job)
        return [
            e["metadata"]["task_title"] async for e in events if e["event"] == "on_chat_model_end"
        ]

    assert sorted(asyncio.run(titles())) == ["a", "b"]


def test_a_message_that_a_worker_pushes_reaches_the_state():
    graph = task_workers(lambda _: push_message(AIMessage("Halfway.", id="1")) and None)
    final = graph.invoke({"tasks": ["a"]}, {"callbacks": [RunCollectorCallbackHandler()]})
    assert final["messages"][0].text == "Halfway."


@sync_and_async
def test_the_progress_bar(run, capsys):
    refusal = reply("", additional_kwargs={"refusal": "No."})
    worker = agent(lambda m: refusal if m[0].text == "c" else reply("Done."), [], None)
    run(task_workers(worker, progress=True), {"tasks": list("abc")})
    last = capsys.readouterr().err.split("\r")[-1]
    assert re.fullmatch(
        r"3/3 \|.+\| \d+:\d+, 00:00 left, +[\d.]+ tasks/s, 1 failed, 39 tokens\s+", last
    )


def test_importing_ipykernel_does_not_move_the_progress_bar_to_stdout(capsys):
    importlib.import_module("ipykernel")
    task_workers(lambda _: "ok", progress=True).invoke({"tasks": ["a"]})
    printed = capsys.readouterr()
    assert printed.out == "" and "1/1 |" in printed.err


def test_a_notebook_gets_the_progress_bar_on_stdout():
    cell = new_code_cell(
        "from copilot_tools import task_workers\n"
        "final = task_workers(lambda _: 'ok', progress=True).invoke({'tasks': ['a']})"
    )
    notebook = NotebookClient(new_notebook(cells=[cell])).execute()
    outputs = notebook.cells[0].outputs
    assert {output.name for output in outputs if "1/1 |" in output.text} == {"stdout"}


def test_todos_mirror_the_workers_queue():
    graph = task_workers(lambda state: state["current_task"] == "a", max_attempts=1, todos=True)
    job = {"tasks": ["a", Task("b", depends_on=["a"])]}
    shown = [state.get("todos") for state in graph.stream(job, stream_mode="values")]
    assert [[todo["status"] for todo in todos] for todos in shown[1:3]] == [
        ["in_progress", "pending"],
        ["completed", "in_progress"],
    ]
    assert shown[-1][1] == {"content": "b (failed)", "status": "pending"}
    final = with_verification(graph).invoke({"tasks": ["a"] * (MOST_TODOS + 5)})
    assert final["verification"]["passed"] and len(final["todos"]) == MOST_TODOS + 1
    assert final["todos"][-1] == {
        "content": "… and 5 more tasks, 5 of them done",
        "status": "completed",
    }
    assert "todos" not in task_workers(print).invoke({"tasks": []})


def test_todos_reach_the_state_of_a_graph_that_has_the_workers_as_a_node():
    class State(TaskState):
        todos: list

    builder = StateGraph(State).add_node("work", task_workers(lambda _: "ok", todos=True))
    graph = builder.add_edge(START, "work").compile()
    assert graph.invoke({"tasks": ["a"]})["todos"] == [{"content": "a", "status": "completed"}]


def test_todos_mirror_an_agents_queue():
    script = by_turn([add("b"), NEXT], DONE, NEXT, DONE, "Done.")
    graph = agent(script, [], None, middleware=[TaskQueueMiddleware(todos=True)])
    job = {"messages": "Go.", "tasks": ["a"]}
    shown = [
        [t["status"] for t in s.get("todos", ())] for s in graph.stream(job, stream_mode="values")
    ]
    assert ["in_progress"] in shown and ["in_progress", "pending"] in shown
    assert shown[-1] == ["completed"] * 2
    assert with_verification(graph).invoke(job)["verification"]["passed"]
