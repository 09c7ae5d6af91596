"""What a person is shown of a transaction that needs approval, and what the agent is told."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from ..._text import printable, shorten
from ...verify.diff.paths import Path, show_path
from ...verify.diff.values import ABSENT
from ...verify.expect.changes import Change
from ...verify.plans import requests
from ...verify.plans.clocks import Period, is_round
from ...verify.plans.signatures import Fields, Signature, Signer, fingerprint
from ...verify.report.redaction import Redactor
from ...verify.spec import Spec
from ..errors import REFUSAL_MARK
from ..evidence import Written
from ..rows import Entry, Table
from ..store import Store
from .fingerprints import CLOCK_TOLERANCE, Normaliser, net_rows, record_changes
from .notes import Note
from .rule_check import Finding, changes_in

_MOST_LINES = 10
_NEVER_MADE = (
    "A change that needed approval was never made. A tool must let GraphInterrupt through, or "
    "nobody is asked."
)


def _redactor(findings: Sequence[Finding]) -> Redactor:
    return Redactor(pattern for finding in findings for pattern in finding.guard.spec.redacted)


def _lines(changes: Sequence[Change], redactor: Redactor) -> list[str]:
    """For an agent: a line for each of the first changes, with no values."""
    lines = []
    for change in changes[:_MOST_LINES]:
        redactor.learn(change.before, change.path)
        redactor.learn(change.after, change.path)
        lines.append(f"  {change.op} {shorten(show_path(change.path), 120)}")
    return lines + [f"  … and {len(changes) - _MOST_LINES} more"] * (len(changes) > _MOST_LINES)


def _text(lines: Iterable[str], redactor: Redactor) -> str:
    return "\n".join([printable(redactor.scrub(line)) for line in list(lines)])


def refusal_text(findings: Sequence[Finding]) -> str:
    """Which rules a transaction breaks, and with which changes."""
    redactor = _redactor(findings)
    lines = [f"{REFUSAL_MARK}this transaction, and stored nothing of it."]
    for rule, changes in {r: c for finding in findings for r, c in finding.broken.items()}.items():
        lines += [f"Broken rule: {rule}", *_lines(changes, redactor)]
    return _text(lines, redactor)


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

        rows = net_rows(store, entries)
        normaliser = Normaliser(store, rows, net_rows(store, earlier), is_ignored)
        now = time.time()
        period = Period(now - max(CLOCK_TOLERANCE, store.transaction_age()), now)
        self._signature = Signature(
            normaliser.sign(rows, Signer(period, is_ignored), is_asked), period
        )
        self._rows = sorted(rows, key=lambda pair: not is_asked(*pair))
        self._parts: list[str] = []
        """A fingerprint of each change that needs approval, whatever value it replaces."""
        whole = []
        rests = []
        columns = defaultdict(list)
        cells = {path[:3] for path in asked}
        for table, row in self._rows:
            path = table.label, row.key
            if normaliser.is_ignored(table, row):
                continue
            fields = normaliser.literal(table, row)
            whole.append(fingerprint([table.label, fields]))
            rest = normaliser.rest(table, row) if is_asked(table, row) else {}
            rests += [fingerprint([path, rest])] if rest else []
            for column, values in {**rest, **fields}.items():
                columns[f"{table.label}.*.{column}"].append(fingerprint(values))
            if is_asked(table, row):
                own = [c for c in row.columns if (*path, c) in cells and c in fields]
                self._parts += _parts(table, row, _without_clocks(fields, period), own)
        self._of_changes = fingerprint(sorted(whole))
        self.fingerprint = fingerprint(sorted(whole + rests))
        self._columns = {name: fingerprint(sorted(found)) for name, found in columns.items()}

    def is_shown_by(self, question: Note) -> bool:
        """Whether the question showed this change, and no other."""
        if question.fingerprint in ("", self.fingerprint):
            return bool(question.fingerprint)
        if "signature" not in question.facts:  # version 1 of the journal may hold such a question
            return question.fingerprint == self._of_changes
        return Signature.load(question.facts["signature"]).matches(self._signature)

    def repeats(self, note: Note) -> bool:
        """Whether it makes any change that the question, or the rejection, was about."""
        return not set(self._parts).isdisjoint(note.facts["parts"])

    def question(self, place: list[Any]) -> Note:
        facts: dict[str, Any] = {"parts": self._parts, "columns": self._columns, "place": place}
        facts |= {"signature": self._signature.save()}
        return Note("question", {"text": _NEVER_MADE, **facts}, self.fingerprint)

    def rejection(self, question: Note, reason: str) -> Note:
        lines = [
            f"{REFUSAL_MARK}this transaction, because a person rejected it. Nothing of it was "
            "stored. Do not try this change again.",
            *([f"Their reason: {shorten(reason, 1000)}"] if reason else []),
            *_lines(self._changes(), self._redactor),
        ]
        parts = [*question.facts["parts"], *self._parts] if not self.repeats(question) else None
        facts = {"text": _text(lines, self._redactor), "parts": parts or question.facts["parts"]}
        return Note("rejection", facts, "")

    def _changes(self) -> list[Change]:
        paths = (((table.label, row.key), row) for table, row in self._rows)
        return [change for path, row in paths for change in changes_in(path, row, Spec())]

    def request(self, last: Note | None = None, answer: requests.Answer | None = None) -> Any:
        """The interrupt's value. `last` is the step's latest question, which got `answer`."""
        rows = record_changes(self._rows[: requests.MOST_CHANGES_SHOWN])
        changes = requests.for_people(rows, self._redactor)
        lines = [*self._rules, *requests.listing(changes, len(self._rows))]
        if last and answer is None:
            lines.append(requests.NOT_UNDERSTOOD)
        elif last and answer and answer.type == "approve":
            lines.append(self._why_again(last))
        scrubbed = map(self._redactor.scrub, lines)
        return requests.request(requests.action(requests.ACTION, {"changes": changes}, scrubbed))

    def _why_again(self, approved: Note) -> str:
        if names := self._columns_unlike(approved):
            return f"This differs from the change that was approved last, in {names}."
        return "The last approval does not cover this, since it was used or may have been stale."

    def _columns_unlike(self, question: Note) -> str:
        shown = question.facts["columns"]
        names = [n for n in {**shown, **self._columns} if shown.get(n) != self._columns.get(n)]
        return ", ".join(names[:10])

    def never_the_same(self, question: Note) -> Note:
        """The refusal of a change that was another one after each approval."""
        text = (
            f"{REFUSAL_MARK}this transaction, because it was approved several times, and each "
            f"time it then differed, in {self._columns_unlike(question) or 'its times'}. Nothing "
            "of it was stored. A value that is new on each try belongs under `ignore`."
        )
        return Note("refusal", {"text": _text([text], self._redactor)}, "")


def _without_clocks(fields: Fields, period: Period) -> Fields:
    """So that a rejection still holds when "now + 30 days" has moved."""
    result = dict(fields)
    for column, (before, after) in fields.items():
        moment = period.moment_in(after)
        if moment and moment.may_follow_clock and not is_round(moment.seconds) and before != after:
            result[column] = before, "<now>"
    return result


def _parts(table: Table, row: Written, fields: Fields, columns: list[str]) -> list[str]:
    if row.before is ABSENT:
        return [fingerprint([table.label, fields])]
    key = [fields[column] for column in table.key or fields]
    if row.after is ABSENT:
        return [fingerprint([table.label, key])]
    columns = columns or [column for column in row.columns if column in fields]
    return [fingerprint([table.label, key, column, fields[column][1]]) for column in columns]
