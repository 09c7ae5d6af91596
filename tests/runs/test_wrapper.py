import asyncio
import json
import operator
import random
import threading
from dataclasses import dataclass, field
from typing import Annotated, Any

import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import RemoveMessage
from langgraph.channels import EphemeralValue, Topic
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from copilot_tools import (
    TaskListState,
    TaskState,
    VerificationError,
    VerificationState,
    task_management_tool,
    verification_node,
    with_verification,
)
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from copilot_tools.verify import Where
from graphs.refund_desk import CHANGES, JOB, RUNS, build_agent, build_graph, new_orders, scripted
from tests.helpers import DONE, NEXT, agent, chain, found, lists, refund_tool

A, B, C = RUNS.values()


class Count(TypedDict):
    n: int


def step(state):
    return {"n": state["n"] + 1}


@pytest.mark.parametrize(
    ("work", "differences"),
    [
        (A, []),
        (A + B, []),
        (B, [("missing", ("A17", "status"))]),
        (C, [("side_effect", ("B02", "status"))]),
    ],
)
def test_the_reference_example(run, work, differences):
    final = run(build_graph(scripted(work), new_orders()), JOB)
    report = final["verification"]
    assert found(final) == differences and report["passed"] is (not differences)
    assert report["said"] == "Order A17 is refunded." and json.loads(json.dumps(report)) == report
    assert "verification_start" not in final


@pytest.mark.parametrize("layout", [TaskState, TaskListState])
def test_with_a_world_every_task_must_be_done(run, layout):
    job = {"messages": "Go.", "tasks" if layout is TaskState else "tasks_to_process": list("abc")}
    script = [NEXT, task_call("mark_failed"), NEXT, "All done!"]
    assert found(run(with_verification(agent(script, state=layout), world={}), job)) == [
        ("missing", ("current_task", "b")),
        ("missing", ("tasks_to_process", "c")),
        ("missing", ("failed_tasks", "a")),
    ]
    lenient = with_verification(
        agent(script, state=layout), world={}, ignore={"*task*": "best effort"}
    )
    assert run(lenient, job)["verification"]["passed"]


@pytest.mark.parametrize("layout", [TaskState, TaskListState])
@pytest.mark.parametrize(
    "goal",
    [
        {},
        {"expected": lists(done="ab")},
        {"expected": {"done_tasks": ["a", "b"]}},
        {"changes": {"tasks_to_process": [], "done_tasks": ["a", "b"]}},
    ],
)
def test_on_graph_state_the_queue_is_its_lists(layout, goal):
    job = {"messages": "Go.", "tasks" if layout is TaskState else "tasks_to_process": ["a", "b"]}
    full, early = (
        with_verification(agent([[NEXT, DONE]] * n + ["Done."], state=layout), **goal).invoke(job)
        for n in (2, 1)
    )
    assert found(full) == [] and full["verification"]["warnings"] == []
    assert {kind for kind, _ in found(early)} == {"missing"}
    assert [rule["pattern"] for rule in full["verification"]["ignored"]] == [
        "messages",
        "verification",
    ]


@pytest.mark.parametrize(("changes", "warned"), [({"A17": "refunded"}, True), ({}, False)])
def test_a_task_does_not_hide_that_the_expected_changes_were_there_already(changes, warned):
    graph = with_verification(agent([NEXT, DONE, "."]), world={"A17": "refunded"}, changes=changes)
    report = graph.invoke({"messages": "Go.", "tasks": ["Refund B02"]})["verification"]
    assert ("did nothing" in str(report["warnings"])) is warned


def test_a_tasks_key_of_the_users_own_is_ordinary_state():
    class State(TypedDict):
        tasks: list[str]

    graph = with_verification(chain(State, lambda _: {"tasks": ["x"]}), changes={})
    assert found(graph.invoke({"tasks": []})) == [("side_effect", ("tasks", 0))]


def test_reducers_are_not_applied_twice(run, thread):
    class State(MessagesState):
        log: Annotated[list, operator.add]
        wrapped: Annotated[list, lambda old, new: [*old, new]]
        total: Annotated[int | None, lambda old, new: old + new]
        loose: Annotated[Any, operator.add]

    def node(state):
        removal = RemoveMessage(id=state["messages"][0].id)
        return {
            "log": ["n"],
            "wrapped": 1,
            "total": 1,
            "loose": 2,
            "messages": [removal, ("ai", "a")],
        }

    def two_turns(graph):
        for _ in range(2):
            final = run(graph, {"messages": ["x", "y"], "log": ["in"], "total": 5}, thread)
        final.pop("verification", None)
        return final | {"messages": [message.text for message in final["messages"]]}

    bare, wrapped = (chain(State, node, checkpointer=InMemorySaver()) for _ in "12")
    assert two_turns(with_verification(wrapped)) == two_turns(bare)


def test_a_change_outside_the_output_schema_is_seen_but_not_returned(run):
    class State(Count):
        hidden: int

    builder = StateGraph(State, input_schema=Count, output_schema=Count)
    builder.add_node("n", lambda _: {"n": 1, "hidden": 1}).add_edge(START, "n")
    final = run(with_verification(builder.compile(), changes={"n": 1}), {"n": 0})
    assert found(final) == [("side_effect", ("hidden",))] and set(final) == {"n", "verification"}


def test_a_change_made_in_place_is_seen():
    class State(TypedDict):
        orders: dict

    graph = with_verification(chain(State, lambda state: state["orders"].update(A=2)))
    assert found(graph.invoke({"orders": {"A": 1}})) == [("side_effect", ("orders", "A"))]


def test_private_middleware_state_lasts_between_turns(thread):
    limit = ModelCallLimitMiddleware(thread_limit=1)
    graph = with_verification(agent(["a", "b"], middleware=[limit], checkpointer=InMemorySaver()))
    assert graph.invoke({"messages": "1"}, thread)["verification"]["passed"]
    assert "limit" in graph.invoke({"messages": "2"}, thread)["messages"][-1].text


def test_store_context_name_and_structured_response_carry_over(run):
    def node(_, runtime: Runtime):
        return {"n": runtime.store.get(("s",), "k").value["n"] + runtime.context["n"]}

    store = InMemoryStore()
    store.put(("s",), "k", {"n": 1})
    graph = with_verification(chain(Count, node, store=store, name="mine"), changes={"n": 3})
    assert run(graph, {"n": 0}, context={"n": 2})["verification"]["passed"] and graph.name == "mine"
    graph = with_verification(agent([tool_call("Count", n=4)], response_format=ToolStrategy(Count)))
    final = run(graph, {"messages": "Go."})
    assert final["structured_response"] == {"n": 4} and final["verification"]["passed"]


def test_it_runs_after_every_send_has_finished(run):
    class State(TypedDict):
        log: Annotated[list, operator.add]

    builder = StateGraph(State).add_sequence([(n, lambda _, n=n: {"log": [n]}) for n in "ab"])
    builder.add_conditional_edges(START, lambda _: [Send("a", {})] * 2)
    graph = with_verification(builder.compile(), changes={"log": ["a", "a", "b"]})
    assert run(graph, {"log": []})["verification"]["passed"]


def test_inner_events_stream_with_subgraphs():
    graph = build_graph(scripted(A), new_orders())
    events = graph.stream(JOB, stream_mode="custom", subgraphs=True)
    assert [event["event"] for _, event in events] == ["started", "done"]


class Model(BaseModel):
    n: int = 0
    tags: list[str] = []


@dataclass
class Data:
    n: int = 0
    tags: list[str] = field(default_factory=list)


@pytest.mark.parametrize("schema", [Model, Data])
def test_defaults_are_part_of_the_start(run, schema):
    graph = chain(schema, lambda state: {"n": state.n + 1, "tags": []})
    for goal in ({"changes": {"n": 2}}, {"expected": {"n": 2}}, {"expected": schema(n=2)}):
        assert found(run(with_verification(graph, **goal), schema(n=1))) == []
    assert found(run(with_verification(graph), {"n": 1})) == [("side_effect", ("n",))]


def test_each_turn_starts_afresh_and_can_compute_its_expectation(run, thread):
    inner = chain(Count, step, checkpointer=InMemorySaver())
    for goal in (lambda s: {"n": s["n"] + 1}, lambda s: {"n": Where(lambda n: n == s["n"] + 1)}):
        graph = with_verification(inner, expected=goal)
        assert run(graph, {"n": 0}, thread)["verification"]["passed"]
        second = run(graph, {}, thread)
        assert second["n"] == 2 and second["verification"]["passed"]


def test_an_expectation_is_computed_before_the_world_changes():
    world = {"n": 1}
    graph = chain(Count, lambda _: world.update(n=2))
    graph = with_verification(graph, world=world, changes=lambda _: {"n": world["n"] + 1})
    assert graph.invoke({"n": 0})["verification"]["passed"]


def test_a_resume_compares_with_the_true_start_which_is_stored_once(tmp_path, thread):
    chance = random.Random(0)
    world = {"big": chance.randbytes(100_000).hex(), "stray": 0}

    def build(saver):
        nodes = [lambda _: world.update(stray=1), *[step] * 20, lambda _: {"n": interrupt("?")}]
        return with_verification(chain(Count, *nodes, checkpointer=saver), world=world)

    with SqliteSaver.from_conn_string(str(tmp_path / "c.db")) as saver:
        build(saver).invoke({"n": 0}, thread)
        assert build(saver).get_state(thread, subgraphs=True).tasks[0].state.values["n"] == 20
    with SqliteSaver.from_conn_string(str(tmp_path / "c.db")) as saver:
        assert found(build(saver).invoke(Command(resume=1), thread)) == [
            ("side_effect", ("stray",))
        ]
        large = "select count(*) from {} where length({}) > 50000"
        counts = [large.format(*at) for at in [("checkpoints", "checkpoint"), ("writes", "value")]]
        assert sum(saver.conn.execute(query).fetchone()[0] for query in counts) == 1


def test_on_failure_raise(run):
    graph = with_verification(chain(Count, step), on_failure="raise", redact=["n"])
    with pytest.raises(VerificationError, match="redacted"):
        run(graph, {"n": 0})


@pytest.mark.parametrize("mended", [False, True])
def test_on_failure_interrupt_checks_again_and_takes_no_ones_word(run, thread, mended):
    world = {"n": 0}
    inner = chain(Count, step, checkpointer=InMemorySaver())
    graph = with_verification(inner, world=world, changes={"n": 1}, on_failure="interrupt")
    assert "still 0" in run(graph, {"n": 0}, thread)["__interrupt__"][0].value["text"]
    world["n"] = int(mended)
    final = run(graph, Command(resume="fine by me"), thread)
    assert final["verification"]["passed"] is mended and final["n"] == 1
    assert final["verification"].get("answer") == (None if mended else "fine by me")


def test_on_failure_repair(run):
    for script, passed, repairs in [(["Done.", A, "Now."], True, 1), (["Done."] * 3, False, 2)]:
        orders = new_orders()
        inner = agent(script, [task_management_tool, refund_tool(orders)])
        graph = with_verification(inner, world=orders, changes=CHANGES, on_failure="repair")
        final = run(graph, {"messages": "Refund A17."})
        assert "A17.status" in final["messages"][2].text
        assert (final["verification"]["passed"], final["verification"]["repairs"]) == (
            passed,
            repairs,
        )


def test_a_check_that_breaks_leaves_no_pass_behind(thread):
    inner = chain(Count, step, checkpointer=InMemorySaver())
    graph = with_verification(inner, world={})
    assert graph.invoke({"n": 0}, thread)["verification"]["passed"]
    outcomes = iter([1, 0])
    graph = with_verification(inner, world=lambda: {"n": 1 / next(outcomes)})
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"n": 0}, thread)
    assert graph.get_state(thread).values["verification"] is None


def test_the_node_in_a_graph_of_ones_own(run):
    class State(Count, VerificationState):
        pass

    verify = verification_node(changes={"n": 2})
    assert found(run(chain(State, verify.start, step, verify), {"n": 0})) == [("wrong", ("n",))]
    with pytest.raises(ValueError, match="start of this run was not recorded"):
        run(chain(State, step, verify), {"n": 0})
    alone = chain(State, step, verification_node(expected={"n": 1}))
    assert [run(alone, {"n": n})["verification"]["passed"] for n in (0, 1)] == [True, False]


def test_a_developers_mistakes_raise_early():
    graph = build_agent(ScriptedModel(script=[]), {})
    for target, options, message in [
        (graph, {"on_failure": "retry"}, "on_failure"),
        (graph, {"expected": {}, "changes": {}}, "not both"),
        (graph, {"ignore": {"a": ""}}, "reason"),
        (chain(Count, step), {"on_failure": "repair"}, "messages"),
        (with_verification(graph), {}, "verified already"),
        (chain(TypedDict("Own", {"verification": str}), step), {}, "of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            with_verification(target, **options)


def test_a_rule_for_the_world_does_not_excuse_a_task():
    graph = with_verification(chain(TaskState, lambda _: {}), world={}, ignore={"**.*_at": "clock"})
    assert not graph.invoke({"tasks": ["Backfill shipped_at"]})["verification"]["passed"]


def test_topics_and_ephemeral_input_behave_as_they_do_unwrapped(run):
    class State(TypedDict):
        seen: Annotated[list, Topic(str, accumulate=True)]
        once: Annotated[str, EphemeralValue]

    inner = chain(State, lambda state: {"seen": state["once"]})
    final = run(with_verification(inner, changes={"seen": ["a", "b"]}), {"seen": "a", "once": "b"})
    assert final["seen"] == ["a", "b"] and final["verification"]["passed"]


def test_a_batch_on_one_world_runs_one_input_at_a_time():
    for way in (lambda g, inputs: g.batch(inputs), lambda g, inputs: asyncio.run(g.abatch(inputs))):
        world, idle_began = {"n": 0}, threading.Event()

        def work(state, world=world, idle_began=idle_began):
            if state["n"]:
                world["n"] = 1
                idle_began.set()
            else:
                idle_began.wait(0.2)

        graph = with_verification(chain(Count, work), world=world, changes={"n": 1})
        assert [s["verification"]["passed"] for s in way(graph, [{"n": 0}, {"n": 1}])] == [
            False,
            True,
        ]


@pytest.mark.parametrize("hint", [dict, dict[str, Any] | None, Any])
def test_a_verification_key_of_the_users_own_is_never_replaced(hint):
    with pytest.raises(ValueError, match="of its own"):
        with_verification(chain(TypedDict("Own", {"verification": hint}), step))
