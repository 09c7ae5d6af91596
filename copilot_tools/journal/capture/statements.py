"""Read just enough of a SQL statement to refuse, before it runs, what cannot be recorded.

This gives an early and clear error. The check before each commit catches what text can hide.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from ...verify.worlds.tables import JOURNAL

_COMMON = r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'[^']*'"""
_NOISE = {
    "sqlite": re.compile(rf"""("[^"]*"|`[^`]*`|\[[^\]]*\])|{_COMMON}""", re.S),
    "postgresql": re.compile(
        rf"""("[^"]*")|\be'(?:[^'\\]|\\.|'')*'|(?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?\2|{_COMMON}""",
        re.S,
    ),
}
_QUOTED = r"""(?:"[^"]*")+|`[^`]*`|\[[^\]]*\]"""
_PART = re.compile(rf"(?:{_QUOTED}|[^;])+")
_NAME = rf"(?:{_QUOTED}|(?:'[^']*')+|[\w$]+)"
_LAST_NAME = rf"(?:{_NAME}\s*\.\s*)?({_NAME})"
_TARGET = re.compile(rf"\b(?:into|update(?:\s+or\s+\w+)?|delete\s+from)\b\s*{_LAST_NAME}")
_IF_MISSING = re.compile(
    rf"create\s+(?:table|(?:unique\s+)?index)\s+if\s+not\s+exists\s*{_LAST_NAME}"
)
_TEMPORARY = re.compile(
    r"create\s+temp(orary)?\s+table\b|drop\s+table\s+(if\s+exists\s+)?(pg_)?temp\.[^,]*$"
)
_DDL = r"create|alter|drop|analy[sz]e|reindex|vacuum"
_UNRECORDED = {
    "sqlite": re.compile(
        rf"({_DDL}|attach|detach)\b|(pragma\b[^=(]*\b"
        r"(?:user_version|schema_version|application_id|writable_schema|temp_store))\W*[=(]"
    ),
    "postgresql": re.compile(
        rf"({_DDL}|truncate|grant|revoke|comment|refresh|cluster|security|import|reassign|do"
        r"|commit|end|abort|rollback(?!(?:\s+\w+)?\s+to\b)|prepare\s+transaction|reset\s+all)\b"
    ),
}
_SETVAL = re.compile(r'\bsetval"?\s*\(')
_LOCKING = re.compile(r"\bfor\s+(no\s+key\s+|key\s+)?(update|share)\b|advisory_\w*lock")
_READS = re.compile(r"\(*\s*(select|show|pragma|explain|values|table|set|reset|with)\b")


class Statement(NamedTuple):
    """What is known of a statement. Names are in lower case."""

    may_write: bool
    unrecorded: str | None
    """The kind of statement, if it is one that the journal cannot record."""
    targets: frozenset[str]
    creates_if_missing: str | None
    is_rollback: bool
    verbs: frozenset[str]
    """The first word of each statement."""
    changes_settings: bool
    takes_locks: bool
    """Whether it locks rows, or takes an advisory lock, without writing."""
    control: str | None
    """In SQLite: `begin`, `lock` for one that is immediate, `commit` or `rollback`."""
    notifies: bool
    code: str
    """The statement without its strings and comments."""


def read_statement(sql: str, dialect: str) -> Statement:
    """Look at `sql`, which may hold several statements."""
    return _read_short(sql, dialect) if len(sql) < 2000 else _read(sql, dialect)


def _read(sql: str, dialect: str) -> Statement:
    def without_noise(found: re.Match[str]) -> str:
        # SQLite takes a string for a table's name, too.
        is_name = dialect == "sqlite" and re.fullmatch(r"'\w+'", found[0])
        return found[1] or (found[0] if is_name else " ")

    code = _NOISE[dialect].sub(without_noise, sql.lower())
    may_write = False
    unrecorded = None
    targets = set[str]()
    creates = None
    parts = [found.strip() for found in _PART.findall(code)]
    for part in parts:
        written = {_unquoted(name) for name in _TARGET.findall(part)}
        writes = bool(written) or not _READS.match(part)
        may_write = may_write or writes
        targets = targets | written
        if any(JOURNAL in name for name in written) or (
            dialect == "postgresql" and writes and JOURNAL in part
        ):
            unrecorded = unrecorded or "a write to the journal's own tables"
        elif optional := _IF_MISSING.match(part):
            creates = _unquoted(optional[1])
        elif (found := _UNRECORDED[dialect].match(part)) and not _TEMPORARY.match(part):
            unrecorded = unrecorded or _named(found)
    is_rollback = code.lstrip().startswith("rollback")
    may_write = may_write or bool(unrecorded)
    verbs = frozenset(verb for part in parts for verb in re.findall(r"^\w+", part))
    is_postgres = dialect == "postgresql"
    notifies = is_postgres and ("notify" in verbs or "pg_notify" in code)
    if is_postgres and _SETVAL.search(code):
        unrecorded = unrecorded or "setval(), which no rollback takes back,"
    return Statement(
        may_write or notifies,
        unrecorded,
        frozenset(targets),
        creates,
        is_rollback,
        verbs,
        changes_settings=is_postgres and bool(verbs & {"set", "reset"} or "set_config" in code),
        takes_locks=bool(_LOCKING.search(code)),
        control=None if is_postgres else _control(code),
        notifies=notifies,
        code=code,
    )


_read_short = lru_cache(maxsize=1024)(_read)


def _control(code: str) -> str | None:
    match code.replace(";", " ").split():
        case ["begin", "immediate" | "exclusive", *_]:
            return "lock"
        case ["begin", *_]:
            return "begin"
        case ["commit" | "end"] | ["commit" | "end", "transaction"]:
            return "commit"
        case ["rollback"] | ["rollback", "transaction"]:
            return "rollback"
    return None


def _named(statement: re.Match[str]) -> str:
    """The statement's first words, with its verb in capitals."""
    rest = statement.string[statement.end() :].partition("(")[0] if statement[1] else ""
    return " ".join([*statement[statement.lastindex or 0].upper().split(), *rest.split()[:2]])


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in "\"`['" else name
