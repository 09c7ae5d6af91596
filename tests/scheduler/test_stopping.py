"""Nothing waits for a straggler, and a run that is stopped starts nothing and loses nothing."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import aclosing, closing

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.func import task
from langgraph.runtime import RunControl
from langgraph.types import Command, interrupt

from copilot_tools import QueueControl, Task, TaskState, task_lists, task_workers, with_verification
from copilot_tools.testing import tool_call
from tests.helpers import agent, by_turn, chain, lists, statuses, wait_until
from tests.run_modes import sync_and_async

SHAPES = {
    "alone": lambda workers: workers.copy({"checkpointer": InMemorySaver()}),
    "verified": lambda workers: with_verification(SHAPES["alone"](workers), world={}),
    "a node": lambda workers: chain(TaskState, workers, checkpointer=InMemorySaver()),
}
in_each_shape = pytest.mark.parametrize("shape", SHAPES)


def counts(graph, thread):
    return Counter(task["status"] for task in QueueControl(graph, thread).tasks())


@pytest.mark.slow
@sync_and_async
@in_each_shape
def test_of_a_thousand_tasks_one_hangs_one_pauses_and_the_rest_finish(run, thread, shape):
    seen = []

    def worker(state):
        if state["current_task"] == "0":
            wait_until(lambda: counts(graph, thread)["done"] == 998)
            seen.append(counts(graph, thread))
        return interrupt("Go on?") if state["current_task"] == "1" else None

    graph = SHAPES[shape](task_workers(worker, concurrency=4, max_attempts=1))
    (question,) = run(graph, {"tasks": [str(n) for n in range(1000)]}, thread)["__interrupt__"]
    assert seen == [{"done": 998, "current": 2}] and question.value == "Go on?"
    final = run(graph, Command(resume="Yes."), thread)
    assert set(statuses(final).values()) == {"done"} and final["tasks"][1]["result"] == "Yes."


@sync_and_async
def test_chains_retries_and_additions_go_on_beside_a_straggler(run):
    last, tries = threading.Event(), Counter()

    def worker(state):
        title = state["current_task"]
        tries[title] += 1
        acts = {"slow": lambda: last.wait(30), "c": lambda: {"tasks": ["added"]}, "added": last.set}
        return acts.get(title, lambda: tries[title] > 1)()

    tasks = ["slow", "a", Task("b", depends_on=["a"]), Task("c", depends_on=["b"])]
    final = run(task_workers(worker, repeatable=True, concurrency=2), {"tasks": tasks})
    assert set(statuses(final).values()) == {"done"} and tries["slow"] == 1


def test_a_task_gets_past_hundreds_that_must_take_turns_with_a_straggler():
    world, free_began = {"shared": 0, "other": 0}, threading.Event()

    def worker(state):
        if state["current_task"] == "free":
            free_began.set()
        else:
            assert free_began.wait(30)
            world["shared"] = 1

    tasks = [Task("turn", changes={"shared": 1})] * 200 + [Task("free", changes={"other": 0})]
    graph = task_workers(worker, concurrency=2, world=world, max_attempts=1)
    assert len(task_lists(graph.invoke({"tasks": tasks}))["done_tasks"]) == 201


def stopping_at(title, stop, ran):
    """A worker that calls `stop` in the middle of one task, while two others are running."""
    together = threading.Barrier(3, timeout=30)

    def worker(state):
        if state["current_task"] in "def":
            together.wait()
            stop() if state["current_task"] == title else None
            time.sleep(0.2)
        ran.append(state["current_task"])

    return task_workers(worker, concurrency=3, max_attempts=1)


def assert_it_resumes(graph, thread, ran):
    assert sorted(ran) == list("abcdef") and counts(graph, thread) == {"done": 6, "pending": 4}
    assert task_lists(graph.invoke(None, thread)) == lists(done="abcdefghij")
    assert sorted(ran) == list("abcdefghij")


@sync_and_async
@in_each_shape
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_drain_lets_the_running_tasks_end_and_starts_no_more(run, thread, shape, durability):
    control, ran = RunControl(), []
    graph = SHAPES[shape](stopping_at("e", control.request_drain, ran))
    with pytest.raises(GraphDrained):
        run(graph, {"tasks": list("abcdefghij")}, thread, control=control, durability=durability)
    assert_it_resumes(graph, thread, ran)


@pytest.mark.parametrize(
    ("shape", "mode"),
    [*((shape, "values") for shape in SHAPES), ("alone", "custom"), ("verified", "custom")],
)
def test_ctrl_c_does_the_same(thread, shape, mode):
    ran = []
    graph = SHAPES[shape](stopping_at("e", lambda: os.kill(os.getpid(), signal.SIGINT), ran))
    with pytest.raises(KeyboardInterrupt):
        list(graph.stream({"tasks": list("abcdefghij")}, thread, stream_mode=mode))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_it_resumes(graph, thread, ran)


@pytest.mark.parametrize("shape", ["alone", "verified"])
@pytest.mark.parametrize("mode", ["values", "custom"])
def test_a_second_ctrl_c_does_not_wait_for_a_hung_task(thread, shape, mode):
    over, ran = threading.Event(), []

    def worker(state):
        if state["current_task"] == "hung" and not over.is_set():
            wait_until(lambda: ran)
            for _ in range(2):
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGINT)
            over.wait(30)
            time.sleep(0.1)
        ran.append(state["current_task"])

    graph = SHAPES[shape](task_workers(worker, repeatable=True, concurrency=2))
    with pytest.raises(KeyboardInterrupt):
        list(graph.stream({"tasks": ["hung", "b"]}, thread, stream_mode=mode))
    assert ran == ["b"] and counts(graph, thread) == {"current": 1, "done": 1}
    over.set()
    assert set(statuses(graph.invoke(None, thread)).values()) == {"done"} and ran.count("b") == 1


@pytest.mark.parametrize("shape", ["alone", "verified"])
def test_so_does_leaving_the_stream(thread, shape):
    ran, is_time = [], threading.Event()
    graph = SHAPES[shape](stopping_at("e", is_time.set, ran))
    job = {"tasks": list("abcdefghij")}
    with closing(graph.stream(job, thread, stream_mode="custom", subgraphs=True)) as events:
        started = (event for _, event in events if event["event"] == "started")
        assert len([next(started) for _ in range(6)]) == 6 and is_time.wait(30)
    assert_it_resumes(graph, thread, ran)


@pytest.mark.parametrize("shape", ["alone", "verified"])
def test_leaving_an_async_stream_lets_the_running_tasks_end(thread, shape):
    ran = []

    async def worker(state):
        ran.append(state["current_task"])
        await asyncio.sleep(0.3 * (state["current_task"] != "a"))

    async def main():
        job, options = {"tasks": list("abcdefg")}, {"stream_mode": "custom", "subgraphs": True}
        async with aclosing(graph.astream(job, thread, **options)) as events:
            async for _, event in events:
                if event["event"] == "done":
                    break
        assert len(ran) < 7
        return await graph.ainvoke(None, thread)

    graph = SHAPES[shape](task_workers(worker, concurrency=3))
    assert set(statuses(asyncio.run(main())).values()) == {"done"}
    assert sorted(ran) == list("abcdefg")


@in_each_shape
def test_cancelling_ainvoke_keeps_every_result_that_had_come(thread, shape):
    ran, once = [], [True]

    async def worker(state):
        if state["current_task"] == "h" and once and once.pop():
            runs[0].cancel()
            await asyncio.Future()
        ran.append(state["current_task"])

    async def main():
        runs.append(asyncio.ensure_future(graph.ainvoke({"tasks": list("abcdefghij")}, thread)))
        await asyncio.wait(runs)
        assert runs[0].cancelled() and len(asyncio.all_tasks()) == 1
        return await graph.ainvoke(None, thread)

    runs, graph = [], SHAPES[shape](task_workers(worker, repeatable=True))
    assert len(task_lists(asyncio.run(main()))["done_tasks"]) == 10 and ran == list("abcdefghij")


def asking_agent(heard):
    @tool
    def ask(title: str):
        """Ask twice."""
        heard.append((title, interrupt(f"{title} 1"), interrupt(f"{title} 2")))

    return agent(lambda m: by_turn(tool_call("ask", title=m[0].text[0]), "Done.")(m), [ask], None)


@pytest.mark.parametrize("shape", ["alone", "verified"])
@pytest.mark.parametrize("kind", ["function", "agent"])
def test_an_answer_goes_to_its_own_question_and_to_no_other(run, thread, shape, kind):
    heard = []

    def function(state):
        title = state["current_task"]
        heard.append((title, interrupt(f"{title} 1"), interrupt(f"{title} 2")))

    def questions(given):
        return {q.value: q.id for q in run(graph, given, thread).get("__interrupt__", ())}

    graph = SHAPES[shape](task_workers(function if kind == "function" else asking_agent(heard)))
    asked = questions({"tasks": ["a", "b", Task("c", depends_on=["a", "b"])]})
    asked = questions(Command(resume={asked["b 1"]: "b1"}))
    assert list(asked) == list(questions(None)) == ["a 1", "b 2"]
    assert list(questions(Command(resume={asked["a 1"]: "a1", asked["b 2"]: "b2"}))) == ["a 2"]
    assert list(questions(Command(resume="a2"))) == list(questions(None)) == ["c 1"]
    assert heard == [("b", "b1", "b2"), ("a", "a1", "a2")]


def test_the_state_shows_each_paused_worker(thread):
    graph = task_workers(asking_agent([]), checkpointer=InMemorySaver())
    graph.invoke({"tasks": ["a", "b"]}, thread)
    state = graph.get_state(thread, subgraphs=True)
    assert [[q.value for q in task.interrupts] for task in state.tasks] == [["a 1"], ["b 1"]]
    assert [task.state.values["messages"][0].text for task in state.tasks] == ["a", "b"]
    assert graph.get_state(graph.get_state(thread).tasks[1].state).next == ("tools",)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_functional_task_in_a_worker_runs_once_across_a_pause(thread, is_async):
    paid = []

    async def apay(title):
        return paid.append(title) or title.upper()

    async def aworker(state):
        await asyncio.sleep(0.05)
        return await task(apay)(state["current_task"]) + interrupt("?")

    def worker(state):
        time.sleep(0.05)
        pay = task(lambda title: paid.append(title) or title.upper())
        return pay(state["current_task"]).result() + interrupt("?")

    graph = task_workers(
        aworker if is_async else worker, concurrency=2, checkpointer=InMemorySaver()
    )
    run = (lambda *args: asyncio.run(graph.ainvoke(*args))) if is_async else graph.invoke
    questions = run({"tasks": ["a", "b"]}, thread)["__interrupt__"]
    final = run(Command(resume={question.id: "!" for question in questions}), thread)
    assert [task["result"] for task in final["tasks"]] == ["A!", "B!"] and sorted(paid) == [
        "a",
        "b",
    ]


def test_going_back_to_a_checkpoint_starts_its_agents_afresh(thread):
    lengths = []
    worker = agent(lambda messages: lengths.append(len(messages)) or "Done.", [], None)
    graph = task_workers(worker, checkpointer=InMemorySaver())
    graph.invoke({"tasks": ["a", "b"]}, thread)
    first = [state for state in graph.get_state_history(thread) if state.next == ("work",)][-1]
    assert task_lists(graph.invoke(None, first.config)) == lists(done="ab") and lengths == [1] * 4


@pytest.mark.parametrize("where", ["interrupt_before", "interrupt_after"])
def test_a_breakpoint_loses_nothing_and_gets_on(thread, where):
    ran = []
    worker = lambda state: ran.append(state["current_task"]) or time.sleep(0.03 * len(ran))  # noqa: E731
    graph = task_workers(worker, concurrency=2, checkpointer=InMemorySaver())
    for given in [{"tasks": list("abcd")}, *[None] * 12]:
        graph.invoke(given, thread, **{where: ["work"]})
    assert sorted(ran) == list("abcd") and not graph.get_state(thread).next


def test_the_step_limit_bounds_tasks_that_add_tasks_and_not_the_length_of_a_run():
    steps = ["0", *(Task(str(n + 1), depends_on=[str(n)]) for n in range(30))]
    final = task_workers(lambda _: None).invoke({"tasks": steps}, {"recursion_limit": 5})
    assert set(statuses(final).values()) == {"done"}
    with pytest.raises(GraphRecursionError, match="5 levels deep"):
        task_workers(lambda _: {"tasks": ["more"]}).invoke({"tasks": ["a"]}, {"recursion_limit": 5})


def test_a_recompiled_builder_works_and_a_lone_task_runs_in_the_callers_thread():
    graph = task_workers(lambda _: threading.current_thread().name).builder.compile()
    assert graph.invoke({"tasks": ["a"]})["tasks"][0]["result"] == threading.current_thread().name


KILLED = """
import os, sys
from langgraph.checkpoint.sqlite import SqliteSaver
from copilot_tools.scheduler import loop as batch
from tests.scheduler.test_stopping import paying_workers

def pay(title):
    os._exit(9) if title == "d" else print(title, flush=True)

batch._WINDOW_WITH_OWN_CHECKPOINTS = 60
with SqliteSaver.from_conn_string(sys.argv[1]) as saver:
    thread = {"configurable": {"thread_id": "one"}}
    paying_workers(pay, saver).invoke({"tasks": list("abcde")}, thread)
"""


def paying_workers(paid, saver):
    @tool
    def pay(title: str):
        """Pay."""
        paid(title)

    def script(messages):
        return tool_call("pay", title=messages[0].text) if len(messages) == 1 else "Paid."

    return task_workers(agent(script, [pay], None), repeatable=True, checkpointer=saver)


def test_an_agent_whose_result_was_lost_in_a_crash_does_not_work_again(tmp_path, thread):
    file, paid = str(tmp_path / "checkpoints.db"), []
    killed = subprocess.run([sys.executable, "-c", KILLED, file], capture_output=True, text=True)
    assert killed.stdout.split() == list("abc")
    with SqliteSaver.from_conn_string(file) as saver:
        graph = paying_workers(paid.append, saver)
        assert "done" not in statuses(graph.get_state(thread).values).values()
        assert task_lists(graph.invoke(None, thread)) == lists(done="abcde") and paid == ["d", "e"]
