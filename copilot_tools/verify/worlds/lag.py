"""Look again at a world whose writes take a moment to show."""

import time
from collections.abc import Callable, Collection

from ..._effects import EFFECTS
from ..diff.differ import UNVERIFIED
from ..report.result import Report
from .base import World

_FIRST_PAUSE = 0.05


def report_after_lag(
    world: World | None, compare: Callable[[], Report], elsewhere: Collection[str] = ()
) -> Report:
    """Compare, and do so again for as long as the world's `lag` could explain every difference.

    It explains none whose path starts with one of the keys `elsewhere`.
    """
    deadline = time.monotonic() + (world.lag if world else 0)
    pause = _FIRST_PAUSE
    report = compare()
    while _may_yet_pass(report, elsewhere) and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause *= 2
        report = compare()
    return report


def _may_yet_pass(report: Report, elsewhere: Collection[str]) -> bool:
    final = [UNVERIFIED, (EFFECTS,), *((key,) for key in elsewhere)]
    differences = report.differences
    return bool(differences) and all(
        d.kind != "side_effect" and d.path[:1] not in final for d in differences
    )
