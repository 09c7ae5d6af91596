"""What becomes of an accepted call when a request fails, the run dies, or a person is asked."""

import asyncio
import time
import urllib.request
from types import SimpleNamespace

import httpx
import pytest
import requests
from langgraph.graph import StateGraph
from langgraph.types import Command, RetryPolicy

from copilot_tools import (
    Outcome,
    QueueControl,
    SetupError,
    Task,
    TaskState,
    VerificationError,
    effect,
    effect_key,
    task_table,
    task_workers,
)
from copilot_tools._services.arrival import never_arrived
from copilot_tools.verify import Allow, Ask, Number
from tests.attempts.effects.hosts import THREAD, Job, Killed, mail, on_each_host, on_task_hosts, pay
from tests.helpers import statuses, wait_until
from tests.run_modes import sync_and_async
from tests.servers import free_port, http_server

ANY = [Allow("<effects>")]
PAID, MAILED = ("pay", 1, 500), ("mail", "ann")
APPROVE, REJECT = {"type": "approve"}, {"type": "reject", "message": "Too much."}


def job_of(host, outside, saver, *made, **options):
    return Job(host, [*made, "Done."], outside.effects, saver=saver, **{"rules": ANY} | options)


def raising(saver):
    return {"saver": saver, "rules": ANY, "on_failure": "raise"}


def go_on(job):
    """An agent with the middleware takes a retried task in its next turn."""
    if job.host == "workers":
        return job.resume()
    job.input = {"messages": "Go on."}
    job.graph.invoke(job.input, THREAD, interrupt_before=["model"])
    job.state = job.graph.get_state(THREAD).values
    return job


@on_each_host
@sync_and_async
def test_a_request_that_never_arrived_is_sent_again(host, outside, saver, run):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 3
    assert job_of(host, outside, saver, mail()).start(run).is_done
    assert outside.sent == [MAILED]


@on_each_host
def test_an_idempotent_call_is_sent_again_under_the_same_key(host, outside, saver):
    outside.troubles["pay"] = [TimeoutError(), ValueError()]
    assert job_of(host, outside, saver, pay(), pay()).start().is_done
    first, *again, second = outside.keys
    assert again == [first] * 2 and second != first


@on_each_host
def test_any_other_call_that_may_have_arrived_is_unknown_and_named(host, outside, saver):
    outside.troubles["mail"] = [TimeoutError("no answer")]
    job = job_of(host, outside, saver, pay(), mail(), pay(2)).start()
    assert outside.sent == [PAID, MAILED]
    assert (job.is_done, job.statuses) == (False, ["sent", "unknown", "held"])
    assert "mail (2 of 3) may or may not have gone out (TimeoutError: no answer)." in job.result


@on_each_host
@pytest.mark.parametrize("name", ["pay", "mail"])
def test_after_a_kill_only_an_idempotent_call_is_sent_again(host, outside, saver, name):
    outside.troubles[name] = [Killed()]
    job = job_of(host, outside, saver, pay(), mail())
    with pytest.raises(Killed):
        job.start()
    asked = len(job.prompts)
    job.resume()
    assert len(job.prompts) == asked
    assert outside.sent == [PAID] * (1 + (name == "pay")) + [MAILED]
    assert len(set(outside.keys)) == 2
    assert job.statuses == ["sent", "sent" if name == "pay" else "unknown"]
    assert job.is_done == (name == "pay")


@on_each_host
def test_new_input_does_not_lose_calls_that_are_half_sent(host, outside, saver):
    outside.troubles["pay"] = [Killed()]
    job = job_of(host, outside, saver, pay(), mail())
    with pytest.raises(Killed):
        job.start()
    if host == "middleware":
        go_on(job)
    else:
        with pytest.raises(SetupError, match="unfinished run"):
            job.graph.invoke({"messages": "Hello?"}, THREAD)
        job.resume()
    assert job.is_done and outside.sent == [PAID, PAID, MAILED]


def test_the_next_turn_names_the_call_that_was_left(outside, saver):
    outside.troubles["mail"] = [TimeoutError("no answer")]
    job = Job("wrapper", [mail(), "Done.", "Hello."], outside.effects, **raising(saver))
    with pytest.raises(VerificationError):
        job.start()
    [warning] = job.start().state["verification"]["warnings"]
    assert warning.startswith("In the turn before: The call of mail (1 of 1) may or may not")
    assert outside.sent == [MAILED]


def test_the_next_turn_has_no_warning_if_a_broken_resume_sent_all(outside, saver, monkeypatch):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    job = Job("wrapper", [mail(), "Done.", "Hello."], outside.effects, **raising(saver))
    with pytest.raises(VerificationError):
        job.start()

    def die(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("copilot_tools.runs.turn_sending._after_sending", die)
        job.resume()
    assert job.start().state["verification"]["warnings"] == []
    assert outside.sent == [MAILED]


def test_a_call_that_kills_every_process_is_given_up(outside, saver):
    outside.troubles["pay"] = [Killed()] * 9
    job = job_of("workers", outside, saver, pay())
    for step in [job.start, *[job.resume] * 4]:
        with pytest.raises(Killed):
            step()
    assert job.resume().statuses == ["unknown"] and len(outside.sent) == 5


@on_task_hosts
def test_a_blanket_retry_sends_what_is_left_and_runs_no_worker(host, outside, saver):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    job = job_of(host, outside, saver, pay(), mail(), pay(2)).start()
    assert job.statuses == ["sent", "failed", "held"]
    assert "mail failed, pay sent, pay held" in str(task_table(job.state))
    QueueControl(job.graph, THREAD).retry()
    assert go_on(job).is_done and job.result == "Done."
    assert outside.sent == [PAID, MAILED, ("pay", 2, 500)]


@on_task_hosts
@pytest.mark.parametrize("arrived", [False, True])
def test_only_a_person_settles_an_unknown_call(host, outside, saver, arrived):
    outside.troubles["mail"] = [TimeoutError()]
    job = job_of(host, outside, saver, mail(), pay()).start()
    control = QueueControl(job.graph, THREAD)
    with pytest.warns(UserWarning, match="could do harm"):
        assert control.retry() == []
    control.retry(["t"], arrived=arrived)
    assert go_on(job).statuses == ["sent", "sent"]
    assert outside.sent == [MAILED] * (2 - arrived) + [PAID]


def test_a_retry_allows_one_more_request_and_no_second_after_a_kill(outside, saver):
    outside.troubles["mail"] = [TimeoutError(), Killed()]
    job = job_of("workers", outside, saver, mail()).start()
    QueueControl(job.graph, THREAD).retry(["t"])
    with pytest.raises(Killed):
        job.resume()
    assert job.resume().statuses == ["unknown"] and len(outside.sent) == 2


def test_arrived_needs_an_unknown_call(outside, saver):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    control = QueueControl(job_of("workers", outside, saver, mail()).start().graph, THREAD)
    for ids in (None, ["t"]):
        with pytest.raises(ValueError, match=r"name the tasks|no unknown call"):
            control.retry(ids, arrived=True)


def test_a_task_that_is_cancelled_half_sent_says_what_went_out(outside, saver):
    outside.troubles["mail"] = [Killed()]
    job = job_of("workers", outside, saver, pay(), mail(), pay(2))
    with pytest.raises(Killed):
        job.start()
    QueueControl(job.graph, THREAD).cancel(["t"])
    assert statuses(job.resume().state) == {"Refund": "cancelled"}
    assert job.statuses == ["sent", "unknown", "held"] and len(outside.sent) == 2


@pytest.mark.parametrize(
    "answer, status",
    [
        (httpx.Response(200), "sent"),
        (httpx.Response(500), "unknown"),
        (httpx.Response(429), "failed"),
        (httpx.Response(200, json={"ok": False}), "unknown"),
        (SimpleNamespace(status=500, headers={}), "unknown"),
        ('{"error": "No such channel."}', "unknown"),
        (False, "unknown"),
        ({"ok": False}, "unknown"),
        (Outcome("failed", "No such address."), "failed"),
        (Outcome("partial", "To one of two."), "unknown"),
        (Outcome("requested", "Queued."), "sent"),
        (object(), "sent"),
        ({"\ud800": b"\xff", 1: 2**80}, "sent"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_an_effect_returns_can_say_that_it_failed(outside, saver, answer, status):
    outside.troubles["mail"] = [lambda: answer] * 5
    job = job_of("workers", outside, saver, mail()).start()
    assert job.statuses == [status] and job.is_done == (status == "sent")


@pytest.mark.parametrize(
    "post",
    [
        lambda url: httpx.post(url, follow_redirects=True).raise_for_status(),
        lambda url: requests.post(url).raise_for_status(),
        lambda url: urllib.request.urlopen(url, b""),
    ],
    ids=["httpx", "requests", "urllib"],
)
def test_the_errors_of_real_clients_are_read(post):
    def answer(request, _):
        if request.path.startswith("/then?"):
            return 303, b"{}", ("Location", request.path.removeprefix("/then?"))
        if request.path == "/hang-up":
            request.connection.shutdown(2)
        return int(request.path[1:].replace("hang-up", "200")), b"{}"

    def is_safe(url):
        with pytest.raises(Exception) as caught:
            post(url)
        return never_arrived(caught.value)

    closed = f"http://127.0.0.1:{free_port()}"
    assert is_safe(closed)
    with http_server(answer) as url:
        assert [is_safe(f"{url}/{p}") for p in (429, 500, 503, "hang-up")] == [True] + [False] * 3
        assert not is_safe(f"{url}/then?{closed}") and not is_safe(f"{url}/then?/429")


def test_an_error_that_was_handled_does_not_vouch_for_the_next_request():
    with pytest.raises(TimeoutError) as caught:
        try:
            raise ConnectionRefusedError
        except OSError:
            raise TimeoutError  # noqa: B904
    assert not never_arrived(caught.value)


def test_a_429_is_waited_for_as_long_as_it_asks():
    times = []

    def answer(request, _):
        times.append(time.monotonic())
        return (429, b"{}", ("Retry-After", "0.3")) if len(times) == 1 else (200, b"{}")

    with http_server(answer) as url:

        @effect
        def post():
            return httpx.post(url)

        state = task_workers(lambda _: post(), effects=[post]).invoke({"tasks": ["Post"]})
    assert state["tasks"][0]["effects"][0]["result"] == "HTTP 200"
    assert times[1] - times[0] >= 0.3


@sync_and_async
def test_a_request_that_hangs_is_unknown_after_the_timeout(outside, run):
    outside.troubles["mail"] = [lambda: time.sleep(1.5)]
    job = job_of("workers", outside, None, mail(), timeout=0.5).start(run)
    assert job.statuses == ["unknown"] and outside.sent == [MAILED]


def test_stop_on_leaves_the_task_open_with_its_calls(outside, saver):
    outside.troubles["mail"] = [ConnectionRefusedError()]
    job = job_of("workers", outside, saver, pay(), mail(), stop_on=(ConnectionError,))
    with pytest.raises(ConnectionRefusedError):
        job.start()
    assert job.resume().is_done and outside.sent == [PAID, MAILED]


def test_a_task_that_depends_on_another_waits_until_its_calls_are_sent(outside):
    outside.troubles["mail"] = [TimeoutError()]
    tasks = [Task("a"), Task("b", depends_on=["a"])]
    workers = task_workers(lambda s: outside.mail(s["current_task"]), effects=outside.effects)
    assert statuses(workers.invoke({"tasks": tasks})) == {"a": "failed", "b": "pending"}


def test_what_a_worker_added_outlasts_a_kill_while_sending(outside, saver):
    def worker(state):
        if state["current_task"] == "a":
            outside.pay(1, 500)
            return {"tasks": ["b"]}
        return None

    outside.troubles["pay"] = [Killed()]
    workers = task_workers(worker, effects=outside.effects, checkpointer=saver)
    with pytest.raises(Killed):
        workers.invoke({"tasks": ["a"]}, THREAD)
    assert statuses(workers.invoke(None, THREAD)) == {"a": "done", "b": "done"}


def test_two_jobs_never_share_a_key(outside):
    workers = task_workers(lambda _: outside.pay(1, 500), effects=outside.effects)
    for _ in range(2):
        workers.invoke({"tasks": [Task("Pay", id="a"), Task("Pay", id="b")]})
    assert len(set(outside.keys)) == 4
    with pytest.raises(SetupError, match="only inside an effect"):
        effect_key()


def test_a_node_that_retries_may_not_start_a_sending_queue_anew(outside):
    inner = task_workers(lambda _: outside.mail("ann"), effects=outside.effects, repeatable=True)

    def node(state):
        inner.invoke({"tasks": ["Mail"]})
        raise ConnectionError

    builder = StateGraph(TaskState).add_node(node, retry_policy=RetryPolicy(initial_interval=0))
    with pytest.raises(SetupError, match="retry_policy"):
        builder.set_entry_point("node").compile().invoke({"messages": []})
    assert outside.sent == [MAILED]


def test_a_verified_run_raises_for_a_call_that_was_not_sent_and_can_send_it_later(outside, saver):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    job = job_of("wrapper", outside, saver, pay(), mail(), on_failure="raise")
    with pytest.raises(VerificationError, match=r"mail \(2 of 2\) was not sent"):
        job.start()
    assert job.resume().is_done and outside.sent == [PAID, MAILED]


def test_a_verified_run_is_not_judged_again_by_what_its_calls_changed(outside, saver):
    world = {}
    outside.troubles = {"mail": [lambda: world.update(receipt=1)], "pay": [Killed()]}
    job = job_of("wrapper", outside, saver, mail(), pay(), world=world)
    with pytest.raises(Killed):
        job.start()
    assert job.resume().is_done


def asking(host, outside, saver, *made):
    rules = [*ANY, Ask(outside.pay, to={"cents": Number(above=1000)})]
    return job_of(host, outside, saver, *made, rules=rules)


@on_each_host
@sync_and_async
@pytest.mark.parametrize("decision", [APPROVE, REJECT], ids=["approve", "reject"])
def test_a_person_is_asked_before_anything_is_sent(host, outside, saver, decision, run):
    job = asking(host, outside, saver, mail(), pay(1, 5000)).start(run)
    (pause,) = job.state["__interrupt__"]
    (request,) = pause.value["action_requests"]
    assert (request["name"], request["args"]) == ("pay", {"customer": 1, "cents": 5000})
    assert pause.value["review_configs"][0]["allowed_decisions"] == ["approve", "reject"]
    assert not outside.sent
    job.resume({"decisions": [decision]})
    if decision is APPROVE:
        assert job.is_done and outside.sent == [MAILED, ("pay", 1, 5000)]
    else:
        assert (job.is_done, outside.sent, job.effects) == (False, [], [])
        assert "Too much." in job.result


@on_each_host
def test_no_other_answer_is_taken_for_approval(host, outside, saver):
    job = asking(host, outside, saver, pay(1, 5000), pay(2, 5000), pay(3, 5)).start()
    for answer in (None, "yes", {"decisions": [APPROVE]}, {"decisions": [{"type": "edit"}] * 2}):
        (pause,) = job.resume(answer).state["__interrupt__"]
        assert len(pause.value["action_requests"]) == 2 and not outside.sent
    assert job.resume({"decisions": [APPROVE] * 2}).is_done and len(outside.sent) == 3


def test_each_task_is_approved_by_itself_and_no_worker_runs_again(outside, saver):
    ran = []

    def worker(state):
        ran.append(state["current_task"])
        outside.mail(state["current_task"])

    options = {"effects": outside.effects, "rules": [Ask(outside.mail)], "concurrency": 2}
    workers = task_workers(worker, checkpointer=saver, **options)
    state = workers.invoke({"tasks": ["a", "b"]}, THREAD)
    assert [(t["status"], t["effects"][0]["status"]) for t in state["tasks"]] == [
        ("current", "held")
    ] * 2
    by_task = {p.value["action_requests"][0]["args"]["to"]: p.id for p in state["__interrupt__"]}
    state = workers.invoke(Command(resume={by_task["b"]: {"decisions": [APPROVE]}}), THREAD)
    assert outside.sent == [("mail", "b")] and len(state["__interrupt__"]) == 1
    state = workers.invoke(Command(resume={"decisions": [REJECT]}), THREAD)
    assert statuses(state) == {"a": "failed", "b": "done"} and sorted(ran) == ["a", "b"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_that_a_call_was_sent_is_stored_before_more_work_begins(outside, saver, concurrency):
    stored = []

    def worker(state):
        if state["current_task"] == "mail":
            return outside.mail("ann")
        if concurrency > 1:
            wait_until(lambda: control.tasks()[0]["status"] == "done")
        stored.append(control.tasks()[0]["status"])
        return None

    options = {"effects": outside.effects, "repeatable": True, "concurrency": concurrency}
    workers = task_workers(worker, checkpointer=saver, **options)
    control = QueueControl(workers, THREAD)
    workers.invoke({"tasks": ["mail", "look", "look again"]}, THREAD)
    assert stored == ["done"] * 2


@sync_and_async
def test_something_cancelled_inside_an_effect_ends_only_its_task(run):
    @effect
    async def post():
        raise asyncio.CancelledError

    (task,) = run(task_workers(lambda _: post(), effects=[post]), {"tasks": ["Post"]})["tasks"]
    assert task["effects"][0]["status"] == "unknown"
