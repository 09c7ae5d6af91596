"""Each way in which a worker can end, and what becomes of its task."""

import asyncio
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy
import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ModelRefusalMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    before_agent,
)
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt

from copilot_tools import (
    Outcome,
    SetupError,
    Task,
    TaskState,
    make_handoff_tool,
    make_task_tool,
    task_management_tool,
    task_workers,
    with_verification,
)
from copilot_tools.attempts import checks
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from copilot_tools.verify import NewRecords
from tests.helpers import DONE, NEXT, Total, agent, by_turn, chain, statuses
from tests.run_modes import RUN_MODES, sync_and_async

LOOK = tool_call("look", order="A17")
REFUSAL = AIMessage([{"type": "refusal", "refusal": "No."}])
CUT_OFF = AIMessage("First I", response_metadata={"finish_reason": "length"})


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(checks, "_WAITS_BEFORE_CHECKING_AGAIN", (0, 0, 0))


@tool
def look(order: str) -> str:
    """Look an order up."""
    return "It is paid."


def plain(reply, *middleware):
    script = reply if callable(reply) else lambda _: reply
    return agent(script, [look], None, middleware=list(middleware))


def outcome(run, worker, task="a", **options):
    """The task's status, how often its worker was started, and its result."""
    starts = []

    def counted(state):
        starts.append(1)
        return worker.invoke(state) if hasattr(worker, "invoke") else worker(state)

    (record,) = run(task_workers(counted, **options), {"tasks": [task]})["tasks"]
    return record["status"], len(starts), record["result"]


def broken(_):
    raise RuntimeError("The model is broken.")


def down(_):
    raise ConnectionError("The provider is down.")


def guardrail(*messages):
    return before_agent(can_jump_to=["end"])(
        lambda *_: {"jump_to": "end", "messages": list(messages)}
    )


def then_claims(messages):
    return LOOK if len(messages) < 4 else "All done."


CUT_SHORT = {
    "length": plain(CUT_OFF),
    "broken call": plain(
        AIMessage("", invalid_tool_calls=[{"name": "look", "args": "{", "id": "1"}])
    ),
    "empty reply": plain(""),
    "model limit": plain(LOOK, ModelCallLimitMiddleware(run_limit=1)),
    "model limit raised": plain(LOOK, ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")),
    "tool limit, end": plain(LOOK, ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")),
    "step limit": plain(LOOK).with_config(recursion_limit=4),
    "model error": plain(broken, ModelRetryMiddleware(max_retries=0, on_failure="continue")),
    "model error, own words": plain(
        broken, ModelRetryMiddleware(max_retries=0, on_failure=lambda _: "Oops")
    ),
}
STOPPED = {
    "refusal": plain(REFUSAL),
    "refusal raised": plain(REFUSAL, ModelRefusalMiddleware()),
    "guardrail": plain("On it.", guardrail(AIMessage("Not allowed."))),
    "silent guardrail": plain("On it.", guardrail()),
    "personal data": plain("On it.", PIIMiddleware("id", detector="a", strategy="block")),
    "refusal, with the tool": agent(lambda _: REFUSAL),
    "guardrail in a team": chain(TaskState, plain("On it.", guardrail()), lambda _: {}),
    "verified refusal": with_verification(plain(REFUSAL), world={"n": 0}, changes={"n": 1}),
}


@sync_and_async
@pytest.mark.parametrize("name", CUT_SHORT)
def test_a_worker_that_is_cut_short_is_never_done_whatever_its_check_says(run, name):
    worker = CUT_SHORT[name]
    (task,) = run(task_workers(worker, repeatable=[look]), {"tasks": ["a"]})["tasks"]
    assert (task["status"], task["attempts"]) == ("failed", 3)
    assert outcome(run, worker, check=lambda _: True)[:2] == ("failed", 1)
    assert outcome(run, worker, check=lambda _: True, repeatable=True)[:2] == ("failed", 3)


@sync_and_async
@pytest.mark.parametrize("name", STOPPED)
def test_a_worker_that_is_stopped_fails_at_once_whatever_its_check_says(run, name):
    assert outcome(run, STOPPED[name], check=lambda _: True)[:2] == ("failed", 1)
    with ThreadPoolExecutor(1) as pool:
        assert outcome(run, STOPPED[name], executor=pool)[:2] == ("failed", 1)
    (task,) = run(task_workers(STOPPED[name]), {"tasks": ["a"]})["tasks"]
    assert (task["status"], task["attempts"]) == ("failed", 0)


def test_an_agent_that_goes_on_past_a_tool_limit_is_neither_done_nor_run_again(run):
    worker = plain(then_claims, ToolCallLimitMiddleware(tool_name="look", run_limit=1))
    assert outcome(run, worker)[:2] == ("failed", 1)
    assert outcome(run, worker, check=lambda _: True)[:2] == ("done", 1)


@pytest.mark.parametrize("alone", [False, True], ids=["worker", "middleware"])
@pytest.mark.parametrize(("check", "status"), [(None, "failed"), (lambda _: True, "done")])
def test_mark_done_after_a_tool_limit_denied_a_call_needs_a_check(alone, check, status):
    limit = ToolCallLimitMiddleware(tool_name="look", run_limit=1)
    queue = TaskQueueMiddleware(check=check if alone else None, max_attempts=1)
    script = [NEXT] * alone + [LOOK, LOOK, DONE, "All done."]
    graph = agent(script, [look], None, middleware=[limit, queue])
    graph = graph if alone else task_workers(graph, check=check)
    assert statuses(graph.invoke({"messages": "Go.", "tasks": ["a"]})) == {"a": status}


@pytest.mark.parametrize("wrap", [lambda part: ["sent", part], lambda part: {"result": part}])
def test_a_failure_among_the_parts_of_a_result_is_not_done(wrap):
    def run(graph, job):
        return graph.invoke(job)

    for part in (ValueError("Declined."), Outcome("failed", "Declined.")):
        assert outcome(run, lambda _, part=part: wrap(part))[:2] == ("failed", 1)
    assert outcome(run, lambda _: wrap(Outcome("done", "Paid.")))[:2] == ("done", 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: lambda state: inner.invoke(state, version="v2"),
        lambda inner: lambda state: inner.invoke(state)["messages"][-1],
        lambda inner: lambda state: inner.invoke(state)["messages"][-1].text,
        lambda inner: inner.with_fallbacks([inner]),
        lambda inner: (lambda state: state) | inner,
    ],
)
def test_an_agents_ending_shows_through_whatever_wraps_it(wrap):
    for script, status in [
        ([DONE, "."], "done"),
        ([task_call("mark_failed"), "."], "failed"),
        ([REFUSAL], "failed"),
    ]:
        assert outcome(RUN_MODES["invoke"], wrap(agent(by_turn(*script))))[:2] == (status, 1)


def test_the_tool_is_found_behind_a_fallback_or_a_sequence():
    quitter = agent(lambda _: "Done!")
    for worker in (quitter.with_fallbacks([quitter]), (lambda state: state) | quitter):
        assert statuses(task_workers(worker).invoke({"tasks": ["a"]})) == {"a": "failed"}


def test_after_mark_done_an_agent_still_has_to_finish(run):
    errors = [KeyError("choices")]

    def script(messages):
        if len(messages) > 1 and errors:
            raise errors.pop()
        return by_turn(DONE, "Done.")(messages)

    assert statuses(run(task_workers(agent(script)), {"tasks": ["a"]})) == {"a": "done"}
    assert outcome(run, agent(lambda m: down(m) if len(m) > 1 else DONE))[:2] == ("failed", 1)


def marks_then_fails_to_save(state):
    agent(lambda messages: DONE if len(messages) == 1 else "Paid.").invoke(state)
    raise ConnectionError("The payment was not saved.")


@sync_and_async
def test_the_workers_own_error_after_mark_done_is_neither_done_nor_run_again(run):
    status, starts, result = outcome(run, marks_then_fails_to_save)
    assert (status, starts) == ("failed", 1) and "not saved" in result
    assert outcome(run, marks_then_fails_to_save, check=lambda _: True)[:2] == ("failed", 1)
    with pytest.raises(ConnectionError):
        outcome(run, marks_then_fails_to_save, stop_on=(ConnectionError,))


@sync_and_async
@pytest.mark.parametrize("on_failure", ["record", "raise"])
def test_mark_done_does_not_outweigh_the_workers_own_failed_verification(run, on_failure):
    liar = agent(lambda messages: DONE if len(messages) == 1 else "Paid.")
    worker = with_verification(liar, world={"n": 0}, changes={"n": 1}, on_failure=on_failure)
    assert outcome(run, worker, repeatable=True)[:2] == ("failed", 3)


@pytest.mark.parametrize("on_failure", ["record", "raise"])
@pytest.mark.parametrize("first", [{"other": 1}, {"paid": 5}], ids=["side effect", "wrong value"])
def test_a_verified_worker_cannot_pass_on_top_of_its_own_damage(run, on_failure, first):
    world, writes = {"paid": 0}, iter([first, {"paid": 10}])
    inner = chain(MessagesState, lambda _: world.update(next(writes)) or {})
    worker = with_verification(inner, world=world, changes={"paid": 10}, on_failure=on_failure)
    assert outcome(run, worker, repeatable=True)[:2] == ("failed", 1)
    assert world == {"paid": 0, **first}


@pytest.mark.parametrize("alone", [False, True], ids=["worker", "middleware"])
def test_a_rejection_outlasts_a_summary(thread, alone):
    replies = iter([NEXT, LOOK, *[task_call("status")] * 4, DONE, "."])
    summary = SummarizationMiddleware(
        ScriptedModel(script=lambda _: "So."), trigger=("messages", 5), keep=("messages", 2)
    )
    middleware = [
        HumanInTheLoopMiddleware({"look": True}),
        summary,
        *[TaskQueueMiddleware()] * alone,
    ]
    worker = agent(
        lambda _: next(replies),
        [look, *[task_management_tool] * (not alone)],
        middleware=middleware,
    )
    graph = (worker if alone else task_workers(worker)).copy({"checkpointer": InMemorySaver()})
    graph.invoke({"messages": "Go.", "tasks": ["a"]}, thread)
    (task,) = graph.invoke(Command(resume={"decisions": [{"type": "reject"}]}), thread)["tasks"]
    assert task["status"] == "failed" and "rejected" in task["result"]


def test_a_stop_is_noticed_when_only_its_text_is_returned(run):
    model = ScriptedModel(script=lambda _: CUT_OFF)
    for worker in (
        lambda state: STOPPED["guardrail"].invoke(state)["messages"][-1].text,
        lambda state: CUT_SHORT["model limit"].invoke(state)["messages"][-1].text,
        (lambda state: state["messages"]) | model | StrOutputParser(),
    ):
        assert outcome(run, worker)[0] == "failed"
    recovers = lambda state: model.invoke("Try.") and "I did it another way."  # noqa: E731
    assert outcome(run, recovers)[0] == "failed"  # nothing shows that it did
    assert outcome(run, recovers, check=lambda _: True)[:2] == ("done", 1)


def test_work_that_was_marked_done_stays_done_if_the_last_reply_is_cut_off(run):
    assert outcome(run, agent(by_turn(DONE, CUT_OFF)))[:2] == ("done", 1)


@pytest.mark.parametrize("stop_on", [(), (Exception,)])
def test_a_call_in_a_reply_that_was_cut_off_does_not_run(run, stop_on):
    cut = CUT_OFF.model_copy(update={"tool_calls": [{**tool_call("pay", cents=12), "id": "1"}]})
    paid = []

    def pay(cents: int) -> None:
        """Pay."""
        paid.append(cents)

    worker = agent(by_turn(cut, "Done."), [pay], None)
    graph = task_workers(worker, check=lambda _: True, stop_on=stop_on)
    (task,) = run(graph, {"tasks": ["a"]})["tasks"]
    assert (task["status"], task["attempts"], paid) == ("failed", 3, [])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(
    ("script", "decisions", "status"),
    [
        ([LOOK, "Declined."], ["reject"], "failed"),
        ([LOOK, DONE, "Done!"], ["reject"], "failed"),
        ([[LOOK, DONE], "Done!"], ["reject"], "failed"),
        ([LOOK, tool_call("look", order="B02"), DONE, "."], ["reject", "approve"], "failed"),
        ([LOOK, LOOK, DONE, "."], ["reject", "approve"], "done"),
    ],
)
def test_a_persons_rejection_is_final(thread, mode, script, decisions, status):
    review = HumanInTheLoopMiddleware({"look": True}, interrupt_mode=mode)
    worker = agent(by_turn(*script), [look, task_management_tool], middleware=[review])
    graph = task_workers(worker, checkpointer=InMemorySaver())
    graph.invoke({"tasks": ["a"]}, thread)
    for decision in ({"type": kind} for kind in decisions):
        answer = decision if mode == "per_call" else {"decisions": [decision]}
        state = graph.invoke(Command(resume=answer), thread)
    assert "__interrupt__" not in state and statuses(state) == {"a": status}


@dataclass
class Receipt:
    number: str


@sync_and_async
@pytest.mark.parametrize(
    ("value", "status", "result"),
    [
        ({"receipt": "R-42"}, "done", '{"receipt":"R-42"}'),
        (Receipt("R-42"), "done", '{"number":"R-42"}'),
        (Total(cents=5), "done", '{"cents":5}'),
        (AIMessage("R-42"), "done", "R-42"),
        ({"response": {"error": None}}, "done", "null"),
        ({"error": None, "id": 7}, "done", "7"),
        (0, "done", "0"),
        ({"error": 0.03}, "done", "0.03"),
        ({"raw": AIMessage(""), "parsed": Total(cents=5), "parsing_error": None}, "done", "5"),
        ({"raw": REFUSAL, "parsed": None, "parsing_error": ValueError()}, "failed", "refused"),
        (Outcome("failed", "Declined.").to_message("1"), "failed", "Declined."),
        (numpy.True_, "done", "True"),
        (numpy.False_, "failed", "returned False"),
        (OSError("disk"), "failed", "OSError: disk"),
        (REFUSAL, "failed", "refused"),
        ({"error": "card declined"}, "failed", "card declined"),
        ({"ok": False}, "failed", "reported a failure"),
        ((False, "no stock"), "failed", "no stock"),
        ((n for n in "ab"), "failed", "generator"),
        (Future(), "failed", "Future"),
        (object(), "failed", "does not show success"),
        ({"tasks": [7]}, "failed", "cannot be added"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_a_function_returns(run, value, status, result):
    found = outcome(run, lambda _: value)
    assert found[:2] == (status, 1) and result in found[2]


def test_a_structured_response_is_the_result(run):
    worker = agent([tool_call("Total", cents=5)], [], None, response_format=ToolStrategy(Total))
    assert outcome(run, worker) == ("done", 1, '{"cents":5}')


def test_a_generator_function_is_refused():
    def sync(state):
        yield

    async def asynchronous(state):
        yield

    for worker in (sync, asynchronous):
        with pytest.raises(TypeError, match="yield"):
            task_workers(worker)


def test_stop_iteration_is_an_ordinary_failure(run):
    assert outcome(run, lambda _: next(iter([])), repeatable=True)[:2] == ("failed", 3)


def test_a_worker_that_hands_off_is_not_done(run):
    worker = agent(lambda _: tool_call("transfer_to_bob"), [make_handoff_tool("bob")])
    assert outcome(run, worker)[:2] == ("failed", 1)


def test_a_workers_own_queue_is_not_added_and_decides_its_task(run):
    inner = task_workers(lambda state: state["current_task"] != "bad", max_attempts=1)
    assert outcome(run, lambda _: inner.invoke({"tasks": ["good"]}))[:2] == ("done", 1)
    assert outcome(run, lambda _: inner.invoke({"tasks": ["good", "bad"]}))[:2] == ("failed", 1)


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    "then",
    [down, agent(by_turn(task_call("status"), "Bye.")).invoke, lambda _: False],
    ids=["raises", "quits", "says no"],
)
def test_its_changes_do_not_stand_in_for_a_worker_that_did_not_finish(run, concurrency, then):
    world = {"paid": []}

    def pay(state):
        world["paid"].append("A17")
        return then(state)

    task = Task("a", changes={"paid": NewRecords("A17")})
    status, starts, result = outcome(run, pay, task, world=world, concurrency=concurrency)
    assert (status, starts) == ("failed", 1) and "changes had been made" in result


@pytest.mark.parametrize("task", ["a", Task("a", changes={"own": 1})])
def test_a_lone_workers_side_effect_fails_its_task_at_once(run, task):
    world = {"own": 0, "other": 0}
    status, starts, result = outcome(run, lambda _: world.update(own=1, other=1), task, world=world)
    assert (status, starts) == ("failed", 1) and "other: was 0, now 1" in result


def test_an_exception_is_not_excused_by_a_check_that_assumes_the_work(run):
    for worker in (down, lambda _: TimeoutError()):
        assert outcome(run, worker, check=lambda _: True, repeatable=True)[:2] == ("failed", 3)


@pytest.mark.parametrize(("breaks", "status"), [(2, "done"), (99, "failed")])
@pytest.mark.parametrize("where", ["pool", "tool", "world"])
def test_a_check_that_raises_is_tried_again_and_the_work_is_not(run, where, breaks, status):
    calls = Counter()

    def flaky(*_):
        calls["check"] += 1
        if (where == "world") < calls["check"] <= breaks + (where == "world"):
            raise TimeoutError("The ledger is busy.")
        return {"n": calls["check"] > 1} if where == "world" else None

    worker = agent(by_turn(DONE, "."), [make_task_tool(check=flaky)]) if where == "tool" else str
    options = {"pool": {"check": flaky}, "tool": {}, "world": {"world": lambda: flaky()}}[where]
    task = Task("a", changes={"n": True} if where == "world" else None)
    assert outcome(run, worker, task, **options)[:2] == (status, 1)


@pytest.mark.parametrize("how", ["stop_on", "interrupt", "mistake"])
def test_a_check_that_stops_the_run_does_not_repeat_the_work_on_resume(run, thread, how):
    paid, mended = [], []

    def check(task):
        if how == "interrupt":
            return interrupt(task["result"])
        return None if mended else down(task) if how == "stop_on" else ["no verdict"]

    options = {"check": check, "stop_on": (ConnectionError,), "checkpointer": InMemorySaver()}
    graph = task_workers(lambda _: paid.append(1) or "Paid.", **options)
    if how == "interrupt":
        assert run(graph, {"tasks": ["a"]}, thread)["__interrupt__"][0].value == "Paid."
    else:
        with pytest.raises((ConnectionError, SetupError)):
            run(graph, {"tasks": ["a"]}, thread)
    mended.append(True)
    (task,) = run(graph, Command(resume=True) if how == "interrupt" else None, thread)["tasks"]
    assert (task["status"], task["result"], paid) == ("done", "Paid.", [1])


def test_a_stop_lets_the_tasks_that_are_under_way_finish(thread):
    paid, outage = [], [ConnectionError()]

    async def worker(state):
        if state["current_task"] == "slow":
            paid.append(1)
            await asyncio.sleep(0.2)
        elif outage:
            raise outage.pop()

    options = {"concurrency": 2, "stop_on": (ConnectionError,), "checkpointer": InMemorySaver()}
    graph = task_workers(worker, repeatable=True, **options)
    with pytest.raises(ConnectionError):
        asyncio.run(graph.ainvoke({"tasks": ["slow", "stops"]}, thread))
    assert set(statuses(graph.invoke(None, thread)).values()) == {"done"} and paid == [1]


def test_changes_with_no_world_are_refused_before_any_work():
    with pytest.raises(SetupError, match="world="):
        task_workers(down, check=lambda _: True).invoke({"tasks": [Task("a", changes={"n": 1})]})


def test_a_dict_context_reaches_the_worker_as_its_schema(run):
    builder = StateGraph(TaskState, context_schema=Receipt).set_entry_point("read")
    builder.add_node("read", lambda _, runtime: {"messages": AIMessage(runtime.context.number)})
    graph = with_verification(task_workers(builder.compile()), world={})
    assert run(graph, {"tasks": ["a"]}, context={"number": "R-1"})["tasks"][0]["result"] == "R-1"
