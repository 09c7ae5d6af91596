"""Send, or drop, the held calls of a task that an agent works in its conversation."""

from langchain_core.runnables import ensure_config

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.durability import durability_of, wait_until_stored
from .._langgraph.interrupts import forget_bare_answer
from .._steps import Steps
from ..attempts.checks import TaskChecker
from ..attempts.effects.approval import to_ask
from ..attempts.effects.calls import dropped_note, lacking_note
from ..attempts.effects.delivery import Delivery
from ..attempts.effects.scope import current_scope
from ..attempts.effects.sending import Sender
from ..attempts.endings import Ending, Limits, Verdict
from ..attempts.log import was_accepted
from ..attempts.settlement import settle
from ..tasks.records import TaskRecord, with_note
from ..tasks.transitions import Stamp
from ..verify.report.redaction import Redactor
from ..verify.worlds.recording import Recording


def resume_sending(
    task: TaskRecord, recording: Recording | None, stamp: Stamp, checker: TaskChecker
) -> Steps[TaskRecord | None]:
    """If the task's work was accepted earlier, send what is left, and give the task ended."""
    if "assigned" in task or "idempotency_key" not in task:
        return None
    if not checker.effects and not was_accepted(task):
        return None
    sender = Sender(checker.effects, (yield from checker.redactor()))
    return (
        yield from Delivery(checker, sender, recording, stamp, ensure_config(), []).resume(task)
    )


def with_pools_calls(task: TaskRecord, checker: TaskChecker) -> TaskRecord:
    """A worker's copy of its task, with the calls that the pool of workers is holding for it."""
    scope = current_scope.get()
    if "assigned" in task and scope and checker.effects:
        return {**task, "held": scope.held.calls}
    return task


def unless_calls_lack(task: TaskRecord, ending: Ending) -> Ending:
    """A model that has mended something else may think that its dropped calls still stand."""
    note = lacking_note(task.get("dropped", ()), task.get("held", ()))
    return Ending("unfinished", note) if note and ending.kind == "finished" else ending


def settle_with_calls(
    task: TaskRecord,
    recording: Recording | None,
    outcome: tuple[Ending, Verdict],
    limits: Limits,
    stamp: Stamp,
    redactor: Redactor,
    checker: TaskChecker,
) -> Steps[TaskRecord]:
    """As `settle`. If the task stays current, its calls are dropped, and the model is told so."""
    calls = task.get("held", [])
    if not calls:
        return (yield from settle(task, recording, outcome, limits, stamp, redactor))
    if "assigned" in task:  # the pool of workers sends them
        ended = yield from settle(task, None, outcome, limits, stamp, redactor)
        if ended["status"] == "current" and (scope := current_scope.get()):
            scope.held.clear()
            ended = with_note(ended, dropped_note(calls))
    else:
        yield from _prepare_to_send(task, checker)
        sender = Sender(checker.effects, redactor)
        delivery = Delivery(checker, sender, recording, stamp, ensure_config(), [])
        ended = yield from delivery.settle(task, *outcome, limits)
    if ended["status"] != "current":
        return ended
    ended.pop("held", None)
    names = {*task.get("dropped", ()), *(call["name"] for call in calls)}
    ended["dropped"] = sorted(names.difference(outcome[1].unwanted_effects))
    return with_note(ended, "Make again those that are right.")


def _prepare_to_send(task: TaskRecord, checker: TaskChecker) -> Steps[None]:
    key = task["idempotency_key"]
    for name in (call["name"] for call in task["held"] if call["sender"] == key):
        if name not in checker.effects:
            raise SetupError(
                f"Task {task['title']!r} has a call of {name}, which this agent could not send. "
                "Give each agent that may end it TaskQueueMiddleware, with the same `effects`."
            )
    config = ensure_config()
    if checkpointer_of(config) is None:
        return
    if durability_of(config) == "exit":
        raise SetupError(
            "With durability='exit' a crash would forget that a call had been sent. Leave "
            "`durability` out."
        )
    yield from wait_until_stored(config)  # so that a resume comes back to this very step
    if to_ask(task["held"], key):
        yield from forget_bare_answer(config)
