"""Keep a tool from overwriting a value that another attempt has committed since the tool read it.

An attempt's writes are unseen for as long as its model thinks. Without this, two tools that each
read a number, add to it in Python and write it back would nearly always lose one of the additions.
"""

import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from ...verify.diff.paths import show_path
from ..approval.fingerprints import is_now
from ..capture.statements import Statement
from ..errors import REFUSAL_MARK, Refused
from ..rows import Entry
from ..store import Store

_PATHS_IN_A_QUERY = 200
_WORD = re.compile(r'"([^"]+)"|([\w$]+)')
_ASSIGNMENT = re.compile(r'(?:\bset\b|,)\s*("[^"]+"|[\w$]+)\s*=')
_END_OF_ASSIGNMENTS = re.compile(r"\bwhere\b|\breturning\b|;")


@dataclass
class Commit:
    """The real commit of an attempt in this process. It has no time while it is under way."""

    path: str
    ended_at: float = inf


commits = deque[Commit](maxlen=10_000)


class StaleRead(Refused):
    """A commit would overwrite what another attempt has stored since it was read."""


class Reads:
    """When the tools of one attempt first read each table, by the words of their statements."""

    def __init__(self, before_pause: Mapping[str, float]) -> None:
        self._read_at: dict[str, float] = {}
        self._before_pause = dict(before_pause)
        """The same for the reads of an earlier run, by the database's clock."""
        self._outdated: set[str] = set()
        """The tables that a tool has been told to read again."""
        self._locked: set[str] = set()
        """The tables that the open transaction has read with a lock, and so after any other."""
        self._overwritten: dict[str, set[str]] = {}
        """The columns of each table that it has set without regard to their values."""

    def note(self, statement: Statement) -> None:
        if statement.may_write:
            columns = _set_outright(statement.code)
            for table in statement.targets - self._locked if columns else ():
                self._overwritten.setdefault(table, set()).update(columns)
        elif statement.takes_locks:
            self._locked |= _words(statement.code)
        else:
            words = _words(statement.code)
            if words & self._outdated:
                for name in self._outdated:
                    self._read_at.pop(name, None)
                    self._before_pause.pop(name, None)
                self._outdated = set()
            self._read_at = dict.fromkeys(words, time.monotonic()) | self._read_at

    def end_transaction(self) -> None:
        self._locked = set()
        self._overwritten = {}

    def save(self, store: Store) -> dict[str, float]:
        """What `before_pause` must be when the attempt goes on."""
        here = time.monotonic()
        there = store.clock()
        names = (word for word in self._read_at if not word[0].isdigit())
        times = {name: there - (here - self._read_at[name]) for name in names}
        return times | self._before_pause

    @property
    def may_be_stale(self) -> bool:
        return bool(self._overwritten and (self._before_pause or self._commits_here()))

    def _commits_here(self) -> dict[str, float]:
        since = min(self._read_at.values(), default=inf)
        return {
            commit.path: commit.ended_at for commit in commits.copy() if commit.ended_at > since
        }

    def _commits_stored(self, store: Store) -> dict[str, float]:
        """Those of any process, which is slower to ask."""
        if not self._before_pause:
            return {}
        found = store.query(
            f"select scope, changed_at from {store.attempts_table} where kind like 'task%'"
            f" and state in ('done', 'sending') and changed_at > {min(self._before_pause.values())}"
        )
        return dict(map(tuple, found))

    def refuse_if_stale(self, store: Store, own: str) -> None:
        """`own` is a condition for the entries of the open transaction."""
        views = [label.rpartition(".")[2].lower() for label in store.unrecorded_tables()]
        moved = _moved(store, self._commits_here(), self._read_at, views)
        moved |= _moved(store, self._commits_stored(store), self._before_pause, views)
        for _, entry in store.entries_with_scopes(own, strict=False) if moved else ():
            table = entry.table
            overwritten = self._overwritten.get(_name(entry), ())
            for column in (column for column in entry.row if column.lower() in overwritten):
                if (table.identity(entry.row), column) not in moved:
                    continue
                if not is_now(store.values(table, [entry.row])[0][column]):
                    self._outdated |= {_name(entry), *views}
                    path = show_path((*store.path_of(table, entry.row), column))
                    raise StaleRead(
                        f"{REFUSAL_MARK}this transaction, because another task has changed {path} "
                        "since it was read. Nothing of it was stored. Read it again, and try again."
                    )


def _moved(
    store: Store, committed_at: Mapping[str, float], read_at: Mapping[str, float], views: list[str]
) -> set[object]:
    """The values that these attempts have changed after their table, or a view, was read."""
    moved = set[object]()
    paths = list(committed_at)
    for start in range(0, len(paths), _PATHS_IN_A_QUERY):
        group = paths[start : start + _PATHS_IN_A_QUERY]
        theirs = f"({' or '.join(map(store.under, group))})"
        for scope, entry in store.entries_with_scopes(theirs, strict=False):
            first_read = min(read_at.get(name, inf) for name in (_name(entry), *views))
            is_later = any(committed_at[p] > first_read for p in group if scope.startswith(p))
            if is_later and entry.old and entry.new:
                moved |= {(entry.table.identity(entry.row), column) for column in entry.changed()}
    return moved


def _name(entry: Entry) -> str:
    return entry.table.name.lower()


@lru_cache(maxsize=1024)
def _words(code: str) -> frozenset[str]:
    return frozenset(quoted or plain for quoted, plain in _WORD.findall(code))


def _set_outright(code: str) -> set[str]:
    """The columns that an UPDATE sets, apart from those like `n = n + 1`."""
    found = list(_ASSIGNMENT.finditer(code)) if "update" in code else []
    columns = set()
    for assignment, following in zip(found, [*found[1:], None], strict=False):
        rest = code[assignment.end() : following.start() if following else None]
        # A parameter may have the column's name.
        expression = re.sub(
            r"%\(\w+\)s|:\w+|\bexcluded\.\S+", "", _END_OF_ASSIGNMENTS.split(rest)[0]
        )
        if (column := assignment[1].strip('"')) not in _words(expression):
            columns.add(column)
    return columns
