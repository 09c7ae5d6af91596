"""The settings that a tool's statements change, such as `search_path` or a tenant's id."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ..capture.scopes import segment

_SEGMENT = "@settings-"
_SET = re.compile(
    r"(?:^|;|\*/|\n)\s*(?:re)?set\s+(local\s+|session\s+(?!authorization|characteristics))?"
    r"(time\s+zone|session\s+authorization|xml\s+option|[\w.\"]+)"
)
_SET_CONFIG = re.compile(r"\bset_config\s*\(\s*(?:'([\w.]+)')?")
_FOR_THE_SESSION = re.compile(r",\s*false\s*\)")
_NAME = re.compile(r"[a-z_]\w*(\.[a-z_]\w*)+|search_path|role|timezone|\w+_timeout", re.ASCII)
_SPELLINGS = {
    "time zone": "timezone",
    "schema": "search_path",
    "names": "client_encoding",
    "xml option": "xmloption",
    "session authorization": "session_authorization",
}
_NO_SETTINGS = ("transaction", "constraints", "session", "all")
_LONGEST_SEGMENT = 1200
"""A path must fit into an entry of the index."""


def changed_by(sql: str, parameters: Any) -> dict[str, bool]:
    """The names that a statement sets, each with whether that lasts only for its transaction."""
    sql = sql.lower()
    found = {}
    for duration, spelling in _SET.findall(sql):
        name = " ".join(spelling.replace('"', "").split())
        if name not in _NO_SETTINGS:
            found[_SPELLINGS.get(name, name)] = duration.startswith("local")
    is_local = not _FOR_THE_SESSION.search(sql)
    for name in _SET_CONFIG.findall(sql):
        found |= dict.fromkeys([name] if name else _names_among(parameters), is_local)
    return found


def _names_among(parameters: Any) -> list[str]:
    values = parameters.values() if isinstance(parameters, Mapping) else parameters or ()
    texts = (value.lower() for value in values if isinstance(value, str))
    return [text for text in texts if _NAME.fullmatch(text)]


def matters_to_triggers(name: str) -> bool:
    return "." in name or name in ("search_path", "timezone", "role")


def as_segment(values: Mapping[str, str | None]) -> str:
    """A part of a path that holds these settings, so that an undo can run under them too."""
    kept = sorted(((n, v) for n, v in values.items() if v), key=lambda pair: len(pair[1]))
    while len(text := segment(json.dumps(dict(kept)))) > _LONGEST_SEGMENT:
        kept.pop()
    return f"{_SEGMENT}{text}" if kept else ""


def in_path(path: str) -> dict[str, str]:
    _, _, rest = path.partition(f"/{_SEGMENT}")
    return json.loads(unquote(rest.partition("/")[0])) if rest else {}
