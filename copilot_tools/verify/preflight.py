"""Before any work: refuse a spec that could pass without having checked what it says."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import SetupError
from .diff.details import is_folder
from .diff.differ import Differ
from .diff.paths import Path, show_path
from .diff.values import ABSENT, check_depth
from .expect.changes import as_table, parts_of
from .expect.matchers import NewRecords
from .rules.names import check_against_snapshot
from .rules.resemblance import is_misspelling
from .rules.safeguards import redact_guards, refuse_idle, rule_guards
from .spec import Spec


class Preflight:
    """Checks specs against one world. What has fitted it once is not looked at again."""

    def __init__(self, *, reads_all: bool = True) -> None:
        """Unless it `reads_all`, it leaves the values that cannot be compared to the report."""
        self._fitting: set[str] = set()
        self._is_readable = not reads_all

    def check(
        self, spec: Spec, goals: Sequence[Any], *states: Any, is_complete: bool = True
    ) -> None:
        """Raise for a slip in a guard or a deletion, or for a value that cannot be compared.

        The first state is the start. Unless it `is_complete`, it lacks the keys that have no value.
        """
        start = states[0]
        if is_folder(start):
            spec = spec.for_folder()
        if not self._is_readable:
            differ = Differ(spec)
            differ.matches(start, start, start=start)
            for problem in unread_values(differ):
                raise SetupError(problem)
            self._is_readable = True
        if spec.expected is None:  # a whole state deletes a key by leaving it out
            self._check_deletions(spec, goals, start)
        guards = [*rule_guards(spec), *redact_guards(spec)]
        if (spec.rules or guards) and check_against_snapshot(spec, start):
            # The schema has vouched for all but the keys of rows, which come and go.
            guards = [guard for guard in guards if "*" not in "".join(guard.selector.keys[:2])]
            is_complete = False
        for guard in guards:
            if guard.label not in self._fitting:
                refuse_idle(guard, spec, states, is_complete=is_complete)
                self._fitting.add(guard.label)

    def _check_deletions(self, spec: Spec, goals: Sequence[Any], start: Any) -> None:
        """The deletion of a misspelt key would seem to be made, whatever the agent did."""
        named = [found for goal in goals for found in _named_keys(spec, goal, start, ())]
        kept = {path for path, wanted, _ in named if wanted is not ABSENT}
        paths = {path for path, *_ in named}
        for path, wanted, table in named:
            *above, name = path
            if wanted is not ABSENT or path in kept or show_path(path) in self._fitting:
                continue
            others = () if name in table or not isinstance(name, str) else table
            for key in others:
                if _is_slip(name, key) and (*above, key) not in paths:
                    raise SetupError(
                        f"`changes` deletes {show_path(path)}, which is not there, and nearly "
                        f"names {show_path((*above, key))}. Correct it, or write OneOf(ABSENT)."
                    )
            self._fitting.add(show_path(path))


def _named_keys(
    spec: Spec, changes: Any, start: Any, path: Path
) -> Iterator[tuple[Path, Any, Mapping[Any, Any]]]:
    """Each path that `changes` names, what it asks for, and the start's mapping that it is in."""
    if not isinstance(changes, Mapping | NewRecords):
        return
    check_depth(path)
    if isinstance(table := as_table(start, spec, path), dict):
        for key, wanted in parts_of(changes)[1].items():
            yield (*path, key), wanted, table
            yield from _named_keys(spec, wanted, table.get(key), (*path, key))


def _is_slip(name: str, key: Any) -> bool:
    if not isinstance(key, str) or name.count("/") != key.count("/"):
        return False
    return all(map(is_misspelling, name.split("/"), key.split("/")))


def unread_values(differ: Differ) -> Iterator[str]:
    """A sentence for each attribute that the differ could not read, and that is not ignored."""
    for path, kind in differ.unread.items():
        if not differ.spec.hides(path):
            yield (
                f"{show_path(path)} cannot be compared, because a {kind} cannot be read. If it "
                "does not matter, name it in `ignore`."
            )


def refuse_ignored_changes(spec: Spec, goals: Sequence[Any]) -> None:
    """Raise if a file, or all of a record, is both expected to change and ignored."""
    for changes in goals if spec.ignored else ():
        for path in _wholly_ignored(spec, changes, ()):
            rule = spec.hides(path)
            assert rule is not None
            raise SetupError(
                f"`changes` names {show_path(path)}, which would never be checked, because "
                f"{rule.text!r} is ignored. Narrow that `ignore`, or take this out of `changes`."
            )


def _wholly_ignored(spec: Spec, changes: Any, path: Path) -> Iterator[Path]:
    """One ignored field beside others is let through, since a record may be given whole."""
    if not isinstance(changes, Mapping | NewRecords):
        return
    check_depth(path)
    named = {(*path, key): item for key, item in parts_of(changes)[1].items()}
    hidden = [here for here in named if spec.hides(here)]
    for here, item in named.items():
        is_whole = isinstance(item, Mapping | NewRecords) or (spec.in_folder and not path)
        if here in hidden and (is_whole or len(hidden) == len(named)):
            yield here
        yield from _wholly_ignored(spec, item, here)
