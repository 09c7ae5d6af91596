"""The calls of effects that a verified turn holds in its start, and the tasks that they are for."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config

from .._effects import EFFECTS
from .._langgraph.nodes import node_namespace, run_loop
from .._state import as_dict
from .._steps import Steps, run_steps_beside
from ..attempts import stops
from ..attempts.calls import CallLog
from ..attempts.doubts import doubt_in
from ..attempts.effects.approval import rejection_of
from ..attempts.effects.calls import dropped_note, lacking_note, with_shown
from ..attempts.effects.held import HeldCalls
from ..attempts.effects.scope import CallScope, Kind, current_scope
from ..attempts.history import Turn, attempt_turns
from ..attempts.log import Event, Repeatable, entry, logged
from ..attempts.observer import Observer, Seen, current_observer
from ..attempts.store import LogStore
from ..tasks.records import FAILED, EffectRecord, HeldCall, TaskRecord
from ..tasks.state import has_lists
from ..tasks.transitions import revoke
from ..verify.diff.differ import Difference
from ..verify.diff.values import ABSENT
from ..verify.spec import Spec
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


def with_calls_made(
    start: Start, scope: CallScope, state: Mapping[str, Any], seen: Seen, config: RunnableConfig
) -> dict[str, Any]:
    """The turn's start, with the calls that stand now that the wrapped graph has left `state`."""
    if scope.held.mistake:
        raise scope.held.mistake
    name = "title" if has_lists(state) else "id"
    records: Sequence[Any] = queue_in(state).records
    given_up = {task[name] for task in records if task["status"] in FAILED}
    calls = [c for c in scope.held.close() if "sent_inside" in c or c.get("task") not in given_up]
    messages = state.get("messages")
    turns = attempt_turns(messages if isinstance(messages, list) else [])
    return {
        **start,
        "calls": calls,
        "calls_of": scope.key,
        "outbox": node_namespace(config),  # a resume keeps it, and a fork does not
        "refusals": list(dict.fromkeys(scope.held.refusals))[:3],
        "stopped": _why_stopped(turns, seen) or _doubt(turns, calls, scope.spec),
    }


def _why_stopped(turns: Sequence[Turn], seen: Seen) -> str | None:
    """Why the agent did not finish, if a limit, an error, a guardrail or a person stopped it."""
    veto = stops.veto_ending(turns)
    ending = seen.stop or (stops.reply_ending(turns[0].reply) if turns else None)
    ending = ending or (veto if veto and veto.kind == "stopped" else None)
    return ending.text if ending else None


def _doubt(turns: Sequence[Turn], calls: Sequence[HeldCall], spec: Spec) -> str | None:
    """Why an email may tell of work that was not done. Rules alone do not show that it was."""
    are_of_tasks = all("from" in call or "task" in call for call in calls)
    return None if are_of_tasks or spec.goal is not None else doubt_in(turns)


@contextmanager
def observing(is_wanted: bool) -> Iterator[Seen]:
    """Notice how the agents in this block end. A worker's have an observer already."""
    observer = Observer("", CallLog(Repeatable(everything=True), (), ""))
    token = current_observer.set(current_observer.get() or (observer if is_wanted else None))
    try:
        yield observer.seen
    finally:
        current_observer.reset(token)


def without_calls(start: Start, dropped: Sequence[HeldCall]) -> dict[str, Any]:
    """The start of a turn that goes on after a failure, with none of these calls."""
    if not dropped:
        return dict(start)
    kept = [call for call in start.get("calls", ()) if call not in dropped]
    names = sorted({*start.get("dropped", ()), *(call["name"] for call in dropped)})
    return {**start, "calls": kept, "dropped": names}


def notes_on_calls(start: Start) -> list[str]:
    """A turn that passed only because calls were refused or dropped must not look a clean one."""
    notes = [*start.get("refusals", ()), start.get("left_unsent")]
    notes.append(lacking_note(start.get("dropped", ()), start.get("calls", ())))
    return [" ".join(note.split()) for note in notes if note]


def calls_owed(start: Start) -> list[Difference]:
    """A model that has mended something else may think that its dropped calls still stand."""
    made = {call["name"] for call in start.get("calls", ())}
    return [
        Difference("missing", (EFFECTS, name), ABSENT, "the dropped calls, made again", ABSENT)
        for name in start.get("owed", ())
        if name not in made
    ]


def refusal_of_calls(verifier: RunVerifier, state: Any, start: Start) -> str | None:
    """Why the calls of a turn that has passed may not be sent after all, if that is so."""
    if not start.get("calls") or verifier.is_trial:
        return None
    if any("from" not in call for call in start["calls"]):  # no task's check vouches for those
        recording = verifier.recording(start)
        refusals = recording.refusals(verifier.spec) if recording else []
        rejected = (r.text for r in refusals if r.kind == "rejection" and r.is_last)
        if cause := start["stopped"] or next(rejected, None):
            cause = verifier.redactor(state).scrub(" ".join(cause.split()))
            return f"The work was not finished, so its calls may not be sent. {cause}"
    key = key_of(start)
    calls = with_shown(start["calls"], verifier.redactor(state))
    if rejection := rejection_of(calls, key):
        return rejection
    if (around := current_scope.get()) is None:
        return None
    pass_up = partial(around.take_over, key, calls, verifier.spec_for(start), is_of_node=True)
    return run_steps_beside(run_loop(ensure_config()), pass_up)


def sent_by_tasks(state: Any, start: Start) -> list[EffectRecord]:
    """The calls that the turn's tasks have sent for themselves, or tried to."""
    owners = {call.get("task") for call in start.get("calls", ()) if "sent_inside" in call}
    tasks = (task for task in queue_in(as_dict(state)).records if task["id"] in owners)
    return [call for task in tasks for call in task.get("effects", ()) if call["status"] != "held"]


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
        failed.append(logged({**task, "effects": sent}, entry(Event.DROPPED)))
    return failed
