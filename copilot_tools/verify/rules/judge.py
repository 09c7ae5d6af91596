"""Which rules cover a change. A report and a journal's check before a commit share this."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

from ..diff.details import MODES
from ..diff.differ import Differ
from ..diff.paths import Path, path_text
from ..diff.values import ABSENT, SCALARS, opened
from ..expect.changes import Change, as_table, overlay, parts_of, with_key
from ..expect.matchers import NewRecords, OneOf
from ..spec import Spec
from .kinds import Ask, Forbid, Only, PathRule, ValueRule, fields_in, options_of

_NO_OPTIONS = Spec()


def change_at(path: Path, before: Any, after: Any) -> Change:
    op: Any = "insert" if before is ABSENT else "delete" if after is ABSENT else "update"
    return Change(path, op, before, after)


class Judge:
    """Judges changes by a spec's rules. The states hold at least the records that they are in."""

    def __init__(self, spec: Spec, final: Any, start: Any = ABSENT) -> None:
        self._spec = spec
        self._rules = spec.rules
        self._final = _State(final, spec)
        self._start = _State(start, spec)
        self._differ = Differ(_NO_OPTIONS)  # `ignore` must not switch off a rule's `to`
        self.warnings: dict[str, None] = {}
        """For each matcher that raised."""

    def forbidding(self, change: Change) -> Forbid | Only | None:
        # A file's mode belongs to the file.
        is_of_a_mode = len(change.path) > 1 and change.path[0] == MODES
        if is_of_a_mode and (rule := self.forbidding(_of_file(change))):
            return rule
        for rule in self._rules.forbid:
            if self._parts(rule, change):
                return rule
        for only in self._rules.only:
            if not all(self._keeps_to(only, change, part) for part in self._parts(only, change)):
                return only
        return None

    def _keeps_to(self, rule: Only, change: Change, part: Change) -> bool:
        """Whether the record that this part of the change is in matches, before and after."""
        fields = fields_in(rule)
        for length in _record_depths(rule, part.path):
            sides = self._sides(change, part.path[:length])
            records = [side for side in sides if isinstance(side, dict)]
            has_fields = any(name in record for record in records for name in fields)
            if has_fields or (not fields and not all(map(_is_table, records))):
                return all(
                    self._matches(rule.where, side, part.path[:length], in_doubt=False)
                    for side in sides
                    if side is not ABSENT
                )
        return False

    def _sides(self, change: Change, path: Path) -> list[Any]:
        """What is at `path` before and after. That is above the change, or inside it."""
        if len(path) >= len(change.path):
            values = change.before, change.after
            return [_State(value, self._spec, change.path).at(path) for value in values]
        after = self._final.at(path)
        # A change is named by its final position in a list, where another item may have been.
        has_moved = any(isinstance(self._final.at(path[:n]), list) for n in range(len(path)))
        if has_moved:
            return [_with_value(after, change.path[len(path) :], change.before), after]
        return [self._start.at(path), after]

    def asking(self, change: Change) -> Ask | None:
        for rule in self._rules.ask:
            if any(self._fits(rule, part, in_doubt=True) for part in self._parts(rule, change)):
                return rule
        return None

    def allows(self, change: Change) -> bool:
        """Whether an `Allow` covers all of the change."""
        is_of_a_mode = len(change.path) == 2 and change.path[0] == MODES
        # An empty folder shows only among the modes.
        if is_of_a_mode and change.op != "update" and self.allows(_of_file(change)):
            return True
        return any(
            change.op in rule.ops and self._fits(rule, change, in_doubt=False)
            for rule in self._rules.allowing(change.path)
            if not rule.passes_over(change.path)
        )

    def counted(self, rule: PathRule, change: Change) -> list[Path]:
        """The paths that the change adds to the count of an `AtMost` or an `AtLeast`."""
        return [rule.selector.selected_part(part.path) for part in self._parts(rule, change)]

    def _parts(self, rule: PathRule, change: Change) -> list[Change]:
        """The change if the rule covers it, or else what the rule covers inside its values."""
        if rule.passes_over(change.path):
            return []
        text = path_text(change.path)
        if rule.selector.covers(text):
            return [change] if change.op in rule.ops else []
        if not rule.selector.leads_on(text):
            return []
        return [
            change_at(path, ABSENT, found) if op == "insert" else change_at(path, found, ABSENT)
            for op, value in (("delete", change.before), ("insert", change.after))
            if op in rule.ops or change.op in rule.ops
            for path, found in self._inside(rule, change.path, value)
        ]

    def _inside(self, rule: PathRule, path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
        for key, item in _items(as_table(value, self._spec, path)):
            here = (*path, key)
            if self._spec.ignored and self._spec.ignoring(here):
                continue
            if rule.selector.covers(text := path_text(here)):
                yield here, item
            elif type(item) not in SCALARS and rule.selector.leads_on(text):
                yield from self._inside(rule, here, item)

    def _fits(self, rule: ValueRule, change: Change, *, in_doubt: bool) -> bool:
        """Whether the change meets the rule's `to`. It is `in_doubt` if that cannot be told."""
        if not rule.has_condition:
            return True
        for to in options_of(rule.to):
            is_record = isinstance(to, Mapping) and to
            value = self._record(rule, change, to) if is_record else change.after
            if self._matches(to, value, change.path, in_doubt):
                return True
        return False

    def _matches(self, to: Any, value: Any, path: Path, in_doubt: bool) -> bool:
        if type(to) is str and type(value) is str:
            return to == value
        if type(to) is str and isinstance(value, UUID) and to.lower() == str(value):
            return True  # a task's data can hold an id only as text
        if isinstance(to, OneOf):
            return any(self._matches(option, value, path, in_doubt) for option in to.options)
        if isinstance(to, Mapping) and to:
            return isinstance(value, dict) and all(
                self._matches(wanted, value.get(key, ABSENT), path, in_doubt)
                or (in_doubt and _differ_in_kind(wanted, value.get(key)))
                for key, wanted in to.items()
            )
        if self._differ.matches(to, value, path):
            return True
        broken = self._differ.broken
        self._differ.broken = {}
        self.warnings |= broken
        # SQLite stores True as 1, and a number or a date may be stored as text.
        is_unclear = broken or to == value or str(to) == str(value) or _differ_in_kind(to, value)
        return in_doubt and bool(is_unclear)

    def _record(self, rule: PathRule, change: Change, fields: Mapping[Any, Any]) -> Any:
        """The first thing from the rule's pattern down to the change that has any of `fields`."""
        for length in range(rule.selector.least_depth, len(change.path)):
            found = self._final.at(change.path[:length])
            if isinstance(found, dict) and any(field in found for field in fields):
                return found
        return change.after


class _State:
    """The value at the path `root`, whose parts are opened once."""

    def __init__(self, value: Any, spec: Spec, root: Path = ()) -> None:
        self._value = value
        self._spec = spec
        self._root = root
        self._opened: dict[Path, Any] = {}

    def at(self, path: Path) -> Any:
        if path not in self._opened:
            value = self._value if path == self._root else child(self.at(path[:-1]), path[-1])
            self._opened[path] = as_table(value, self._spec, path)
        return self._opened[path]


def _record_depths(rule: Only, path: Path) -> list[int]:
    """The lengths of `path` at which the record may be, from the likeliest.

    That is at the pattern's last wildcard or below it, unless that wildcard stands for a field.
    """
    keys = rule.selector.keys[: rule.selector.least_depth]
    after_wildcards = (len(keys) - index for index, key in enumerate(keys) if "*" in key)
    selected = rule.selector.selected_part(path) if rule.selector.depth else path[: len(keys)]
    # Counted from the end, since a dot in the pattern may be a part of one key.
    first = max(1, len(selected) + 1 - min(after_wildcards, default=len(selected)))
    above = [first - 1] if keys[-2:] == ["*", "*"] and len(keys) > 2 else []
    return [*above, *range(first, len(path) + 1)]


def _is_table(value: dict[Any, Any]) -> bool:
    """Whether it holds nothing but records."""
    return all(item is ABSENT or isinstance(opened(item), dict) for item in value.values())


def _with_value(record: Any, keys: Path, value: Any) -> Any:
    if not keys:
        return value
    if not isinstance(record, dict):
        return record
    return {**record, keys[0]: _with_value(record.get(keys[0]), keys[1:], value)}


def _of_file(change: Change) -> Change:
    """The change of a mode, as one of its file or folder."""
    return change_at(change.path[1:], change.before, change.after)


def _differ_in_kind(to: Any, value: Any) -> bool:
    """Whether the two could never be equal, as "> 500" and a number. That suggests a typo."""
    kinds = (str, int | float | Decimal, list | tuple, Mapping)
    wanted, found = ([isinstance(item, kind) for kind in kinds] for item in (to, value))
    return any(wanted) and any(found) and wanted != found


def _items(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def child(value: Any, key: Any) -> Any:
    """An item of an opened value, or `ABSENT`."""
    if isinstance(value, dict):
        return value.get(key, ABSENT)
    is_item = isinstance(value, list) and type(key) is int and key < len(value)
    return value[key] if is_item else ABSENT


def makes(goal: Any, change: Change, spec: Spec, *, is_whole: bool = False) -> bool:
    """Whether a change to a database is one that `changes`, or a whole expected state, asks for."""
    differ = Differ(spec)
    path = change.path
    for length, key in enumerate(path, 1):
        if not isinstance(goal, Mapping | NewRecords):
            return goal is not None  # a matcher or a whole list, which only the end can judge
        records, named = parts_of(goal)
        if key not in named:
            if length == len(path) and change.op == "insert":
                wanted = (with_key(record, key, change.after) for record in records)
                return any(differ.matches(record, change.after, path) for record in wanted)
            return is_whole and change.op == "delete"
        goal = named[key]
    return differ.matches(overlay(change.before, goal, spec, path), change.after, path)
