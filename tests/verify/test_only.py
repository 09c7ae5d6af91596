"""`Only`, and a task's `Allow` that only seems to narrow the shared rules."""

from copy import deepcopy
from uuid import uuid4

import pytest

from copilot_tools import SetupError, Task, task_workers, verify_state
from copilot_tools.verify import (
    ABSENT,
    Allow,
    Anything,
    Ask,
    FolderWorld,
    Number,
    OneOf,
    Only,
    Where,
)

ORDERS = {
    1: {"customer": 7, "status": "paid", "extra": {}},
    2: {"customer": 8, "status": "paid", "extra": {"customer": 7}},
}
OWN = {"customer": 7}


def passes(rules, key, row, start=ORDERS, **options):
    final = deepcopy(start)
    if row is ABSENT:
        del final[key]
    else:
        final[key] = (start[key] if isinstance(start, list) else start.get(key, {})) | row
    states = {"start": OWN | {"orders": start}, "final": OWN | {"orders": final}}
    return verify_state(**states, rules=rules, **options).passed


@pytest.mark.parametrize("pattern", ["orders", "orders.*", "orders.*.*", "orders.**", "*.*"])
@pytest.mark.parametrize("where", [OWN, OneOf({"customer": 6}, OWN), {"customer": Number(below=8)}])
def test_a_change_must_be_in_a_matching_record_before_and_after(pattern, where):
    rules = [Allow("orders"), Only(pattern, where=where)]
    good = [(1, {"status": "void"}), (1, {"extra": {"customer": 8}}), (1, ABSENT), (3, OWN)]
    bad = [(2, {"status": "void"}), (2, OWN), (1, {"customer": 8}), (2, ABSENT), (3, {"a": 1})]
    bad += [(2, {"extra": {"customer": 7, "a": 1}}), (3, {"customer": "7"})]
    assert [passes(rules, *edit) for edit in good + bad] == [True] * 4 + [False] * 7


def test_a_pattern_may_name_a_field_and_where_may_be_a_function():
    for where in (OWN, Where(lambda order: order["customer"] == 7)):
        rules = [Only("orders.*.status", where=where)]
        assert passes(rules, 1, {"status": "void"}) and passes(rules, 2, {"extra": {}})
        assert not passes(rules, 2, {"status": "void"})


@pytest.mark.parametrize("pattern", ["orders", "orders.*", "orders.*.*"])
def test_a_matcher_is_given_the_record_and_never_its_table(pattern):
    rules = [Only(pattern, where=Where(lambda order: order.get("customer") != 8))]
    assert [passes(rules, key, {"status": "void"}) for key in (1, 2)] == [True, False]


def test_an_id_in_text_matches_a_uuid():
    own, other = uuid4(), uuid4()
    start = {1: {"customer": own}, 2: {"customer": other}}
    rules = [Only("orders", where={"customer": str(own)})]
    assert [passes(rules, key, {"status": "void"}, start) for key in (1, 2)] == [True, False]


def test_it_allows_nothing_and_nothing_lifts_it():
    only = Only("orders.*", where=OWN)
    assert not passes([Allow("orders.*.extra"), only], 1, {"status": "void"})
    assert not passes([only], 2, {"status": "void"}, changes={"orders": {2: {"status": "void"}}})


def test_records_in_a_list_are_followed_when_they_move():
    start = {"orders": [ORDERS[2], ORDERS[1]]}
    rules = [Only("orders.*", where=OWN)]
    for owner, is_allowed in [(ORDERS[1], True), (ORDERS[2], False)]:
        orders = [o | {"status": "void"} if o is owner else o for o in start["orders"]]
        assert verify_state(start=start, final={"orders": orders}, rules=rules).passed is is_allowed
    assert not passes(rules, 0, OWN, start["orders"])


def test_a_file_and_a_task_can_hold_it(tmp_path):
    (tmp_path / "rules.yaml").write_text("- only: orders.*\n  where: {customer: {$below: 8}}")
    assert [passes(tmp_path / "rules.yaml", n, {"status": "void"}) for n in (1, 2)] == [True, False]
    world = {"orders": deepcopy(ORDERS)}
    graph = task_workers(lambda _: world["orders"][2].update(status="void"), world=world)
    (task,) = graph.invoke({"tasks": [Task("a", rules=[Only("orders.*", where=OWN)])]})["tasks"]
    assert task["status"] == "failed" and "only where {'customer': 7}" in task["result"]


@pytest.mark.parametrize("where", [{}, 7, None, Anything(), len, {"customer": {"$above": 1}}])
def test_a_where_that_limits_nothing_is_refused(where):
    with pytest.raises(ValueError, match=r"where|matcher"):
        Only("orders.*", where=where)


def test_a_guard_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(SetupError, match="nearly names"):
        passes([Only("order.*", where=OWN)], 2, {"status": "void"})
    with pytest.raises(SetupError, match="a folder has none"):
        task_workers(print, world=FolderWorld(tmp_path), rules=[Only("src", where=OWN)])
    for pattern in ("orders", "orders.*", "orders.*.status"):
        with pytest.raises(SetupError, match="change hands"):
            passes([Only(pattern, where=OWN)], 2, OWN, ignore={"orders.*.customer": "a test"})
    for kind in (Allow, Ask):
        with pytest.raises(ValueError, match="Only"):
            kind("orders.*", ops="delete", to=OWN)


def run_with(shared, own):
    graph = task_workers(lambda _: "ok", world={"orders": deepcopy(ORDERS)}, rules=shared)
    return graph.invoke({"tasks": [Task("a", rules=own)]})["tasks"][0]["status"]


STATUS = Allow("orders.*.status")
SMALL = Allow("orders.*", to={"customer": Number(at_most=7)})


@pytest.mark.parametrize(
    "shared, own",
    [
        ([STATUS], Allow("orders.1.status")),
        ([STATUS], Allow(("orders", 1))),
        ([STATUS], Allow("orders.1.*")),
        ([STATUS], Allow("orders.*.status", to="void")),
        ([STATUS], Allow("orders.*.status", ops="update")),
        ([STATUS], Allow("orders.*", to=OWN)),
        ([Allow("orders")], Allow("orders.*.status")),
        ([Allow("orders.*.status", to="void")], Allow("orders.1.status")),
        ([Allow("orders.*.status", to=OneOf("a", "b"))], Allow("orders.*.status", to="a")),
        ([SMALL], Allow("orders.*", to={"customer": Number(below=7)})),
        ([STATUS, SMALL], STATUS),
        (lambda task: [STATUS], Allow("orders.1.status")),
    ],
)
def test_an_allow_that_seems_to_narrow_is_refused(shared, own):
    with pytest.raises(SetupError, match=r"does not narrow.*Only"):
        run_with(shared, [own])


@pytest.mark.parametrize(
    "shared, own",
    [
        ([STATUS], [STATUS]),
        ([STATUS], [Allow("orders.1.extra")]),
        ([STATUS], [Allow("orders")]),
        ([STATUS, SMALL], [STATUS, Allow("orders.*.extra")]),
        ([Allow("orders.*.status", to="void")], [Allow("orders.1.status", to="sent")]),
        ([SMALL], [Allow("orders.*", to={"customer": Number(at_most=8)})]),
    ],
)
def test_an_allow_that_adds_something_is_not(shared, own):
    assert run_with(shared, own) == "done"
