"""Hold the calls of one run of a worker, and leave them in its task's record."""

from ..._steps import Steps
from ...verify.report.redaction import Redactor
from ..checks import TaskChecker
from ..endings import Ending
from ..log import Action
from ..runner import Launch
from .calls import with_held
from .held import HeldCalls
from .scope import CallScope, Kind, current_scope


def holding_calls(
    work: Steps[Ending], launch: Launch, checker: TaskChecker, redactor: Redactor
) -> Steps[Ending]:
    """Run the worker as `work` does, and say how it ended, given the calls that were refused."""
    task = launch.task
    goes_on = launch.decision.action is Action.GO_ON
    store = launch.held_store if checker.effects or current_scope.get() else None
    held = HeldCalls(task.get("held", ()) if goes_on and not store else (), launch.namespace)
    yield from held.keep_in(store, resumes=goes_on)
    spec = checker.spec_of(task) if checker.effects else checker.spec
    scope = CallScope(Kind.TASK, task["idempotency_key"], checker.effects, spec, held)
    try:
        with scope.entered():
            ending = yield from work
        if scope.held.mistake:
            raise scope.held.mistake
    except BaseException:
        scope.held.is_closed = True
        launch.task = with_held(launch.task, scope.held.lasting, redactor)
        raise
    launch.task = with_held(launch.task, scope.held.close(), redactor)
    return _after_refusals(ending, scope.held)


def _after_refusals(ending: Ending, held: HeldCalls) -> Ending:
    """An agent that is told no often ends politely, and a tool may even swallow the error."""
    if held.last_refused is None:
        return ending
    refusal = held.refusals[-1]
    if ending.raised and refusal in (ending.text or ""):
        return ending._replace(raised=False, feedback=refusal)  # the next attempt is told of it
    if ending.kind != "finished":
        return ending
    if all(call["name"] != held.last_refused for call in held.calls):
        return ending._replace(doubt=ending.doubt or refusal)
    return ending._replace(text=f"{ending.text or ''}\nIts last call failed: {refusal}".lstrip())
