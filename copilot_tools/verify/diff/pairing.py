"""Decide which item of one list corresponds to which item of another."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

Fits = Callable[[int, int], bool]
Identities = Callable[[int, int], Sequence[Hashable]]
Pairs = dict[int, int]

# Past this many comparisons, an exhaustive search gives way to a quicker one.
SEARCH_LIMIT = 250_000


def in_order(sizes: tuple[int, int], fits: Fits, left: Identities, right: Identities) -> Pairs:
    """Pair positions so that an inserted or removed item does not shift the rest."""
    left_end, right_end = sizes
    head = 0
    while head < min(sizes) and fits(head, head):
        head += 1
    pairs = {index: index for index in range(head)}
    while min(left_end, right_end) > head and fits(left_end - 1, right_end - 1):
        left_end = left_end - 1
        right_end = right_end - 1
        pairs[left_end] = right_end
    ours = left(head, left_end)
    theirs = right(head, right_end)
    middle: Pairs = {}
    row = column = head
    for i, j in [*_anchors(ours, theirs), (len(ours), len(theirs))]:
        rows = dict(enumerate(ours[row - head : i], row))
        columns = dict(enumerate(theirs[column - head : j], column))
        middle |= _stretch(rows, columns, fits)
        row = head + i + 1
        column = head + j + 1
        if i < len(ours):
            middle[head + i] = head + j
    if left_end == right_end:
        by_position = sum(not fits(index, index) for index in range(head, left_end))
        by_alignment = 2 * (len(ours) - len(middle)) + sum(not fits(*p) for p in middle.items())
        if by_position <= by_alignment:
            middle = {index: index for index in range(head, left_end)}
    return pairs | middle


def _anchors(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Positions of equal items, rising on both sides."""
    if len(ours) * len(theirs) <= SEARCH_LIMIT // 100:
        blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
        yield from ((i + n, j + n) for i, j, size in blocks for n in range(size))
        return
    # difflib is quadratic. As in patience diff, anchor on the rarest items, and look closely
    # only between them.
    row = column = 0
    for i, j in [*_longest_rising(_rare_pairs(ours, theirs)), (len(ours), len(theirs))]:
        while row < i and column < j and ours[row] == theirs[column]:
            yield row, column
            row = row + 1
            column = column + 1
        is_smaller = 2 * (i - row) <= len(ours) or (i - row) * (j - column) <= SEARCH_LIMIT // 100
        if is_smaller and row < i and column < j:
            yield from ((row + a, column + b) for a, b in _anchors(ours[row:i], theirs[column:j]))
        if i < len(ours):
            yield i, j
        row = i + 1
        column = j + 1


def _rare_pairs(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Pair the nth occurrences of each item, preferring items as frequent on both sides."""
    columns: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for column, identity in enumerate(theirs):
        columns[identity].append(column)
    steady = {item for item, count in Counter(ours).items() if count == len(columns[item])}
    usable = steady or set(ours)
    return [(i, columns[x].popleft()) for i, x in enumerate(ours) if x in usable and columns[x]]


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    ends: list[int] = []
    lengths = []
    for _, column in pairs:
        length = bisect_left(ends, column)
        ends[length : length + 1] = [column]
        lengths.append(length)
    chain = []
    wanted = len(ends) - 1
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == wanted:
            chain.append(pair)
            wanted -= 1
    return chain[::-1]


def _stretch(rows: dict[int, Hashable], columns: dict[int, Hashable], fits: Fits) -> Pairs:
    """Pair the positions between two anchors, which are given with their items' identities."""
    if not rows or not columns:
        return {}
    pairs: Pairs = {}
    row_from = min(rows)
    column_from = min(columns)
    is_worth_a_search = len(rows) != len(columns) and len(rows) * len(columns) <= SEARCH_LIMIT
    for row, column in _fitting(rows, columns, fits) if is_worth_a_search else ():
        pairs.update(zip(range(row_from, row), range(column_from, column), strict=False))
        pairs[row] = column
        row_from = row + 1
        column_from = column + 1
    rest = zip(range(row_from, max(rows) + 1), range(column_from, max(columns) + 1), strict=False)
    return pairs | dict(rest)


def _fitting(
    rows: dict[int, Hashable], columns: dict[int, Hashable], fits: Fits
) -> Iterator[tuple[int, int]]:
    """Positions that fit, rising on both sides. Only an item with a matcher must try them all."""
    candidates: dict[Hashable, list[int]] = {}
    for column, identity in columns.items():
        candidates.setdefault(identity, []).append(column)
    candidates[None] = list(columns)
    column_from = 0
    for row, identity in rows.items():
        alike = candidates.get(identity, [])
        later = alike[bisect_left(alike, column_from) :]
        if (found := next((column for column in later if fits(row, column)), None)) is not None:
            yield row, found
            column_from = found + 1


def by_identity(left: Sequence[Hashable | None], right: Sequence[Hashable]) -> Pairs:
    """Pair equal items in any order, each at most once. `None` marks an item with a matcher."""
    columns_of: defaultdict[Hashable, deque[int]] = defaultdict(deque)
    for column, identity in enumerate(right):
        columns_of[identity].append(column)
    return {
        row: columns_of[identity].popleft()
        for row, identity in enumerate(left)
        if identity is not None and columns_of[identity]
    }


class Group(NamedTuple):
    """Rows that are all alike, and the only columns that could fit them."""

    rows: list[int]
    candidates: Sequence[int]


def best_fit(groups: Sequence[Group], fits: Fits) -> Pairs:
    """A maximum matching: a loose matcher gives way when a strict one needs its item."""
    owners: dict[int, int] = {}
    known: dict[tuple[int, int], bool] = {}

    def accepts(group: int, column: int) -> bool:
        if (group, column) not in known:
            known[group, column] = fits(groups[group].rows[0], column)
        return known[group, column]

    def make_room(first: int) -> bool:
        """Search breadth first for a chain of groups that can each pass a column on."""
        came_from: dict[int, tuple[int, int] | None] = {first: None}
        waiting = [first]
        for group in waiting:
            for column in groups[group].candidates:
                if owners.get(column) in came_from or not accepts(group, column):
                    continue
                if column in owners:
                    came_from[owners[column]] = group, column
                    waiting.append(owners[column])
                    continue
                step: tuple[int, int] | None = group, column
                while step:
                    owners[step[1]] = step[0]
                    step = came_from[step[0]]
                return True
        return False

    lacking = []
    for index, group in enumerate(groups):
        free = (c for c in group.candidates if c not in owners and fits(group.rows[0], c))
        taken = [column for _, column in zip(group.rows, free, strict=False)]
        owners.update(dict.fromkeys(taken, index))
        lacking.append(len(group.rows) - len(taken))
    for index, count in enumerate(lacking):
        while count and make_room(index):
            count -= 1
    pairs = {}
    used = [0] * len(groups)
    for column, index in sorted(owners.items()):
        pairs[groups[index].rows[used[index]]] = column
        used[index] += 1
    return pairs
