"""Rules on states in memory: what each kind catches, alone and beside `changes`."""

import json
import sqlite3
from copy import deepcopy
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copilot_tools import Report, SetupError, assert_state, verify_state
from copilot_tools.verify import (
    ABSENT,
    Allow,
    Ask,
    AtLeast,
    AtMost,
    Change,
    Forbid,
    NewRecords,
    Number,
    OneOf,
    Require,
    Where,
    as_world,
    suggest_rules,
)
from copilot_tools.verify.command import main
from tests.helpers import found
from tests.servers import execute

START = {
    "orders": {
        1: {"status": "paid", "total": 10, "tags": ["new"]},
        2: {"status": "paid", "total": 900, "tags": []},
    },
    "refunds": {},
}
ALL = ("side_effect", ("<rules>",))


def after(*edits):
    """The start, with each `(key, …, value)` set."""
    state = deepcopy(START)
    for *parents, key, value in edits:
        holder = state
        for parent in parents:
            holder = holder[parent]
        holder.pop(key) if value is ABSENT else holder.update({key: value})
    return state


def judged(rules, *edits, **options):
    return verify_state(start=START, final=after(*edits), rules=rules, **options)


REFUNDED = ("orders", 1, "status", "refunded")
REFUND = ("refunds", 7, {"order": 1, "amount": 10})
DELETED = ("orders", 2, ABSENT)


def test_once_there_is_an_allow_all_else_is_a_side_effect():
    rules = [Allow("orders.*.status"), Allow("refunds", ops="insert")]
    assert judged(rules, REFUNDED, REFUND) == Report([])
    report = judged(rules, REFUNDED, ("orders", 1, "total", 0), DELETED)
    assert found(report) == [
        ("side_effect", ("orders", 1, "total")),
        ("side_effect", ("orders", 2)),
    ]
    assert report.to_text().splitlines()[2:4] == [
        "  Broken rule: It is allowed only to: change orders.*.status; insert refunds.",
        "    orders[1].total: was 10, now 0",
    ]


def test_with_no_allow_only_what_is_forbidden_is_a_difference():
    rules = [Forbid("**", ops="delete")]
    assert judged(rules, REFUNDED, REFUND)
    (difference,) = judged([*rules, Allow("orders")], REFUNDED, DELETED).differences
    assert (difference.path, difference.rule) == (("orders", 2), "It is forbidden to delete **.")


def test_no_rules_is_not_leave_to_do_anything():
    assert not judged([], REFUNDED)


def test_a_pattern_does_not_cover_a_longer_name():
    assert not verify_state(
        start={"order": 1}, final={"order": 1, "orders": 2}, rules=Allow("order")
    )


@pytest.mark.parametrize(
    "edit", [DELETED, ("orders", ABSENT), ("orders", 2, None), ("orders", 3, {"total": 1})]
)
def test_a_forbidden_field_cannot_be_changed_by_way_of_its_record(edit):
    assert not judged([Forbid("orders.*.total")], edit)
    assert not judged([Forbid("**.total")], edit)
    assert not judged([AtMost(0, "orders.*.total")], edit)
    assert judged([Forbid("orders.*.total", ops="update")], edit).passed == (edit[-1] is not None)


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        (Allow("orders.*.status", to="refunded"), REFUNDED, ("orders", 1, "status", "void")),
        (Allow("orders.*.status", to=OneOf("refunded")), REFUNDED, ("orders", 1, "status", ABSENT)),
        (Allow("orders", to={"status": "refunded"}), REFUNDED, ("orders", 1, "status", "void")),
        (Allow("orders.*", to={"status": "refunded"}), REFUNDED, ("orders", 1, "total", 0)),
        (Allow("orders.*", to={"status": "refunded"}), REFUNDED, DELETED),
        (Allow("refunds", to={"amount": Number(at_most=10)}), REFUND, ("refunds", 7, {"order": 1})),
        (Allow("refunds", to={"amount": Number(above=0)}), REFUND, ("refunds", 7, {"amount": "9"})),
        (
            Allow("refunds", to=OneOf({"order": 1}, {"order": 3})),
            REFUND,
            ("refunds", 7, {"order": 2}),
        ),
        (Allow("refunds.*", to=Where(lambda row: row["order"] == 1)), REFUND, ("refunds", 7, {})),
    ],
    ids=repr,
)
def test_to_limits_the_new_value(rule, good, bad):
    assert judged([rule], good)
    assert not judged([rule], bad)


def test_ignore_hides_a_change_but_does_not_switch_off_a_condition():
    ignore = {"**.amount": "noisy", "**.total": "noisy"}
    rules = [Allow("refunds", to={"amount": 5}), AtMost(0, "orders.*")]
    assert judged(rules, ("orders", 1, "total", 0), ignore=ignore).ignored[1]["count"] == 1
    assert judged(rules, ("orders", 1, "total", 0), ignore=ignore)
    assert not judged(rules, REFUND, ignore=ignore)
    with pytest.raises(SetupError, match="because 'orders' is ignored"):
        judged([Forbid("orders.*", ops="delete")], ignore={"orders": "noisy"})


def test_counts_are_of_distinct_paths_of_the_patterns_length():
    one_order = REFUNDED, ("orders", 1, "total", 0)
    assert judged([AtMost(1, "orders.*"), AtLeast(2, "orders.*.*")], *one_order)
    assert found(judged([AtMost(1, "orders.*.*")], *one_order)) == [ALL]
    assert found(judged([AtMost(1, "orders.**")], *one_order)) == [ALL]
    assert judged([AtMost(1, "orders.*", ops="update")], *one_order, DELETED)
    report = judged([AtMost(1, "orders.*"), AtLeast(1, "refunds.*")], ("orders", ABSENT))
    assert report.to_text().splitlines()[1:] == [
        "Missing (should have changed, and did not):",
        "  Broken rule: It is required to change at least 1 of refunds.*. The count is 0.",
        "Side effects (changed, and should not have):",
        "  Broken rule: The limit is to change at most 1 of orders.*. The count is 2: orders[1], "
        "orders[2].",
    ]


def test_require_gets_every_change_and_fails_if_it_breaks():
    seen = []
    edits = REFUNDED, ("orders", 2, "tags", ["vip"]), REFUND
    report = judged([Require(seen.extend, "Never met.")], *edits, changes=after(REFUNDED))
    assert seen == [
        Change(("orders", 1, "status"), "update", "paid", "refunded"),
        Change(("orders", 2, "tags", 0), "insert", ABSENT, "vip"),
        Change(("refunds", 7), "insert", ABSENT, REFUND[2]),
    ]
    assert report.differences[-1].rule == "Never met."
    for broken in (lambda changes: changes[9], lambda changes: (False for _ in changes)):
        assert "raised" in judged([Require(broken, "Adds up.")], REFUNDED).differences[0].rule


def test_with_changes_those_must_be_made_and_the_rest_must_be_allowed():
    options = {"changes": {"orders": {1: {"status": "refunded"}}}}
    rules = [Allow("refunds"), Allow("orders.*.status")]
    assert judged(rules, REFUNDED, REFUND, **options)
    assert found(judged(rules, REFUND, **options)) == [("missing", REFUNDED[:3])]
    assert found(judged(rules, (*REFUNDED[:3], "void"), **options)) == [("wrong", REFUNDED[:3])]
    assert "allowed only" in judged(rules, REFUNDED, DELETED, **options).differences[0].rule
    assert not judged([Forbid("orders", ops="delete")], REFUNDED, REFUND, **options)
    assert not judged([Forbid("orders.1")], REFUNDED, **options)
    assert judged(rules, REFUNDED, REFUND, expected=after(REFUNDED))
    assert not judged([Forbid("orders.1")], REFUNDED, expected=after(REFUNDED))


def test_an_allow_does_not_excuse_a_value_that_changes_holds_still():
    assert not judged([Allow("orders")], REFUNDED, changes={"orders": {1: {"status": "paid"}}})
    edit = ("orders", 1, "tags", ["old"])
    for position in (0, -1):
        assert not judged(
            [Allow("orders")], edit, changes={"orders": {1: {"tags": {position: "new"}}}}
        )


def test_expected_new_records_are_counted_too():
    changes, extra = {"refunds": NewRecords(REFUND[2])}, ("refunds", 8, {"order": 2, "amount": 1})
    assert judged([Allow("refunds")], extra, REFUND, changes=changes)
    rules = [Allow("refunds"), AtMost(1, "refunds.*")]
    assert found(judged(rules, extra, REFUND, changes=changes)) == [ALL]


def test_a_rule_is_stored_escaped_and_redacted():
    rules = [Allow("orders.*.status", to="<b>refunded"), Require(lambda c: {}[c[0].after], "Sum.")]
    report = judged(rules, ("orders", 1, "total", 4111), redact=["**.total"])
    assert "4111" not in report.to_text() + json.dumps(report.to_dict())
    assert "<b>refunded" not in report.to_html()
    assert "&lt;b&gt;refunded" in report.to_html()
    assert (
        Report.from_dict(json.loads(json.dumps(report.to_dict()))).differences == report.differences
    )
    with pytest.raises(AssertionError, match="Broken rule: It is forbidden"):
        assert_state(start=START, final=after(DELETED), rules=[Forbid("orders")])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Allow("orders", ops="remove"), "not 'remove'"),
        (lambda: Forbid("orders", ops=[]), "one or more"),
        (lambda: Allow(""), "path pattern"),
        (lambda: Allow("orders", to=lambda value: True), "Where"),
        (lambda: AtMost("orders.*", 1), "count first"),
        (lambda: AtMost(1, "orders"), "counts one path only"),
        (lambda: AtLeast(2, "orders"), "counts one path only"),
        (lambda: Require("Adds up.", bool), "function first"),
        (lambda: Require(bool, " "), "reason"),
        (lambda: Number(), "needs a number"),
        (lambda: Number(above="5"), "not a number"),
        (lambda: judged(["orders.*"]), "A rule is an Allow"),
        (lambda: judged([Ask("orders")]), "needs world=Journal"),
    ],
)
def test_a_developers_mistake_raises(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


def test_number_is_exact_at_its_bounds():
    assert [Number(above=0.1).matches(n) for n in (Decimal("0.1"), 0.1, 0.11)] == [0, 0, 1]
    assert [Number(at_least=1, below=2).matches(n) for n in (0, 1, 2)] == [0, 1, 0]


@pytest.mark.parametrize("pattern", ["odrers", "orders.*.stauts", "orders.status", "**.stauts"])
def test_a_typo_in_an_allow_makes_it_stricter_and_is_a_warning(pattern):
    report = judged([Allow(pattern)], REFUNDED)
    assert not report.passed
    assert report.warnings == [f"The rule Allow({pattern!r}) matched nothing. Check its spelling."]
    assert judged([Forbid("refunds.*.amount"), Forbid("**.total")], REFUNDED).warnings == []


@pytest.fixture
def tables(database):
    execute(database, "create table people (email text primary key, name text)")
    execute(database, "create table notes (id integer primary key, body text)")
    execute(database, "insert into notes values (1, 'a')")
    return as_world(database).snapshot()


def test_on_a_database_a_typo_is_an_error(tables):
    for rule, cause in [
        (Forbid("note"), "no table"),
        (Forbid("Notes.*"), "no table"),
        (Forbid("notes.*.bdoy"), "'bdoy' is no column"),
        (Forbid("**.bdoy"), "is no column"),
        (Forbid("notes.bdoy"), "where a row's key goes"),
        (Forbid("people.name"), r"A column is 'people\.\*\.name'"),
        (Forbid("notes.*.body.title"), "has no parts"),
        (Allow("notes", to={"bdoy": "a"}), "`to` names 'bdoy'"),
    ]:
        with pytest.raises(SetupError, match=cause):
            verify_state(start=tables, final=tables, rules=[rule])
    sound = [
        "**",
        "*.*.body",
        "**.name",
        "no*",
        "notes.9",
        "notes.**",
        "people.a@b.c.name",
        "<schema>",
    ]
    sound.append(("people", "a@b.c"))
    assert verify_state(start=tables, final=tables, rules=list(map(Forbid, sound))) == Report([])


def test_a_change_of_the_schema_needs_an_allow_too():
    database = sqlite3.connect(":memory:")
    database.execute("create table notes (id integer primary key, body)")
    start = as_world(database).snapshot()
    database.execute("create index by_body on notes (body)")
    assert not verify_state(
        start=start, final=as_world(database).snapshot(), rules=[Allow("notes")]
    )


def test_rules_on_a_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "app.py").write_text("a")
    start, rules = as_world(tmp_path).snapshot(), [Allow("out/*.txt"), AtMost(1, "out/*")]
    (tmp_path / "out/report.txt").write_text("b")
    assert verify_state(start=start, final=as_world(tmp_path).snapshot(), rules=rules) == Report([])
    (tmp_path / "app.py").unlink()
    report = verify_state(start=start, final=as_world(tmp_path).snapshot(), rules=rules)
    assert found(report) == [("side_effect", ("app.py",))]


def test_suggestions_fix_a_value_only_when_it_repeats():
    runs = [
        (
            START,
            after(("orders", n % 2 + 1, "status", "void"), ("refunds", n, {"by": "bot", "n": 1})),
        )
        for n in range(3)
    ]
    assert str(suggest_rules(runs)).splitlines() == [
        "[",
        "    Allow('orders.*.status', ops='update', to='void'),",
        "    Allow('refunds.*', ops='insert', to={'by': 'bot'}),",
        "    AtMost(1, 'orders.*', ops='update'),",
        "    AtMost(1, 'refunds.*', ops='insert'),",
        "]",
    ]
    assert suggest_rules(runs[:2])[0] == Allow("orders.*.status", ops="update")
    assert not judged(
        suggest_rules(runs), ("orders", 1, "status", "void"), ("orders", 2, "status", "void")
    )
    assert suggest_rules([[], (START, START)]) == [Forbid("**")]
    with pytest.raises(TypeError, match=r"For one run, pass \[run\]"):
        suggest_rules([Change(("a",), "update", 1, 2)])
    with pytest.raises(ValueError, match="at least one run"):
        suggest_rules([])


texts = st.sampled_from(["a", "NO", "1e5", "007", "~", "2024-01-01", "é: #"])
rows = st.fixed_dictionaries(
    {"n": st.integers(0, 2)}, optional={"x.y": texts, "tags": st.lists(texts, max_size=2)}
)
states = st.fixed_dictionaries({name: st.dictionaries(st.integers(0, 3), rows) for name in "ab"})
patterns = st.sampled_from(["a", "a.*", "*.1", "b.*.n", "**.tags", "*.*.*", "**"])
ops = st.sets(st.sampled_from(["insert", "update", "delete"]), min_size=1)


@given(st.lists(st.tuples(states, states), min_size=1, max_size=2))
def test_every_run_meets_the_suggested_rules_as_code_and_as_yaml(tmp_path_factory, runs):
    rules, file = suggest_rules(runs * 3), tmp_path_factory.getbasetemp() / "rules.yaml"
    file.write_text(rules.to_yaml(), encoding="utf-8")
    for start, final in runs:
        for form in (rules, eval(str(rules)), file):
            assert verify_state(start=start, final=final, rules=form)


@given(states, states, states, patterns, ops)
def test_rules_see_the_same_changes_whatever_is_expected(start, final, other, pattern, ops):
    def seen(**goal):
        changes, forbid = [], Forbid(pattern, ops=ops)
        rules = [Require(changes.extend, "Never met."), forbid]
        report = verify_state(start=start, final=final, rules=rules, **goal)
        return sorted(map(repr, changes)), {
            d.path for d in report.differences if d.rule == str(forbid)
        }

    new = {"a": NewRecords(*other["a"].values())}
    assert seen() == seen(changes=other) == seen(expected=other) == seen(changes=new)
    assert bool(seen()[0]) == (start != final)


def test_a_require_that_returns_a_reason_is_broken():
    report = verify_state(start={}, final={"n": 1}, rules=[Require(lambda _: "too much", "Small.")])
    assert [difference.rule for difference in report.differences] == ["Small. (too much)"]


def test_a_matcher_in_the_wrong_form_is_refused(tmp_path):
    with pytest.raises(ValueError, match="such as Number"):
        Allow("refunds.*", to={"amount": {"$above": 500}})
    (tmp_path / "rules.yaml").write_text("- allow: refunds\n  to:\n")
    with pytest.raises(ValueError, match="`to` is empty"):
        verify_state(start={}, final={}, rules=tmp_path / "rules.yaml")


@pytest.mark.parametrize("pattern", ["**/.env", "docs/**/*.md", "src/*"])
def test_a_folders_rules_cover_what_a_shell_would_and_the_modes(tmp_path, pattern):
    for name in (".env", "docs/a.md", "src/m.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old")
    world = as_world(tmp_path)
    start = world.snapshot()
    (tmp_path / ".env").write_text("new")
    (tmp_path / "docs/a.md").write_text("new")
    (tmp_path / "src/m.py").chmod(0o777)
    report = verify_state(start=start, final=world.snapshot(), rules=[Forbid(pattern)])
    assert len(report.differences) == 1


def test_the_command_takes_several_files_of_rules(tmp_path):
    files = {"start": '{"a": 1}', "final": '{"a": 2}', "rules": '[{"forbid": "a"}]'}
    for name, content in (files | {"more": '[{"allow": "a"}]'}).items():
        (tmp_path / f"{name}.json").write_text(content)
    flags = [f"--{name}={tmp_path / name}.json" for name in files]
    assert main([*flags, f"--rules={tmp_path}/more.json"]) == 1
