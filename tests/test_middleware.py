import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import SummarizationMiddleware, wrap_model_call
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from copilot_tools import Task, task_lists, with_verification
from copilot_tools.middleware import CompactState, TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from tests.helpers import DONE, NEXT, add, agent, assert_every_call_answered, lists

JOB = {"messages": "Go.", "tasks": ["alpha", "beta"]}
CUT_OFF = AIMessage("", invalid_tool_calls=[{"name": "work", "args": '{"on', "id": "cut"}])


@tool
def work(on: str) -> str:
    """Do something."""
    return f"result of {on}"


def queued(script, *before, state=None, checkpointer=None, **options):
    prompts, replies = [], iter(script)

    def recording(messages):
        prompts.append(messages)
        return next(replies)

    middleware = [*before, TaskQueueMiddleware(**options)]
    return agent(
        recording, [work], state, middleware=middleware, checkpointer=checkpointer
    ), prompts


def text(prompt):
    return " ".join(f"{m.text} {getattr(m, 'tool_calls', '')}" for m in prompt)


def test_an_agent_that_stops_early_is_sent_back_while_it_makes_progress(run):
    graph, prompts = queued(["done!", [NEXT, DONE], "done!", [NEXT, DONE], "end"], max_reminders=1)
    final = run(graph, JOB)
    assert task_lists(final) == lists(done=["alpha", "beta"])
    assert final["messages"][-1].text == "end" and "task_reminders" not in final
    assert len({prompt[0].text for prompt in prompts}) == 1


def test_reminders_are_bounded_in_each_turn(run, thread):
    graph, prompts = queued(["All done!"] * 6, max_reminders=2, checkpointer=InMemorySaver())
    ending = run(graph, JOB, thread)["messages"][-1].text
    assert len(prompts) == 3 and "still open" in ending and '"alpha", "beta"' in ending
    run(graph, {"messages": "Again."}, thread)
    assert len(prompts) == 6


def test_a_call_that_was_cut_off_is_answered_and_sent_back(run):
    graph, prompts = queued([CUT_OFF, "end"])
    final = run(graph, {"messages": "Go."})
    assert "cut off" in prompts[1][-1].text
    assert_every_call_answered(final["messages"])
    graph, _ = queued([CUT_OFF], max_reminders=0)
    assert "cut off" in run(graph, {"messages": "Go."})["messages"][-1].text


def test_blocked_tasks_are_reported_without_a_reminder(run):
    graph, _ = queued([NEXT, task_call("mark_failed"), "end"])
    final = run(graph, {**JOB, "tasks": ["a", Task("b", depends_on=["a"])]})
    assert 'Blocked by a failed task (1): "b"' in final["messages"][-1].text


@wrap_model_call
def trim(request, handler):
    return handler(request.override(messages=request.messages[-2:]))


@pytest.mark.parametrize("how", ["trim", "summarise"])
def test_the_current_task_stays_visible(how):
    summariser = ScriptedModel(script=lambda _: "Things happened.")
    summarise = SummarizationMiddleware(summariser, trigger=("messages", 4), keep=("messages", 2))
    script = [NEXT, *[tool_call("work", on="x")] * 4, DONE, "end"]
    graph, prompts = queued(script, trim if how == "trim" else summarise)
    graph.invoke({**JOB, "tasks": ["alpha"]})
    assert all("alpha" in text(prompt) for prompt in prompts[1:6])
    assert "get_next'" not in text(prompts[5]) and "Your current task" not in text(prompts[1])


@pytest.mark.parametrize("style", ["apart", "together", "auto"])
def test_folding_leaves_out_finished_work(run, style):
    titles = [f"job{n}" for n in range(6)]
    between = {"apart": [DONE, NEXT], "together": [[DONE, NEXT]], "auto": [DONE]}[style]
    steps = [step for title in titles for step in (tool_call("work", on=title), *between)]
    script = [tool_call("work", on="research"), add(*titles), NEXT, *steps, "end"]
    graph, prompts = queued(script, fold_finished=True, auto_advance=style == "auto")
    final = run(graph, {"messages": "Go."}, {"recursion_limit": 100})
    for prompt in prompts:
        assert_every_call_answered(prompt)
    last_work = next(text(prompt) for prompt in prompts if "result of job5" in text(prompt))
    assert "Go." in last_work and "result of research" in last_work and "5 done" in last_work
    assert not any(f"job{n}" in last_work for n in range(4)) and "result of job4" not in last_work
    assert "result of job0" in text(final["messages"])


def test_compact_state_stores_less_and_loads_the_same(thread):
    sizes, histories = [], []
    for state in (None, CompactState):
        with SqliteSaver.from_conn_string(":memory:") as saver:
            graph, _ = queued([NEXT, DONE] * 30 + ["end"], state=state, checkpointer=saver)
            graph.invoke({**JOB, "tasks": ["t"] * 30}, thread)
            histories.append(text(graph.get_state(thread).values["messages"]))
            query = "select sum(length(checkpoint)) from checkpoints"
            sizes.append(saver.conn.execute(query).fetchone()[0])
    assert histories[0] == histories[1] and sizes[1] < sizes[0] / 5


def test_deepagents(run):
    model = ScriptedModel(script=["done!", [NEXT, DONE], [NEXT, DONE], "end"])
    deep = create_deep_agent(model, middleware=[TaskQueueMiddleware(fold_finished=True)])
    changes = {"tasks_to_process": [], "done_tasks": ["alpha", "beta"]}
    final = run(with_verification(deep, changes=changes), JOB)
    assert task_lists(final) == lists(done=["alpha", "beta"])
    assert final["verification"]["differences"] == []
