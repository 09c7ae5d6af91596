from hypothesis import given, settings
from hypothesis import strategies as st

from copilot_tools.verify.diff.rebase import rebase

rows = st.dictionaries(st.sampled_from("abc"), st.integers(0, 2) | st.lists(st.booleans()))


@settings(derandomize=True, max_examples=200, database=None)
@given(own=st.tuples(rows, rows), others=st.tuples(rows, rows))
def test_only_the_changes_of_others_move_the_start(own, others):
    start = {"own": own[0], "others": others[0]}
    left = {"own": own[1], "others": others[0]}
    now = {"own": own[1], "others": others[1]}
    assert rebase(start, left, now) == {"own": own[0], "others": others[1]}


def test_a_value_that_both_have_changed_keeps_its_start():
    assert rebase({"n": 0}, {"n": 1}, {"n": 2}) == {"n": 0}


def test_items_that_both_have_appended_are_told_apart():
    assert rebase(["a"], ["a", "own"], ["a", "own", "other"]) == ["a", "other"]
