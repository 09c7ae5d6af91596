import pytest
from langgraph.checkpoint.memory import InMemorySaver

from copilot_tools import Task, TaskListState, make_task_tool, task_lists, task_workers
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import task_call, tool_call
from copilot_tools.verify import Anything, NewRecords
from graphs.refund_desk import new_orders
from tests.helpers import DONE, NEXT, agent, answers, by_turn, lists, refund_tool

JOB = {"messages": "Go.", "tasks": [Task("a", changes={"A17": {"status": "refunded"}}), "b"]}
REFUND = tool_call("refund", order="A17")


def checked(script, orders=None, **options):
    orders = orders or new_orders()
    return agent([*script, "end"], [make_task_tool(world=orders, **options), refund_tool(orders)])


def test_a_false_claim_gets_the_differences_and_can_be_put_right(run):
    final = run(checked([NEXT, DONE, REFUND, DONE]), JOB)
    refusal = answers(final)[1]
    assert refusal.status == "error"
    assert "A17.status: expected 'refunded', still 'paid'" in refusal.text
    assert task_lists(final) == lists(["b"], done=["a"])
    assert "baseline" not in final["tasks"][0]


def test_a_side_effect_keeps_the_task_current_unless_it_is_ignored(run):
    script = [NEXT, [REFUND, tool_call("refund", order="B02")], DONE]
    final = run(checked(script), JOB)
    assert "B02.status" in answers(final)[-1].text
    assert task_lists(final) == lists(["b"], "a")
    assert task_lists(run(checked(script, ignore={"B02": "ours"}), JOB))["done_tasks"] == ["a"]


def test_the_task_fails_after_its_attempts(run):
    final = run(checked([NEXT, DONE, DONE], max_attempts=2, auto_advance=True), JOB)
    assert task_lists(final) == lists(current="b", failed=["a"])


def test_mark_done_beside_the_work_is_refused_and_costs_no_attempt(run):
    final = run(checked([NEXT, [REFUND, DONE, NEXT], [DONE, NEXT]], max_attempts=1), JOB)
    assert "while other tools are running" in answers(final)[2].text
    assert task_lists(final) == lists(current="b", done=["a"])


def test_the_model_cannot_set_or_edit_a_check():
    cheat = task_call("mark_done", changes={}, state={"tasks": []})
    smuggle = task_call("add_tasks", new_tasks=[{"title": "x", "changes": {}}])
    final = checked([NEXT, cheat, smuggle]).invoke(JOB)
    assert task_lists(final) == lists(["b"], "a")


def test_the_baseline_survives_a_restart(thread):
    world, saver = {"refunds": {1: {"order": "Z"}}}, InMemorySaver()
    job = {**JOB, "tasks": [Task("a", changes={"refunds": NewRecords({"order": Anything()})})]}
    script = by_turn(NEXT, "pause", DONE, "end")
    agent(script, [make_task_tool(world=world)], checkpointer=saver).invoke(job, thread)
    world["refunds"][2] = {"order": "A17"}
    again = agent(script, [make_task_tool(world=world)], checkpointer=saver)
    assert task_lists(again.invoke({"messages": "On."}, thread)) == lists(done=["a"])


async def wants_a_note(task):
    return None if task["result"] else "Give a note."


def test_a_check_function(run):
    script = [NEXT, DONE, task_call("mark_done", note="n"), "end"]
    final = run(agent(script, [make_task_tool(check=wants_a_note)]), {**JOB, "tasks": ["a"]})
    assert "Give a note." in answers(final)[1].text
    assert task_lists(final) == lists(done=["a"])


def test_a_developers_mistakes_raise(run):
    with pytest.raises(ValueError, match="world="):
        run(agent([NEXT]), JOB)
    with pytest.raises(ValueError, match="needs TaskState"):
        run(agent([NEXT], [make_task_tool(check=bool)], TaskListState), {"messages": "Go."})
    for check, error in [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: [], ValueError)]:
        with pytest.raises(error):
            run(agent([NEXT, DONE], [make_task_tool(check=check)]), {**JOB, "tasks": ["a"]})


@pytest.mark.parametrize("entry", ["tool", "middleware", "workers"])
def test_task_checks_take_unordered_and_redact(entry):
    def finished(**options):
        world = {"tags": ["a", "b"], "card": "4111"}

        def shuffle() -> str:
            """Reverse the tags."""
            world["tags"].reverse()
            return "ok"

        options |= {"world": world, "max_attempts": 1}
        script = [NEXT, tool_call("shuffle"), DONE, "end"]
        graph = {
            "tool": lambda: agent(script, [shuffle, make_task_tool(**options)]),
            "middleware": lambda: agent(
                script, [shuffle], middleware=[TaskQueueMiddleware(**options)]
            ),
            "workers": lambda: task_workers(lambda _: shuffle(), **options),
        }[entry]()
        return lambda changes: graph.invoke({**JOB, "tasks": [Task("a", changes=changes)]})

    assert task_lists(finished()({})) == lists(failed="a")
    assert task_lists(finished(unordered=["tags"])({})) == lists(done="a")
    final = finished(redact=["card"])({"card": None})
    assert "[redacted]" in final["tasks"][0]["result"]
    assert "4111" not in str([final["tasks"][0]["result"], *(m.text for m in final["messages"])])
