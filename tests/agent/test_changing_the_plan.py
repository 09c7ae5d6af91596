"""The tool's `task` argument, cancelling, tasks that are sent again, and planning tools."""

from operator import add as concatenate
from typing import Annotated

import pytest
from langchain_core.tools import ToolException
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from typing_extensions import TypedDict

from copilot_tools import (
    CurrentTask,
    SetupError,
    Task,
    TaskListState,
    TaskQueue,
    TaskState,
    cancel_tasks,
    planning_tool,
    task_lists,
    task_management_tool,
    with_verification,
)
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from tests.helpers import DONE, NEXT, add, agent, answers, chain, lists, statuses

JOB = {"messages": "Go.", "tasks": ["a", Task("b", id="second"), Task("c", depends_on=["a"])]}
WORK = tool_call("work")


def work() -> str:
    """Do something."""
    return "Worked."


def played(*script, tools=(), job=JOB):
    return agent([*script, "end"], [task_management_tool, work, *tools]).invoke(job)


@pytest.mark.parametrize("name", ["b", "second", "B."])
def test_get_next_takes_the_named_task_and_puts_an_untouched_one_back(name):
    final = played(NEXT, task_call("get_next", task=name), DONE, NEXT)
    assert task_lists(final) == lists(["c"], "a", done=["b"])


@pytest.mark.parametrize(
    ("calls", "problem"),
    [
        ([WORK, task_call("get_next", task="b")], "You have begun"),
        ([[WORK, task_call("get_next", task="b")]], "You have begun"),
        ([task_call("get_next", task="c")], "not ready"),
        ([task_call("get_next", task="z")], 'no task "z"'),
        ([task_call("mark_done", task="b")], "not your current task"),
        ([task_call("cancel", task="b")], "cannot cancel"),
        ([task_call("cancel")], "cannot cancel"),
        ([tool_call("task_management_tool", mode="mark_done", id="b")], 'no argument "id"'),
        ([[WORK, DONE]], "other tools are running"),
    ],
)
def test_a_mistake_changes_nothing(calls, problem):
    final = played(NEXT, *calls)
    assert answers(final)[-1].status == "error" and problem in answers(final)[-1].text
    assert task_lists(final) == lists(["b", "c"], "a")


def test_an_ambiguous_title_is_answered_with_the_ids():
    final = played(task_call("get_next", task="a"), job={**JOB, "tasks": ["a", "a"]})
    assert all(task["id"] in answers(final)[0].text for task in final["tasks"])


def test_mark_failed_ends_the_named_task_and_not_the_current_one():
    final = played(NEXT, task_call("mark_failed", task="b", note="No stock."))
    assert task_lists(final) == lists(["c"], "a", failed=["b"])


def test_a_model_cancels_its_own_task_and_that_is_no_failure():
    script = [add("x", "y"), task_call("cancel", task="y", note="Needless."), NEXT, DONE, "end"]
    final = with_verification(agent(script)).invoke({"messages": "Go."})
    assert statuses(final) == {"x": "done", "y": "cancelled"}
    assert final["tasks"][1]["result"] == "Needless." and final["verification"]["passed"]


def test_cancel_tasks_in_a_node_blocks_what_depends_on_them():
    final = chain(TaskState, lambda state: cancel_tasks(state, ["a", "second"])).invoke(JOB)
    assert statuses(final) == {"a": "cancelled", "b": "cancelled", "c": "pending"}
    for name, problem in [("a", "is cancelled"), ("z", "not a task")]:
        with pytest.raises(ValueError, match=problem):
            cancel_tasks(final, [name])


def test_a_task_that_is_sent_again_takes_the_new_fields_and_keeps_the_rest(thread):
    graph = chain(TaskState, lambda _: {}, checkpointer=InMemorySaver())
    graph.invoke({"tasks": [Task("a", id="a", data=1, changes={"a": 1})]}, thread)
    (task,) = graph.invoke({"tasks": [Task("a", id="a", data=2, priority=3)]}, thread)["tasks"]
    assert (task["data"], task["priority"], "changes" in task) == (2, 3, True)


@planning_tool
def plan(title: str, after: list[str]) -> Task:
    """Plan a task."""
    if title == "bad":
        raise ToolException("That is not allowed.")
    return Task(title, id=title, depends_on=after, assignee="billing", changes={title: 1})


def test_a_planning_tool_shows_only_its_own_arguments():
    function = convert_to_openai_tool(plan)["function"]
    assert function["description"] == "Plan a task."
    assert list(function["parameters"]["properties"]) == ["title", "after"]


def test_a_task_and_what_it_waits_for_can_be_planned_in_one_message_in_any_order(run):
    calls = [tool_call("plan", title="y", after=["x"]), tool_call("plan", title="x", after=[])]
    final = run(agent([calls, "end"], [plan]), {"messages": "Go."})
    found = [(task["title"], task.get("depends_on"), task["assignee"]) for task in final["tasks"]]
    assert found == [("y", ["x"], "billing"), ("x", None, "billing")]


@pytest.mark.parametrize(
    ("title", "after", "problem"),
    [("bad", [], "not allowed"), ("x", ["nothing"], "not a task"), ("own", [], "cannot change")],
)
def test_a_plan_that_cannot_be_added_goes_back_to_the_model(title, after, problem):
    job = {"messages": "Go.", "tasks": [Task("own", id="own", changes={"own": 2})]}
    final = played(tool_call("plan", title=title, after=after), tools=[plan], job=job)
    assert answers(final)[0].status == "error" and problem in answers(final)[0].text
    assert [task["revision"] for task in final["tasks"]] == [0]


def test_a_planning_tool_may_be_async_and_needs_task_records(run):
    @planning_tool
    async def both() -> list[Task]:
        """Plan two tasks."""
        return [Task("x"), Task("y")]

    script = [tool_call("both"), "end"]
    assert task_lists(run(agent(script, [both]), {"messages": "Go."})) == lists("xy")
    with pytest.raises(SetupError, match="TaskState"):
        agent(script, [both], TaskListState).invoke({"messages": "Go.", "tasks_to_process": []})


def test_the_tool_answers_under_the_messages_key_of_its_node():
    class State(TypedDict):
        lead_messages: Annotated[list, concatenate]
        tasks: TaskQueue
        current_task: CurrentTask

    node = ToolNode([task_management_tool], messages_key="lead_messages")
    call = ScriptedModel(script=[NEXT]).invoke("Go.")
    final = chain(State, node).invoke({"lead_messages": [call], "tasks": ["a"]})
    assert final["current_task"] == "a" and final["lead_messages"][-1].type == "tool"


def test_equal_bare_titles_from_parallel_subgraphs_are_refused():
    builder = StateGraph(TaskState)
    for name in ("north", "south"):
        builder.add_node(name, chain(TaskState, lambda _: {"tasks": ["Remind"]}))
        builder.add_edge(START, name)
    with pytest.raises(SetupError, match="add_tasks"):
        builder.compile().invoke({"messages": "Go."})
