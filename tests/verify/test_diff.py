import io
import threading
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from itertools import permutations
from pathlib import PurePosixPath
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel
from sqlalchemy import create_engine

from copilot_tools import verify_state
from copilot_tools.verify import ABSENT, Anything, NewRecords, OneOf
from copilot_tools.verify.expect.encoding import pack, unpack
from tests.helpers import found

NAN = float("nan")


@dataclass
class Order:
    status: object
    note: str = field(default="", compare=False)


class Customer(BaseModel):
    vip: object


class Store:
    __slots__ = ("_stock", "lock")

    def __init__(self, stock):
        self._stock, self.lock = stock, threading.Lock()


def changed(before, after, **options):
    return found(verify_state(start=before, final=after, **options))


def test_the_three_kinds_and_their_values():
    report = verify_state(
        start={"a": 1, "b": 1, "c": 1, "d": 1},
        expected={"a": 2, "b": 2, "c": 1, "d": 2},
        final={"a": 1, "b": 3, "d": 2},
    )
    assert not report.passed
    assert [(d.kind, d.path, d.start, d.expected, d.actual) for d in report.differences] == [
        ("missing", ("a",), 1, 2, 1),
        ("wrong", ("b",), 1, 2, 3),
        ("side_effect", ("c",), 1, 1, ABSENT),
    ]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1, 1.0),
        (Decimal("19.90"), 19.9),
        (NAN, float("nan")),
        (Decimal("NaN"), Decimal("NaN")),
        ((1, 2), [1, 2]),
        ({1, 2}, {2.0, 1}),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Order("paid"), {"status": "paid", "note": ""}),
        (AIMessage("hi", id="1"), AIMessage("hi", id="2")),
        (Store({"a": 1}), Store({"a": 1})),
    ],
)
def test_the_same(a, b):
    assert changed({"k": a, "in": [a]}, {"k": b, "in": [b]}) == []


@pytest.mark.parametrize(
    ("a", "b", "path"),
    [
        (True, 1, ()),
        ([{"x": 0}], [{"x": False}], (0, "x")),
        (None, NAN, ()),
        ({"x": None}, {}, ("x",)),
        (2**70, 2**70 + 1, ()),
        (date(2024, 1, 1), "2024-01-01", ()),
        (date(2024, 1, 1), datetime(2024, 1, 1), ()),
        (b"a", "a", ()),
        (Decimal("1.00"), Decimal("1.01"), ()),
        ({}, [], ()),
        ({1}, {1, 2}, (1,)),
        ({"__ref": 1}, {"__ref": 2}, ("__ref",)),
        ({"a.b": 1}, {"a.b": 2}, ("a.b",)),
        ({(1, 2): 1, 3: 1}, {(1, 2): True, 3: 1}, ((1, 2),)),
        (Order(1, "a"), Order(1, "b"), ("note",)),
        (Customer(vip=1), Customer(vip=True), ("vip",)),
        (AIMessage("hi"), AIMessage("ho"), ("content",)),
        (Store({"a": 1}), Store({"a": 2}), ("_stock", "a")),
    ],
)
def test_different(a, b, path):
    assert changed({"k": a}, {"k": b}) == [("side_effect", ("k", *path))]


def test_who_said_it_counts():
    assert ("side_effect", (0, "type")) in changed([AIMessage("hi")], [HumanMessage("hi")])


def test_one_inserted_item_is_one_difference():
    items = [{"n": n} for n in range(500)]
    assert changed(items, [*items[:3], {"n": -1}, *items[3:]]) == [("side_effect", (3,))]
    assert len(changed(items, ["x", *items[:250], *items[251:]])) == 2


def test_list_items_are_named_by_what_the_start_held():
    assert changed(["a", "b"], ["b"], expected=[]) == [("missing", (0,))]
    assert changed(["a"], ["a"], expected=["a", "b"]) == [("missing", (1,))]
    assert changed(["a"], ["a", "c"], expected=["a", "b"]) == [("wrong", (1,))]
    assert changed(["a", "b"], ["b", "c"], expected=["a", "b", "c"]) == [("side_effect", (0,))]


def test_lists_without_order():
    assert changed({"l": ["a", "b"]}, {"l": ["b", "a"]}) != []
    assert changed({"l": ["a", "b"]}, {"l": ["b", "a"]}, unordered=["l"]) == []
    assert changed({"l": ["a"]}, {"l": ["a", "a"]}, unordered=["l"]) == [("side_effect", ("l", 1))]
    assert len(changed({"l": [1, 0]}, {"l": [0, True]}, unordered=["l"])) == 2
    before, after = ([{"n": n, "at": at} for n in ns] for ns, at in [((1, 2), 0), ((2, 1), 5)])
    assert changed({"l": before}, {"l": after}, unordered=["l"], ignore={"**.at": "clock"}) == []


def test_lists_by_key():
    start = {"l": [{"id": "a", "n": 1}, {"id": "b", "n": 1}]}
    final = {"l": [{"id": "b", "n": 2}, {"id": "a", "n": 1}]}
    keyed = {"unordered": {"l": "id"}}
    assert changed(start, final, **keyed) == [("side_effect", ("l", "b", "n"))]
    assert changed(start, final, changes={"l": {"b": {"n": 2}}}, **keyed) == []
    assert len(changed(start, {"l": start["l"] * 2}, **keyed)) == 2


def test_cycles_depth_and_opaque_objects_get_a_clear_error():
    cycle, deep = [], 0
    cycle += [cycle, cycle]
    for _ in range(5000):
        deep = {"k": deep}
    for value in (cycle, deep):
        for start in ({}, {"v": value}):
            with pytest.raises(ValueError, match="cycle, or is nested more than 100"):
                verify_state(start=start, final={"v": value})
    with pytest.raises(TypeError, match="at v"):
        verify_state(start={}, final={"v": iter([])})
    assert changed({"v": io.StringIO("a")}, {"v": io.StringIO("b")}) != []


def test_a_report_does_not_alias_the_states():
    final = {"new": {"n": 1}}
    report = verify_state(start={}, final=final)
    final["new"]["n"] = 2
    assert report.differences[0].actual == {"n": 1}


leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3)),
    *(st.decimals(allow_nan=False), st.dates(), st.datetimes(), st.binary(max_size=2)),
)
keys = st.text(max_size=3) | st.integers() | st.tuples(st.integers(), st.just("$type"))
values = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=5) | st.dictionaries(keys, inner, max_size=5)
)
states = st.dictionaries(keys | st.just("$type"), values, min_size=1, max_size=4)


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


def mutated(state, path, new, insert=False):
    copy = parent = deepcopy(state)
    for key in path[:-1]:
        parent = parent[key]
    if new is ABSENT:
        del parent[path[-1]]
    elif insert and isinstance(parent, list):
        parent.insert(path[-1], new)
    else:
        parent[path[-1]] = new
    return copy


@given(states)
def test_equal_states_pass_even_after_being_stored(state):
    assert verify_state(start=state, final=unpack(pack(state)), expected=deepcopy(state)).passed
    assert verify_state(start=state, final=deepcopy(state), unordered=["**"]).passed


@settings(max_examples=200)
@given(states, st.data(), st.booleans())
def test_any_single_mutation_is_found_at_its_path_with_its_kind(state, data, insert):
    path = data.draw(st.sampled_from(list(places(state))))
    one, other = (mutated(state, path, new, insert) for new in ("one new", "other new"))
    assert changed(state, one) == [("side_effect", path)]
    assert changed(state, state, expected=one) == [("missing", path)]
    assert changed(state, other, expected=one) == [("wrong", path)]
    # Which of several equal neighbours was removed cannot be known.
    ((kind, where),) = changed(state, mutated(state, path, ABSENT))
    assert (kind, where[:-1]) == ("side_effect", path[:-1])


NEW_YORK = ZoneInfo("America/New_York")
TWICE = datetime(2025, 11, 2, 1, 30, tzinfo=NEW_YORK)  # the clocks go back at two


class Money(Decimal):
    pass


class Status(Enum):
    PAID = "paid"


@dataclass(frozen=True)
class Seat:
    row: int


def test_times_compare_by_the_instant_or_the_zone():
    assert changed([TWICE], [TWICE.replace(fold=1)]) != []
    assert changed([time(9, tzinfo=NEW_YORK)], [time(9, tzinfo=ZoneInfo("Asia/Tokyo"))]) != []
    assert changed([TWICE], [TWICE.astimezone(UTC)]) == []


@pytest.mark.parametrize(
    "key", [Status.PAID, PurePosixPath("a/b"), Seat(1), (Status.PAID, 1), TWICE.date()]
)
@pytest.mark.parametrize("value", [TWICE, time(9, tzinfo=NEW_YORK), Money("1.10")])
def test_everyday_keys_and_values_survive_being_stored(key, value):
    start = unpack(pack({key: value, "other": 0}))
    assert changed(start, {key: value, "other": 0}) == []
    assert changed(start, {key: 1, "other": 0}, changes={key: 1}) == []
    assert changed(start, {"other": 0}, changes={key: ABSENT}) == []
    assert len(changed(start, {key: None, "other": 0})) == 1


def test_an_enum_key_and_its_value_are_two_keys():
    assert len(changed({Status.PAID: 1, "paid": 2}, {Status.PAID: 3, "paid": 2})) == 1


@given(st.lists(st.integers(0, 30), min_size=60, max_size=200), st.data())
def test_a_long_list_with_repeats_and_edits_at_both_ends_has_few_differences(items, data):
    edited = ["first", *items, "last"]
    del edited[data.draw(st.integers(1, len(items)))]
    assert 2 <= len(changed(items, edited)) <= 3 or len(set(items)) < 15
    assert changed(items, edited) != []


@given(
    st.lists(st.sets(st.integers(0, 5), min_size=1), max_size=6),
    st.lists(st.integers(0, 5), max_size=6),
)
def test_new_records_pass_exactly_if_they_can_be_paired(wanted, made):
    possible = len(wanted) == len(made) and any(
        all(value in options for value, options in zip(order, wanted, strict=True))
        for order in permutations(made)
    )
    changes = NewRecords(*({"n": OneOf(*options)} for options in wanted))
    final = {f"k{key}": {"n": n} for key, n in enumerate(made)}
    assert verify_state(start={}, final=final, changes=changes).passed == possible


def test_one_wrong_row_among_very_many_alike():
    final = {key: {"to": "x", "at": key} for key in range(3000)} | {7: {"to": "y", "at": 7}}
    changes = NewRecords(*({"to": "x", "at": Anything()} for _ in final))
    assert changed({}, final, changes=changes) == [("wrong", (7, "to"))]


def test_a_mapping_that_repeats_a_key_is_refused():
    with create_engine("sqlite://").connect() as connection:
        start, final = (
            connection.exec_driver_sql(f"select {n} as id, 9 as id").mappings().one()
            for n in (1, 2)
        )
    with pytest.raises(TypeError, match="has the key 'id' more than once"):
        verify_state(start={"row": start}, final={"row": final})
