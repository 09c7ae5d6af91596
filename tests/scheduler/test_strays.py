"""A change that no task names does not get past workers that run side by side."""

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    QueueControl,
    Task,
    TaskState,
    VerificationError,
    VerificationState,
    get_current_task,
    task_workers,
    verification_node,
    with_verification,
)
from copilot_tools.testing import tool_call
from copilot_tools.verify import Allow, AtMost, NewRecords
from tests.helpers import agent, answers, chain, found, statuses

STRAY = [("side_effect", ("other",))]


@pytest.fixture
def world():
    return {"a": 0, "b": 0, "c": 0, "other": "s3cret", "log": []}


def workers(world, **options):
    def work(state):
        edits = dict(get_current_task(state)["data"])
        if edits.pop("ask", False):
            interrupt("Go on?")
        world["log"] += edits.pop("log", [])
        world.update(edits)

    return task_workers(work, world=world, concurrency=2, **options)


def task(name, depends_on=(), **edits):
    return Task(name, data={name: 1, **edits}, changes={name: 1}, depends_on=depends_on)


def test_a_stray_beside_tasks_that_are_all_done_is_raised_with_the_tasks(world, run):
    with pytest.raises(VerificationError, match="no task names them") as raised:
        run(workers(world), {"tasks": [task("a", other=1), task("b")]})
    assert found(raised.value.report) == STRAY
    assert [record["status"] for record in raised.value.tasks] == ["done", "done"]


def test_so_is_a_done_tasks_change_that_a_later_one_has_overwritten(world):
    with pytest.raises(VerificationError) as raised:
        workers(world).invoke({"tasks": [task("a"), task("b", depends_on=["a"], a=2)]})
    assert found(raised.value.report) == [("wrong", ("a",))]


def test_beside_a_failed_task_it_is_reported_in_the_state_for_one_turn(world, thread):
    graph = workers(world, checkpointer=InMemorySaver())
    state = graph.invoke({"tasks": [task("a", other=1), task("b", b=2)]}, thread)
    assert statuses(state) == {"a": "done", "b": "failed"} and found(state) == STRAY
    assert "other: updated" in state["messages"][-1].text
    assert graph.invoke({"tasks": [task("c")]}, thread)["verification"] is None


def test_what_a_failed_task_left_at_its_own_paths_and_what_a_rule_allows_are_no_strays(world):
    tasks = [
        task("a", a=2),
        Task("Log", data={"log": ["wrong"]}, changes={"log": NewRecords("right")}),
        Task("Tidy", data={"other": 1}, rules=[Allow("other")]),
    ]
    state = workers(world).invoke({"tasks": tasks})
    assert list(statuses(state).values()) == ["failed", "failed", "done"]
    assert "verification" not in state


@pytest.mark.parametrize("way_out", ["put right", "new tasks"])
def test_a_stray_stands_through_a_pause_and_a_resume(world, thread, way_out):
    saver = InMemorySaver()
    job = {"tasks": [task("a", other=1), task("b", ask=True)]}
    assert workers(world, checkpointer=saver).invoke(job, thread)["__interrupt__"]
    graph = workers(world, checkpointer=saver)
    for resume in (Command(resume=True), None):
        with pytest.raises(VerificationError):
            graph.invoke(resume, thread)
    world["other"] = "s3cret" if way_out == "put right" else 1
    state = graph.invoke(None if way_out == "put right" else {"tasks": [task("c")]}, thread)
    assert set(statuses(state).values()) == {"done"} and not state.get("verification")


def test_a_retry_of_a_failed_task_does_not_clear_it(world, thread):
    verdicts = iter([True, False, True])
    graph = workers(world, checkpointer=InMemorySaver(), check=lambda _: next(verdicts))
    graph.invoke({"tasks": [task("a", other=1), task("b", depends_on=["a"])]}, thread)
    control = QueueControl(graph, thread)
    control.retry([record["id"] for record in control.tasks() if record["status"] == "failed"])
    with pytest.raises(VerificationError, match="other"):
        graph.invoke(None, thread)


def test_a_task_with_rules_answers_for_its_own_changes_and_excuses_no_others(world):
    alone = Task("Tidy", data={"a": 5, "c": 1}, rules=[AtMost(2, "*")], depends_on=["a"])
    state = workers(world).invoke({"tasks": [task("a"), alone, task("b", depends_on=["Tidy"])]})
    assert set(statuses(state).values()) == {"done"}
    alone = Task("Tidy", data={}, rules=[Allow("other")], depends_on=["a"])
    with pytest.raises(VerificationError, match="other"):
        workers(world).invoke({"tasks": [task("a", other=1), alone]})


def test_a_record_that_one_task_makes_and_the_next_edits_is_no_stray():
    rows = {}
    work = lambda state: rows.update({7: {"status": state["current_task"]}})  # noqa: E731
    tasks = [
        Task("new", changes=NewRecords({"status": "new"})),
        Task("sent", changes={7: {"status": "sent"}}, depends_on=["new"]),
    ]
    state = task_workers(work, world=rows, concurrency=2).invoke({"tasks": tasks})
    assert statuses(state) == {"new": "done", "sent": "done"}


def test_raised_inside_a_tool_it_tells_the_model_no_value(world):
    def delegate() -> None:
        """Have the workers do it."""
        workers(world).invoke({"tasks": [task("a", other=1)]})

    middleware = [ToolRetryMiddleware(max_retries=0)]
    outer = agent([tool_call("delegate"), "It failed."], [delegate], middleware=middleware)
    (answer,) = answers(outer.invoke({"messages": "Go."}))
    assert "other: updated" in answer.text and "s3cret" not in answer.text


class Verified(TaskState, VerificationState): ...


@pytest.mark.parametrize("shape", ["wrapper", "node"])
def test_a_verification_of_the_same_world_reports_it_instead(world, shape):
    def verified(watched):
        verify = verification_node(world=watched)
        if shape == "node":
            return chain(Verified, verify.start, workers(world), verify)
        return with_verification(workers(world), world=watched)

    assert found(verified(world).invoke({"tasks": [task("a", other=1)]})) == STRAY
    with pytest.raises(VerificationError):
        verified({"another": "world"}).invoke({"tasks": [task("b", other=2)]})
