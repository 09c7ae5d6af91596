"""Find what other tasks have committed that has neither passed a check nor been undone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ..verify.worlds.recording import State
from .attempts import UNSETTLED
from .rows import Cell, Entry, Table
from .store import Store

Writes: TypeAlias = dict[tuple[Cell, ...], list[Entry]]
"""The entries for one table, by key."""
_TASKS_IN_A_QUERY = 200
_MOST_REMEMBERED = 10_000


class OtherTask(NamedTuple):
    name: str
    scope: str
    state: State
    changed_at: float


_stuck_writes: dict[tuple[OtherTask, Table], Writes] = {}
"""A stuck task's writes stay until a person comes, and every later check must look at them."""


def other_tasks(store: Store, own_path: str) -> list[OtherTask]:
    """The unsettled and the stuck, apart from those around or inside `own_path`."""
    listed = store.query(
        f"select {', '.join(OtherTask._fields)} from {store.attempts_table}"
        f" where ({UNSETTLED} or state = 'stuck') and kind <> 'run'"
    )
    tasks = (OtherTask(*row) for row in listed)
    return [
        t for t in tasks if not own_path.startswith(t.scope) and not t.scope.startswith(own_path)
    ]


def writes_to(
    table: Table, store: Store, tasks: Sequence[OtherTask]
) -> Iterator[tuple[OtherTask, Writes]]:
    """What each of these tasks has written to the table."""
    known = {task: _stuck_writes.get((task, table)) for task in tasks}
    yield from ((task, writes) for task, writes in known.items() if writes)
    unread = [task for task, writes in known.items() if writes is None]
    if len(_stuck_writes) > _MOST_REMEMBERED:
        _stuck_writes.clear()
    for start in range(0, len(unread), _TASKS_IN_A_QUERY):
        found = _read(table, store, unread[start : start + _TASKS_IN_A_QUERY])
        _stuck_writes.update({(t, table): w for t, w in found.items() if t.state == "stuck"})
        yield from found.items()


def remember_stuck(store: Store, path: str) -> None:
    """Read a stuck task's writes now, so that the next task does not pay for that."""
    stuck = [task for task in other_tasks(store, "#") if task.scope == path]
    written = f"select distinct table_schema, table_name from {store.entries_table}"
    for schema, name in store.query(f"{written} where {store.under(path)}"):
        if table := store.catalog.with_names([name]).get((schema, name)):
            list(writes_to(table, store, stuck))


def _read(table: Table, store: Store, tasks: Sequence[OtherTask]) -> dict[OtherTask, Writes]:
    names = {table.name}
    if table.is_partitioned:
        names |= {name for (_, name), whole in store.catalog.everything().items() if whole == table}
    in_table = f"table_name in ({', '.join(map(store.text, names))})"
    condition = f"({' or '.join(store.under(task.scope) for task in tasks)}) and {in_table}"
    found: dict[OtherTask, Writes] = {task: {} for task in tasks}
    for scope, entry in store.entries_with_scopes(condition, strict=False):
        writes = next(found[task] for task in tasks if scope.startswith(task.scope))
        for part in entry.by_key() if entry.table == table else ():
            writes.setdefault(table.key_of(part.row), []).append(part)
    return found
