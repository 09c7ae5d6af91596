import json
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_anthropic.chat_models import convert_to_anthropic_tool
from langchain_core.messages import ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_google_genai._function_utils import convert_to_genai_function_declarations
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState, add_messages
from langgraph.types import Command
from pydantic import BaseModel

from copilot_tools import (
    CurrentTask,
    TaskListState,
    TaskQueue,
    TaskState,
    make_task_tool,
    task_lists,
    task_management_tool,
)
from copilot_tools.testing import task_call, tool_call
from tests.helpers import (
    DONE,
    NEXT,
    STATUS,
    add,
    agent,
    answers,
    by_turn,
    lists,
    openai_reply,
    tool_node_graph,
)
from tests.servers import http_server

GO = {"messages": "Go."}
Messages = Annotated[list, add_messages]
FAIL = task_call("mark_failed", note="no stock")


class Etendo(TypedDict):
    messages: Messages
    tasks_to_process: list[str]
    current_task: str
    done_tasks: list[str]


class EtendoModel(BaseModel):
    messages: Messages = []
    tasks_to_process: list[str] = []
    current_task: str = ""
    done_tasks: list[str] = []


class RecordsModel(BaseModel):
    messages: Messages = []
    tasks: TaskQueue = []
    current_task: CurrentTask = None


@dataclass
class RecordsData:
    messages: Messages = field(default_factory=list)
    tasks: TaskQueue = field(default_factory=list)
    current_task: CurrentTask = None


@dataclass
class ListsData:
    messages: Messages = field(default_factory=list)
    tasks_to_process: list[str] | None = None
    current_task: str | None = None
    done_tasks: list[str] | None = None


layouts = pytest.mark.parametrize("state", [TaskState, TaskListState])
builders = pytest.mark.parametrize("build", [agent, tool_node_graph])


@pytest.mark.parametrize(
    ("build", "state"),
    [(agent, state) for state in (TaskState, TaskListState, Etendo)]
    + [
        (tool_node_graph, state)
        for state in (TaskState, Etendo, EtendoModel, RecordsModel, RecordsData, ListsData)
    ],
)
def test_works_the_queue_on_every_kind_of_state(run, build, state):
    script = [[add("a", "a", "b"), NEXT], DONE, STATUS, [NEXT, DONE, NEXT], "end"]
    final = run(build(script, state=state), GO)
    assert task_lists(final) == lists(current="b", done=["a", "a"])
    assert final["current_task"] == "b"
    assert {answer.status for answer in answers(final)} == {"success"}


def reference(calls):
    pending, current, done, failed = [], None, [], []
    for call in calls:
        mode = call["args"]["mode"]
        if mode == "add_tasks":
            pending += call["args"]["new_tasks"]
        elif mode == "get_next" and current is None and pending:
            current = pending.pop(0)
        elif mode in ("mark_done", "mark_failed") and current is not None:
            (done if mode == "mark_done" else failed).append(current)
            current = None
    return lists(pending, current, done, failed)


any_call = st.lists(st.sampled_from("abc"), max_size=3).map(lambda titles: add(*titles)) | (
    st.sampled_from([NEXT, NEXT, DONE, FAIL, STATUS, task_call("dance")])
)


@builders
@layouts
@settings(max_examples=60)
@given(st.lists(st.lists(any_call, min_size=1, max_size=6), max_size=5))
def test_any_grouping_of_calls_matches_the_reference_model(build, state, groups):
    final = build([*groups, "end"], state=state).invoke(GO)
    calls = [call for group in groups for call in group]
    assert task_lists(final) == reference(calls)
    assert final.get("current_task") == reference(calls)["current_task"]
    assert len(answers(final)) == len(calls)


@layouts
def test_says_when_there_is_nothing_to_do(state):
    final = agent([NEXT, DONE, add("a", "b"), NEXT, NEXT, "end"], state=state).invoke(GO)
    empty, nothing_current, _, _, again = answers(final)
    assert empty.text == "No task is left for you."
    assert nothing_current.status == "error" and "no current task" in nothing_current.text
    assert "still: a" in again.text
    assert task_lists(final) == lists(["b"], "a")


def test_notes_are_kept_and_the_artifact_describes_the_call():
    script = [NEXT, task_call("mark_done", note="paid 5"), NEXT, FAIL, STATUS, "end"]
    final = agent(script).invoke({**GO, "tasks": ["a", "b", "c"]})
    assert [task["result"] for task in final["tasks"]] == ["paid 5", "no stock", None]
    artifact = answers(final)[-1].artifact
    assert artifact["counts"] == {"pending": 1, "current": 0, "done": 1, "failed": 1}
    assert (artifact["snapshot"]["done"], artifact["snapshot"]["failed"]) == (["a"], ["b"])


def test_mark_failed_is_refused_without_a_list_for_it():
    final = agent([add("a"), NEXT, FAIL, "end"], state=Etendo).invoke(GO)
    assert answers(final)[-1].status == "error" and "failed_tasks" in answers(final)[-1].text
    assert task_lists(final) == lists(current="a")


def test_status_stays_short():
    final = agent([STATUS, "end"]).invoke({**GO, "tasks": [f"{n} " * 200 for n in range(10_000)]})
    (answer,) = answers(final)
    assert len(answer.text) < 1000 and "10000" in answer.text


@layouts
@pytest.mark.parametrize(
    ("sent", "titles"),
    [('["a","b"]', ["a", "b"]), ("['a','b']", ["a", "b"]), ("a", ["a"]), ("[x] y", ["[x] y"])]
    + [
        (s, ["a", "b"])
        for s in (['["a","b"]'], [["a", "b"]], '{"tasks": ["a","b"]}', '```json\n["a","b"]\n```')
    ]
    + [("{x} y", ["{x} y"]), ("a\udce9", ["a\\udce9"])],
)
def test_takes_titles_as_models_send_them(state, sent, titles):
    script = [task_call("add_tasks", new_tasks=sent), task_call("status", new_tasks=None), "end"]
    final = agent(script, state=state).invoke(GO)
    assert task_lists(final) == lists(titles)
    assert answers(final)[-1].status == "success"


@layouts
@pytest.mark.parametrize(
    "args",
    [{}, {"mode": "next"}, {"mode": ["status"]}, {"mode": "add_tasks"}]
    + [{"mode": "add_tasks", "new_tasks": bad} for bad in ([], "[]", " ", [{"title": "a"}])],
)
def test_a_models_mistake_lists_what_is_valid(state, args):
    final = agent([tool_call("task_management_tool", **args), "end"], state=state).invoke(GO)
    (answer,) = answers(final)
    assert answer.status == "error" and "add_tasks, get_next, mark_done" in answer.text
    assert task_lists(final) == lists()


class NoReducer(MessagesState):
    tasks: list


class OnlyMessages(BaseModel):
    messages: Messages = []


@pytest.mark.parametrize(
    ("state", "script", "given"),
    [
        (MessagesState, [add("a"), NEXT], {}),
        (OnlyMessages, [add("a")], {}),
        (NoReducer, [NEXT], {"tasks": ["a"]}),
        (NoReducer, [add("a", "b"), NEXT, DONE], {"tasks": []}),
    ],
)
def test_a_state_that_cannot_hold_the_queue_raises(run, state, script, given):
    with pytest.raises(ValueError, match="state_schema=TaskState"):
        run(tool_node_graph([*script, "end"], state=state), GO | given)


@layouts
def test_replay_from_every_checkpoint_gives_the_same_lists(state, thread):
    with SqliteSaver.from_conn_string(":memory:") as saver:
        script = by_turn(add("a", "b"), NEXT, [DONE, NEXT], add("c"), "end")
        graph = agent(script, state=state, checkpointer=saver)
        graph.invoke(GO, thread)
        history = list(graph.get_state_history(thread))
        before = [task_lists(snapshot.values) for snapshot in history]
        for snapshot in history:
            assert task_lists(graph.invoke(None, snapshot.config)) == lists(["c"], "b", ["a"])
        assert [task_lists(graph.get_state(s.config).values) for s in history] == before


@layouts
def test_never_mutates_the_state(state):
    given = agent([add("a", "b"), NEXT, "end"], state=state).invoke(GO)
    before = deepcopy(given)
    for call in (add("c"), DONE, FAIL):
        args = {**call["args"], "state": given}
        command = task_management_tool.invoke({**call, "id": "x", "args": args})
        assert isinstance(command, Command) and len(command.update["messages"]) == 1
        assert given == before


@builders
@layouts
def test_a_provider_that_reuses_call_ids(build, state):
    same = [{**call, "id": "call_0"} for call in (add("a"), add("a"), add("b"), NEXT)]
    final = build([same[0], same[1], same[2:], "end"], state=state).invoke(GO)
    assert task_lists(final) == lists(["a", "b"], "a")
    final = build([same[:2], "end"], state=state).invoke(GO)
    assert [answer.status for answer in answers(final)] == ["error", "error"]


def test_records_are_plain_json_and_differ_between_jobs_only_in_their_keys():
    first, second = (agent([add("a"), NEXT, "end"]).invoke({**GO, "tasks": ["a"]}) for _ in "12")
    assert first["tasks"][0].pop("idempotency_key") != second["tasks"][0].pop("idempotency_key")
    assert json.loads(json.dumps(first["tasks"])) == second["tasks"]


@layouts
def test_a_call_that_a_person_rejected_is_left_out(state, thread):
    review = HumanInTheLoopMiddleware({"task_management_tool": True})
    script = [[add("a"), add("b"), NEXT], "end"]
    graph = agent(script, state=state, middleware=[review], checkpointer=InMemorySaver())
    graph.invoke(GO, thread)
    decisions = [{"type": kind} for kind in ("reject", "approve", "approve")]
    assert task_lists(graph.invoke(Command(resume={"decisions": decisions}), thread)) == lists(
        current="b"
    )


@layouts
@pytest.mark.parametrize("interference", ["deny", "edit", None])
def test_the_next_call_notices_a_denied_or_edited_sibling(state, interference):
    @wrap_tool_call
    def guard(request, handler):
        call = request.tool_call
        if call["args"].get("new_tasks") != ["b"] or not interference:
            return handler(request)
        if interference == "deny":
            return ToolMessage("Denied.", tool_call_id=call["id"], status="error")
        return handler(request.override(tool_call={**call, "args": add("z")["args"]}))

    script = [[add("a"), add("b")], STATUS, STATUS, "end"]
    *_, noticing, later = answers(agent(script, state=state, middleware=[guard]).invoke(GO))
    assert ("denied or edited" in noticing.text) == bool(interference)
    assert "denied or edited" not in later.text


def test_auto_advance_under_another_name():
    tool = make_task_tool(auto_advance=True, name="todo")
    script = [tool_call("todo", mode=mode) for mode in ("get_next", "mark_done", "mark_failed")]
    final = agent([*script, "end"], [tool]).invoke({**GO, "tasks": ["a", "b", "c"]})
    assert task_lists(final) == lists(current="c", done=["a"], failed=["b"])


def test_the_schema_is_small_and_converts_for_each_provider():
    visible = {"mode", "new_tasks", "note", "task"}
    plain = convert_to_openai_tool(task_management_tool)
    assert len(json.dumps(plain)) < 1600
    assert plain["function"]["parameters"]["required"] == ["mode"]
    strict = convert_to_openai_tool(task_management_tool, strict=True)["function"]["parameters"]
    assert set(strict["required"]) == set(strict["properties"]) == visible
    assert strict["additionalProperties"] is False
    assert (
        set(convert_to_anthropic_tool(task_management_tool)["input_schema"]["properties"])
        == visible
    )
    ChatGoogleGenerativeAI(model="gemini", api_key="unused").bind_tools([task_management_tool])
    (gemini,) = convert_to_genai_function_declarations([task_management_tool])
    properties = gemini.function_declarations[0].parameters.properties
    assert set(properties) == visible and "mark_failed" in properties["mode"].enum
    assert properties["new_tasks"].items.type.value == "STRING"


def test_through_the_real_openai_client(run):
    def answer(_, body):
        if json.loads(body)["messages"][-1]["role"] == "tool":
            return openai_reply("end")
        calls = [add("a", "b"), NEXT, DONE]
        return openai_reply(calls=[(call["name"], json.dumps(call["args"])) for call in calls])

    with http_server(answer) as url:
        model = ChatOpenAI(model="x", base_url=url, api_key="unused", disable_streaming=True)
        final = run(create_agent(model, [task_management_tool], state_schema=TaskState), GO)
    assert task_lists(final) == lists(["b"], done=["a"])
