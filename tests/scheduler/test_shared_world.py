"""Tasks that share a world raise no false alarm, and excuse no real fault."""

import os
import threading
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from copilot_tools import (
    Task,
    TaskState,
    add_tasks,
    get_current_task,
    task_workers,
    with_verification,
)
from copilot_tools.verify import ABSENT, Anything, NewRecords
from tests.helpers import chain, found, statuses
from tests.servers import execute


def worked(world, *steps, concurrency=4, then=lambda: None, **options):
    """Run (changes, work) pairs as tasks, and verify the run. `then` runs after the tasks."""
    tasks = [Task(f"t{n}", data=n, changes=changes) for n, (changes, _) in enumerate(steps)]

    def worker(state):
        steps[get_current_task(state)["data"]][1]()

    workers = task_workers(worker, concurrency=concurrency, world=world, max_attempts=1, **options)
    graph = chain(TaskState, workers, lambda _: (then(), {})[1])
    return with_verification(graph, world=world, **options).invoke({"tasks": tasks})


def assert_all_is_well(state):
    assert [task["result"] for task in state["tasks"] if task["status"] != "done"] == []
    assert found(state) == []


@pytest.mark.parametrize("keyed", [False, True])
def test_tasks_on_different_items_of_a_list_run_together(keyed):
    lines, together = [{"id": "a", "n": 0}, {"id": "b", "n": 0}], threading.Barrier(2, timeout=30)
    edit = lambda line: lambda: (line.update(n=1), together.wait())  # noqa: E731
    steps = [
        ({"l": {line["id"] if keyed else n: {"n": 1}}}, edit(line)) for n, line in enumerate(lines)
    ]
    assert_all_is_well(worked({"l": lines}, *steps, unordered={"l": "id"} if keyed else None))


def test_new_records_that_could_be_mistaken_for_each_other_take_turns():
    rows = {}
    loose = ({"t": NewRecords({"to": Anything()})}, lambda: rows.update({1: {"to": "x"}}))
    lazy = ({"t": NewRecords({"to": "x"})}, lambda: threading.Event().wait(0.05))
    assert statuses(worked({"t": rows}, lazy, loose)) == {"t0": "failed", "t1": "done"}


@pytest.mark.parametrize("leftover", [False, True])
def test_a_record_that_is_deleted_and_made_anew(leftover):
    world = {"A": {"status": "paid", "note": "old"}}
    state = worked(
        world,
        ({"A": {"status": "void"}}, lambda: world["A"].update(status="void")),
        ({"A": ABSENT}, world.clear),
        ({"A": {"status": "new"}}, lambda: world.update(A={"status": "new"})),
        then=lambda: leftover and world["A"].update(note="old"),
    )
    assert set(statuses(state).values()) == {"done"}
    assert found(state) == [("missing", ("A", "note"))] * leftover


ACTS = ["set", "delete", "add row", "edit row", "drop row", "append", "edit item", "drop item"]


def step(act, n, world):
    """One task on `world`: its changes, and a function that makes them in any such world."""
    rows, items = list(world["rows"]), world["list"]
    if act == "set":
        return {"cfg": {f"k{n % 2}": n}}, lambda w: w.setdefault("cfg", {}).update({f"k{n % 2}": n})
    if act == "delete":
        return {"cfg": ABSENT}, lambda w: w.pop("cfg", None)
    if act == "edit row" and rows:
        return {"rows": {rows[-1]: {"v": n}}}, lambda w: w["rows"][rows[-1]].update(v=n)
    if act == "drop row" and rows:
        return {"rows": {rows[-1]: ABSENT}}, lambda w: w["rows"].pop(rows[-1])
    if act == "edit item" and items:
        last = len(items) - 1
        return {"list": {last: {"v": n}}}, lambda w: w["list"][last].update(v=n)
    if act == "drop item" and items:
        return {"list": {0: ABSENT}}, lambda w: w["list"].pop(0)
    if act.endswith("row"):
        row = {"by": f"t{n}", "v": -1}
        return {"rows": NewRecords(row)}, lambda w: w["rows"].update({n: {**row, "id": n}})
    return {"list": NewRecords({"v": -n})}, lambda w: w["list"].append({"v": -n})


@settings(max_examples=150)
@given(st.lists(st.sampled_from(ACTS), max_size=7), st.booleans())
def test_any_sequence_of_honest_tasks_passes_and_a_stray_change_after_it_does_not(acts, stray):
    world = {"cfg": {"old": 0}, "rows": {0: {"id": 0, "v": 0}}, "list": [{"v": 0}, {"v": 0.5}]}
    planned, steps = deepcopy(world), []
    for n, act in enumerate(acts, 10):
        changes, make = step(act, n, planned)
        make(planned)
        steps.append((changes, lambda make=make: make(world)))
    state = worked(
        world, *steps, concurrency=1, then=lambda: stray and world["rows"].update({99: {}})
    )
    assert set(statuses(state).values()) <= {"done"}
    assert state["verification"]["passed"] is not stray, state["verification"]["differences"]


def test_a_retry_is_not_blamed_for_the_work_of_a_task_that_ran_in_between():
    world = {"customer": None, "order": None}

    def worker(state):
        if state["current_task"] == "order" and not world["customer"]:
            return add_tasks(state, [Task("customer", priority=1, changes={"customer": 1})])
        world[state["current_task"]] = 1
        return None

    final = task_workers(worker, repeatable=True, world=world).invoke(
        {"tasks": [Task("order", changes={"order": 1})]}
    )
    assert statuses(final) == {"order": "done", "customer": "done"}


def test_parallel_tasks_on_a_database_are_each_judged_by_their_own_rows(database):
    sql = lambda script: lambda: execute(database, script)  # noqa: E731
    state = worked(
        database,
        ({"orders": {1: {"total": 5}}}, sql("update orders set total = 5 where id = 1")),
        ({"orders": {2: ABSENT}}, sql("delete from orders where id = 2")),
        ({"orders": NewRecords({"total": 7})}, sql("insert into orders values (3, 7)")),
        ({'li"nes': {(1, 1): {"item": "ale"}}}, sql("""update "li""nes" set item = 'ale'""")),
        ({"log": NewRecords({"event": "c"})}, sql("insert into log values ('c')")),
        ({"orders": {9: {"total": 1}}}, lambda: None),
        ({"typo": {1: {"total": 1}}}, lambda: None),
    )
    assert list(statuses(state).values()) == ["done"] * 5 + ["failed"] * 2


def test_parallel_tasks_write_files_by_renaming(tmp_path):
    def write(name):
        (tmp_path / f"{name}.tmp").write_text("x")
        os.replace(tmp_path / f"{name}.tmp", tmp_path / name)

    steps = [({f"f{n}": "x"}, lambda n=n: write(f"f{n}")) for n in range(50)]
    assert_all_is_well(worked(tmp_path, *steps, concurrency=8))
    (tmp_path / "inside").mkdir()
    outside = ({"../f0": "x"}, lambda: None)
    assert statuses(worked(tmp_path / "inside", outside)) == {"t0": "failed"}


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_key_that_is_deleted_can_be_generated_again(concurrency):
    rows = {2: {"v": "old"}}
    steps = [
        # Slow, so that the other task would overtake it if the two ran side by side.
        ({2: ABSENT}, lambda: (threading.Event().wait(0.1), rows.clear())),
        (NewRecords({"v": "new"}), lambda: rows.update({2: {"v": "new"}})),
    ]
    assert_all_is_well(
        worked({"t": rows}, *(({"t": c}, f) for c, f in steps), concurrency=concurrency)
    )


@pytest.mark.parametrize("concurrency", [1, 4])
def test_deleting_a_key_of_the_wrong_type_is_not_done_by_doing_nothing(concurrency):
    rows = {1: {}}
    for work, status in [(list, "failed"), (rows.clear, "done")]:
        state = worked({"t": rows}, ({"t": {"1": ABSENT}}, work), concurrency=concurrency)
        assert statuses(state) == {"t0": status}


def test_an_edit_is_not_mistaken_for_another_tasks_new_record():
    items = [{"v": 0}]
    edit = ({"l": {0: {"v": 5}}}, lambda: items[0].update(v=5))
    add = (
        {"l": NewRecords({"v": 5})},
        lambda: (threading.Event().wait(0.05), items.append({"v": 5})),
    )
    assert_all_is_well(worked({"l": items}, edit, add))


def test_a_task_can_edit_what_an_earlier_one_was_free_to_choose():
    world = {}
    first = ({"b": Anything()}, lambda: world.update(b={"p": 1, "q": 2}))
    assert_all_is_well(worked(world, first, ({"b": {"p": 3}}, lambda: world["b"].update(p=3))))
