"""A task's rows and its calls of effects stand or fall together."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from sqlalchemy.exc import SQLAlchemyError

from copilot_tools import QueueControl, Refused, Task, get_current_task, task_workers
from copilot_tools import with_verification as verified
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, Ask, Forbid
from tests.attempts.effects.hosts import THREAD, Job, Killed, Outside, calls, on_each_host, pay
from tests.helpers import statuses
from tests.journal.shop import on_sqlite, refund_task

RECEIPT = "update orders set note = 'receipt' where id = 4"


@pytest.fixture
def outside():
    return Outside()


def paying_task(order, **options):
    task = refund_task(order, id=str(order), **options)
    task["changes"] |= calls(pay=[{"customer": order, "cents": 10}], mail=[{"to": "ann"}])
    return task


def desk(shop, outside, **options):
    def worker(state):
        order = get_current_task()["data"]
        shop.refund(order)
        if order == 3:
            raise RuntimeError("No.")
        if "<effects>" in get_current_task()["changes"]:
            outside.pay(order, 10)
            outside.mail("ann")

    options = {"world": shop.journal, "effects": outside.effects, "repeatable": True} | options
    return task_workers(worker, **options)


def job_of(host, shop, outside, script, **options):
    def refund(order: int) -> str:
        """Refund an order."""
        shop.refund(order)
        return "Refunded."

    rules = [Allow("orders"), Allow("refunds"), Forbid("orders.4"), *options.pop("rules")]
    options |= {"world": shop.journal, "rules": rules, "repeatable": True}
    if host == "wrapper":
        options["on_failure"] = "undo"
    script = [tool_call("refund", order=1), *script]
    return Job(
        host, script, outside.effects, [refund, outside.pay], saver=InMemorySaver(), **options
    )


@on_each_host
def test_an_effects_own_receipt_is_not_judged(host, shop, outside):
    outside.troubles["pay"] = [lambda: shop.write(RECEIPT)]
    assert job_of(host, shop, outside, [pay(), "Done."], rules=[Allow(outside.pay)]).start().is_done
    assert shop.read("select id from orders where note = 'receipt'") == [(4,)]


@on_sqlite
@on_each_host
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_rows_follow_a_persons_decision_on_the_call(host, shop, outside, decision):
    job = job_of(host, shop, outside, [pay(), "Done."], rules=[Ask(outside.pay)]).start()
    job.resume({"decisions": [{"type": decision}]})
    assert job.is_done == bool(outside.sent) == bool(shop.refunds()) == (decision == "approve")


@on_each_host
def test_rows_stay_through_a_kill_while_sending(host, shop, outside):
    outside.troubles["pay"] = [Killed()]
    job = job_of(host, shop, outside, [pay(), "Done."], rules=[Allow(outside.pay)])
    with pytest.raises(Killed):
        job.start()
    assert job.resume().is_done
    assert shop.refunds() == [1] and len(set(outside.keys)) == 1


def test_a_failed_call_leaves_the_rows_and_a_retry_sends_only_what_is_left(shop, outside):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    workers = desk(shop, outside, checkpointer=InMemorySaver())
    assert statuses(workers.invoke({"tasks": [paying_task(1)]}, THREAD)) == {"Refund 1": "failed"}
    assert shop.refunds() == [1]
    QueueControl(workers, THREAD).retry(["1"])
    assert statuses(workers.invoke(None, THREAD)) == {"Refund 1": "done"}
    assert shop.refunds() == [1] and outside.sent == [("pay", 1, 10), ("mail", "ann")]


@pytest.mark.parametrize("dies_in", ["pay", "mail"])
def test_with_no_checkpointer_the_same_job_sends_what_is_left(shop, outside, dies_in):
    outside.troubles[dies_in] = [Killed()]
    with pytest.raises(Killed):
        desk(shop, outside).invoke({"tasks": [paying_task(1)]})
    (task,) = desk(shop, outside).invoke({"tasks": [paying_task(1)]})["tasks"]
    assert task["status"] == ("done" if dies_in == "pay" else "failed")
    assert shop.refunds() == [1] and outside.sent.count(("mail", "ann")) == 1
    assert len(set(outside.keys)) == 2


def test_cancelling_a_half_sent_task_leaves_its_rows(shop, outside):
    outside.troubles["mail"] = [Killed()]
    workers = desk(shop, outside, checkpointer=InMemorySaver())
    with pytest.raises(Killed):
        workers.invoke({"tasks": [paying_task(1)]}, THREAD)
    QueueControl(workers, THREAD).cancel(["1"])
    (task,) = workers.invoke(None, THREAD)["tasks"]
    assert [call["status"] for call in task["effects"]] == ["sent", "unknown"]
    assert shop.refunds() == [1]


def test_undoing_a_run_spares_what_sent_calls_rest_on(shop, outside):
    tasks = [refund_task(4, id="4"), paying_task(1, depends_on=["4"]), *map(refund_task, [2, 3])]
    graph = verified(desk(shop, outside), world=shop.journal, on_failure="undo")
    state = graph.invoke({"tasks": tasks})
    assert list(statuses(state).values()) == ["done", "done", "failed", "failed"]
    assert shop.refunds() == [1, 4]
    assert '"Refund 1", "Refund 4"' in str(state["verification"]["warnings"])


@on_sqlite
def test_so_does_undoing_a_run_that_raised(shop, outside):
    workers = desk(shop, outside, stop_on=(RuntimeError,))
    with pytest.raises(RuntimeError):
        verified(workers, world=shop.journal, on_failure="undo").invoke(
            {"tasks": [paying_task(1), refund_task(2), refund_task(3)]}
        )
    assert shop.refunds() == [1]


@on_sqlite
def test_nothing_is_undone_where_a_senders_rows_cannot_be_told_apart(shop, outside):
    def worker(state):
        shop.refund(1)
        outside.mail("ann")

    workers = task_workers(worker, effects=outside.effects)
    graph = verified(workers, world=shop.journal, on_failure="undo")
    report = graph.invoke({"tasks": [Task("Refund")]})["verification"]
    assert not report["passed"] and not report["undone"] and shop.refunds() == [1]


def test_a_persons_undo_names_the_calls_that_stay_and_stops_the_rest(shop, outside):
    outside.troubles["mail"] = [ConnectionRefusedError()] * 5
    workers = desk(shop, outside, checkpointer=InMemorySaver())
    (task,) = workers.invoke({"tasks": [paying_task(1)]}, THREAD)["tasks"]
    with pytest.warns(UserWarning, match='or may have: "pay"\\.'):
        shop.journal.undo(task["idempotency_key"])
    QueueControl(workers, THREAD).retry(["1"])
    assert statuses(workers.invoke(None, THREAD)) == {"Refund 1": "failed"}
    assert shop.refunds() == [] and outside.sent == [("pay", 1, 10)]


@on_sqlite
def test_one_refused_catches_both_kinds(shop):
    with pytest.raises(Refused) as caught, shop.journal.scope("a", rules=[Forbid("orders")]):
        shop.refund(1)
    assert isinstance(caught.value, SQLAlchemyError)


@on_sqlite
def test_a_verified_run_sends_nothing_after_a_person_has_rejected_its_rows(shop, outside):
    rules = [Ask("refunds"), Allow(outside.pay)]
    job = job_of("wrapper", shop, outside, [pay(), "Done."], rules=rules).start()
    assert not job.resume({"decisions": [{"type": "reject"}]}).is_done and not outside.sent
