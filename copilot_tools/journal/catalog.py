"""The definitions of a database's tables, of which a transaction reads only those that it needs."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from .._errors import SetupError
from ..verify.rules.names import Columns, check_against_schema, first_keys
from ..verify.spec import Spec
from ..verify.worlds.tables import is_excluded
from .counters import Counters
from .rows import Table

Tables: TypeAlias = dict[tuple[str, str], Table]
"""By schema and name. A partition's name gives the table that it is a part of."""
_INTEGER = re.compile("(small|big)?int(eger)?", re.I)
_fitted_before = defaultdict[str, frozenset[str]](frozenset)
"""By a pattern's first key, the labels of tables that such patterns have fitted. It is only a hint
of where to look first."""


class Catalog:
    """The tables whose writes can be recorded, as one transaction finds them."""

    def __init__(
        self,
        read: Callable[[Collection[str] | None], Tables],
        exclude: Collection[str],
        counters: Counters,
        *,
        is_sqlite: bool,
    ) -> None:
        """`read` gives the tables with some names, or with `None` all of them."""
        self._read = read
        self._exclude = exclude
        self._counters = counters
        self._is_sqlite = is_sqlite
        self._known: Tables = {}
        self._names_read: set[str] = set()
        self._has_read_all = False

    def with_names(self, names: Iterable[str]) -> Tables:
        """The tables with these names in any schema, and those that have been read before."""
        if not self._has_read_all and (unread := set(names) - self._names_read):
            self._add(self._read(sorted(unread)))
            self._names_read |= unread
        return self._known

    def everything(self) -> Tables:
        """All of them, excluded or not. Its cost grows with the database."""
        if not self._has_read_all:
            self._known = {}
            self._add(self._read(None))
            self._has_read_all = True
        return self._known

    def _add(self, tables: Tables) -> None:
        for name, table in tables.items():
            counters = self._counters and self._counters.in_table(table, is_sqlite=self._is_sqlite)
            self._known[name] = replace(table, counters=counters) if counters else table

    def excludes(self, table: Table) -> bool:
        return is_excluded(table.label, table.schema, self._exclude)

    def included(self) -> dict[str, Table]:
        """All that are not excluded, by label."""
        return {t.label: t for t in self.everything().values() if not self.excludes(t)}

    def with_labels(self, labels: Iterable[Any]) -> dict[str, Table]:
        """Those of `included` that have these labels."""
        wanted = {label for label in labels if isinstance(label, str)}
        found = self.with_names(name for label in wanted for name in _names_in(label)).values()
        return {t.label: t for t in found if t.label in wanted and not self.excludes(t)}

    def columns(self, tables: Mapping[str, Table]) -> dict[str, Columns]:
        return {
            label: Columns.of(t.types, is_numbered, len(t.key), is_sqlite=self._is_sqlite)
            for label, t in tables.items()
            for is_numbered in [len(t.key) == 1 and bool(_INTEGER.fullmatch(t.types[t.key[0]]))]
        }

    def check_patterns(self, spec: Spec) -> None:
        """Raise for a rule or a `redact` that names a table or a column which is not recorded."""
        likely = {label for key in first_keys(spec) for label in _fitted_before[key]}
        with suppress(SetupError):  # one table that fits is enough
            check_against_schema(spec, self.columns(self.with_labels(likely)))
            return
        for key, label in check_against_schema(spec, self.columns(self.included())):
            _fitted_before[key] |= {label}

    def check_counters(self) -> None:
        """Raise for a counter that is not a column of numbers."""
        counters = self._counters
        with suppress(SetupError):  # most often they are where they were
            counters.check(self.with_labels(counters.labels).values(), is_sqlite=self._is_sqlite)
            return
        counters.check(self.included().values(), is_sqlite=self._is_sqlite)


def _names_in(label: str) -> list[str]:
    """What a table with this label may be called, since a name can have dots of its own."""
    parts = label.encode(errors="replace").decode().split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
