"""Reports as terminal text, as HTML, and as text for a model."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from html import escape
from typing import Any, NamedTuple, TypeAlias
from unicodedata import normalize

from ..._text import html_table, printable, shorten
from ..diff.differ import Difference, Kind
from ..diff.paths import Path, show_path
from ..diff.values import ABSENT, Expectation
from ..rules.judge import change_at
from .unified import diff_as_html, is_text, unified_diff

_Describe: TypeAlias = Callable[[Difference], list[str]]

_KINDS: dict[Kind, tuple[str, str]] = {
    "missing": ("Missing", "should have changed, and did not"),
    "wrong": ("Wrong", "changed, but not as expected"),
    "side_effect": ("Side effects", "changed, and should not have"),
}
_OPERATIONS = {"insert": "inserted", "update": "updated", "delete": "deleted"}
_WIDTH = 120
_short = reprlib.Repr()
_short.maxstring = _short.maxother = _WIDTH
_short.maxdict = _short.maxlist = 12


class Outline(NamedTuple):
    """What a report shows, in either form."""

    passed: bool
    waiting: bool
    headline: str
    said: str
    doubts: list[str]
    """Why something could not be verified."""
    groups: dict[Kind, dict[Path, list[Difference]]]
    notes: list[str]


def show_value(value: Any) -> str:
    return "(absent)" if value is ABSENT else printable(shorten(_short.repr(value), _WIDTH))


def shown_values(d: Difference) -> list[str]:
    """Start, expected and actual. Long texts are shown from where they part."""
    values = [d.start, d.expected, d.actual]
    if isinstance(d.expected, str) and isinstance(d.actual, str) and len(d.actual) > _WIDTH:
        pairs = enumerate(zip(d.expected, d.actual, strict=False))
        parting = next((i for i, (a, b) in pairs if a != b), min(map(len, values[1:])))
        skip = max(0, parting - 20)
        lead = "…" if skip else ""
        values = [lead + shorten(v[skip:], 80) if isinstance(v, str) else v for v in values]
    shown = [show_value(value) for value in values]
    if shown[1] != shown[2] and len({normalize("NFKC", text) for text in shown[1:]}) == 1:
        return [text.encode("ascii", "backslashreplace").decode() for text in shown]  # look alike
    return shown


def grouped(
    differences: list[Difference], records: dict[Path, Kind], limit: int
) -> dict[Kind, dict[Path, list[Difference]]]:
    """At most `limit` differences, shared out so that one kind cannot crowd out another."""
    seen: Counter[Kind] = Counter()
    ranked = []
    for index, d in enumerate(differences):
        seen[d.kind] += 1
        ranked.append((seen[d.kind], index))
    groups: dict[Kind, dict[Path, list[Difference]]] = {kind: {} for kind in _KINDS}
    for index in sorted(index for _, index in sorted(ranked)[:limit]):
        d = differences[index]
        prefixes = (d.path[:length] for length in range(len(d.path)))
        record = next((prefix for prefix in prefixes if prefix in records), d.path)
        groups[d.kind].setdefault(record, []).append(d)
    return {kind: found for kind, found in groups.items() if found}


def _line(d: Difference) -> str:
    start, expected, actual = shown_values(d)
    if d.kind == "missing":
        return f"expected {expected}, still {actual}"
    if d.kind == "wrong" or (expected != start and isinstance(d.expected, Expectation | str)):
        return f"was {start}, expected {expected}, now {actual}"
    return f"was {start}, now {actual}"


def _line_for_model(d: Difference) -> str:
    expected, start, _ = d.feedback
    if d.kind == "side_effect":
        return _OPERATIONS[change_at(d.path, d.start, d.actual).op]
    wanted = f"expected {expected or 'another value'}"
    if d.kind == "missing":
        return f"{wanted}, still {start or 'as it was'}"
    return f"{wanted}, now {'(absent)' if d.actual is ABSENT else 'something else'}"


def still_missing(differences: list[Difference], limit: int) -> str:
    """The expected changes as they stand once the work is undone, unless it broke a rule."""
    if any(d.rule for d in differences):
        return ""
    unmet = [replace(d, kind="missing") for d in differences if d.kind != "side_effect"]
    lines = (f"{shorten(show_path(d.path), _WIDTH)}: {_line_for_model(d)}" for d in unmet[:limit])
    return "\n".join(f"Still missing: {line}" for line in lines)


def _has_values(d: Difference) -> bool:
    """A count or a `Require` has only its rule to show."""
    return not d.rule or d.start is not ABSENT or d.actual is not ABSENT


def _by_rule(
    records: dict[Path, list[Difference]],
) -> dict[str | None, dict[Path, list[Difference]]]:
    """The differences that break no rule, and then those under each rule."""
    groups: dict[str | None, dict[Path, list[Difference]]] = {None: {}}
    for record, found in records.items():
        for d in found:
            group = groups.setdefault(d.rule, {})
            if _has_values(d):
                group.setdefault(record, []).append(d)
    return groups


def _lines(records: dict[Path, list[Difference]], describe: _Describe) -> Iterator[str]:
    """The differences of one kind as indented lines."""

    def entry(indent: str, path: Path, d: Difference) -> Iterator[str]:
        first, *more = describe(d)
        yield f"{indent}{shorten(show_path(path), _WIDTH)}: {first}"
        yield from (f"{indent}  {line}" for line in more)

    for rule, group in _by_rule(records).items():
        indent = "    " if rule else "  "
        if rule:
            yield f"  Broken rule: {rule}"
        for record, found in group.items():
            if len(found) == 1:
                yield from entry(indent, found[0].path, found[0])
                continue
            yield f"{indent}{shorten(show_path(record), _WIDTH)}"
            for d in found:
                yield from entry(f"{indent}  ", d.path[len(record) :], d)


def _for_people(d: Difference) -> list[str]:
    if not (lines := unified_diff(d)):
        return [_line(d)]
    if d.kind == "side_effect":
        return [_line_for_model(d), *lines]
    return ["not as expected" if is_text(d.expected) else f"expected {shown_values(d)[1]}", *lines]


def text(report: Outline, describe: _Describe = _for_people) -> str:
    lines = [report.headline]
    if report.said:
        lines.append(f'The agent said: "{shorten(report.said, 300)}"')
    lines += [f"Not verified: {doubt}" for doubt in report.doubts]
    for kind, records in report.groups.items():
        lines.append("{} ({}):".format(*_KINDS[kind]))
        lines += _lines(records, describe)
    return "\n".join(map(printable, [*lines, *report.notes]))


def prompt(report: Outline) -> str:
    return text(report, lambda d: [_line_for_model(d)])


def _tables(records: dict[Path, list[Difference]]) -> str:
    """A table of the differences, and then each text of several lines as a diff."""
    rows = []
    diffs = ""
    for record, found in records.items():
        for d in found:
            summary, *lines = _for_people(d)
            if lines:
                diffs += diff_as_html(f"{show_path(d.path)}: {summary}", lines)
                continue
            field = "" if d.path == record else show_path(d.path[len(record) :])
            rows.append([show_path(record), field, *shown_values(d)])
    header = ["Record", "Field", "Start", "Expected", "Actual"]
    return (html_table(header, rows) if rows else "") + diffs


def fragment(report: Outline) -> str:
    doubt = '<p style="margin:10px 0 2px"><b>Not verified</b>: {}</p>'
    changed = "".join(doubt.format(escape(printable(text))) for text in report.doubts)
    for kind, records in report.groups.items():
        changed += '<p style="margin:10px 0 2px"><b>{}</b>: {}</p>'.format(*_KINDS[kind])
        for rule, group in _by_rule(records).items():
            if rule:
                changed += f'<p style="margin:6px 0 2px">Broken rule: {escape(printable(rule))}</p>'
            changed += _tables(group)
    said = ""
    if report.said:
        words = escape(printable(shorten(report.said, 1000)))
        width = "15em" if changed else "auto"
        said = f'<p style="flex:0 1 {width};margin:10px 0"><b>The agent said</b><br>“{words}”</p>'
    note = '<p style="margin:6px 0;opacity:.75">{}</p>'
    notes = "".join(note.format(escape(printable(text))) for text in report.notes)
    not_passed = "#b7791f" if report.waiting else "#d64545"
    colour = "#1f9d55" if report.passed else not_passed
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="font:14px system-ui,sans-serif;'
        f'border-left:4px solid {colour};padding:4px 14px;margin:8px 0">'
        f'<b style="color:{colour}">{report.headline}</b>'
        f'<div style="display:flex;flex-wrap:wrap;gap:0 28px">{said}'
        f'<div style="flex:1 1 26em;min-width:0">{changed}</div></div>{notes}</div>'
    )


def page(report: Outline) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        "<title>Verification report</title>"
        f'<body style="max-width:70em;margin:2em auto">{fragment(report)}</body></html>'
    )
