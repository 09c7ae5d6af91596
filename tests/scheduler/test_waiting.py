"""Backoff, rate limits and outages. Times are checked from below only, so no load can fail them."""

import time
from collections import Counter
from email.utils import formatdate
from itertools import pairwise

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import RetryPolicy

from copilot_tools import task_lists, task_workers
from copilot_tools._services.reading import read_error
from copilot_tools._services.retries import backoff
from copilot_tools.scheduler import pacing
from tests.helpers import statuses
from tests.run_modes import sync_and_async
from tests.scheduler.provider import Provider
from tests.servers import http_server


def http_error(status, **headers):
    request = httpx.Request("GET", "http://127.0.0.1")
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = httpx.Response(status, headers=headers, request=request)
    return httpx.HTTPStatusError(str(status), request=request, response=response)


def failing(*errors):
    """A worker that raises these, and then succeeds. It notes when each task started."""

    def worker(state):
        worker.starts.append((state["current_task"], time.monotonic()))
        if left:
            raise left.pop(0)

    left, worker.starts = list(errors), []
    return worker


def gaps(worker):
    return [later - earlier for (_, earlier), (_, later) in pairwise(worker.starts)]


@sync_and_async
def test_by_default_the_waits_grow(run, real_waits):
    worker = failing(ValueError(), KeyError())
    assert statuses(run(task_workers(worker, repeatable=True), {"tasks": ["a"]})) == {"a": "done"}
    assert gaps(worker)[0] >= 0.5 and gaps(worker)[1] >= 1


@given(st.integers(1, 2000), st.none() | st.floats(0, 1000))
def test_a_wait_is_jittered_within_its_bounds_and_never_less_than_was_asked(failures, asked):
    policy, trouble = RetryPolicy(), http_error(429, retry_after=str(asked))
    plain = min(128, 0.5 * 2 ** min(failures - 1, 20))
    waits = {backoff(policy, failures, trouble) for _ in range(5)}
    assert all(max(plain, asked or 0) <= wait <= max(1.5 * plain, asked or 0) for wait in waits)
    assert len(waits) > 1 or asked > plain
    assert backoff(policy._replace(jitter=False), failures, None) == plain


@sync_and_async
def test_a_waiting_task_holds_no_worker(run):
    worker, policy = failing(OSError()), RetryPolicy(0.3, retry_on=OSError)
    run(task_workers(worker, repeatable=True, retry_policy=policy), {"tasks": ["a", *"b" * 100]})
    assert worker.starts[1][0] == "b" and len(worker.starts) == 102


def test_the_policy_says_what_is_retried_and_how_often():
    def attempts(error, max_attempts=3, **policy):
        options = {"max_attempts": max_attempts, "retry_policy": RetryPolicy(0, **policy)}
        graph = task_workers(worker := failing(*[error] * 99), repeatable=True, **options)
        assert statuses(graph.invoke({"tasks": ["a"]})) == {"a": "failed"}
        return len(worker.starts)

    assert attempts(ValueError()) == attempts(OSError(), retry_on=[KeyError]) == 1
    assert attempts(KeyError(), retry_on=lambda error: True) == 3
    assert attempts(KeyError(), 5, retry_on=KeyError) == 5
    for own, policys, lower in [(3, 5, 3), (5, 4, 4), (2, 3, 2)]:
        policy = RetryPolicy(0, max_attempts=policys, retry_on=KeyError)
        worker = failing(*[KeyError()] * 9)
        graph = task_workers(worker, max_attempts=own, retry_policy=policy, repeatable=True)
        graph.invoke({"tasks": ["a"]})
        assert len(worker.starts) == lower
    assert attempts(http_error(429), retry_on=KeyError) == attempts(http_error(429), 1) == 1
    assert attempts(http_error(429)) == pacing.FREE_RETRIES + 3
    assert attempts(http_error(504)) == attempts(ConnectionError()) == 3
    worker = failing(*[KeyError()] * 9)
    policy = RetryPolicy(0, max_attempts=4, retry_on=KeyError)
    task_workers(worker, repeatable=True, retry_policy=policy).invoke({"tasks": ["a"]})
    assert len(worker.starts) == 4


def test_each_form_of_retry_after():
    def wait(**headers):
        return read_error(http_error(429, **headers)).retry_after

    assert wait(retry_after_ms="250", retry_after="1") == 0.25
    assert 50 < wait(retry_after=formatdate(time.time() + 60, usegmt=True)) <= 60
    assert wait(retry_after="-3") == wait(retry_after=formatdate(0, usegmt=True)) == 0
    assert wait() is wait(retry_after="soon") is wait(retry_after="inf") is None


@sync_and_async
def test_retry_after_holds_back_every_task(run):
    worker = failing(http_error(429, retry_after="0.3"))
    final = run(task_workers(worker, repeatable=True), {"tasks": ["a", "b"]})
    assert gaps(worker)[0] >= 0.3 and [t["attempts"] for t in final["tasks"]] == [0, 0]


@sync_and_async
@pytest.mark.parametrize("error", [ConnectionError(), http_error(503), http_error(429)], ids=repr)
def test_an_outage_does_not_burn_through_the_queue(run, error):
    calls = []

    def worker(_):
        calls.append(time.monotonic())
        if calls[-1] - calls[0] < 0.5:
            raise error

    graph = task_workers(worker, repeatable=True, concurrency=4, retry_policy=RetryPolicy(0.02))
    assert set(statuses(run(graph, {"tasks": list(map(str, range(200)))})).values()) == {"done"}
    assert len(calls) < 240


def test_an_endless_outage_stops_the_run_and_fails_nothing(thread, monkeypatch):
    monkeypatch.setattr(pacing, "LONGEST_OUTAGE", 60)
    graph = task_workers(
        failing(http_error(429, retry_after="86400")), repeatable=True, checkpointer=InMemorySaver()
    )
    with pytest.raises(httpx.HTTPStatusError):
        graph.invoke({"tasks": ["a", "b"]}, thread)
    assert sorted(task_lists(graph.invoke(None, thread))["done_tasks"]) == ["a", "b"]


@pytest.mark.slow
@sync_and_async
def test_a_limited_provider_with_an_outage_through_the_real_client(run):
    provider = Provider(limit=40, down_after=50, outage=0.5)
    with http_server(provider) as url:
        worker = create_agent(ChatOpenAI(model="x", api_key="k", base_url=url, max_retries=0))
        graph = task_workers(worker, concurrency=32, retry_policy=RetryPolicy(0.1))
        final = run(graph, {"tasks": [str(n) for n in range(100)]})
    assert set(statuses(final).values()) == {"done"} and provider.statuses[503]
    assert len(provider.answered) == provider.answered.total() == 100
    assert {(t["usage"]["input_tokens"], t["usage"]["output_tokens"]) for t in final["tasks"]} == {
        (7, 2)
    }


@sync_and_async
def test_a_rate_limiter_is_asked_for_each_start(run):
    worker, began = failing(KeyError()), time.monotonic()
    limiter = InMemoryRateLimiter(requests_per_second=25)
    run(
        task_workers(worker, repeatable=True, concurrency=8, rate_limiter=limiter),
        {"tasks": list("abcdefg")},
    )
    assert Counter(title for title, _ in worker.starts).total() == 8
    assert all(start - began >= n / 25 for n, (_, start) in enumerate(worker.starts, 1))


@pytest.mark.parametrize(
    "bad",
    [
        {"timeout": 0},
        {"timeout": "5"},
        {"timeout": float("nan")},
        {"retry_policy": 3},
        {"retry_policy": RetryPolicy(-1)},
        {"retry_policy": RetryPolicy(retry_on=3)},
        {"retry_policy": RetryPolicy(retry_on="x")},
        {"rate_limiter": 20},
        {"stop_on": KeyError},
        {"stop_on": "x"},
        {"repeatable": "pay"},
        {"repeatable": 1},
        {"repeatable": [1]},
    ],
)
def test_a_bad_setting_raises_when_the_graph_is_built(bad):
    with pytest.raises(
        (TypeError, ValueError), match=r"timeout|retry_|rate_limiter|stop_on|repeatable"
    ):
        task_workers(print, **bad)
