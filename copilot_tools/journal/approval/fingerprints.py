"""Give written rows in a form that does not depend on which keys were generated for them."""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import UUID

from ...verify.diff.paths import Path
from ...verify.diff.values import ABSENT
from ...verify.plans.clocks import is_time
from ...verify.plans.requests import RecordChange
from ...verify.plans.signatures import UUID_TEXT, Fields, Item, Signer, fingerprint
from ...verify.worlds.tables import quote
from ..evidence import Written, as_values
from ..net import net
from ..rows import Entry, Table, by_table
from ..store import Store

CLOCK_TOLERANCE = 60
"""A time within this many seconds of the commit is taken for a reading of the clock."""
_NUMBERS = {int, float, Decimal}
_DEEPEST = 20
Rows: TypeAlias = Sequence[tuple[Table, Written]]
_RowTest: TypeAlias = Callable[[Table, Written], bool]
_Summary: TypeAlias = Callable[[Path, Fields], str]


def net_rows(store: Store, entries: Sequence[Entry]) -> list[tuple[Table, Written]]:
    tables = by_table(net(entries)).items()
    return [(table, row) for table, own in tables for row in as_values(store, table, own)]


def record_changes(rows: Rows) -> list[RecordChange]:
    return [RecordChange((t.label, r.key), r.before, r.after, r.columns) for t, r in rows]


class Normaliser:
    """Replaces each generated key, and each declared reference to one, by what its row holds."""

    def __init__(
        self,
        store: Store,
        rows: Rows,
        earlier: Rows,
        is_ignored: Callable[[Path], bool],
        generated: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """`earlier` are the rows that the same step has committed, and so will make again.

        Rows that are written from their images draw no keys, so they need `generated` as it was.
        """
        self._store = store
        self._is_ignored = is_ignored
        self._inserted = {(t, str(r.key)) for t, r in (*earlier, *rows) if r.before is ABSENT}
        self._parents = {
            (key.child, column): (parent, parent_column)
            for parent, key in store.foreign_keys()
            for column, parent_column in zip(key.columns, key.parent_columns, strict=False)
        }
        self._new: dict[tuple[Any, ...], tuple[Table, Written]] = {}
        """The rows by table, column and generated value. A UUID stands alone."""
        self.generated: dict[str, list[str]] = {}
        """For each table with new rows, the columns that the database has filled with keys."""
        for group in (earlier, rows):
            for table, new in _inserts_by_table(group).items():
                if generated is None:
                    drawn = [row.after for row in new] if group is rows else []
                    columns = store.generated_columns(table, drawn)
                else:
                    columns = list(generated.get(table.label, ()))
                self.generated[table.label] = columns
                self._note_generated(table, new, columns)

    def _note_generated(self, table: Table, new: Sequence[Written], generated: list[str]) -> None:
        # A table that is partitioned by time must have that time in its key.
        identifying = [c for c in table.key if not re.match("timestamp|date", table.types[c], re.I)]
        own_key = identifying if len(identifying) == 1 else []
        for column in dict.fromkeys([*own_key, *generated]):
            for row in () if (table, column) in self._parents else new:
                key = row.after[column]
                if isinstance(key, UUID) or (type(key) is str and re.fullmatch(UUID_TEXT, key)):
                    if not self._is_key_of_older_row(str(key)):
                        self._new[str(key),] = table, row
                elif column in generated and _can_be_key(key):
                    self._new[table, column, key] = table, row

    def _is_key_of_older_row(self, uuid: str) -> bool:
        """Then it was looked up and not generated, whether or not a foreign key says so."""
        return any(
            self._store.query(f"select 1 from {table.quoted} where {quote(*table.key)} = '{uuid}'")
            for table in self._store.catalog.included().values()
            if len(table.key) == 1 and (table, uuid) not in self._inserted
            if re.match(r"uuid|text|(var)?char|$", table.types[table.key[0]], re.I)
        )

    def _new_row(self, table: Table, column: str, value: Any) -> tuple[Table, Written] | None:
        """The new row whose generated key this value is."""
        if not _can_be_key(value):
            return None
        owner = table, column
        for _ in range(_DEEPEST):  # a row's key may itself refer to another's
            if owner not in self._parents:
                break
            owner = self._parents[owner]
        return self._new.get((*owner, value)) or self._new.get((str(value),))

    def _fields(
        self, table: Table, row: Written, summary: _Summary, seen: tuple[Path, ...] = ()
    ) -> Fields:
        path = table.label, row.key
        seen = seen or ((path,) if row.before is ABSENT else ())

        def replaced(column: str, value: Any) -> Any:
            if not (new := self._new_row(table, column, value)):
                return value
            other = new[0].label, new[1].key
            if other in seen or len(seen) > _DEEPEST:
                return "<new key>"
            return summary(other, self._fields(*new, summary, (*seen, other)))

        fields: dict[str, Any] = {}
        for column in dict.fromkeys([*table.key, *row.columns]):
            if column not in table.key and self._is_ignored((*path, column)):
                continue
            before, after = (s if s is ABSENT else s[column] for s in (row.before, row.after))
            if column in table.counters and {type(before), type(after)} <= _NUMBERS:
                amount = Decimal(str(after)) - Decimal(str(before))
                fields[column] = "<counter>", str(amount.normalize())
            else:
                fields[column] = replaced(column, before), replaced(column, after)
        return fields

    def is_ignored(self, table: Table, row: Written) -> bool:
        """Whether all of the change is."""
        path = table.label, row.key
        return self._is_ignored(path) or all(self._is_ignored((*path, c)) for c in row.columns)

    def literal(self, table: Table, row: Written) -> Fields:
        """The row's fields with the present time left out, by which a question is known again."""
        fields = self._fields(table, row, lambda _, fields: fingerprint(_without_now(fields)))
        return _without_now(fields)

    def rest(self, table: Table, row: Written) -> dict[str, Any]:
        """The other values of an updated row, which say what a change such as "released" means."""
        if ABSENT in (row.before, row.after) or (table, str(row.key)) in self._inserted:
            return {}
        left_out = {*table.key, *row.columns, *table.counters, *table.generated}
        return {
            column: value
            for column, value in row.before.items()
            if column not in left_out and not is_time(value)
            if not self._is_ignored((table.label, row.key, column))
        }

    def sign(self, rows: Rows, signer: Signer, is_shown_whole: _RowTest) -> list[Item]:
        """An item for each row. The signer learns the new keys, which calls may quote too."""

        def item(table: Table, row: Written) -> Item:
            rest = self.rest(table, row) if is_shown_whole(table, row) else {}
            fields = {column: (value, value) for column, value in rest.items()}
            return signer.sign(
                (table.label, row.key), {**fields, **self._fields(table, row, summary)}
            )

        def summary(path: Path, fields: Fields) -> str:
            return f"<key of x{signer.sign(path, fields).outline}>"

        signer.expect_new_keys({table.label for table, _ in self._new.values()})
        for name, (table, row) in self._new.items():
            outline = summary((table.label, row.key), self._fields(table, row, summary))
            signer.add_new_key(table.label, name[-1], outline)
        return [Item() if self.is_ignored(*pair) else item(*pair) for pair in rows]


def _inserts_by_table(rows: Rows) -> dict[Table, list[Written]]:
    inserted: dict[Table, list[Written]] = {}
    for table, row in rows:
        if row.before is ABSENT:
            inserted.setdefault(table, []).append(row)
    return inserted


def _can_be_key(value: Any) -> bool:
    return isinstance(value, int | str | UUID | bytes | Decimal)


def _without_now(fields: Fields) -> Fields:
    result = dict(fields)
    for column, (before, after) in fields.items():
        if is_now(after):  # someone else's write moves a clock too, which is no other change
            result[column] = (before if before is ABSENT else before is None), "<now>"
    return result


def is_now(value: Any) -> bool:
    """A time with no zone may be in UTC or local. A number may be seconds or milliseconds."""
    seconds: list[float] = []
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str) and len(value) >= len("2026-01-01 09:30"):
            value = datetime.fromisoformat(value)
        if isinstance(value, datetime):
            seconds = [value.timestamp(), value.replace(tzinfo=value.tzinfo or UTC).timestamp()]
        elif isinstance(value, int | float | Decimal):
            seconds = [float(value), float(value) / 1000]
    return any(abs(moment - time.time()) < CLOCK_TOLERANCE for moment in seconds)
