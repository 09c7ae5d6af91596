import sqlite3
from collections import Counter, OrderedDict, UserDict, deque
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import pytest
from requests.structures import CaseInsensitiveDict
from sortedcontainers import SortedDict

from copilot_tools import SetupError, task_workers, verify_state
from copilot_tools.verify import as_world
from tests.helpers import changes_seen


def test_an_object_snapshot_and_copy_never_alias_it():
    orders = {"A": {"tags": ["x"]}}
    world = as_world(orders)
    start = world.snapshot()
    with world.copy() as copy:
        copy.target["A"]["tags"].append("copy")
    orders["A"]["tags"].append("live")
    assert (start["A"]["tags"], orders["A"]["tags"]) == (["x"], ["x", "live"])
    with pytest.raises(TypeError, match="cannot be copied"):
        as_world(lambda: orders).copy()


def test_data_outside_the_declared_fields_is_seen():
    @dataclass
    class Shop:
        shared = {"A": 1}  # noqa: RUF012

        def __post_init__(self):
            self.own = {"B": 1}

    assert as_world(Shop()).snapshot() == {"shared": {"A": 1}, "own": {"B": 1}}


class Cart(dict):
    pass


class History(list):
    pass


class Ledger(UserDict):
    pass


class Tags(set):
    pass


@pytest.mark.parametrize("kind", [Cart, History, Ledger, Tags])
def test_an_attribute_of_a_container_is_seen_and_can_be_expected(kind):
    world = as_world({"v": (value := kind())})
    assert changes_seen(world, lambda: setattr(value, "owner", "ann")) == [("v", "owner")]
    wanted = {"v": {"owner": "bob"}}
    assert changes_seen(world, lambda: None, changes=wanted) == [("v", "owner")]
    assert changes_seen(world, lambda: setattr(value, "owner", "bob"), changes=wanted) == []
    assert changes_seen(world, lambda: delattr(value, "owner"), ignore={"*.owner": "why"}) == []


@pytest.mark.parametrize(
    "kind", [Cart, Ledger, OrderedDict, Counter, SortedDict, CaseInsensitiveDict]
)
def test_a_containers_own_workings_raise_no_false_alarm(kind):
    world = as_world({"v": (value := kind(b=1))})
    assert changes_seen(world, lambda: value.__setitem__("a", 2), changes={"v": {"a": 2}}) == []
    assert changes_seen(world, lambda: value.pop("b"), expected={"v": {"a": 2}}) == []


def test_the_order_of_an_ordered_dict():
    line = OrderedDict(ann=1, bob=2)
    assert changes_seen(as_world(line), lambda: line.move_to_end("ann"))[0][0] == "<order>"


def test_what_getstate_hides_is_seen_and_what_cannot_be_read_is_named():
    class Client:
        def __init__(self):
            self.sent, self.names, self.link = [], [], sqlite3.connect(":memory:")

        def __getstate__(self):
            return {"names": list(self.names)}

    world = as_world(client := Client())
    seen = partial(changes_seen, world, ignore={"link": "a connection"})
    assert seen(lambda: client.sent.append("x")) == [("sent", 0)]
    assert seen(lambda: client.names.append("x"), changes={"names": ["x"]}) == []
    report = verify_state(start=world.snapshot(), final=world.snapshot())
    assert not report and "Not verified: link cannot be compared" in str(report)
    calls = []
    with pytest.raises(SetupError, match="a Connection cannot be read"):
        task_workers(calls.append, world=world).invoke({"tasks": ["Send"]})
    assert calls == []


def test_data_on_the_class_is_seen():
    class Shop:
        balance, _orders, outbox, _everyone = 100, {}, deque(), []

    world = as_world(shop := Shop())
    Shop._everyone.append(shop)
    assert changes_seen(world, lambda: None, expected={}) == []
    assert changes_seen(world, lambda: Shop._orders.update(a=1)) == [("_orders", "a")]
    assert changes_seen(world, lambda: Shop.outbox.append(1)) == [("outbox", 0)]
    assert changes_seen(world, lambda: setattr(Shop, "balance", 0)) == [("balance",)]
    Shop._everyone.clear()
    assert changes_seen(world, lambda: setattr(shop, "balance", 5), changes={"balance": 5}) == []


def test_the_class_data_of_nested_objects_is_read_once():
    class Item:
        count, everyone_made, outbox = 0, deque(), SimpleQueue()

        def __init__(self):
            self.n = 0
            Item.everyone_made.append(self)

    class Store:
        orders = {}  # noqa: RUF012

    items = [Item() for _ in range(50)]
    world = as_world({"items": items, "store": Store})
    edit = {"items": {0: {"n": 1}}}
    seen = partial(changes_seen, world, ignore={"<classes>.Item.outbox": "a queue"})
    assert seen(lambda: setattr(items[0], "n", 1), changes=edit) == []
    assert seen(lambda: setattr(Item, "count", 1)) == [("<classes>", "Item", "count")]
    assert len(seen(lambda: Store.orders.update(a=1))) == 1
    report = verify_state(start=world.snapshot(), final=world.snapshot())
    assert "<classes>.Item.outbox cannot be compared" in str(report)
