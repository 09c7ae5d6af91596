import json
from decimal import Decimal
from unittest.mock import ANY

import pytest
from dirty_equals import IsFloat, IsStr

from copilot_tools import Report, Task, VerificationError, assert_state, verify_state
from copilot_tools.verify import ABSENT, Anything, Approx, NewRecords, OneOf, Regex, Where
from copilot_tools.verify.expect.encoding import decode, pack, unpack
from tests.helpers import found

START = {"orders": {"A": {"status": "paid", "at": 1}}, "refunds": {1: {"id": 1, "order": "Z"}}}


def test_changes_leave_everything_else_required_and_can_delete():
    final = {"orders": {"A": {"status": "gone"}}, "refunds": START["refunds"]}
    changes = {"orders": {"A": {"status": "gone"}}}
    assert found(verify_state(start=START, final=final, changes=changes)) == [
        ("side_effect", ("orders", "A", "at"))
    ]
    changes["orders"]["A"]["at"] = ABSENT
    assert verify_state(start=START, final=final, changes=changes).passed
    report = verify_state(start=START, final=START, changes={"refunds": {1: ABSENT}})
    assert found(report) == [("missing", ("refunds", 1))]
    assert verify_state(start=[1, 2, 3], final=[1, 9], changes={1: 9, 2: ABSENT}).passed
    with pytest.raises(ValueError, match="not both"):
        verify_state(start={}, final={}, expected={}, changes={})


@pytest.mark.parametrize(
    ("matcher", "good", "bad"),
    [
        (Anything(), None, ABSENT),
        (Approx(1, 0.01), 1.01, True),
        (Approx(1), 1, float("nan")),
        (Regex("R-[0-9]+"), "R-1", "R-1x"),
        (OneOf(1, Regex("a"), {"n": Approx(2)}), {"n": 2}, {"n": 3}),
        (OneOf(ABSENT, 1), ABSENT, True),
        (Where(lambda n: n > 0), 1, 0),
        ([1, Anything(), 3], [1, {}, 3], [1, 3]),
    ],
)
def test_matchers(matcher, good, bad):
    def check(value):
        final = {} if value is ABSENT else {"v": value}
        stored = matcher if isinstance(matcher, Where) else unpack(pack(matcher))
        return verify_state(start={"v": "old"}, final=final, changes={"v": stored})

    assert check(good).passed and len(check(bad).differences) == 1


def test_a_matcher_that_breaks_is_not_a_pass():
    report = verify_state(start={"v": 1}, final={"v": 2}, changes={"v": Where(lambda n: n / 0)})
    assert not report.passed and "ZeroDivisionError" in report.warnings[0]


def test_a_loose_matcher_gives_way_to_a_strict_one():
    expected = {"l": [Anything(), Regex("a")]}
    assert verify_state(start={}, final={"l": ["a", "b"]}, expected=expected, unordered="l").passed


@pytest.mark.parametrize(
    ("new", "differences"),
    [
        ({7: {"id": 7, "order": "A"}}, []),
        ({}, [("missing", ("refunds", "<new 1>"))]),
        ({7: {"id": 7, "order": "B"}}, [("wrong", ("refunds", 7, "order"))]),
        ({7: {"order": "B"}, 8: {"order": "A"}}, [("side_effect", ("refunds", 7))]),
        ({7: {"order": "A"}, 8: {"order": "A"}}, [("side_effect", ("refunds", 8))]),
        ({7: {"order": "A", "fee": 5}}, [("side_effect", ("refunds", 7, "fee"))]),
        (
            {1: {"id": 1, "order": "A"}, 7: {"order": "A"}},
            [("side_effect", ("refunds", 1, "order"))],
        ),
    ],
)
def test_exactly_one_new_record(new, differences):
    final = {**START, "refunds": START["refunds"] | new}
    report = verify_state(start=START, final=final, changes={"refunds": NewRecords({"order": "A"})})
    assert found(report) == differences


def test_new_records_in_a_list():
    changes = NewRecords({"id": Anything(), "n": 1}, "x")
    assert verify_state(start=[0], final=[0, "x", {"id": 9, "n": 1}], changes=changes).passed
    assert found(verify_state(start=[0], final=[0, "x"], changes=changes)) == [("missing", (2,))]


def test_ignore_needs_a_reason_lists_what_it_hid_and_flags_a_typo():
    final = {**START, "orders": {"A": {"status": "paid", "at": 2}}}
    ignore = {"orders.*.at": "clock", "**.order": "unchanged", "ordres.*": "typo"}
    report = verify_state(start=START, final=final, ignore=ignore)
    assert report.passed
    assert [rule["paths"] for rule in report.ignored] == [[("orders", "A", "at")], [], []]
    assert [w for w in report.warnings if "matched nothing" in w] == [
        "The ignore rule 'ordres.*' matched nothing."
    ]
    assert not verify_state(start=START, final=final, ignore={"*.at": "too shallow"}).passed
    for bad, error in [({"a": " "}, ValueError), (["a"], TypeError)]:
        with pytest.raises(error, match="reason"):
            verify_state(start={}, final={}, ignore=bad)


@pytest.mark.parametrize("pattern", ["a.b", ("a.b",), "*.b", "**.a.b"])
def test_ignoring_a_key_with_a_dot(pattern):
    report = verify_state(start={}, final={"a.b": 1, "ab": 1}, ignore={pattern: "why"})
    assert found(report) == [("side_effect", ("ab",))]


@pytest.mark.parametrize(
    ("goal", "flagged"), [(1, True), (Anything(), True), (2, False), (True, False)]
)
def test_an_expectation_that_doing_nothing_meets_is_flagged(goal, flagged):
    report = verify_state(start={"n": 1}, final={"n": goal is True or 2}, changes={"n": goal})
    assert any("did nothing" in warning for warning in report.warnings) == flagged


def test_text_is_grouped_cut_and_safe():
    start = {"A": {"x": 0, "y": 0}, "B": {"x": 0}}
    final = {"A": {"x": 1, "y": 1}, "B": {"x": 0}, "\x1b[2J<script>": "<img>"}
    report = verify_state(start=start, final=final, changes={"B": {"x": 1}})
    assert report.to_text(limit=3).splitlines() == [
        "FAILED: 4 differences",
        "Missing (should have changed, and did not):",
        "  B.x: expected 1, still 0",
        "Side effects (changed, and should not have):",
        "  A",
        "    x: was 0, now 1",
        "    y: was 0, now 1",
        "… and 1 more",
    ]
    assert "\x1b" not in str(report)
    for html in (report.to_html(), report._repr_html_()):
        assert "<script>" not in html and "<img>" not in html and "&lt;img&gt;" in html


def test_long_texts_are_shown_where_they_part():
    text = "x" * 500
    assert "xNEWx" in str(verify_state(start=[text * 2], final=[f"{text}NEW{text}"]))


def test_the_stored_form_is_plain_json_and_keeps_the_verdict_when_cut():
    report = verify_state(start={}, final={(1, 2): {b"k": {float("inf")}}, "b": None, "c": 1})
    stored = json.loads(json.dumps(report.to_dict(limit=2), allow_nan=False))
    loaded = Report.from_dict(stored)
    assert found(loaded) == found(report)[:2] and loaded.omitted == 1
    assert (loaded.differences[1].start, loaded.differences[1].actual) == (ABSENT, None)
    assert not Report.from_dict(report.to_dict(limit=0)).passed


def test_redaction():
    start = {"a": {"card": "1111"}}
    report = verify_state(start=start, final={"a": {"card": "2222"}, "b": {"card": "3333", "n": 7}})
    report = Report(report.differences, said="Charged 2222.").redact(["*.card"])
    for form in (str(report), report.to_html(), json.dumps(report.to_dict())):
        assert not any(secret in form for secret in ("1111", "2222", "3333"))
    assert report.differences[1].actual["n"] == 7
    with pytest.raises(VerificationError, match=r"was '\[redacted\]'"):
        assert_state(start=start, final={"a": {}}, redact=["*.card"])


def test_the_assertion_helper():
    with pytest.raises(AssertionError, match="n: expected 2, still 1") as failure:
        assert_state(start={"n": 1}, final={"n": 1}, changes={"n": 2})
    assert isinstance(failure.value, VerificationError)


def test_text_given_for_a_numeric_key_is_pointed_out():
    report = verify_state(start=START, final=START, changes={"refunds": {"1": {"order": "A"}}})
    assert report.warnings == ["refunds has the number 1 as a key, not the text."]


class Positive:
    def __eq__(self, other):
        return isinstance(other, float) and other > 0


class Price:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


@pytest.mark.parametrize(
    "matcher", [pytest.approx(0.3), IsFloat(gt=0), IsFloat, IsStr | IsFloat, Positive()]
)
def test_other_libraries_matchers_work_wherever_ours_do(matcher):
    for wrap, goal in [
        (lambda v: v, matcher),
        (lambda v: ["x", v], ["x", matcher]),
        (lambda v: {1: {"n": v}}, NewRecords({"n": matcher})),
        (lambda v: v, OneOf(None, matcher)),
    ]:
        for value, passed in [(0.1 + 0.2, True), ({}, False)]:
            options = {"start": {}, "final": {"v": wrap(value)}, "changes": {"v": goal}}
            assert verify_state(**options).passed == passed
            assert verify_state(**options, unordered="v").passed == passed


def test_any_and_approx_can_be_stored_with_a_task_and_other_matchers_say_that_they_cannot():
    stored = decode(Task("a", changes={"x": ANY, "y": pytest.approx(1, abs=0.5)})["changes"])
    assert verify_state(start={}, final={"x": None, "y": 1.4}, changes=stored).passed
    assert len(verify_state(start={}, final={"y": 1.6}, changes=stored).differences) == 2
    with pytest.raises(TypeError, match="check="):
        Task("a", changes={"x": IsStr()})


def test_an_object_with_its_own_equality_is_still_data():
    stored = decode(Task("a", changes={"p": Price(5)})["changes"])
    for changes in ({"p": Price(5)}, stored):
        assert found(verify_state(start={}, final={"p": {"cents": 6}}, changes=changes)) == [
            ("wrong", ("p", "cents"))
        ]


def test_a_stored_report_keeps_unlike_values_apart():
    (stored,) = verify_state(start=[Decimal("1.10")], final=["1.10"]).to_dict()["differences"]
    assert (stored["expected"], stored["actual"]) == ("Decimal('1.10')", "1.10")


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("redact", [(), ["n"]])
def test_a_failed_where_shows_its_description(start, redact):
    changes = {"n": Where(lambda n: n > 0, "some left")}
    report = verify_state(start={"n": start}, final={"n": -1}, changes=changes, redact=redact)
    assert "some left" in str(Report.from_dict(report.to_dict()))
