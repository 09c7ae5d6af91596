"""Verify three states, and report."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from .._errors import SetupError
from .._services.wrapping import without_keys
from .diff.details import GITIGNORE, LEFT_OUT, SCHEMA, is_folder
from .diff.differ import UNVERIFIED, Differ, Difference, Feedback, Kind, unverified
from .diff.paths import Ignore, Path, Redact, Selector, Unordered, show_path
from .diff.values import (
    ABSENT,
    ATTRIBUTES,
    MAX_DEPTH,
    SCALARS,
    UNREAD,
    details_of,
    opened,
    with_plain_keys,
)
from .expect.changes import overlay
from .preflight import Preflight, refuse_ignored_changes, unread_values
from .report.feedback import add_feedback
from .report.redaction import Redactor
from .report.render import show_value
from .report.result import Report, VerificationError, redacted
from .rules.broken import judge_run
from .rules.files import Rules
from .rules.kinds import AtLeast
from .rules.names import unmatched_rules
from .rules.safeguards import redact_guards, rule_guards, slips_in
from .spec import Spec

NOTHING_NEEDED = "A run that did nothing would meet this expectation."


def verify_state(
    *,
    start: Any,
    final: Any,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Redact = (),
    rules: Rules = (),
) -> Report:
    """Compare all of `final` with what was expected, and name each difference.

    Args:
        start: The state before the run. Take a copy: the run must not have changed this one.
        final: The state after the run.
        expected: The whole state that the run should leave.
        changes: Instead of `expected`, only what should change. With neither, and no `rules`,
            nothing should.
        ignore: Path patterns that are not compared, each with its reason.
        unordered: Path patterns of lists whose order does not count. As a mapping, it gives
            for each the field that identifies an item, or `None`.
        redact: Path patterns whose values are kept out of the report.
        rules: Limits on what may change, such as `Allow` and `Forbid`, or the path of a file of
            them. With rules alone, only broken rules are differences.

    >>> start = {"A17": {"status": "paid"}, "B02": {"status": "shipped"}}
    >>> final = {"A17": {"status": "refunded"}, "B02": {"status": "refunded"}}
    >>> verify_state(start=start, final=final, changes={"A17": {"status": "refunded"}})
    FAILED: 1 difference
    Side effects (changed, and should not have):
      B02.status: was 'shipped', now 'refunded'
    """
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    return compare_states(start, final, spec)


def assert_state(
    *,
    start: Any,
    final: Any,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Redact = (),
    rules: Rules = (),
) -> None:
    """Verify a state in a test, and raise `VerificationError` if there is a difference.

    Args:
        start, final, expected, changes, ignore, unordered, redact, rules: As in `verify_state`.

    >>> assert_state(start={"n": 1}, final={"n": 2}, changes={"n": 2})
    >>> try:
    ...     assert_state(start={"n": 1}, final={"n": 1}, changes={"n": 2})
    ... except AssertionError as error:
    ...     print(str(error).splitlines()[-1].strip())
    n: expected 2, still 1
    """
    __tracebackhide__ = True
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    report = compare_states(start, final, spec)
    if not report.passed:
        raise VerificationError(report)


def compare_states(start: Any, final: Any, spec: Spec) -> Report:
    """Check the spec and then the states, where the work is over and both are at hand."""
    if is_folder(start) or is_folder(final):
        spec = spec.for_folder()
    refuse_ignored_changes(spec, [spec.changes])
    Preflight(reads_all=False).check(spec, spec.goals, start, final)
    return build_report(start, final, spec)


def build_report(
    start: Any,
    final: Any,
    spec: Spec,
    said: str | None = None,
    others: Sequence[Difference] = (),
    other_paths: Sequence[Path] = (),
    notes: Sequence[str] = (),
    unread: Sequence[Path] = (),
    approved: Collection[Path] | None = None,
) -> Report:
    """Compare `final` with what `spec` expects of `start`. Every verification ends here.

    `said` is the agent's last message. `others` are differences that were found outside these
    states, under one of `other_paths`. `notes` are further warnings. `unread` are paths that exist
    in the world, where the states hold only a part of it. `approved` is given by a journal, and
    holds the rows whose change a person has approved.
    """
    if is_folder(start):
        spec = spec.for_folder()
        left_out = (details_of(state).get(LEFT_OUT, ()) for state in (start, final))
        unread = [(key,) for keys in left_out for key in keys]
    has_schema = approved is not None or SCHEMA in details_of(start)
    expected = spec.expected
    if expected is None:
        expected = start if spec.changes is None else overlay(start, spec.changes, spec)
    differ = Differ(spec)
    warnings = list[str]()
    problems = list[Difference]()
    if spec.rules:
        if approved is None:
            spec.rules.refuse_ask()
        judged = judge_run(differ, start, expected, final, approved or ())
        differences = judged.differences
        problems += judged.totals
        if not has_schema:  # with one, the patterns were checked before the work
            warnings += unmatched_rules(spec, start, final)
            changed = [(change.path, change.after) for change in judged.changes]
            problems += map(unverified, slips_in(rule_guards(spec), spec, (start, final), changed))
        warnings += judged.warnings if differences else []
    else:
        differences = differ.differences(start, expected, final)
    if differences and not has_schema:
        shown = [(d.path, value) for d in differences for value in (d.start, d.actual)]
        for slip in slips_in(redact_guards(spec), spec, (start, final), shown):
            raise SetupError(slip)  # a report would show what was to be hidden
    records = _record_kinds(differ, differences, start, expected, final)
    differences = add_feedback(differences, start, spec) + problems
    differences += map(unverified, islice(unread_values(differ), 10))
    # Only what broke on the final state is worth a warning; the start is expected not to match.
    warnings += differ.broken if differences else []
    warnings += _mistyped_keys(differences, start)
    for other in others:
        # By the first key alone: a rule meant for the world must not match a task's title.
        if other.path != UNVERIFIED and (rule := spec.ignoring(other.path[:1])):
            differ.hidden[rule].append(other.path)
        else:
            feedback = Feedback(show_value(other.expected), show_value(other.actual))
            differences.append(replace(other, feedback=feedback))
            records.setdefault(other.path[:1], other.kind)
    ignored = []
    for rule, reason in spec.ignored.items():
        paths = differ.hidden[rule]
        hid = {"count": len(paths), "paths": paths[:10]}
        ignored.append({"pattern": rule.text, "reason": reason, **hid})
        used = paths or spec.is_for_calls(rule) or any(map(rule.selects, [*other_paths, *unread]))
        if not used and not any(_reaches(rule, state, ()) for state in (final, start)):
            warnings.append(f"The ignore rule {rule.text!r} matched nothing.")
    if GITIGNORE in details_of(start):
        ignored.append(
            {"pattern": "what git ignores", "reason": "gitignore=True", "count": None, "paths": []}
        )
    for rule in spec.redacted_in_world if differences else ():
        used = any(map(rule.selects, unread))
        if not used and not any(_reaches(rule, state, ()) for state in (final, start, spec.goal)):
            warnings.append(f"The redact rule {rule.text!r} matched nothing.")
    nothing_missed = all(d.kind == "side_effect" for d in differences)
    # Rules are limits, so it is no surprise that an idle run would keep to them.
    has_only_rules = spec.rules and (spec.goal is None or spec.rules.of_kind(AtLeast))
    if nothing_missed and not has_only_rules and differ.matches(expected, start, start=start):
        warnings.append(NOTHING_NEEDED)
    redactor = Redactor(spec.redacted)
    for state in (start, spec.goal, final):
        redactor.learn(state)
    report = Report(differences, records, ignored, [*warnings, *notes], said)
    return _without_keys(redacted(replace(report, is_of_folder=spec.in_folder), redactor))


def _without_keys(report: Report) -> Report:
    """A warning or a reason may quote an error, and with it a URL that holds a key."""
    differences = [
        replace(d, rule=without_keys(d.rule)) if d.rule else d for d in report.differences
    ]
    warnings = list(map(without_keys, report.warnings))
    return replace(report, differences=differences, warnings=warnings)


def _record_kinds(
    differ: Differ, differences: list[Difference], start: Any, expected: Any, final: Any
) -> dict[Path, Kind]:
    """Judge whole records: one that got half of its change is wrong, not missing.

    A record is the first thing along a path that is not merely a table of other things.
    """
    tables: dict[Path, bool] = {(): True}
    roots = [with_plain_keys(opened(value)) for value in (start, expected, final)]
    kinds: dict[Path, Kind] = {}
    for difference in differences:
        path: Path = ()
        values = roots
        while path != difference.path and isinstance(values[2], dict):
            if path not in tables:
                tables[path] = not any(type(item) in SCALARS for item in values[2].values())
            if not tables[path]:
                break
            key = difference.path[len(path)]
            path = (*path, key)
            values = [
                opened(value.get(key, ABSENT), path) if isinstance(value, dict) else ABSENT
                for value in values
            ]
        if path == difference.path:
            kinds[path] = difference.kind
        elif path not in kinds:
            # Under NewRecords the expected value is not at hand, and the first field decides.
            unknown = values[1] is ABSENT
            kinds[path] = difference.kind if unknown else differ.kind(path, *values)
    return kinds


def _mistyped_keys(differences: Sequence[Difference], start: Any) -> list[str]:
    """A likely slip: `"1"` for the row whose key is `1`."""
    for difference in differences[:100]:
        *parents, key = difference.path or [None]
        if difference.actual is ABSENT and isinstance(key, str) and key.isdecimal():
            table = opened(start)
            for parent in parents:
                table = opened(table.get(parent)) if isinstance(table, dict) else None
            if isinstance(table, dict) and key not in table and int(key[:30]) in table:
                return [f"{show_path(tuple(parents))} has the number {key} as a key, not the text."]
    return []


def _reaches(rule: Selector, value: Any, path: Path) -> bool:
    if rule.selects(path):
        return True
    if type(value) in SCALARS or len(path) >= (rule.depth or MAX_DEPTH):
        return False
    try:
        value = opened(value, path)
    except TypeError:  # under another rule, which is why the diff got past it
        return False
    details = details_of(value)
    items = dict(enumerate(value)) if isinstance(value, list) else value
    groups = [items, details, details.get(ATTRIBUTES, {}), details.get(UNREAD, {})]
    return isinstance(items, dict) and any(
        _reaches(rule, item, (*path, key)) for group in groups for key, item in group.items()
    )
