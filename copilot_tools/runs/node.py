"""The verification node."""

from collections.abc import Mapping, Sequence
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
from .._steps import run_steps_beside
from ..tasks.context import refuse_shallow, storable, verification_error
from ..tasks.records import revised, without
from ..tasks.state import START_KEY, has_lists, no_task
from ..tasks.transitions import revoke
from ..tasks.view import titles
from ..verify.diff.paths import Ignore, Redact, Unordered
from ..verify.report.result import Report
from ..verify.rules.files import Rules
from ..verify.spec import Spec
from ..verify.worlds.recording import Recording
from .failures import asks_user, awaits_answer, leaves_nothing_half_done, only_waits, to_repair
from .lost_starts import close_turn, note_reported, true_start
from .starts import start_for_next_turn
from .turn_tasks import queue_in, without_reopened
from .verifier import RunVerifier

OnFailure: TypeAlias = Literal["record", "raise", "interrupt"]
_KEPT = "What this turn wrote is kept, and no later turn will verify or undo it."
_UNDONE = "All that this run wrote to the database was undone."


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
        start = run_steps_beside(
            run_loop(config), partial(true_start, self._verifier, state, config)
        )
        # The last turn's report goes, so that a run which breaks cannot leave an old pass behind.
        return {START_KEY: start, "verification": None}

    def __call__(self, state: Any) -> dict[str, Any]:
        config = ensure_config()
        keep_out_of_cache(config)
        values = as_dict(state)
        verifier = self._verifier
        start = values.get(START_KEY) or {}
        if recording := verifier.recording(start):
            recording.close()
        report = verifier.report(state, start)
        earlier = values.get("verification") if self._max_repairs else None
        facts: dict[str, Any] = {"repairs": earlier["repairs"] + 1 if earlier else 0}
        if verifier.spec.rules and verifier.spec.goal is None:
            facts["rules_only"] = True  # so a pass does not show that the work is complete
        if recording:
            facts |= {"scope": recording.save()["scope"], "undone": False}
        if only_waits(report, verifier, state, start):
            return self._wait(state, replace(report, waiting=True), facts, recording)
        may_repair = not report.passed and facts["repairs"] < self._max_repairs
        if may_repair and not asks_user(state):
            wrong = to_repair(report, verifier, state, start)
            if not wrong.passed:
                return {
                    "verification": storable(report).to_dict() | facts,
                    "messages": [_repair(wrong)],
                }
        broken = verifier.recording(start.get("broken"))
        if recording and not report.passed and self._on_failure == "undo":
            conflict = recording.undo() or (broken.undo() if broken else None)
            note = verifier.redactor(state).scrub(" ".join((conflict or _UNDONE).split()))
            report = replace(report, warnings=[*report.warnings, note])
            facts["undone"] = conflict is None
        elif recording:
            for each in filter(None, [recording, broken]):
                each.keep()
        stored = storable(report).to_dict() | facts
        self._close_turn()
        if not report.passed and self._on_failure in ("raise", "interrupt"):
            run_steps_beside(run_loop(config), partial(note_reported, start, config))
        if not report.passed and self._on_failure == "raise":
            raise verification_error(report)
        if not report.passed and self._on_failure == "interrupt":
            text = str(storable(report))
            stored["answer"] = interrupt({"verification": stored.copy(), "text": text})
        update = _after_undo(state, start) if facts.get("undone") else {}
        # This report has answered for them, so later turns need not.
        if resent := [t for t in queue_in(values).records if "resent" in t]:
            update["tasks"] = [
                *update.get("tasks", ()),
                *(revised(without(t, "resent")) for t in resent),
            ]
        # The answer may lead to a correction, which a new start would take for a side effect.
        goes_on = not report.passed and not recording and awaits_answer(state)
        next_start = start_for_next_turn(verifier, state, start) if goes_on else {}
        return {"verification": stored, START_KEY: next_start, **update}

    def _wait(
        self, state: Any, report: Report, facts: dict[str, Any], recording: Recording | None
    ) -> dict[str, Any]:
        """The update for a turn that ended on a question, and leaves its verdict to the next."""
        start = as_dict(state).get(START_KEY) or {}
        if recording:
            has_next_turn = checkpointer_of(ensure_config()) is not None
            start = start_for_next_turn(self._verifier, state, start) if has_next_turn else {}
            if not start:
                recording.keep()
                report = replace(report, warnings=[*report.warnings, _KEPT])
        elif leaves_nothing_half_done(self._verifier, state, start):
            start = {}
        else:
            start = start_for_next_turn(self._verifier, state, start)
        self._close_turn()
        return {"verification": storable(report).to_dict() | facts, START_KEY: start}

    def _close_turn(self) -> None:
        if self._verifier.world is not None:
            config = ensure_config()
            run_steps_beside(run_loop(config), partial(close_turn, config))


def _repair(report: Report) -> HumanMessage:
    return HumanMessage(
        f"The final state was checked, and it is not as expected.\n{report.to_prompt()}\n"
        "Put these right, and change nothing else.",
        name="verification",
    )


def _after_undo(state: Any, start: Mapping[str, Any]) -> dict[str, Any]:
    """The update that takes back the turn's tasks which were done or under way."""
    values = as_dict(state)
    queue = queue_in(values)
    done = queue.having("done")
    earlier = set(without_reopened(start, queue)["finished"])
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
