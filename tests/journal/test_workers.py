"""Workers on a journal: each attempt is judged by its own writes, and undone if it fails."""

import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from multiprocessing import get_context

import pytest
from distributed import Client
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from sqlalchemy import NullPool, create_engine, text

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.journal import Refused
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, tool_call
from copilot_tools.verify import ABSENT, NewRecords
from tests.helpers import DONE, by_turn
from tests.journal.shop import (
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_statements,
    refund_task,
    without_atomic,
)


class Crash(Exception):
    """Stops a run where it is."""


@pytest.fixture
def shop(shop, atomic):
    shop.workers = partial(task_workers, world=shop.journal, atomic=atomic)
    return shop


def work(shop, worker, *tasks, config=None, repeatable=True, **options):
    graph = shop.workers(worker, repeatable=repeatable, **options)
    return graph.invoke({"tasks": list(tasks) or [refund_task(1)]}, config)


@without_atomic
def test_a_failed_attempt_is_undone_and_is_told_only_of_its_own_rows(shop, run):
    prompts = []

    def refund(state):
        order, attempt = order_and_attempt(state)
        prompts.append(state["messages"][0].text)
        for n in range(1, 5):  # one row at a time, so that it cannot deadlock
            shop.elsewhere(f"update orders set note = 'private', views = views + 1 where id = {n}")
        for target in {1: [1, 1], 2: [2, 4]}.get(order, [order]) if not attempt else [order]:
            shop.refund(target)

    workers = shop.workers(refund, repeatable=True, concurrency=3)
    tasks = [refund_task(n) for n in (1, 2, 3)]
    state = run(with_verification(workers, world=shop.journal), {"tasks": tasks})
    assert outcomes(state) == [("done", 1), ("done", 1), ("done", 0)]
    assert state["verification"]["passed"] and not state["verification"]["warnings"]
    assert shop.refunds() == [1, 2, 3] and shop.read("select min(views) from orders") == [(5,)]
    told = "".join(prompts)
    assert "orders[4]" in told and "undone" in told and "private" not in told


@pytest.mark.parametrize(
    ("finish", "outcome"),
    [
        (lambda: False, ("failed", 3)),
        (lambda: {"error": "no"}, ("failed", 3)),
        (lambda: 1 / 0, ("failed", 3)),
    ],
)
def test_a_failed_task_leaves_nothing_behind(shop, finish, outcome):
    before = shop.snapshot()
    state = work(shop, lambda _: shop.refund(1, 7) or finish())
    assert outcomes(state) == [outcome] and shop.snapshot() == before


@pytest.mark.parametrize("repeatable", [False, True])
def test_the_right_writes_do_not_stand_in_for_a_worker_that_then_raises(shop, repeatable):
    keys = []

    def refund(state):
        keys.append(get_current_task(state)["idempotency_key"])
        shop.refund(1)
        if len(keys) == 1:
            raise TimeoutError

    (task,) = work(shop, refund, repeatable=repeatable)["tasks"]
    if repeatable:
        assert (task["status"], shop.refunds(), keys[1:]) == ("done", [1], keys[:1])
        assert len(shop.journal.changes(keys[0])) == 3
    else:
        assert (task["status"], shop.refunds(), len(keys)) == ("failed", [], 1)
        assert "changes had been made" in task["result"] and "undone" in task["result"]


def test_a_task_without_changes_may_write_only_if_a_check_judges_it(shop):
    state = work(shop, lambda _: shop.refund(1), "Look", concurrency=4)
    assert "names no `changes`" in state["tasks"][0]["result"] and shop.refunds() == []
    answers = ["Not like that.", None]
    state = work(shop, lambda _: shop.refund(1), "Refund", check=lambda _: answers.pop(0))
    assert outcomes(state) == [("done", 1)] and shop.refunds() == [1]


@without_atomic
def test_a_conflict_fails_the_task_at_once_and_names_the_row(shop):
    def refund(_):
        shop.refund(2)
        shop.elsewhere("update orders set status = 'disputed' where id = 2")

    state = work(shop, refund)
    assert outcomes(state) == [("failed", 1)]
    assert "orders[2].status was changed by someone else" in state["tasks"][0]["result"]
    assert shop.read("select status, refunded from orders where id = 2") == [("disputed", 10)]


@pytest.mark.parametrize("part", [0, 1, slice(None)], ids=["update", "insert", "both"])
def test_a_write_that_goes_round_the_journal_fails_the_task_at_once(shop, part):
    statements = refund_statements(1)
    outside = statements[part] if isinstance(part, slice) else [statements[part]]

    def refund(_):
        shop.elsewhere(";".join(outside))
        shop.write(*(statement for statement in statements if statement not in outside))

    state = work(shop, refund)
    assert outcomes(state) == [("failed", 1)]
    assert "not in the journal" in state["tasks"][0]["result"]


def test_what_was_there_before_is_not_taken_for_such_a_write(shop):
    shop.elsewhere("insert into refunds (order_id, amount) values (1, 10)")
    shop.elsewhere("update orders set status = 'refunded' where id = 1")
    state = work(shop, lambda s: shop.refund(1) if order_and_attempt(s)[1] else None)
    assert outcomes(state) == [("done", 1)]
    already = Task("Refund", changes={"orders": {1: {"status": "refunded"}, 99: ABSENT}})
    assert outcomes(work(shop, lambda _: None, already)) == [("done", 0)]


@pytest.mark.parametrize("owner", ["adds to it", "finds it done", "overwrites it"])
@without_atomic
def test_a_stray_write_on_another_tasks_row_is_blamed_on_its_maker(shop, owner):
    strayed, finished = threading.Event(), threading.Event()

    def refund(state):
        order, attempt = order_and_attempt(state)
        if order == 1 and not attempt:
            shop.refund(2, 3 if owner == "overwrites it" else 10)
            strayed.set()
            finished.wait(10)
            return
        strayed.wait(10)
        if owner == "adds to it":
            shop.refund(order)
        else:
            update = f"update orders set status = 'refunded', refunded = 10 where id = {order}"
            shop.write(update, refund_statements(order)[1])
        finished.set()

    state = work(shop, refund, refund_task(1), refund_task(2), concurrency=2)
    assert outcomes(state) == [("done", 1), ("done", 0)] and shop.refunds() == [1, 2]


@without_atomic
def test_attempts_whose_wrong_writes_are_interleaved_are_undone_together(shop):
    step = threading.Barrier(2, timeout=10)

    def refund(state):
        order, attempt = order_and_attempt(state)
        if attempt:
            return shop.refund(order)
        for turn in (1, 2, 1, 2):
            if order == turn:
                shop.refund(4)
            step.wait()
        return None

    state = work(shop, refund, refund_task(1), refund_task(2), concurrency=2)
    assert outcomes(state) == [("done", 1)] * 2 and shop.refunds() == [1, 2]


def test_tasks_with_identical_new_records_work_side_by_side(shop):
    together = threading.Barrier(3, timeout=10)

    def log(_):
        together.wait()
        shop.write("insert into refunds (order_id, amount) values (1, 1)")

    task = Task("Pay", changes={"refunds": NewRecords({"order_id": 1, "amount": 1})})
    assert outcomes(work(shop, log, task, task, task, concurrency=3)) == [("done", 0)] * 3


def test_ignore_and_redact_apply(shop):
    def refund(state):
        shop.write("update orders set views = 1, note = 'card 4111' where id = 1")
        shop.refund(1)
        return "Paid to card 4111."

    options = {"redact": ["orders.*.note"], "max_attempts": 1}
    state = work(shop, refund, ignore={"**.views": "a counter"}, **options)
    assert "orders[1].note" in state["tasks"][0]["result"] and "4111" not in str(state)
    assert shop.read("select max(views) from orders") == [(0,)]
    state = work(shop, refund, ignore={"**.views": "a counter", "**.note": "free"}, **options)
    assert outcomes(state) == [("done", 0)] and "4111" not in str(state)


@pytest.mark.parametrize("when", ["after", "midway", "autocommit"])
def test_an_attempt_that_was_given_up_can_no_longer_commit(shop, when):
    late = []

    def refund(state):
        if order_and_attempt(state)[1]:
            return shop.refund(1)
        connection = shop.engine.connect()
        if when == "midway":
            connection.execute(text(refund_statements(1)[0]))
        elif when == "autocommit":
            connection.execution_options(isolation_level="AUTOCOMMIT")
        late.extend([copy_context(), connection])
        raise TimeoutError

    assert outcomes(work(shop, refund)) == [("done", 1)]
    context, connection = late
    with pytest.raises(Refused), connection:
        context.run(connection.execute, text(refund_statements(1)[1]))
        context.run(connection.commit)
    assert shop.refunds() == [1]


def test_a_write_that_was_left_uncommitted_is_not_stored_by_the_next_attempt(shop):
    def refund(state):
        order, attempt = order_and_attempt(state)
        for statement in refund_statements(order if attempt else 4):
            connection.execute(text(statement))
        return connection.commit() if attempt else 1 / 0

    with shop.engine.connect() as connection:
        assert outcomes(work(shop, refund)) == [("done", 1)]
    assert shop.refunds() == [1]


def test_others_writes_to_a_row_that_must_go_do_not_stop_a_retry(shop):
    def delete(state):
        shop.elsewhere("update orders set views = views + 1")
        if order_and_attempt(state)[1]:
            shop.write("delete from orders where id = 1")

    task = Task("Delete", data=1, changes={"orders": {1: ABSENT}})
    assert outcomes(work(shop, delete, task)) == [("done", 1)]
    task = Task("Delete", changes={"orders": {2: ABSENT}})
    state = work(shop, lambda _: shop.elsewhere("delete from orders where id = 2"), task)
    assert outcomes(state) == [("failed", 1)]


def test_a_connection_that_only_read_in_one_task_can_write_in_the_next(shop):
    def refund(state):
        for statement in refund_statements(order_and_attempt(state)[0]):
            connection.execute(text(statement))
        connection.commit()
        connection.execute(text("select 1"))

    with shop.engine.connect() as connection:
        state = work(shop, refund, refund_task(1), refund_task(2))
    assert outcomes(state) == [("done", 0)] * 2


@pytest.mark.parametrize("written", [[], [0], [0, 1], [0, 1, 1]], ids=str)
@pytest.mark.parametrize("kind", ["function", "agent"])
@pytest.mark.parametrize("checkpoints", ["kept", "lost"])
def test_after_a_crash_a_task_is_done_exactly_once(shop, thread, written, kind, checkpoints):
    calls = []

    def refund(state=None):
        """Refund the order."""
        calls.append(1)
        if len(calls) > 1:
            return shop.refund(1)
        shop.write(*(refund_statements(1)[n] for n in written))
        raise Crash

    model = ScriptedModel(script=by_turn(tool_call("refund"), "Done."))
    worker = refund if kind == "function" else create_agent(model, [tool(refund)])
    saver, job = InMemorySaver(), {"tasks": [refund_task(1)]}

    def graph(saver):
        workers = shop.workers(worker, repeatable=True, stop_on=(Crash,), checkpointer=saver)
        return with_verification(workers, world=shop.journal)

    with pytest.raises(Crash):
        graph(saver).invoke(job, thread)
    again = (saver, None) if checkpoints == "kept" else (InMemorySaver(), job)
    state = graph(again[0]).invoke(again[1], thread)
    assert outcomes(state) == [("done", 0)] and state["verification"]["passed"]
    assert shop.refunds() == [1] and len(calls) == 2


def test_an_agent_goes_on_from_the_step_that_broke_off(shop, thread):
    crashes = [Crash()]

    @tool
    def step(n: int):
        """Do one half of a refund."""
        if n and crashes:
            raise crashes.pop()
        shop.write(refund_statements(1)[n])

    script = by_turn(tool_call("step", n=0), tool_call("step", n=1), "Done.")
    agent = create_agent(ScriptedModel(script=script), [step])
    graph = shop.workers(agent, repeatable=True, stop_on=(Crash,), checkpointer=InMemorySaver())
    with pytest.raises(Crash):
        graph.invoke({"tasks": [refund_task(1)]}, thread)
    assert outcomes(graph.invoke(None, thread)) == [("done", 0)] and shop.refunds() == [1]


@pytest.mark.parametrize("kind", ["function", "agent"])
def test_a_pause_neither_repeats_nor_skips_anything(shop, thread, kind):
    heard = []

    def refund(state=None):
        """Refund the order."""
        shop.refund(1)

    def ask():
        """Ask whether to tell the customer."""
        heard.append(interrupt("Tell them?"))

    model = ScriptedModel(script=by_turn(tool_call("refund"), tool_call("ask"), "Done."))
    agent = create_agent(model, [tool(refund), tool(ask)])
    worker = agent if kind == "agent" else lambda state: refund() or ask()
    graph = shop.workers(worker, checkpointer=InMemorySaver())
    assert "__interrupt__" in graph.invoke({"tasks": [refund_task(1)]}, thread)
    assert outcomes(graph.invoke(Command(resume="yes"), thread)) == [("done", 0)]
    assert shop.refunds() == [1] and heard == ["yes"]


def test_the_same_task_in_a_new_job_on_the_same_thread_id_is_new_work(shop, thread):
    task = Task("Pay", id="a", changes={"refunds": NewRecords({"order_id": 1, "amount": 1})})
    insert = "insert into refunds (order_id, amount) values (1, 1)"
    for _ in range(2):
        state = work(shop, lambda _: shop.write(insert), task, config=thread)
        assert outcomes(state) == [("done", 0)]
    assert shop.read("select count(*) from refunds") == [(2,)]


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_job_with_no_checkpoint_takes_over_the_same_task_that_broke_off(shop, thread, repeatable):
    keys = []

    def refund(state):
        keys.append(get_current_task(state)["idempotency_key"])
        shop.refund(1)
        if len(keys) == 1:
            raise Crash

    options = {"config": thread, "stop_on": (Crash,), "repeatable": repeatable}
    with pytest.raises(Crash):
        work(shop, refund, **options)
    (task,) = work(shop, refund, **options)["tasks"]
    assert keys == [task["idempotency_key"]] * (1 + repeatable)
    assert (task["status"], shop.refunds()) == (("done", [1]) if repeatable else ("failed", []))


@on_sqlite
def test_with_no_thread_the_same_task_again_is_new_work(shop):
    task = Task("Pay", changes={"refunds": NewRecords({"order_id": 1, "amount": 1})})
    for _ in range(2):
        work(shop, lambda _: shop.write("insert into refunds values (null, 1, 1)"), task)
    assert shop.read("select count(*) from refunds") == [(2,)]


@without_atomic
def test_with_no_thread_runs_at_the_same_time_keep_apart(shop):
    task = Task("Pay", changes={"refunds": NewRecords({"order_id": 1, "amount": 1})})
    together = threading.Barrier(4, timeout=10)

    def pay(_):
        shop.write("insert into refunds (order_id, amount) values (1, 1)")
        together.wait()

    with ThreadPoolExecutor(4) as threads:
        states = list(threads.map(lambda _: work(shop, pay, task), range(4)))
    assert list(map(outcomes, states)) == [[("done", 0)]] * 4
    assert shop.read("select count(*) from refunds") == [(4,)]


@without_atomic
def test_a_check_that_passed_on_another_tasks_stray_write_is_run_again(shop):
    strayed, checked = threading.Event(), threading.Event()

    def is_paid(order):
        return bool(shop.read(f"select 1 from refunds where order_id = {order}"))

    def refund(state):
        order, attempt = order_and_attempt(state)
        if order == 1 and not attempt:
            shop.refund(2)
            strayed.set()
            return checked.wait(10)
        strayed.wait(10)
        return None if is_paid(order) else shop.refund(order)

    def check(task):
        passed = is_paid(task["data"])
        checked.set()
        return passed

    tasks = [Task(f"Refund {n}", data=n) for n in (1, 2)]
    assert outcomes(work(shop, refund, *tasks, concurrency=2, check=check)) == [("done", 1)] * 2
    assert shop.refunds() == [1, 2]


@pytest.mark.parametrize("kind", ["agent", "function around an agent"])
def test_a_tool_that_pauses_after_its_write_writes_once(shop, thread, run, kind):
    @tool
    def step(n: int):
        """Do one half of a refund."""
        shop.write(refund_statements(1)[n])
        return interrupt("Go on?") if n else None

    script = by_turn(tool_call("step", n=0), tool_call("step", n=1), "Done.")
    agent = create_agent(ScriptedModel(script=script), [step])

    def around(state):
        shop.write("update orders set views = views + 1 where id = 1")
        return agent.invoke(state)

    options = {"world": shop.journal, "ignore": {"**.views": "a counter"}}
    graph = shop.workers(
        agent if kind == "agent" else around, checkpointer=InMemorySaver(), **options
    )
    run(graph, {"tasks": [refund_task(1)]}, thread)
    assert outcomes(run(graph, Command(resume="yes"), thread)) == [("done", 0)]
    assert shop.refunds() == [1] and shop.read("select sum(views) from orders") == [
        (kind != "agent",)
    ]


@without_atomic
def test_a_run_that_is_taken_over_stops_and_cannot_write(shop, thread):
    def stale(_):
        work_elsewhere = threading.Thread(target=lambda: work(shop, fresh, config=thread))
        Context().run(work_elsewhere.start)
        work_elsewhere.join()
        shop.refund(1)

    def fresh(_):
        shop.refund(1)

    with pytest.raises(SetupError, match="taken over"):
        work(shop, stale, config=thread)
    assert shop.refunds() == [1]


def test_a_worker_with_the_middleware_repairs_before_the_pool_judges(shop):
    @tool
    def step(n: int):
        """Do one half of a refund."""
        shop.write(refund_statements(1)[n])

    script = by_turn(tool_call("step", n=0), DONE, tool_call("step", n=1), DONE, "Done.")
    middleware = [TaskQueueMiddleware(world=shop.journal)]
    agent = create_agent(ScriptedModel(script=script), [step], middleware=middleware)
    assert outcomes(work(shop, agent)) == [("done", 0)] and shop.refunds() == [1]


def test_a_workers_own_queue_is_undone_with_it(shop):
    def outer(state):
        inner = work(shop, lambda _: shop.refund(1))
        return inner if order_and_attempt(state)[1] else False

    assert outcomes(work(shop, outer)) == [("done", 1)] and shop.refunds() == [1]


def refund_from_afar(url, state):
    """It makes an engine of its own, and knows nothing of the journal."""
    order, attempt = order_and_attempt(state)
    with create_engine(url, poolclass=NullPool).begin() as connection:
        for statement in refund_statements(order if attempt or order > 1 else 4):
            connection.execute(text(statement))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dask", "spawn"])
@without_atomic
def test_workers_in_other_processes(shop, kind):
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(**options) if kind == "dask" else ProcessPoolExecutor(2, get_context(kind)) as far:
        executor = far.get_executor(pure=False) if kind == "dask" else far
        worker, tasks = partial(refund_from_afar, shop.url), map(refund_task, (1, 2, 3))
        state = work(shop, worker, *tasks, executor=executor, concurrency=3)
    assert outcomes(state) == [("done", 1), ("done", 0), ("done", 0)]
    assert shop.refunds() == [1, 2, 3]


@without_atomic
def test_an_attempt_that_an_executor_runs_twice_commits_once(shop):
    class Twice(Executor):
        """As Dask does when it loses a worker that had committed."""

        def submit(self, function, *args):
            future = Future()
            if not submitted:
                function(*args)
            submitted.append(1)
            future.set_result(function(*args))
            return future

    submitted = []
    assert outcomes(work(shop, lambda _: shop.refund(1), executor=Twice())) == [("done", 1)]
    assert shop.refunds() == [1]


@without_atomic
def test_a_task_that_met_a_stray_write_runs_again_only_if_it_is_repeatable(shop):
    strayed, finished, ran = threading.Event(), threading.Event(), []

    def refund(state):
        order, _ = order_and_attempt(state)
        ran.append(order)
        strayed.wait(10 * (order == 2))
        shop.refund(2)
        (strayed if order == 1 else finished).set()
        finished.wait(10)

    state = work(shop, refund, refund_task(1), refund_task(2), concurrency=2, repeatable=False)
    assert (outcomes(state), sorted(ran), shop.refunds()) == ([("failed", 1)] * 2, [1, 2], [])


def test_undoing_a_run_does_not_make_its_emails_safe_to_send_again(shop, thread):
    def email() -> None:
        """Email the customer."""

    def refund() -> None:
        """Refund the order."""
        shop.refund(1)

    def script(messages):
        steps = [tool_call("email"), tool_call("refund")] * messages[0].text.startswith("Refund 1")
        return by_turn(*steps, "Done.")(messages)

    worker = create_agent(ScriptedModel(script=script), [email, refund])
    options = {"world": shop.journal, "checkpointer": InMemorySaver(), "repeatable": [refund]}
    graph = with_verification(
        shop.workers(worker, **options), world=shop.journal, on_failure="undo"
    )
    state = graph.invoke({"tasks": [refund_task(1), refund_task(2)]}, thread)
    assert (outcomes(state), shop.refunds()) == ([("failed", 0), ("failed", 3)], [])
    with pytest.warns(UserWarning, match="Refund 1"):
        assert [task["title"] for task in QueueControl(graph, thread).retry()] == ["Refund 2"]


@without_atomic
def test_writes_that_could_not_be_undone_keep_even_a_repeatable_task_from_a_retry(shop, thread):
    def refund(_):
        shop.refund(2)
        shop.elsewhere("update orders set status = 'disputed' where id = 2")

    graph = shop.workers(refund, repeatable=True, checkpointer=InMemorySaver())
    graph.invoke({"tasks": [refund_task(1)]}, thread)
    with pytest.warns(UserWarning, match="Refund 1"):
        assert QueueControl(graph, thread).retry() == []
