"""The table of attempts: which task or run each path belongs to, and whether it may commit."""

import json
from typing import Any, NamedTuple

from ..verify.recording import State
from .rows import Entry
from .store import Store

UNSETTLED = "state in ('open', 'paused', 'closed', 'failing')"


class Attempt(NamedTuple):
    """One row. A task has one, which each of its attempts takes over with a new `token`."""

    name: str
    scope: str
    token: str
    kind: str
    state: State
    baseline: dict[str, Any]
    result: str | None


def find(store: Store, name: str, *, lock: bool = False) -> Attempt | None:
    rows = store.query(
        f"select {', '.join(Attempt._fields)} from {store.attempts_table}"
        f" where name = {store.text(name)} {store.locking if lock else ''}"
    )
    return Attempt(*rows[0])._replace(baseline=json.loads(rows[0].baseline)) if rows else None


def put(store: Store, attempt: Attempt) -> None:
    values = map(store.text, attempt._replace(baseline=json.dumps(attempt.baseline)))  # type: ignore[arg-type]
    columns = [*Attempt._fields, "changed_at"]
    store.execute(
        f"insert into {store.attempts_table} ({', '.join(columns)})"
        f" values ({', '.join(values)}, {store.now}) on conflict (name) do update"
        f" set {', '.join(f'{column} = excluded.{column}' for column in columns[1:])}"
    )


def set_state(store: Store, condition: str, state: State) -> None:
    store.execute(
        f"update {store.attempts_table} set state = '{state}', changed_at = {store.now}"
        f" where {condition}"
    )


def is_open(store: Store, token: str) -> bool:
    found = f"select 1 from {store.attempts_table} where token = {store.text(token)}"
    return bool(store.query(f"{found} and state = 'open'"))


def move(store: Store, old: str, new: str, condition: str = "1 = 1") -> None:
    """Put all that is under one path under another."""
    for table in (store.attempts_table, store.entries_table):
        store.execute(
            f"update {table} set scope = {store.text(new)} || substr(scope, {len(old) + 1})"
            f" where {store.under(old)} and {condition}"
        )


class OtherTask(NamedTuple):
    """A task whose writes have neither passed a check nor been undone."""

    name: str
    scope: str
    state: State
    entries: list[Entry]


def other_tasks(store: Store, own_path: str) -> list[OtherTask]:
    """Those that have written something, apart from the ones around or inside `own_path`."""
    listed = store.query(
        f"select name, scope, state from {store.attempts_table}"
        f" where ({UNSETTLED} or state = 'stuck') and kind <> 'run'"
    )
    others = [
        OtherTask(name, path, state, [])
        for name, path, state in listed
        if not own_path.startswith(path) and not path.startswith(own_path)
    ]
    for start in range(0, len(others), 200):
        group = others[start : start + 200]
        condition = f"({' or '.join(store.under(other.scope) for other in group)})"
        for scope, entry in store.entries_with_scopes(condition, strict=False):
            next(other for other in group if scope.startswith(other.scope)).entries.append(entry)
    return [other for other in others if other.entries]
