"""Which times may have come from the clock."""

from datetime import UTC, datetime, timedelta

import pytest

from copilot_tools.verify import ABSENT
from copilot_tools.verify.plans.clocks import Period
from copilot_tools.verify.plans.signatures import Signature, Signer

NOW = datetime(2026, 3, 1, 9, 20, 33, tzinfo=UTC)
PERIOD = Period(NOW.timestamp() - 5, NOW.timestamp())


@pytest.mark.parametrize(
    "value, may_follow",
    [
        (NOW, True),
        (NOW + timedelta(minutes=7), True),
        ((NOW + timedelta(days=30, hours=5.75)).isoformat(), True),
        (int(NOW.timestamp() + 86_400 * 30) * 1000, True),
        ("2019-03-01 10:00:07", False),
        (int(NOW.timestamp()) + 1_000_000, False),
    ],
)
def test_a_time_follows_the_clock_if_it_is_near_or_a_round_span_away(value, may_follow):
    assert PERIOD.moment_in(value).may_follow_clock is may_follow


@pytest.mark.parametrize("value", [900, True, None, "2026-03-01", "2026-13-01 10:00", 10**400])
def test_other_values_are_no_times(value):
    assert PERIOD.moment_in(value) is None


@pytest.mark.parametrize("seconds, is_same", [("00", False), ("07", True)])
def test_two_times_on_the_minute_were_chosen_however_slow_the_work(seconds, is_same):
    period = Period(NOW.timestamp() - 1000, NOW.timestamp())

    def signature(minute):
        fields = {"at": (ABSENT, f"2026-03-09 10:{minute}:{seconds}")}
        return Signature([Signer(period, lambda _: False).sign(("meetings", 1), fields)], period)

    assert signature("00").matches(signature("05")) is is_same
