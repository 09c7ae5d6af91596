"""The files that an expectation or a rule names, which are watched even if git ignores them."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ...diff.details import MODES
from ...diff.paths import Selector
from ...expect.changes import parts_of
from ...expect.matchers import NewRecords
from ...rules.kinds import OPS, Allow, PathRule
from ...spec import Spec


def files_in(goals: Iterable[Any]) -> dict[str, Any]:
    """Each file that these expectations name, with what is expected of it."""
    found: dict[str, Any] = {}
    for goal in goals:
        if isinstance(goal, Mapping | NewRecords):
            found |= {key: item for key, item in parts_of(goal)[1].items() if isinstance(key, str)}
    return found


class Named:
    """Some files by their paths, and those that the patterns of a spec end on.

    `tests` and `tests/*` name that folder, and not the `__pycache__` in it.
    """

    def __init__(self, files: Mapping[str, Any], spec: Spec) -> None:
        modes = files.get(MODES)
        self._files = {*files, *(modes if isinstance(modes, Mapping) else ())}
        self._folders = {name[: s.end()] for name in self._files for s in re.finditer("/", name)}
        limits = [r.selector for r in spec.rules.of_kind(PathRule) if not _allows_anything(r)]
        paths = (re.sub(r"(^|/)[*/]*$", "", s.file_path) for s in (*limits, *spec.redacted))
        self._patterns = {path: Selector((path,), has_globs=True) for path in paths if path}

    def __contains__(self, name: str) -> bool:
        own = name.rpartition("/")[2]
        return name in self._files or any(
            selector.selects((name,)) and fnmatchcase(own, path.rpartition("/")[2])
            for path, selector in self._patterns.items()
        )

    def may_be_inside(self, folder: str) -> bool:
        """Whether something in this folder, whose name ends with a slash, may be named."""
        for path in self._patterns:
            start, wildcard, _ = path.partition("*")
            if start.startswith(folder) or (wildcard and folder.startswith(start)):
                return True
        return folder in self._folders


def _allows_anything(rule: PathRule) -> bool:
    """Such a rule cannot be broken, so it need not see a file."""
    return isinstance(rule, Allow) and rule.ops == OPS and not rule.has_condition
