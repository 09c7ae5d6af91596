"""What is stored before work begins, on every checkpointer and whatever `durability` says.

A process is taken to die inside the work: from that moment its checkpointer stores nothing.
"""

import asyncio
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command, interrupt

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskListState,
    TaskState,
    VerificationState,
    add_tasks,
    get_current_task,
    task_management_tool,
    task_workers,
    verification_node,
    with_verification,
)
from copilot_tools.attempts import store
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.scheduler import lease
from copilot_tools.testing import tool_call
from tests.helpers import DONE, NEXT, agent, by_turn, chain, found, statuses
from tests.run_modes import sync_and_async
from tests.runs.test_control import connected

EMAIL = tool_call("email")
durabilities = pytest.mark.parametrize("durability", [None, "exit"])


class Killed(BaseException):
    """No handler of errors sees it."""


class SlowSaver(InMemorySaver):
    """Its writes take a moment, so one that nobody waits for is lost in a kill."""

    is_dead = False

    def put(self, config, checkpoint, *args):
        time.sleep(0.003)
        is_lease = config["configurable"]["checkpoint_ns"] == lease.NAMESPACE
        if self.is_dead and not is_lease:
            raise Killed
        return super().put(config, checkpoint, *args)

    def put_writes(self, *args):
        time.sleep(0.003)
        if not self.is_dead:
            super().put_writes(*args)

    async def aput(self, *args):
        return await asyncio.to_thread(self.put, *args)

    async def aput_writes(self, *args):
        await asyncio.to_thread(self.put_writes, *args)

    def kill_once(self):
        if not hasattr(self, "has_died"):
            self.is_dead = self.has_died = True
            raise Killed

    @contextmanager
    def killed(self):
        with pytest.raises(Killed):
            yield
        self.is_dead = False


def shaped(shape, workers, saver):
    graph = workers.copy({"checkpointer": saver})
    graph = chain(TaskState, workers, checkpointer=saver) if "node" in shape else graph
    return with_verification(graph, world={}) if "verified" in shape else graph


def go_on(run, graph, job, thread):
    """As a restarted program does: it sends its job again if the thread has nothing."""
    return run(graph, None if graph.checkpointer.get_tuple(thread) else job, thread)


def mailer(send, think=lambda title: None, **options):
    def email(title: str) -> None:
        """Send an email."""
        send(title)

    def script(messages):
        if len(messages) > 1:
            think(messages[0].text)
        return by_turn(tool_call("email", title=messages[0].text), "Sent.")(messages)

    return agent(script, [email], None, **options)


@sync_and_async
@durabilities
@pytest.mark.parametrize("shape", ["alone", "verified", "a node"])
@pytest.mark.parametrize("kind", ["function", "tool", "node", "model call"])
def test_after_a_kill_nothing_runs_twice_and_the_rest_is_done(run, thread, durability, shape, kind):
    saver, sent, job = SlowSaver(), [], {"tasks": list("abcd")}

    def die_at_c(title):
        return title == "c" and saver.kill_once()

    def send(title):
        sent.append(title)
        return kind != "model call" and die_at_c(title)

    function = lambda state: send(state["current_task"]) or None  # noqa: E731
    others = {"function": function, "node": chain(TaskState, function)}
    graph = shaped(shape, task_workers(others.get(kind) or mailer(send, die_at_c)), saver)
    with saver.killed():
        run(graph, job, thread, durability=durability)
    c = "done" if kind == "model call" else "failed"
    assert statuses(go_on(run, graph, job, thread)) == dict.fromkeys("abd", "done") | {"c": c}
    assert sent == list("abcd")


def test_the_tasks_that_a_finished_worker_added_outlast_a_kill(thread):
    saver, ran = SlowSaver(), []

    def worker(state):
        ran.append(state["current_task"])
        if state["current_task"] == "b":
            saver.kill_once()
        return add_tasks(state, [Task("added", data=7)]) if ran == ["a"] else None

    graph = task_workers(worker, checkpointer=saver)
    with saver.killed():
        graph.invoke({"tasks": [Task("a", data=1), "b"]}, thread)
    QueueControl(graph, thread).add(["later"])
    final = graph.invoke(None, thread)
    assert ran == ["a", "b", "added", "later"]
    assert [task.get("data") for task in final["tasks"]] == [1, None, 7, None]


@pytest.mark.parametrize("kind", ["function", "tool"])
def test_nothing_runs_whose_start_cannot_be_stored(thread, kind):
    class Full(InMemorySaver):
        def put(self, config, checkpoint, *args):
            value = checkpoint["channel_values"].get("log", {}).get("value", {})
            if is_full and ("name" if kind == "tool" else "tasks") in value:
                raise OSError("The disk is full.")
            return super().put(config, checkpoint, *args)

    sent, is_full = [], True
    worker = mailer(sent.append) if kind == "tool" else lambda _: sent.append("a")
    graph = task_workers(worker, checkpointer=Full())
    with pytest.raises(OSError, match="full"):
        graph.invoke({"tasks": ["a"]}, thread)
    assert sent == []
    is_full = False
    assert (statuses(graph.invoke(None, thread)), sent) == ({"a": "done"}, ["a"])


def test_many_starts_share_one_write(thread):
    saver = InMemorySaver()
    task_workers(print, concurrency=16, checkpointer=saver).invoke({"tasks": ["t"] * 16}, thread)
    names = [saved.config["configurable"]["checkpoint_ns"] for saved in saver.list(thread)]
    assert sum(name.startswith(store.NAMESPACE) for name in names) == 1


def test_a_task_that_kills_its_process_each_time_is_given_up(thread):
    saver, ran = SlowSaver(), []

    def worker(state):
        ran.append(state["current_task"])
        vars(saver).pop("has_died", None)
        return state["current_task"] == "b" or saver.kill_once()

    graph = task_workers(worker, repeatable=True, checkpointer=saver)
    given = {"tasks": [Task("a", priority=1), "b"]}
    for _ in range(5):
        with suppress(Killed):
            final = graph.invoke(given, thread)
        given, saver.is_dead = None, False
    assert statuses(final) == {"a": "failed", "b": "done"} and ran.count("a") <= 4


@sync_and_async
@durabilities
@pytest.mark.parametrize("how", ["wrapper", "nested wrapper", "node"])
def test_a_verified_run_keeps_its_true_start(run, thread, durability, how):
    class State(TaskState, VerificationState): ...

    saver, world, job = SlowSaver(), {"paid": 0, "other": 0}, {"messages": "Pay."}

    def work(_):
        world["other"] = 1
        saver.kill_once()
        world["paid"] = 1

    options = {"world": world, "changes": {"paid": 1}}
    verify = verification_node(**options)
    graph = {
        "wrapper": with_verification(chain(TaskState, work, checkpointer=saver), **options),
        "nested wrapper": chain(
            State, with_verification(chain(TaskState, work), **options), checkpointer=saver
        ),
        "node": chain(State, verify.start, work, verify, checkpointer=saver),
    }[how]
    with saver.killed():
        run(graph, job, thread, durability=durability)
    assert found(go_on(run, graph, job, thread)) == [("side_effect", ("other",))]
    assert found(run(graph, job, thread)) == []  # the next turn has a start of its own


def queue_agent(send, *, before_the_end=lambda: None, **options):
    """One agent that takes each task, sends an email for it, and marks it."""

    def email() -> None:
        """Send an email."""
        send()

    def script(messages):
        last = messages[-1]
        if last.type == "human" or "an earlier run" in last.text.lower():
            return NEXT
        if last.name == "email":
            return DONE if last.status == "success" else NEXT
        if last.artifact["current_task"]:
            return EMAIL
        return NEXT if last.artifact["counts"]["pending"] else before_the_end() or "Done."

    tools = [email] if "middleware" in options else [email, task_management_tool]
    return agent(script, tools, **options)


@sync_and_async
@pytest.mark.parametrize("given", [None, {"messages": "Go on."}], ids=["resume", "new message"])
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("repeatable", [False, True])
def test_the_middleware_does_not_run_a_call_again(run, thread, given, is_nested, repeatable):
    saver, sent = SlowSaver(), []
    middleware = [TaskQueueMiddleware(repeatable=repeatable)]
    send = lambda: sent.append(1) or (len(sent) == 2 and saver.kill_once())  # noqa: E731
    graph = queue_agent(send, middleware=middleware, checkpointer=None if is_nested else saver)
    graph = chain(TaskState, graph, checkpointer=saver) if is_nested else graph
    with saver.killed():
        run(
            graph,
            {"messages": "Go.", "tasks": list("abc")},
            thread,
            durability="sync" if repeatable else None,
        )
    b = "done" if repeatable else "failed"
    assert statuses(run(graph, given, thread)) == {"a": "done", "b": b, "c": "done"}
    assert len(sent) == 3 + repeatable


def test_the_middleware_refuses_a_durability_under_which_it_would_forget(thread):
    sent, job = [], {"messages": "Go.", "tasks": ["a"]}
    graph = queue_agent(
        lambda: sent.append(1), middleware=[TaskQueueMiddleware()], checkpointer=InMemorySaver()
    )
    with pytest.raises(SetupError, match="durability='exit'"):
        graph.invoke(job, thread, durability="exit")
    assert sent == []


def test_the_middleware_lets_a_pause_and_a_retrying_middleware_run_a_call_again(thread):
    calls = []

    def send():
        calls.append(interrupt("Send it?"))
        if len(calls) == 1:
            raise ConnectionError

    middleware = [ToolRetryMiddleware(initial_delay=0), TaskQueueMiddleware()]
    graph = queue_agent(send, middleware=middleware, checkpointer=InMemorySaver())
    state = graph.invoke({"messages": "Go.", "tasks": ["a"]}, thread)
    while "__interrupt__" in state:
        state = graph.invoke(Command(resume="Yes."), thread)
    assert statuses(state) == {"a": "done"} and len(calls) > 1


@sync_and_async
@pytest.mark.parametrize("how", ["crash", "pause"])
def test_new_input_does_not_make_an_agent_in_a_node_forget_its_finished_tasks(run, thread, how):
    sent, once = [], [True]

    def stop():
        return once and once.pop() and (interrupt("?") if how == "pause" else 1 / 0)

    graph = chain(
        TaskState,
        queue_agent(lambda: sent.append(1), before_the_end=stop),
        checkpointer=InMemorySaver(),
    )
    with suppress(ZeroDivisionError):
        run(graph, {"messages": "Go.", "tasks": ["a", "b"]}, thread)
    final = run(graph, {"messages": "Go on.", "tasks": ["c"]}, thread)
    assert statuses(final) == dict.fromkeys("abc", "done") and len(sent) == 3


def test_an_agents_private_queue_is_not_taken_for_one_that_was_dropped(thread):
    sent, once = [], [True]
    inner = queue_agent(
        lambda: sent.append(1), before_the_end=lambda: once and once.pop() and 1 / 0
    )
    node = lambda _: inner.invoke({"messages": "Go.", "tasks": ["Mail"]}) and {}  # noqa: E731
    graph = chain(TaskState, node, checkpointer=InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": "Ann"}, thread)
    graph.invoke({"messages": "Bob"}, thread)
    assert len(sent) == 2


@pytest.mark.parametrize("kind", ["workers", "agent"])
def test_a_fork_runs_what_came_after_its_checkpoint_again(thread, kind):
    sent = []
    send = lambda *_: sent.append(1)  # noqa: E731
    inner = task_workers(send) if kind == "workers" else queue_agent(send)
    graph = chain(TaskState, inner, checkpointer=InMemorySaver())
    graph.invoke({"messages": "Go.", "tasks": ["a"]}, thread)
    (earlier,) = (state for state in graph.get_state_history(thread) if state.next == ("n0",))
    assert statuses(graph.invoke(None, earlier.config)) == {"a": "done"} and len(sent) == 2


@pytest.mark.parametrize("shape", ["alone", "verified", "a node"])
def test_naming_the_latest_checkpoint_is_a_resume_and_no_fork(thread, shape):
    saver, sent = SlowSaver(), []
    worker = lambda s: sent.append(s["current_task"]) or (sent[1:] and saver.kill_once()) or None  # noqa: E731
    graph = shaped(shape, task_workers(worker), saver)
    with saver.killed():
        graph.invoke({"tasks": list("abc")}, thread)
    final = graph.invoke(None, graph.get_state(thread).config)
    assert list(statuses(final).values()) == ["done", "failed", "done"] and sent == list("abc")


def test_a_paused_agent_goes_on_when_its_run_is_taken_over_and_then_resumed(thread):
    sent = []
    worker = mailer(sent.append, lambda _: interrupt("?") and interrupt("Sure?"))
    graph = shaped("a node", task_workers(worker), InMemorySaver())
    for given in ({"tasks": ["a"]}, {"messages": "Well?"}, Command(resume=1), Command(resume=2)):
        final = graph.invoke(given, thread)
    assert (statuses(final), sent) == ({"a": "done"}, ["a"])


@sync_and_async
def test_a_worker_may_call_a_graph_that_has_no_checkpointer(run, thread):
    worker = mailer(
        lambda _: chain(TaskState, lambda _: {}, checkpointer=False).invoke({"messages": []})
    )
    final = run(task_workers(worker, checkpointer=InMemorySaver()), {"tasks": ["a"]}, thread)
    assert statuses(final) == {"a": "done"}


class AsyncOnly(BaseCheckpointSaver):
    """As a server's checkpointer may be."""

    def __init__(self):
        super().__init__()
        inner = InMemorySaver()
        self.get_next_version = inner.get_next_version
        for name in ("aget_tuple", "alist", "aput", "aput_writes"):
            setattr(self, name, getattr(inner, name))


def test_a_checkpointer_with_no_sync_methods(thread):
    class State(TaskState, VerificationState): ...

    sent, verify = [], verification_node(world={})
    graph = chain(
        State, verify.start, task_workers(mailer(sent.append)), verify, checkpointer=AsyncOnly()
    )
    final = asyncio.run(graph.ainvoke({"tasks": ["a"]}, thread))
    assert final["verification"]["passed"] and sent == ["a"]


KILLED = """
import asyncio, os, sys
from tests.attempts.test_durability import work_on

def send(title):
    os.write(1, f"{title} ".encode())
    if title == "25":
        os._exit(9)

work_on(sys.argv[1], sys.argv[2], send, {"tasks": [str(n) for n in range(40)]})
"""


def work_on(url, mode, send, given):
    thread = {"configurable": {"thread_id": "one"}}

    async def main():
        kind = AsyncPostgresSaver if "://" in url else AsyncSqliteSaver
        async with kind.from_conn_string(url) as saver:
            await saver.setup()
            graph = task_workers(mailer(send), concurrency=4, checkpointer=saver)
            return await graph.ainvoke(given, thread)

    if mode == "async":
        return asyncio.run(main())
    with connected(url) as saver:
        worker = lambda state: send(state["current_task"])  # noqa: E731
        return task_workers(worker, concurrency=4, checkpointer=saver).invoke(given, thread)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_real_kill(saver_url, mode):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, saver_url, mode], capture_output=True, text=True
    )
    sent = re.findall(r"\d+", killed.stdout)
    assert killed.returncode == 9, killed.stderr
    ended = statuses(work_on(saver_url, mode, sent.append, None))
    failed = {title for title, status in ended.items() if status != "done"}
    assert set(Counter(sent).values()) == {1} and ended.keys() - failed <= set(sent)
    assert "25" in failed and len(failed) <= 4


@pytest.mark.parametrize("thread_id", [None, "rent"])
@pytest.mark.parametrize("host", ["workers", "a node", "verified", "agent", "plain lists"])
def test_two_jobs_never_share_a_key_and_one_task_keeps_its_own(thread_id, host):
    keys = []

    def pay(runtime: ToolRuntime) -> None:
        """Pay."""
        note(runtime.state)

    def note(state):
        keys.append(get_current_task(state)["idempotency_key"])
        return len(keys) % 2 == 0

    for _month in range(2):
        saver = thread_id and InMemorySaver()
        script = [NEXT, tool_call("pay"), NEXT, tool_call("pay"), DONE, "Paid."]
        layout = TaskListState if host == "plain lists" else TaskState
        graph = agent(script, [task_management_tool, pay], layout, checkpointer=saver)
        if host in ("workers", "a node", "verified"):
            graph = shaped(host, task_workers(note, repeatable=True), saver)
        job = (
            {"tasks_to_process": ["Rent"]}
            if host == "plain lists"
            else {"tasks": [Task("Rent", id="r")]}
        )
        graph.invoke({"messages": "Go.", **job}, {"configurable": {"thread_id": thread_id}})
    assert keys[0] == keys[1] != keys[2] == keys[3]
