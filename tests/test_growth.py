"""Work, counted in function calls, and stored bytes grow no faster than the job."""

import json
import random
import subprocess
import sys
import threading
from itertools import count

import pytest
import sqlalchemy as sql
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph

import copilot_tools
from copilot_tools import TaskState, respond, task_lists, verify_state
from copilot_tools.testing import task_call
from copilot_tools.verify import Anything
from tests.helpers import DONE, NEXT, add, agent, answers, lists


def calls(function):
    counter = count()

    def note(*_):
        next(counter)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)


def rows_from_sqlalchemy(values):
    table = sql.Table("t", sql.MetaData(), *(sql.Column(f"c{n}", sql.Text) for n in range(15)))
    with sql.create_engine("sqlite://").begin() as connection:
        table.create(connection)
        connection.execute(table.insert(), [{"c0": str(n)} for n in values])
        return {row["c0"]: dict(row) for row in connection.execute(table.select()).mappings()}


def test_rows_that_sqlalchemy_has_read_cost_what_plain_rows_do():
    def work(rows):
        return calls(lambda: verify_state(start={"t": rows}, final={"t": rows}))

    rows = rows_from_sqlalchemy(range(300))
    assert type(next(iter(rows["0"]))) is not str
    assert work(rows) < 2 * work(json.loads(json.dumps(rows)))


@pytest.mark.parametrize("key", [sql.quoted_name("paid", None), 7])
def test_a_key_that_is_no_plain_text_hides_no_difference(key):
    report = verify_state(start={"t": {key: 1}}, final={"t": {key: True}})
    ((_, found_key),) = [difference.path for difference in report.differences]
    assert found_key == key and type(found_key) in (str, int)


def test_keys_that_json_writes_alike_hide_no_difference():
    report = verify_state(start={"t": {1: True, "1": 1}}, final={"t": {"1": True, 1: 1}})
    assert {difference.path for difference in report.differences} == {("t", 1), ("t", "1")}


def test_a_failure_against_a_whole_state_reads_it_once():
    start = {"t": {f"row {n}": {"n": n} for n in range(1000)}}
    expected = {"t": start["t"] | {"row 7": {"n": -1}}}
    failing = calls(lambda: verify_state(start=start, expected=expected, final=start))
    assert failing < 1.3 * calls(
        lambda: verify_state(start=start, expected=expected, final=expected)
    )
    report = verify_state(start=start, expected=expected, final=start)
    assert "expected -1" in report.to_prompt()


def test_a_shuffled_list_costs_in_step_with_its_length():
    def work(size):
        rows = [{"id": n} for n in range(size)]
        moved = random.Random(0).sample(rows, size)
        return calls(lambda: verify_state(start=rows, final=moved, changes={}))

    assert work(2000) < 13 * work(200)


def test_an_item_with_a_matcher_still_finds_its_place_in_a_longer_list():
    expected = [{"id": 1, "at": Anything()}, {"id": 2, "at": Anything()}]
    final = ["first", {"id": 1, "at": 9}, {"id": 2, "at": 9}, "last"]
    report = verify_state(start=[], expected=expected, final=final)
    assert [difference.actual for difference in report.differences] == ["first", "last"]


def test_many_calls_in_one_message_cost_and_store_in_step_with_their_number():
    def work(size):
        graph = agent([[NEXT, *(add(f"Task {n}") for n in range(size))], "Added."])
        state = {}
        made = calls(lambda: state.update(graph.invoke({"messages": "Plan."})))
        assert task_lists(state) == lists([f"Task {n}" for n in range(size)])
        return made, len(json.dumps([answer.artifact for answer in answers(state)]))

    few, many = work(10), work(100)
    assert many[0] < 14 * few[0] and many[1] < 12 * few[1]


def test_calls_between_two_rows_of_additions_see_just_what_came_before_them():
    mistake = task_call("add_tasks", new_tasks=[])
    message = [add("a"), mistake, add("b", "c"), NEXT, DONE, add("d"), add("e"), NEXT]
    state = agent([message, "Stopped."]).invoke({"messages": "Plan."})
    assert task_lists(state) == lists(["c", "d", "e"], current="b", done=["a"])
    pending = [answer.artifact["counts"]["pending"] for answer in answers(state)]
    assert pending == [1, 1, 3, 2, 2, 3, 4, 3]


def test_a_task_that_was_taken_in_the_same_message_can_be_put_back():
    message = [NEXT, task_call("get_next", task="b"), DONE]
    state = agent([message, "Stopped."]).invoke({"messages": "Go.", "tasks": ["a", "b"]})
    assert task_lists(state) == lists(["a"], done=["b"])


def test_a_thousand_updates_store_no_copy_of_the_queue(thread):
    steps = count(1)
    saver = InMemorySaver()
    builder = StateGraph(TaskState).add_node("touch", lambda _: {"tasks": []})
    builder.add_edge(START, "touch")
    builder.add_conditional_edges("touch", lambda _: END if next(steps) > 1050 else "touch")
    graph = builder.compile(saver)
    graph.invoke({"tasks": ["A title to look for"]}, thread | {"recursion_limit": 2000})
    copies = [key for key, (_, blob) in saver.blobs.items() if b"to look for" in blob]
    assert [channel for _, _, channel, _ in copies] == ["__start__"]
    assert task_lists(graph.get_state(thread).values) == lists(["A title to look for"])


@pytest.mark.parametrize("package", [copilot_tools, respond])
def test_each_public_name_is_listed_and_can_be_imported(package):
    assert sorted(name for names in package._HOMES.values() for name in names) == package.__all__
    assert set(package.__all__) <= set(dir(package))
    with pytest.raises(AttributeError, match="no attribute 'task_worker'"):
        package.task_worker  # noqa: B018


def test_a_name_is_imported_without_the_parts_that_it_does_not_need():
    code = """
import sys, copilot_tools
copilot_tools.task_management_tool, copilot_tools.verify.Allow, copilot_tools.respond.Outcome
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "copilot_tools.agent.tool" in loaded
    assert not {"copilot_tools.scheduler", "copilot_tools.respond.workflows.loading"} & set(loaded)
