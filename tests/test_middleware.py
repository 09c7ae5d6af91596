from itertools import pairwise

import pytest
from deepagents import create_deep_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    SummarizationMiddleware,
    after_agent,
    after_model,
    before_agent,
    before_model,
    wrap_model_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from pydantic import BaseModel

from copilot_tools import (
    Task,
    TaskState,
    cancel_tasks,
    task_lists,
    task_management_tool,
    task_table,
    task_workers,
    with_verification,
)
from copilot_tools.middleware import CompactState, TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from tests.helpers import DONE, NEXT, Total, add, agent, assert_every_call_answered, lists

WORK = tool_call("work", on="a")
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
    assert final["messages"][-1].text == "end"
    assert len({prompt[0].text for prompt in prompts}) == 1


def test_a_task_fails_after_its_reminders_and_the_next_goes_on(run):
    graph, prompts = queued([*["All done!"] * 3, WORK, "Did it."], max_reminders=2)
    final = run(graph, JOB)
    assert len(prompts) == 5 and task_lists(final) == lists(done=["beta"], failed=["alpha"])
    assert 'Failed (1): "alpha"' in final["messages"][-1].text


def test_each_task_is_a_plain_request_without_the_messages_of_the_others(run):
    graph, prompts = queued([WORK, "Got 7.", WORK, "Two.", WORK, "Three."])
    final = run(graph, {**JOB, "tasks": ["alpha", "beta", Task("gamma", depends_on=["alpha"])]})
    assert [task["result"] for task in final["tasks"]] == ["Got 7.", "Two.", "Three."]
    assert [message.text for message in prompts[2][1:]] == ["Go.", "beta"]
    assert "Got 7." in prompts[4][-1].text and "Two." not in text(prompts[4])
    assert [message.text for message in final["messages"] if message.type == "human"] == ["Go."]


def test_a_task_that_the_model_planned_keeps_its_conversation():
    script = [tool_call("work", on="research"), add("one", "two"), NEXT, WORK, "1.", WORK, "2."]
    graph, prompts = queued(script)
    assert task_lists(graph.invoke({"messages": "Go."})) == lists(done=["one", "two"])
    assert "result of research" in text(prompts[5]) and "1." in text(prompts[5])


@pytest.mark.parametrize(
    "loop", [NEXT, task_call("status"), tool_call("missing"), tool_call("work", on="same")]
)
def test_a_task_on_which_the_model_is_stuck_fails_and_the_next_goes_on(run, loop):
    def reply(messages):
        if messages[2].text == "alpha":
            return loop
        return "Did it." if messages[-1].type == "tool" else WORK

    graph = agent(reply, [work], None, middleware=[TaskQueueMiddleware()])
    final = run(graph, JOB, {"recursion_limit": 99})
    assert task_lists(final) == lists(done=["beta"], failed=["alpha"])
    assert "stuck" in final["tasks"][0]["result"]


def test_a_task_whose_last_call_failed_is_not_done_by_a_claim():
    graph, _ = queued([tool_call("work", wrong=1), "It is done.", WORK, "Did it."])
    assert task_lists(graph.invoke(JOB)) == lists(done=["beta"], failed=["alpha"])


@tool
def call_off(title: str, runtime: ToolRuntime) -> Command:
    """Call a task off."""
    answer = ToolMessage("Called off.", tool_call_id=runtime.tool_call_id)
    return Command(update={**cancel_tasks(runtime.state, [title]), "messages": [answer]})


@pytest.mark.parametrize(
    "script",
    [
        [tool_call("call_off", title="beta"), "I called it off."],
        [WORK, task_call("cancel"), "I have cancelled it."],
        [WORK, ""],
    ],
    ids=["a change to the queue", "a refused cancel", "an empty reply"],
)
def test_an_answer_with_no_sign_of_the_work_does_not_make_a_task_done(script):
    middleware = [TaskQueueMiddleware(max_reminders=0)]
    final = agent([*script, DONE, "end"], [work, call_off], None, middleware=middleware).invoke(JOB)
    assert final["tasks"][0]["status"] == "failed"


def test_a_worker_that_asks_a_question_has_not_finished():
    graph, prompts = queued([WORK, "Which card?", "Then I stop."], max_reminders=1)
    final = task_workers(graph).invoke({"tasks": ["alpha"]})
    assert task_lists(final) == lists(failed=["alpha"]) and "Nobody" in prompts[2][-1].text


@pytest.mark.parametrize("has_next_turn", [False, True])
def test_a_question_about_a_failed_call_waits_only_if_there_is_a_next_turn(thread, has_next_turn):
    script = [tool_call("work", wrong=1), "Which one?", WORK, "Did it."]
    graph, _ = queued(script, checkpointer=InMemorySaver() if has_next_turn else None)
    expected = lists(["beta"], "alpha") if has_next_turn else lists(done=["beta"], failed=["alpha"])
    assert task_lists(graph.invoke(JOB, thread)) == expected


def test_a_question_that_is_only_quoted_does_not_stop_the_run():
    graph, _ = queued([WORK, 'I answered "Where is my money?" by email.', WORK, "Did it."])
    assert task_lists(graph.invoke(JOB)) == lists(done=["alpha", "beta"])


def test_a_task_that_is_handed_out_after_an_answer_does_not_overrule_it(thread):
    script = ["Both?", DONE, task_call("mark_failed"), "end"]
    graph, prompts = queued(script, checkpointer=InMemorySaver())
    graph.invoke(JOB, thread)
    graph.invoke({"messages": "Only the first."}, thread)
    assert "called this task off" in prompts[2][-1].text
    assert "called this task off" not in text(prompts[0])


@pytest.mark.parametrize(
    ("fields", "status"), [({"text": "Which card?"}, "current"), ({"ok": False}, "failed")]
)
def test_a_structured_question_or_failure_does_not_make_a_task_done(fields, status):
    class Answer(BaseModel):
        text: str = ""
        ok: bool = True

    middleware = [TaskQueueMiddleware(max_reminders=0)]
    options = {"middleware": middleware, "response_format": ToolStrategy(Answer)}
    graph = agent([WORK, tool_call("Answer", **fields)], [work], None, **options)
    final = with_verification(graph, on_failure="repair").invoke({**JOB, "tasks": ["alpha"]})
    assert final["tasks"][0]["status"] == status and final["structured_response"] is None
    assert final["verification"]["waiting"] == final["messages"][-1].text.endswith("Which card?")


def test_a_structured_response_is_withheld_while_a_task_is_not_done():
    script = [task_call("mark_failed"), WORK, tool_call("Total", cents=1)]
    options = {"middleware": [TaskQueueMiddleware()], "response_format": ToolStrategy(Total)}
    final = agent(script, [work], None, **options).invoke(JOB)
    assert final["structured_response"] is None and '"alpha"' in final["messages"][-1].text


def test_a_call_that_was_cut_off_is_answered_and_sent_back(run):
    graph, prompts = queued([CUT_OFF, "end"])
    final = run(graph, {"messages": "Go."})
    assert "cut off" in prompts[1][-1].text
    assert [call["args"] for call in prompts[1][2].invalid_tool_calls] == ["{}"]
    assert_every_call_answered(final["messages"])
    graph, _ = queued([CUT_OFF], max_reminders=0)
    assert "cut off" in run(graph, {"messages": "Go."})["messages"][-1].text


def test_blocked_tasks_are_reported_without_a_reminder(run):
    graph, _ = queued([NEXT, task_call("mark_failed"), "end"])
    final = run(graph, {**JOB, "tasks": ["a", Task("b", depends_on=["a"])]})
    assert 'or unknown task (1): "b"' in final["messages"][-1].text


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


def working_through(count, style):
    titles = [f"job{n:02}" for n in range(count)]
    between = {"apart": [DONE, NEXT], "together": [[DONE, NEXT]], "auto": [DONE]}[style]
    steps = [step for title in titles for step in (tool_call("work", on=title), *between)]
    script = [tool_call("work", on="research"), add(*titles), NEXT, *steps, "end"]
    graph, prompts = queued(script, fold_finished=True, auto_advance=style == "auto")
    return graph.invoke({"messages": "Go."}), prompts


def restarts(prompts):
    """How often a prompt is not the one before it with more at the end, which defeats a cache."""
    texts = list(map(text, prompts))
    return sum(not later.startswith(earlier) for earlier, later in pairwise(texts))


@pytest.mark.parametrize("style", ["apart", "together", "auto"])
def test_folding_leaves_out_finished_work_in_large_steps(style):
    final, prompts = working_through(40, style)
    for prompt in prompts:
        assert_every_call_answered(prompt)
        assert prompt[-1].type != "ai"
    last = text(prompts[-1])
    assert "Go." in last and "result of research" in last and "32 earlier tasks" in last
    assert not any(f"result of job{n:02}" in last for n in range(32)) and "result of job32" in last
    assert restarts(prompts) == 2 and "result of job00" in text(final["messages"])


def test_without_folding_each_task_sees_the_messages_of_the_others():
    graph, prompts = queued([WORK, "One.", WORK, "Two."], fold_finished=False)
    graph.invoke(JOB)
    assert "One." in text(prompts[2]) and restarts(prompts) == 0


def test_compact_state_keeps_the_ids_of_messages_that_came_without_one(thread):
    graph, _ = queued(["a", "b"], state=CompactState, checkpointer=InMemorySaver())
    for given in ("Go.", [("user", "Go."), {"role": "user", "content": "Go."}]):
        ids = [message.id for message in graph.invoke({"messages": given}, thread)["messages"]]
    assert [m.id for m in graph.get_state(thread).values["messages"]] == ids and len(set(ids)) == 5


@after_agent
def audit(state, runtime):
    return None


@pytest.mark.parametrize("hook", [before_agent, before_model, after_model])
@pytest.mark.parametrize("after", [[], [audit]], ids=["last", "not last"])
def test_a_guardrail_ends_the_run(run, hook, after):
    @hook(can_jump_to=["end"])
    def guardrail(state, runtime):
        return {"messages": [AIMessage("Not allowed.")], "jump_to": "end"}

    replies = iter(["On it."] * 9)
    middleware = [guardrail, TaskQueueMiddleware(), *after]
    final = run(agent(lambda _: next(replies), [], None, middleware=middleware), JOB)
    assert len(list(replies)) == 9 - (hook is after_model)
    was_asked = lists(["beta"], "alpha") if after else lists(["beta"], failed=["alpha"])
    expected = was_asked if hook is after_model else lists(JOB["tasks"])
    assert final["messages"][-1].text == "Not allowed." and task_lists(final) == expected


def test_a_guardrail_fails_the_task_that_it_stops(run):
    @before_model(can_jump_to=["end"])
    def guardrail(state, runtime):
        return {"jump_to": "end"} if state["messages"][-1].type == "tool" else None

    final = run(queued([WORK], guardrail)[0], JOB)
    assert task_lists(final) == lists(["beta"], failed=["alpha"])
    assert "guardrail" in final["tasks"][0]["result"] and final["current_task"] is None


def test_a_refusal_ends_the_run_and_fails_the_current_task(run):
    refusal = AIMessage("I cannot.", response_metadata={"stop_reason": "refusal"})
    final = run(queued([NEXT, refusal])[0], JOB)
    assert task_lists(final) == lists(["beta"], failed=["alpha"])
    assert final["tasks"][0]["result"] == "The model refused: I cannot."


def test_a_call_limit_ends_the_run_and_no_check_makes_the_task_done(run):
    graph, _ = queued([NEXT], ModelCallLimitMiddleware(run_limit=1), check=lambda _: True)
    final = run(graph, JOB)
    assert (final["tasks"][0]["status"], final["tasks"][0]["attempts"]) == ("current", 1)
    assert "limits exceeded" in final["messages"][-1].text


def test_a_return_direct_tool_ends_the_run_but_structured_output_does_not(run):
    escalate = tool("escalate", return_direct=True, description="Ask.")(lambda: "Escalated.")
    graph = agent([tool_call("escalate")], [escalate], None, middleware=[TaskQueueMiddleware()])
    assert run(graph, JOB)["messages"][-1].text == "Escalated."
    answer = tool_call("Total", cents=1)
    options = {"middleware": [TaskQueueMiddleware()], "response_format": ToolStrategy(Total)}
    final = run(agent([answer, [NEXT, DONE] * 2, answer], [], None, **options), JOB)
    assert task_lists(final) == lists(done=JOB["tasks"])


@pytest.mark.parametrize(
    ("question", "calls"),
    [
        ("Visa or Amex?", 2),
        ("Can you give me the order number so I can proceed?", 2),
        ("どのカードですか？", 2),
        ("I need one thing. Please tell me which card to use.", 2),
        ("Shall I proceed with the refund?", 3),
    ],
)
def test_a_question_is_the_last_thing_said_and_a_mere_offer_gets_one_reminder(question, calls):
    graph, prompts = queued([NEXT, *[question] * 5])
    final = graph.invoke(JOB)
    assert len(prompts) == calls and final["messages"][-1].text.endswith(question)
    assert task_lists(final) == lists(["beta"], "alpha")


@pytest.mark.parametrize("then", [[DONE], ["It was declined."]], ids=["claims", "admits"])
def test_a_task_whose_call_a_person_rejected_fails_and_the_next_goes_on(run, thread, then):
    script = [NEXT, tool_call("work", on="a"), *then, [NEXT, DONE], "end"]
    graph, _ = queued(
        script, HumanInTheLoopMiddleware({"work": True}), checkpointer=InMemorySaver()
    )
    run(graph, JOB, thread)
    final = run(graph, Command(resume={"decisions": [{"type": "reject", "message": "no"}]}), thread)
    assert task_lists(final) == lists(done=["beta"], failed=["alpha"])
    assert "rejected" in final["tasks"][0]["result"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(
    ("script", "auto", "failed", "done"),
    [
        ([NEXT, [WORK, DONE], [NEXT, DONE]], False, "alpha", "beta"),
        ([NEXT, [WORK, DONE, NEXT], DONE], False, "alpha", "beta"),
        ([NEXT, [DONE, NEXT, WORK], DONE], False, "beta", "alpha"),
        ([NEXT, [DONE, WORK], [NEXT, DONE]], True, "alpha", "beta"),
    ],
)
def test_a_rejection_in_a_message_with_other_calls_fails_the_right_task(
    thread, mode, script, auto, failed, done
):
    review = HumanInTheLoopMiddleware({"work": True}, interrupt_mode=mode)
    graph, _ = queued([*script, "end"], review, auto_advance=auto, checkpointer=InMemorySaver())
    graph.invoke(JOB, thread)
    answer = {"type": "reject"} if mode == "per_call" else {"decisions": [{"type": "reject"}]}
    final = graph.invoke(Command(resume=answer), thread)
    assert task_lists(final) == lists(done=[done], failed=[failed])
    assert "twice" not in str(task_table(final))


def test_a_guardrail_on_a_later_message_leaves_a_waiting_task_open(thread):
    @before_agent(can_jump_to=["end"])
    def guardrail(state, runtime):
        return (
            {"jump_to": "end", "messages": [AIMessage("No.")]}
            if len(state["messages"]) > 1
            else None
        )

    graph, _ = queued([WORK, "Which card?"], guardrail, checkpointer=InMemorySaver())
    graph.invoke(JOB, thread)
    assert task_lists(graph.invoke({"messages": "Rude."}, thread)) == lists(["beta"], "alpha")


def test_a_call_in_a_reply_that_was_cut_off_never_runs(run):
    call = {**tool_call("work", on="12"), "id": "cut"}
    cut = AIMessage("", tool_calls=[call], response_metadata={"stop_reason": "max_tokens"})
    graph, prompts = queued([cut] * 3, max_reminders=2)
    final = run(graph, {"messages": "Go."})
    assert len(prompts) == 3 and "result of" not in text(final["messages"])
    assert_every_call_answered(final["messages"])


@pytest.mark.parametrize("inherits", [False, True], ids=["middleware", "inherited tool"])
@pytest.mark.parametrize("under_workers", [False, True])
def test_a_subagent_works_only_the_tasks_that_it_adds(run, inherits, under_workers):
    own = ScriptedModel(script=[DONE, NEXT, add("read"), [NEXT, DONE, NEXT], "No refunds."])
    helper = {"name": "helper", "description": "Reads.", "system_prompt": "Read.", "model": own}
    if inherits:
        options = {"tools": [task_management_tool], "state_schema": TaskState}
    else:
        helper["middleware"] = [TaskQueueMiddleware()]
        options = {"middleware": [TaskQueueMiddleware()]}
    ask = tool_call("task", description="Policy?", subagent_type="helper")
    parent = ScriptedModel(script=[NEXT, ask, task_call("mark_failed"), "I could not."])
    deep = create_deep_agent(parent, subagents=[helper], **options)
    job = {**JOB, "tasks": ["alpha"]}
    final = run(task_workers(deep) if under_workers else deep, job, {"recursion_limit": 99})
    assert task_lists(final) == lists(done=["read"] * (not under_workers), failed=["alpha"])


@pytest.mark.parametrize("state", [None, CompactState, TaskState])
def test_the_checkpoints_grow_in_step_with_the_tasks(thread, state):
    sizes = []
    for count in (15, 60):
        with SqliteSaver.from_conn_string(":memory:") as saver:
            graph, _ = queued([WORK, "Did it."] * count, state=state, checkpointer=saver)
            final = graph.invoke({**JOB, "tasks": ["t"] * count}, thread)
            assert graph.get_state(thread).values["messages"] == final["messages"]
            query = "select sum(length(checkpoint)) from checkpoints"
            sizes.append(saver.conn.execute(query).fetchone()[0])
    assert sizes[1] < 6 * sizes[0]


def test_deepagents(run):
    model = ScriptedModel(script=["done!", [NEXT, DONE], [NEXT, DONE], "end"])
    deep = create_deep_agent(model, middleware=[TaskQueueMiddleware(fold_finished=True)])
    changes = {"tasks_to_process": [], "done_tasks": ["alpha", "beta"]}
    final = run(with_verification(deep, changes=changes), JOB)
    assert task_lists(final) == lists(done=["alpha", "beta"])
    assert final["verification"]["differences"] == []


def test_tasks_are_handed_out_in_any_turn(run, thread):
    graph, prompts = queued(["Hello.", WORK, "One.", WORK, "Two."], checkpointer=InMemorySaver())
    run(graph, {"messages": "Hi."}, thread)
    for title in ("alpha", "beta"):
        final = run(graph, {"messages": "Go.", "tasks": [title]}, thread)
    assert [prompt[-1].text for prompt in prompts[1::2]] == ["alpha", "beta"]
    assert task_lists(final) == lists(done=["alpha", "beta"]) and "task_turn" not in final


def test_a_model_that_goes_on_writing_its_call_as_text_is_asked_afresh():
    as_text = '{"name": "work", "arguments": {"on": "a"}}'
    graph, prompts = queued([as_text, as_text, WORK, "Did it."])
    assert task_lists(graph.invoke({**JOB, "tasks": ["alpha"]})) == lists(done=["alpha"])
    assert as_text in text(prompts[1]) and text(prompts[2]) == text(prompts[0])


def test_a_reminder_says_when_a_call_was_only_written_as_text():
    graph, prompts = queued([NEXT, '{"name": "work", "arguments": {"on": "a"}}', "No.", DONE, "."])
    graph.invoke({**JOB, "tasks": ["alpha"]})
    assert ["as text" in prompt[-1].text for prompt in prompts[2:4]] == [True, False]


@pytest.mark.parametrize(
    ("script", "worked"),
    [([WORK, NEXT], True), ([[NEXT, WORK]], True), ([NEXT, WORK, DONE, NEXT], False)],
    ids=["before", "beside", "for an earlier task"],
)
def test_work_that_came_before_its_task_was_taken_is_not_ordered_again(script, worked):
    final = agent([*script, "Stop."], [task_management_tool, work]).invoke(JOB)
    reply = [m.text for m in final["messages"] if m.text.startswith("Your task")][-1]
    assert ("do not repeat" in reply, "Do it now" in reply) == (worked, not worked)


def test_each_reply_of_the_tool_names_the_next_step_and_never_the_tool():
    final = agent([NEXT, NEXT, DONE, NEXT, DONE, "end"]).invoke(JOB)
    replies = [message.text for message in final["messages"] if message.type == "tool"]
    expected = ["Do it now", "call mark_done", "Call get_next", "Do it now", "No task is left"]
    assert all(
        part in reply.splitlines()[-1] for part, reply in zip(expected, replies, strict=True)
    )
    assert "task_management_tool" not in str(replies) and "Done:" not in str(replies)
