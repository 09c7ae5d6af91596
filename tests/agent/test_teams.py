from typing import Annotated

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_swarm

from copilot_tools import (
    TaskListState,
    TaskState,
    add_tasks,
    make_handoff_tool,
    task_lists,
    task_management_tool,
    task_table,
    with_verification,
)
from copilot_tools.testing import ScriptedModel, tool_call
from tests.helpers import (
    DONE,
    NEXT,
    add,
    agent,
    answers,
    assert_every_call_answered,
    by_turn,
    chain,
    found,
    lists,
)

GO = {"messages": "Go."}
TO_BOB = tool_call("transfer_to_bob")


def named(name, call):
    """Scripted models count their call ids from one, so agents in a team need their own."""
    return {**call, "id": name}


def side_by_side(*nodes):
    builder = StateGraph(TaskState)
    for index, node in enumerate(nodes):
        builder.add_node(f"n{index}", node).add_edge(START, f"n{index}")
    return builder.compile()


def test_the_queue_survives_subgraphs_in_sequence(run):
    graph = chain(TaskState, agent([add("b"), NEXT, "end"]), agent([[DONE, NEXT], "end"]))
    assert task_lists(run(graph, {**GO, "tasks": ["a"]})) == lists(current="b", done=["a"])


def test_parallel_subgraphs_that_add_the_same_title_lose_nothing(run):
    helper = chain(TaskState, lambda state: add_tasks(state, ["x"]))
    graph = side_by_side(agent([add("x"), "end"]), agent([add("x"), "end"]), helper, helper)
    assert task_lists(run(graph, {**GO, "tasks": ["a"]})) == lists("axxxx")


def test_a_double_claim_is_reported_even_from_identical_branches(run):
    script = by_turn([named("1", NEXT), named("2", DONE)], "end")
    builder = StateGraph(TaskState).add_node("worker", agent(script))
    builder.add_conditional_edges(START, lambda state: [Send("worker", state)] * 2)
    final = run(with_verification(builder.compile(), world={}), {**GO, "tasks": ["a"]})
    assert task_lists(final) == lists(done=["a"])
    assert found(final) == [("side_effect", ("double_claimed", "a"))]
    assert "claimed twice" in str(task_table(final))


@pytest.mark.parametrize("layout", [TaskState, TaskListState])
def test_swarm(run, thread, layout):
    class State(layout):
        active_agent: str | None

    tools = [task_management_tool, make_handoff_tool("bob")]
    alice = agent([[add("a", "b"), NEXT, TO_BOB], TO_BOB], tools, layout, name="alice")
    script = [named("x", DONE), "end", named("y", NEXT), "end"]
    bob = agent(script, state=layout, name="bob")
    swarm = create_swarm([alice, bob], default_active_agent="alice", state_schema=State)
    graph = swarm.compile(checkpointer=InMemorySaver())
    final = run(graph, GO, thread)
    refused = answers(final)[2]
    assert refused.status == "error" and "alone" in refused.text
    assert task_lists(final) == lists(["b"], done=["a"])
    assert_every_call_answered(final["messages"])
    assert task_lists(run(graph, GO, thread)) == lists(current="b", done=["a"])


def test_a_verified_agent_can_still_hand_off(run):
    class State(TaskState):
        active_agent: str | None
        verification: dict

    alice = agent([add("a"), TO_BOB], [task_management_tool, make_handoff_tool("bob")])
    builder = StateGraph(State).add_node("alice", with_verification(alice, world={}))
    builder.add_node("bob", agent([[NEXT, DONE], "end"])).add_edge(START, "alice")
    final = run(builder.compile(), GO | {"verification": {"passed": True}})
    assert task_lists(final) == lists(done=["a"])
    assert found(final) == [("missing", ("tasks_to_process", "a"))]  # as it stood at the handoff


@pytest.mark.filterwarnings("ignore:create_react_agent")
@pytest.mark.parametrize("our_handoff", [True, False])
def test_supervisor(run, our_handoff):
    bob = agent([[named("x", NEXT), named("y", DONE)], "end"], name="bob")
    first = [add("a", "b"), TO_BOB] if our_handoff else add("a", "b")
    graph = create_supervisor(
        [bob],
        model=ScriptedModel(script=[first, TO_BOB, NEXT, "end"]),
        tools=[task_management_tool] + [make_handoff_tool("bob")] * our_handoff,
        state_schema=TaskState,
    ).compile()
    final = run(graph, GO)
    assert task_lists(final) == lists(current="b", done=["a"])
    assert_every_call_answered(final["messages"])


def test_branches_of_one_fan_out_that_add_the_same_title_lose_nothing(run):
    class State(TaskState):
        customer: Annotated[dict, lambda _, new: new]

    reminder = chain(State, lambda state: add_tasks(state, ["Remind"]))
    builder = StateGraph(State).add_node("sub", reminder)
    builder.add_conditional_edges(
        START, lambda _: [Send("sub", {"customer": {"id": n}}) for n in "abc"]
    )
    assert task_lists(run(builder.compile(), GO)) == lists(["Remind"] * 3)


def test_a_queue_that_an_outer_state_drops_does_not_go_unnoticed(run):
    with pytest.raises(ValueError, match="did not reach this agent"):
        run(chain(MessagesState, agent([add("a"), "end"]), agent([NEXT, "end"])), GO)
    planner = with_verification(agent([add("a"), "end"], state=None), world={})
    assert found(run(planner, GO)) == [("missing", ("tasks_to_process", "<1 task>"))]
    private = chain(MessagesState, agent([[add("a"), NEXT, DONE], "end"]), agent([NEXT, "end"]))
    assert run(with_verification(private, world={}), GO)["verification"]["passed"]
