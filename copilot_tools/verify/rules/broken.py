"""Judge all of a run's changes by its rules, and give the differences for its report."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._effects import EFFECTS
from ..._text import shorten
from ..diff.differ import Differ, Difference, Feedback, Kind
from ..diff.paths import Path, show_path
from ..diff.values import ABSENT, opened, plain, with_plain_keys
from ..expect.changes import Change, parts_of
from ..expect.matchers import NewRecords
from ..spec import Spec
from .judge import Judge, change_at
from .kinds import AtLeast, AtMost, CountRule, Require

RULES_PATH = ("<rules>",)
"""The path of a difference that is about many changes at once."""


class Judgement(NamedTuple):
    """What the rules make of a run."""

    differences: list[Difference]
    """Those at single paths."""
    totals: list[Difference]
    """Those about many changes at once."""
    warnings: list[str]
    changes: list[Change]
    """All that changed, unless there are only `Allow`s."""


def _broken(words: str, kind: Kind = "side_effect") -> Difference:
    return Difference(kind, RULES_PATH, ABSENT, ABSENT, ABSENT, rule=words)


def changes_between(differ: Differ, start: Any, final: Any, path: Path = ()) -> list[Change]:
    """All that changed and is not ignored."""
    return [
        change_at(where, plain(before, where), plain(after, where))
        for where, _, before, after in differ.walk(path, start, start, final, note_hidden=True)
    ]


def judge_run(
    differ: Differ, start: Any, expected: Any, final: Any, approved: Collection[Path]
) -> Judgement:
    """Judge the run.

    `approved` holds the rows, and the tables with no key, whose change a person has approved.
    """
    spec = differ.spec
    judge = Judge(spec, final, start)
    rules = spec.rules
    found = [] if spec.goal is None else differ.differences(start, expected, final)
    if spec.goal is None:
        changes = changes_between(differ, start, final)
    elif len(rules.allow) == len(rules.rules):
        changes = []  # only the differences need an excuse
    else:
        changes = _all_changes(Differ(spec), start, final, found)
    broken = {}
    for change in changes:
        rule: Any = judge.forbidding(change)
        if not rule and (rule := judge.asking(change)):
            if change.path[:2] in approved or change.path[:1] in approved:
                continue
            if change.path[0] == EFFECTS:  # whoever sends the call asks first
                continue
        elif not rule and spec.goal is None and rules.allow and not judge.allows(change):
            rule = rules.not_allowed()
        if rule:
            values = change.before, change.before, change.after
            broken[change.path] = Difference("side_effect", change.path, *values, rule=str(rule))
    kept = []
    for difference in found:
        if difference.kind != "side_effect":
            kept.append(difference)
        elif difference.path not in broken:
            change = change_at(difference.path, difference.start, difference.actual)
            if spec.changes is not None and _is_named(spec.changes, difference.path):
                kept.append(difference)
            elif not judge.allows(change) and not judge.asking(change):
                kept.append(replace(difference, rule=rules.not_allowed() if rules.allow else None))
    totals = list(_totals(spec, judge, changes))
    return Judgement([*kept, *broken.values()], totals, list(judge.warnings)[:10], changes)


def _is_named(changes: Any, path: Path) -> bool:
    """Whether `changes` says what must be at `path`, so that no `Allow` excuses another value."""
    for key in path:
        if not isinstance(changes, Mapping | NewRecords):
            return True
        named = parts_of(changes)[1]
        if key not in named:
            # A position in a list can be spelled as text, or counted from the end.
            return type(key) is int and any(str(k) == str(key) or _is_negative(k) for k in named)
        changes = named[key]
    return True


def _is_negative(key: Any) -> bool:
    return str(key).startswith("-") and str(key)[1:].isdecimal()


def _all_changes(differ: Differ, start: Any, final: Any, found: list[Difference]) -> list[Change]:
    """Each change is where `changes` points, or is a difference. That saves a second diff."""
    changes = []
    roots = set()
    for path, before, after in _roots(differ.spec, differ.spec.changes, start, final):
        changes += changes_between(differ, before, after, path)
        roots.add(path)
    for d in found:
        is_elsewhere = roots.isdisjoint(d.path[:length] for length in range(len(d.path) + 1))
        if is_elsewhere and (d.start is not ABSENT or d.actual is not ABSENT):
            changes.append(change_at(d.path, d.start, d.actual))
    return changes


def _roots(
    spec: Spec, changes: Any, start: Any, final: Any, path: Path = ()
) -> Iterator[tuple[Path, Any, Any]]:
    if spec.ignored and spec.ignoring(path):
        return
    if isinstance(changes, Mapping | NewRecords):
        before, after = (with_plain_keys(opened(value, path)) for value in (start, final))
        records, named = parts_of(changes)
        are_tables = isinstance(before, dict) and isinstance(after, dict)
        if are_tables and all(key in before or key in after for key in named):
            new = [key for key in after if key not in before] if records else []
            for key in dict.fromkeys([*named, *new]):
                values = before.get(key, ABSENT), after.get(key, ABSENT)
                yield from _roots(spec, named.get(key), *values, (*path, key))
            return
    yield path, start, final


def _totals(spec: Spec, judge: Judge, changes: Sequence[Change]) -> Iterator[Difference]:
    for rule in spec.rules:
        if isinstance(rule, CountRule):
            paths = list(dict.fromkeys(p for c in changes for p in judge.counted(rule, c)))
            if isinstance(rule, AtMost) and len(paths) > rule.n:
                yield _broken(f"{rule} {the_count(paths)}")
            elif isinstance(rule, AtLeast) and len(paths) < rule.n:
                yield _broken(f"{rule} {the_count(paths)}", "missing")
        elif isinstance(rule, Require) and (unmet := _unmet(rule, changes)):
            yield unmet


def the_count(paths: Sequence[Path], verb: str = "is") -> str:
    """A sentence with the number of paths and the first few."""
    shown = [shorten(show_path(path), 60) for path in paths[:5]] + ["…"] * (len(paths) > 5)
    return f"The count {verb} {len(paths)}" + (f": {', '.join(shown)}." if paths else ".")


def _unmet(rule: Require, changes: Sequence[Change]) -> Difference | None:
    try:
        result = rule.function(list(changes))
        if inspect.isawaitable(result) or isinstance(result, Iterator):  # these are always true
            raise TypeError(f"it returned a {type(result).__name__}, not true or false")
        if isinstance(result, str):  # a reason, as a task's check gives one
            return _broken(f"{rule.reason} ({result})")
        return None if result else _broken(rule.reason)
    except Exception as error:
        words = f"{rule.reason} (Its function raised {type(error).__name__}: {error})"
        return replace(_broken(words), feedback=Feedback(rule=rule.reason))
