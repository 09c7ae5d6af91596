"""One agent, and whole runs, on a journal."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    Report,
    SetupError,
    TaskListState,
    run_trials,
    task_workers,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from tests.helpers import DONE, NEXT, answers, by_turn, chain, found
from tests.journal.shop import (
    Shop,
    on_sqlite,
    order_and_attempt,
    outcomes,
    refund_statements,
    refund_task,
)

HALF, REST = (tool_call("sql", query=query) for query in refund_statements(1))
STRAY = tool_call("sql", query="update orders set note = 'stray' where id = 2")
CHANGES = {"orders": {1: {"status": "refunded", "refunded": 10}}}


def desk(shop, *script, after_write=lambda: None, journalled=True, checkpointer=None, **options):
    @tool
    def sql(query: str) -> str:
        """Run a statement."""
        shop.elsewhere("update orders set views = views + 1")
        (shop.elsewhere if query.endswith(";") else shop.write)(query)
        after_write()
        return "ok"

    # The script counts the replies in its prompt, so none may be left out.
    queue = TaskQueueMiddleware(world=shop.journal, fold_finished=False, **options)
    middleware = [queue] * journalled
    model = ScriptedModel(script=by_turn(*script))
    return create_agent(model, [sql], middleware=middleware, checkpointer=checkpointer)


def job(*orders):
    return {"messages": "Go.", "tasks": [refund_task(order) for order in orders or [1]]}


def test_a_refused_mark_done_leaves_the_work_to_be_repaired(shop, run):
    agent = desk(shop, NEXT, HALF, DONE, REST, DONE, "Done.")
    state = run(with_verification(agent, world=shop.journal), job())
    assert outcomes(state) == [("done", 1)] and shop.refunds() == [1]
    assert state["verification"]["passed"] and "views" not in str(state["messages"])


@pytest.mark.parametrize("last", [DONE, task_call("mark_failed")], ids=["check", "gives up"])
def test_undo_comes_when_the_task_fails(shop, last):
    other = [tool_call("sql", query=query) for query in refund_statements(3)]
    script = [NEXT, HALF, STRAY, DONE, [last, NEXT], other, DONE, "Done."]
    state = desk(shop, *script, max_attempts=2).invoke(job(1, 3))
    assert [status for status, _ in outcomes(state)] == ["failed", "done"]
    assert shop.refunds() == [3] and shop.read("select count(note) from orders") == [(0,)]


def test_a_repeatable_attempt_that_fails_is_undone_and_the_model_is_told_what_is_missing(shop):
    script, prompts = iter([STRAY, "Done.", [HALF, REST], "Done."]), []
    sql = tool("sql", description="Run a statement.")(lambda query: shop.write(query))
    model = ScriptedModel(script=lambda messages: prompts.append(messages) or next(script))
    queue = TaskQueueMiddleware(world=shop.journal, repeatable=True)
    state = create_agent(model, [sql], middleware=[queue]).invoke(job())
    assert outcomes(state) == [("done", 1)] and shop.read("select count(note) from orders") == [
        (0,)
    ]
    request = prompts[2][-1].text
    assert "Still missing: orders[1].status: expected 'refunded', still 'paid'" in request
    assert request.endswith("Refund 1") and "stray" not in str(prompts[2])


def test_auto_advance_gives_each_task_its_own_scope(shop):
    other = [tool_call("sql", query=query) for query in refund_statements(3)]
    agent = desk(shop, NEXT, [HALF, REST], DONE, other, DONE, "Done.", auto_advance=True)
    assert outcomes(agent.invoke(job(1, 3))) == [("done", 0)] * 2


def test_a_write_that_goes_round_the_journal_is_not_sent_back_for_repair(shop):
    outside = tool_call("sql", query=";".join([*refund_statements(1), ""]))
    state = desk(shop, NEXT, outside, DONE, "Done.").invoke(job())
    assert outcomes(state) == [("failed", 1)] and "not in the journal" in answers(state)[-1].text


def test_work_that_is_sent_with_get_next_waits_for_its_task(shop):
    other = [tool_call("sql", query=query) for query in refund_statements(3)]
    script = [[HALF, REST], DONE, [NEXT, other[0]], other, DONE, "Done."]
    state = desk(shop, *script, auto_advance=False).invoke(job(1, 3))
    assert "did not run" in answers(state)[4].text
    assert outcomes(state) == [("done", 0)] * 2 and shop.refunds() == [1, 3]


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize("repeatable", [["sql"], False])
def test_a_call_that_broke_off_is_undone_and_runs_again_only_if_it_is_repeatable(
    shop, thread, nth, repeatable
):
    calls = []

    def crash():
        calls.append(1)
        if len(calls) == nth:
            raise ConnectionError

    script = [NEXT, HALF, REST, DONE, "Done."] if repeatable else [NEXT, *[HALF, REST][:nth], "No."]
    options = {"after_write": crash, "checkpointer": InMemorySaver(), "repeatable": repeatable}
    agent = desk(shop, *script, **options)
    with pytest.raises(ConnectionError):
        agent.invoke(job(), thread)
    (task,) = agent.invoke(None, thread)["tasks"]
    expected = ("done", [1], 3) if repeatable else ("failed", [], nth)
    assert (task["status"], shop.refunds(), len(calls)) == expected


def test_a_tool_that_pauses_after_its_write_writes_once(shop, thread):
    script = [NEXT, HALF, REST, DONE, "Done."]
    agent = desk(shop, *script, after_write=lambda: interrupt("?"), checkpointer=InMemorySaver())
    agent.invoke(job(), thread)
    assert "__interrupt__" in agent.invoke(Command(resume=1), thread)
    assert outcomes(agent.invoke(Command(resume=1), thread)) == [("done", 0)]
    assert shop.refunds() == [1]


@pytest.mark.parametrize("repeatable", [True, False])
def test_an_agent_with_no_checkpoints_does_not_pay_on_top_of_a_job_that_broke_off(
    shop, thread, repeatable
):
    with pytest.raises(IndexError):
        desk(shop, NEXT, HALF, REST).invoke(job(), thread)
    work = [HALF, REST, DONE] * repeatable
    (task,) = desk(shop, NEXT, *work, "Done.", repeatable=repeatable).invoke(job(), thread)["tasks"]
    assert (task["status"], shop.refunds()) == (("done", [1]) if repeatable else ("failed", []))


@on_sqlite
def test_a_task_that_spans_two_turns_is_verified_in_the_second(shop, thread):
    script = [NEXT, HALF, "Which card did you pay with?", REST, STRAY, "Which address is yours?"]
    agent = with_verification(desk(shop, *script, checkpointer=InMemorySaver()), world=shop.journal)
    agent.invoke(job(), thread)
    assert ("side_effect", ("orders", 2, "note")) in found(
        agent.invoke({"messages": "Yes."}, thread)
    )


def verified(shop, *script, on_failure="undo", **options):
    agent = desk(shop, *script, journalled=False, **options)
    return with_verification(agent, world=shop.journal, changes=CHANGES, on_failure=on_failure)


def test_a_run_that_fails_is_undone_and_others_writes_stay(shop, run):
    state = run(verified(shop, HALF, STRAY, "Done."), {"messages": "Go."})
    assert found(state) == [("side_effect", ("orders", 2, "note"))]
    assert state["verification"]["undone"] and "undone" in str(
        Report.from_dict(state["verification"])
    )
    assert shop.read("select distinct status, views, note from orders") == [("paid", 2, None)]


def test_a_run_that_passes_stays_and_can_be_undone_by_its_scope(shop):
    report = verified(shop, HALF, "Done.").invoke({"messages": "Go."})["verification"]
    assert report["passed"] and not report["undone"] and len(shop.seen(report["scope"])) == 2
    shop.journal.undo(report["scope"])
    assert shop.refunds() == []


def test_a_run_that_cannot_be_undone_says_so(shop):
    theirs = tool_call("sql", query="update orders set note = 'theirs' where id = 2;")
    report = verified(shop, HALF, STRAY, theirs, "Done.").invoke({"messages": "Go."})[
        "verification"
    ]
    assert not report["undone"] and "orders[2].note was changed" in report["warnings"][-1]
    assert shop.read("select status from orders where id = 1") == [("refunded",)]


def test_a_run_whose_change_went_round_the_journal_does_not_pass(shop):
    outside = tool_call("sql", query=refund_statements(1)[0] + ";")
    report = verified(shop, outside, "Done.").invoke({"messages": "Go."})["verification"]
    assert not report["passed"] and "not in the journal" in str(report["warnings"])


def test_tasks_are_no_longer_done_once_their_run_is_undone(shop):
    state = refund_all_but(shop, 2).invoke(job(1, 2))
    assert outcomes(state) == [("failed", 0), ("failed", 3)] and shop.refunds() == []
    assert "undone" in state["tasks"][0]["result"]


@on_sqlite
def test_tasks_in_plain_lists_are_open_again_once_their_run_is_undone(shop):
    def work(state):
        shop.refund(2)
        return {"tasks_to_process": [], "done_tasks": ["old", "Refund 1"]}

    graph = with_verification(chain(TaskListState, work), world=shop.journal, on_failure="undo")
    state = graph.invoke({"messages": [], "tasks_to_process": ["Refund 1"], "done_tasks": ["old"]})
    assert (state["tasks_to_process"], state["done_tasks"]) == (["Refund 1"], ["old"])


def test_a_check_can_read_its_tasks_changes(shop):
    def check(task):
        return len(shop.journal.changes(task["idempotency_key"])) == 3

    agent = desk(shop, NEXT, HALF, DONE, REST, DONE, "Done.", check=check)
    assert outcomes(agent.invoke({"messages": "Go.", "tasks": ["Refund 1"]})) == [("done", 1)]


@pytest.mark.parametrize("can_resume", [False, True])
def test_a_run_that_raises_is_undone_unless_it_can_be_resumed(shop, thread, can_resume):
    graph = verified(shop, HALF, checkpointer=InMemorySaver() if can_resume else None)
    with pytest.raises(IndexError):
        graph.invoke({"messages": "Go."}, thread)
    assert shop.read("select sum(refunded) from orders") == [(10 * can_resume,)]


def test_a_step_that_a_resume_runs_again_writes_once(shop, thread):
    crashes = [ConnectionError()]

    def crash():
        if crashes:
            raise crashes.pop()

    graph = verified(shop, HALF, "Done.", after_write=crash, checkpointer=InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke({"messages": "Go."}, thread)
    assert graph.invoke(None, thread)["verification"]["passed"]


@pytest.mark.parametrize("on_failure", ["record", "undo"])
def test_the_next_turn_answers_for_one_that_was_abandoned(shop, thread, on_failure):
    start = shop.snapshot()["orders"][2]["note"]
    graph = verified(shop, STRAY, "Done.", after_write=lambda: 1 / 0, checkpointer=InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": "Go."}, thread)
    inner = desk(shop, HALF, "Done.", journalled=False, checkpointer=graph.checkpointer)
    options = {"changes": CHANGES, "on_failure": on_failure, "ignore": {"refunds": "a receipt"}}
    state = with_verification(inner, world=shop.journal, **options).invoke(
        {"messages": "Again."}, thread
    )
    assert found(state) == [("side_effect", ("orders", 2, "note"))]
    assert shop.snapshot()["orders"][2]["note"] == (start if on_failure == "undo" else "stray")


def test_a_run_that_is_cancelled_is_undone(shop):
    async def main():
        wrote = asyncio.Event()

        async def work(_):
            shop.refund(2)
            wrote.set()
            await asyncio.sleep(60)

        graph = with_verification(chain(TaskListState, work), world=shop.journal, on_failure="undo")
        running = asyncio.create_task(graph.ainvoke({"messages": []}))
        await wrote.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(main())
    assert shop.refunds() == []


def refund_all_but(shop, failing, **options):
    def refund(state):
        order = order_and_attempt(state)[0]
        return False if order == failing else shop.refund(order)

    workers = task_workers(refund, repeatable=True, world=shop.journal, concurrency=2)
    return with_verification(workers, world=shop.journal, on_failure="undo", **options)


def test_failed_tasks_can_be_allowed(shop):
    state = refund_all_but(shop, 2, ignore={"failed_tasks": "some will"}).invoke(job(1, 2))
    assert state["verification"]["passed"] and shop.refunds() == [1]


def test_a_run_does_not_undo_what_an_earlier_run_finished(shop, thread):
    graph = refund_all_but(shop, 2).copy({"checkpointer": InMemorySaver()})
    assert graph.invoke(job(1), thread)["verification"]["passed"]
    assert outcomes(graph.invoke(job(2), thread)) == [("done", 0), ("failed", 3)]
    assert shop.refunds() == [1]


@on_sqlite
def test_an_agent_without_the_journal_cannot_end_its_task(shop):
    state = desk(shop, NEXT, HALF, "Which card did you pay with?").invoke(job())
    model = ScriptedModel(script=[task_call("mark_failed"), "Sorry."])
    with pytest.raises(SetupError, match="same journal"):
        create_agent(model, middleware=[TaskQueueMiddleware()]).invoke({**state, "messages": "Go."})


def test_a_run_can_be_repaired(shop):
    state = verified(shop, "Done.", HALF, "Done.", on_failure="repair").invoke({"messages": "Go."})
    assert state["verification"]["passed"] and state["verification"]["repairs"] == 1


@on_sqlite
def test_a_whole_expected_state_and_trials_work_too(shop):
    expected = shop.snapshot()
    expected["orders"][1] |= {"status": "refunded", "refunded": 10}
    options = {"world": shop.journal, "expected": expected, "ignore": {"**.views": "a counter"}}

    def make_graph(engine):
        copy = Shop(str(engine.url))
        return desk(copy, HALF, "Done.", journalled=False)

    assert all(run_trials(make_graph, {"messages": "Go."}, k=2, **options).reports)
    for script, passes in [([HALF], True), ([STRAY], False)]:
        graph = with_verification(desk(shop, *script, "Done.", journalled=False), **options)
        assert graph.invoke({"messages": "Go."})["verification"]["passed"] == passes


def test_undo_takes_back_a_broken_turn_that_had_another_goal(shop, thread):
    start, saver = shop.snapshot(), InMemorySaver()
    goal = lambda state: {"orders": {1: {"note": state["messages"][-1].text}}}  # noqa: E731
    options = {"world": shop.journal, "changes": goal, "on_failure": "undo"}
    broken = desk(shop, STRAY, after_write=lambda: 1 / 0, journalled=False, checkpointer=saver)
    with pytest.raises(ZeroDivisionError):
        with_verification(broken, **options).invoke({"messages": "One."}, thread)
    idle = desk(shop, "Done.", journalled=False, checkpointer=saver)
    report = with_verification(idle, **options).invoke({"messages": "Two."}, thread)["verification"]
    assert report["undone"] and shop.snapshot()["orders"][2]["note"] == start["orders"][2]["note"]
