"""No pass covers less than it seems to: after a crash, with no start, or from a cache."""

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph.types import CachePolicy, interrupt
from typing_extensions import TypedDict

from copilot_tools import (
    Report,
    Task,
    TaskState,
    VerificationError,
    VerificationState,
    task_workers,
    verification_node,
    with_verification,
)
from copilot_tools.verify import Forbid, NewRecords
from tests.helpers import chain, found, statuses

REFUND = {"refunds": NewRecords("A17")}


class Job(TypedDict, total=False):
    order: str
    fate: str
    note: str


class VerifiedJob(Job, VerificationState): ...


@pytest.fixture(params=["wrapper", "node"])
def verified(request):
    def build(*nodes, **options):
        saver = InMemorySaver()
        if request.param == "wrapper":
            return with_verification(chain(Job, *nodes, checkpointer=saver), **options)
        verify = verification_node(**options)
        return chain(VerifiedJob, verify.start, *nodes, verify, checkpointer=saver)

    return build


def desk(verified, **options):
    world = {"refunds": []}

    def refund(state):
        world["refunds"] += [state["order"]] if state["order"] else []

    def end(state):
        if state["fate"] == "crash":
            raise ConnectionError
        if state["fate"] == "pause":
            interrupt("Go on?")

    return verified(refund, end, world=world, **{"changes": REFUND, **options})


def turn(graph, thread, order, fate="", **options):
    try:
        return graph.invoke({"order": order, "fate": fate}, thread, **options)
    except ConnectionError:
        return None


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("fate", ["crash", "pause"])
@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [("B02", "A17", False), ("A17", "A17", False), ("A17", "", True), ("", "A17", True)],
)
def test_the_turn_after_a_broken_one_answers_for_both(
    verified, thread, durability, fate, first, second, passes
):
    graph = desk(verified)
    turn(graph, thread, first, fate, durability=durability)
    turn(graph, thread, "", "crash", durability=durability)
    assert turn(graph, thread, second)["verification"]["passed"] is passes
    report = turn(graph, thread, "A17")["verification"]
    assert report["passed"] and report["warnings"] == []


def test_a_turn_with_another_goal_fails_once_and_names_what_was_never_verified(verified, thread):
    graph = desk(verified, changes=lambda state: {"refunds": NewRecords(state["order"])})
    turn(graph, thread, "B02", "crash")
    report = Report.from_dict(turn(graph, thread, "A17")["verification"])
    assert found(report) == [("wrong", ("<unverified>",))] and "refunds[0]" in str(report)
    assert turn(graph, thread, "C03")["verification"]["passed"]


@pytest.mark.parametrize("on_failure", ["raise", "interrupt"])
def test_a_turn_whose_failure_was_reported_is_not_held_against_the_next(
    verified, thread, on_failure
):
    graph = desk(verified, on_failure=on_failure)
    if on_failure == "raise":
        with pytest.raises(VerificationError):
            turn(graph, thread, "B02")
    else:
        assert turn(graph, thread, "B02")["__interrupt__"]
    assert turn(graph, thread, "A17")["verification"]["passed"]


def test_on_graph_state_new_input_is_no_change_of_the_broken_turn(verified, thread, request):
    def write(state):
        return {"note": "stray"} if state["order"] == "B02" else {}

    def end(state):
        if state["fate"]:
            raise ConnectionError

    graph = verified(write, end, changes={})
    turn(graph, thread, "A17", "crash")
    assert turn(graph, thread, "C03")["verification"]["passed"]
    turn(graph, thread, "B02", "crash")
    state = turn(graph, thread, "C03")
    # LangGraph drops what a subgraph had written, so under the wrapper there is no note.
    assert state["verification"]["passed"] == ("note" not in state)


@pytest.mark.parametrize("options", [{"rules": [Forbid("a")]}, {"world": "."}])
def test_with_no_start_nothing_passes_that_needs_one(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="start of this run was not recorded"):
        verification_node(expected={}, **options)({})


def cached(state, *nodes):
    builder = StateGraph(state).set_node_defaults(cache_policy=CachePolicy())
    builder.add_sequence([(f"n{number}", node) for number, node in enumerate(nodes)])
    return builder.set_entry_point("n0").compile(cache=InMemoryCache())


@pytest.mark.parametrize("shape", ["node", "subgraph", "wrapper"])
def test_a_cache_does_not_replay_a_verdict(shape, run):
    orders = {"A17": "paid"}
    stock = ["refunded"]
    options = {"world": orders, "changes": {"A17": "refunded"}}

    def refund(state):
        orders["A17"] = stock.pop() if stock else "paid"

    verify = verification_node(**options)
    nodes = {
        "node": [verify.start, refund, verify],
        "subgraph": [chain(VerifiedJob, verify.start, refund, verify)],
        "wrapper": [with_verification(chain(Job, refund), **options)],
    }
    graph = cached(VerifiedJob, *nodes[shape])
    assert run(graph, {"order": "A17"})["verification"]["passed"]
    orders["A17"] = "paid"
    assert not run(graph, {"order": "A17"})["verification"]["passed"]


def test_a_cache_does_not_replay_done_tasks():
    orders = {"A17": "refunded"}
    graph = cached(TaskState, task_workers(lambda _: None, world=orders))
    job = {"messages": [], "tasks": [Task("Refund", changes={"A17": "refunded"})]}
    assert statuses(graph.invoke(job)) == {"Refund": "done"}
    orders["A17"] = "paid"
    assert statuses(graph.invoke(job)) == {"Refund": "failed"}


class VerifiedQueue(TaskState, VerificationState): ...


def test_a_task_that_failed_in_a_broken_turn_fails_the_next_report(thread):
    orders = {"A17": "paid"}
    outage = [ConnectionError()]

    def end(state):
        if outage:
            raise outage.pop()

    verify = verification_node(world=orders)
    workers = task_workers(lambda _: None, world=orders)
    graph = chain(VerifiedQueue, verify.start, workers, end, verify, checkpointer=InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke({"tasks": [Task("Refund", changes={"A17": "refunded"})]}, thread)
    assert ("missing", ("failed_tasks", "Refund")) in found(graph.invoke({"messages": "?"}, thread))
