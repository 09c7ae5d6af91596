"""The calls of effects that a verified turn holds in its start, and the tasks that they are for."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig

from .._langgraph.nodes import node_namespace
from .._state import as_dict
from .._steps import Steps
from .._text import some
from ..attempts.effects.calls import dropped_note
from ..attempts.effects.held import HeldCalls
from ..attempts.effects.scope import CallScope, Kind
from ..attempts.log import was_accepted
from ..attempts.store import LogStore
from ..tasks.records import FAILED, HeldCall, TaskRecord
from ..tasks.state import has_lists
from ..tasks.transitions import revoke
from .starts import Start
from .turn_tasks import queue_in
from .verifier import RunVerifier


def key_of(start: Start) -> str:
    """The name of a turn's calls. A turn that waits hands it on to the next."""
    return str(start.get("calls_of") or start.get("id"))


def unsent(start: Start) -> list[HeldCall]:
    """The turn's calls, apart from those that a task inside it has sent for itself."""
    return [call for call in start.get("calls", ()) if "sent_inside" not in call]


def open_call_scope(
    verifier: RunVerifier, start: Start, config: RunnableConfig
) -> Steps[CallScope | None]:
    """The scope of one run of the wrapped graph, if the turn has anything to do with calls."""
    if not verifier.holds_calls:
        return None
    namespace = node_namespace(config)
    held = HeldCalls(start.get("calls", ()), namespace)
    yield from held.keep_in(LogStore.of(config, "held", namespace), resumes=True)
    kind = Kind.TRIAL if verifier.is_trial else Kind.RUN
    return CallScope(kind, key_of(start), verifier.effects, verifier.spec_for(start), held)


def with_calls_made(start: Start, scope: CallScope, state: Mapping[str, Any]) -> dict[str, Any]:
    """The turn's start, with the calls that stand now that the wrapped graph has left `state`."""
    if scope.held.mistake:
        raise scope.held.mistake
    name = "title" if has_lists(state) else "id"
    records: Sequence[Any] = queue_in(state).records
    given_up = {task[name] for task in records if task["status"] in FAILED}
    calls = [c for c in scope.held.close() if "sent_inside" in c or c.get("task") not in given_up]
    refusals = list(dict.fromkeys(scope.held.refusals))[:3]
    return {**start, "calls": calls, "calls_of": scope.key, "refusals": refusals}


def without_calls(start: Start, dropped: Sequence[HeldCall]) -> dict[str, Any]:
    """The start of a turn that goes on after a failure, with none of these calls."""
    if not dropped:
        return dict(start)
    kept = [call for call in start.get("calls", ()) if call not in dropped]
    names = sorted({*start.get("dropped", ()), *(call["name"] for call in dropped)})
    return {**start, "calls": kept, "calls_of": uuid4().hex, "dropped": names}


def notes_on_calls(start: Start) -> list[str]:
    """A turn that passed only because calls were refused or dropped must not look a clean one."""
    notes = [" ".join(text.split()) for text in start.get("refusals", ())]
    made = {call["name"] for call in start.get("calls", ())}
    if lacking := sorted(set(start.get("dropped", ())) - made):
        notes.append(f"The calls of {some(lacking)} were dropped, and have not been made again.")
    return notes


def tasks_left_unsent(state: Any, dropped: Sequence[HeldCall]) -> list[TaskRecord]:
    """The done tasks that these calls were for, as failed ones."""
    values = as_dict(state)
    queue = queue_in(values)
    owners = set() if has_lists(values) else {call.get("task") for call in dropped}
    failed: list[TaskRecord] = []
    for task in (task for task in queue.having("done") if task["id"] in owners):
        note = dropped_note([call for call in dropped if call.get("task") == task["id"]])
        task = revoke(task, f"The run did not pass. {note}", queue.next_order + len(failed))
        sent = [call for call in task.get("effects", ()) if call["status"] != "held"]
        failed.append({**task, "effects": sent})
    return failed


def tasks_to_spare(state: Any, start: Start) -> list[TaskRecord]:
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
