"""Refuse a task's `Allow` that seems to narrow the shared rules. An `Allow` only ever adds."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from ..._errors import SetupError
from ..diff.differ import Differ
from ..diff.paths import path_text
from ..diff.values import Expectation
from ..expect.matchers import Anything, Number
from ..spec import Spec
from .kinds import Allow, Rule, RuleSet, fields_in, options_of


def refuse_void_allows(title: str, own: Iterable[Rule], shared: RuleSet) -> None:
    """Raise if the task's rules read as "only this", while the shared ones allow more."""
    allows = [rule for rule in own if isinstance(rule, Allow)]
    repeated = [rule for rule in allows if any(_is_same(rule, other) for other in shared.allow)]
    for rule in allows:
        for other in shared.allow:
            if rule in repeated:
                # To repeat only some of the shared rules reads as leaving the others out.
                is_left_out = not any(_covers(each, other) for each in allows)
                seems_narrower = is_left_out and len(repeated) == len(allows)
            else:
                seems_narrower = _covers(other, rule) or _picks_records(rule, other)
            if seems_narrower:
                raise SetupError(
                    f"Task {title!r} has {rule!r}, which does not narrow the shared {other!r}: a "
                    "task's Allow only adds to what is allowed. To keep a task to some records, "
                    "use Only(pattern, where=…). To allow it more, name the `to` or the `ops` "
                    "that the shared rule lacks."
                )


def _is_same(one: Allow, other: Allow) -> bool:
    return _covers(one, other) and _covers(other, one)


def _covers(wide: Allow, narrow: Allow) -> bool:
    """Whether `wide` allows all that `narrow` does."""
    has_all_ops = set(wide.ops) >= set(narrow.ops)
    return has_all_ops and _covers_paths(wide, narrow) and _implies(narrow.to, wide.to)


def _covers_paths(wide: Allow, narrow: Allow) -> bool:
    selector = narrow.selector
    keys = [selector.file_path] if wide.selector.in_folder else selector.keys
    is_inside = wide.selector.covers(path_text(tuple(keys)))
    # A table's name covers the same changes as all of its records do.
    return bool(is_inside or wide.selector.covers(path_text((*keys, "*"))))


def _picks_records(rule: Allow, shared: Allow) -> bool:
    """Whether it singles out some of the shared rule's records, and names no new value for them."""
    pairs = list(zip(rule.selector.keys, shared.selector.keys, strict=False))
    overlaps = all(own == theirs or "*" in (own, theirs) for own, theirs in pairs)
    if not overlaps or set(rule.ops).isdisjoint(shared.ops):
        return False
    if not rule.has_condition:
        return any(own != theirs == "*" for own, theirs in pairs)
    # Such as `to={"customer": 7}`, where the shared rule is about other fields.
    is_deeper = len(rule.selector.keys) > len(shared.selector.keys)
    about = {*fields_in(shared), shared.selector.keys[-1]}
    return bool(fields_in(rule)) and not is_deeper and about.isdisjoint(fields_in(rule))


def _implies(narrow: Any, wide: Any) -> bool:
    """Whether each value that matches `narrow` matches `wide`, as far as that can be told."""
    if isinstance(wide, Anything) or repr(narrow) == repr(wide):
        return True
    return all(
        any(_option_implies(own, theirs) for theirs in options_of(wide))
        for own in options_of(narrow)
    )


def _option_implies(narrow: Any, wide: Any) -> bool:
    if isinstance(narrow, Mapping) and isinstance(wide, Mapping):
        return all(name in narrow and _implies(narrow[name], wide[name]) for name in wide)
    if isinstance(narrow, Number) and isinstance(wide, Number):
        own = _bounds(narrow)
        theirs = _bounds(wide)
        return bool(own[0] >= theirs[0] and own[1] <= theirs[1])
    return not isinstance(narrow, Expectation) and Differ(Spec()).matches(wide, narrow)


def _bounds(number: Number) -> tuple[Any, Any]:
    """The lower and the upper bound, each with a step inwards if it is itself left out."""
    lower = [(number.at_least, 0), (number.above, 1), (Decimal("-Infinity"), 0)]
    upper = [(number.at_most, 0), (number.below, -1), (Decimal("Infinity"), 0)]
    return (
        max(bound for bound in lower if bound[0] is not None),
        min(bound for bound in upper if bound[0] is not None),
    )
