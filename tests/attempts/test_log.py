"""The one function that says whether a worker may run again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copilot_tools.attempts.log import Action, Event, Repeatable, decide, entry

BEGAN, PAUSED, BROKE, ENDED = (entry(Event(e)) for e in ("began", "paused", "broke", "ended"))
RETRIED = entry(Event.RETRIED)
STUCK = entry(Event.STUCK, detail="Its rows could not be put back.")
READ = entry(Event.CALLED, id="1", name="read", node="tools:a")
EMAIL = entry(Event.CALLED, id="2", name="email", node="team:x|tools:b")
BODY = entry(Event.CALLED, id="3", name="the worker function")
CLEARED = entry(Event.CLEARED, id="2")
READS_ONLY = Repeatable.of(["read"])


@pytest.mark.parametrize(
    ("log", "unfinished", "action"),
    [
        ([], None, Action.START),
        ([BEGAN, READ, ENDED], None, Action.START),
        ([BEGAN, EMAIL], None, Action.FAIL),
        ([BEGAN, EMAIL, ENDED, BEGAN, READ, ENDED], None, Action.FAIL),
        ([BEGAN, EMAIL, CLEARED, ENDED], None, Action.START),
        ([BEGAN, EMAIL, ENDED, RETRIED], None, Action.START),
        ([BEGAN, EMAIL, BROKE], ["model:c"], Action.GO_ON),
        ([BEGAN, EMAIL, BROKE], ["tools:b"], Action.FAIL),
        ([BEGAN, EMAIL, BROKE], ["team:x"], Action.FAIL),
        ([BEGAN, BODY, BROKE], ["model:c"], Action.FAIL),
        ([BEGAN, BODY], [], Action.GO_ON),
        ([BEGAN, BODY, PAUSED], None, Action.GO_ON),
        ([BEGAN, BODY, PAUSED, BEGAN], None, Action.FAIL),
        ([BEGAN, BODY, entry(Event.UNCHECKED)], None, Action.CHECK),
        ([BEGAN, READ, STUCK], None, Action.FAIL),
        ([BEGAN, STUCK, RETRIED], None, Action.START),
        ([BEGAN, BEGAN, BEGAN], None, Action.FAIL),
        ([BEGAN, BEGAN, PAUSED, BEGAN], None, Action.START),
    ],
)
def test_what_follows_a_log(log, unfinished, action):
    assert decide(log, READS_ONLY, unfinished=unfinished, max_deaths=3).action is action


@given(*[st.lists(st.sampled_from([BEGAN, PAUSED, BROKE, ENDED, STUCK, READ, BODY]))] * 2)
def test_only_a_person_starts_a_worker_again_once_it_has_sent_something(before, after):
    log = [*before, EMAIL, *after]
    assert decide(log, READS_ONLY).action is not Action.START
    assert decide([*log, RETRIED], READS_ONLY).action is Action.START


def test_a_refusal_names_what_ran_and_the_way_out():
    reason = decide([BEGAN, READ, EMAIL], READS_ONLY).reason
    assert '"email"' in reason and "`repeatable=`" in reason and "read" not in reason
