"""`QueueControl.undo`: a person takes back done tasks."""

from datetime import timedelta

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import QueueControl, SetupError, Task, get_current_task, with_verification
from copilot_tools.journal import UndoConflict
from copilot_tools.middleware import TaskQueueMiddleware
from tests.helpers import agent, by_turn
from tests.journal.plans.desk import ANYTHING, THREAD, Desk, statuses
from tests.journal.shop import on_sqlite
from tests.journal.test_rules import VOID, sql, sql_tool


@pytest.mark.parametrize("is_verified", [False, True])
def test_rows_go_calls_stay_and_a_named_retry_does_the_task_again(desk, atomic, is_verified):
    desk.graph(desk.agent(), dry_run=False, atomic=atomic)
    if is_verified:
        options = {"world": desk.shop.journal, "rules": ANYTHING, "effects": [desk.pay]}
        desk.built = with_verification(desk.built, **options)
    desk.start(1, 2, 3)
    with pytest.warns(UserWarning, match='went out, or may have: "pay", "pay"'):
        undone = desk.control.undo(["1", "Refund 2"], by="audit")
    assert desk.shop.refunds() == [3]
    assert [task["status"] for task in desk.control.tasks()] == ["failed", "failed", "done"]
    assert undone[0]["result"].startswith("audit undid its rows. These calls stay")
    assert [(d["type"], d["by"]) for d in undone[0]["decisions"]] == [("undo", "audit")]
    with pytest.warns(UserWarning, match="stay failed"):
        assert desk.control.retry() == []
    desk.control.retry(["1"])
    assert statuses(desk.built.invoke(None, THREAD)) == ["done", "failed", "done"]
    assert (desk.shop.refunds(), len(desk.sent)) == ([1, 3], 4)


def test_an_applied_plan_is_undone_and_its_retry_waits_again(desk):
    graph = desk.graph(desk.worker(desk.shop.refund))
    desk.start(1, 2)
    desk.approve(1)
    desk.control.undo(["1"], by="audit")
    desk.control.retry(["1"])
    assert (statuses(graph.invoke(None, THREAD)), desk.shop.refunds()) == (["current"] * 2, [])
    (task, _) = desk.approve(1)["tasks"]
    assert [d["type"] for d in task["decisions"]] == ["approve", "undo", "approve"]
    assert desk.shop.refunds() == [1]


def test_what_depends_on_an_undone_task_does_not_go_on(desk):
    graph = desk.graph(desk.worker(desk.shop.refund))
    graph.invoke({"tasks": [Task("a", data=1), Task("b", data=2, depends_on=["a"])]}, THREAD)
    desk.approve("a")
    with pytest.raises(ValueError, match='"b" would go on'):
        desk.control.undo(["a"], by="audit")
    desk.approve("b")
    assert 'stay done: "b"' in desk.control.undo(["a"], by="audit")[0]["result"]
    assert desk.shop.refunds() == [2]


def test_a_task_whose_calls_a_failed_turn_has_dropped_is_not_done_by_a_retry(desk):
    outcomes = iter([None, False, None, None])

    def work(state):
        desk.refund(get_current_task()["data"])
        return next(outcomes)

    inner = desk.graph(work, dry_run=False, effects=[], max_attempts=1)
    options = {"world": desk.shop.journal, "rules": ANYTHING, "effects": [desk.pay]}
    desk.built = with_verification(inner, **options)
    assert (statuses(desk.start(1, 2)), desk.shop.refunds()) == (["failed"] * 2, [1])
    desk.control.retry(["1"])
    task = desk.built.invoke(None, THREAD)["tasks"][0]
    assert task["status"] == "failed" and "QueueControl.undo" in task["result"]
    desk.control.undo(["1"], by="ops")
    desk.control.retry(["1", "2"])
    assert desk.built.invoke(None, THREAD)["verification"]["passed"]
    assert (desk.shop.refunds(), desk.sent) == ([1, 2], [(1, 10), (2, 10)])


def test_all_are_undone_or_none(desk):
    desk.graph(desk.worker(desk.shop.refund), dry_run=False)
    desk.start(1, 2)
    desk.shop.elsewhere("update refunds set amount = 11 where order_id = 2")
    before = desk.shop.snapshot(), desk.control.tasks()
    with pytest.raises(UndoConflict):
        desk.control.undo(["1", "2"], by="audit")
    desk.shop.journal.prune(timedelta(0))
    with pytest.raises(SetupError, match="pruned"):
        desk.control.undo(["1"], by="audit")
    assert (desk.shop.snapshot(), desk.control.tasks()) == before


@on_sqlite
def test_only_a_done_task_on_a_journal_can_be_undone(desk):
    for own, error, message in [(desk, ValueError, "is current"), (Desk(), SetupError, "journal")]:
        own.graph(own.agent())
        own.start()
        with pytest.raises(error, match=message):
            own.control.undo(["1"], by="audit")


@on_sqlite
def test_a_task_of_the_middleware_can_be_undone(shop):
    queue = TaskQueueMiddleware(world=shop.journal, rules=ANYTHING)
    script = by_turn(sql(VOID), "Done.", "Done.")
    graph = agent(script, [sql_tool(shop)], middleware=[queue], checkpointer=InMemorySaver())
    assert statuses(graph.invoke({"messages": "Go.", "tasks": ["Void"]}, THREAD)) == ["done"]
    with pytest.warns(UserWarning, match="next input"):
        QueueControl(graph, THREAD).undo(["Void"], by="audit")
    assert statuses(graph.get_state(THREAD).values) == ["failed"]
    assert shop.read("select status from orders where id = 1") == [("paid",)]
