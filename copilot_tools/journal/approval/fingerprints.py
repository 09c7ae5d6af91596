"""Say whether two runs of a tool made the same change, apart from new keys and the clock."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from ...verify.diff.paths import Path
from ...verify.diff.values import ABSENT
from ...verify.worlds.tables import quote
from ..evidence import Written
from ..goals import fingerprint
from ..rows import Table
from ..store import Store

CLOCK_TOLERANCE = 60
"""A time within this many seconds of the commit is taken for a reading of the clock."""
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.I)
_NUMBERS = {int, float, Decimal}
Rows = Sequence[tuple[Table, Written]]


class Normaliser:
    """Gives a transaction's rows in a form that is the same when a tool makes them again."""

    def __init__(
        self, store: Store, rows: Rows, earlier: Rows, is_ignored: Callable[[Path], bool]
    ) -> None:
        """`earlier` are the rows that the same step has committed, and so will make again."""
        self._store = store
        self._is_ignored = is_ignored
        self._inserted = {(t, str(r.key)) for t, r in (*earlier, *rows) if r.before is ABSENT}
        self._parents = {
            (key.child, key.columns[0]): parent
            for parent in store.catalog.values()
            for key in store.foreign_keys_to(parent)
            if len(key.columns) == 1 and list(key.parent_columns) == list(parent.key)
        }
        self._new: dict[tuple[Table | None, Any], tuple[Table, Written]] = {}
        """The rows whose key was generated, by table and key. A UUID needs no table."""
        for group in (earlier, rows):
            inserted: dict[Table, list[Written]] = {}
            for table, row in group:
                if row.before is ABSENT and len(table.key) == 1:
                    inserted.setdefault(table, []).append(row)
            for table, new in inserted.items():
                if (table, table.key[0]) not in self._parents:
                    keys = [row.key for row in new] if group is rows else []
                    self._note_generated(table, new, store.generates_keys(table, keys))

    def _note_generated(self, table: Table, new: Sequence[Written], by_database: bool) -> None:
        for row in new:
            if isinstance(row.key, UUID) or (type(row.key) is str and _UUID.fullmatch(row.key)):
                if not self._is_key_of_older_row(str(row.key)):
                    self._new[None, str(row.key)] = table, row
            elif by_database:
                self._new[table, row.key] = table, row

    def _is_key_of_older_row(self, uuid: str) -> bool:
        """Then it was looked up and not generated, whether or not a foreign key says so."""
        return any(
            self._store.query(f"select 1 from {table.quoted} where {quote(*table.key)} = '{uuid}'")
            for table in self._store.tables.values()
            if len(table.key) == 1 and (table, uuid) not in self._inserted
            if re.match(r"uuid|text|(var)?char|$", table.types[table.key[0]], re.I)
        )

    def _new_row(self, table: Table, column: str, value: Any) -> tuple[Table, Written] | None:
        """The new row whose generated key this value is."""
        if not isinstance(value, int | str | UUID | bytes | Decimal):
            return None
        owner = table if [column] == list(table.key) else None
        candidates = [(self._parents.get((table, column), owner), value), (None, str(value))]
        return next((self._new[name] for name in candidates if name in self._new), None)

    def _value(self, table: Table, column: str, value: Any, seen: tuple[Any, ...]) -> Any:
        """A generated key is replaced by what its row holds."""
        if new := self._new_row(table, column, value):
            name = new[0].label, new[1].key
            is_circular = name in seen or len(seen) > 20
            return "<new key>" if is_circular else fingerprint(self.row(*new, (*seen, name)))
        return "<now>" if is_now(value) else value

    def row(self, table: Table, row: Written, seen: tuple[Any, ...] = ()) -> dict[str, Any]:
        """The key's columns and the changed ones, each as `(before, after)`."""
        fields: dict[str, Any] = {}
        seen = seen or (((table.label, row.key),) if row.before is ABSENT else ())
        for column in dict.fromkeys([*table.key, *row.columns]):
            if column in table.key or not self._is_ignored((table.label, row.key, column)):
                before, after = (s if s is ABSENT else s[column] for s in (row.before, row.after))
                if column in table.counters and {type(before), type(after)} <= _NUMBERS:
                    amount = Decimal(str(after)) - Decimal(str(before))
                    fields[column] = "<counter>", str(amount.normalize())
                    continue
                after = self._value(table, column, after, seen)
                if before is not ABSENT and self._new_row(table, column, before):
                    before = self._value(table, column, before, seen)
                # Someone else's write moves a clock too, and that alone is no other change.
                is_clock = isinstance(after, str) and after == "<now>" and before is not ABSENT
                fields[column] = (before is None if is_clock else before), after
        return fields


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
