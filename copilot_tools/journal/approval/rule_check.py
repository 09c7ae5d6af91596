"""Judge one transaction by the rules of one scope, in the light of what that scope did before."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakValueDictionary

from ...verify.diff.differ import Differ
from ...verify.diff.paths import Path, path_text
from ...verify.diff.values import ABSENT, SCALARS, leaf_identity
from ...verify.expect.changes import Change
from ...verify.plans.clocks import is_time
from ...verify.report.redaction import reveal
from ...verify.rules.broken import changes_between, the_count
from ...verify.rules.judge import Judge, change_at, makes
from ...verify.rules.kinds import RuleSet, fields_in
from ...verify.spec import Spec
from ..evidence import Written, as_values
from ..net import net
from ..rows import Cell, Entry, Table, by_table
from ..store import Store

RowId = tuple[Table, tuple[Cell, ...]]
_up_to_date: WeakValueDictionary[str, "Guard"] = WeakValueDictionary()
"""For each path, the guard whose memory of it can be trusted: the last one that judged it."""
_numbers = count()
_BEYOND_APPROVAL = (
    "A tool call may not alter what a person has approved in it. What was approved is stored, and "
    "the call may have acted on it, so do not make that call again."
)


def forget_all() -> None:
    """Make each guard read its scope again, after an undo or a commit that failed."""
    _up_to_date.clear()


class _Row(NamedTuple):
    """All that a scope has done to one row, and the paths that each `AtMost` counts for it."""

    entries: list[Entry]
    counted: list[tuple[int, Path]]


@dataclass
class Finding:
    """What a guard makes of a transaction."""

    guard: "Guard"
    broken: dict[str, list[Change]] = field(default_factory=dict)
    """Each broken rule in words, with the changes that break it."""
    asked: dict[Path, str] = field(default_factory=dict)
    """Each change that needs approval, with the rule in words."""
    rows: dict[RowId, _Row] = field(default_factory=dict)


class Guard:
    """The rules of one scope.

    It remembers the scope's writes, so that a commit costs the same however many came before. The
    database lets one guarded transaction commit at a time, which also protects that memory.
    """

    def __init__(self, path: str, spec: Spec, undo: Callable[[str], None] | None = None) -> None:
        """`undo` undoes the entries that meet an SQL condition."""
        self.path = path
        self.undo = undo
        self.spec = replace(spec, rules=spec.rules.before_commit())
        self._is_shared = False
        self._rows: dict[RowId, _Row] = {}
        self._counts: list[Counter[Path]] = []

    def __getstate__(self) -> dict[str, Any]:
        """Once it goes to another process, no copy sees every write, and none may remember."""
        self._is_shared = True
        return {**vars(self), "undo": None, "_rows": {}, "_counts": []}

    def catch_up(self, store: Store, own_mark: str) -> None:
        """Read what the scope committed before the transaction whose paths hold `own_mark`."""
        if not self._is_shared and _up_to_date.get(self.path) is self:
            return
        _up_to_date[self.path] = self
        self._rows = {}
        self._counts = [Counter() for _ in self.spec.rules.at_most]
        others = f"{store.under(self.path)} and {store.position}(scope, '{own_mark}') = 0"
        earlier = net(entry for _, entry in store.entries_with_scopes(others, strict=False))
        rows = {name: _Row(entries, []) for name, entries in _by_row(earlier).items()}
        if self.spec.rules.at_most:
            judge, found = self._read(store, earlier)
            for name, changes in found:
                rows[name].counted.extend(self._counted(judge, changes))
        self.remember(rows)

    def remember(self, rows: dict[RowId, _Row]) -> None:
        for name, row in rows.items():
            for number, path in self._rows[name].counted if name in self._rows else ():
                counts = self._counts[number]
                counts[path] -= 1
                if not counts[path]:
                    del counts[path]
            for number, path in row.counted:
                self._counts[number][path] += 1
            self._rows[name] = row

    def judge(
        self,
        store: Store,
        own: list[Entry],
        task_changes: Sequence[Any],
        approved: Collection[RowId] = (),
    ) -> Finding:
        """`own` is the transaction's net entries, and `task_changes` those of the tasks in it.

        `approved` are the rows of which a person has approved a write in the running tool call.
        """
        finding = Finding(self)
        rules = self.spec.rules
        latest = _by_row(own)
        again = []
        for name, entries in latest.items():
            if name in self._rows and (earlier := self._rows[name].entries):
                again += entries
                entries = _one_after_another(earlier, entries)
            finding.rows[name] = _Row(entries, [])
        # Others saw the earlier writes, so what is done to those is also judged by itself.
        judge_of_later, found = self._read(store, again)
        later: dict[RowId, list[Change]] = {}
        for name, changes in found:
            later.setdefault(name, []).extend(changes)
            for change in changes:
                self._is_stopped(judge_of_later, change, finding)
        whole = [entry for row in finding.rows.values() for entry in row.entries]
        judge, found = self._read(store, whole)
        for name, changes in found:
            finding.rows[name].counted.extend(self._counted(judge, changes))
            if later.get(name) == []:  # it has changed only what is ignored
                continue
            for change in changes:
                is_of_field = name in later and len(change.path) > 2
                if is_of_field and change.path[2] not in latest[name][0].changed():
                    continue
                if self._is_stopped(judge, change, finding):
                    continue
                if not rules.allow or judge.allows(change):
                    continue
                if not self._is_expected(change, task_changes):
                    finding.broken.setdefault(rules.not_allowed(), []).append(change)
        for name in (name for name in later if name in approved):
            self._never_ask_twice(judge_of_later, name[0], later[name], finding)
        self._check_counts(finding)
        return finding

    def _is_stopped(self, judge: Judge, change: Change, finding: Finding) -> bool:
        if forbidding := judge.forbidding(change):
            changes = finding.broken.setdefault(str(forbidding), [])
            changes += [change] * (change not in changes[:10])
        elif ask := judge.asking(change):
            finding.asked[change.path] = str(ask)
        else:
            return False
        return True

    def _never_ask_twice(
        self, judge: Judge, table: Table, changes: list[Change], finding: Finding
    ) -> None:
        """Let through or refuse these changes to a row that was approved in the running tool call.

        A second pause would run the call again, with all that it did on the strength of the first.
        """
        if not changes:
            return
        row = changes[0].path[: 2 if table.key else 1]  # with no key, it comes back as another row
        asked = [path for path in finding.asked if path[: len(row)] == row]
        for path in asked:
            del finding.asked[path]
        if asked and not all(_completes_row(judge, each, self.spec.rules) for each in changes):
            finding.broken.setdefault(_BEYOND_APPROVAL, []).extend(changes)

    def _is_expected(self, change: Change, task_changes: Sequence[Any]) -> bool:
        spec = self.spec
        goals = [
            reveal(g, change.after) if spec.redacted else g for g in spec.goals or task_changes
        ]
        return any(makes(g, change, spec, is_whole=spec.expected is not None) for g in goals)

    def _counted(self, judge: Judge, changes: Sequence[Change]) -> list[tuple[int, Path]]:
        return [
            (number, path)
            for number, rule in enumerate(self.spec.rules.at_most)
            for change in changes
            for path in judge.counted(rule, change)
        ]

    def _check_counts(self, finding: Finding) -> None:
        steps: defaultdict[int, dict[Path, int]] = defaultdict(dict)
        for name, row in finding.rows.items():
            earlier = self._rows[name].counted if name in self._rows else ()
            for step, counted in ((-1, earlier), (1, row.counted)):
                for number, path in counted:
                    steps[number][path] = steps[number].get(path, 0) + step
        for number, own in steps.items():
            rule = self.spec.rules.at_most[number]
            counts = self._counts[number]
            growth = sum(bool(counts[path] + step) - (path in counts) for path, step in own.items())
            if growth > 0 and len(counts) + growth > rule.n:
                paths = [p for p in {**counts, **own} if counts[p] + own.get(p, 0)]
                finding.broken[f"{rule} {the_count(paths, 'would be')}"] = []

    def _read(
        self, store: Store, entries: Sequence[Entry]
    ) -> tuple[Judge, list[tuple[RowId, list[Change]]]]:
        """A judge that knows these entries' rows, and each entry's changes."""
        start: dict[str, Any] = {}
        final: dict[str, Any] = {}
        found = []
        for table, own in by_table(entries).items():
            for entry, written in zip(own, as_values(store, table, own), strict=True):
                key = written.key if table.key else f"<row {next(_numbers)}>"
                start.setdefault(table.label, {})[key] = written.before
                final.setdefault(table.label, {})[key] = written.after
                changes = changes_in((table.label, key), written, self.spec)
                found.append((table.identity(entry.row), changes))
        return Judge(self.spec, final, start), found


def _completes_row(judge: Judge, change: Change, rules: RuleSet) -> bool:
    """Whether the change is like a receipt or a status, and not like an amount or a payee."""
    if len(change.path) == 2:  # the whole row
        return False
    table, _, column, *_ = change.path
    asks = [ask for ask in rules.ask if ask.selector.leads_on(path_text((table,)))]
    if any(column in (*fields_in(ask), ask.selector.keys[-1]) for ask in asks):
        return False
    if change.before in (None, ABSENT) or (is_time(change.before) and is_time(change.after)):
        return True
    is_flag = (change.before, change.after) == (0, 1)  # SQLite has no booleans
    if type(change.before) in (int, float, Decimal, UUID) and not is_flag:
        return False
    ask = judge.asking(change)
    is_free = not rules.allow and (ask is None or bool(fields_in(ask)))
    return is_free or judge.allows(change)


def changes_in(path: Path, row: Written, spec: Spec) -> list[Change]:
    """The changes to the row at `path`, as a comparison of two snapshots would give them."""
    if spec.ignored and spec.hides(path):
        return []
    if row.before is ABSENT or row.after is ABSENT:
        return [change_at(path, row.before, row.after)]
    changes = []
    for column in row.columns:
        here = (*path, column)
        before = row.before[column]
        after = row.after[column]
        if spec.ignored or type(before) not in SCALARS or type(after) not in SCALARS:
            changes += changes_between(Differ(spec), before, after, here)
        elif leaf_identity(before) != leaf_identity(after):
            changes.append(Change(here, "update", before, after))
    return changes


def _by_row(entries: Iterable[Entry]) -> dict[RowId, list[Entry]]:
    rows: dict[RowId, list[Entry]] = {}
    for entry in entries:
        rows.setdefault(entry.table.identity(entry.row), []).append(entry)
    return rows


def _one_after_another(earlier: list[Entry], later: list[Entry]) -> list[Entry]:
    """The net of two transactions' entries for one row. Unlike in `net`, their order is certain."""
    first = earlier[0]
    last = later[0]
    if not first.table.key:
        return net([*earlier, *later])
    if first.old is None and last.old is None:  # someone else deleted it in between
        return later
    between = last.old or last.row
    old = first.old and {**between, **{column: first.old[column] for column in first.changed()}}
    return [] if old == last.new else [Entry(first.table, old, last.new)]
