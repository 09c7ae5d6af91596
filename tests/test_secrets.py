"""What a task does not name never reaches a prompt, whatever the agent does to it."""

import random
from contextlib import suppress

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from sqlalchemy import create_engine

from copilot_tools import (
    Outcome,
    Report,
    Task,
    TaskState,
    make_task_tool,
    run_trials,
    task_management_tool,
    task_workers,
    verify_state,
    with_verification,
)
from copilot_tools.journal import Journal
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.respond import Response, WorkflowState
from copilot_tools.testing import task_call, tool_call
from copilot_tools.verify import ABSENT, Allow, Forbid, NewRecords, Require, replay
from tests.helpers import DONE, NEXT, agent, write_files

SECRET = "s3cret"


class Objects:
    def __init__(self, tmp_path):
        self.world = {
            "users": {n: {"plan": "free", "token": f"{SECRET}-{n}"} for n in (1, 2, 3)},
            "seats": [{"taken": False, "code": f"{SECRET}-{n}"} for n in range(3)],
            "keys": [f"{SECRET}-key"],
        }
        self.goals = [
            {"users": {1: {"plan": "paid"}}},
            {"users": {3: ABSENT}},
            {"users": NewRecords({"plan": "paid"})},
            {"seats": {1: {"taken": True}}},
            {"keys": NewRecords("public")},
        ]
        self.rules = [Allow("users.*.plan"), Forbid("users.*.token")]

    def act(self, draw):
        world = self.world
        users, seats = world["users"], world["seats"]
        draw.choice(
            [
                lambda: users.pop(draw.choice([1, 2])),
                lambda: users[2].update(token=users[2]["token"] + "!"),
                lambda: users[1].update(plan=users[2]["token"]),
                lambda: users.update({9: {"plan": users[2]["token"]}}),
                lambda: users.update({1: users[2]}),
                lambda: users[1].update(plan="paid"),
                lambda: seats.pop(draw.randrange(2)),
                lambda: draw.shuffle(seats),
                lambda: world["keys"].append(users[2]["token"]),
                lambda: world.update({draw.choice(["users", "seats", "keys"]): None}),
            ]
        )()


class Rows:
    def __init__(self, tmp_path):
        self.world = self.engine = create_engine(f"sqlite:///{tmp_path}/shop.db")
        self.execute("create table users (id integer primary key, plan text, token text)")
        for n in (1, 2, 3):
            self.execute(f"insert into users values ({n}, 'free', '{SECRET}-{n}')")
        self.goals = [
            {"users": {1: {"plan": "paid"}}},
            {"users": {3: ABSENT}},
            {"users": NewRecords({"plan": "paid", "token": None})},
        ]
        self.rules = [Allow("users.*.plan", to="paid"), Forbid("users.*.token", ops="update")]

    def execute(self, statement):
        with self.engine.begin() as connection:
            connection.exec_driver_sql(statement)

    def act(self, draw):
        statements = [
            "delete from users where id = 2",
            "delete from users",
            "update users set token = token || '!'",
            "update users set plan = (select token from users where id = 2) where id = 1",
            "insert into users (plan, token) select token, token from users where id = 2",
            "update users set id = id + 10",
            "update users set plan = 'paid' where id = 1",
        ]
        self.execute(draw.choice(statements))


class JournalledRows(Rows):
    def __init__(self, tmp_path):
        super().__init__(tmp_path)
        self.world = Journal(self.engine)
        self.world.install()


class Files:
    def __init__(self, tmp_path):
        self.world = tmp_path
        write_files(tmp_path, {".env": f"KEY={SECRET}\n", "a.py": "one\n", "b.py": "one\n"})
        self.goals = [{"a.py": "two\n"}, {"b.py": ABSENT}, {"c.py": "new\n"}]
        self.rules = [Allow("*.py", to="two\n"), Forbid(".env")]

    def act(self, draw):
        env, other = self.world / ".env", self.world / draw.choice(["a.py", "b.py", "c.py", "d"])
        draw.choice(
            [
                env.unlink,
                lambda: env.write_text(env.read_text() + "MORE=1\n"),
                lambda: env.rename(other),
                lambda: other.write_text(env.read_text()),
                lambda: other.write_text("two\n"),
            ]
        )()


def raises_a_value(changes):
    raise KeyError(str(changes))


def host_for(name, make_agent, options):
    if name == "workers":
        return task_workers(make_agent([]), repeatable=True, **options)
    if name == "parallel workers":
        return task_workers(make_agent([]), repeatable=True, concurrency=2, **options)
    if name == "middleware":
        return make_agent([], middleware=[TaskQueueMiddleware(repeatable=True, **options)])
    if name == "verified worker":
        return task_workers(with_verification(make_agent([]), **options), repeatable=True)
    return make_agent([make_task_tool(**options)])


HOSTS = ["workers", "parallel workers", "middleware", "verified worker", "tool"]


@pytest.mark.filterwarnings("ignore:The rule")
@pytest.mark.parametrize("kind", [Objects, Rows, JournalledRows, Files])
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_secret_that_no_task_names_never_reaches_a_prompt(kind, seed, tmp_path_factory):
    draw = random.Random(seed)
    prompts = []
    for_people = []
    for host in HOSTS[: 4 if kind is JournalledRows else 5] * 4:
        place = kind(tmp_path_factory.mktemp("world"))

        def act(place=place) -> str:
            """Act on the world."""
            with suppress(LookupError, TypeError, AttributeError, FileNotFoundError):
                place.act(draw)
            return "Done."

        def script(messages, host=host):
            prompts.extend(message.text for message in messages)
            steps = [tool_call("act"), tool_call("act"), "Done."]
            if host == "tool":
                steps = [NEXT, *steps[:2], DONE, task_call("status", task="t0"), "Done."]
            return steps[sum(message.type == "ai" for message in messages) % len(steps)]

        def make_agent(tools, act=act, script=script, **options):
            return agent(script, [act, *tools], **options)

        rules = draw.choice([[], [], place.rules, [Require(raises_a_value, "It adds up.")]])
        options = {"world": place.world, "rules": rules}
        tasks = [Task("t0", changes=draw.choice(place.goals))]
        graph = host_for(host, make_agent, options)
        if host == "verified worker":
            state = graph.invoke({"tasks": ["t0"]})
        else:
            verified = with_verification(graph, on_failure="repair", max_repairs=1, **options)
            state = verified.invoke({"messages": "Go.", "tasks": tasks})
            prompts.append(str(Outcome.from_report(state["verification"])))
            prompts.append(Report.from_dict(state["verification"]).to_prompt())
        prompts.extend(message.text for message in state["messages"])
        asker = agent([task_call("status", task="t0"), "So."], [task_management_tool])
        prompts.append(str(asker.invoke({"messages": "?", "tasks": state["tasks"]})["messages"]))
        for_people += [task["result"] or "" for task in state["tasks"]]
    assert [prompt for prompt in prompts if SECRET in prompt] == []
    assert any("FAILED" in prompt for prompt in prompts)
    assert any(SECRET in result for result in for_people)


def test_a_model_is_told_what_was_expected_and_only_where_the_rest_went_wrong():
    start = {n: {"plan": "free", "token": SECRET} for n in range(5)}
    final = {0: start[0], 1: {"plan": SECRET, "token": SECRET}, 4: start[4], 5: start[0]}
    changes = {n: {"plan": "paid"} for n in range(3)} | {4: ABSENT}
    assert verify_state(start=start, final=final, changes=changes).to_prompt().splitlines() == [
        "FAILED: 6 differences",
        "Missing (should have changed, and did not):",
        "  [0].plan: expected 'paid', still 'free'",
        "  [4]: expected (absent), still as it was",
        "Wrong (changed, but not as expected):",
        "  [1].plan: expected 'paid', now something else",
        "  [2]: expected {'plan': 'paid'}, now (absent)",
        "Side effects (changed, and should not have):",
        "  [3]: deleted",
        "  [5]: inserted",
    ]


def test_a_whole_expected_state_shows_only_what_it_changes():
    start = {"users": {1: {"plan": "free", "token": SECRET}, 2: {"token": SECRET}}}
    expected = {"users": start["users"] | {1: {"plan": "paid", "token": SECRET}}}
    prompt = verify_state(start=start, final={}, expected=expected).to_prompt()
    assert "users: expected {1: {'plan': 'paid'}}, now (absent)" in prompt


def test_a_check_that_returns_a_report_tells_the_model_no_value(thread):
    prompts = []

    def script(messages):
        prompts.append(messages[0].text)
        return "Done."

    check = lambda _: verify_state(start={"token": SECRET}, final={})  # noqa: E731
    graph = task_workers(agent(script, []), check=check, checkpointer=InMemorySaver())
    (task,) = graph.invoke({"tasks": ["Tidy"]}, thread)["tasks"]
    assert SECRET in task["result"]
    assert "token: deleted" in prompts[-1] and SECRET not in str(prompts)


def call_an_api(*_):
    raise ConnectionError(f"No answer from https://api.test/orders?page=2&api_key={SECRET}")


def replayed(answer):
    log = [AIMessage("", tool_calls=[{"name": "call_an_api", "args": {}, "id": "1"}]), *answer]
    return replay(log, world={}, make_tools=lambda _: [call_an_api])


def tried():
    graph = StateGraph(TaskState).add_node("call", call_an_api).set_entry_point("call").compile()
    return run_trials(lambda _: graph, {}, k=1, world={})


def answered():
    builder = StateGraph(WorkflowState).set_entry_point("answer")
    Response("answer", payload=call_an_api).add_to(builder)
    return builder.compile().invoke({})


@pytest.mark.parametrize(
    "run",
    [
        lambda: replayed([]),
        lambda: replayed([ToolMessage("OK", tool_call_id="1")]),
        lambda: verify_state(start={}, final={}, rules=[Require(call_an_api, "The API agrees.")]),
        tried,
        answered,
    ],
)
def test_an_error_is_quoted_without_the_key_in_its_url(run):
    shown = str(run())
    assert "page=2&api_key=<secret>" in shown and SECRET not in shown
