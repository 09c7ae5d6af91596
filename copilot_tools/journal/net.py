"""Reduce a scope's entries to their net effect on each row."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from ..verify.diff.values import ABSENT
from .counters import before_adding
from .rows import Cell, Entry, Row, Table, by_table


def net(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each row that ends up different, holding only what these entries did to it."""
    found: list[Entry] = []
    for table, writes in by_table(entries).items():
        # Where one statement can swap keys, the order of its entries means nothing.
        if not table.key or (table.has_deferred_key and any(map(Entry.moves_key, writes))):
            writes = _by_content(table, writes)
        found += _by_key(table, writes) if table.key else writes
    return found


def _by_content(table: Table, entries: list[Entry]) -> list[Entry]:
    """The rows that went and then those that came, for rows that are known only by their values."""
    went = Counter(tuple(entry.old.items()) for entry in entries if entry.old)
    came = Counter(tuple(entry.new.items()) for entry in entries if entry.new)
    return [
        *(Entry(table, dict(row), None) for row in (went - came).elements()),
        *(Entry(table, None, dict(row)) for row in (came - went).elements()),
    ]


def _by_key(table: Table, entries: list[Entry]) -> Iterator[Entry]:
    histories: defaultdict[tuple[Cell, ...], list[Entry]] = defaultdict(list)
    for entry in entries:
        for part in entry.by_key():
            histories[table.key_of(part.row)].append(part)
    for history in histories.values():
        entry = history[0] if len(history) == 1 else _merged(table, _in_order(table, history))
        if entry.old != entry.new:
            yield entry


def _in_order(table: Table, history: list[Entry]) -> list[Entry]:
    """A cascade can be recorded before the write that gave its row this key."""
    if all(bool(one.new) == bool(following.old) for one, following in pairwise(history)):
        return history
    rest = _by_content(table, history)
    adds_up = 0 < len(rest) == len({entry.old is None for entry in rest})
    return rest if adds_up else history


def _merged(table: Table, history: list[Entry]) -> Entry:
    """Each column is followed by itself, so that others' writes to the rest do not show."""
    steps: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
    latest: dict[str, Cell] = {}
    for entry in history:
        latest |= entry.row
        for column in entry.changed():
            old, new = (row[column] if row else ABSENT for row in (entry.old, entry.new))
            steps[column].append((old, new))
    ends: dict[str, Any] = {column: _ends(own) for column, own in steps.items()}
    for column in table.counters & ends.keys():
        ends[column] = _counter_ends(steps[column], table.types[column]) or ends[column]

    def side(index: int) -> Row | None:
        if table.key[0] in ends and ends[table.key[0]][index] is ABSENT:
            return None
        return latest | {c: end[index] for c, end in ends.items() if end[index] is not ABSENT}

    return Entry(table, side(0), side(1), frozenset(c for c, end in ends.items() if end[2]))


def _counter_ends(steps: list[tuple[Any, Any]], kind: str) -> tuple[Any, Any, bool] | None:
    """If others have added to a counter between our writes, it is as if they had come first."""
    if any(ABSENT in step for step in steps):
        return None
    if all(one[1] == following[0] for one, following in pairwise(steps)):
        return None
    last = steps[-1][1]
    first = before_adding(last, steps, kind)
    return None if first is None else (first, last, False)


def _ends(steps: list[tuple[Any, Any]]) -> tuple[Any, Any, bool]:
    """A value's first and last state, and whether someone else changed it in between."""
    first = steps[0][0]
    last = steps[-1][1]
    if all(one[1] == following[0] for one, following in pairwise(steps)):
        return first, last, False
    # The write of a trigger can be recorded before the write that fired it.
    olds = Counter(old for old, _ in steps)
    news = Counter(new for _, new in steps)
    went = list((olds - news).elements())
    came = list((news - olds).elements())
    if not went:
        return first, first, False
    return (went[0], came[0], False) if len(went) == 1 else (first, last, True)
