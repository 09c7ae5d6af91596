"""Note the transactions that were held back, since their entries went with the rollback.

A note is a row of the table of attempts, under the scope that wrote, so it is pruned with that.
"""

import json
from typing import Any, Literal, NamedTuple
from uuid import uuid4

from ...verify.worlds.recording import Refusal
from ..attempts import Attempt
from ..store import Store

Kind = Literal["refusal", "rejection", "question"]


class Note(NamedTuple):
    """`fingerprint` is that of the change which a question showed, or empty if it showed two."""

    kind: Kind
    facts: dict[str, Any]
    fingerprint: str


def add(store: Store, path: str, note: Note, name: str | None = None) -> None:
    """Add a note, which needs a `text` among its facts. The caller commits."""
    table = store.attempts_table
    token = uuid4().hex
    ((last_entry,),) = store.query(f"select {store.last_entry}")
    facts = json.dumps({**note.facts, "after": str(last_entry)})
    values = [name or f"#{token}", path, token, note.kind, "done", facts, note.fingerprint]
    store.query(
        f"insert into {table} as old ({', '.join(Attempt._fields)}, changed_at)"
        f" values ({', '.join(map(store.text, values))}, {store.now}) on conflict (name) do update"
        " set baseline = excluded.baseline, changed_at = excluded.changed_at,"
        " result = case when old.result = excluded.result then old.result else '' end"
    )


def _find(store: Store, condition: str) -> list[Note]:
    return [
        Note(kind, json.loads(facts), fingerprint)
        for kind, facts, fingerprint in store.query(
            f"select kind, baseline, result from {store.attempts_table} where {condition}"
            " and kind in ('refusal', 'rejection', 'question') order by changed_at"
        )
    ]


def named(store: Store, name: str) -> Note | None:
    return next(iter(_find(store, f"name = {store.text(name)}")), None)


def rejections(store: Store, path: str) -> list[Note]:
    return _find(store, f"{store.under(path)} and kind = 'rejection'")


def refusals(store: Store, path: str) -> list[Refusal]:
    """What was held back under `path`, oldest first."""
    if not (notes := _find(store, store.under(path))):
        return []
    ((latest,),) = store.query(
        f"select max({store.entry_order}) from {store.entries_table}"
        f" where {store.under(path)} and undone_at is null"
    )
    return [
        Refusal(note.kind, note.facts["text"], (latest or 0) <= float(note.facts["after"]))
        for note in notes
    ]
