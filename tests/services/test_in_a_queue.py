"""What a queue does about each kind of error: wait, stop with its tasks open, or fail one task."""

import asyncio
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import httpx
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langchain_core.exceptions import ContextOverflowError, ModelAuthenticationError
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import RetryPolicy
from sqlalchemy import create_engine

from copilot_tools import QueueControl, SetupError, Task, effect, run_trials, task_workers
from copilot_tools._services.reading import read_error
from copilot_tools.journal import Journal
from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import statuses
from tests.run_modes import sync_and_async
from tests.scheduler.test_waiting import failing, gaps, http_error
from tests.servers import execute
from tests.services.clients import Reply, Service, mcp_tool, model
from tests.services.workers import (
    ask_openai,
    has_begun,
    may_end,
    raise_local_error,
    wait_for_the_test,
)

TASKS = {"tasks": list("abcdef")}
ANSWER = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
OK = Reply(200, {"choices": [ANSWER]})


@pytest.fixture
def service():
    with Service() as server:
        yield server


def stored(graph, thread):
    return Counter(task["status"] for task in QueueControl(graph, thread).tasks())


def in_turn(*replies):
    left = list(replies)
    return lambda _: left.pop(0) if len(left) > 1 else left[0]


def paying_agent(service, paid, **options):
    """It pays, and then the provider is asked for the last word."""

    def pay() -> str:
        """Pay."""
        paid.append(1)
        return "Paid."

    def reply(messages):
        if messages[-1].type == "tool":
            return model("openai", service.url).invoke("Hi.")
        return tool_call("pay")

    return create_agent(ScriptedModel(script=reply), [pay], **options)


@sync_and_async
@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("status", [401, 404])
def test_a_bad_key_stops_the_run_and_the_resume_repeats_nothing(
    run, service, thread, status, concurrency
):
    service.reply, paid = Reply(status, {}), []
    options = {"concurrency": concurrency, "checkpointer": InMemorySaver()}
    graph = task_workers(paying_agent(service, paid), **options)
    with pytest.raises(openai.APIStatusError):
        run(graph, TASKS, thread)
    assert stored(graph, thread).keys() <= {"pending", "current"}
    service.reply = OK
    assert set(statuses(run(graph, None, thread)).values()) == {"done"} and len(paid) == 6


def test_a_middleware_that_turns_the_error_into_words_does_not_hide_it(service, thread):
    service.reply = Reply(401, {})
    retries = ModelRetryMiddleware(max_retries=0, retry_on=(Exception,))
    worker = create_agent(model("openai", service.url), middleware=[retries])
    graph = task_workers(worker, checkpointer=InMemorySaver())
    with pytest.raises(openai.AuthenticationError):
        graph.invoke(TASKS, thread)
    service.reply = OK
    assert set(statuses(graph.invoke(None, thread)).values()) == {"done"}


def test_a_judge_with_a_bad_key_stops_the_run_and_no_work_is_repeated(service, thread):
    service.reply, worker = Reply(401, {}), failing()
    judge = lambda _: bool(model("openai", service.url).invoke("Is it done?"))  # noqa: E731
    graph = task_workers(worker, check=judge, checkpointer=InMemorySaver())
    with pytest.raises(openai.AuthenticationError):
        graph.invoke(TASKS, thread)
    service.reply = OK
    assert set(statuses(graph.invoke(None, thread)).values()) == {"done"}
    assert len(worker.starts) == 6


def test_a_bad_key_is_not_scored_as_a_failed_trial():
    def locked_out(_):
        raise ModelAuthenticationError("No key.")

    with pytest.raises(ModelAuthenticationError):
        build = lambda _: create_agent(ScriptedModel(script=locked_out))  # noqa: E731
        run_trials(build, {"messages": "Go."}, world={"n": 0}, changes={"n": 1}, k=2)


@sync_and_async
@pytest.mark.parametrize("concurrency", [1, 6])
@pytest.mark.parametrize("denied", ["a", "f", "ab", "ace", "acde"])
def test_a_few_tasks_that_are_denied_fail_alone(run, denied, concurrency):
    def worker(state):
        if state["current_task"] in denied:
            raise http_error(401)
        time.sleep(0.1 * (concurrency > 1))  # denials come sooner than answers

    found = statuses(run(task_workers(worker, repeatable=True, concurrency=concurrency), TASKS))
    assert found == {title: "failed" if title in denied else "done" for title in "abcdef"}


def test_three_denied_tasks_in_a_row_cannot_hold_up_the_queue_for_good(thread):
    def worker(state):
        if state["current_task"] in "abc":
            raise http_error(401)

    graph = task_workers(worker, repeatable=True, checkpointer=InMemorySaver())
    for given in (TASKS, None, None):
        with pytest.raises(httpx.HTTPStatusError):
            graph.invoke(given, thread)
    graph.invoke(None, thread)
    assert stored(graph, thread) == {"failed": 3, "done": 3}


@pytest.mark.parametrize("status", [402, 403, 404])
def test_another_services_refusal_is_about_one_task(status):
    graph = task_workers(failing(*[http_error(status)] * 6))
    assert set(statuses(graph.invoke(TASKS)).values()) == {"failed"}


def test_an_effect_with_a_bad_key_does_not_fail_the_whole_queue(thread):
    @effect
    def pay() -> None:
        """Pay."""
        raise http_error(401)

    graph = task_workers(lambda _: pay(), effects=[pay], checkpointer=InMemorySaver())
    with pytest.raises(httpx.HTTPStatusError):
        graph.invoke(TASKS, thread)
    assert stored(graph, thread) == {"failed": 3, "pending": 3}


MANY = {"tasks": [str(n) for n in range(30)]}


def test_an_error_that_nobody_has_listed_does_not_fail_a_long_queue(service, thread):
    service.reply = Reply(400, {"error": "This account is on holiday."})
    graph = task_workers(create_agent(model("openai", service.url)), checkpointer=InMemorySaver())
    assert set(statuses(graph.invoke(TASKS, {"configurable": {"thread_id": "few"}})).values()) == {
        "failed"
    }
    with pytest.raises(openai.BadRequestError):
        graph.invoke(MANY, thread)
    assert stored(graph, thread) == {"current": 10, "pending": 20}


def test_an_outage_does_not_fail_a_long_queue_whose_tasks_cannot_be_tried_again(thread):
    graph = task_workers(failing(*[http_error(503)] * 30), checkpointer=InMemorySaver())
    with pytest.raises(httpx.HTTPStatusError):
        graph.invoke(MANY, thread)
    assert stored(graph, thread) == {"failed": 10, "pending": 20}


@sync_and_async
def test_a_wait_of_a_day_for_one_task_stops_the_run_once_the_rest_are_done(run, thread):
    worker = failing(http_error(503, retry_after="86400"))
    graph = task_workers(worker, repeatable=True, checkpointer=InMemorySaver())
    with pytest.raises(httpx.HTTPStatusError):
        run(graph, TASKS, thread)
    assert stored(graph, thread) == {"done": 5, "pending": 1}
    assert set(statuses(run(graph, None, thread)).values()) == {"done"}


@sync_and_async
def test_a_check_waits_for_a_rate_limit_and_the_work_is_not_repeated(run):
    worker = failing()
    limited = failing(http_error(429, retry_after="1.1"), http_error(503))
    graph = task_workers(worker, check=lambda _: limited({"current_task": "a"}) or True)
    assert statuses(run(graph, {"tasks": ["a"]})) == {"a": "done"}
    assert len(worker.starts) == 1 and gaps(limited)[0] >= 1.1


def test_a_check_that_has_waited_does_not_pass_on_another_tasks_stray_write(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
    execute(tmp_path / "shop.db", "create table notes (id integer primary key)")
    journal = Journal(engine)
    journal.install()
    has_written, is_checked_again = threading.Event(), threading.Event()
    limited = failing(http_error(429, retry_after="1.1"))

    def worker(state):
        if state["current_task"] == "idle":
            return has_written.wait(30)
        with engine.begin() as connection:
            connection.exec_driver_sql("insert into notes values (1)")
        has_written.set()
        is_checked_again.wait(30)
        return False

    def check(_):
        limited({"current_task": "idle"})
        with engine.connect() as connection:
            notes = connection.exec_driver_sql("select * from notes").all()
        is_checked_again.set()
        return bool(notes)

    graph = task_workers(worker, world=journal, atomic=False, check=check, concurrency=2)
    assert set(statuses(graph.invoke({"tasks": ["idle", "stray"]})).values()) == {"failed"}


def test_a_run_with_nothing_left_to_try_returns_its_failures():
    tasks = [*(Task(title, id=title) for title in "abc"), Task("d", depends_on=["a"])]
    final = task_workers(failing(*[http_error(401)] * 3)).invoke({"tasks": tasks})
    assert list(statuses(final).values()) == [*["failed"] * 3, "pending"]


def test_a_redacted_url_is_hidden_whole():
    url = "https://hooks.example/SEKRET?key=abc"
    options = {"world": {"hook": url}, "redact": ["hook"]}
    graph = task_workers(failing(RuntimeError(f"404 for {url}")), **options)
    assert "SEKRET" not in graph.invoke({"tasks": ["a"]})["tasks"][0]["result"]


@sync_and_async
def test_an_executor_that_cancels_queued_work_stops_the_run(run):
    def worker(_):
        time.sleep(0.1)
        pool.shutdown(wait=False, cancel_futures=True)

    with ThreadPoolExecutor(1) as pool, pytest.raises(BrokenExecutor):
        run(task_workers(worker, executor=pool, concurrency=3), TASKS)


def test_work_that_was_queued_as_the_executor_raised_is_not_run_again(thread):
    class OutOfThreads(ThreadPoolExecutor):
        def submit(self, shipment):
            super().submit(shipment).result()
            raise RuntimeError("can't start new thread")

    saver, worker = InMemorySaver(), failing()
    with OutOfThreads() as pool, pytest.raises(BrokenExecutor):
        task_workers(worker, executor=pool, checkpointer=saver).invoke({"tasks": ["a"]}, thread)
    assert statuses(task_workers(worker, checkpointer=saver).invoke(None, thread)) == {
        "a": "failed"
    }
    assert len(worker.starts) == 1


def test_a_rate_limit_that_a_middleware_has_put_in_words_is_free(service):
    service.reply = in_turn(*[Reply(429, {})] * 4, OK)
    retries = ModelRetryMiddleware(max_retries=0)
    worker = create_agent(model("openai", service.url), middleware=[retries])
    assert statuses(task_workers(worker).invoke({"tasks": ["a"]})) == {"a": "done"}


def test_a_key_in_a_url_is_not_stored(service):
    service.reply = Reply(400, {})
    url = service.url.replace("//", "//ada:hunter2@") + "/orders?page=2&api_key=SEKRET"
    graph = task_workers(lambda _: httpx.post(url).raise_for_status())
    (task,) = graph.invoke({"tasks": ["a"]})["tasks"]
    assert "hunter2" not in str(task) and "/orders?page=2&api_key=<secret>'" in task["result"]


def test_a_task_that_breaks_its_pool_each_time_fails_in_the_end(thread):
    class Breaking(ThreadPoolExecutor):
        def submit(self, shipment):
            if shipment.state["current_task"] != "a":
                return super().submit(shipment)
            (future := Future()).set_exception(BrokenExecutor())
            return future

    with Breaking() as pool:
        options = {"executor": pool, "repeatable": True, "checkpointer": InMemorySaver()}
        graph = task_workers(failing(), **options)
        for given in (TASKS, None, None):
            with pytest.raises(BrokenExecutor):
                graph.invoke(given, thread)
        graph.invoke(None, thread)
    assert stored(graph, thread) == {"failed": 1, "done": 5}


def test_a_request_that_is_too_long_is_not_sent_again():
    worker = failing(*[ContextOverflowError("Too long.")] * 6)
    assert set(statuses(task_workers(worker, repeatable=True).invoke(TASKS)).values()) == {"failed"}
    assert len(worker.starts) == 6


def test_mcps_rate_limit_is_waited_for_and_its_other_errors_are_named(service):
    async def worker(_):
        return await mcp_tool(service.url).ainvoke({})

    service.reply = in_turn(Reply(429, {}, [("Retry-After", "0.01")]), Reply(400, {}))
    graph = task_workers(worker, repeatable=True, max_attempts=2)
    (task,) = asyncio.run(graph.ainvoke({"tasks": ["a"]}))["tasks"]
    assert len(service.requests) == 3 and task["result"].startswith("HTTPStatusError: Client error")


def test_stop_on_and_retry_on_look_inside_a_group():
    group = ExceptionGroup("tasks", [ExceptionGroup("more", [KeyError("down")])])
    with pytest.raises(ExceptionGroup):
        task_workers(failing(group), stop_on=(KeyError,)).invoke(TASKS)
    policy = RetryPolicy(0, retry_on=KeyError)
    graph = task_workers(failing(group), repeatable=True, retry_policy=policy)
    assert statuses(graph.invoke({"tasks": ["a"]})) == {"a": "done"}


def test_a_group_with_an_error_of_the_tasks_own_waits_but_is_not_free():
    worker = failing(ExceptionGroup("tasks", [http_error(429, retry_after="0.2"), KeyError()]))
    (task,) = task_workers(worker, repeatable=True).invoke({"tasks": ["a"]})["tasks"]
    assert task["attempts"] == 1 and gaps(worker)[0] >= 0.2


def test_googles_blank_reply_to_an_error_in_a_200_is_not_the_agents_last_word(service):
    def candidate(part):
        return Reply(200, {"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]})

    def pay() -> str:
        """Pay."""
        return "Paid."

    error = Reply(200, {"error": {"code": 503, "status": "UNAVAILABLE"}})
    calls_pay = candidate({"functionCall": {"name": "pay", "args": {}}})
    service.reply = in_turn(calls_pay, error, candidate({"text": "All done."}))
    graph = task_workers(create_agent(model("google", service.url), [pay]))
    (task,) = graph.invoke({"tasks": ["a"]})["tasks"]
    assert (task["status"], task["result"]) == ("done", "All done.")


def test_a_servers_errors_are_known_by_their_names():
    for name, kind in {
        "OpenAIRateLimitError": "rate limit",
        "AnthropicOverloadedError": "unavailable",
        "GoogleAuthenticationError": "denied",
        "KeyError": "other",
    }.items():
        assert read_error(RemoteException({"error": name, "message": "An error."})).kind == kind


def test_an_error_that_cannot_be_read_is_the_tasks_own():
    class Odd(Exception):
        response = property(lambda _: 1 / 0)

    circular = ValueError()
    circular.__cause__ = circular
    assert read_error(Odd()).kind == read_error(circular).kind == "other"


def test_errors_keep_their_class_and_meaning_across_a_process_pool(service, thread):
    limited = Reply(429, {"error": {"code": "rate_limit_exceeded"}})
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        options = {"executor": pool, "repeatable": True, "checkpointer": InMemorySaver()}
        graph = task_workers(partial(ask_openai, service.url), **options)
        service.reply = in_turn(*[limited] * 4, OK, Reply(401, {}))
        with pytest.raises(openai.AuthenticationError) as raised:
            graph.invoke({"tasks": ["a"]}, thread)
            graph.invoke({"tasks": ["b"]}, thread)
        assert raised.value.status_code == 401 and "ask_openai" in raised.value.__notes__[0]
        assert stored(graph, thread) == {"done": 1, "current": 1}
        (task,) = task_workers(raise_local_error, executor=pool).invoke({"tasks": ["a"]})["tasks"]
        assert "Local: It has no name that pickle can find." in task["result"]


@sync_and_async
def test_an_executor_that_has_been_shut_down_leaves_its_tasks_unstarted(run, thread):
    saver, worker = InMemorySaver(), failing()
    with ThreadPoolExecutor() as pool:
        graph = task_workers(worker, executor=pool, concurrency=3, checkpointer=saver)
    with pytest.raises(BrokenExecutor, match="takes no more work"):
        run(graph, TASKS, thread)
    final = run(task_workers(worker, checkpointer=saver), None, thread)
    assert set(statuses(final).values()) == {"done"} and len(worker.starts) == 6


@pytest.mark.slow
@sync_and_async
def test_a_cluster_that_goes_in_the_middle_of_a_task_stops_the_run(run, thread):
    from distributed import Client, LocalCluster

    has_begun.clear(), may_end.clear()
    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with (
        LocalCluster(n_workers=1, protocol="tcp://", **local) as cluster,
        Client(cluster) as client,
    ):
        executor = client.get_executor(pure=False)
        graph = task_workers(wait_for_the_test, executor=executor, checkpointer=InMemorySaver())
        threading.Thread(target=lambda: has_begun.wait(30) and client.close()).start()
        with pytest.raises(BrokenExecutor):
            run(graph, TASKS, thread)
        may_end.set()
    assert stored(graph, thread) == {"current": 1, "pending": 5}


def test_queue_control_refuses_a_remote_graph(thread):
    remote = RemoteGraph("workers", sync_client=object(), client=object())
    for graph in (remote, remote.with_config(tags=["night"])):
        with pytest.raises(SetupError, match="cannot work through a RemoteGraph"):
            QueueControl(graph, thread)


DRAINED = """
import asyncio, os, signal, time
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained
from langgraph.runtime import RunControl
from copilot_tools import QueueControl, task_workers

def worker(state):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)

graph = task_workers(worker, checkpointer=InMemorySaver())
ainvoke = lambda *args, **options: asyncio.run(graph.ainvoke(*args, **options))
for number, invoke in enumerate([graph.invoke, ainvoke]):
    config = {"configurable": {"thread_id": number}}
    control = RunControl()
    signal.signal(signal.SIGTERM, lambda *_: control.request_drain())
    try:
        invoke({"tasks": ["a", "b"]}, config, control=control)
    except GraphDrained:
        print([task["status"] for task in QueueControl(graph, config).tasks()])
"""


@pytest.mark.slow
def test_the_documented_handler_drains_a_run_on_sigterm():
    output = subprocess.check_output([sys.executable, "-c", DRAINED], text=True)
    assert output == "['done', 'pending']\n" * 2
