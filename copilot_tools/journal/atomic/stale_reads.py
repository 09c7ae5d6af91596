"""Keep a tool from overwriting a value that another attempt has committed since the tool read it.

An attempt's writes are unseen for as long as its model thinks. Without this, two tools that each
read a number, add to it in Python and write it back would nearly always lose one of the additions.
"""

import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from ...verify.diff.paths import show_path
from ..approval.fingerprints import is_now
from ..capture.statements import Statement
from ..errors import REFUSAL_MARK, Refused
from ..rows import Entry
from ..store import Store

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

    def __init__(self, earlier: Sequence[str], began: float) -> None:
        """`earlier` were read before a pause, by an attempt that `began` at this time."""
        self._read_at = dict.fromkeys(earlier, -inf)
        self._began = began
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
                self._read_at = {
                    w: at for w, at in self._read_at.items() if w not in self._outdated
                }
                self._outdated = set()
            self._read_at = dict.fromkeys(words, time.monotonic()) | self._read_at

    def end_transaction(self) -> None:
        self._locked = set()
        self._overwritten = {}

    @property
    def names(self) -> list[str]:
        return sorted(word for word in self._read_at if not word[0].isdigit())

    @property
    def may_be_stale(self) -> bool:
        since = min(self._read_at.values(), default=inf) if self._overwritten else inf
        return since == -inf or (since < inf and bool(_commits_after(since)))

    def _others(self, store: Store) -> Iterator[tuple[Commit, Entry]]:
        """What other attempts have committed since the first read."""
        since = min(self._read_at.values())
        others = {commit.path: commit for commit in _commits_after(since)}
        if since == -inf:  # those of an earlier process too
            done = f"state in ('done', 'sending') and changed_at > {self._began}"
            found = f"select scope from {store.attempts_table} where {done} and kind like 'task%'"
            others = {path: others.get(path, Commit(path, 0)) for (path,) in store.query(found)}
        listed = list(others.values())
        for start in range(0, len(listed), 200):
            group = listed[start : start + 200]
            theirs = f"({' or '.join(store.under(commit.path) for commit in group)})"
            for path, entry in store.entries_with_scopes(theirs, strict=False):
                yield next(commit for commit in group if path.startswith(commit.path)), entry

    def refuse_if_stale(self, store: Store, own: str) -> None:
        """`own` is a condition for the entries of the open transaction."""
        views = [label.rpartition(".")[2].lower() for label in store.unrecorded_tables()]
        moved = set()
        for commit, entry in self._others(store):
            read_at = min(self._read_at.get(name, inf) for name in (_name(entry), *views))
            if commit.ended_at > read_at and entry.old and entry.new:
                moved |= {(entry.table.identity(entry.row), column) for column in entry.changed()}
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


def _commits_after(moment: float) -> list[Commit]:
    return [commit for commit in commits.copy() if commit.ended_at > moment]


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
