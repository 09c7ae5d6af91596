"""`QueueControl`: change a stored queue, and never run a finished task again."""

import asyncio
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskState,
    VerificationError,
    add_tasks,
    task_lists,
    task_workers,
    with_verification,
)
from copilot_tools.scheduler import lease
from tests.helpers import NEXT, agent, chain, found, lists, statuses, wait_until

SHAPES = ["alone", "verified", "a node", "a verified node"]


def shaped(shape, worker, saver, world=None, **options):
    options = {"repeatable": True, **options}
    graph = task_workers(
        worker, checkpointer=None if "node" in shape else saver, world=world, **options
    )
    graph = chain(TaskState, graph, checkpointer=saver) if "node" in shape else graph
    return with_verification(graph, world=world or {}) if "verified" in shape else graph


@contextmanager
def connected(url):
    with (PostgresSaver if "://" in url else SqliteSaver).from_conn_string(url) as saver:
        saver.setup()
        yield saver


def by_title(control):
    return statuses({"tasks": control.tasks()})


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", ["finished", "paused", "crashed"])
def test_retry_cancel_and_add(saver_url, thread, shape, ending):
    world, ran, broken = dict.fromkeys("abcdx", 0), Counter(), {"b", "c"}

    def worker(state):
        title = state["current_task"]
        if title == "d" and broken and ending != "finished":
            interrupt("?") if ending == "paused" else 1 / 0
        ran[title] += 1
        world[title] += title not in broken

    options = {"max_attempts": 1, "stop_on": (ZeroDivisionError,)}
    tasks = [Task(t, changes={t: 1}) for t in "abcd"] + [Task("e", depends_on=["c"])]
    with connected(saver_url) as saver, suppress(ZeroDivisionError):
        shaped(shape, worker, saver, world, **options).invoke({"tasks": tasks}, thread)
    with connected(saver_url) as saver:
        control = QueueControl(shaped(shape, worker, saver, world, **options), thread)
        d = "done" if ending == "finished" else "current"
        assert list(by_title(control).values()) == ["done", "failed", "failed", d, "pending"]
        assert [task["title"] for task in control.retry()] == ["b", "c"]
        (added,) = control.add([Task("x", changes={"x": 1}, depends_on=["b"])])
        assert control.cancel(["e"])[0]["status"] == "cancelled" and control.tasks()[-1] == added
    broken.clear()
    with connected(saver_url) as saver:
        final = shaped(shape, worker, saver, world, **options).invoke(None, thread)
    assert statuses(final) == dict.fromkeys("abcdx", "done") | {"e": "cancelled"}
    assert task_lists(final)["failed_tasks"] == [] and set(world.values()) == {1}
    assert ran == {"a": 1, "b": 2, "c": 2, "d": 1, "x": 1} and "twice" not in str(final["messages"])
    if "verified" in shape:
        assert final["verification"]["passed"] and '"e"' in str(final["verification"]["warnings"])


def test_the_async_twins(saver_url, thread):
    async def main():
        kind = AsyncPostgresSaver if "://" in saver_url else AsyncSqliteSaver
        async with kind.from_conn_string(saver_url) as saver:
            await saver.setup()
            graph = shaped("verified", lambda _: ok, saver, max_attempts=1)
            control = QueueControl(graph, thread)
            if not ok:
                return await graph.ainvoke({"tasks": ["a"]}, thread)
            await control.aadd(["b", "c"])
            await control.acancel("c")
            await control.aretry(["a", "c"])
            assert {task["status"] for task in await control.atasks()} == {"pending"}
            return await graph.ainvoke(None, thread)

    for ok in (False, True):
        assert asyncio.run(main())["verification"]["passed"] is ok


ELSEWHERE = """
import sys, time
from copilot_tools import task_workers
from tests.runs.test_control import connected, shaped

with connected(sys.argv[1]) as saver:
    graph = shaped("verified", lambda s: time.sleep(99 * (s["current_task"] == "b")), saver)
    graph.invoke({"tasks": list("abc")}, {"configurable": {"thread_id": "one"}})
"""


@pytest.mark.slow
def test_a_run_in_another_process_is_seen_and_not_raced_until_it_is_killed(saver_url, thread):
    ran = []
    with (
        connected(saver_url) as saver,
        subprocess.Popen([sys.executable, "-c", ELSEWHERE, saver_url]) as other,
    ):
        graph = shaped("verified", lambda state: ran.append(state["current_task"]), saver)
        control = QueueControl(graph, thread)
        try:
            wait_until(lambda: by_title(control) == {"a": "done", "b": "current", "c": "pending"})
            for change in (lambda: control.add(["d"]), lambda: control.cancel("c"), control.retry):
                with pytest.raises(SetupError, match="is being run"):
                    change()
        finally:
            other.kill()
            other.wait()
        assert "may have begun" in control.cancel("b")[0]["result"]
        assert task_lists(graph.invoke(None, thread)) == lists(done="ac")
        assert by_title(control)["b"] == "cancelled"
    assert ran == ["c"]


def test_changes_and_runs_that_race_lose_nothing(saver_url, thread):
    ran = Counter()

    def act(name):
        with connected(saver_url) as saver:
            graph = shaped("alone", lambda state: ran.update([state["current_task"]]), saver)
            if name == "run":
                return [time.sleep(0.02) or graph.invoke(None, thread) for _ in range(8)] and None
            while True:
                with suppress(SetupError):
                    return QueueControl(graph, thread).add([name])

    with connected(saver_url) as saver:
        shaped("alone", print, saver).invoke({"tasks": []}, thread)
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(act, ["run", *"abcdefgh"]))
    act("run")
    assert ran == dict.fromkeys("abcdefgh", 1)


def test_a_lease_is_renewed_and_one_from_another_machine_runs_out(thread, monkeypatch):
    monkeypatch.setattr(lease, "LIFETIME", 1)
    seen = []

    def worker(_):
        time.sleep(1.3)
        with pytest.raises(SetupError, match="is being run"):
            seen.append(control.add(["b"]))

    control = QueueControl(graph := shaped("alone", worker, InMemorySaver()), thread)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "_machine", lambda: "another")
        elsewhere.setattr(lease.Lease, "_give_up", lambda _: iter(()))
        assert statuses(graph.invoke({"tasks": ["a"]}, thread)) == {"a": "done"} and not seen
    time.sleep(1)
    assert control.add(["b"])


def test_a_run_that_was_suspended_does_not_write_over_a_change(thread, monkeypatch):
    monkeypatch.setattr(lease, "LIFETIME", 0.1)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: (_ for _ in ()))
    ran = []

    def worker(state):
        ran.append(state["current_task"])
        time.sleep(0.2)
        change = threading.Thread(target=control.cancel, args=["b"])
        change.start()
        change.join()

    control = QueueControl(graph := shaped("alone", worker, InMemorySaver()), thread)
    with pytest.raises(SetupError, match="changed from elsewhere"):
        graph.invoke({"tasks": ["a", "b"]}, thread)
    assert ran == ["a"] and by_title(control)["b"] == "cancelled"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_question_can_still_be_answered_after_a_change(thread, shape):
    graph = shaped(shape, lambda s: s["current_task"] == "b" or interrupt("?"), InMemorySaver())
    asked = graph.invoke({"tasks": ["a"]}, thread)["__interrupt__"]
    QueueControl(graph, thread).add(["b"])
    assert list(graph.get_state(thread).interrupts) == asked
    final = graph.invoke(Command(resume="Yes."), thread)
    assert [task["result"] for task in final["tasks"]] == ["Yes.", "True"]


def test_a_cancelled_task_blocks_what_depends_on_it(thread):
    graph = shaped("alone", lambda _: interrupt("?"), InMemorySaver())
    graph.invoke({"tasks": ["a", Task("b", depends_on=["a"])]}, thread)
    QueueControl(graph, thread).cancel("a")
    final = graph.invoke(None, thread)
    assert task_lists(final) == lists(["b"]) and "Blocked" in final["messages"][-1].text


def test_a_task_whose_worker_is_not_repeatable_is_retried_only_by_name(thread):
    world = {"paid": 0, "other": 0}
    worker = lambda _: world.update(paid=world["paid"] + 1, other=1)  # noqa: E731
    graph = shaped("alone", worker, InMemorySaver(), world, repeatable=False)
    control = QueueControl(graph, thread)
    graph.invoke({"tasks": [Task("a", changes={"paid": 1})]}, thread)
    with pytest.warns(UserWarning, match='could do harm: "a"') as warned:
        assert control.retry() == []
    assert warned[0].filename == __file__ and control.retry("a")[0]["status"] == "pending"


def test_a_retry_after_a_failed_verification_still_answers_for_the_whole_turn(thread):
    world, ok = {"a": 0, "stray": 0}, []

    def worker(_):
        world.update(a=1) if ok else world.update(stray=1)
        return bool(ok)

    workers = task_workers(worker, repeatable=True, checkpointer=InMemorySaver())
    graph = with_verification(workers, world=world, changes={"a": 1}, on_failure="raise")
    for given in ({"tasks": ["a"]}, None):
        with pytest.raises(VerificationError) as failed:
            graph.invoke(given, thread)
        ok.append(QueueControl(graph, thread).retry())
    assert found(failed.value.report) == [("side_effect", ("stray",))]


@pytest.mark.parametrize("on_failure", ["record", "interrupt"])
def test_no_change_excuses_a_failed_turn(saver_url, thread, on_failure):
    world, works = dict.fromkeys("abx", 0), []

    def worker(state):
        if state["current_task"] == "a":
            world.update(a=1, x=99)
        elif state["current_task"] == "b" and works:
            world.update(b=1)

    def differences():
        final = graph.invoke(None, thread)
        return found(final["__interrupt__"][0].value if on_failure == "interrupt" else final)

    with connected(saver_url) as saver:
        workers = task_workers(
            worker, repeatable=True, concurrency=2, world=world, checkpointer=saver
        )
        graph = with_verification(workers, world=world, on_failure=on_failure)
        graph.invoke({"tasks": [Task(t, changes={t: 1}) for t in "ab"]}, thread)
        control = QueueControl(graph, thread)
        control.add(["c"]), control.add(["d"])
        assert {("missing", ("failed_tasks", "b")), ("side_effect", ("x",))} < set(differences())
        works.append(control.retry())
        assert differences() == [("side_effect", ("x",))]
        control.add(["e"]), world.update(x=0)
        assert graph.invoke(None, thread)["verification"]["passed"]


def test_a_change_takes_the_last_pass_out_of_the_state(thread):
    graph = shaped("verified", lambda _: None, InMemorySaver())
    assert graph.invoke({"tasks": ["a"]}, thread)["verification"]["passed"]
    QueueControl(graph, thread).add(["b"])
    assert graph.get_state(thread).values["verification"] is None


def test_it_does_not_guess_between_two_pools_of_workers(thread):
    pools = (
        task_workers(lambda _: None, repeatable=True, name="read"),
        task_workers(lambda _: False, repeatable=True, name="pay"),
    )
    plan = lambda state: add_tasks(state, ["b"])  # noqa: E731
    graph = chain(TaskState, pools[0], plan, pools[1], checkpointer=InMemorySaver())
    graph.invoke({"tasks": ["a"]}, thread)
    with pytest.raises(SetupError, match="several `task_workers`"):
        QueueControl(graph, thread).retry()
    assert statuses(graph.invoke(None, thread)) == {"a": "done", "b": "failed"}


def test_a_blanket_retry_takes_a_task_once_its_worker_is_called_repeatable(thread):
    saver = InMemorySaver()
    graph = shaped("alone", lambda _: {"error": "No receipt."}, saver, repeatable=False)
    assert "could repeat" in graph.invoke({"tasks": ["a"]}, thread)["tasks"][0]["result"]
    with pytest.warns(UserWarning, match="could do harm"):
        assert QueueControl(graph, thread).retry() == []
    assert QueueControl(shaped("alone", print, saver), thread).retry()[0]["status"] == "pending"


@pytest.mark.parametrize("second", [True, False])
def test_an_earlier_turns_task_that_is_retried_midway_counts_in_this_turn(thread, second):
    world, results = {"a": 0}, [second, False]

    def worker(state):
        if state["current_task"] == "b":
            interrupt("?")
        else:
            world["a"] = int(results.pop())

    graph = shaped("verified", worker, InMemorySaver(), world, max_attempts=1, concurrency=2)
    graph.invoke({"tasks": [Task("a", changes={"a": 1})]}, thread)
    graph.invoke({"tasks": ["b"]}, thread)
    QueueControl(graph, thread).retry()
    failures = [("missing", ("a",)), ("missing", ("failed_tasks", "a"))]
    assert found(graph.invoke(Command(resume=1), thread)) == ([] if second else failures)


@pytest.mark.parametrize("verified", [False, True])
def test_a_planner_is_never_run_again(thread, verified):
    workers = task_workers(lambda _: None)
    graph = chain(TaskState, lambda s: add_tasks(s, ["a"]), workers, checkpointer=InMemorySaver())
    graph = with_verification(graph, world={}) if verified else graph
    graph.invoke({"messages": "Go."}, thread)
    with pytest.warns(UserWarning, match="next input") if verified else nullcontext():
        QueueControl(graph, thread).add(["b"])
        QueueControl(graph, thread).add(["c"])
    expected = lists("bc", done="a") if verified else lists(done="abc")
    assert task_lists(graph.invoke(None, thread)) == expected


def test_a_new_thread_can_be_filled_before_its_first_run(thread):
    graph = shaped("verified", lambda _: None, InMemorySaver())
    assert QueueControl(graph, thread).tasks() == [] != QueueControl(graph, thread).add("a")
    assert graph.invoke(None, thread)["verification"]["passed"]


def test_an_unfinished_agent_can_be_read_and_not_changed(thread):
    graph = with_verification(agent([NEXT], checkpointer=InMemorySaver()), world={})
    with pytest.raises(IndexError):
        graph.invoke({"messages": "Go.", "tasks": ["a", "b"]}, thread)
    control = QueueControl(graph, thread)
    with pytest.raises(SetupError, match="Finish it first"):
        control.cancel("b")
    assert by_title(control) == {"a": "current", "b": "pending"}


def test_mistakes_are_named_and_change_nothing(thread):
    graph = shaped("alone", lambda s: s["current_task"] == "a", InMemorySaver())
    control = QueueControl(graph, thread)
    before = graph.invoke({"tasks": ["a", Task("b", id="1"), "c", "c"]}, thread)["tasks"]
    for mistake, cause in [
        (lambda: control.retry(["b", "a"]), "'a' is done"),
        (lambda: control.retry("c"), "several tasks"),
        (lambda: control.retry([before[1]]), "id or its title"),
        (lambda: control.cancel(["ghost"]), "not a task"),
        (lambda: control.cancel(["a"]), "Only an open task"),
        (lambda: control.add([Task("b", id="1")]), "use `retry`"),
        (lambda: control.add(["d", Task("e", depends_on=["typo"])]), "'typo'"),
        (lambda: QueueControl(task_workers(print), thread), "checkpointer"),
        (lambda: QueueControl(graph, {}), "thread_id"),
        (lambda: QueueControl(graph, "one"), "config is a dict"),
        (lambda: control.cancel(None), "id or its title"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            mistake()
    assert control.retry([]) == [] and control.tasks() == before
