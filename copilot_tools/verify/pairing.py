"""Decide which item of one list corresponds to which item of another."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher

Fits = Callable[[int, int], bool]
Identities = Callable[[int, int], Sequence[Hashable]]
Pairs = dict[int, int]

# Past this many comparisons, a stretch of changed items is paired by position.
_SEARCH_LIMIT = 250_000


def in_order(sizes: tuple[int, int], fits: Fits, left: Identities, right: Identities) -> Pairs:
    """Pair positions so that an inserted or removed item does not shift the rest."""
    left_end, right_end = sizes
    head = 0
    while head < min(sizes) and fits(head, head):
        head += 1
    pairs = {index: index for index in range(head)}
    while min(left_end, right_end) > head and fits(left_end - 1, right_end - 1):
        left_end, right_end = left_end - 1, right_end - 1
        pairs[left_end] = right_end
    ours, theirs = left(head, left_end), right(head, right_end)
    # With many repeated items difflib is quadratic, unless it may skip the most common ones.
    matcher = SequenceMatcher(None, ours, theirs, autojunk=len(ours) * len(theirs) > _SEARCH_LIMIT)
    middle: Pairs = {}
    for tag, i1, i2, j1, j2 in matcher.get_opcodes():
        rows, columns = range(head + i1, head + i2), range(head + j1, head + j2)
        middle |= _stretch(rows, columns, fits if tag == "replace" else None)
    if left_end == right_end:
        by_position = sum(not fits(index, index) for index in range(head, left_end))
        by_alignment = 2 * (len(ours) - len(middle)) + sum(not fits(*p) for p in middle.items())
        if by_position <= by_alignment:
            middle = {index: index for index in range(head, left_end)}
    return pairs | middle


def _stretch(rows: range, columns: range, fits: Fits | None) -> Pairs:
    """Items that hold matchers have no identity, so anchor on those that fit."""
    pairs: Pairs = {}
    row_from, column_from = rows.start, columns.start
    if fits and len(rows) != len(columns) and len(rows) * len(columns) <= _SEARCH_LIMIT:
        for row in rows:
            column = next((c for c in range(column_from, columns.stop) if fits(row, c)), None)
            if column is not None:
                pairs.update(zip(range(row_from, row), range(column_from, column), strict=False))
                pairs[row] = column
                row_from, column_from = row + 1, column + 1
    rest = zip(range(row_from, rows.stop), range(column_from, columns.stop), strict=False)
    return pairs | dict(rest)


def any_order(left: Sequence[Hashable | None], right: Sequence[Hashable], fits: Fits) -> Pairs:
    """Pair as many items as possible, each at most once. `None` marks an item with a matcher."""
    columns_of: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for column, identity in enumerate(right):
        columns_of[identity].append(column)
    pairs = {
        row: columns_of[identity].popleft()
        for row, identity in enumerate(left)
        if identity is not None and columns_of[identity]
    }
    free = sorted(column for columns in columns_of.values() for column in columns)
    return pairs | best_fit([r for r, identity in enumerate(left) if identity is None], free, fits)


def best_fit(rows: Sequence[int], columns: Sequence[int], fits: Fits) -> Pairs:
    """A maximum matching: a loose matcher gives way when a strict one needs its item."""
    owners: Pairs = {}
    free = dict.fromkeys(columns)

    def assign(row: int, tried: set[int]) -> bool:
        column = next((column for column in free if fits(row, column)), None)
        if column is not None:
            del free[column]
            owners[column] = row
            return True
        for column in list(owners) if free else ():
            if column not in tried and fits(row, column):
                tried.add(column)
                if assign(owners[column], tried):
                    owners[column] = row
                    return True
        return False

    for row in rows:
        assign(row, set())
    return {row: column for column, row in owners.items()}
