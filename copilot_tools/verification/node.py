"""The verification node."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NotRequired, TypeAlias

from langchain_core.messages import HumanMessage
from langgraph.types import interrupt
from typing_extensions import TypedDict

from .._channels import stored_as_writes
from .._state import as_dict
from ..verify.paths import Ignore, PathPattern, Rules, Unordered
from ..verify.report import VerificationError
from ..verify.worlds import as_world
from .judge import START_KEY, Judge

OnFailure: TypeAlias = Literal["record", "raise", "interrupt"]


def _last_write(_: Any, writes: Sequence[Any]) -> Any:
    return writes[-1]


class VerificationState(TypedDict):
    """The keys that `verification_node` needs. `with_verification` adds them for you.

    >>> from copilot_tools import TaskState
    >>> class State(TaskState, VerificationState): ...
    """

    verification: NotRequired[dict[str, Any] | None]
    verification_start: NotRequired[Annotated[dict[str, Any], stored_as_writes(_last_write)]]


class VerificationNode:
    def __init__(
        self, judge: Judge, on_failure: str, redact: Iterable[PathPattern], max_repairs: int = 0
    ) -> None:
        self.__name__ = "verify"
        self._judge, self._on_failure, self._max_repairs = judge, on_failure, max_repairs
        self._redact = [redact] if isinstance(redact, str) else list(redact)

    def start(self, state: Any) -> dict[str, Any]:
        """The node that records the start. Run it before any work."""
        # The last turn's report goes, so that a run which breaks cannot leave an old pass behind.
        return {START_KEY: self._judge.record_start(state), "verification": None}

    def __call__(self, state: Any) -> dict[str, Any]:
        values = as_dict(state)
        report = self._judge.report(state, values.get(START_KEY)).redact(self._redact)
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
        return {"verification": stored, START_KEY: {}}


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
    redact: Iterable[PathPattern] = (),
    on_failure: OnFailure = "record",
) -> VerificationNode:
    """A node for the end of a graph that you build yourself. Its `.start` goes at the beginning.

    The state must extend `VerificationState`. The arguments are those of `with_verification`.

    >>> from langgraph.graph import StateGraph
    >>> class State(VerificationState):
    ...     count: int
    >>> verify = verification_node(changes={"count": 1})
    >>> builder = StateGraph(State).set_entry_point("start")
    >>> builder = builder.add_sequence([verify.start, ("work", lambda _: {"count": 1}), verify])
    >>> builder.compile().invoke({"count": 0})["verification"]["passed"]
    True
    """
    check_choice(on_failure, ["record", "raise", "interrupt"])
    source = None if world is None else as_world(world)
    return VerificationNode(
        Judge(source, expected, changes, Rules(ignore, unordered)), on_failure, redact
    )
