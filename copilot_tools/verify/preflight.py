"""Before any work: refuse a spec that could pass without having checked what it says."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import SetupError
from .diff.differ import Differ
from .diff.paths import Path, show_path
from .diff.values import check_depth
from .expect.changes import parts_of
from .expect.matchers import NewRecords
from .rules.names import check_against_snapshot
from .rules.safeguards import redact_guards, refuse_idle, rule_guards
from .spec import Spec


class Preflight:
    """Checks specs against one world. What has fitted it once is not looked at again."""

    def __init__(self, *, reads_all: bool = True) -> None:
        """Unless it `reads_all`, it leaves the values that cannot be compared to the report."""
        self._fitting: set[str] = set()
        self._is_readable = not reads_all

    def check(self, spec: Spec, *states: Any, is_complete: bool = True) -> None:
        """Raise for a guard that protects nothing, or for a value that cannot be compared.

        The first state is the start. Unless it `is_complete`, it lacks the keys that have no value.
        """
        if not self._is_readable:
            differ = Differ(spec)
            differ.matches(states[0], states[0], start=states[0])
            for problem in unread_values(differ):
                raise SetupError(problem)
            self._is_readable = True
        guards = [*rule_guards(spec), *redact_guards(spec)]
        if not (spec.rules or guards) or check_against_snapshot(spec, states[0]):
            return
        for guard in guards:
            if guard.label not in self._fitting:
                refuse_idle(guard, spec, states, is_complete=is_complete)
                self._fitting.add(guard.label)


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
