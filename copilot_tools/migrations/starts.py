"""Version 1 of a turn's start and of a task's baseline, which listed a database differently."""

from collections.abc import Collection
from typing import Any


def upgrade_tables(start: Any, now: Any, parts: Collection[str], attached: Collection[str]) -> Any:
    """The start with the tables that a snapshot has today.

    Version 1 also listed `parts`: partitions, and the tables in which a search index is kept. It
    did not read the `attached` databases' tables, so the run was never asked to answer for those.
    """
    tables = {name: rows for name, rows in start.items() if name not in parts}
    return tables | {name: now[name] for name in attached if name in now}
