"""Check patterns against a database's schema, and find the rules that match nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..._errors import SetupError
from ..._text import some
from ..diff.details import MODES, SCHEMA, is_folder
from ..diff.paths import Path, Selector, path_text
from ..diff.values import ATTRIBUTES, MAX_DEPTH, SCALARS, details_of
from ..expect.changes import as_table
from ..spec import Spec
from .kinds import Forbid, Only, PathRule, fields_in
from .resemblance import is_misspelling


class Columns(NamedTuple):
    """What is known of one table."""

    names: Sequence[str]
    nested: Sequence[str]
    """The columns whose values can have parts, such as JSON in PostgreSQL."""
    has_number_keys: bool
    key_length: int
    """How many columns its primary key has."""

    @classmethod
    def of(
        cls, types: Mapping[str, str], has_number_keys: bool, key_length: int, *, is_sqlite: bool
    ) -> "Columns":
        nested = [name for name, kind in types.items() if re.match(r"json|hstore|\S.*\[\]", kind)]
        return cls(list(types), [] if is_sqlite else nested, has_number_keys, key_length)


def check_against_schema(spec: Spec, tables: Mapping[str, Columns]) -> list[tuple[str, str]]:
    """Raise for a rule or a `redact` that names a table or a column which is not among `tables`.

    It gives the first key of each pattern, with the label of a table that the pattern fits.
    """
    fitted = []
    for rule, is_redact in _patterns(spec):
        problems = []
        for label, problem in _problems(rule, tables):
            if problem is None:
                fitted.append((rule.selector.keys[0], label))
                break
            problems.append(problem)
        else:
            name = f"redact pattern {rule.selector.pattern!r}" if is_redact else f"rule {rule!r}"
            unknown = (
                f"no table that is watched goes by that name. They are {some(list(tables), 30)}."
            )
            raise SetupError(f"The {name} can never apply: {problems[0] if problems else unknown}")
    return fitted


def first_keys(spec: Spec) -> set[str]:
    """Those of the patterns that `check_against_schema` looks at."""
    return {rule.selector.keys[0] for rule, _ in _patterns(spec)}


def _patterns(spec: Spec) -> list[tuple[PathRule, bool]]:
    """The rules about tables, and a stand-in for each `redact`, with whether it is one."""
    found = [(rule, False) for rule in spec.rules.about_world().of_kind(PathRule)]
    found += [(Forbid(selector.pattern), True) for selector in spec.redacted_in_world]
    return [(rule, is_redact) for rule, is_redact in found if rule.selector.keys[0] != SCHEMA]


def _problems(rule: PathRule, tables: Mapping[str, Columns]) -> Iterator[tuple[str, str | None]]:
    """Each table that the pattern can start with, and why the rest does not fit, or `None`."""
    for label, columns in tables.items():
        for rest in _after(label, rule.selector.keys, rule.selector):
            yield label, _problem_in_table(rule, label, columns, rest)


def _after(name: str, keys: Sequence[str], selector: Selector) -> Iterator[Sequence[str]]:
    """What is left of a pattern's `keys`, for each way in which they can start with `name`."""
    if keys[0] == "**":
        yield keys
        yield from _after(name, keys[1:], selector) if keys[1:] else ()
        return
    for length in range(1, name.count(".") + 2 if isinstance(selector.pattern, str) else 2):
        if fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", ".".join(keys[:length]))):
            yield keys[length:]


def _problem_in_table(
    rule: PathRule, label: str, columns: Columns, keys: Sequence[str]
) -> str | None:
    if not columns.key_length and rule.ops == ("update",):
        return f"{label!r} has no primary key, so an update there is a delete and an insert."
    listed = f"The columns of {label!r} are {some(columns.names, 50)}."
    if columns.key_length > 1 and keys and keys[0].strip("*") and keys[0][0] not in "(*":
        return f"a key of {label!r} is a tuple, so a row is named as in ({label!r}, (1, 2))."
    if keys and "*" not in (row := keys[0]):
        if column := next((name for name in columns.names if is_misspelling(row, name)), None):
            return f"{row!r} stands where a row's key goes. A column is '{label}.*.{column}'."
        if columns.has_number_keys and not re.fullmatch(r"-?\d+", row):
            return f"{row!r} stands where a row's key goes. A column is '{label}.*.{row}'."
        while (
            len(keys) > 2 and keys[1] not in [*columns.names, "*"] and not columns.has_number_keys
        ):
            keys = keys[1:]  # a key with dots in it
    rest = keys[1:]
    names_columns = isinstance(rule, Only) or not rest
    unknown = [field for field in fields_in(rule) if field not in columns.names]
    if unknown and names_columns:
        option = "where" if isinstance(rule, Only) else "to"
        return f"`{option}` names {unknown[0]!r}, which is no column. {listed}"
    if not rest:
        return None
    found = [(c, left) for c in columns.names for left in _after(c, rest, rule.selector)]
    if keys[0] == "**" and columns.nested:
        return None
    if not found:
        return f"{rest[0]!r} is no column. {listed}"
    has_parts = bool(fields_in(rule)) and not names_columns
    if any(c in columns.nested or not (has_parts or set(left) - {"**"}) for c, left in found):
        return None
    return f"the column {found[0][0]!r} is compared as one value, which has no parts."


def check_against_snapshot(spec: Spec, state: Any) -> bool:
    """As `check_against_schema`, if `state` is a database's snapshot. It says whether it is one."""
    if (schema := details_of(state).get(SCHEMA)) is None:
        return False
    tables = {}
    for label, rows in state.items():
        key, row = next(iter(rows.items() if isinstance(rows, dict) else ()), (None, {}))
        # By the row, since the keys of a file's state are text.
        has_number_keys = any(type(cell) is int and str(cell) == str(key) for cell in row.values())
        types = schema.get(label, {}).get("columns", {})
        is_sqlite = "<user_version>" in schema
        key_length = (len(key) if isinstance(key, tuple) else 1) if isinstance(rows, dict) else 0
        tables[label] = Columns.of(types, has_number_keys, key_length, is_sqlite=is_sqlite)
    check_against_schema(spec, tables)
    return True


MATCHED_NOTHING = "matched nothing. Check its spelling."


def unmatched_rules(spec: Spec, start: Any, final: Any) -> list[str]:
    """A warning for each rule that matches nothing, unless a schema has vouched for it."""
    if SCHEMA in details_of(start):
        return []
    return [
        f"The rule {rule!r} {MATCHED_NOTHING}"
        for rule in spec.rules.about_world().of_kind(PathRule)
        if not any(could_apply(rule.selector, spec, s, when_empty=True) for s in (final, start))
    ]


def could_apply(
    selector: Selector, spec: Spec, value: Any, path: Path = (), *, when_empty: bool
) -> bool:
    """Whether the pattern selects something. `when_empty` counts a table that is empty for now."""
    if selector.selects(path):
        return True
    if is_folder(value) and any(selector.selects((key,)) for key in details_of(value)[MODES]):
        return True
    if type(value) in SCALARS or len(path) >= MAX_DEPTH or spec.ignoring(path):
        return False
    value = as_table(value, spec, path)
    if not isinstance(value, dict | list):
        return False
    if when_empty and not value and selector.keys[len(path) : len(path) + 1] in (["*"], ["**"]):
        return True
    is_field = selector.keys[len(path) : -1] == ["*"] and selector.depth
    if is_field and isinstance(value, dict):
        first = next(iter(value.values()), None)
        if type(first) is dict and selector.keys[-1] in first:
            return True
        if set(map(type, value.values())) == {dict}:
            value = {"*": dict.fromkeys(set().union(*value.values()))}  # one row with every field
    details = details_of(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return any(
        could_apply(selector, spec, item, here, when_empty=when_empty)
        for group in (items, details.items(), details.get(ATTRIBUTES, {}).items())
        for key, item in group
        if selector.leads_on(path_text(here := (*path, key)))
    )
