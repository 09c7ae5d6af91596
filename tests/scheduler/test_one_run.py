"""A thread has one run at a time, an answer is used once, and a pruned thread is refused."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from copilot_tools import QueueControl, SetupError, Task, TaskState, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.scheduler import lease
from tests.attempts.test_durability import mailer, queue_agent
from tests.helpers import chain, statuses
from tests.run_modes import sync_and_async
from tests.runs.test_control import SHAPES, connected, shaped

in_each_shape = pytest.mark.parametrize("shape", SHAPES)


@in_each_shape
@pytest.mark.parametrize("given", [None, {"messages": "Again."}], ids=["resume", "new input"])
def test_a_second_run_is_refused_and_the_first_finishes(saver_url, thread, shape, given):
    ran, started, go_on = [], threading.Event(), threading.Event()

    def worker(state):
        ran.append(state["current_task"])
        started.set()
        go_on.wait(30)

    def start(given):
        with connected(saver_url) as saver:
            return shaped(shape, worker, saver).invoke(given, thread)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(start, {"tasks": list("abc")})
        assert started.wait(30)
        with pytest.raises(SetupError, match=r"being run already|unfinished run"):
            start(given)
        go_on.set()
        assert set(statuses(first.result()).values()) == {"done"}
    assert set(statuses(start(None)).values()) == {"done"} and ran == list("abc")


def test_of_several_runs_that_start_together_one_does_the_work(thread):
    ran, together = [], threading.Barrier(4)
    graph = shaped(
        "alone", lambda s: ran.append(s["current_task"]) or time.sleep(0.2), InMemorySaver()
    )
    QueueControl(graph, thread).add(list("abc"))

    def start(_):
        together.wait()
        try:
            return set(statuses(graph.invoke(None, thread)).values())
        except SetupError:
            return set()

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(start, range(4))) == {"done"}
    assert ran == list("abc")


@sync_and_async
def test_the_queues_of_one_runs_branches_work_side_by_side(run, thread):
    together = threading.Barrier(3, timeout=30)
    inner = task_workers(lambda _: together.wait())
    each = lambda _: {"messages": str(statuses(inner.invoke({"tasks": ["a"]})))}  # noqa: E731
    builder = StateGraph(TaskState).add_node("each", each)
    builder.add_conditional_edges(START, lambda _: [Send("each", {})] * 3)
    final = run(builder.compile(InMemorySaver()), {"messages": []}, thread)
    assert [message.text for message in final["messages"]] == ["{'a': 'done'}"] * 3


def test_a_run_waits_for_the_lease_of_one_that_died_on_another_machine(thread, monkeypatch):
    monkeypatch.setattr(lease, "LIFETIME", 0.5)
    graph = shaped("alone", lambda _: interrupt("?"), InMemorySaver())
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "_machine", lambda: "another")
        elsewhere.setattr(lease.Lease, "_give_up", lambda _: iter(()))
        began = time.monotonic()
        graph.invoke({"tasks": ["a"]}, thread)
    assert statuses(graph.invoke(Command(resume=1), thread)) == {"a": "done"}
    assert time.monotonic() - began >= 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")
def test_a_run_takes_over_from_a_dead_process_that_nobody_has_waited_for(thread, monkeypatch):
    graph = shaped("alone", lambda _: interrupt("?"), InMemorySaver())
    with subprocess.Popen(["true"]) as dead:
        os.waitid(os.P_PID, dead.pid, os.WEXITED | os.WNOWAIT)
        with monkeypatch.context() as there:
            there.setattr(os, "getpid", lambda: dead.pid)
            there.setattr(lease.Lease, "_give_up", lambda _: iter(()))
            graph.invoke({"tasks": ["a"]}, thread)
        assert statuses(graph.invoke(Command(resume=1), thread)) == {"a": "done"}


def test_a_run_that_wakes_after_it_was_taken_over_calls_and_stores_nothing(thread, monkeypatch):
    monkeypatch.setattr(lease, "LIFETIME", 0.1)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: (_ for _ in ()))
    sent, once = [], [True]

    def fall_asleep(*_):
        if once and once.pop():
            time.sleep(0.2)
            with ThreadPoolExecutor(1) as elsewhere:
                elsewhere.submit(graph.invoke, None, thread).result()

    worker = mailer(sent.append).with_config(callbacks=[OnModelStart(fall_asleep)])
    graph = task_workers(worker, checkpointer=InMemorySaver())
    with pytest.raises(SetupError, match="from elsewhere"):
        graph.invoke({"tasks": ["a", "b"]}, thread)
    assert sent == ["a", "b"] and set(statuses(graph.get_state(thread).values).values()) == {"done"}


class OnModelStart(BaseCallbackHandler):
    def __init__(self, function):
        self.on_chat_model_start = lambda *_, **__: function()


@pytest.mark.parametrize("shape", ["alone", "verified"])
@pytest.mark.parametrize("mode", ["updates", ["updates", "custom"]], ids=str)
def test_a_question_can_be_answered_from_inside_the_loop_that_streams_it(thread, shape, mode):
    graph = shaped(shape, lambda _: interrupt("?"), InMemorySaver())
    ends = [
        statuses(graph.invoke(Command(resume=1), thread))
        for chunk in graph.stream({"tasks": ["a"]}, thread, stream_mode=mode)
        if "__interrupt__" in str(chunk)
    ]
    assert ends == [{"a": "done"}]


@sync_and_async
@in_each_shape
@pytest.mark.parametrize("durability", [None, "exit"])
@pytest.mark.parametrize("again", ["nothing", "the same id"])
@pytest.mark.parametrize("kind", ["function", "agent"])
def test_an_answer_is_used_once(run, thread, shape, durability, again, kind):
    heard = []

    def ask(_):
        heard.append((interrupt("Pay 5?"), interrupt("Pay 9000?")))

    graph = shaped(shape, ask if kind == "function" else mailer(ask), InMemorySaver())
    resume = lambda given: run(graph, given, thread, durability=durability)  # noqa: E731
    (first,) = resume({"tasks": ["a"]})["__interrupt__"]
    resume(Command(resume="yes"))
    state = resume(None if again == "nothing" else Command(resume={first.id: "yes"}))
    assert [question.value for question in state["__interrupt__"]] == ["Pay 9000?"]
    assert statuses(resume(Command(resume="no"))) == {"a": "done"} and heard == [("yes", "no")]


@in_each_shape
def test_an_answer_that_came_before_any_question_is_not_kept_for_one(thread, shape):
    once = [True]
    worker = lambda _: 1 / 0 if once and once.pop() else interrupt("Pay?")  # noqa: E731
    graph = shaped(shape, worker, InMemorySaver(), stop_on=(ZeroDivisionError,))
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"tasks": ["a"]}, thread)
    for given in (Command(resume="yes"), None):
        assert "__interrupt__" in graph.invoke(given, thread)


PRUNINGS = {
    "all but the latest": """
        delete from checkpoints where checkpoint_id not in (
            select max(checkpoint_id) from checkpoints group by checkpoint_ns);
        delete from writes where checkpoint_id not in (select checkpoint_id from checkpoints)""",
    "the oldest": """
        delete from checkpoints where checkpoint_id = (
            select min(checkpoint_id) from checkpoints where checkpoint_ns = '')""",
    "old writes": """
        delete from writes where checkpoint_id not in (
            select max(checkpoint_id) from checkpoints group by checkpoint_ns)""",
}


@pytest.fixture
def saver():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield SqliteSaver(connection)


@in_each_shape
@pytest.mark.parametrize("pruning", PRUNINGS)
def test_a_pruned_thread_is_refused(saver, thread, shape, pruning):
    ran = []
    graph = shaped(shape, lambda _: ran.append(interrupt("?")), saver)
    graph.invoke({"tasks": ["a"]}, thread)
    saver.conn.executescript(PRUNINGS[pruning])
    for call in (
        partial(graph.invoke, Command(resume=1), thread),
        QueueControl(graph, thread).tasks,
    ):
        with pytest.raises(SetupError, match="have been deleted"):
            call()
    assert ran == []


@pytest.mark.parametrize(
    "middleware", [{}, {"middleware": [TaskQueueMiddleware()]}], ids=["tool", "middleware"]
)
def test_an_agent_refuses_a_pruned_thread_too(saver, thread, middleware):
    graph = queue_agent(lambda: interrupt("?"), checkpointer=saver, **middleware)
    graph.invoke({"messages": "Go.", "tasks": ["a", "b"]}, thread)
    saver.conn.executescript(PRUNINGS["all but the latest"])
    with pytest.raises(SetupError, match="have been deleted"):
        graph.invoke(Command(resume=1), thread)


def test_a_verified_graph_with_no_queue_can_be_pruned_between_its_turns(saver, thread):
    graph = with_verification(chain(MessagesState, lambda _: {}, checkpointer=saver), world={})
    for _ in range(2):
        assert graph.invoke({"messages": "Go."}, thread)["verification"]["passed"]
        saver.conn.executescript(PRUNINGS["all but the latest"])


@pytest.mark.parametrize("shape", ["alone", "a node"])
def test_a_done_task_that_is_sent_again_with_other_data_is_refused(thread, shape):
    graph = shaped(shape, lambda _: None, InMemorySaver())
    for _ in range(2):
        graph.invoke({"tasks": [Task("Rent", id="rent", data=900)]}, thread)
    with pytest.raises(ValueError, match="Give it a new id"):
        graph.invoke({"tasks": [Task("Rent", id="rent", data=950)]}, thread)
    final = graph.invoke({"tasks": [Task("Rent", id="may", data=950)]}, thread)
    assert [(t["data"], t["status"]) for t in final["tasks"]] == [(900, "done"), (950, "done")]
