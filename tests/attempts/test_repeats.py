"""A worker starts again only if that is known to be safe, and an agent goes on where it can."""

import asyncio
import json
import logging
import os
import threading
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pytest
from distributed import Client
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    ToolCallLimitMiddleware,
    after_agent,
)
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableParallel
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt

from copilot_tools import QueueControl, task_workers, with_verification
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import DONE, NEXT, agent, by_turn, chain, statuses
from tests.run_modes import sync_and_async
from tests.scheduler.test_waiting import http_error
from tests.servers import http_server

EMAIL, LOOK = tool_call("email"), tool_call("look")
JOB = {"tasks": ["Mail"]}
with_or_without_a_checkpointer = pytest.mark.parametrize("saver", [InMemorySaver, lambda: None])


class Office:
    """Two tools that count their calls."""

    def __init__(self):
        self.calls = []

        @tool
        def email() -> str:
            """Email the customer."""
            self.calls.append("email")
            return "Sent."

        @tool
        def look() -> str:
            """Look the order up."""
            self.calls.append("look")
            return "It is paid."

        self.email, self.look = email, look

    def agent(self, *script, errors=(), tools=(), **options):
        """Its model raises the `errors` in turn, once a tool has run."""
        left = list(errors)

        def reply(messages):
            if messages[-1].type == "tool" and left:
                raise left.pop(0)
            return by_turn(*script)(messages)

        return agent(reply, [self.email, self.look, *tools], None, **options)


@pytest.fixture
def office():
    return Office()


def never(task):
    return "Not settled."


@sync_and_async
@pytest.mark.parametrize(
    ("script", "repeatable", "calls", "attempts"),
    [
        ([], False, [], 3),
        ([EMAIL], False, ["email"], 1),
        ([LOOK], False, ["look"], 1),
        ([LOOK], ["look"], ["look"] * 3, 3),
        ([LOOK, EMAIL], ["look"], ["look", "email"], 1),
        ([EMAIL], True, ["email"] * 3, 3),
    ],
)
def test_after_a_failed_check(run, office, script, repeatable, calls, attempts):
    graph = task_workers(office.agent(*script, "Done."), check=never, repeatable=repeatable)
    (task,) = run(graph, JOB)["tasks"]
    assert (task["status"], task["attempts"], office.calls) == ("failed", attempts, calls)
    assert (
        (f'it ran "{calls[-1]}". ' in task["result"]) if attempts == 1 else calls[1:] == calls[:-1]
    )
    assert ("repeatable=" in task["result"]) == (attempts == 1)


@pytest.mark.parametrize("form", ["tool", "function", "name"])
def test_a_tool_can_be_named_in_any_of_these_ways(office, form):
    named = {"tool": office.look, "function": office.look.func, "name": "look"}[form]
    task_workers(office.agent(LOOK, "Done."), check=never, repeatable=[named]).invoke(JOB)
    assert office.calls == ["look"] * 3


@pytest.mark.parametrize("error", [http_error(429), http_error(500), KeyError()], ids=repr)
@pytest.mark.parametrize("repeatable", [False, ["charge"]])
def test_a_functions_body_runs_once_whatever_it_raises(error, repeatable):
    charges = []

    def charge(_):
        charges.append(1)
        raise error

    (task,) = task_workers(charge, repeatable=repeatable).invoke(JOB)["tasks"]
    assert (task["status"], charges) == ("failed", [1]) and "worker charge" in task["result"]


@with_or_without_a_checkpointer
@pytest.mark.parametrize(
    ("errors", "attempts"), [([http_error(429)] * 4, 0), ([http_error(504)], 0), ([KeyError()], 1)]
)
def test_an_agent_goes_on_from_the_model_call_that_broke(
    run, thread, office, saver, errors, attempts
):
    worker = office.agent(EMAIL, "Done.", errors=errors)
    (task,) = run(task_workers(worker, checkpointer=saver()), JOB, thread)["tasks"]
    assert (task["status"], task["attempts"], office.calls) == ("done", attempts, ["email"])


@sync_and_async
@with_or_without_a_checkpointer
@pytest.mark.parametrize(
    "shape", ["verified", "in a graph", "timeout", "thread pool", "middleware"]
)
def test_it_does_so_wherever_it_runs(run, thread, office, saver, shape):
    middleware = [ModelCallLimitMiddleware(run_limit=9), TaskQueueMiddleware()]
    marks = shape == "middleware"
    worker = office.agent(
        EMAIL, *[DONE] * marks, "Done.", errors=[http_error(429)] * 2, middleware=middleware * marks
    )
    if shape == "verified":
        worker = with_verification(worker, world={})
    if shape == "in a graph":
        worker = chain(MessagesState, lambda _: office.calls.append("node"), worker)
    with ThreadPoolExecutor(1) as pool:
        options = {"timeout": {"timeout": 30}, "thread pool": {"executor": pool}}.get(shape, {})
        final = run(task_workers(worker, checkpointer=saver(), **options), JOB, thread)
    assert statuses(final) == {"Mail": "done"}
    assert office.calls == ["node"] * (shape == "in a graph") + ["email"]


def test_going_on_needs_no_state_that_can_be_serialised(office):
    class State(MessagesState):
        lock: Any

    lock = threading.Lock()
    inner = office.agent(EMAIL, "Done.", errors=[http_error(429)])
    worker = chain(
        State, lambda _: {"lock": lock}, inner, lambda state: {"lock": state["lock"] is lock}
    )
    assert task_workers(worker).invoke(JOB)["tasks"][0]["output"] == {"lock": True}


@with_or_without_a_checkpointer
def test_a_model_that_stays_broken_never_makes_the_tools_run_again(thread, office, saver):
    graph = task_workers(office.agent(EMAIL, errors=[KeyError()] * 9), checkpointer=saver())
    (task,) = graph.invoke(JOB, thread)["tasks"]
    assert (task["status"], task["attempts"], office.calls) == ("failed", 3, ["email"])


def test_an_agent_that_cannot_go_on_fails(office):
    swallowing = office.agent(
        EMAIL, errors=[http_error(429)], middleware=[ModelRetryMiddleware(max_retries=0)]
    )
    inner = office.agent(EMAIL, "Done.", errors=[http_error(429)])
    unstored = office.agent(EMAIL, "Done.", errors=[http_error(429)], checkpointer=False)
    for worker in (swallowing, lambda state: inner.invoke(state), unstored):
        assert statuses(task_workers(worker).invoke(JOB)) == {"Mail": "failed"}
    assert office.calls == ["email"] * 3


@sync_and_async
@with_or_without_a_checkpointer
@pytest.mark.parametrize("repeatable", [False, ["delegate"]])
def test_a_subagents_model_call_is_inside_a_tool(run, thread, office, saver, repeatable):
    inner = office.agent(EMAIL, "Done.", errors=[http_error(429)])

    def delegate() -> str:
        """Have a subagent do it."""
        return inner.invoke({"messages": "Mail."})["messages"][-1].text

    worker = office.agent(tool_call("delegate"), "Done.", tools=[delegate])
    final = run(task_workers(worker, checkpointer=saver(), repeatable=repeatable), JOB, thread)
    assert (statuses(final), office.calls) == ({"Mail": "failed"}, ["email"])


@sync_and_async
@pytest.mark.parametrize(
    ("node", "status", "calls"),
    [
        ("only_asks", "done", 0),
        ("only_awaits", "done", 0),
        ("acts_first", "failed", 1),
        ("acts_in_a_helper", "failed", 1),
        ("assigns_first", "failed", 1),
        ("acts_in_a_loop", "failed", 1),
        ("acts_in_the_arguments_with_a_tool", "failed", 1),
        ("acts_in_the_arguments", "failed", 1),
        ("acts_finally", "failed", 1),
        ("acts_in_a_chain", "failed", 1),
        ("is_a_chain_that_acts", "failed", 1),
        ("acts_in_parallel", "failed", 1),
        ("acts_afterwards", "done", 1),
        ("logs_first", "done", 0),
        ("is_a_chain", "done", 0),
        ("has_a_fallback", "done", 0),
    ],
)
def test_a_node_of_your_own_goes_on_only_if_it_had_done_nothing_else(
    run, office, node, status, calls
):
    errors = [http_error(429) for _ in range(1 + (node == "has_a_fallback"))]

    def reply(messages):
        if errors and messages[-1].text != "first":
            raise errors.pop()
        return "Done."

    model = ScriptedModel(script=reply)

    def only_asks(state):
        given = state["messages"]
        return {"messages": [model.bind_tools([]).invoke([("system", str(1)), *given])]}

    async def only_awaits(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    def acts_first(state):
        office.calls.append(1)
        return {"messages": [model.invoke("Go.")]}

    def acts_in_a_helper(state):
        return acts_first(state)

    def assigns_first(state):
        office.calls += [1]
        return {"messages": [model.invoke("Go.")]}

    def acts_in_a_loop(state):
        for prompt in ("first", "second"):
            model.invoke(prompt)
            office.calls.append(1)

    def acts_in_the_arguments_with_a_tool(state):
        return {"messages": [model.invoke(office.email.invoke({}))]}

    def act(_=None):
        office.calls.append(1)
        return "Go."

    def acts_in_the_arguments(state):
        model.invoke(f"Thank them for {act()}")

    def acts_finally(state):
        try:
            model.invoke("Go.")
        finally:
            act()

    def acts_in_a_chain(state):
        (act | model).invoke("Go.")

    def acts_in_parallel(state):
        both.invoke("Go.")

    def acts_afterwards(state):
        model.invoke("Go.")
        act()

    def logs_first(state):
        logger.debug("Asking about %s.", state.get("current_task"))
        model.invoke("Go.")

    def has_a_fallback(state):
        either.invoke("Go.")

    logger = logging.getLogger(__name__)
    both = RunnableParallel(act=act, ask=model)
    either = model.with_fallbacks([model])
    nodes = locals() | {
        "is_a_chain": ChatPromptTemplate(["Go."]) | model | (lambda _: {}),
        "is_a_chain_that_acts": act | model | (lambda _: {}),
    }
    graph = task_workers(chain(MessagesState, nodes[node]))
    final = asyncio.run(graph.ainvoke(JOB)) if node == "only_awaits" else run(graph, JOB)
    assert (statuses(final)["Mail"], len(office.calls)) == (status, calls)


@pytest.mark.parametrize(("repeatable", "runs"), [(False, 1), (["n0"], 3)])
def test_a_node_counts_as_code_and_can_be_named(office, repeatable, runs):
    worker = chain(MessagesState, lambda _: office.calls.append(1))
    task_workers(worker, check=never, repeatable=repeatable).invoke(JOB)
    assert len(office.calls) == runs


def test_so_does_a_middleware_of_your_own(office):
    notify = after_agent(lambda state, runtime: office.calls.append(1), name="notify")
    (task,) = task_workers(office.agent("Done.", middleware=[notify]), check=never).invoke(JOB)[
        "tasks"
    ]
    assert office.calls == [1] and "notify.after_agent" in task["result"]


def test_a_prompt_and_a_model_are_only_a_model_call():
    prompt = ChatPromptTemplate([("placeholder", "{messages}")])
    graph = task_workers(prompt | ScriptedModel(script=lambda _: "Done."), check=never)
    assert graph.invoke(JOB)["tasks"][0]["attempts"] == 3


@sync_and_async
def test_what_ran_before_a_pause_is_remembered_by_a_new_graph(run, thread, office):
    saver = InMemorySaver()

    def build():
        review = HumanInTheLoopMiddleware({"look": True})
        worker = office.agent(EMAIL, LOOK, "Done.", middleware=[review])
        return task_workers(worker, check=never, repeatable=["look"], checkpointer=saver)

    assert run(build(), JOB, thread)["tasks"][0]["status"] == "current"
    final = run(build(), Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert (statuses(final), office.calls) == ({"Mail": "failed"}, ["email", "look"])


def test_a_paused_record_that_is_copied_to_another_thread_does_not_start_again(thread, office):
    def ask() -> str:
        """Ask."""
        return interrupt("Go on?")

    graph = task_workers(
        office.agent(EMAIL, tool_call("ask"), tools=[ask]), checkpointer=InMemorySaver()
    )
    tasks = graph.invoke(JOB, thread)["tasks"]
    final = graph.invoke({"tasks": tasks}, {"configurable": {"thread_id": "another"}})
    assert (statuses(final), office.calls) == ({"Mail": "failed"}, ["email"])


@sync_and_async
def test_a_function_that_stopped_the_run_starts_again_only_if_it_is_named(
    run, thread, office, caplog
):
    def pay(state):
        office.calls.append(1)
        if len(office.calls) == 1:
            raise KeyError("down")

    graph = task_workers(pay, stop_on=(KeyError,), checkpointer=InMemorySaver())
    with pytest.raises(KeyError):
        run(graph, JOB, thread)
    with caplog.at_level(logging.INFO, "copilot_tools"):
        (task,) = run(graph, None, thread)["tasks"]
    assert task["status"] == "failed" and task["result"].count("worker pay") == 1
    assert "'Mail': FAIL. It was not tried again" in caplog.text
    with pytest.warns(UserWarning, match="Mail"):
        assert QueueControl(graph, thread).retry() == []
    QueueControl(graph, thread).retry(["Mail"])
    assert (statuses(run(graph, None, thread)), office.calls) == ({"Mail": "done"}, [1, 1])


@pytest.mark.parametrize(
    ("work", "repeatable", "is_taken"),
    [([], False, True), ([EMAIL], False, False), ([LOOK], ["look"], True), ([EMAIL], True, True)],
)
def test_a_blanket_retry_asks_the_same_of_the_middlewares_tasks(
    thread, office, work, repeatable, is_taken
):
    middleware = [TaskQueueMiddleware(check=never, max_attempts=1, repeatable=repeatable)]
    graph = office.agent(
        NEXT, *work, DONE, "Sorry.", middleware=middleware, checkpointer=InMemorySaver()
    )
    graph.invoke({"messages": "Go.", **JOB}, thread)
    with pytest.warns(UserWarning, match="next input" if is_taken else "could do harm"):
        assert bool(QueueControl(graph, thread).retry()) == is_taken


@sync_and_async
@pytest.mark.parametrize("host", ["workers", "middleware"])
@pytest.mark.parametrize("half", ["call", "text"])
def test_a_stream_that_closes_early_is_a_model_call_that_broke(run, host, half):
    def call(name, arguments):
        function = {"name": name, "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"index": 0, "id": name, "function": function}]}

    def pay(cents: int) -> None:
        """Pay."""
        paid.append(cents)

    cut = call("pay", '{"cents": 12') if half == "call" else {"role": "assistant", "content": "I"}
    whole = [call("pay", '{"cents": 12500}'), {"role": "assistant", "content": "Paid."}]
    paid, replies = [], [{"delta": cut}, *({"delta": d, "finish_reason": "stop"} for d in whole)]

    def answer(*_):
        choice = {"index": 0, **(replies.pop(0) if replies[1:] else replies[0])}
        return 200, f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

    with http_server(answer) as url:
        model = ChatOpenAI(model="m", base_url=url, api_key="k", streaming=True)
        middleware = [TaskQueueMiddleware(max_reminders=1)] * (host == "middleware")
        graph = create_agent(model, [pay], middleware=middleware)
        run(task_workers(graph) if host == "workers" else graph, {"messages": "Go.", **JOB})
    assert paid == [12500]


def test_a_server_that_never_signals_the_end_can_be_declared():
    chunk = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "Done."}}]}
    with http_server(lambda *_: (200, f"data: {json.dumps(chunk)}\n\n".encode())) as url:
        for required, status in [(None, "failed"), (False, "done")]:
            options = {"streaming": True, "require_finish_signal": required}
            worker = create_agent(ChatOpenAI(model="m", base_url=url, api_key="k", **options))
            assert statuses(task_workers(worker).invoke(JOB)) == {"Mail": status}


class TwoPartError(Exception):
    """Like many providers' errors, it cannot be unpickled."""

    def __init__(self, text, *, code):
        super().__init__(text)


def charge_and_then(state):
    file, how = state["current_task"].split(" ", 1)
    with Path(file).open("a") as charges:
        charges.write("x")
    if how == "raise":
        raise TwoPartError("Odd.", code=1)
    if how == "die":
        os._exit(9)
    return {"lock": threading.Lock()} if how == "return a lock" else False


@pytest.mark.slow
def test_it_holds_in_another_process(tmp_path, thread):
    causes = {"say no": "False", "raise": "Odd.", "return a lock": "could not be sent back"}
    tasks = [f"{tmp_path / str(n)} {how}" for n, how in enumerate([*causes, "die"])]
    saver = InMemorySaver()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, pytest.raises(BrokenExecutor):
        task_workers(charge_and_then, executor=pool, checkpointer=saver).invoke(
            {"tasks": tasks}, thread
        )
    final = task_workers(charge_and_then, checkpointer=saver).invoke(None, thread)
    for task, cause in zip(final["tasks"], [*causes.values(), "broke off"], strict=True):
        assert task["status"] == "failed" and cause in task["result"]
    assert [file.read_text() for file in tmp_path.iterdir()] == ["x"] * 4


def test_an_executor_that_runs_its_work_twice_does_not_run_the_worker_twice(office):
    class Twice(Executor):
        def submit(self, function, *args):
            function(*args)
            (future := Future()).set_result(function(*args))
            return future

    final = task_workers(lambda _: office.calls.append(1), executor=Twice()).invoke(JOB)
    assert (statuses(final), office.calls) == ({"Mail": "failed"}, [1])


@pytest.mark.slow
def test_dask_does_not_run_the_work_of_a_machine_that_died_again(tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with Client(n_workers=2, **options) as client:
        graph = task_workers(charge_and_then, executor=client.get_executor(pure=False))
        (task,) = graph.invoke({"tasks": [f"{tmp_path / 'charges'} die"]})["tasks"]
    assert task["status"] == "failed" and "lost the worker" in task["result"]
    assert (tmp_path / "charges").read_text() == "x"


@with_or_without_a_checkpointer
@pytest.mark.parametrize("stop_on", [(), (ConnectionError,)])
@pytest.mark.parametrize("repeatable", [False, True])
def test_an_edge_whose_model_call_broke_is_not_skipped(thread, office, saver, stop_on, repeatable):
    errors = [ConnectionError()]

    def route(messages):
        if errors:
            raise errors.pop()
        return "send"

    router = ScriptedModel(script=route)
    builder = StateGraph(MessagesState).add_node("draft", lambda _: {"messages": ["Draft."]})
    builder.add_node("send", lambda _: office.email.invoke({}) and {}).set_entry_point("draft")
    builder.add_conditional_edges("draft", lambda _: router.invoke("Where to?").text)
    graph = task_workers(
        builder.compile(), repeatable=repeatable, stop_on=stop_on, checkpointer=saver()
    )
    try:
        final = graph.invoke(JOB, thread)
    except ConnectionError:
        final = graph.invoke(None if graph.checkpointer else JOB, thread)
    runs_anew = repeatable or (stop_on and not graph.checkpointer)
    expected = ("done", ["email"]) if runs_anew else ("failed", [])
    assert (statuses(final)["Mail"], office.calls) == expected


@with_or_without_a_checkpointer
@pytest.mark.parametrize("is_nested", [False, True])
def test_going_on_does_not_reset_a_limit_on_tool_calls(thread, office, saver, is_nested):
    limit = ToolCallLimitMiddleware(tool_name="email", run_limit=1)
    worker = office.agent(EMAIL, EMAIL, "Done.", errors=[http_error(429)], middleware=[limit])
    worker = chain(MessagesState, worker) if is_nested else worker
    (task,) = task_workers(worker, checkpointer=saver()).invoke(JOB, thread)["tasks"]
    assert office.calls == ["email"] and ("limit exceeded" in task["result"]) != is_nested


@pytest.mark.parametrize("own", [None, True])
def test_each_task_has_a_run_limit_of_its_own(thread, own):
    limit = ModelCallLimitMiddleware(run_limit=1)
    worker = agent(lambda _: "Done.", [], None, middleware=[limit], checkpointer=own)
    final = task_workers(worker, checkpointer=InMemorySaver()).invoke({"tasks": list("ab")}, thread)
    assert statuses(final) == {"a": "done", "b": "done"}
