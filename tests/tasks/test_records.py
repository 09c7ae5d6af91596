import pytest
from hypothesis import given
from hypothesis import strategies as st

from copilot_tools import Task, TaskListState, TaskState, add_tasks, task_lists, task_table
from copilot_tools.tasks.admission import reduce_tasks
from copilot_tools.tasks.records import merge
from copilot_tools.tasks.transitions import Stamp, finish, take
from copilot_tools.testing import task_call
from copilot_tools.verify import Where
from tests.helpers import DONE, NEXT, agent, answers, chain, lists

GO = {"messages": "Go."}
BASE = reduce_tasks([], [["a", "a", "b"]])
TAKEN = [take(record, claim, "key") for record in BASE for claim in "xy"]
VERSIONS = BASE + TAKEN + [finish(r, k, k, Stamp(k, 0)) for r in TAKEN for k in ("done", "failed")]


@given(st.lists(st.sampled_from(VERSIONS)), st.randoms())
def test_merging_is_idempotent_and_order_free(records, random):
    merged = merge([], records)
    shuffled = random.sample(records * 2, 2 * len(records))
    assert reduce_tasks([], [[record] for record in shuffled]) == merged
    assert merge(merged, merged) == merged
    assert {r["id"] for r in merged} == {r["id"] for r in records}


def test_only_ready_tasks_are_handed_out_highest_priority_first(run):
    tasks = ["low", Task("after", priority=9, depends_on=["low"]), Task("high", priority=1), "last"]
    final = run(agent([[NEXT, DONE]] * 4 + ["end"]), {**GO, "tasks": tasks})
    assert task_lists(final)["done_tasks"] == ["high", "low", "after", "last"]


def test_what_depends_on_a_failed_task_is_blocked(run):
    tasks = [Task("a", id="1"), Task("b", depends_on=["1"]), Task("c", depends_on=["b"])]
    final = run(agent([NEXT, task_call("mark_failed"), NEXT, "end"]), {**GO, "tasks": tasks})
    assert 'Blocked: "b", "c"' in answers(final)[-1].text
    assert str(task_table(final)).count("blocked") == 2


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([Task("a", depends_on=["b"]), Task("b", depends_on=["a"])], "cycle: 'a' -> 'b' -> 'a'"),
        ([Task("a", depends_on=["a"])], "cycle"),
        ([Task("a", depends_on=["ghost"])], "'a' depends on 'ghost'"),
        (["a", "a", Task("b", depends_on=["a"])], "several tasks"),
        ([Task("a", id="1"), Task("b", id="1")], "belongs to 'a'"),
        ([{"title": "a", "prio": 1}], "'prio'"),
        ([7], "not 7"),
    ],
)
def test_bad_tasks_are_refused_by_name(tasks, message):
    with pytest.raises(ValueError, match=message):
        chain(TaskState, lambda _: {}).invoke({**GO, "tasks": tasks})
    with pytest.raises(ValueError, match=message):
        chain(TaskState, lambda state: add_tasks(state, tasks)).invoke(GO)


def test_a_task_holds_only_what_can_be_stored():
    with pytest.raises(TypeError, match="plain JSON"):
        Task("a", data=object())
    with pytest.raises(TypeError, match="check="):
        Task("a", changes={"n": Where(bool)})


@pytest.mark.parametrize("state", [TaskState, TaskListState])
def test_nodes_add_tasks_with_the_helper(state):
    node = lambda values: add_tasks(values, ["a"])  # noqa: E731
    assert task_lists(chain(state, node, node).invoke(GO)) == lists(["a", "a"])


def test_a_named_task_is_added_once():
    node = lambda values: add_tasks(values, [Task("a", id="1")])  # noqa: E731
    assert task_lists(chain(TaskState, node, node).invoke(GO)) == lists(["a"])


def test_the_table_escapes_titles():
    table = task_table({"tasks_to_process": ["<b>\x1b[2J", "b"]}, limit=1)
    assert "<b>" not in table._repr_html_() and "\x1b" not in str(table)
    assert "1 more" in str(table)
