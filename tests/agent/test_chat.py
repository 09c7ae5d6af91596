"""A verified conversation, in which the user steers the work over several turns."""

from contextlib import closing

import pytest
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from sqlalchemy import create_engine

from copilot_tools import (
    Outcome,
    Report,
    Task,
    cancel_tasks,
    planning_tool,
    task_lists,
    with_verification,
)
from copilot_tools.journal import Journal
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import task_call, tool_call
from tests.helpers import NEXT, agent, found, lists, statuses
from tests.servers import execute

THREAD = {"configurable": {"thread_id": "chat"}}
QUESTION = "Which card should I use?"


def refund_task(order, **options):
    changes = {"orders": {order: {"status": "refunded"}}}
    return Task(f"Refund {order}", id=order, changes=changes, **options)


def refund(order):
    return tool_call("refund", order=order)


@planning_tool
def plan_refund(order: str) -> Task:
    """Plan a refund."""
    return refund_task(order)


@tool
def call_off(order: str, runtime: ToolRuntime) -> Command:
    """Call a refund off."""
    update = cancel_tasks(runtime.state, [order], "The customer keeps it.")
    answer = ToolMessage("Called off.", tool_call_id=runtime.tool_call_id)
    return Command(update={**update, "messages": [answer]})


class Desk:
    """A verified agent on five paid orders. Each turn must use up the replies that it is given."""

    def __init__(self, file, has_journal, run):
        self.file, self.run, self.replies = file, run, []
        execute(file, "create table orders (id text primary key, status text);")
        execute(file, "".join(f"insert into orders values ('{id}', 'paid');" for id in "ABCDE"))
        self.engine = create_engine(f"sqlite:///{file}")
        self.world = Journal(self.engine) if has_journal else file
        if has_journal:
            self.world.install()
        self.verify()

    def verify(self, has_checkpointer=True, **options):
        def refund(order: str, status: str = "refunded") -> str:
            """Refund an order."""
            with self.engine.begin() as connection:
                statement = "update orders set status = ? where id = ?"
                connection.exec_driver_sql(statement, (status, order))
            return "Refunded."

        inner = agent(
            lambda _: self.replies.pop(0),
            [refund, plan_refund, call_off],
            None,
            middleware=[TaskQueueMiddleware(world=self.world)],
            checkpointer=InMemorySaver() if has_checkpointer else None,
        )
        self.graph = with_verification(inner, world=self.world, **options)

    def turn(self, said, *replies, tasks=()):
        self.replies = list(replies)
        self.state = self.run(self.graph, {"messages": said, "tasks": list(tasks)}, THREAD)
        assert self.replies == []
        report = Report.from_dict(self.state["verification"])
        return "passed" if report.passed else "waiting" if report.waiting else "failed"

    def refunded(self):
        with closing(self.engine.connect()) as connection:
            rows = connection.exec_driver_sql("select id from orders where status = 'refunded'")
            return "".join(sorted(id for (id,) in rows))


@pytest.fixture(params=[False, True], ids=["snapshots", "journal"])
def desk(request, tmp_path, run):
    desk = Desk(tmp_path / "shop.db", request.param, run)
    yield desk
    desk.engine.dispose()


def test_the_user_adds_reorders_calls_off_and_answers(desk):
    desk.verify(on_failure="repair")
    assert desk.turn("Hello.", "Hello!") == "passed"

    plan = [tool_call("plan_refund", order=order) for order in "ABC"]
    assert desk.turn("Refund A, B and C.", plan, NEXT, QUESTION) == "waiting"
    assert task_lists(desk.state) == lists(["Refund B", "Refund C"], "Refund A")
    assert desk.state["messages"][-1].text == QUESTION

    first = task_call("get_next", task="Refund C")
    replies = [first, refund("C"), task_call("mark_done"), QUESTION]
    assert desk.turn("Do C first.", *replies) == "waiting"
    assert desk.refunded() == "C"

    execute(desk.file, "update orders set status = 'shipped' where id = 'E';")
    drop = task_call("cancel", task="Refund B", note="Not wanted.")
    replies = [[drop, tool_call("plan_refund", order="D")], QUESTION]
    assert desk.turn("Forget B, and add D.", *replies) == "waiting"

    replies = [refund("A"), "A is refunded.", refund("D"), "D is refunded."]
    assert desk.turn("The first card.", *replies) == "passed"
    assert list(statuses(desk.state).values()) == ["done", "cancelled", "done", "done"]
    assert desk.refunded() == "ACD"

    gives_up = [task_call("mark_failed", note="It has shipped."), "I could not."]
    assert desk.turn("And E.", *gives_up, tasks=[refund_task("E")]) == "failed"
    assert desk.turn("Thanks.", "Goodbye.") == "passed"
    assert desk.refunded() == "ACD"


@pytest.mark.parametrize("on_failure", ["record", "raise", "interrupt", "repair"])
def test_a_turn_that_waits_has_not_passed_and_is_left_alone(desk, on_failure):
    desk.verify(on_failure=on_failure)
    tasks = [refund_task("A"), refund_task("B")]
    assert desk.turn("Go.", refund("A"), "Done.", QUESTION, tasks=tasks) == "waiting"
    report = Report.from_dict(desk.state["verification"])
    assert str(report).startswith("WAITING") and Outcome.from_report(report).status == "partial"
    assert desk.turn("Visa.", refund("B"), "Done.") == "passed"


def test_a_question_does_not_hide_a_wrong_change(desk):
    assert desk.turn("Go.", refund("B"), QUESTION, tasks=[refund_task("A")]) == "failed"
    assert ("side_effect", ("orders", "B", "status")) in found(desk.state)


def test_work_from_before_the_question_counts_after_it(desk):
    assert desk.turn("Go.", refund("A"), QUESTION, tasks=[refund_task("A")]) == "waiting"
    execute(desk.file, "update orders set status = 'shipped' where id = 'E';")
    assert desk.turn("Visa.", task_call("mark_done"), "Done.") == "passed"


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_cancelled_task_passes_only_if_its_changes_are_not_there(desk, has_begun):
    work = [refund("A")] * has_begun
    assert desk.turn("Go.", *work, QUESTION, tasks=[refund_task("A")]) == "waiting"
    verdict = desk.turn("Forget it.", tool_call("call_off", order="A"), "Called off.")
    is_left = has_begun and not isinstance(desk.world, Journal)
    assert (verdict, desk.refunded()) == (("failed", "A") if is_left else ("passed", ""))
    assert statuses(desk.state) == {"Refund A": "cancelled"}


def test_a_task_that_may_fail_asks_for_no_changes(desk):
    desk.verify(ignore={"failed_tasks": "some cards expire"})
    replies = [task_call("mark_failed"), "I could not."]
    assert desk.turn("Go.", *replies, tasks=[refund_task("A")]) == "passed"


def test_a_new_priority_reorders_the_tasks_and_keeps_their_checks(desk):
    tasks = [refund_task(order) for order in "ABC"]
    assert desk.turn("Go.", QUESTION, tasks=tasks) == "waiting"
    replies = [refund("A"), "Done.", "Done.", refund("C"), "Done.", refund("B"), "Done."]
    urgent = Task("Refund C", id="C", priority=9)
    assert desk.turn("Visa, and C is urgent.", *replies, tasks=[urgent]) == "passed"
    assert task_lists(desk.state)["done_tasks"] == ["Refund A", "Refund C", "Refund B"]
    assert [task["attempts"] for task in desk.state["tasks"]] == [0, 0, 1]


def test_a_mistake_that_is_corrected_after_a_question_is_no_side_effect(desk):
    desk.verify(on_failure="repair")
    assert desk.turn("Go.", refund("C"), QUESTION, tasks=[refund_task("A")]) == "failed"
    put_back = tool_call("refund", order="C", status="paid")
    assert desk.turn("Put C back.", put_back, refund("A"), "Done.") == "passed"
    assert desk.refunded() == "A"


@pytest.mark.parametrize("is_half_done", [False, True])
def test_a_done_task_is_not_ordered_again_when_others_change_its_row(desk, is_half_done):
    desk.verify(on_failure="repair")
    before, after = ([refund("B")], []) if is_half_done else ([], [refund("B")])
    tasks = [refund_task("A"), refund_task("B")]
    assert desk.turn("Go.", refund("A"), "Done.", *before, QUESTION, tasks=tasks) == "waiting"
    execute(desk.file, "update orders set status = 'closed' where id = 'A';")
    verdict = desk.turn("Visa.", *after, task_call("mark_done"), "Done.")
    assert desk.refunded() == "B" and (verdict == "passed" or is_half_done)


def test_work_waits_until_its_planned_task_is_taken(desk):
    replies = [tool_call("plan_refund", order="A"), refund("A"), NEXT, refund("A"), "Done."]
    assert desk.turn("Refund A.", *replies) == "passed"
    assert "did not run" in desk.state["messages"][4].text


def test_a_turn_that_waits_with_no_checkpointer_does_not_block_later_jobs(desk):
    desk.verify(has_checkpointer=False)
    tasks = [refund_task("A"), refund_task("B")]
    assert desk.turn("Go.", refund("A"), "Done.", QUESTION, tasks=tasks) == "waiting"
    close = Task("Close A", changes={"orders": {"A": {"status": "closed"}}})
    work = tool_call("refund", order="A", status="closed")
    assert desk.turn("Go.", work, "Done.", tasks=[close]) == "passed"
