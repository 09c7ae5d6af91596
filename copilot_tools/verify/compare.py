"""Verify three states, and report."""

from collections.abc import Iterable, Sequence
from typing import Any

from .changes import overlay
from .diff import Differ, Difference, record_kinds
from .paths import Ignore, Path, Redact, Selector, Unordered, show_path
from .report import Report, VerificationError
from .spec import Spec
from .values import ABSENT, MAX_DEPTH, SCALARS, opened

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
) -> Report:
    """Compare all of `final` with what was expected, and name each difference.

    Args:
        start: The state before the run. Take a copy: the run must not have changed this one.
        final: The state after the run.
        expected: The whole state that the run should leave.
        changes: Instead of `expected`, only what should change. With neither, nothing should.
        ignore: Path patterns that are not compared, each with its reason.
        unordered: Path patterns of lists whose order does not count. As a mapping, it gives
            for each the field that identifies an item, or `None`.
        redact: Path patterns whose values are kept out of the report.

    >>> start = {"A17": {"status": "paid"}, "B02": {"status": "shipped"}}
    >>> final = {"A17": {"status": "refunded"}, "B02": {"status": "refunded"}}
    >>> verify_state(start=start, final=final, changes={"A17": {"status": "refunded"}})
    FAILED: 1 difference
    Side effects (changed, and should not have):
      B02.status: was 'shipped', now 'refunded'
    """
    return build_report(start, final, Spec.of(expected, changes, ignore, unordered, redact))


def assert_state(
    *,
    start: Any,
    final: Any,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Redact = (),
) -> None:
    """Verify a state in a test, and raise `VerificationError` if there is a difference.

    Args:
        start, final, expected, changes, ignore, unordered, redact: As in `verify_state`.

    >>> assert_state(start={"n": 1}, final={"n": 2}, changes={"n": 2})
    >>> try:
    ...     assert_state(start={"n": 1}, final={"n": 1}, changes={"n": 2})
    ... except AssertionError as error:
    ...     print(str(error).splitlines()[-1].strip())
    n: expected 2, still 1
    """
    __tracebackhide__ = True
    report = build_report(start, final, Spec.of(expected, changes, ignore, unordered, redact))
    if not report.passed:
        raise VerificationError(report)


def build_report(
    start: Any,
    final: Any,
    spec: Spec,
    said: str | None = None,
    others: Sequence[Difference] = (),
    other_paths: Iterable[Path] = (),
) -> Report:
    """Compare `final` with what `spec` expects of `start`. Every verification ends here.

    `said` is the agent's last message. `others` are differences that were found outside these
    states, under one of `other_paths`.
    """
    expected = spec.expected
    if expected is None:
        expected = start if spec.changes is None else overlay(start, spec.changes, spec)
    differ = Differ(spec)
    differences = differ.differences(start, expected, final)
    records = record_kinds(differ, differences, start, expected, final)
    # Only what broke on the final state is worth a warning; the start is expected not to match.
    warnings = list(differ.broken) if differences else []
    warnings += _mistyped_keys(differences, start)
    for other in others:
        # By the first key alone: a rule meant for the world must not match a task's title.
        if rule := spec.ignoring(other.path[:1]):
            differ.hidden[rule].append(other.path)
        else:
            differences.append(other)
            records.setdefault(other.path[:1], other.kind)
    ignored = []
    for rule, reason in spec.ignored.items():
        paths = differ.hidden[rule]
        hid = {"count": len(paths), "paths": paths[:10]}
        ignored.append({"pattern": rule.text, "reason": reason, **hid})
        used = paths or any(map(rule.selects, other_paths))
        if not used and not any(_reaches(rule, state, ()) for state in (final, start)):
            warnings.append(f"The ignore rule {rule.text!r} matched nothing.")
    nothing_missed = all(d.kind == "side_effect" for d in differences)
    if nothing_missed and differ.matches(expected, start, start=start):
        warnings.append(NOTHING_NEEDED)
    return Report(differences, records, ignored, warnings, said).redact(spec.redacted)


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
    if isinstance(value, list):
        value = dict(enumerate(value))
    return isinstance(value, dict) and any(
        _reaches(rule, item, (*path, key)) for key, item in value.items()
    )
