import asyncio
import gc
import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    Outcome,
    Task,
    TaskListState,
    TaskState,
    add_tasks,
    get_current_task,
    make_task_tool,
    task_lists,
    task_workers,
    verify_state,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.scheduler.loop import Scheduler
from copilot_tools.testing import task_call, tool_call
from copilot_tools.verify import NewRecords
from tests.helpers import DONE, NEXT, add, agent, by_turn, chain, found, lists
from tests.run_modes import sync_and_async


def setting(*names):
    return {"tasks": [Task(name, changes={name: 1}) for name in names]}


def test_each_task_gets_a_fresh_conversation(run):
    prompts = []

    def script(messages):
        prompts.append([message.text for message in messages])
        return f"Did {messages[0].text}."

    final = run(task_workers(agent(script, [], None)), {"messages": "Hi", "tasks": list("abc")})
    assert prompts == [["a"], ["b"], ["c"]]
    assert [task["result"] for task in final["tasks"]] == ["Did a.", "Did b.", "Did c."]
    assert "Done (3)" in final["messages"][-1].text


def test_a_worker_with_the_tool_must_mark_its_task(run):
    scripts = {
        "done": by_turn(DONE, "end"),
        "silent": by_turn("All done!"),
        "failed": by_turn(task_call("mark_failed", note="no stock"), "end"),
    }
    worker = agent(lambda messages: scripts[messages[0].text.split()[0]](messages))
    final = run(task_workers(worker, concurrency=3), {"tasks": list(scripts)})
    assert [(t["status"], t["attempts"], t["result"]) for t in final["tasks"]] == [
        ("done", 0, None),
        ("failed", 3, "The worker ended without mark_done."),
        ("failed", 0, "no stock"),
    ]


def test_an_exception_is_retried_then_fails_that_task_alone(run):
    tries, keys = Counter(), set()

    def worker(state):
        title = state["messages"][-1].text
        tries[title] += 1
        keys.add(get_current_task(state)["idempotency_key"])
        if title == "broken" or (title == "flaky" and tries[title] == 1):
            raise OSError("disk")

    tasks = ["flaky", "broken", "fine", Task("after", depends_on=["broken"])]
    final = run(task_workers(worker, repeatable=True, concurrency=2), {"tasks": tasks})
    assert task_lists(final) == lists(["after"], done=["fine", "flaky"], failed=["broken"])
    assert tries == {"flaky": 2, "broken": 3, "fine": 1} and len(keys) == 3
    assert final["tasks"][1]["result"] == "OSError: disk"
    assert 'or unknown task (1): "after"' in final["messages"][-1].text


def test_only_a_done_outcome_completes_a_task(run):
    graph = task_workers(lambda state: Outcome(state["current_task"], "Asked."))
    final = run(graph, {"tasks": ["done", "requested", "partial", "failed"]})
    assert task_lists(final) == lists(done=["done"], failed=["requested", "partial", "failed"])


def test_a_verified_worker_that_fails_its_verification_is_not_done(run):
    worker = with_verification(chain(TaskState, lambda _: {}), world={"n": 0}, changes={"n": 1})
    assert task_lists(run(task_workers(worker), {"tasks": ["a"]})) == lists(failed=["a"])


@sync_and_async
def test_order_is_exact_on_one_worker(run):
    order, titles = [], [str(n) for n in range(150)]
    tasks = [Task("last", depends_on=["149"]), *titles, Task("first", priority=1)]
    run(task_workers(lambda state: order.append(state["current_task"])), {"tasks": tasks})
    assert order == ["first", *titles[:149], "149", "last"]


def test_concurrency_is_reached_and_never_passed(run):
    together, lock, active, peak = threading.Barrier(16, timeout=30), threading.Lock(), 0, 0

    def worker(_):
        nonlocal active, peak
        with lock:
            active += 1
            peak = max(peak, active)
        together.wait()
        with lock:
            active -= 1

    nested = chain(TaskState, task_workers(worker, concurrency=16, max_attempts=1))
    final = run(nested, {"messages": [], "tasks": ["t"] * 48})
    assert peak == 16 and len(task_lists(final)["done_tasks"]) == 48


def test_one_slow_task_does_not_idle_the_rest(run):
    others_done, count = threading.Event(), iter(range(1, 100))

    def worker(state):
        if state["current_task"] == "slow":
            assert others_done.wait(30)
        elif next(count) == 30:
            others_done.set()

    final = run(
        task_workers(worker, concurrency=2, max_attempts=1), {"tasks": ["slow"] + ["t"] * 30}
    )
    assert task_lists(final)["failed_tasks"] == []


def test_added_tasks_join_the_queue_once_even_on_a_retry(run):
    def script(messages):
        if messages[0].text.startswith("child"):
            return by_turn(DONE, "end")(messages)
        marks = [DONE, NEXT] if "earlier attempt" in messages[0].text else []
        return by_turn([add("child", "child"), *marks], "end")(messages)

    final = run(task_workers(agent(script), concurrency=2), {"tasks": ["a", "b"]})
    found = [(task["title"], task["status"]) for task in final["tasks"]]
    assert found == [(title, "done") for title in ["a", "b"] + ["child"] * 4]


def test_a_function_adds_tasks_and_a_bad_one_is_refused_by_name(run):
    def worker(state):
        if state["current_task"] == "a":
            return add_tasks(state, [Task("c", depends_on=["b"]), Task("x", depends_on=["ghost"])])
        return None

    final = run(task_workers(worker), {"tasks": ["a", "b"]})
    assert task_lists(final) == lists(done="abc", failed=["x"])
    assert "'ghost'" in final["tasks"][-1]["result"]


def test_an_agent_with_the_middleware_stops_at_its_own_task(run):
    def script(messages):
        first = [add("child"), DONE] if messages[1].text == "a" else [DONE]
        return by_turn(first, "end")(messages)

    worker = agent(script, [], None, middleware=[TaskQueueMiddleware(auto_advance=True)])
    assert task_lists(run(task_workers(worker), {"tasks": ["a"]})) == lists(done=["a", "child"])


@pytest.mark.parametrize("kind", ["function", "agent"])
@pytest.mark.parametrize("verified", [False, True])
def test_interrupts_pause_and_resume(run, thread, kind, verified):
    world, starts = dict.fromkeys("abc", 0), Counter()

    @tool
    def work(title: str) -> str:
        """Do it."""
        starts[title] += 1
        world[title] = 1 if title == "a" else interrupt(title)
        return "ok"

    worker = {
        "function": lambda state: work.func(state["current_task"]),
        "agent": agent(lambda m: by_turn(tool_call("work", title=m[0].text), "end")(m), [work]),
    }[kind]
    graph = task_workers(worker, concurrency=2, world=world, checkpointer=InMemorySaver())
    graph = with_verification(graph, world=world) if verified else graph
    pauses = run(graph, setting(*"abc"), thread)["__interrupt__"]
    assert sorted(pause.value for pause in pauses) == ["b", "c"]
    final = run(graph, Command(resume={pause.id: 1 for pause in pauses}), thread)
    assert task_lists(final) == lists(done="abc") and starts == {"a": 1, "b": 2, "c": 2}
    assert not verified or final["verification"]["passed"]


def test_a_change_that_no_task_claims_blames_no_task(run):
    world = {"a": 0, "b": 0, "other": 0}

    def worker(state):
        world[state["current_task"]] = world["other"] = 1

    graph = with_verification(task_workers(worker, concurrency=2, world=world), world=world)
    final = run(graph, setting(*"ab"))
    assert task_lists(final) == lists(done="ab")
    assert found(final) == [("side_effect", ("other",))]


def test_a_lone_worker_answers_for_the_whole_world(run):
    world = {"a": 0, "b": 0, "other": 0}

    def worker(state):
        world[state["current_task"]] = world["other"] = 1

    final = run(task_workers(worker, world=world), setting(*"ab"))
    assert task_lists(final) == lists(done="b", failed="a")


def test_parallel_tasks_each_expect_their_own_new_record(run):
    world, ids = {"refunds": {}}, iter(range(100))

    def worker(state):
        if (title := state["current_task"]) != "lazy":
            world["refunds"][next(ids)] = {"order": title}

    tasks = [Task(t, changes={"refunds": NewRecords({"order": t})}) for t in ("a", "b", "lazy")]
    graph = with_verification(task_workers(worker, concurrency=3, world=world), world=world)
    final = run(graph, {"tasks": tasks})
    assert task_lists(final) == lists(done="ab", failed=["lazy"])
    assert found(final) == [
        ("missing", ("refunds", "<new 1>")),
        ("missing", ("failed_tasks", "lazy")),
    ]


def test_the_workers_own_tool_can_do_the_checking(run):
    worker = agent(by_turn(DONE, DONE, "end"), [make_task_tool(world={"a": 0}, max_attempts=2)])
    final = run(task_workers(worker, world={"a": 0}), setting("a"))
    assert task_lists(final) == lists(failed="a") and "still 0" in final["tasks"][0]["result"]


@sync_and_async
def test_a_thousand_tasks_with_a_tenth_throwing_or_lying_once(run):
    titles = [f"t{n}" for n in range(1000)]
    chance = random.Random(7)
    faults = {title: chance.choice(["throw", "lie"]) for title in chance.sample(titles, 100)}
    world = dict.fromkeys(titles, 0)

    def worker(state):
        fault = faults.pop(state["current_task"], None)
        if fault == "throw":
            raise RuntimeError("boom")
        world[state["current_task"]] += fault is None
        return "Done."

    graph = with_verification(
        task_workers(worker, repeatable=True, concurrency=16, world=world), world=world
    )
    final = run(graph, setting(*titles))
    assert sorted(task_lists(final)["done_tasks"]) == sorted(titles)
    assert set(world.values()) == {1} and final["verification"]["passed"]
    assert sum(task["attempts"] for task in final["tasks"]) == 100


@pytest.mark.slow
def test_ten_thousand_tasks_on_one_worker():
    final = chain(TaskState, task_workers(lambda _: None)).invoke({"tasks": ["t"] * 10_000})
    assert len(task_lists(final)["done_tasks"]) == 10_000


def test_stop_on_leaves_the_rest_open_for_a_resume(thread):
    ran, down = [], {"c"}

    def worker(state):
        if state["current_task"] in down:
            raise ConnectionError("down")
        ran.append(state["current_task"])

    with SqliteSaver.from_conn_string(":memory:") as saver:
        graph = task_workers(
            worker, repeatable=True, stop_on=(ConnectionError,), checkpointer=saver
        )
        with pytest.raises(ConnectionError):
            graph.invoke({"tasks": list("abcde")}, thread)
        assert ran == ["a", "b"]
        with pytest.raises(ConnectionError) as still_down:
            graph.invoke(None, thread)
        assert "down" in str(still_down.value)
        down.clear()
        assert task_lists(graph.invoke(None, thread)) == lists(done="abcde")
    assert sorted(ran) == list("abcde")


def test_progress_events():
    async def worker(state):
        return state["current_task"] != "b"

    graph = task_workers(worker, repeatable=True, max_attempts=2)

    async def collect():
        return [event async for event in graph.astream({"tasks": ["a", "b"]}, stream_mode="custom")]

    for events in (
        graph.stream({"tasks": ["a", "b"]}, stream_mode="custom"),
        asyncio.run(collect()),
    ):
        assert [f"{event['title']} {event['event']}" for event in events] == [
            *("a started", "a done", "b started", "b retry", "b started", "b failed")
        ]
    events = agent([add("a"), NEXT, DONE, "end"]).stream({"messages": "Go"}, stream_mode="custom")
    assert [event["event"] for event in events] == ["added", "started", "done"]


def process_id(_):
    return os.getpid()


@pytest.mark.slow
@sync_and_async
def test_a_process_pool_runs_the_tasks(run):
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        final = run(task_workers(process_id, concurrency=2, executor=pool), {"tasks": list("abc")})
        with pytest.raises(TypeError, match="module-level function"):
            task_workers(lambda _: None, executor=pool)
    assert task_lists(final) == lists(done="abc")
    assert str(os.getpid()) not in {task["result"] for task in final["tasks"]}


def test_a_developers_mistakes_raise_early():
    with pytest.raises(ValueError, match="concurrency"):
        task_workers(print, concurrency=0)
    with pytest.raises(ValueError, match="needs TaskState"):
        task_workers(agent([], state=TaskListState))
    with pytest.raises(ValueError, match="world="):
        task_workers(lambda _: None).invoke(setting("a"))
    with pytest.raises(ValueError, match="as `tasks`"):
        task_workers(lambda _: None).invoke({"tasks_to_process": ["a"]})


def test_failure_is_read_from_whatever_the_worker_gives_back(run):
    quitter = agent(lambda _: "All done!", [], None, middleware=[TaskQueueMiddleware()])
    for worker in (
        agent(lambda _: "All done!").with_retry(),
        lambda state: quitter.invoke(state),
        lambda _: verify_state(start={}, final={"n": 1}),
        lambda _: {"response": {"error": "no stock"}},
        lambda _: {"response": {"outcome": {"status": "requested", "summary": "Asked."}}},
    ):
        assert task_lists(run(task_workers(worker), {"tasks": ["a"]})) == lists(failed="a")


def test_a_graph_worker_adds_tasks_that_depend_on_each_other(run):
    def node(state):
        more = [Task("c", depends_on=["b"], priority=1), "b"]
        return {"tasks": more} if state["current_task"] == "a" else {}

    final = run(task_workers(chain(TaskState, node)), {"tasks": ["a"]})
    assert task_lists(final) == lists(done="abc")


def test_tasks_that_name_the_same_change_take_turns(run):
    world = {"log": []}
    graph = task_workers(lambda _: world["log"].append("x"), concurrency=2, world=world)
    final = run(graph, {"tasks": [Task(t, changes={"log": NewRecords("x")}) for t in "ab"]})
    assert task_lists(final) == lists(done="ab") and world["log"] == ["x", "x"]


def test_a_steps_input_is_plain_data_and_a_batch_does_not_outlive_its_run():
    batches = lambda: sum(isinstance(found, Scheduler) for found in gc.get_objects())  # noqa: E731
    gc.collect()
    before = batches()
    events = task_workers(lambda _: "ok").stream({"tasks": ["a"]}, stream_mode="tasks")
    sent = [json.dumps(e["input"]) for e in events if e["name"] == "work" and "input" in e]
    gc.collect()
    assert len(sent) == 1 and batches() <= before


def test_a_workers_own_step_limit_holds():
    endless = agent(lambda _: NEXT).with_config(recursion_limit=6)
    (task,) = task_workers(endless, max_attempts=1).invoke({"tasks": ["a"]})["tasks"]
    assert "Recursion limit of 6" in task["result"]


def test_a_chain_of_tasks_outlasts_langchains_default_step_limit(run):
    tasks = ["0", *(Task(str(n + 1), depends_on=[str(n)]) for n in range(14))]
    workers = task_workers(lambda _: "ok")
    for graph in (workers, with_verification(workers, world={}), chain(TaskState, workers)):
        assert len(task_lists(run(graph, {"tasks": tasks}))["done_tasks"]) == 15
