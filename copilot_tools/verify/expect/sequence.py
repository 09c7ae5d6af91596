"""The changes that several tasks come to, when they are made one after another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..diff.differ import Differ
from ..diff.paths import Path
from ..diff.values import ABSENT, check_depth, details_of
from .changes import Replacement, as_table, overlay, parts_of, with_key
from .matchers import Anything, NewRecords


@dataclass(frozen=True)
class _Combiner:
    differ: Differ

    def combine(self, steps: Sequence[Any], start: Any, final: Any, path: Path) -> Any:
        check_depth(path)
        spec = self.differ.spec
        whole = [n for n, step in enumerate(steps) if not isinstance(step, Mapping | NewRecords)]
        if len(steps) == 1 or len(steps) - 1 in whole:
            return steps[-1]
        if whole:  # what came before a deletion or a replacement no longer counts
            base = steps[whole[-1]]
            if isinstance(base, Anything):  # it allowed whatever the later steps leave alone
                base = final
            rest = self.combine(steps[whole[-1] + 1 :], base, final, path)
            return Replacement(self._written_out(base, rest, final, path))
        start = as_table(start, spec, path)
        final = as_table(final, spec, path)
        if isinstance(start, list):
            return self._on_list(steps, start, path)
        return self._on_table(steps, start, final if isinstance(final, dict) else {}, path)

    def _written_out(self, base: Any, changes: Any, final: Any, path: Path) -> Any:
        """`changes` laid over `base`, with no `NewRecords` left to be laid over the real start."""
        spec = self.differ.spec
        if not isinstance(changes, Mapping | NewRecords):
            return overlay(base, changes, spec, path)
        base = as_table(base, spec, path)
        final = as_table(final, spec, path)
        records, named = parts_of(changes)
        if not isinstance(base, list):
            old, now = (value if isinstance(value, dict) else {} for value in (base, final))
            named = {
                key: Replacement(
                    self._written_out(old.get(key, ABSENT), v, now.get(key, ABSENT), (*path, key))
                )
                for key, v in named.items()
            }
        if records:
            return self.differ.with_new_records(
                path, base, NewRecords(*records, changes=named), final
            )
        return overlay(base, named, spec, path)

    def _on_list(self, steps: Sequence[Any], start: list[Any], path: Path) -> Any:
        """Positions shift, so each step is laid over the list as the one before left it."""
        if not any(parts_of(step)[1] for step in steps):
            return NewRecords(*(record for step in steps for record in parts_of(step)[0]))
        items: Any = start
        for records, named in map(parts_of, steps):
            items = overlay(items, named, self.differ.spec, path)
            if isinstance(items, list):
                items.extend(records)
        return Replacement(items)

    def _on_table(self, steps: Sequence[Any], start: Any, final: dict[Any, Any], path: Path) -> Any:
        old = {**details_of(start), **start} if isinstance(start, dict) else {}
        records: dict[int, Any] = {}
        by_key: defaultdict[Any, list[Any]] = defaultdict(list)
        made_before: dict[Any, int] = {}
        for new, named in map(parts_of, steps):
            for key, change in named.items():
                by_key[key].append(change)
                made_before.setdefault(key, len(records))
            records.update(enumerate(new, len(records)))
        combined = {}
        for key, changes in by_key.items():
            here = (*path, key)
            now = final.get(key, ABSENT)
            combined[key] = self.combine(changes, old.get(key, ABSENT), now, here)
            if key in old or not made_before[key]:
                continue
            is_in_doubt = now is ABSENT or self._gives(combined[key], now, here)
            # The key may have been generated for a new record of an earlier step. Find which.
            for row, record in records.items():
                if row >= made_before[key]:
                    break
                made = self.combine(
                    [ABSENT, with_key(record, key, now), *changes], ABSENT, now, here
                )
                if self._gives(made, now, here) and (
                    not is_in_doubt or self._is_gone(record, final, old, path)
                ):
                    combined[key] = made
                    del records[row]
                    break
        return NewRecords(*records.values(), changes=combined) if records else combined

    def _gives(self, changes: Any, final: Any, path: Path) -> bool:
        """Whether `changes`, made where there was nothing, give `final`."""
        return self.differ.matches(overlay(ABSENT, changes, self.differ.spec, path), final, path)

    def _is_gone(self, record: Any, final: dict[Any, Any], old: dict[Any, Any], path: Path) -> bool:
        fresh = ((key, found) for key, found in final.items() if key not in old)
        return not any(self.differ.matches(with_key(record, k, v), v, (*path, k)) for k, v in fresh)


def combine(steps: Sequence[Any], start: Any, final: Any, differ: Differ) -> Any:
    """One `changes` that asks for all that `steps` ask for, in turn.

    `final` is read only to learn which key a new record was given, where a later step names it.
    """
    return _Combiner(differ).combine([{}, *steps], start, final, ())
