"""A change that no task names does not get past workers that run side by side."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from copilot_tools import (
    Task,
    TaskState,
    VerificationError,
    VerificationState,
    get_current_task,
    task_workers,
    verification_node,
    with_verification,
)
from copilot_tools.verify import Allow, NewRecords
from tests.helpers import chain, found, statuses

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


def test_a_stray_from_before_a_pause_is_raised_once_and_then_kept_in_the_state(world, thread):
    saver = InMemorySaver()
    job = {"tasks": [task("a", other=1), task("b", ask=True)]}
    assert workers(world, checkpointer=saver).invoke(job, thread)["__interrupt__"]
    graph = workers(world, checkpointer=saver)
    with pytest.raises(VerificationError):
        graph.invoke(Command(resume=True), thread)
    assert found(graph.invoke(None, thread)) == STRAY
    assert graph.invoke({"tasks": [task("c")]}, thread)["verification"] is None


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
