"""Send a verified turn's calls of effects, once its report has passed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import interrupt

from .._langgraph.interrupts import resume_answers
from .._state import as_dict
from .._steps import Steps, call
from ..attempts.effects.calls import with_shown
from ..attempts.effects.outbox import Outbox
from ..attempts.effects.sending import Sender
from ..attempts.log import Event, entry, logged
from ..attempts.store import LogStore
from ..scheduler.guarded_graph import RunContext
from ..tasks.context import verification_error
from ..tasks.records import TaskRecord, merge, revised
from ..tasks.state import START_KEY, has_lists
from ..tasks.transitions import revoke
from ..verify.diff.differ import unverified
from ..verify.report.result import Report
from .lost_starts import note_reported
from .starts import Start
from .turn_calls import key_of, unsent
from .turn_tasks import queue_in
from .verifier import RunVerifier


def stored_outbox(start: Start, config: RunnableConfig) -> Steps[Outbox | None]:
    """The outbox of a turn that has passed already."""
    store = LogStore.of(config, "outbox", key_of(start)) if unsent(start) else None
    return Outbox.latest((yield from store.read()), store.append) if store else None


def verify_and_send(
    verify: Callable[[Any], dict[str, Any]],
    verifier: RunVerifier,
    on_failure: str,
    state: Any,
    config: RunnableConfig,
) -> Steps[dict[str, Any]]:
    """Verify the turn with the node `verify`, send its calls if it passed, and give the update.

    Once a call may have left, the report is never made again, since the call may change the world.
    """
    start = state.get(START_KEY) or {}
    if outbox := (yield from stored_outbox(start, config)):
        for _ in range(outbox.work["answers"]):  # so that no later question gets those
            interrupt(None)
    else:
        update: dict[str, Any] = yield call(verify, state)
        if not unsent(start) or not update["verification"]["passed"] or verifier.is_trial:
            return update
    redactor = yield call(verifier.redactor, state)
    if outbox is None:
        store = LogStore.of(config, "outbox", key_of(start))
        work = {"update": update, "answers": len(resume_answers())}
        calls = with_shown(unsent(start), redactor)
        outbox = Outbox.new(key_of(start), calls, work, store.append if store else None)
    if outbox.to_send:
        sender = Sender(verifier.effects, redactor, RunContext.of(config).confirm_lease)
        yield from sender.send_all(outbox)
    update = _after_sending(outbox, state)
    stored = update["verification"]
    if not stored["passed"] and on_failure in ("raise", "interrupt"):
        yield from note_reported(start, config)
        report = Report.from_dict(stored)
        if on_failure == "raise":
            raise verification_error(report)
        stored["answer"] = interrupt({"verification": stored.copy(), "text": str(report)})
    return update


def _after_sending(outbox: Outbox, state: Any) -> dict[str, Any]:
    """The update of the report that passed, with what has become of the calls."""
    update = dict(outbox.work["update"])
    stored = update["verification"] = update["verification"] | {"effects": outbox.records()}
    if problem := outbox.why_unsent():
        doubt = unverified(f"The work passed its checks. {' '.join(problem.splitlines())}")
        stored |= replace(Report.from_dict(stored), differences=[doubt]).to_dict()
    values = as_dict(state)
    if not has_lists(values) and (queue := queue_in(values)).records:
        records = merge(queue.records, update.get("tasks", ()))
        tasks = (_with_results(task, outbox, queue.next_order) for task in records)
        if changed := [task for task in tasks if task]:
            update["tasks"] = [*update.get("tasks", ()), *changed]
    return update


def _with_results(task: TaskRecord, outbox: Outbox, order: int) -> TaskRecord | None:
    """The task with what has become of the calls that the turn has sent for it, if it has any."""
    numbers = [n for n in outbox.to_send if outbox.calls[n].get("task") == task["id"]]
    if not numbers:
        return None
    own = [listed for listed in task.get("effects", ()) if listed["status"] != "held"]
    records = list(map(outbox.record, numbers))
    task = revised(task, effects=[*own, *records])
    if task["status"] != "done" or all(record["status"] == "sent" for record in records):
        return task
    stuck = entry(Event.STUCK, detail="Its work stands, and some of its calls may have gone out.")
    return logged(revoke(task, outbox.why_unsent() or "", order), stuck)
