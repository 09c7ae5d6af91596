"""Choose the values of a difference that a model may see.

An expected row is the old row with the changes laid over it, and an agent can copy any value to any
path. So a value is shown only if the expectation itself spells it out, or if it stood at the start
in a place that `changes` names.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..diff.differ import Differ, Difference, Feedback
from ..diff.paths import Path
from ..diff.values import ABSENT, MAX_DEPTH, Expectation, leaf_identity, opened, with_plain_keys
from ..expect.changes import as_table
from ..expect.foreign import as_matcher
from ..expect.matchers import Matcher, NewRecords, OneOf
from ..rules.judge import child
from ..spec import Spec
from .render import shown_values

_MOST = 1000
_HIDDEN = object()


def add_feedback(differences: Sequence[Difference], start: Any, spec: Spec) -> list[Difference]:
    """The differences, with what may be shown of the first changes that were not made."""
    result = list(differences)
    unmet = [index for index, d in enumerate(result) if d.kind != "side_effect" and not d.rule]
    if not unmet:
        return result
    goals = spec.steps or spec.goals
    written = goals
    if spec.expected is not None:  # most of a whole state only repeats the start
        written = list(_unlike_the_start([result[i].path for i in unmet[:_MOST]], start, spec))
    leaves = {leaf for value in written for leaf in _leaves(value)}
    for index in unmet[:_MOST]:
        d = result[index]
        expected = _written_part(d.expected, d.start, leaves)
        if expected is _HIDDEN:
            continue
        start_text, expected_text, _ = shown_values(replace(d, expected=expected))
        is_named = (
            expected is not ABSENT
            and any(_names(goal, d.path) for goal in goals)
            and _stood_at(d, start, spec)
        )
        feedback = Feedback(expected_text, start_text if is_named or d.start is ABSENT else "")
        result[index] = replace(d, feedback=feedback)
    return result


def _unlike_the_start(paths: Sequence[Path], start: Any, spec: Spec) -> Iterator[Any]:
    """The values of a whole expected state that are not the start's, around these paths."""
    tables: dict[Path, list[Any]] = {}
    roots: dict[Path, list[Any]] = {}
    for path in paths:
        root: Path = ()
        sides = [start, spec.expected]
        for key in path:
            if root not in tables:
                tables[root] = [with_plain_keys(opened(side, root)) for side in sides]
            # A list's items may have moved, so it is compared whole.
            are_dicts = all(isinstance(table, dict) for table in tables[root])
            if not are_dicts or all(key not in table for table in tables[root]):
                break
            sides = [table.get(key, ABSENT) for table in tables[root]]
            root = (*root, key)
        roots[root] = sides
    for root, (before, wanted) in roots.items():
        for *_, value in Differ(spec).walk(root, before, before, wanted, note_hidden=False):
            yield value


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    value = opened(as_matcher(value))
    if isinstance(value, NewRecords):
        value = [*value.records, value.changes]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth + 1) if depth < MAX_DEPTH else ()
    elif not isinstance(value, Expectation):
        yield leaf_identity(value)


def _written_part(expected: Any, start: Any, leaves: set[Any]) -> Any:
    """Those parts of an expected value that are not the start's, and that the goal spells out."""
    if expected is ABSENT or isinstance(expected, Matcher | OneOf | NewRecords):
        return expected
    if isinstance(expected, dict) and expected:
        old = start if isinstance(start, dict) else {}
        fields = {
            key: _written_part(item, old.get(key, ABSENT), leaves)
            for key, item in expected.items()
            if key not in old or old[key] != item
        }
        return {key: item for key, item in fields.items() if item is not _HIDDEN} or _HIDDEN
    if isinstance(expected, list) and expected:
        items = [_written_part(item, ABSENT, leaves) for item in expected]
        return _HIDDEN if any(item is _HIDDEN for item in items) else items
    if isinstance(expected, dict | list):
        return expected
    is_written = not isinstance(expected, Expectation) and leaf_identity(expected) in leaves
    return expected if is_written else _HIDDEN


def _names(goal: Any, path: Path) -> bool:
    for key in path:
        named = goal.changes if isinstance(goal, NewRecords) else goal
        if not isinstance(named, Mapping) or key not in named:
            return False
        goal = named[key]
    return True


def _stood_at(d: Difference, start: Any, spec: Spec) -> bool:
    """Whether the difference's start is one value, and was at its path. A list's items may move."""
    for length, key in enumerate(d.path):
        start = child(as_table(start, spec, d.path[:length]), key)
    return not isinstance(d.start, dict | list) and bool(opened(start) == d.start)
