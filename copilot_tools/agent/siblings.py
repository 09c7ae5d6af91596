"""The calls in one message all see the same state, so each first plays those before it."""

from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from typing import Any
from uuid import uuid4

from langchain_core.runnables import ensure_config

from .._steps import Steps
from ..attempts.history import Turn
from ..tasks import context
from ..tasks.records import TaskRecord, digest, next_position
from ..tasks.state import uses_records
from ..tasks.view import Queue
from .handoff import HANDOFF_PREFIX
from .modes import CallContext, Reply, ToolOptions, added_by, apply
from .positions import Call, CallPosition, before_next_task


def play(
    values: Mapping[str, Any],
    messages: Sequence[Any],
    turn: Turn | None,
    position: CallPosition,
    own: Call,
    start: Queue,
    tool: ToolOptions,
) -> Steps[tuple[Queue, Reply]]:
    """The queue that a call finds, and its reply."""
    if position.index is None:
        return start, Reply(
            "Identical calls share one id. Send them one at a time.", status="failed"
        )
    config = ensure_config()
    earlier = position.calls[: position.index]
    source = context.origin(values, config) if any(map(_adds, [own, *earlier])) else ""
    thread = config.get("configurable", {}).get("thread_id")

    def answer(queue: Queue, call: Call) -> Steps[Reply]:
        call_id, args = call
        claim = digest(context.branch(config), call_id)
        # What came before this message has no bearing on a task that is taken in it.
        is_held = queue.current and start.current and queue.current["id"] == start.current["id"]
        seen = messages
        if turn:
            before = messages[: turn.begin] if is_held else []
            seen = [*before, turn.reply, *before_next_task(turn, call_id)]
        known = CallContext(
            tool,
            has_records=uses_records(values),
            can_fail=uses_records(values) or "failed_tasks" in values,
            beside_work=any(not name.startswith(HANDOFF_PREFIX) for name in position.other_tools),
            is_last=turn is None or turn.calls[-1]["id"] == call_id,
            is_just_taken=not is_held,
            origin=digest(source, call_id),
            claim=claim,
            token=digest(turn.reply.id if turn and turn.reply.id else uuid4().hex, claim, thread),
            messages=seen,
            conversation=messages,
        )
        return apply(queue, args, known)

    queue = start
    played = 0
    while played < len(earlier):
        if _adds(earlier[played]):
            changes = _additions(position, played, queue, source)[: len(earlier) - played]
        else:
            changes = [(yield from answer(queue, earlier[played])).changed]
        queue = queue.with_changes(list(chain(*changes)))
        played += len(changes)
    return queue, (yield from answer(queue, own))


def _adds(call: Call) -> bool:
    return call[1].get("mode") == "add_tasks"


def _additions(
    position: CallPosition, first: int, queue: Queue, source: str
) -> list[Sequence[TaskRecord]]:
    """What each call adds, in the row of `add_tasks` calls that begins at `first`.

    A model may send hundreds. They only make records, so one call works them out for all.
    """
    in_team = queue.assigned is not None and "team" in queue.assigned
    key = first, source, next_position(queue.records), queue.subagent, in_team
    if key not in position.shared:
        changes = []
        for call_id, args in takewhile(_adds, position.calls[first:]):
            changes.append(added_by(queue, args, digest(source, call_id)))
            queue = queue.with_changes(changes[-1])
        position.shared[key] = changes
    found: list[Sequence[TaskRecord]] = position.shared[key]
    return found
