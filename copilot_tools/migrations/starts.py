"""Earlier versions of the snapshot in a turn's start and in a task's baseline."""

from collections.abc import Collection, Mapping
from typing import Any


def upgrade_watch(saved: list[Any]) -> list[Any]:
    """Whether a saved watch is partial, its start, whether that hides values, and its version."""
    if len(saved) == 2:
        return [*saved, False, 1]
    return [*saved, 2] if len(saved) == 3 else saved


def upgrade_schema(start: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A schema with today's functions and grants. Version 2 never had to answer for those."""
    schema = {**start, **{key: now[key] for key in ("<functions>", "<grants>") if key in now}}
    for label, table in now.items():
        if label in start and isinstance(table, dict):
            added = {key: table[key] for key in ("<grants>", "<options>") if key in table}
            schema[label] = {**start[label], **added}
    return schema


def upgrade_tables(start: Any, now: Any, parts: Collection[str], attached: Collection[str]) -> Any:
    """The start with the tables that a snapshot has today.

    Version 1 also listed `parts`: partitions, and the tables in which a search index is kept. It
    did not read the `attached` databases' tables, so the run was never asked to answer for those.
    """
    if not parts and not attached:
        return start
    tables = {name: rows for name, rows in start.items() if name not in parts}
    return tables | {name: now[name] for name in attached if name in now}
