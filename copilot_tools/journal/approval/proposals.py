"""What a person is shown of a transaction that needs approval, and what the agent is told."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._text import plural, printable, shorten
from ...verify.diff.paths import Path, show_path
from ...verify.diff.values import ABSENT
from ...verify.expect.changes import Change
from ...verify.report.redaction import Redactor
from ...verify.report.render import show_value
from ...verify.report.result import as_json
from ...verify.spec import Spec
from ..errors import REFUSAL_MARK
from ..evidence import Written, as_values
from ..goals import fingerprint
from ..net import net
from ..rows import Entry, Table, by_table
from ..store import Store
from .fingerprints import Normaliser
from .notes import Note
from .rule_check import Finding, changes_in

ACTION = "commit_changes"
MOST_ROWS_SHOWN = 1000
_MOST_LINES = 10
_NEVER_MADE = (
    "A change that needed approval was never made. A tool must let GraphInterrupt through, or "
    "nobody is asked."
)


def _redactor(findings: Sequence[Finding]) -> Redactor:
    return Redactor(pattern for finding in findings for pattern in finding.guard.spec.redacted)


def _lines(changes: Sequence[Change], redactor: Redactor, *, has_values: bool) -> list[str]:
    """A line for each of the first changes. Those for an agent have no values."""
    lines = []
    for change in changes[:_MOST_LINES]:
        redactor.learn(change.before, change.path)
        redactor.learn(change.after, change.path)
        values = _values(change, redactor) if has_values else ""
        lines.append(f"  {change.op} {shorten(show_path(change.path), 120)}{values}")
    return lines + [f"  … and {len(changes) - _MOST_LINES} more"] * (len(changes) > _MOST_LINES)


def _values(change: Change, redactor: Redactor) -> str:
    before = show_value(redactor.shown(change.before, change.path))
    after = show_value(redactor.shown(change.after, change.path))
    return {"insert": f": {after}", "update": f" from {before} to {after}", "delete": ""}[change.op]


def _text(lines: Iterable[str], redactor: Redactor) -> str:
    return "\n".join([printable(redactor.scrub(line)) for line in list(lines)])


def refusal_text(findings: Sequence[Finding]) -> str:
    """Which rules a transaction breaks, and with which changes."""
    redactor = _redactor(findings)
    lines = [f"{REFUSAL_MARK}this transaction, and stored nothing of it."]
    for rule, changes in {r: c for finding in findings for r, c in finding.broken.items()}.items():
        lines += [f"Broken rule: {rule}", *_lines(changes, redactor, has_values=False)]
    return _text(lines, redactor)


def read_decision(answer: Any) -> tuple[str | None, str]:
    """`approve`, `reject` or `None`, and the person's message."""
    match answer:
        case {"decisions": [{"type": "approve" | "reject" as kind} as decision]}:
            return kind, str(decision.get("message") or "")
    return None, ""


def _rows(store: Store, entries: Sequence[Entry]) -> list[tuple[Table, Written]]:
    tables = by_table(net(entries)).items()
    return [(table, row) for table, own in tables for row in as_values(store, table, own)]


class Proposal:
    """A whole transaction, some of which an `Ask` covers."""

    def __init__(
        self,
        store: Store,
        asking: Sequence[Finding],
        entries: Sequence[Entry],
        earlier: Sequence[Entry],
    ) -> None:
        """`earlier` is what the same step has committed already."""

        def is_ignored(path: Path) -> bool:
            return all(finding.guard.spec.hides(path) for finding in asking)

        asked = {path: rule for finding in asking for path, rule in finding.asked.items()}
        self._rules = list(dict.fromkeys(asked.values()))
        self._redactor = _redactor(asking)
        asked_rows = {path[:2] for path in asked}
        asked_tables = {path[0] for path in asked}

        def is_asked(table: Table, row: Written) -> bool:
            return (
                (table.label, row.key) in asked_rows if table.key else table.label in asked_tables
            )

        rows = _rows(store, entries)
        normaliser = Normaliser(store, rows, _rows(store, earlier), is_ignored)
        self._rows = sorted(rows, key=lambda pair: not is_asked(*pair))
        self._parts: list[str] = []
        """A fingerprint of each change that needs approval, whatever value it replaces."""
        whole = []
        columns = defaultdict(list)
        cells = {path[:3] for path in asked}
        for table, row in self._rows:
            path = table.label, row.key
            if is_ignored(path) or (
                row.columns and all(is_ignored((*path, c)) for c in row.columns)
            ):
                continue
            fields = normaliser.row(table, row)
            whole.append(fingerprint([table.label, fields]))
            for column, values in fields.items():
                columns[f"{table.label}.*.{column}"].append(fingerprint(values))
            if is_asked(table, row):
                own = [c for c in row.columns if (*path, c) in cells and c in fields]
                self._parts += _parts(table, row, fields, own)
        self.fingerprint = fingerprint(sorted(whole))
        self._columns = {name: fingerprint(sorted(found)) for name, found in columns.items()}

    def repeats(self, note: Note) -> bool:
        """Whether it makes any change that the question, or the rejection, was about."""
        return not set(self._parts).isdisjoint(note.facts["parts"])

    def question(self, place: list[Any]) -> Note:
        facts = {"parts": self._parts, "columns": self._columns, "place": place}
        return Note("question", {"text": _NEVER_MADE, **facts}, self.fingerprint)

    def rejection(self, question: Note, reason: str) -> Note:
        lines = [
            f"{REFUSAL_MARK}this transaction, because a person rejected it. Nothing of it was "
            "stored. Do not try this change again.",
            *([f"Their reason: {shorten(reason, 1000)}"] if reason else []),
            *_lines(self._changes(), self._redactor, has_values=False),
        ]
        parts = [*question.facts["parts"], *self._parts] if not self.repeats(question) else None
        facts = {"text": _text(lines, self._redactor), "parts": parts or question.facts["parts"]}
        return Note("rejection", facts, "")

    def _changes(self) -> list[Change]:
        paths = (((table.label, row.key), row) for table, row in self._rows)
        return [change for path, row in paths for change in changes_in(path, row, Spec())]

    def request(
        self, last: Note | None = None, decision: tuple[str | None, str] = (None, "")
    ) -> dict[str, Any]:
        """The interrupt's value. `last` is the step's latest question, which got `decision`."""
        shown = self._rows[:MOST_ROWS_SHOWN]
        redactor = self._redactor
        for table, row in shown:
            for side in (row.before, row.after):
                redactor.learn(side, (table.label, row.key))
        lines = [*self._rules, *_lines(self._changes(), redactor, has_values=True)]
        if omitted := len(self._rows) - len(shown):
            lines.append(f"Approval also covers {plural(omitted, 'row')} too many to list.")
        if last and decision[0] is None:
            lines.append(
                'The last answer was not {"decisions": [{"type": "approve" or "reject"}]}.'
            )
        elif last and decision[0] == "approve":
            lines.append(self._why_again(last.facts["columns"]))
        args = {"changes": [self._shown(table, row) for table, row in shown]}
        return {
            "action_requests": [
                {"name": ACTION, "args": args, "description": _text(lines, redactor)}
            ],
            "review_configs": [{"action_name": ACTION, "allowed_decisions": ["approve", "reject"]}],
        }

    def _why_again(self, approved: Mapping[str, str]) -> str:
        names = [
            n for n in {**approved, **self._columns} if approved.get(n) != self._columns.get(n)
        ]
        if not names:
            return (
                "The last approval does not cover this, since it was used or may have been stale."
            )
        return f"This differs from the change that was approved last, in {', '.join(names[:10])}."

    def _shown(self, table: Table, row: Written) -> dict[str, Any]:
        path = table.label, row.key
        op = "insert" if row.before is ABSENT else "delete" if row.after is ABSENT else "update"
        before, after = (self._redactor.shown(side, path) for side in (row.before, row.after))
        keys = [table.label, self._redactor.shown_key(row.key)]
        shown: dict[str, Any] = as_json({"op": op, "path": keys, "before": before, "after": after})
        return shown


def _parts(table: Table, row: Written, fields: Mapping[str, Any], columns: list[str]) -> list[str]:
    if row.before is ABSENT:
        return [fingerprint([table.label, fields])]
    key = [fields[column] for column in table.key or fields]
    if row.after is ABSENT:
        return [fingerprint([table.label, key])]
    columns = columns or [column for column in row.columns if column in fields]
    return [fingerprint([table.label, key, column, fields[column][1]]) for column in columns]
