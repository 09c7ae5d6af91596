"""`task_table` shows every value of each waiting plan, and the odd one stands out."""

from html import escape

import pytest

from copilot_tools import Task, effect, task_table
from tests.journal.plans.desk import THREAD, Desk


def table_of(calls):
    """A dry run in which task number n makes the calls that `calls(n)` gives."""
    desk = Desk()
    graph = desk.graph(desk.worker(lambda n: [desk.pay(*args) for args in calls(n)]))
    graph.invoke({"tasks": [Task(f"Ticket {n}", data=n) for n in range(60)]}, THREAD)
    return task_table(desk.control.tasks())


@pytest.mark.parametrize(
    "odd, shown",
    [
        ([(57, 900), (57, 900)], "1 plan: call pay ×2"),
        ([], "1 plan: no change"),
        ([(57, 900_000)], "900000 !"),
        ([(57, -900)], "-900 !"),
        ([(57, 900, 0, "urgent")], "'urgent' !"),
        ([(57, 900, 0, "long " * 60)], "Unusual: pay.note"),
    ],
)
def test_the_odd_one_comes_first_and_no_plan_is_left_out(odd, shown):
    text = repr(table_of(lambda n: odd if n == 57 else [(n, 7000 + n)]))
    assert text.index("Ticket 57") < text.index("Ticket 0") and shown in text
    assert all(str(7000 + n) in text for n in range(60) if n != 57)


@pytest.mark.parametrize("is_shared", [False, True])
def test_values_stay_text(is_shared):
    note = "<script>x</script>\x1b[2J\n! Ticket 99"
    table = table_of(lambda n: [(n, 1, 0, note if is_shared or n == 3 else "")])
    assert "\x1b" not in repr(table) and "\n! Ticket 99" not in repr(table)
    assert "<script>" not in table._repr_html_() and escape("<script>x") in table._repr_html_()


def test_the_same_calls_in_another_order_are_another_shape():
    @effect
    def mail() -> None:
        """Mail."""

    def work(number):
        calls = [lambda: desk.pay(number, 10), mail]
        for call in reversed(calls) if number == 3 else calls:
            call()

    desk = Desk()
    desk.graph(desk.worker(work), effects=[desk.pay, mail])
    text = repr(task_table(desk.start(1, 2, 3, 4)))
    assert text.index("1 plan: call mail, call pay") < text.index("3 plans: call pay, call mail")


def test_it_names_the_values_in_which_two_plans_differ():
    desk = Desk()
    first, second = (desk.worker(lambda _, n=n: desk.pay(1, n)) for n in (10, 11))
    desk.graph(first, second_opinion=second)
    assert "Look at: pay.cents\n" in repr(task_table(desk.start()))
