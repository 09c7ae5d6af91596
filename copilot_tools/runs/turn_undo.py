"""Undo a turn that has failed its verification: its rows on a journal, and its tasks."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from .._state import as_dict
from .._text import some
from ..attempts.log import was_accepted
from ..tasks.records import TaskRecord
from ..tasks.state import has_lists, no_task
from ..tasks.transitions import revoke
from ..tasks.view import titles
from ..verify.worlds.recording import Recording
from .starts import Start
from .turn_tasks import queue_in, without_reopened
from .verifier import RunVerifier

_UNDONE = "All that this run wrote to the database was undone."
_UNDONE_BUT = (
    "What this run wrote was undone, except for these tasks, on which sent calls rest: {}."
)


class Undoing(NamedTuple):
    """How an undo has ended."""

    undone: bool
    note: str
    """It is for the report's warnings."""
    update: dict[str, Any]


def undo_turn(verifier: RunVerifier, state: Any, start: Start, recording: Recording) -> Undoing:
    """Take back what the turn wrote, and what a turn that broke off before it had left."""
    spared = _tasks_to_spare(state, start)
    keys = [task["idempotency_key"] for task in spared]
    broken = verifier.recording(start.get("broken"))
    conflict = recording.undo(keys) or (broken.undo(keys) if broken else None)
    note = conflict or (_UNDONE_BUT.format(some(titles(spared))) if spared else _UNDONE)
    note = verifier.redactor(state).scrub(" ".join(note.split()))
    if conflict is not None:
        return Undoing(False, note, {})
    return Undoing(True, note, _after_undo(state, start, spared))


def end_broken_turn(recording: Recording, on_failure: str, senders: Collection[str]) -> str | None:
    """Keep or undo a turn that has raised and cannot be resumed. Say so if it is not undone."""
    try:
        recording.close()
        if on_failure == "undo":
            return recording.undo(senders)
        recording.keep()
    except Exception as error:  # the turn's own error is on its way
        if on_failure == "undo":
            return (
                f"The run's writes could not be undone ({type(error).__name__}), and are still in "
                f"the database. Once it can be reached, call journal.undo({recording.name!r})."
            )
    return None


def _tasks_to_spare(state: Any, start: Start) -> list[TaskRecord]:
    """The turn's tasks that have sent calls, and all that they depend on, which no undo takes."""
    earlier = set(start["finished"])
    records = {task["id"]: task for task in queue_in(as_dict(state)).records}
    spared = {i: task for i, task in records.items() if i not in earlier and was_accepted(task)}
    waiting = list(spared.values())
    for task in waiting:
        for needed in task.get("depends_on", ()):
            if needed in records and needed not in spared and needed not in earlier:
                spared[needed] = records[needed]
                waiting.append(records[needed])
    return list(spared.values())


def _after_undo(state: Any, start: Start, spared: Sequence[TaskRecord]) -> dict[str, Any]:
    """The update that takes back the turn's tasks which were done or under way."""
    values = as_dict(state)
    queue = queue_in(values)
    done = queue.having("done")
    earlier = {*without_reopened(start, queue)["finished"], *(task["id"] for task in spared)}
    new = (
        done[start["done"] :]
        if has_lists(values)
        else [t for t in done if t["id"] not in earlier and "inherited" not in t]
    )
    if not (begun := [*new, *queue.having("current")]):
        return {}
    update: dict[str, Any] = {"current_task": no_task(state)} if values.get("current_task") else {}
    if has_lists(values):  # they may have no list for failed tasks, so the tasks are open again
        again = titles([*begun, *queue.having("pending")])
        return update | {"done_tasks": titles(done[: start["done"]]), "tasks_to_process": again}
    reason = "The run failed its verification, and was undone."
    return update | {"tasks": [revoke(t, reason, n) for n, t in enumerate(begun, queue.next_order)]}
