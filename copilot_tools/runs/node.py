"""The verification node."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from langchain_core.messages import HumanMessage
from langchain_core.runnables import ensure_config
from langgraph.types import interrupt
from typing_extensions import TypedDict

from .._compat import checkpointer_of, delta_channel
from .._state import as_dict
from ..queue.context import refuse_shallow
from ..queue.records import revised, without
from ..verify.paths import Ignore, Redact, Unordered
from ..verify.report import VerificationError
from ..verify.spec import Spec
from .verifier import START_KEY, RunVerifier, queue_in

OnFailure: TypeAlias = Literal["record", "raise", "interrupt"]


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
        self._verifier, self._on_failure, self._max_repairs = verifier, on_failure, max_repairs

    def start(self, state: Any) -> dict[str, Any]:
        """Record the start of a turn in `state`. Add this as a node before any work.

        >>> from copilot_tools import verification_node
        >>> verify = verification_node(changes={"count": 1})
        >>> verify({**verify.start({"count": 0}), "count": 1})["verification"]["passed"]
        True
        """
        refuse_shallow(checkpointer_of(ensure_config()))
        # The last turn's report goes, so that a run which breaks cannot leave an old pass behind.
        return {START_KEY: self._verifier.record_start(state), "verification": None}

    def __call__(self, state: Any) -> dict[str, Any]:
        values = as_dict(state)
        report = self._verifier.report(state, values.get(START_KEY))
        earlier = values.get("verification") if self._max_repairs else None
        stored = report.to_dict() | {"repairs": earlier["repairs"] + 1 if earlier else 0}
        if not report.passed:
            if self._on_failure == "raise":
                raise VerificationError(report)
            if self._on_failure == "interrupt":
                stored["answer"] = interrupt({"verification": stored.copy(), "text": str(report)})
            if stored["repairs"] < self._max_repairs:
                request = HumanMessage(
                    f"The final state was checked, and it is not as expected.\n{report}\n"
                    "Put these right, and change nothing else.",
                    name="verification",
                )
                return {"verification": stored, "messages": [request]}
        # This report has answered for them, so later turns need not.
        resent = [revised(without(t, "resent")) for t in queue_in(values).records if "resent" in t]
        return {"verification": stored, START_KEY: {}} | ({"tasks": resent} if resent else {})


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
) -> VerificationNode:
    """Make a node that verifies a graph which you build yourself.

    It goes at the end, and its `.start` at the beginning. The state must extend
    `VerificationState`.

    Args:
        world, expected, changes, ignore, unordered, redact: As in `with_verification`.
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
    spec = Spec.of(expected, changes, ignore, unordered, redact)
    return VerificationNode(RunVerifier(world, spec), on_failure)
