"""With no schema: refuse a `Forbid`, an `Only`, an `AtMost` or a `redact` that protects nothing.

A slip in any other pattern makes the check stricter, and so shows in a failed report.

A guard that matches nothing is refused if it nearly names a real key, if it covers only updates or
deletes of something that is not there, or if it cannot match at all. If the real key appears only
during the work, such a rule fails the report, and such a `redact` raises.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..._errors import SetupError
from ..._text import printable, shorten
from ..diff.details import LEFT_OUT, MODES, NOT_EMPTY, is_folder
from ..diff.paths import Path, Selector, path_text, show_path
from ..diff.values import ABSENT, ATTRIBUTES, MAX_DEPTH, SCALARS, details_of
from ..expect.changes import as_table
from ..spec import Spec
from .kinds import OPS
from .names import could_apply
from .resemblance import nearly_named


class Safeguard(NamedTuple):
    """A pattern that is there to stop something."""

    label: str
    selector: Selector
    ops: Sequence[str]
    peers: Sequence[Selector]
    """The patterns that stop at least the same things, wherever they match."""


def rule_guards(spec: Spec) -> list[Safeguard]:
    guards = []
    rules = spec.rules.about_world()
    for rule in (*rules.forbid, *rules.only, *rules.at_most):
        peers = [other.selector for other in spec.rules.forbid if set(rule.ops) <= set(other.ops)]
        guards.append(Safeguard(f"The rule {rule!r}", rule.selector, tuple(rule.ops), peers))
    return guards


def redact_guards(spec: Spec) -> list[Safeguard]:
    return [
        Safeguard(f"The redact pattern {selector.pattern!r}", selector, OPS, spec.redacted)
        for selector in spec.redacted_in_world
    ]


def refuse_idle(guard: Safeguard, spec: Spec, states: Sequence[Any], *, is_complete: bool) -> None:
    """Raise if the guard can never fire, or if it matches nothing and nearly names something.

    Unless the states are complete, a key may be missing only because it has no value yet.
    """
    selector = guard.selector
    if selector.in_folder and (link := _link_in(selector, states)):
        raise _never(guard, f"{link!r} is a link, and links are not followed. Name its target.")
    if _matches(selector, spec, states):
        return
    places = [place for state in states for place in _places_in(state, spec)]
    if reason := _bad_syntax(selector) or _below_a_value(selector, places):
        raise _never(guard, reason)
    if slip := _slip(guard, spec, states, [path for path, _ in places]):
        raise SetupError(slip)
    if is_complete and "insert" not in guard.ops and not _waits_for_records(selector, spec, states):
        raise _never(guard, f"there is nothing of that name to {' or '.join(guard.ops)}.")


def slips_in(
    guards: Iterable[Safeguard],
    spec: Spec,
    states: Sequence[Any],
    changed: Sequence[tuple[Path, Any]],
) -> Iterator[str]:
    """After the work: each guard that matches nothing, and nearly names one of these values."""
    for guard in guards:
        paths = (path for at, value in changed for path, _ in _places_around(at, value, spec))
        slip = _slip(guard, spec, states, paths)
        # In this order, since a search of the whole states for `**` takes far longer.
        if slip and not _matches(guard.selector, spec, states):
            yield slip


def _never(guard: Safeguard, reason: str) -> SetupError:
    return SetupError(f"{guard.label} can never apply: {reason}")


def _matches(selector: Selector, spec: Spec, states: Sequence[Any]) -> bool:
    if selector.in_folder:
        keys = (key for state in states for key in details_of(state).get(LEFT_OUT, ()))
        if any(selector.selects((key,)) for key in keys):
            return True
    return any(could_apply(selector, spec, state, when_empty=False) for state in states)


def _slip(guard: Safeguard, spec: Spec, states: Sequence[Any], paths: Iterable[Path]) -> str | None:
    selector = guard.selector
    if not selector.in_folder and _names_empty_table(selector, spec, states):
        return None
    unguarded = (p for p in paths if p and not any(s.covers(path_text(p)) for s in guard.peers))
    if (path := nearly_named(selector, unguarded)) is None:
        return None
    shown = printable(shorten(path[0] if selector.in_folder else show_path(path), 120))
    return (
        f"{guard.label} matches nothing, and nearly names {shown}. Correct it. If you mean a name "
        "that is not there yet, end that name with `*`."
    )


def _names_empty_table(selector: Selector, spec: Spec, states: Sequence[Any]) -> bool:
    """Whether a real, empty table stands where the pattern has its first or its last wildcard."""
    keys = selector.keys
    for length in (index for index, key in enumerate(keys) if index and key in ("*", "**")):
        table = Selector(tuple(keys[:length]))
        rows = Selector((*keys[:length], "*"))
        is_exact = "*" not in table.text or length == len(keys) - 1
        if is_exact and _matches(table, spec, states) and not _matches(rows, spec, states):
            return True
    return False


def _link_in(selector: Selector, states: Sequence[Any]) -> str | None:
    """The link that the pattern spells out, or leads through."""
    parts = selector.file_path.split("/")
    for name in ("/".join(parts[:length]) for length in range(1, len(parts) + 1)):
        found = (state.get(name) for state in states[:1] if isinstance(state, dict))
        if any(isinstance(content, dict) and "link" in content for content in found):
            return name
    return None


def _bad_syntax(selector: Selector) -> str | None:
    if isinstance(selector.pattern, str) and (sign := re.search(r"[][?{}|^\\!]", selector.text)):
        separator = "slashes" if selector.in_folder else "dots"
        return (
            f"{sign[0]!r} means nothing in a pattern. Its only wildcards are * and **, and "
            f"{separator} separate its parts."
        )
    parts = selector.file_path.split("/")
    if selector.in_folder and (parts[0] == "~" or {"", ".", ".."} & set(parts)):
        return "a pattern is a path inside the folder, such as 'tests' or 'src/*.py'."
    return None


def _below_a_value(selector: Selector, places: Iterable[tuple[Path, Any]]) -> str | None:
    """Whether all that the start of the pattern names is a text or a number."""
    if selector.in_folder or selector.depth is None:
        return None
    named = [
        (path, value)
        for path, value in places
        if path and str(path[-1]) in selector.keys and selector.leads_on(path_text(path))
    ]
    deepest = max((len(path) for path, _ in named), default=0)
    ends = [(path, value) for path, value in named if len(path) == deepest and value is not None]
    if ends and all(type(value) in SCALARS for _, value in ends):
        return f"{show_path(ends[0][0])} is one value, which has no parts."
    return None


def _waits_for_records(selector: Selector, spec: Spec, states: Sequence[Any]) -> bool:
    """Whether it matches nothing only because a table is empty, or lacks the record of an id."""
    if selector.in_folder:
        return not selector.file_path.strip("*/")
    keys = tuple("*" if re.search(r"\d", key) else key for key in selector.keys)
    return any(could_apply(Selector(keys), spec, state, when_empty=True) for state in states)


def _places_around(path: Path, value: Any, spec: Spec) -> Iterator[tuple[Path, Any]]:
    """The paths above a changed value, and those in it."""
    if spec.in_folder:
        parts = str(path[-1] if path[0] == MODES else path[0]).split("/")
        yield from ((("/".join(parts[:n]),), ABSENT) for n in range(1, len(parts) + 1))
        return
    yield from ((path[:length], ABSENT) for length in range(len(path)))
    yield from _places_in(value, spec, path)


def _places_in(value: Any, spec: Spec, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each path at and below `path` that is not ignored, with its value."""
    if is_folder(value):
        details = details_of(value)
        keys = [*details[MODES], *details.get(LEFT_OUT, ())]
        yield from (((key,), ABSENT) for key in keys if not key.endswith(NOT_EMPTY))
        return
    if len(path) > MAX_DEPTH or (spec.ignored and spec.ignoring(path)):
        return
    yield path, value
    table = value if type(value) in SCALARS else as_table(value, spec, path)
    if isinstance(table, dict | list):
        items = table.items() if isinstance(table, dict) else enumerate(table)
        for key, item in (*items, *details_of(table).get(ATTRIBUTES, {}).items()):
            yield from _places_in(item, spec, (*path, key))
