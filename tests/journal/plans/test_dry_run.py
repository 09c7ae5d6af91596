"""A dry run changes nothing, and what a person approves is exactly what happens."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.rate_limiters import InMemoryRateLimiter
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from copilot_tools import SetupError, Task, task_table, task_workers, with_verification
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, Forbid
from tests.helpers import agent, by_turn, stored_text
from tests.journal.plans.desk import ANYTHING, THREAD, Desk, description, statuses
from tests.journal.shop import on_postgres, on_sqlite, outcomes, refund_task
from tests.journal.test_approval import APPROVE, REJECT
from tests.run_modes import sync_and_async

VOID = "update orders set status = 'void' where id = 1"


@sync_and_async
def test_nothing_happens_until_it_is_approved_and_then_no_model_runs(run, desk):
    before = desk.shop.snapshot()
    graph = desk.graph(desk.agent(), concurrency=3)
    state = run(graph, {"tasks": [Task(f"Refund {n}", data=n) for n in (1, 2, 3)]}, THREAD)
    assert (desk.shop.snapshot(), desk.sent, len(state["__interrupt__"])) == (before, [], 3)
    desk.runs.clear()
    desk.control.approve(["Refund 1"], by="ops")
    desk.control.reject(["Refund 2"], by="audit", reason="Fraud.")
    state = run(graph, None, THREAD)
    assert statuses(state) == ["done", "failed", "current"] and len(state["__interrupt__"]) == 1
    assert (desk.shop.refunds(), desk.sent, desk.runs) == ([1], [(1, 10)], [])
    done, rejected, _ = state["tasks"]
    assert done["result"] == "Done." and len(done["plan"]) == 3 and "proposal" not in done
    assert rejected["result"].startswith("audit rejected its plan. Their reason: Fraud.")
    (decision,) = rejected["decisions"]
    assert abs(datetime.fromisoformat(decision.pop("at")) - datetime.now(UTC)) < timedelta(hours=1)
    assert decision == {"type": "reject", "by": "audit", "message": "Fraud."}


def test_the_plan_has_every_value_and_the_interrupt_has_langchains_shape(desk):
    desk.graph(desk.worker(VOID, lambda _: desk.pay(2**53 + 1, 5)))
    state = desk.start()
    row = {"id": 1, "status": "paid", "refunded": 0, "views": 0, "note": None}
    call = {"customer": "9007199254740993", "cents": 5, "refund_id": 0, "note": ""}
    plan = [
        {"op": "update", "path": ["orders", 1], "before": row, "after": row | {"status": "void"}},
        {"op": "insert", "path": ["<effects>", "pay", 0], "before": None, "after": call},
    ]
    (pause,) = state["__interrupt__"]
    assert state["tasks"][0]["plan"] == plan == pause.value["action_requests"][0]["args"]["changes"]
    assert pause.value["review_configs"][0]["allowed_decisions"] == ["approve", "reject"]
    assert "call pay(customer='9007199254740993', cents=5" in description(state)
    desk.approve()
    assert desk.sent == [(2**53 + 1, 5)]


def test_a_resume_answers_by_id_and_says_who(desk):
    graph = desk.graph(desk.worker(desk.refund))
    first, second = desk.start(1, 2)["__interrupt__"]
    answers = {first.id: {"decisions": [{"type": "approve", "by": "ops"}]}, second.id: "yes"}
    state = graph.invoke(Command(resume=answers), THREAD)
    assert statuses(state) == ["done", "current"] and "last answer was not" in description(state)
    state = graph.invoke(Command(resume={"decisions": [{"type": "reject"}], "by": "audit"}), THREAD)
    decided = [[(d["type"], d["by"]) for d in task["decisions"]] for task in state["tasks"]]
    assert decided == [[("approve", "ops")], [("reject", "audit")]]
    assert (statuses(state), desk.sent) == (["done", "failed"], [(1, 10)])


def test_it_works_with_effects_alone():
    desk = Desk()
    desk.graph(desk.agent())
    assert len(desk.start(1, 2)["__interrupt__"]) == 2 and desk.sent == []
    assert (statuses(desk.approve(2)), desk.sent) == (["current", "done"], [(2, 10)])


@pytest.mark.parametrize("column", ["status", "note"])
def test_a_plan_whose_row_has_moved_is_worked_again_and_needs_a_new_answer(desk, column):
    desk.graph(desk.worker(desk.refund))
    desk.start(1, 2)
    desk.shop.elsewhere(f"update orders set {column} = 'disputed' where id = 2")
    desk.runs.clear()
    seen = desk.control.tasks()[1]
    state = desk.approve(1, 2)
    assert outcomes(state) == [("done", 0), ("current", 0)] and len(desk.runs) == 1
    assert (desk.shop.refunds(), desk.sent) == ([1], [(1, 10)])
    assert f"orders[2].{column} was changed by someone else" in description(state)
    with pytest.raises(ValueError, match="worked on since"):
        desk.control.approve([seen], by="late")
    assert statuses(desk.approve(2)) == ["done", "done"] and len(desk.runs) == 1


def test_counters_and_ignored_columns_do_not_make_a_plan_stale(make_desk):
    desk = make_desk("alter table orders add seen timestamp;", counters=["orders.*.views"])
    touch = "update orders set views = views + 1, seen = current_timestamp where id = 1"
    ignore = {"orders.*.note": "free text", "orders.*.seen": "a clock"}
    desk.graph(desk.worker(touch, VOID, "delete from orders where id = 2"), ignore=ignore)
    desk.start()
    desk.shop.elsewhere("update orders set note = 'b', seen = '2020-01-01 00:00:00'")
    desk.shop.elsewhere("update orders set views = 5 where id = 1")
    assert statuses(desk.approve()) == ["done"] and len(desk.runs) == 1
    rows = desk.shop.read("select status, views, note from orders where id < 3")
    assert rows == [("void", 6, "b")]


def test_a_write_to_an_ignored_column_does_not_overwrite_anothers(desk):
    view = "update orders set views = views + 1 where id = 1"
    desk.graph(desk.worker(view), ignore={"orders.*.views": "not checked"})
    desk.start(1, 2, 3)
    assert statuses(desk.approve(1, 2, 3)) == ["done"] * 3
    assert desk.shop.read("select views from orders where id = 1") == [(3,)]


def test_an_answer_that_comes_late_decides_nothing():
    desk = Desk()
    graph = desk.graph(desk.agent())
    (pause,) = desk.start()["__interrupt__"]
    old = desk.control.tasks()
    desk.control.reject(old, by="ops")
    graph.invoke(None, THREAD)
    desk.control.retry(["1"])
    (pause,) = graph.invoke(None, THREAD)["__interrupt__"]
    with pytest.raises(ValueError, match="worked on since"):
        desk.control.approve(old, by="late")
    new = desk.control.tasks()
    graph.invoke(None, THREAD)
    desk.control.approve(new, by="ops")
    for resume in (REJECT.resume, {pause.id: REJECT.resume}):
        with pytest.raises(SetupError, match="has been answered"):
            graph.invoke(Command(resume=resume), THREAD)
    assert desk.sent == []


def test_two_plans_that_pass_only_alone_are_not_both_applied(desk):
    def once(task):
        return len(desk.shop.read("select 1 from refunds")) <= 1 or "It has been refunded."

    desk.graph(desk.worker("insert into refunds (order_id, amount) values (1, 10)"), check=once)
    desk.start(1, 2)
    assert statuses(state := desk.approve(1, 2)) == ["done", "failed"]
    assert "plan" not in state["tasks"][1] and len(desk.shop.read("select 1 from refunds")) == 1


@on_sqlite
def test_without_autoincrement_a_plan_whose_key_was_taken_is_made_again(shop):
    desk = Desk(shop)
    quoted = []

    def mail(order):
        ((key,),) = shop.read(f"select id from refunds where order_id = {order}")
        quoted.append(key)
        desk.pay(order, 0, refund_id=key, note=f"Your refund is number {key}.")

    desk.graph(desk.worker(shop.refund, mail))
    desk.start(1, 2)
    state = desk.approve(1, 2)
    assert (statuses(state), quoted) == (["done", "done"], [1, 1, 2])
    assert state["tasks"][1]["effects"][0]["args"]["note"] == "Your refund is number 2."


def test_a_write_to_an_excluded_table_waits_too(make_desk):
    desk = make_desk("create table audit (line text);", exclude=["audit"])
    desk.graph(desk.worker(desk.refund, "insert into audit values ('refund')"))
    assert 'It writes to "audit"' in repr(task_table(desk.start()))
    assert desk.shop.read("select * from audit") == []
    assert statuses(desk.approve()) == ["done"]
    assert (desk.shop.read("select * from audit"), desk.sent) == ([("refund",)], [(1, 10)])


@on_postgres
def test_triggers_and_clocks_do_not_make_a_plan_stale(make_desk):
    desk = make_desk("""
        alter table orders add changed_at timestamptz;
        create table audit (id serial primary key, at timestamptz default now(), line text);
        create function stamp() returns trigger language plpgsql as $$ begin
          new.changed_at = clock_timestamp(); insert into audit (line) values (new.status);
          return new; end $$;
        create trigger stamp before update on orders for each row execute function stamp();
        create function refuse() returns trigger language plpgsql as $$ begin
          raise 'only inserts'; end $$;
        create trigger refuse before update or delete on audit execute function refuse();""")
    desk.graph(desk.worker(VOID))
    desk.start()
    assert statuses(desk.approve()) == ["done"] and len(desk.runs) == 1
    assert desk.shop.read("select line from audit") == [("void",)]


def test_an_ask_is_answered_once_with_the_plan(desk):
    desk.graph(desk.agent(), rules=[*ANYTHING, Ask("refunds.*"), Ask(desk.pay)])
    assert "An `Ask` covers" in description(desk.start())
    assert (statuses(desk.approve()), desk.shop.refunds(), desk.sent) == (["done"], [1], [(1, 10)])


@pytest.mark.parametrize("answer", ["approve", "reject"])
@pytest.mark.parametrize("about", ["rows", "calls"])
def test_queue_control_also_answers_an_ask(desk, answer, about):
    ask = Ask("refunds.*" if about == "rows" else desk.pay)
    graph = desk.graph(desk.agent(), rules=[*ANYTHING, ask], dry_run=False)
    desk.start()
    getattr(desk.control, answer)(["1"], by="ops")
    (task,) = graph.invoke(None, THREAD)["tasks"]
    assert [(d["type"], d["by"]) for d in task["decisions"]] == [(answer, "ops")]
    expected = ("done", [1]) if answer == "approve" else ("failed", [])
    assert (task["status"], desk.shop.refunds()) == expected


def test_a_check_that_breaks_at_apply_leaves_the_plan_waiting(desk, monkeypatch):
    monkeypatch.setattr("copilot_tools.attempts.checks._WAITS_BEFORE_CHECKING_AGAIN", ())
    divisors = iter([1, 0, 1])
    desk.graph(desk.worker(desk.refund), check=lambda _: bool(1 / next(divisors)))
    desk.start()
    assert "Its check raised ZeroDivisionError" in description(desk.approve())
    assert (desk.shop.refunds(), desk.sent) == ([], [])
    assert (statuses(desk.approve()), desk.shop.refunds(), len(desk.runs)) == (["done"], [1], 1)


def test_a_plan_stays_when_its_call_is_retried(desk):
    desk.graph(desk.worker(desk.refund))
    desk.start()
    desk.sent = None  # so that the effect raises
    assert statuses(desk.approve()) == ["failed"]
    desk.control.retry(["1"], arrived=True)
    (task,) = desk.built.invoke(None, THREAD)["tasks"]
    assert (task["status"], len(task["plan"]), len(desk.runs)) == ("done", 3, 1)


def test_a_waiting_plan_does_not_use_up_the_rate_limit():
    class Counting(InMemoryRateLimiter):
        def acquire(self, *, blocking=True):
            starts.append(blocking)
            return True

    starts = []
    desk = Desk()
    graph = desk.graph(desk.agent(), rate_limiter=Counting())
    desk.start(1, 2, 3)
    assert len(graph.invoke(None, THREAD)["__interrupt__"]) == len(starts) == 3


def test_failed_work_is_not_put_to_a_person(desk):
    desk.graph(desk.worker(VOID), rules=[Forbid("orders")])
    state = desk.start()
    assert statuses(state) == ["failed"] and "__interrupt__" not in state


def test_expected_changes_and_a_question_on_the_way(desk):
    graph = desk.graph(desk.worker(desk.shop.refund, lambda _: interrupt("Sure?")), rules=[])
    graph.invoke({"tasks": [refund_task(1, id="1")]}, THREAD)
    with pytest.raises(ValueError, match="no open request"):
        desk.control.approve(["1"], by="ops")
    state = graph.invoke(APPROVE, THREAD)  # that answers the question, and approves no plan
    assert statuses(state) == ["current"] and "decisions" not in state["tasks"][0]
    assert (statuses(desk.approve()), desk.shop.refunds()) == (["done"], [1])


def test_added_and_dependent_tasks_wait_for_the_plan(desk):
    def work(state):
        return {"tasks": ["Follow up"]} if state["current_task"] == "a" else None

    graph = desk.graph(work)
    state = graph.invoke({"tasks": ["a", Task("b", depends_on=["a"])]}, THREAD)
    assert statuses(state) == ["current", "pending"] and '"Follow up"' in description(state)
    assert statuses(desk.approve("a")) == ["done", "current", "current"]


def test_a_graph_without_dry_run_leaves_an_unanswered_plan_waiting(desk):
    desk.graph(desk.worker(desk.refund))
    desk.start(1, 2)
    desk.shop.elsewhere("update orders set status = 'shipped'")
    desk.graph(desk.worker(desk.refund), dry_run=False)
    assert (statuses(desk.approve(1)), desk.sent) == (["current", "current"], [])


def test_a_cancelled_or_rejected_plan_is_dropped_and_only_a_named_retry_runs_it(desk):
    graph = desk.graph(desk.worker(desk.refund))
    desk.start(1, 2)
    desk.control.cancel(["1"])
    desk.control.reject(["2"], by="ops")
    with pytest.raises(ValueError, match="has been rejected by 'ops'"):
        desk.control.approve(["2"], by="ops")
    assert statuses(graph.invoke(None, THREAD)) == ["cancelled", "failed"]
    with pytest.warns(UserWarning, match="stay failed"):
        assert desk.control.retry() == []
    desk.control.retry(["2"])
    assert (statuses(graph.invoke(None, THREAD)), desk.sent) == (["cancelled", "current"], [])
    assert (statuses(desk.approve(2)), desk.shop.refunds()) == (["cancelled", "done"], [2])


def test_rows_that_are_not_the_approved_plan_are_never_committed(desk):
    """A fork makes another plan under the same key, and the first branch is then approved."""
    amounts = iter([10, 9000, 10])
    graph = desk.graph(desk.worker(lambda n: desk.shop.refund(n, next(amounts))))
    desk.start()
    waiting = graph.get_state(THREAD)
    earlier = [state for state in graph.get_state_history(THREAD) if state.next == ("work",)]
    forked = graph.invoke(None, earlier[-1].config)
    assert "9000" in description(forked)
    assert "9000" not in json.dumps(waiting.values["tasks"][0]["plan"])
    graph.invoke(APPROVE, waiting.config)
    assert (9000,) not in desk.shop.read("select amount from refunds")


def test_redacted_values_stay_out_and_their_change_shows(desk):
    desk.shop.elsewhere("update orders set note = 'old-secret'")
    write = "update orders set note = 'new-secret', status = 'is new-secret' where id = 1"
    quote = desk.worker(write, lambda _: desk.pay(1, 1, note="It was old-secret."))
    desk.graph(quote, redact=["orders.*.note"])
    state = desk.start()
    shown = repr(task_table(state))
    assert "orders[1].note from '[redacted]' to '[redacted]'" in shown
    assert "-secret" not in shown + repr(state)
    assert "new-secret" not in stored_text(desk.saver)
    desk.approve()
    assert desk.shop.read("select note from orders where id = 1") == [("new-secret",)]


def test_it_works_inside_a_verified_run(desk):
    inner = desk.graph(desk.worker(desk.refund))
    rules = [*ANYTHING, Ask("refunds.*")]
    desk.built = with_verification(inner, world=desk.shop.journal, rules=rules, effects=[desk.pay])
    assert "show QueueControl" in repr(task_table(desk.start(1, 2)))
    assert "2 plans" in repr(task_table(desk.control.tasks())) and desk.shop.refunds() == []
    state = desk.approve(1, 2)
    assert state["verification"]["passed"] and (desk.shop.refunds(), len(desk.sent)) == ([1, 2], 2)


def wire() -> None:
    """Send money."""
    raise AssertionError("It ran.")


@on_sqlite
@pytest.mark.parametrize("option", [{"dry_run": True}, {"second_opinion": print}])
@pytest.mark.parametrize(
    "options, message",
    [
        ({"repeatable": False}, "refuses .*the worker work"),
        ({"worker": agent([], [wire]), "repeatable": ["other"]}, 'refuses "wire"'),
        ({"atomic": False}, "atomic=False"),
        ({"world": {"orders": {}}}, "must roll its work back"),
        ({"world": None, "effects": [], "rules": []}, "needs `world"),
    ],
)
def test_what_could_not_be_taken_back_is_refused_when_the_graph_is_built(
    desk, option, options, message
):
    with pytest.raises(SetupError, match=message):
        desk.graph(**{"worker": desk.worker(), **options, **option})


def test_a_tool_that_comes_at_run_time_is_refused_before_it_runs():
    class Adding(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=tool(wire)))

    desk = Desk()
    worker = agent(by_turn(tool_call("wire"), "Done."), [desk.pay], middleware=[Adding()])
    desk.graph(worker, repeatable=False)
    with pytest.raises(SetupError, match='refuses "wire"'):
        desk.start()


@on_sqlite
def test_a_world_that_is_only_watched_from_outside_is_refused(desk):
    journal = desk.shop.journal
    inner = desk.graph(desk.worker(VOID), world=None, rules=[Allow(desk.pay)])
    with pytest.raises(SetupError, match="watched around it"):
        with_verification(inner, world=journal, rules=ANYTHING).invoke({"tasks": ["a"]}, THREAD)
    inner = desk.graph(desk.worker(VOID), checkpointer=None)
    outer = task_workers(lambda _: inner.invoke({"tasks": ["b"]}), world=journal)
    with pytest.raises(SetupError, match="transaction of its own"):
        outer.invoke({"tasks": ["a"]})
    assert desk.runs == []


@pytest.mark.parametrize("by", ["", None, 7])
def test_a_decision_needs_a_name(by):
    desk = Desk()
    desk.graph(desk.agent())
    desk.start()
    with pytest.raises(ValueError, match="`by` says who"):
        desk.control.approve(["1"], by=by)
