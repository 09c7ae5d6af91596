"""The table of attempts: which task or run each path belongs to, and whether it may commit."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ..verify.worlds.recording import State
from .capture.scopes import segment
from .errors import GIVEN_UP, Refused
from .store import Store

UNSETTLED = "state in ('open', 'paused', 'closed', 'failing')"
UNFINISHED = f"({UNSETTLED} or state = 'sending')"


class Attempt(NamedTuple):
    """One row. A task has one, which each of its attempts takes over with a new `token`."""

    name: str
    scope: str
    token: str
    kind: str
    state: State
    baseline: dict[str, Any]
    result: str | None


def find(store: Store, value: str, *, by: str = "name", lock: bool = False) -> Attempt | None:
    found = _select(store, _has(store, by, value, lock=lock))
    return found[0] if found else None


def _has(store: Store, column: str, value: str, *, lock: bool) -> str:
    return f"{column} = {store.text(value)} {store.locking if lock else ''}"


def unsettled_from(store: Store, origin: str) -> list[Attempt]:
    """The unsettled tasks with this origin. Before keys had a salt, the origin was the name."""
    return _select(store, _is_unsettled_from(store, origin))


def _is_unsettled_from(store: Store, origin: str) -> str:
    own = store.text(origin)
    is_same = f"(name = {own} or {store.position}(baseline, {own}) > 0)"
    return f"{UNFINISHED} and {is_same} {store.locking}"


def queries_of_a_start(store: Store, name: str, origin: str) -> Iterator[str]:
    """What is asked to learn whether some work has been begun before, for `Store.read_ahead`."""
    yield _query(store, _has(store, "name", name, lock=True))
    if origin:
        yield _query(store, _is_unsettled_from(store, origin))
    yield store.query_for_an_entry(written_by_hand(store, name))


def with_outbox(store: Store, condition: str) -> list[Attempt]:
    """Those that meet a condition on `scope`, and have stored calls of effects."""
    has_outbox = f"state <> 'undone' and {store.position}(baseline, '\"outbox\"') > 0"
    found = _select(store, f"{condition} and {has_outbox}")
    return [attempt for attempt in found if "outbox" in attempt.baseline]


def outside(store: Store, names: Collection[str]) -> str | None:
    """A condition for the paths under none of these tasks, or `None` if one is not recorded."""
    listed = f"from {store.attempts_table} where name in ({', '.join(map(store.text, names))})"
    if store.query(f"select count(*) {listed}")[0][0] < len(names):
        return None
    is_under = "substr(scope, 1, length(spared)) = spared"
    return f"not exists (select 1 from (select scope as spared {listed}) tasks where {is_under})"


def _query(store: Store, condition: str) -> str:
    return f"select {', '.join(Attempt._fields)} from {store.attempts_table} where {condition}"


def _select(store: Store, condition: str) -> list[Attempt]:
    rows = store.query(_query(store, condition))
    return [
        Attempt(name, scope, token, kind, state, json.loads(baseline), result)
        for name, scope, token, kind, state, baseline, result in rows
    ]


def _literals(store: Store, attempt: Attempt) -> dict[str, str]:
    values = attempt._asdict() | {"baseline": json.dumps(attempt.baseline)}
    return {column: store.text(value) for column, value in values.items()} | {
        "changed_at": store.now
    }


def add(store: Store, attempt: Attempt) -> None:
    """Add a row, in place of any undone one. It raises `IntegrityError` if the name is in use."""
    table = store.attempts_table
    values = _literals(store, attempt)
    store.execute_later(f"delete from {table} where name = {values['name']} and state = 'undone'")
    store.execute_later(
        f"insert into {table} ({', '.join(values)}) values ({', '.join(values.values())})"
    )


def put(store: Store, attempt: Attempt) -> None:
    values = _literals(store, attempt)
    pairs = ", ".join(f"{column} = {value}" for column, value in values.items())
    store.execute_later(f"update {store.attempts_table} set {pairs} where name = {values['name']}")


def set_aside(store: Store, attempt: Attempt) -> None:
    """Free an attempt's name for new work. It can still be found by its token."""
    name = store.text(f"{attempt.name}-{attempt.token}")
    store.execute_later(
        f"update {store.attempts_table} set name = {name} where token = '{attempt.token}'"
    )


def set_state(store: Store, condition: str, state: State) -> None:
    store.execute_later(
        f"update {store.attempts_table} set state = '{state}', changed_at = {store.now}"
        f" where {condition}"
    )


def any_is_stuck(store: Store, condition: str) -> bool:
    stuck = f"select 1 from {store.attempts_table} where state = 'stuck' and {condition} limit 1"
    return bool(store.query(stuck))


def require_open(store: Store, token: str) -> None:
    """Refuse to start anything inside an attempt that has ended. No token means no attempt."""
    found = f"select 1 from {store.attempts_table} where token = {store.text(token)}"
    if token and not store.query(f"{found} and state = 'open'"):
        raise Refused(GIVEN_UP)


def written_by_hand(store: Store, name: str) -> str:
    """A condition for what an outermost `journal.scope(name)` wrote, as opposed to an attempt."""
    path = f"/{segment(name)}"
    return f"({store.under(path)} and not {store.under(f'{path}#')})"


def move(store: Store, old: str, new: str, condition: str = "1 = 1") -> None:
    """Put all that is under one path under another."""
    for table in (store.attempts_table, store.entries_table):
        store.execute_later(
            f"update {table} set scope = {store.text(new)} || substr(scope, {len(old) + 1})"
            f" where {store.under(old)} and {condition}"
        )
