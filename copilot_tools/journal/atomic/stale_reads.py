"""Keep a tool from overwriting a value that another attempt has committed since the tool read it.

An attempt's writes are unseen for as long as its model thinks. Without this, two tools that each
read a number, add to it in Python and write it back would nearly always lose one of the additions.
"""

import re
import time
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from ...verify.diff.paths import show_path
from ..approval.fingerprints import is_now
from ..capture.statements import Statement
from ..errors import REFUSAL_MARK, Refused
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


class Reads:
    """What the tools of one attempt have read, by the words of their statements."""

    def __init__(self) -> None:
        self._read_at: dict[str, float] = {}
        self._in_transaction: set[str] = set()
        self._overwritten: dict[str, set[str]] = {}
        """The columns of each table that the open transaction has set without regard to them."""
        self._since = inf

    def note(self, statement: Statement) -> None:
        if statement.may_write:
            columns = _set_outright(statement.code)
            for table in statement.targets & self._read_at.keys() if columns else ():
                self._overwritten.setdefault(table, set()).update(columns)
                self._since = min(self._since, self._read_at[table])
            return
        words = _words(statement.code)
        # A read that locks its rows has waited for the other attempt.
        now = inf if statement.takes_locks else time.monotonic()
        self._read_at |= dict.fromkeys(words - self._in_transaction, now)
        if statement.takes_locks:
            self._read_at |= dict.fromkeys(words, now)
        self._in_transaction |= words

    def end_transaction(self) -> None:
        self._in_transaction = set()
        self._overwritten = {}
        self._since = inf

    def others_since(self) -> list[str]:
        """The paths of the attempts that may have committed between a read and its write."""
        if self._since == inf:
            return []
        return [commit.path for commit in commits.copy() if commit.ended_at > self._since][-500:]

    def refuse_if_stale(self, store: Store, own: str, others: list[str]) -> None:
        """`own` is a condition for the entries of the open transaction."""
        theirs = f"({' or '.join(map(store.under, others))})"
        moved = {
            (entry.table.identity(entry.row), column)
            for _, entry in store.entries_with_scopes(theirs, strict=False)
            if entry.old and entry.new
            for column in entry.changed()
        }
        for _, entry in store.entries_with_scopes(own, strict=False) if moved else ():
            table = entry.table
            overwritten = self._overwritten.get(table.name.lower(), set())
            for column in (column for column in entry.row if column.lower() in overwritten):
                if (table.identity(entry.row), column) not in moved:
                    continue
                if not is_now(store.values(table, [entry.row])[0][column]):
                    path = show_path((*store.path_of(table, entry.row), column))
                    raise Refused(
                        f"{REFUSAL_MARK}this transaction, because another task has changed {path} "
                        "since it was read. Nothing of it was stored. Read it again, and try again."
                    )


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
