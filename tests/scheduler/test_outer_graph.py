"""Finished tasks stay finished, whatever the graph around the workers does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import RetryPolicy, interrupt

from copilot_tools import SetupError, Task, TaskState, task_workers, with_verification
from tests.attempts.test_durability import queue_agent
from tests.helpers import chain, statuses


def tasks(ids):
    return {"tasks": [Task(name, id=name) for name in ids]}


def retried(node):
    policy = RetryPolicy(0, jitter=False, retry_on=ConnectionError)
    builder = StateGraph(TaskState).add_node("work", node, retry_policy=policy)
    return builder.set_entry_point("work").compile(InMemorySaver())


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("is_verified", [False, True])
def test_a_nodes_retry_policy_is_refused(run, thread, is_verified, repeatable):
    ran = []

    def worker(state):
        ran.append(state["current_task"])
        if ran == ["a", "b"]:
            raise ConnectionError

    workers = task_workers(worker, stop_on=(ConnectionError,), repeatable=repeatable)
    graph = retried(with_verification(workers, world={}) if is_verified else workers)
    with pytest.raises(SetupError, match="retry_policy"):
        run(graph, tasks("abc"), thread)
    assert statuses(run(graph, None, thread))["b"] == ("done" if repeatable else "failed")
    assert ran == list("abbc" if repeatable else "abc")


def test_an_agent_that_its_node_retries_keeps_its_finished_tasks(thread):
    sent, errors = [], [ConnectionError()]

    def break_once():
        if errors:
            raise errors.pop()

    graph = retried(queue_agent(lambda: sent.append(1), before_the_end=break_once))
    final = graph.invoke({"messages": "Go.", **tasks("ab")}, thread)
    assert statuses(final) == {"a": "done", "b": "done"} and len(sent) == 2


def test_new_input_does_not_let_an_earlier_stage_redo_a_later_ones_tasks(thread):
    ran = []

    def worker(state):
        if state["current_task"] == "c":
            interrupt("Go on?")
        ran.append(state["current_task"])

    stages = task_workers(worker), lambda _: tasks("bcd"), task_workers(worker)
    graph = chain(TaskState, *stages, checkpointer=InMemorySaver())
    for given in (tasks("a"), {"messages": "Any news?"}):
        final = graph.invoke(given, thread)
    assert ran == list("abd") and statuses(final) == dict.fromkeys("abd", "done") | {"c": "failed"}


@pytest.mark.parametrize("again", [None, tasks("ab")], ids=["resume", "same input"])
def test_a_second_run_that_reaches_the_workers_after_the_first_has_left(thread, again):
    ran, arrived, first_has_ended = [], threading.Semaphore(0), threading.Event()
    both_began = threading.Barrier(2, timeout=10)

    def prepare(_, config):
        arrived.release()
        both_began.wait()
        if "second" in config["tags"]:
            first_has_ended.wait(10)

    workers = task_workers(lambda state: ran.append(state["current_task"]))
    graph = chain(TaskState, prepare, workers, checkpointer=InMemorySaver())
    with ThreadPoolExecutor() as pool:
        first = pool.submit(
            graph.invoke, tasks("ab"), {**thread, "tags": ["first"]}, durability="sync"
        )
        first.add_done_callback(lambda _: first_has_ended.set())
        arrived.acquire(timeout=10)
        final = graph.invoke(again, {**thread, "tags": ["second"]})
    assert ran == ["a", "b"] and statuses(final) == statuses(first.result())
