"""Version 1 of a turn's start and of a task's baseline, which listed a database differently."""

from collections.abc import Collection
from typing import Any


def upgrade_watch(saved: list[Any]) -> list[Any]:
    """Whether a saved watch is partial, its start, whether that hides values, and its version."""
    return [*saved, False, 1] if len(saved) == 2 else [*saved, 2]


def upgrade_tables(start: Any, now: Any, parts: Collection[str], attached: Collection[str]) -> Any:
    """The start with the tables that a snapshot has today.

    Version 1 also listed `parts`: partitions, and the tables in which a search index is kept. It
    did not read the `attached` databases' tables, so the run was never asked to answer for those.
    """
    if not parts and not attached:
        return start
    tables = {name: rows for name, rows in start.items() if name not in parts}
    return tables | {name: now[name] for name in attached if name in now}
