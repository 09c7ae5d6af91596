"""Draft rules from the changes of good runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from ..._extras import require
from ..diff.differ import Differ
from ..diff.paths import Ignore, Path, PathPattern, Unordered
from ..diff.values import SCALARS
from ..expect.changes import Change, as_table
from ..expect.matchers import OneOf
from ..spec import Spec
from .broken import changes_between
from .files import to_data
from .judge import Judge, child
from .kinds import ANY_VALUE, OPS, Allow, AtMost, Forbid, Rule

# Values are taken for a fixed set once each has been seen in this many runs.
_RUNS_FOR_A_VALUE = 3
_MOST_VALUES = 10


class SuggestedRules(list[Rule]):
    """A list of rules that prints as code. `suggest_rules` returns one.

    >>> from copilot_tools.verify import Forbid
    >>> SuggestedRules([Forbid("orders")])
    [
        Forbid('orders'),
    ]
    """

    def __repr__(self) -> str:
        return "".join(["[\n", *(f"    {rule!r},\n" for rule in self), "]"])

    def to_yaml(self) -> str:
        """The rules as the text of a file for `rules=` or `verify-state --rules`.

        >>> from copilot_tools.verify import Forbid
        >>> SuggestedRules([Forbid("orders")]).to_yaml().strip()
        '- forbid: orders'
        """
        yaml = require("yaml", "yaml")
        data = to_data(self, for_people=True)
        dumper: Any = type("Dumper", (yaml.SafeDumper,), {})
        # PyYAML would leave "1e5" unquoted, which YAML 1.2 reads as a number.
        dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d]"), None)
        return str(yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True))


def suggest_rules(
    runs: Iterable[Sequence[Any]],
    *,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
) -> SuggestedRules:
    """Propose the tightest `Allow` and `AtMost` rules that all of some good runs meet.

    It returns a list of rules. Print it for code to edit, or call its `to_yaml()`. A record's key
    becomes `*`. A text, true, false or null is fixed only if each value was seen in three runs.

    Args:
        runs: For each run, its list of `Change`s, as `Journal.changes` gives it, or a pair of
            states, `(start, final)`.
        ignore, unordered: As in `verify_state`. Use the same with the rules.

    >>> from copilot_tools.verify import Change
    >>> suggest_rules([[Change(("orders", 17, "status"), "update", "paid", "refunded")]])
    [
        Allow('orders.*.status', ops='update'),
        AtMost(1, 'orders.*', ops='update'),
    ]
    """
    spec = Spec.of(ignore=ignore, unordered=unordered)
    listed = [_read_run(run, spec) for run in runs]
    if not listed:
        raise ValueError("suggest_rules needs at least one run.")
    values: defaultdict[tuple[Path, str], list[list[Any]]] = defaultdict(list)
    for run in listed:
        own = defaultdict(list)
        for shape, change in run:
            own[shape, change.op].append(change.after)
        for kind, found in own.items():
            values[kind].append(found)
    kinds = sorted(values, key=lambda kind: (kind[0], OPS.index(kind[1])))
    rules = SuggestedRules(Allow(_pattern(s), ops=op, to=_usual(values[s, op])) for s, op in kinds)
    records = ((shape[: shape.index("*") + 1], op) for shape, op in kinds if "*" in shape)
    judge = Judge(spec, None)
    for shape, op in dict.fromkeys(records):
        rule = AtMost(0, _pattern(shape), ops=op)
        counts = (len({p for _, c in run for p in judge.counted(rule, c)}) for run in listed)
        rules.append(AtMost(max(counts), rule.pattern, ops=op))
    return rules or SuggestedRules([Forbid("**")])


def _read_run(run: Sequence[Any], spec: Spec) -> list[tuple[Path, Change]]:
    """Each change, with its path as the keys of a pattern."""
    if isinstance(run, list | tuple) and all(isinstance(item, Change) for item in run):
        # Rules look inside a JSON value, which the journal gives as one change.
        kept = (c for c in run if not spec.hides(c.path))
        parts = (p for c in kept for p in changes_between(Differ(spec), c.before, c.after, c.path))
        return [(_shape_in_database(change), change) for change in parts]
    if not isinstance(run, tuple | list) or len(run) != 2:
        raise TypeError(
            "Each run is a list of Changes or a pair (start, final). For one run, pass [run]."
        )
    tables = _Tables(spec, run)
    return [(tables.shape(c.path), c) for c in changes_between(Differ(spec), *run)]


def _shape_in_database(change: Change) -> Path:
    has_row = len(change.path) > 2 or change.op != "update"
    return tuple(
        key if isinstance(key, str) and not (index == 1 and has_row) else "*"
        for index, key in enumerate(change.path)
    )


class _Tables:
    """Tells the keys of records from the names of fields, in a pair of states."""

    def __init__(self, spec: Spec, states: Sequence[Any]) -> None:
        self._spec = spec
        self._known: dict[Path, tuple[list[Any], bool]] = {(): self._look((), states)}

    def shape(self, path: Path) -> Path:
        keys = []
        for length, key in enumerate(path):
            if (here := path[:length]) not in self._known:
                holders = self._known[here[:-1]][0]
                self._known[here] = self._look(here, [child(h, here[-1]) for h in holders])
            keys.append("*" if self._known[here][1] or not isinstance(key, str) else key)
        return tuple(keys)

    def _look(self, path: Path, values: Sequence[Any]) -> tuple[list[Any], bool]:
        """The opened values, and whether they are a table: records that have fields in common."""
        opened = [as_table(value, self._spec, path) for value in values]
        rows = [
            as_table(row, self._spec, (*path, key))
            for table in opened
            if isinstance(table, dict)
            for key, row in islice(table.items(), 20)
        ]
        are_records = all(
            isinstance(row, dict) and not SCALARS.isdisjoint(map(type, row.values()))
            for row in rows
        )
        return opened, bool(rows and are_records and set.intersection(*map(set, rows)))


def _pattern(keys: Path) -> PathPattern:
    return keys if any("." in key or not key for key in keys) else ".".join(keys)


def _usual(runs: list[list[Any]]) -> Any:
    """A `to` for the new values of some runs, as far as they repeat."""
    if all(isinstance(value, dict) for run in runs for value in run):
        shared = [name for name in runs[0][0] if all(name in row for run in runs for row in run)]
        fields = {name: _usual([[row[name] for row in run] for run in runs]) for name in shared}
        return {name: to for name, to in fields.items() if to is not ANY_VALUE} or ANY_VALUE
    if not all(isinstance(value, str | bool | None) for run in runs for value in run):
        return ANY_VALUE
    seen = Counter(value for run in runs for value in dict.fromkeys(run))
    if min(seen.values()) < _RUNS_FOR_A_VALUE or len(seen) > _MOST_VALUES:
        return ANY_VALUE
    return OneOf(*sorted(seen, key=repr)) if len(seen) > 1 else next(iter(seen))
