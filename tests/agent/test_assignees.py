"""Tasks that are for one member of a team."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_swarm import create_handoff_tool, create_swarm

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskState,
    make_task_tool,
    planning_tool,
    task_lists,
    task_management_tool,
    task_workers,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import task_call, tool_call
from tests.helpers import DONE, NEXT, add, agent, answers, chain, lists, statuses

TASKS = [Task("restock", assignee="stock"), Task("refund", assignee="billing")]
JOB = {"messages": "Go.", "tasks": TASKS}


def member(name, script, *tools, **options):
    return agent(script, tools, None, name=name, middleware=[TaskQueueMiddleware(**options)])


@pytest.mark.parametrize("by", ["name", "assignee"])
def test_an_agent_takes_only_its_own_tasks(by):
    script = [task_call("get_next", task="restock"), NEXT, DONE, NEXT, "end"]
    tool = make_task_tool(assignee="billing") if by == "assignee" else task_management_tool
    final = agent(script, [tool], name="billing" if by == "name" else "other").invoke(JOB)
    assert task_lists(final) == lists(["restock"], done=["refund"])
    assert "is for stock" in answers(final)[0].text and "for stock" in answers(final)[-1].text


def test_an_agent_with_no_name_takes_no_assigned_task():
    assert task_lists(agent([NEXT, "end"]).invoke(JOB)) == lists(["restock", "refund"])


def test_an_agent_is_not_sent_back_for_the_task_of_another(run):
    billing = member("billing", [DONE, "Refunded."])
    assert "For stock (1)" in run(billing, JOB)["messages"][-1].text
    team = chain(
        TaskState, member("billing", [DONE, "."]), member("x", [DONE, "."], assignee="stock")
    )
    assert task_lists(run(team, JOB)) == lists(done=["refund", "restock"])


def test_each_task_goes_to_the_worker_that_it_names(run):
    workers = {name: lambda _, name=name: name for name in ("stock", "billing")}
    final = run(task_workers(workers, concurrency=2), JOB)
    assert [task["result"] for task in final["tasks"]] == ["stock", "billing"]


@pytest.mark.parametrize(
    ("task", "problem"), [(Task("x", assignee="bill"), "no worker's name"), ("x", "no assignee")]
)
def test_a_task_that_no_worker_takes_is_refused_before_any_work(thread, task, problem):
    ran = []
    workers = dict.fromkeys(["stock", "billing"], ran.append)
    graph = task_workers(workers, checkpointer=InMemorySaver())
    with pytest.raises(SetupError, match=problem):
        graph.invoke({"tasks": [*TASKS, task]}, {"configurable": {"thread_id": "refused"}})
    assert ran == []
    graph.invoke({"tasks": TASKS}, thread)
    with pytest.raises(SetupError, match=problem):
        QueueControl(graph, thread).add([task])


def test_a_worker_plans_work_for_another_and_is_told_of_a_wrong_name():
    @planning_tool
    def pass_on(to: str) -> Task:
        """Plan a refund."""
        return Task("refund", assignee=to)

    script = [tool_call("pass_on", to="bill"), tool_call("pass_on", to="billing"), "Restocked."]
    workers = {"stock": agent(script, [pass_on]), "billing": lambda _: "Refunded."}
    final = task_workers(workers).invoke({"tasks": TASKS[:1]})
    assert statuses(final) == {"restock": "done", "refund": "done"}


class SwarmState(TaskState):
    active_agent: str | None


def swarm(make):
    plan = [add("x"), tool_call("transfer_to_b")]
    team = [make("a", plan, create_handoff_tool(agent_name="b")), make("b", [NEXT, DONE, "."])]
    return create_swarm(team, default_active_agent="a", state_schema=SwarmState).compile()


def test_a_stock_handoff_that_loses_the_queue_is_named():
    graph = swarm(lambda name, script, *own: agent(script, [task_management_tool, *own], name=name))
    with pytest.raises(SetupError, match="make_handoff_tool"):
        graph.invoke({"messages": "Go."})


def test_the_middleware_carries_the_queue_through_a_stock_handoff():
    assert task_lists(swarm(member).invoke({"messages": "Go."})) == lists(done=["x"])
