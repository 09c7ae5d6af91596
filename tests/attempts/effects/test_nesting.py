"""Workers, the middleware and the wrapper inside one another; replay and trials around them all."""

from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelCallLimitMiddleware, before_model
from langchain_core.messages import AIMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.func import task
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import CachePolicy, Command, RetryPolicy, interrupt
from langgraph_swarm import create_handoff_tool

from copilot_tools import (
    QueueControl,
    SetupError,
    Task,
    TaskState,
    VerificationError,
    run_trials,
    task_management_tool,
    task_workers,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from copilot_tools.verify import Allow, Ask, AtLeast, AtMost, Forbid, Require, replay
from tests.attempts.effects.hosts import THREAD, Job, Killed, calls, mail, on_each_host, pay
from tests.helpers import DONE, NEXT, agent, by_turn, chain, found, statuses
from tests.run_modes import sync_and_async

TO_ANN = calls(mail=[{"to": "ann"}])


def mailer(outside, fails=()):
    def worker(state):
        outside.mail(state["current_task"])
        return state["current_task"] not in fails

    return worker


@sync_and_async
def test_workers_send_their_own_calls_and_the_report_knows_them(outside, saver, run):
    workers = task_workers(mailer(outside), effects=outside.effects, checkpointer=saver)
    tasks = [Task(name, changes=calls(mail=[{"to": name}])) for name in "ab"]
    state = run(with_verification(workers, effects=outside.effects), {"tasks": tasks}, THREAD)
    assert state["verification"]["passed"] and len(state["verification"]["effects"]) == 2
    assert outside.sent == [("mail", "a"), ("mail", "b")]


def test_a_wrapper_that_lists_no_effect_leaves_the_calls_to_the_tasks(outside):
    workers = task_workers(mailer(outside), effects=outside.effects)
    state = with_verification(workers).invoke({"tasks": [Task("ann", changes=TO_ANN)]})
    assert state["verification"]["passed"] and outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_runs_limit_holds_across_tasks_that_send_for_themselves(outside, concurrency):
    workers = task_workers(mailer(outside), effects=outside.effects, concurrency=concurrency)
    verified = with_verification(workers, effects=outside.effects, rules=[AtMost(2, outside.mail)])
    state = verified.invoke({"tasks": list("abcd")})
    assert len(outside.sent) == list(statuses(state).values()).count("done") == 2


def test_a_task_may_not_send_what_the_run_does_not_expect(outside):
    workers = task_workers(mailer(outside), effects=outside.effects)
    verified = with_verification(workers, effects=outside.effects, changes=TO_ANN)
    assert statuses(verified.invoke({"tasks": ["bob", "ann"]})) == {"bob": "failed", "ann": "done"}
    assert outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("fails", [(), ("b",)], ids=["passes", "fails"])
def test_what_only_the_wrapper_lists_waits_for_the_whole_turn(outside, saver, fails):
    workers = task_workers(mailer(outside, fails), checkpointer=saver)
    verified = with_verification(workers, effects=outside.effects, rules=[Allow(outside.mail)])
    state = verified.invoke({"tasks": ["a", "b"]}, THREAD)
    assert set(statuses(state).values()) == {"failed" if fails else "done"}
    assert outside.sent == ([] if fails else [("mail", "a"), ("mail", "b")])
    listed = [call["status"] for task in state["tasks"] for call in task.get("effects", ())]
    assert listed == ["sent"] * len(outside.sent)


def test_a_retry_of_such_a_turn_sends_each_call_once(outside, saver):
    fails = ["b"]
    workers = task_workers(mailer(outside, fails), checkpointer=saver, repeatable=True)
    verified = with_verification(workers, effects=outside.effects, rules=[Allow(outside.mail)])
    verified.invoke({"tasks": ["a", "b"]}, THREAD)
    fails.clear()
    QueueControl(verified, THREAD).retry()
    assert verified.invoke(None, THREAD)["verification"]["passed"]
    assert sorted(outside.sent) == [("mail", "a"), ("mail", "b")]


@pytest.mark.parametrize("ending", ["cancel", "mark_done"])
def test_the_bare_tools_task_has_its_calls_unless_it_is_called_off(outside, ending):
    script = [task_call("add_tasks", new_tasks=["Mail"]), NEXT, mail(), task_call(ending), "Done."]
    inner = agent(script, [task_management_tool, outside.mail])
    verified = with_verification(inner, effects=outside.effects, rules=[Allow(outside.mail)])
    state = verified.invoke({"messages": "Go."})
    assert state["verification"]["passed"]
    assert len(outside.sent) == len(state["tasks"][0].get("effects", ())) == (ending == "mark_done")


def test_the_bare_tools_task_is_not_done_if_its_call_is_dropped(outside):
    inner = agent([NEXT, mail("bob"), DONE, "Done."], [task_management_tool, outside.mail])
    verified = with_verification(inner, effects=outside.effects, changes=TO_ANN)
    state = verified.invoke({"messages": "Go.", "tasks": ["Mail"]})
    assert statuses(state) == {"Mail": "failed"} and not outside.sent


def test_a_turn_that_waits_keeps_its_calls_for_the_next(outside, saver):
    script = [NEXT, mail(), "How much shall I pay?", pay(), DONE, "Done."]
    inner = agent(script, [task_management_tool, *outside.effects], checkpointer=saver)
    verified = with_verification(inner, effects=outside.effects, rules=[Allow("<effects>")])
    report = verified.invoke({"messages": "Go.", "tasks": ["Refund"]}, THREAD)["verification"]
    assert report["waiting"] and report["effects"][0]["status"] == "held" and not outside.sent
    assert verified.invoke({"messages": "Five."}, THREAD)["verification"]["passed"]
    assert outside.sent == [("mail", "ann"), ("pay", 1, 500)]


def test_a_new_message_in_place_of_an_approval_drops_the_call(outside, saver):
    script = [mail("bob"), "Asked.", "Fine.", mail(), "Asked."]
    job = Job("wrapper", script, outside.effects, saver=saver, rules=[Ask(outside.mail)]).start()
    report = job.graph.invoke({"messages": "No, wait."}, THREAD)["verification"]
    assert 'calls of "mail" were dropped' in str(report["warnings"])
    job.graph.invoke({"messages": "Mail Ann."}, THREAD)
    assert job.resume({"decisions": [{"type": "approve"}]}).is_done
    assert outside.sent == [("mail", "ann")]


def test_each_turn_sends_only_its_own_calls(outside, saver):
    script = [mail(), "Done.", "Hello.", mail(), "Done."]
    job = Job("wrapper", script, outside.effects, saver=saver, rules=[Allow(outside.mail)])
    assert [len(job.start().effects) for _ in range(3)] == [1, 0, 1]
    assert len(set(outside.keys)) == 2


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_node_that_is_tried_again_leaves_one_call(outside, saver, is_nested):
    errors = [ConnectionError()]
    inner = chain(MessagesState, lambda _: outside.mail("ann") and {})

    def node(state):
        inner.invoke(state) if is_nested else outside.mail("ann")
        if errors:
            raise errors.pop()

    builder = StateGraph(MessagesState).add_node(node, retry_policy=RetryPolicy(initial_interval=0))
    graph = builder.set_entry_point("node").compile(saver)
    with_verification(graph, effects=outside.effects, changes=TO_ANN).invoke(
        {"messages": []}, THREAD
    )
    assert outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("keeps_steps", [None, False])
def test_a_function_that_pauses_after_a_graph_leaves_one_call_of_each(outside, saver, keeps_steps):
    inner = chain(MessagesState, lambda _: outside.mail("ann") and {}, checkpointer=keeps_steps)

    def worker(state):
        inner.invoke({"messages": []})
        outside.pay(1, 500)
        interrupt("Sure?")

    workers = task_workers(worker, effects=outside.effects, checkpointer=saver)
    workers.invoke({"tasks": ["Go"]}, THREAD)
    workers.invoke(Command(resume="Yes."), THREAD)
    assert outside.sent == [("mail", "ann"), ("pay", 1, 500)]


@pytest.mark.parametrize("host", ["workers", "wrapper"])
def test_a_kill_between_holding_a_call_and_storing_its_step_leaves_one(host, outside, saver):
    put_writes = saver.put_writes
    deaths = [Killed()]

    def dying(config, writes, *args):
        if deaths and "is held" in repr(writes):
            raise deaths.pop()
        return put_writes(config, writes, *args)

    saver.put_writes = dying
    job = Job(host, [mail(), "Done."], outside.effects, saver=saver, rules=[Allow(outside.mail)])
    with pytest.raises(Killed):
        job.start()
    job.resume()
    assert outside.sent == [("mail", "ann")]


def inner_workers(outside, lists):
    effects = outside.effects if lists else ()
    model = ScriptedModel(script=by_turn(mail(), "Done."))
    plain = create_agent(model, outside.effects)
    middleware = [TaskQueueMiddleware(effects=effects)]
    queue = task_workers(plain, effects=effects)
    return {
        "middleware": create_agent(model, outside.effects, middleware=middleware),
        "wrapper": with_verification(plain, effects=effects, changes=TO_ANN if lists else None),
        "queue": lambda _: queue.invoke({"tasks": ["Mail"]}),
    }


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize("kind", ["middleware", "wrapper", "queue"])
def test_nothing_inside_an_attempt_sends_before_that_is_checked(outside, saver, kind, lists):
    verdicts = iter([False, True])
    options = {"check": lambda _: next(verdicts), "repeatable": True, "checkpointer": saver}
    workers = task_workers(inner_workers(outside, lists)[kind], effects=outside.effects, **options)
    (record,) = workers.invoke({"tasks": ["Go"]}, THREAD)["tasks"]
    assert (record["status"], record["attempts"], outside.sent) == ("done", 1, [("mail", "ann")])


@pytest.mark.parametrize("kind", ["middleware", "wrapper", "queue"])
def test_so_the_workers_around_must_list_the_effect(outside, kind):
    with pytest.raises(SetupError, match="task_workers around this"):
        task_workers(inner_workers(outside, True)[kind]).invoke({"tasks": ["Go"]})


def test_the_rules_of_a_workers_own_middleware_hold_too(outside):
    middleware = [TaskQueueMiddleware(effects=outside.effects, rules=[Forbid(outside.pay)])]
    model = ScriptedModel(script=[pay(), mail(), "Done."])
    worker = create_agent(model, outside.effects, middleware=middleware)
    state = task_workers(worker, effects=outside.effects).invoke(
        {"tasks": [Task("Go", changes=TO_ANN)]}
    )
    assert statuses(state) == {"Go": "done"} and outside.sent == [("mail", "ann")]


def test_a_handoff_carries_the_held_calls_to_the_agent_that_ends_the_task(outside):
    def member(name, script, *tools):
        middleware = [TaskQueueMiddleware(effects=outside.effects)]
        model = ScriptedModel(script=script)
        return create_agent(model, [*outside.effects, *tools], middleware=middleware, name=name)

    first = member("a", [mail(), tool_call("transfer_to_b")], create_handoff_tool(agent_name="b"))
    builder = StateGraph(TaskState).add_node(first).add_node(member("b", [pay(), "Done."]))
    state = builder.set_entry_point("a").compile().invoke({"messages": "Go.", "tasks": ["Refund"]})
    assert statuses(state) == {"Refund": "done"}
    assert outside.sent == [("mail", "ann"), ("pay", 1, 500)]


@pytest.mark.parametrize("goal", [{"changes": TO_ANN}, {"reference": [mail()]}], ids=list)
class TestEvaluation:
    @pytest.mark.parametrize(
        "log, kinds", [([mail()], []), ([mail("bob")], ["wrong"]), ([], ["missing"])], ids=str
    )
    def test_replay_compares_calls_and_sends_none(self, outside, goal, log, kinds):
        report = replay(log, world={}, make_tools=lambda _: outside.effects, **goal)
        assert [kind for kind, _ in found(report)] == kinds and not outside.sent

    def test_replay_finds_a_call_that_nobody_expected(self, outside, goal):
        report = replay([mail(), pay()], world={}, make_tools=lambda _: outside.effects, **goal)
        assert found(report) == [("side_effect", ("<effects>", "pay", 0))]

    @on_each_host
    @pytest.mark.parametrize("to", ["ann", "bob"])
    def test_trials_compare_calls_and_send_none(self, outside, goal, host, to):
        def make_graph(_):
            if host == "wrapper":  # a trial is a verification itself
                return create_agent(ScriptedModel(script=[mail(to), "Done."]), outside.effects)
            return Job(host, [mail(to), "Done."], outside.effects, rules=[Ask(outside.mail)]).graph

        job = {"messages": "Go.", "tasks": ["Mail"]}
        trials = run_trials(make_graph, job, k=2, world={}, **goal)
        assert bool(trials) == (to == "ann") and not outside.sent


@sync_and_async
def test_a_task_function_keeps_one_call_through_its_retries_and_a_pause(outside, saver, run):
    errors = [ConnectionError()] * 2

    @task(retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    def notify():
        outside.mail("ann")
        if errors:
            raise errors.pop()

    def worker(state):
        notify().result()
        interrupt("Sure?")

    workers = task_workers(worker, effects=outside.effects, checkpointer=saver)
    run(workers, {"tasks": ["Go"]}, THREAD)
    run(workers, Command(resume="Yes."), THREAD)
    assert outside.sent == [("mail", "ann")]


def test_a_node_that_makes_a_call_is_not_cached(outside):
    builder = StateGraph(MessagesState).set_entry_point("mail")
    policy = CachePolicy(key_func=lambda _: "same")
    builder.add_node("mail", lambda _: outside.mail("ann") and {}, cache_policy=policy)
    workers = task_workers(builder.compile(cache=InMemoryCache()), effects=outside.effects)
    workers.invoke({"tasks": ["a", "b"]})
    assert len(outside.sent) == 2


@pytest.mark.parametrize("arrived", [False, True])
def test_a_retry_sends_what_a_turn_has_left_and_runs_no_worker(outside, saver, arrived):
    ran = []

    def worker(state):
        ran.append(state["current_task"])
        outside.pay(len(ran), 500)
        outside.mail(state["current_task"])
        return "Asked."

    outside.troubles["mail"] = [TimeoutError()]
    workers = task_workers(worker, checkpointer=saver, repeatable=True)
    verified = with_verification(workers, effects=outside.effects, rules=[Allow("<effects>")])
    assert set(statuses(verified.invoke({"tasks": ["a", "b"]}, THREAD)).values()) == {"failed"}
    QueueControl(verified, THREAD).retry(["a"], arrived=arrived)
    state = verified.invoke(None, THREAD)
    assert state["verification"]["passed"] and ran == ["a", "b"]
    assert [(task["status"], task["result"]) for task in state["tasks"]] == [("done", "Asked.")] * 2
    first = [("pay", 1, 500), *[("mail", "a")] * (2 - arrived)]
    assert outside.sent == [*first, ("pay", 2, 500), ("mail", "b")]


@pytest.mark.parametrize("on_failure", ["record", "raise"])
def test_a_later_turn_neither_repeats_those_calls_nor_says_they_were_dropped(
    outside, saver, on_failure
):
    outside.troubles["mail"] = [TimeoutError()]
    workers = task_workers(mailer(outside), checkpointer=saver, repeatable=True)
    options = {"effects": outside.effects, "rules": [Allow(outside.mail)], "on_failure": on_failure}
    verified = with_verification(workers, **options)
    for given in ({"tasks": ["a"]}, {"messages": "Hello."}, None):
        if given is None:
            QueueControl(verified, THREAD).retry(["a"])
        with suppress(VerificationError):
            verified.invoke(given, THREAD)
        assert "dropped" not in repr(verified.get_state(THREAD).values)
    assert outside.sent == [("mail", "a")]


def test_calls_are_still_held_while_a_person_looks_at_a_failed_report(outside, saver):
    world = {"a": 0}
    options = {"world": world, "changes": {"a": 1, **TO_ANN}, "on_failure": "interrupt"}
    job = Job("wrapper", [mail(), "Done."], outside.effects, saver=saver, **options).start()
    (pause,) = job.state["__interrupt__"]
    assert pause.value["verification"]["effects"][0]["status"] == "held"
    assert "dropped" not in pause.value["text"] and not outside.sent
    world["a"] = 1
    assert job.resume("Mended.").is_done and outside.sent == [("mail", "ann")]


def test_a_require_that_would_come_after_the_sending_is_refused(outside):
    workers = task_workers(mailer(outside), effects=outside.effects)
    verified = with_verification(workers, effects=outside.effects, rules=[Require(bool, "Any.")])
    with pytest.raises(SetupError, match="judged after"):
        verified.invoke({"tasks": ["a"]})
    assert not outside.sent


@pytest.mark.parametrize("host, node", [("wrapper", "run"), ("middleware", "model")])
def test_another_branch_of_a_chat_is_checked_by_itself(outside, saver, host, node):
    script = [mail("bob"), "Done.", pay(), "Done.", mail("cy"), "Done."]
    options = {"rules": [Allow(outside.mail), AtLeast(1, outside.mail)], "max_attempts": 1}
    job = Job(host, script, outside.effects, saver=saver, **options).start()
    fork = [s for s in job.graph.get_state_history(THREAD) if s.next == (node,)][-1].config
    for passes in (False, True):
        job.state = job.graph.invoke(None, fork)
        assert job.is_done == passes
    assert outside.sent == [("mail", "bob"), ("mail", "cy")]


@before_model(can_jump_to=["end"])
def guardrail(state, runtime):
    return {"jump_to": "end"} if state["messages"][-1].type == "tool" else None


@pytest.mark.parametrize(
    "middleware, last",
    [
        (guardrail, "Done."),
        (ModelCallLimitMiddleware(run_limit=1), "Done."),
        (AgentMiddleware(), AIMessage("I have", response_metadata={"finish_reason": "length"})),
    ],
    ids=["guardrail", "limit", "cut off"],
)
def test_a_verified_agent_that_was_stopped_sends_nothing(outside, middleware, last):
    inner = create_agent(
        ScriptedModel(script=[mail(), last]), outside.effects, middleware=[middleware]
    )
    verified = with_verification(inner, effects=outside.effects, changes=TO_ANN)
    report = verified.invoke({"messages": "Go."})["verification"]
    assert "was not finished" in report["differences"][0]["rule"] and not outside.sent


@pytest.mark.parametrize("host", ["middleware", "wrapper"])
def test_a_right_call_that_was_dropped_must_be_made_again(outside, host):
    world = {"a": 0}

    def mend() -> str:
        """Mend it."""
        world["a"] = 1
        return "Mended."

    script = [mail(), pay(), "Done.", tool_call("mend"), "Done.", mail(), "Done."]
    options = {"world": world, "changes": {"a": 1}, "ignore": {"<effects>.mail": "any"}}
    job = Job(host, script, outside.effects, [mend, *outside.effects], **options).start()
    assert job.is_done and outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("words", ["Which address is hers?", "Shall I go ahead?"])
def test_a_call_that_is_made_again_after_an_answer_or_a_reminder_is_sent_once(
    outside, saver, words
):
    job = Job(
        "middleware", [mail(), words, mail(), DONE, "Done."], outside.effects, saver=saver
    ).start()
    if not job.is_done:
        job.input = {"messages": "The usual one."}
        job.start()
    assert job.is_done and outside.sent == [("mail", "ann")]


def test_an_ignore_for_the_world_hides_no_call(outside):
    options = {"world": {"a": {"mail": 1}}, "ignore": {"*.mail": "a counter"}, "max_attempts": 1}
    assert not Job("wrapper", [mail(), "Done."], outside.effects, **options).start().is_done
