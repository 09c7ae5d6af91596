"""The verification node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import ensure_config
from langgraph.types import interrupt
from typing_extensions import TypedDict

from .._errors import SetupError
from .._langgraph.channels import delta_channel
from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.nodes import keep_out_of_cache, run_loop
from .._state import as_dict
from .._steps import run_steps_beside, served_loop
from ..attempts.effects.calls import dropped_note, names_of, record_of, with_shown
from ..tasks.context import refuse_shallow, storable, verification_error
from ..tasks.records import EffectRecord, HeldCall, TaskRecord, revised, without
from ..tasks.state import START_KEY
from ..verify.calls import unwanted_effects
from ..verify.diff.differ import unverified
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.report.result import Report
from ..verify.rules.files import Rules
from ..verify.spec import Spec
from ..verify.worlds.lag import report_after_lag
from ..verify.worlds.recording import Recording
from .failures import asks_user, awaits_answer, leaves_nothing_half_done, only_waits, to_repair
from .lost_starts import close_turn, note_reported, true_start
from .starts import Start, is_waiting, start_for_next_turn
from .turn_calls import (
    calls_owed,
    notes_on_calls,
    refusal_of_calls,
    sent_by_tasks,
    tasks_left_unsent,
    unsent,
    without_calls,
)
from .turn_sending import stored_outbox, tasks_with_results
from .turn_tasks import queue_in
from .turn_undo import undo_turn
from .verifier import QUEUE_KEYS, RunVerifier

OnFailure: TypeAlias = Literal["record", "raise", "interrupt"]
_KEPT = "What this turn wrote is kept, and no later turn will verify or undo it."


def _last_write(_: Any, writes: Sequence[Any]) -> Any:
    return writes[-1]


class VerificationState(TypedDict):
    """The keys that `verification_node` needs. `with_verification` adds them for you.

    >>> from copilot_tools import TaskState
    >>> class State(TaskState, VerificationState): ...
    >>> "verification" in State.__annotations__
    True
    """

    verification: NotRequired[dict[str, Any] | None]
    verification_start: NotRequired[Annotated[dict[str, Any], delta_channel(_last_write)]]


class VerificationNode:
    """The node that `verification_node` returns. Do not construct one yourself.

    Called with the state, it verifies the turn and writes the report to `verification`. Its
    `start` method is the node that goes before the work.

    >>> from copilot_tools import verification_node
    >>> verify: VerificationNode = verification_node(expected={"count": 1})
    >>> verify({"count": 1})["verification"]["passed"]
    True
    """

    def __init__(self, verifier: RunVerifier, on_failure: str, max_repairs: int = 0) -> None:
        self.__name__ = "verify"
        self._verifier = verifier
        self._on_failure = on_failure
        self._max_repairs = max_repairs

    def start(self, state: Any) -> dict[str, Any]:
        """Record the start of a turn in `state`. Add this as a node before any work.

        >>> from copilot_tools import verification_node
        >>> verify = verification_node(changes={"count": 1})
        >>> verify({**verify.start({"count": 0}), "count": 1})["verification"]["passed"]
        True
        """
        config = ensure_config()
        refuse_shallow(checkpointer_of(config))
        keep_out_of_cache(config)
        served_loop.set(run_loop(config) or served_loop.get())
        start = run_steps_beside(
            run_loop(config), partial(true_start, self._verifier, state, config)
        )
        earlier = as_dict(state).get(START_KEY) or {}
        dropped = [] if is_waiting(earlier) else unsent(earlier)  # that turn broke off, or raised
        tasks = tasks_left_unsent(state, dropped)
        find = partial(stored_outbox, earlier, config)
        if dropped and (outbox := run_steps_beside(run_loop(config), find)):
            if problem := outbox.why_unsent():
                start = {**start, "left_unsent": f"In the turn before: {problem}"}
            tasks = tasks_with_results(outbox, self._verifier, state)
            dropped = []
        # The last turn's report goes, so that a run which breaks cannot leave an old pass behind.
        return _with_tasks({START_KEY: without_calls(start, dropped), "verification": None}, tasks)

    def __call__(self, state: Any) -> dict[str, Any]:
        config = ensure_config()
        keep_out_of_cache(config)
        values = as_dict(state)
        verifier = self._verifier
        start = values.get(START_KEY) or {}
        if recording := verifier.recording(start):
            recording.close()
        served_loop.set(run_loop(config) or served_loop.get())
        report = self._report(state, start)
        facts = self._facts(state, start, recording)
        if only_waits(report, verifier, state, start):
            return self._wait(state, replace(report, waiting=True), facts, recording)
        may_repair = not report.passed and facts["repairs"] < self._max_repairs
        if may_repair and not asks_user(state):
            wrong = to_repair(report, verifier, state, start)
            if not wrong.passed:
                return {"verification": storable(report).to_dict() | facts, **_repair(wrong, start)}
        dropped = [] if report.passed else unsent(start)
        update: dict[str, Any] = {}
        if recording and not report.passed and self._on_failure == "undo":
            facts["undone"], note, update = undo_turn(verifier, state, start, recording)
            report = _with_warnings(report, note)
        elif recording:
            for each in filter(None, [recording, verifier.recording(start.get("broken"))]):
                each.keep()
        self._close_turn()
        if not report.passed and self._on_failure in ("raise", "interrupt"):
            facts["answer"] = self._stop_on(report, facts, state, dropped)
        if dropped:
            report = _with_warnings(report, dropped_note(dropped))
        stored = storable(report).to_dict() | facts
        update = _with_tasks(update, tasks_left_unsent(state, dropped))
        # This report has answered for them, so later turns need not.
        resent = [task for task in queue_in(values).records if "resent" in task]
        update = _with_tasks(update, [revised(without(task, "resent")) for task in resent])
        # The answer may lead to a correction, which a new start would take for a side effect.
        goes_on = not report.passed and not recording and awaits_answer(state)
        start = without_calls(start, dropped)
        next_start = start_for_next_turn(verifier, state, start) if goes_on else {}
        return {"verification": stored, START_KEY: next_start, **update}

    def _report(self, state: Any, start: Start) -> Report:
        """The verdict on the turn's changes, and on whether its calls may be sent."""
        verifier = self._verifier
        compare = partial(verifier.report, state, start)
        report = report_after_lag(verifier.world, compare, QUEUE_KEYS)
        if report.passed:
            report = replace(report, differences=calls_owed(start))
        if report.passed and (refusal := refusal_of_calls(verifier, state, start)):
            report = replace(report, differences=[unverified(refusal)])
        return _with_warnings(report, *notes_on_calls(start))

    def _facts(self, state: Any, start: Start, recording: Recording | None) -> dict[str, Any]:
        """What a stored report says besides its verdict."""
        verifier = self._verifier
        earlier = as_dict(state).get("verification") if self._max_repairs else None
        facts: dict[str, Any] = {"repairs": earlier["repairs"] + 1 if earlier else 0}
        if verifier.spec.rules and verifier.spec.goal is None:
            facts["rules_only"] = True  # so a pass does not show that the work is complete
        if recording:
            facts |= {"scope": recording.save()["scope"], "undone": False}
        if verifier.effects:
            facts["effects"] = sent_by_tasks(state, start)
        return facts

    def _stop_on(
        self, report: Report, facts: dict[str, Any], state: Any, held: Sequence[HeldCall]
    ) -> Any:
        """Raise a failed report, or pause on it and give the answer. A resume verifies again."""
        config = ensure_config()
        start = as_dict(state).get(START_KEY) or {}
        run_steps_beside(run_loop(config), partial(note_reported, start, config))
        if held:
            note = f"The calls of {names_of(held)} are held. A resume sends them if it passes."
            report = _with_warnings(report, note)
            facts = facts | {"effects": [*facts.get("effects", ()), *self._listed(held, state)]}
        if self._on_failure == "raise":
            raise verification_error(report)
        report = storable(report)
        return interrupt({"verification": report.to_dict() | facts, "text": str(report)})

    def _listed(self, calls: Sequence[HeldCall], state: Any) -> list[EffectRecord]:
        return list(map(record_of, with_shown(calls, self._verifier.redactor(state))))

    def _wait(
        self, state: Any, report: Report, facts: dict[str, Any], recording: Recording | None
    ) -> dict[str, Any]:
        """The update for a turn that ended on a question, and leaves its verdict to the next."""
        verifier = self._verifier
        start = as_dict(state).get(START_KEY) or {}
        calls = unsent(start)
        has_next_turn = checkpointer_of(ensure_config()) is not None
        if recording:
            start = start_for_next_turn(verifier, state, start) if has_next_turn else {}
            if not start:
                recording.keep()
                report = _with_warnings(report, _KEPT)
        elif not calls and leaves_nothing_half_done(verifier, state, start):
            start = {}
        else:
            start = start_for_next_turn(verifier, state, start)
        dropped = [] if start and has_next_turn else calls
        if dropped:
            report = _with_warnings(report, dropped_note(dropped))
        elif calls:
            facts["effects"] += self._listed(calls, state)
        self._close_turn()
        update = {"verification": storable(report).to_dict() | facts, START_KEY: start}
        return _with_tasks(update, tasks_left_unsent(state, dropped))

    def _close_turn(self) -> None:
        if self._verifier.world is not None:
            config = ensure_config()
            run_steps_beside(run_loop(config), partial(close_turn, config))


def _repair(report: Report, start: Start) -> dict[str, Any]:
    """The update that sends the agent back. It cannot take a call back, so all of its own go."""
    lines = ["The final state was checked, and it is not as expected.", report.to_prompt()]
    update = {}
    if dropped := [call for call in unsent(start) if "from" not in call]:
        lines.append(f"{dropped_note(dropped)} Make again those that are right.")
        owed = {*start.get("owed", ()), *(call["name"] for call in dropped)}
        owed -= unwanted_effects(report.differences)
        update[START_KEY] = without_calls(start, dropped) | {"owed": sorted(owed)}
    lines.append("Put these right, and change nothing else.")
    return {**update, "messages": [HumanMessage("\n".join(lines), name="verification")]}


def _with_warnings(report: Report, *warnings: str) -> Report:
    return replace(report, warnings=[*report.warnings, *warnings])


def _with_tasks(update: dict[str, Any], tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    return update | {"tasks": [*update.get("tasks", ()), *tasks]} if tasks else update


def check_choice(on_failure: str, choices: Sequence[str]) -> None:
    if on_failure not in choices:
        raise ValueError(f"on_failure is one of {list(choices)}, not {on_failure!r}.")


def verification_node(
    *,
    world: Any = None,
    expected: Any = None,
    changes: Any = None,
    ignore: Ignore | None = None,
    unordered: Unordered | None = None,
    redact: Redact = (),
    on_failure: OnFailure = "record",
    rules: Rules = (),
) -> VerificationNode:
    """Make a node that verifies a graph which you build yourself.

    It goes at the end, and its `.start` at the beginning. The state must extend
    `VerificationState`.

    Args:
        world, expected, changes, ignore, unordered, redact, rules: As in `with_verification`,
            except that the world cannot be a `Journal`.
        on_failure: `record` the report, `raise` it, or `interrupt` for a person.

    >>> from langgraph.graph import StateGraph
    >>> from copilot_tools import VerificationState
    >>> class State(VerificationState):
    ...     count: int
    >>> verify = verification_node(changes={"count": 1})
    >>> builder = StateGraph(State).set_entry_point("start")
    >>> builder = builder.add_sequence([verify.start, ("work", lambda _: {"count": 1}), verify])
    >>> builder.compile().invoke({"count": 0})["verification"]["passed"]
    True
    """
    check_choice(on_failure, ["record", "raise", "interrupt"])
    spec = Spec.of(expected, changes, ignore, unordered, redact, rules)
    verifier = RunVerifier(world, spec)
    if verifier.records:
        raise SetupError(
            "A journal must know which writes are this run's, and a node cannot see the others. "
            "Compile the graph without this node, and use with_verification(graph, world=journal)."
        )
    verifier.refuse_rules_outside(None)
    return VerificationNode(verifier, on_failure)
