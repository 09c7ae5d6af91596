"""A guard that protects nothing is refused, and one that waits for a new name is not."""

import random
from copy import deepcopy

import pytest
from sqlalchemy import create_engine
from typing_extensions import TypedDict

from copilot_tools import SetupError, Task, task_workers, verify_state, with_verification
from copilot_tools.journal import Journal
from copilot_tools.middleware import TaskQueueMiddleware
from copilot_tools.verify import ABSENT, AtMost, FolderWorld, Forbid, NewRecords, OneOf
from tests.helpers import agent, chain, found, statuses, write_files
from tests.servers import SCHEMA, execute

SHOP = {
    "orders": {"A17": {"status": "paid", "card_number": "4111", "lines": [{"price": 5}]}},
    "users": {1: {"is_admin": False, "token": "t0ken", "password": "pw"}},
    "categories": ["tea"],
    "refunds": {},
    "debug": False,
}
FILES = {
    ".gitignore": ".venv/\nsecrets/\n",
    ".venv/lib.py": "",
    ".envrc": "",
    ".env.example": "",
    "README.md": "",
    "secrets/key.pem": "",
    "tests/unit/test_add.py": "",
    "tests/conftest.py": "",
}


def refusal(world, **options):
    """Why the work was refused, or `None` if it ran."""
    calls = []
    try:
        task_workers(calls.append, world=world, **options).invoke({"tasks": ["Look"]})
    except SetupError as error:
        assert calls == []
        return str(error)
    return None


@pytest.mark.parametrize(
    "pattern",
    [
        *["order", "order.*", "Orders", "odrers.*.status", ("order", "*"), "category"],
        *["orders.status", "status", "orders.*.*.status", "*.debug", "shop.orders", "orders/A17"],
        *["orders.a17", "orders.*.stauts", "users.tokn", "users.*.admin", "**.card", "**.tokens"],
        *["orders.*.price", "users[1]", "{orders,users}", "orders.*.status.code", "debug.*"],
        *["users.<id>.token", "users.id.token", ("orders.*",)],
    ],
)
def test_a_slip_in_a_guard_is_refused_before_the_work(pattern):
    for options in [{"rules": [Forbid(pattern)]}, {"rules": [AtMost(0, pattern)]}]:
        assert repr(pattern) in refusal(SHOP, **options)
    for concurrency in (1, 2):
        assert repr(pattern) in refusal(SHOP, redact=[pattern], concurrency=concurrency)


@pytest.mark.filterwarnings("ignore:The rule")
@pytest.mark.parametrize(
    "rule",
    [
        *map(Forbid, ["payouts", "orders.A18", "orders.*.coupon", "refunds.*.amount", "tokens*"]),
        Forbid("refunds.*", ops="delete"),
        Forbid("refunds.*.amount", ops="update"),
        Forbid("orders.B02", ops="delete"),
    ],
)
def test_a_guard_may_wait_for_something_that_is_not_there_yet(rule):
    assert refusal(SHOP, rules=[rule]) is None


def test_a_list_of_usual_secrets_is_taken_if_it_covers_what_it_nearly_names():
    assert refusal(SHOP, redact=["**.password", "**.passwd", "**.ssn"]) is None
    assert "users[1].password" in refusal(SHOP, redact=["**.passwd", "**.ssn"])


def test_a_guard_against_editing_what_does_not_exist_can_never_fire():
    assert "nothing of that name to delete" in refusal(
        SHOP, rules=[Forbid("sales.*", ops="delete")]
    )


@pytest.mark.parametrize("seed", range(3))
def test_no_slip_of_one_letter_lets_a_forbidden_change_pass(seed):
    draw = random.Random(seed)
    final = deepcopy(SHOP)
    final["orders"]["A17"]["status"] = "void"
    for _ in range(100):
        keys = ["orders", "*", "status"]
        which = draw.choice([0, 2])
        key, at, letter = keys[which], draw.randrange(5), draw.choice("aeiourstx")
        keys[which] = draw.choice(
            [
                key[:at] + key[at + 1 :],
                key[:at] + letter + key[at:],
                key[:at] + letter + key[at + 1 :],
                key[:at] + key[at + 1] + key[at] + key[at + 2 :],
            ]
        )
        try:
            assert not verify_state(start=SHOP, final=final, rules=[Forbid(".".join(keys))]), keys
        except SetupError as error:
            assert "nearly names orders.A17.status" in str(error)


@pytest.mark.parametrize(
    "pattern",
    [
        *["test", "Tests", "tets/*.py", "tests.*", "tests.conftest.py", "unit", "test_*.py"],
        *["README", "secret", "conftest.py", "project/tests", "/tests", "../tests", "*.{py,md}"],
        *["tests\\unit", ("tests", "conftest.py"), "checks", "checks/*.py"],
    ],
)
def test_a_slip_in_a_folders_guard_is_refused(tmp_path, pattern):
    write_files(tmp_path, FILES)
    (tmp_path / "checks").symlink_to("tests")
    assert repr(pattern) in refusal(FolderWorld(tmp_path, gitignore=True), rules=[Forbid(pattern)])


@pytest.mark.filterwarnings("ignore:The rule")
@pytest.mark.parametrize("gitignore", [False, True])
@pytest.mark.parametrize("pattern", [".env", "**/.env", "./conftest.py", "build/*.md", "*.key"])
def test_a_folders_guard_may_wait_for_a_file(tmp_path, pattern, gitignore):
    write_files(tmp_path, FILES)
    assert refusal(FolderWorld(tmp_path, gitignore=gitignore), rules=[Forbid(pattern)]) is None


def test_a_slip_that_shows_only_after_the_work_fails_the_task_or_raises():
    def run(**options):
        world = deepcopy(SHOP)
        work = lambda _: world["refunds"].update({1: {"amount": 900, "iban": "DE89"}})  # noqa: E731
        return task_workers(work, world=world, **options).invoke({"tasks": ["Refund"]})

    (task,) = run(rules=[Forbid("refunds.*.amuont")])["tasks"]
    assert task["status"] == "failed" and "nearly names refunds[1].amount" in task["result"]
    with pytest.raises(SetupError, match=r"nearly names refunds\[1\].iban"):
        run(redact=["refunds.*.ibans"])


def test_a_guard_is_not_refused_because_an_earlier_task_has_emptied_its_table():
    world = {"drafts": {"old": 1}}
    work = lambda _: world.clear()  # noqa: E731
    graph = task_workers(work, world=world, rules=[Forbid("drafts.old", ops="update")])
    with pytest.warns(UserWarning, match="matched nothing"):
        assert set(statuses(graph.invoke({"tasks": ["a", "b"]})).values()) == {"done"}


class Notes(TypedDict, total=False):
    notes: dict
    messages: list


def test_on_graph_state_a_guard_must_name_a_key_that_is_compared():
    graph = chain(Notes, lambda _: {"notes": {"a": 1}})
    for pattern, cause in [("memos", "has no key 'memos'"), ("messages", "is left out")]:
        with pytest.raises(SetupError, match=cause):
            with_verification(graph, rules=[Forbid(pattern)])
    verified = with_verification(graph, rules=[Forbid("notes", ops="delete")])
    assert verified.invoke({})["verification"]["passed"]


def test_on_graph_state_open_tasks_fail_unless_the_expectation_speaks_of_them():
    job = {"messages": "Go.", "tasks": ["Refund A17"]}
    assert found(with_verification(agent(["Done."]), changes={}).invoke(job)) == [
        ("missing", ("tasks_to_process", "Refund A17"))
    ]
    allowed = with_verification(agent(["Later."]), changes={"tasks_to_process": ["Refund A17"]})
    assert allowed.invoke(job)["verification"]["passed"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_redact_must_name_a_column(database, concurrency):
    assert "stands where a row's key goes" in refusal(
        database, redact=["orders.total"], concurrency=concurrency
    )
    assert refusal(database, redact=["orders.*.total"], concurrency=concurrency) is None


@pytest.mark.parametrize(
    ("changes", "ignored"),
    [
        ({"orders": {"A17": {"status": "void"}}, "debug": True}, "**.status"),
        ({"refunds": NewRecords({"amount": 5}), "debug": True}, "refunds"),
        ({"debug": True}, "debug"),
    ],
)
def test_changes_that_ignore_would_hide_are_refused(changes, ignored):
    options = {"world": SHOP, "ignore": {ignored: "noise"}}
    job = {"messages": "Go.", "tasks": [Task("Do it", changes=changes)]}
    for graph in [
        task_workers(print, **options),
        agent([], [], middleware=[TaskQueueMiddleware(**options)]),
        with_verification(agent([]), changes=changes, **options),
    ]:
        with pytest.raises(SetupError, match="would never be checked"):
            graph.invoke(job)


@pytest.mark.parametrize("name", ["tests", "./README.md", "*.md", "tests/conftset.py"])
def test_a_deletion_that_could_only_pass_is_refused(tmp_path, name):
    changes = {name: ABSENT}
    write_files(tmp_path, FILES)
    with pytest.raises(SetupError, match=r"not the path of a file|nearly names"):
        task_workers(print, world=tmp_path).invoke({"tasks": [Task("Tidy", changes=changes)]})


def test_a_world_inside_another_is_refused(tmp_path):
    for world in ({"api": FolderWorld(tmp_path)}, lambda: [FolderWorld(tmp_path)]):
        with pytest.raises(TypeError, match="cannot be inside another"):
            refusal(world)


@pytest.mark.parametrize("on_journal", [False, True])
def test_a_row_must_be_named_as_its_key_is(tmp_path, on_journal):
    execute(tmp_path / "db", f"{SCHEMA} create table users (name text primary key, role text);")
    world = create_engine(f"sqlite:///{tmp_path}/db")
    if on_journal:
        world = Journal(world)
        world.install()
    for key in ("1,1", "1", "1.*", "1,*"):
        assert "is a tuple" in refusal(world, rules=[Forbid(f'li"nes.{key}')])
    assert "'users.*.role'" in refusal(world, rules=[Forbid("users.rol")])
    assert refusal(world, rules=[Forbid(('li"nes', (1, 1))), Forbid("users.bob")]) is None


def test_an_empty_table_is_not_taken_for_a_slip():
    world = {"refunds": {}, "refunds_archive": {1: {"amount": 5}}}
    assert refusal(world, rules=[Forbid("refunds.*.amount")]) is None


def test_the_deletion_of_a_misspelt_key_is_refused():
    with pytest.raises(SetupError, match=r"nearly names users\[1\]\.token"):
        verify_state(start=SHOP, final=SHOP, changes={"users": {1: {"tokn": ABSENT}}})
    for changes in [{"orders": {"A18": ABSENT}}, {"debugs": OneOf(ABSENT)}]:
        assert verify_state(start=SHOP, final=SHOP, changes=changes)
