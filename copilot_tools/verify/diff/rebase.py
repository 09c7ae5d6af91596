"""Move a start forward past the changes that others have made while the work was at rest."""

from typing import Any

from .values import ABSENT, details_of, with_details


def rebase(start: Any, left: Any, now: Any) -> Any:
    """The state `now`, without the changes by which the work had turned `start` into `left`.

    Where the two cannot be told apart, `start` stands, so that the work answers for both.
    """
    if _is_same(start, left):
        return now
    if _is_same(left, now):
        return start
    states = (start, left, now)
    if all(isinstance(state, dict) for state in states):
        keys = dict.fromkeys([*now, *start])
        parts = {key: rebase(*(state.get(key, ABSENT) for state in states)) for key in keys}
        items: Any = {key: part for key, part in parts.items() if part is not ABSENT}
    elif all(isinstance(state, list) for state in states):
        items = type(now)(_rebase_list(start, left, now))
    else:
        return start
    if not any(map(details_of, states)):
        return items
    return with_details(items, rebase(*(dict(details_of(state)) for state in states)))


def _rebase_list(start: list[Any], left: list[Any], now: list[Any]) -> list[Any]:
    if len(start) == len(left) <= len(now):  # the work has edited items in place
        return [*map(rebase, start, left, now), *now[len(start) :]]
    own = list(left)
    for item in start:
        if item not in own:
            return start
        own.remove(item)
    rest = now[::-1]
    for item in own:  # it has only added these
        if item not in rest:
            return start
        rest.remove(item)
    return rest[::-1]


def _is_same(one: Any, other: Any) -> bool:
    """Equality that tells 1 from `True`, and sees details."""
    if isinstance(one, dict) and isinstance(other, dict):
        is_same = one.keys() == other.keys() and all(_is_same(one[k], other[k]) for k in one)
    elif isinstance(one, list) and isinstance(other, list):
        is_same = len(one) == len(other) and all(map(_is_same, one, other))
    else:
        return type(one) is type(other) and (one == other or (one != one and other != other))
    if not is_same or not (details_of(one) or details_of(other)):
        return is_same
    return _is_same(dict(details_of(one)), dict(details_of(other)))
