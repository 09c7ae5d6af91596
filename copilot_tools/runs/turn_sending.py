"""Send a verified turn's calls of effects, once its report has passed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import interrupt

from .._langgraph.interrupts import is_answered, resume_answers
from .._state import as_dict
from .._steps import Steps, call
from ..attempts.effects.calls import with_shown
from ..attempts.effects.outbox import NEEDS_A_PERSON, Outbox
from ..attempts.effects.sending import Sender
from ..attempts.endings import Ending, Limits, Verdict, end_attempt
from ..attempts.log import Event, Repeatable, entry, logged, was_accepted
from ..attempts.store import LogStore
from ..scheduler.guarded_graph import RunContext
from ..tasks.context import verification_error
from ..tasks.records import TaskRecord, revised
from ..tasks.state import START_KEY, has_lists
from ..tasks.transitions import Stamp, revoke
from ..tasks.view import Queue
from ..verify.diff.differ import unverified
from ..verify.report.result import Report
from .lost_starts import note_reported
from .starts import Start
from .turn_calls import key_of, unsent
from .turn_tasks import queue_in
from .verifier import RunVerifier

UNSENT = "unsent"
"""In a stored report: the work passed, and only the sending of its calls has failed."""


def stored_outbox(start: Start, config: RunnableConfig) -> Steps[Outbox | None]:
    """The outbox of a turn that has passed already."""
    store = LogStore.of(config, "outbox", start["outbox"]) if unsent(start) else None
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
        for _ in range(outbox.work["answers"] if is_answered() else 0):
            interrupt(None)  # so that no later question gets the answer
    else:
        update: dict[str, Any] = yield call(verify, state)
        if not unsent(start) or not update["verification"]["passed"] or verifier.is_trial:
            return update
    redactor = yield call(verifier.redactor, state)
    if outbox is None:
        store = LogStore.of(config, "outbox", start["outbox"])
        done = queue_in(as_dict(state)).having("done")
        owners = {each.get("task") for each in unsent(start)}
        results = {t["id"]: [t["result"], t.get("output")] for t in done if t["id"] in owners}
        work = {"update": update, "answers": len(resume_answers()), "results": results}
        calls = with_shown(unsent(start), redactor)
        outbox = Outbox.new(key_of(start), calls, work, store.append if store else None)
    if outbox.to_send:
        sender = Sender(verifier.effects, redactor, RunContext.of(config).confirm_lease)
        tasks = _tasks_by_id(state)
        for task in filter(was_accepted, tasks.values()):
            outbox.note_arrivals(_numbers_of(task, outbox), task)
        yield from sender.send_all(outbox, lambda each: tasks.get(each.get("task", "")))
    update = _after_sending(outbox, verifier, state)
    stored = update["verification"]
    if not stored["passed"] and on_failure in ("raise", "interrupt"):
        yield from note_reported(start, config)
        report = Report.from_dict(stored)
        if on_failure == "raise":
            raise verification_error(report)
        stored["answer"] = interrupt({"verification": stored.copy(), "text": str(report)})
    return update


def _after_sending(outbox: Outbox, verifier: RunVerifier, state: Any) -> dict[str, Any]:
    """The update of the report that passed, with what has become of the calls."""
    update = dict(outbox.work["update"])
    stored = dict(update["verification"])
    stored["effects"] = [*stored["effects"], *outbox.records()]
    if problem := outbox.why_unsent():
        doubt = unverified(f"The work passed its checks. {' '.join(problem.splitlines())}")
        stored |= replace(Report.from_dict(stored), differences=[doubt]).to_dict() | {UNSENT: True}
    if changed := tasks_with_results(outbox, verifier, state):
        update["tasks"] = [*update.get("tasks", ()), *changed]
    return update | {"verification": stored}


def _tasks_by_id(state: Any) -> dict[str, TaskRecord]:
    values = as_dict(state)
    return {} if has_lists(values) else {task["id"]: task for task in queue_in(values).records}


def _numbers_of(task: TaskRecord, outbox: Outbox) -> list[int]:
    return [number for number in outbox.to_send if outbox.calls[number].get("task") == task["id"]]


def tasks_with_results(outbox: Outbox, verifier: RunVerifier, state: Any) -> list[TaskRecord]:
    """The tasks for which the turn has sent calls. Each is done only if all of its own went out."""
    tasks = _tasks_by_id(state)
    order = Queue(list(tasks.values())).next_order
    changed: list[TaskRecord] = []
    for task_id, (result, output) in outbox.work["results"].items():
        if (task := tasks.get(task_id)) is None or not (numbers := _numbers_of(task, outbox)):
            continue
        records = list(map(outbox.record, numbers))
        names = {record["name"] for record in records}
        inside = [listed for listed in task.get("effects", ()) if listed["name"] not in names]
        task = logged(revised(task, effects=[*records, *inside]), entry(Event.ACCEPTED))
        stamp = Stamp("verification", order + len(changed))
        if any(record["status"] != "sent" for record in records):
            task = revoke(task, outbox.why_unsent() or "", stamp.order)
            unknown = (record["name"] for record in records if record["status"] == "unknown")
            if any(not verifier.effects[name].idempotent for name in unknown):
                task = logged(task, entry(Event.STUCK, detail=NEEDS_A_PERSON))
        elif task["status"] != "done":  # a retry has sent what was left
            ending = Ending("finished", result, output=output)
            task = end_attempt(task, ending, Verdict(), Limits(1, Repeatable()), stamp)
        changed.append(task)
    return changed
