"""No work is lost or repeated around a pause, a crash or bad input."""

import asyncio
import gc
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.shallow import ShallowPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from copilot_tools import (
    SetupError,
    Task,
    TaskListState,
    TaskState,
    add_tasks,
    get_current_task,
    task_lists,
    task_workers,
    with_verification,
)
from copilot_tools.verify import NewRecords
from tests.helpers import DONE, NEXT, agent, chain, found, lists, statuses

SHAPES = {
    "alone": lambda workers, saver: workers.copy({"checkpointer": saver}),
    "verified": lambda workers, saver: with_verification(SHAPES["alone"](workers, saver), world={}),
    "a node": lambda workers, saver: chain(TaskState, lambda _: {}, workers, checkpointer=saver),
    "a verified node": lambda w, saver: with_verification(SHAPES["a node"](w, saver), world={}),
}


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def saver(request):
    if request.param == "memory":
        yield InMemorySaver()
    elif request.param == "sqlite":
        with SqliteSaver.from_conn_string(":memory:") as checkpointer:
            yield checkpointer
    else:
        with PostgresSaver.from_conn_string(request.getfixturevalue("postgres")) as checkpointer:
            checkpointer.setup()
            yield checkpointer


def held_up(shape, saver, thread, how):
    """A run of 100 tasks that has crashed or paused at the 91st."""
    ran, once = Counter(), [True]

    def worker(state):
        if state["current_task"] == "90" and once and once.pop():
            interrupt("?") if how == "pause" else 1 / 0
        ran[state["current_task"]] += 1

    graph = SHAPES[shape](
        task_workers(worker, stop_on=(ZeroDivisionError,), repeatable=how == "crash"), saver
    )
    with pytest.raises(ZeroDivisionError) if how == "crash" else nullcontext():
        graph.invoke({"tasks": [str(n) for n in range(100)]}, thread, durability="sync")
    return graph, ran


@pytest.mark.parametrize("how", ["crash", "pause"])
@pytest.mark.parametrize("shape", ["alone", "verified", "a verified node"])
def test_a_fresh_start_on_an_unfinished_run_is_refused(saver, thread, shape, how):
    graph, ran = held_up(shape, saver, thread, how)
    right_call = r"invoke\(Command\(resume=" if how == "pause" else r"invoke\(None"
    for call in (
        lambda: graph.invoke({"tasks": ["new"]}, thread),
        lambda: graph.invoke({"messages": "Go on."}, thread),
        lambda: graph.update_state(thread, {"tasks": ["new"]}),
        lambda: graph.update_state(graph.get_state(thread).config, {"tasks": ["new"]}),
    ):
        with pytest.raises(SetupError, match=right_call):
            call()
    graph.invoke(Command(resume=1) if how == "pause" else None, thread)
    final = graph.invoke({"tasks": ["new"]}, thread)
    assert len(task_lists(final)["done_tasks"]) == len(ran) == 101 and set(ran.values()) == {1}


def test_the_refusal_holds_in_every_run_mode(run, thread):
    graph, _ = held_up("verified", InMemorySaver(), thread, "pause")
    with pytest.raises(SetupError):
        run(graph, {"tasks": ["new"]}, thread)
    with pytest.raises(SetupError):
        asyncio.run(graph.aupdate_state(thread, {"tasks": ["new"]}))
    with pytest.raises(SetupError, match="changes the queue"):
        run(graph, Command(resume=1, update={"tasks": ["new"]}), thread)


@pytest.mark.parametrize("how", ["crash", "pause"])
@pytest.mark.parametrize("by", ["input", "update_state"])
def test_as_a_node_it_takes_over_from_the_run_that_was_abandoned(saver, thread, how, by):
    graph, ran = held_up("a node", saver, thread, how)
    if by == "update_state":
        graph.update_state(thread, {"tasks": ["new"]})
    final = graph.invoke({"tasks": ["new"]} if by == "input" else None, thread)
    assert len(task_lists(final)["done_tasks"]) == len(ran) == 101 and set(ran.values()) == {1}


def test_a_task_that_is_taken_over_keeps_its_true_start(run, thread):
    world, outage = {"refunds": {}}, [ConnectionError()]

    def worker(state):
        world["refunds"].setdefault(get_current_task(state)["idempotency_key"], "A17")
        if outage:
            raise outage.pop()

    graph = SHAPES["a node"](
        task_workers(worker, repeatable=True, world=world, stop_on=(OSError,)), InMemorySaver()
    )
    with pytest.raises(ConnectionError):
        run(graph, {"tasks": [Task("a", changes={"refunds": NewRecords("A17")})]}, thread)
    assert statuses(run(graph, {"messages": "Go on."}, thread)) == {"a": "done"}


def test_a_private_queue_is_not_taken_for_an_earlier_one_with_the_same_titles(thread):
    ran = []
    steps = task_workers(lambda s: interrupt("?") if s["current_task"] == "b" else ran.append(1))
    graph = chain(
        TaskState, lambda _: steps.invoke({"tasks": ["a", "b"]}), checkpointer=InMemorySaver()
    )
    for customer in ("Ann", "Bob"):
        graph.invoke({"messages": customer}, thread)
    assert ran == [1, 1]


def test_tasks_can_be_added_with_a_resume_or_to_a_finished_thread(thread):
    graph, ran = held_up("alone", InMemorySaver(), thread, "pause")
    graph.invoke(Command(resume=1, update={"tasks": ["x"]}), thread)
    graph.update_state(thread, {"tasks": ["y"]})
    assert len(task_lists(graph.invoke(None, thread))["done_tasks"]) == sum(ran.values()) == 102


@pytest.mark.parametrize(
    "bad", [Task("d", depends_on=["typo"]), {"title": "d", "prio": 1}, "\udce9"], ids=ascii
)
@pytest.mark.parametrize("by", ["input", "command", "update_state"])
@pytest.mark.parametrize("ours", [True, False], ids=["task_workers", "any graph"])
def test_bad_input_is_refused_and_the_thread_stays_usable(saver, thread, ours, by, bad):
    workers = task_workers(lambda _: "ok")
    graph = SHAPES["alone" if ours else "a node"](workers, saver)
    graph.invoke({"tasks": ["a"]}, thread)
    stored, given = len(list(saver.list(thread))), {"tasks": [bad]}
    threads = set(threading.enumerate())
    with pytest.raises(ValueError, match="Task "):
        if by == "update_state":
            graph.update_state(thread, given)
        else:
            graph.invoke(Command(update=given) if by == "command" else given, thread)
    # LangGraph leaves its thread pool open when a reducer refuses a `Command`. Python 3.11
    # deadlocks if it collects that pool later, at a moment when a thread is starting.
    while set(threading.enumerate()) - threads:
        gc.collect()
    assert not ours or len(list(saver.list(thread))) == stored
    if isinstance(bad, dict):  # a checkpointer stores a lone surrogate as a question mark
        assert task_lists(graph.get_state(thread).values) == lists(done="a")
    assert statuses(graph.invoke({"tasks": ["e"]}, thread))["e"] == "done"
    assert len(list(graph.get_state_history(thread))) > 3


def test_deep_data_is_worked_up_to_a_stated_limit(thread):
    def nested(depth):
        return [nested(depth - 1)] if depth else 0

    graph = task_workers(lambda s: len(get_current_task(s)["data"]), checkpointer=InMemorySaver())
    assert statuses(graph.invoke({"tasks": [Task("a", data=nested(200))]}, thread)) == {"a": "done"}
    with pytest.raises(ValueError, match="over 200 levels"):
        Task("a", data=nested(201))


@pytest.mark.parametrize("from_node", [False, True])
@pytest.mark.parametrize("again", [Task("bad", id="1"), Task("good", id="2", data="other")])
def test_a_task_sent_again_that_does_not_run_fails_that_turn(thread, from_node, again):
    ran, plan = [], [Task("bad", id="1"), Task("good", id="2")]
    workers = task_workers(lambda s: ran.append(1) or s["current_task"] != "bad", max_attempts=1)
    first = lambda state: add_tasks(state, plan) if from_node else {}  # noqa: E731
    graph = with_verification(
        chain(TaskState, first, workers, checkpointer=InMemorySaver()), world={}
    )

    def turn(*tasks):
        plan[:] = tasks
        return found(
            graph.invoke({"messages": "Go."} if from_node else {"tasks": list(tasks)}, thread)
        )

    assert turn(*plan) == [("missing", ("failed_tasks", "bad"))]
    assert turn(again) == [("missing", ("resent_tasks", again["title"]))]
    assert turn(Task("good", id="2")) == [] and len(ran) == 2


@pytest.mark.filterwarnings("ignore:ShallowPostgresSaver")
def test_a_checkpointer_that_would_lose_tasks_is_refused(postgres, thread):
    with ShallowPostgresSaver.from_conn_string(postgres) as shallow:
        shallow.setup()
        for build in (
            lambda: task_workers(print, checkpointer=shallow),
            lambda: with_verification(agent([], checkpointer=shallow)),
            lambda: SHAPES["a node"](task_workers(print), shallow).invoke({"tasks": ["a"]}, thread),
            lambda: agent([NEXT], checkpointer=shallow).invoke({"messages": "Go."}, thread),
        ):
            with pytest.raises(SetupError, match="ShallowPostgresSaver keeps only"):
                build()
        plain_lists = agent([NEXT, "."], state=TaskListState, checkpointer=shallow)
        job = {"messages": "Go.", "tasks_to_process": ["a"]}
        assert plain_lists.invoke(job, {"configurable": {"thread_id": "2"}})["current_task"] == "a"


def test_nested_queues_have_keys_of_their_own_that_last_through_a_retry(run, thread):
    keys, tries = [], Counter()
    steps = task_workers(lambda state: keys.append(get_current_task(state)["idempotency_key"]))

    def customer(state):
        for _ in range(2):
            steps.invoke({"tasks": [Task("Charge", id="charge")]})
        tries[state["current_task"]] += 1
        return tries[state["current_task"]] > 1

    graph = task_workers(customer, repeatable=True, checkpointer=InMemorySaver())
    run(graph, {"tasks": ["Ann", "Bob"]}, thread)
    assert len(set(keys)) == 4 and keys[:4] == keys[4:]


@pytest.mark.parametrize("in_a_worker", [False, True])
def test_the_branches_of_a_fan_out_have_keys_of_their_own(thread, in_a_worker):
    keys = []
    steps = task_workers(lambda state: keys.append(get_current_task(state)["idempotency_key"]))
    builder = StateGraph(TaskState).add_node(
        "each", lambda _: steps.invoke({"tasks": ["Pay"]}) and {}
    )
    graph = builder.add_conditional_edges(START, lambda _: [Send("each", {})] * 3).compile()
    (task_workers(graph) if in_a_worker else graph).invoke({"tasks": ["all"]}, thread)
    assert len(set(keys)) == 3


def test_plain_lists_give_different_tasks_different_keys():
    first, second = (get_current_task({"current_task": t, "done_tasks": []}) for t in "ab")
    assert first["idempotency_key"] != second["idempotency_key"]


def test_a_verified_agent_keeps_what_it_finished_before_a_crash(thread):
    graph = with_verification(agent([[NEXT, DONE]], checkpointer=InMemorySaver()), world={})
    with pytest.raises(IndexError):
        graph.invoke({"messages": "Go.", "tasks": ["a", "b"]}, thread)
    with pytest.raises(SetupError):
        graph.invoke({"messages": "Go on."}, thread)


@pytest.mark.parametrize("by", ["RetryPolicy", "with_retry"])
def test_a_nested_queues_key_lasts_through_a_nodes_retry(thread, by):
    keys = []

    def charge(state):
        keys.append(get_current_task(state)["idempotency_key"])
        if by == "with_retry" and len(keys) == 1:
            raise ConnectionError

    steps = task_workers(charge, repeatable=True, stop_on=(ConnectionError,)).with_retry(
        wait_exponential_jitter=False
    )

    def node(_):
        steps.invoke({"tasks": ["Charge"]})
        if len(keys) == 1:
            raise ConnectionError

    builder = StateGraph(TaskState).add_node(node, retry_policy=RetryPolicy(0, jitter=False))
    builder.set_entry_point("node").compile().invoke({"messages": []}, thread)
    assert len(keys) == 2 and len(set(keys)) == 1


@pytest.mark.parametrize(("shape", "given"), [("alone", None), ("a node", {"messages": "Go on."})])
def test_a_change_that_landed_before_the_run_broke_off_is_not_made_again(run, thread, shape, given):
    world = {"balance": 100}

    def debit(_):
        world["balance"] -= 10
        raise ConnectionError

    graph = SHAPES[shape](task_workers(debit, world=world, stop_on=(OSError,)), InMemorySaver())
    with pytest.raises(ConnectionError):
        run(graph, {"tasks": [Task("a", changes={"balance": 90})]}, thread)
    (task,) = run(graph, given, thread)["tasks"]
    assert (task["status"], world) == ("failed", {"balance": 90})
    assert "changes had been made" in task["result"] and "worker debit" in task["result"]


def test_a_worker_that_paused_after_its_change_is_not_passed_over(run, thread):
    world = {"n": 0}
    worker = lambda _: world.update(n=1) or interrupt("Keep it?")  # noqa: E731
    graph = task_workers(worker, world=world, checkpointer=InMemorySaver())
    run(graph, {"tasks": [Task("a", changes={"n": 1})]}, thread)
    assert run(graph, Command(resume="Kept."), thread)["tasks"][0]["result"] == "Kept."
