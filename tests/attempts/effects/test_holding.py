"""A call is held, judged as a change, and sent only if the work passes."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_plus

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from copilot_tools import (
    Refused,
    SetupError,
    Task,
    TaskState,
    VerificationState,
    effect,
    get_current_task,
    journal,
    make_task_tool,
    task_management_tool,
    task_table,
    task_workers,
    verification_node,
    with_verification,
)
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.testing import ScriptedModel, task_call, tool_call
from copilot_tools.verify import (
    Allow,
    Ask,
    AtLeast,
    AtMost,
    Forbid,
    NewRecords,
    Number,
    Only,
    Regex,
    Require,
)
from tests.attempts.effects.hosts import THREAD, Job, calls, mail, on_each_host, on_task_hosts, pay
from tests.helpers import DONE, NEXT, agent, chain, statuses, write_files
from tests.run_modes import sync_and_async

TO_ANN = calls(mail=[{"to": "ann"}])


@on_each_host
def test_the_wrong_call_is_dropped_and_the_right_one_is_sent_once(host, outside, run):
    script = [mail("bob"), "Done.", mail("ann"), "Done."]
    job = Job(host, script, outside.effects, changes=TO_ANN).start(run)
    assert outside.sent == [("mail", "ann")]
    assert job.is_done
    assert job.effects == [
        {"name": "mail", "args": {"to": "ann"}, "status": "sent", "result": "mail ok"}
    ]
    assert "Requested: The call of mail is held" in job.shown_to_model
    assert "<effects>.mail[0].to" in job.shown_to_model


@on_each_host
@pytest.mark.parametrize(
    "made", [[], [mail("bob")], [mail(), mail()], [mail(), pay()], [[mail(), mail()]]], ids=str
)
def test_nothing_is_sent_unless_the_calls_are_just_those_expected(host, outside, made):
    job = Job(host, [*made, "Done."], outside.effects, changes=TO_ANN, max_attempts=1).start()
    assert (outside.sent, job.is_done, job.effects) == ([], False, [])


@pytest.mark.parametrize(
    "form", [[{"to": Regex("a.*")}], NewRecords({"to": "ann"}), {0: {"to": "ann"}}], ids=str
)
@pytest.mark.parametrize("to", ["ann", "bob"])
def test_expected_calls_can_be_written_as_new_rows_are(outside, form, to):
    options = {"changes": calls(mail=form), "max_attempts": 1}
    job = Job("workers", [mail(to), "Done."], outside.effects, **options).start()
    assert job.is_done == bool(outside.sent) == (to == "ann")


@on_each_host
@sync_and_async
def test_a_refusal_reaches_the_model_at_once(host, outside, run):
    rules = [Allow(outside.pay, to={"customer": 1}), AtMost(1, outside.pay)]
    script = [pay(2), mail(), pay(1), "Done."]
    job = Job(host, script, outside.effects, rules=rules, max_attempts=1)
    job.start(run)
    errors = [m.text for m in job.prompts[-1] if m.type == "tool" and m.status == "error"]
    assert len(errors) == 2
    assert all("allowed only to: call pay with {'customer': 1}" in text for text in errors)
    # An agent that has ended on a refusal may not have done its work.
    assert outside.sent == [] and not job.is_done


@on_each_host
@pytest.mark.parametrize("is_expected", [False, True])
def test_after_a_failed_call_only_expected_changes_let_an_email_go(host, outside, is_expected):
    @tool
    def water() -> str:
        """Water the bed."""
        raise Refused("That bed is someone else's.")

    script = [tool_call("water"), mail(), "Watered!"]
    changes = calls(mail=[{"to": "ann"}]) if is_expected else None
    options = {"rules": [Allow(outside.mail)], "changes": changes, "max_attempts": 1}
    job = Job(host, script, [outside.mail], [water, outside.mail], **options).start()
    assert (job.is_done, bool(outside.sent)) == (is_expected, is_expected)
    assert is_expected or "The last call of water failed" in job.result


@on_each_host
@pytest.mark.parametrize(
    ("works", "allows_mail", "is_sent"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_a_wildcard_for_records_neither_allows_a_call_nor_counts_it(
    host, outside, works, allows_mail, is_sent
):
    beds = {"b1": {"owner": "ivy", "soil": "dry"}}

    def water() -> str:
        """Water the bed."""
        beds["b1"]["soil"] = "wet"
        return "Watered."

    rules = [Allow("*"), Only("*", where={"owner": "ivy"}), AtLeast(1, "*")]
    rules += [Allow(outside.mail)] * allows_mail
    script = [*[tool_call("water")] * works, mail(), "Watered!"]
    options = {"world": beds, "rules": rules, "max_attempts": 1}
    job = Job(host, script, [outside.mail], [water, outside.mail], **options).start()
    assert bool(outside.sent) is is_sent
    assert works or not job.is_done


@on_each_host
@sync_and_async
def test_the_calls_of_one_message_count_each_other(host, outside, run):
    rules = [Allow(outside.pay), AtMost(1, outside.pay)]
    job = Job(
        host, [[pay(1), pay(2), pay(3)], "Done."], outside.effects, rules=rules, max_attempts=1
    )
    answers = [m for m in job.start(run).prompts[1] if m.type == "tool"]
    assert sorted(m.status for m in answers) == ["error", "error", "success"]
    assert len(outside.sent) <= 1


@on_each_host
@sync_and_async
def test_calls_are_sent_in_the_order_of_the_messages(host, outside, run):
    script = [[pay(n) for n in range(8)], [mail("a"), mail("b")], "Done."]
    Job(host, script, outside.effects, rules=[Allow("<effects>")]).start(run)
    assert [call[1] for call in outside.sent] == [*range(8), "a", "b"]
    assert len(set(outside.keys)) == 10


@on_each_host
@pytest.mark.parametrize("cents, passes", [(500, True), (499, False)])
def test_a_require_sees_rows_and_calls_together(host, outside, cents, passes):
    till = {"cents": 1000}

    def withdraw() -> str:
        """Take the money from the till."""
        till["cents"] -= 500
        return "Taken."

    def adds_up(changes):
        paid = sum(c.after["cents"] for c in changes if c.path[0] == "<effects>")
        return paid == sum(c.before - c.after for c in changes if c.path == ("cents",))

    rules = [Require(adds_up, "What is paid is taken."), AtLeast(1, outside.pay)]
    script = [tool_call("withdraw"), pay(cents=cents), "Done."]
    tools = [withdraw, outside.pay]
    job = Job(host, script, outside.effects, tools, world=till, rules=rules, max_attempts=1)
    assert job.start().is_done == bool(outside.sent) == passes


@on_each_host
def test_a_call_of_a_tool_that_failed_is_taken_back(host, outside):
    tries = iter([True, False])

    def refund() -> str:
        """Refund."""
        outside.pay(1, 500)
        if next(tries):
            raise Refused("Try again.")
        return "Refunded."

    script = [tool_call("refund"), tool_call("refund"), "Done."]
    assert Job(host, script, outside.effects, [refund], rules=[Allow(outside.pay)]).start().is_done
    assert outside.sent == [("pay", 1, 500)]


@on_each_host
def test_a_pause_neither_loses_a_call_nor_doubles_one(host, outside, saver):
    def confirm() -> str:
        """Pay, and confirm."""
        outside.pay(1, 500)
        return interrupt("Sure?")

    script = [mail(), tool_call("confirm"), "Done."]
    tools = [outside.mail, confirm]
    job = Job(host, script, outside.effects, tools, saver=saver, rules=[Allow("<effects>")])
    assert job.start().state["__interrupt__"] and not outside.sent
    assert job.resume("Yes.").is_done
    assert outside.sent == [("mail", "ann"), ("pay", 1, 500)]


@on_each_host
def test_an_agent_inside_a_tool_keeps_its_calls_through_a_pause(host, outside, saver):
    def confirm() -> str:
        """Confirm."""
        return interrupt("Sure?")

    inner = create_agent(
        ScriptedModel(script=[mail(), tool_call("confirm"), "Mailed."]), [outside.mail, confirm]
    )

    def delegate() -> str:
        """Let another agent do it."""
        return inner.invoke({"messages": "Mail."})["messages"][-1].text

    script = [tool_call("delegate"), "Done."]
    job = Job(host, script, outside.effects, [delegate], saver=saver, changes=TO_ANN).start()
    assert job.resume("Yes.").is_done
    assert outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("has_saver", [False, True])
@pytest.mark.parametrize("has_executor", [False, True])
def test_a_worker_that_goes_on_after_a_models_error_keeps_its_calls(
    outside, saver, has_saver, has_executor
):
    def look() -> str:
        """Something that is not repeatable."""
        return "Seen."

    script = [tool_call("look"), mail(), TimeoutError(), "Done."]
    with ThreadPoolExecutor(1) as pool:
        options = {
            "saver": saver if has_saver else None,
            "executor": pool if has_executor else None,
        }
        job = Job("workers", script, outside.effects, [look, outside.mail], **options).start()
    assert job.is_done and outside.sent == [("mail", "ann")]


@on_task_hosts
def test_the_check_sees_the_held_calls(host, outside):
    check = lambda task: task["effects"][0]["args"] == {"to": "ann"} or "Wrong address."  # noqa: E731
    script = [mail("bob"), "Done.", mail("ann"), "Done."]
    assert Job(host, script, outside.effects, check=check).start().is_done
    assert outside.sent == [("mail", "ann")]


@on_task_hosts
def test_with_no_check_the_calls_go_out_when_the_agent_has_finished(host, outside):
    assert Job(host, [mail(), "Done."], outside.effects).start().is_done
    assert outside.sent == [("mail", "ann")]


def test_a_task_that_the_model_gives_up_sends_nothing(outside):
    script = [mail(), task_call("mark_failed", note="No."), "Sorry."]
    job = Job("middleware", script, outside.effects).start()
    assert (outside.sent, job.effects) == ([], [])
    assert 'calls of "mail" were dropped' in job.result


def test_a_model_that_mends_something_else_is_not_believed_without_its_dropped_call(outside):
    works = iter([False, True])

    def note() -> str:
        """Write a note."""
        if not next(works):
            raise Refused("Not now.")
        return "Noted."

    script = [mail(), tool_call("note"), DONE, tool_call("note"), DONE, mail(), DONE, "Done."]
    job = Job("middleware", script, outside.effects, [note, outside.mail]).start()
    assert "have not been made again" in job.shown_to_model
    assert job.is_done and outside.sent == [("mail", "ann")]


@pytest.mark.parametrize("beside", [[DONE, NEXT], [mail("bob"), DONE]], ids=["a call", "work"])
def test_mark_done_with_held_calls_stands_alone(outside, beside):
    job = Job("middleware", [mail(), beside, DONE, "Done."], outside.effects).start()
    assert "cannot be marked done while" in job.shown_to_model
    assert job.is_done and outside.sent.count(("mail", "ann")) == 1


def test_under_the_middleware_a_call_needs_a_task(outside):
    plan = [task_call("add_tasks", new_tasks=["Mail"]), NEXT]
    job = Job("middleware", [mail("bob"), *plan, mail(), "Done."], outside.effects)
    del job.input["tasks"]
    assert "belongs to no task" in job.start().shown_to_model
    assert outside.sent == [("mail", "ann")]


@on_each_host
def test_a_redacted_argument_is_sent_and_never_shown(host, saver):
    got = []

    @effect
    def charge(card: str, cents: int) -> str:
        got.append(card)
        return f"Charged {card}."

    def settle(cents: int) -> str:
        """Charge the card on file."""
        return str(charge("4111-2222", cents))

    script = [tool_call("settle", cents=1), "Done.", tool_call("settle", cents=2), "Done."]
    changes = calls(charge=[{"card": Regex(".*"), "cents": 2}])
    options = {"changes": changes, "redact": ["**.card"], "rules": [Ask(charge)], "saver": saver}
    job = Job(host, script, [charge], [settle], repeatable=True, **options).start()
    paused = repr(job.state)
    assert job.resume({"decisions": [{"type": "approve"}]}).is_done
    assert got == ["4111-2222"]
    assert job.effects[0]["args"] == {"card": "[redacted]", "cents": 2}
    assert job.effects[0]["result"] == "Charged [redacted]."
    assert "4111-2222" not in paused + repr(job.state) + job.shown_to_model


@on_each_host
def test_an_ignored_argument_need_not_be_named(host, outside):
    options = {"changes": calls(pay=[{"customer": 1}]), "ignore": {"<effects>.pay.*.cents": "any"}}
    assert Job(host, [pay(), "Done."], outside.effects, **options).start().is_done


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("kind", ["object", "folder"])
def test_calls_are_checked_beside_a_world(outside, tmp_path, kind, concurrency):
    world = {} if kind == "object" else tmp_path

    def worker(state):
        name = get_current_task()["title"]
        world.update({name: "x"}) if kind == "object" else write_files(world, {name: "x"})
        outside.mail("bob" if name == "c" else name)

    tasks = [Task(n, changes={n: "x", **calls(mail=[{"to": n}])}) for n in "abc"]
    workers = task_workers(worker, world=world, effects=outside.effects, concurrency=concurrency)
    assert statuses(workers.invoke({"tasks": tasks})) == {"a": "done", "b": "done", "c": "failed"}
    assert sorted(outside.sent) == [("mail", "a"), ("mail", "b")]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_with_a_world_a_task_that_names_nothing_may_send_nothing(outside, concurrency):
    options = {"world": {}, "effects": outside.effects, "concurrency": concurrency}
    state = task_workers(lambda _: outside.mail("ann"), **options).invoke({"tasks": ["Look"]})
    assert "needs an `Allow`" in state["tasks"][0]["result"] and not outside.sent


def test_a_task_stores_its_own_rules_about_calls(outside):
    task = Task("Pay", rules=[Allow(outside.pay, to={"cents": Number(at_most=100)})])
    cents = iter([500, 100])
    prompts = []

    def worker(state):
        prompts.append(state["messages"][0].text)
        return outside.pay(1, next(cents))

    workers = task_workers(worker, effects=outside.effects, repeatable=True)
    state = workers.invoke({"tasks": [json.loads(json.dumps(task))]})
    assert outside.sent == [("pay", 1, 100)]
    assert "Broken rule" in prompts[1]
    assert str(task_table(state)).splitlines() == [
        "Task  Status  Failed attempts  Effects   Result",
        "Pay   done    1                pay sent",
    ]


def test_a_worker_that_swallows_a_refusal_is_not_done(outside):
    def worker(state):
        outside.mail("ann")
        with pytest.raises(journal.Refused):
            outside.pay(1, 500)

    workers = task_workers(worker, effects=outside.effects, rules=[Forbid(outside.pay)])
    assert statuses(workers.invoke({"tasks": ["Pay"]})) == {"Pay": "failed"}
    assert not outside.sent


@on_each_host
def test_get_current_task_needs_no_argument(host):
    seen = []

    @effect
    def note() -> None:
        seen.append(host == "wrapper" or get_current_task()["title"] == "Refund")

    def look() -> str:
        """Look."""
        seen.append(get_current_task()["title"] == "Refund")
        return str(note())

    if host == "wrapper":
        inner = agent([NEXT, tool_call("look"), DONE, "Done."], [task_management_tool, look])
        verified = with_verification(inner, effects=[note], rules=[Allow(note)])
        verified.invoke({"messages": "Go.", "tasks": ["Refund"]})
    else:
        Job(host, [tool_call("look"), "Done."], [note], [look]).start()
    assert seen == [True, True]
    with pytest.raises(LookupError):
        get_current_task()


class State(TaskState, VerificationState): ...


@pytest.mark.parametrize("where", ["alone", "bare tool", "verification_node"])
def test_with_nothing_to_send_it_an_effect_names_what_to_use(outside, where):
    inner = agent([NEXT, mail()], [task_management_tool, outside.mail])
    verify = verification_node(changes={})
    with pytest.raises(SetupError, match="task_workers, TaskQueueMiddleware or with_verification"):
        if where == "alone":
            outside.mail("ann")
        graph = inner if where == "bare tool" else chain(State, verify.start, inner, verify)
        graph.invoke({"messages": "Go.", "tasks": ["Mail"]})
    assert not outside.sent


@on_each_host
def test_an_effect_that_is_not_listed_ends_the_run_even_if_its_error_is_caught(host, outside):
    node = ToolNode([outside.mail], handle_tool_errors=True)

    def careless() -> str:
        """Mail, whatever happens."""
        with pytest.raises(SetupError):
            node.tools_by_name["mail"].invoke({"to": "ann"})
        return "Mailed."

    with pytest.raises(SetupError, match="mail did not run"):
        Job(host, [tool_call("careless"), "Done."], [outside.pay], [careless]).start()


@on_each_host
def test_a_tool_that_only_has_the_name_of_an_effect_is_refused(host):
    @tool
    def send(to: str) -> None:
        """Send."""
        pytest.fail("It ran unchecked.")

    with pytest.raises(SetupError, match="would run unchecked"):
        Job(host, [tool_call("send", to="ann")], [effect(send)], [send]).start()


@pytest.mark.parametrize(
    "options, message",
    [
        (lambda o: {"rules": [Forbid("<effects>.mial")]}, "not listed"),
        (lambda o: {"rules": [Ask(o.pay, to={"amount": 1})]}, "'amount' is no argument"),
        (lambda o: {"rules": [Forbid("<effects>.pay.cents")]}, r"pay\.\*\.cents"),
        (lambda o: {"redact": ["<effects>.pay.*.card"]}, "'card' is no argument"),
        (lambda o: {"rules": [Forbid(o.pay, ops="update")]}, "a call is an insert"),
        (lambda o: {"rules": [Forbid(print)]}, "or an `effect`"),
        (lambda o: {"effects": [print]}, "is no effect"),
        (lambda o: {"effects": [o.pay, type(o)().pay]}, "Two effects"),
        (lambda o: {"effects": [], "rules": [Forbid(o.pay)]}, "`effects=`"),
    ],
)
@pytest.mark.parametrize(
    "build",
    [
        lambda **options: task_workers(print, **options),
        TaskQueueMiddleware,
        lambda **options: with_verification(agent([]), **options),
    ],
)
def test_a_slip_is_refused_when_the_graph_is_built(outside, build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**{"effects": outside.effects} | options(outside))


@pytest.mark.parametrize("build", [make_task_tool, verification_node])
def test_what_cannot_hold_calls_refuses_rules_about_them(outside, build):
    with pytest.raises(SetupError, match="task_workers, TaskQueueMiddleware or with_verification"):
        build(world={}, rules=[Forbid(outside.pay)])


@on_each_host
def test_expecting_a_call_that_nothing_holds_is_refused(host, outside):
    with pytest.raises(SetupError, match="'mail' is expected"):
        Job(host, [], [outside.pay], changes=TO_ANN).start()


def test_going_back_in_a_chat_forgets_the_calls_made_since(outside, saver):
    def confirm() -> str:
        """Confirm."""
        return interrupt("Sure?")

    script = [mail("bob"), tool_call("confirm"), mail("ann"), "Done."]
    job = Job("middleware", script, outside.effects, [outside.mail, confirm], saver=saver).start()
    first = [s for s in job.graph.get_state_history(THREAD) if s.next == ("model",)][-1]
    assert statuses(job.graph.invoke(None, first.config)) == {"Refund": "done"}
    assert outside.sent == [("mail", "ann")]


@pytest.mark.parametrize(
    "options",
    [
        {"rules": [Ask("<effects>.post.*", to={"body": {"amout": Number(above=1)}})]},
        {"rules": [Forbid("<effects>.post.*.body.amout")]},
        {"redact": ["<effects>.post.*.body.amout"]},
    ],
    ids=str,
)
def test_a_guard_that_nearly_names_a_key_inside_an_argument_refuses_the_call(options):
    @effect
    def post(body: dict):
        pytest.fail("It was sent.")

    workers = task_workers(lambda _: post({"amount": 4321}), effects=[post], **options)
    (task,) = workers.invoke({"tasks": ["Post"]})["tasks"]
    assert "names 'amout', and this call has 'amount'" in task["result"]
    assert "4321" not in repr(task)


@on_task_hosts
@pytest.mark.parametrize("cents", [1, "many"], ids=["in a URL", "in a call that is not valid"])
def test_no_error_quotes_a_redacted_argument(host, cents):
    @effect
    def charge(card: str, cents: int) -> None:
        """Charge a card."""
        raise RuntimeError(f"404 for /charge?card={quote_plus(card)}")

    script = [tool_call("charge", card="4111 2222", cents=cents), "Done."]
    job = Job(host, script, [charge], redact=["**.card"], max_attempts=1).start()
    assert "[redacted]" in job.result and "4111 2" not in repr(job.state["tasks"])


@on_each_host
def test_rules_about_calls_stand_beside_a_databases_schema(host, outside, database):
    rules = [Allow(outside.pay), Forbid(outside.mail), Forbid("orders")]
    options = {"world": database, "rules": rules, "redact": ["**.cents"]}
    job = Job(host, [pay(), "Done."], outside.effects, **options).start()
    assert job.is_done and job.effects[0]["args"] == {"customer": 1, "cents": "[redacted]"}


@pytest.mark.parametrize("expected, passes", [({"a": 1, **TO_ANN}, True), ({"a": 1}, False)])
def test_a_whole_expected_state_names_its_calls(outside, expected, passes):
    options = {"world": {"a": 1}, "expected": expected, "max_attempts": 1}
    job = Job("wrapper", [mail(), "Done."], outside.effects, **options).start()
    assert job.is_done == bool(outside.sent) == passes


def test_a_world_with_no_keys_has_no_place_for_calls(outside):
    options = {"world": [], "rules": [Allow(outside.mail)]}
    with pytest.raises(SetupError, match="must therefore have keys"):
        Job("workers", [mail(), "Done."], outside.effects, **options).start()
