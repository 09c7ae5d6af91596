"""How far a run of a workflow file has got, and how a failure says so.

A run has `failed` only if none of the user's processors ran, and no request left apart from an
answered GET, HEAD or OPTIONS, or one that met a 429. In every other case it is `unknown`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import TypedDict

from ..outcome import Outcome
from ..response import WorkflowState

_READS = ("GET", "HEAD", "OPTIONS")
_TOO_MANY_REQUESTS = 429
_MOST_NAMED = 5


class Act(TypedDict):
    """A request that may have left, or a run of one of the user's processors."""

    step: str
    method: str | None
    status: int | None


class RunState(WorkflowState, total=False):
    """The state of a workflow file. Its own key is no variable."""

    acts: list[Act]


def may_have_taken_effect(act: Act) -> bool:
    """All may have, apart from a read that was answered, and a request that met a rate limit."""
    if act["method"] in _READS:
        return act["status"] is None
    return act["status"] != _TOO_MANY_REQUESTS


def with_doubts(cause: str, own: Act | None, earlier: Iterable[Act]) -> str:
    """The cause of a step's failure, with the requests that may have taken effect all the same."""
    if own and own["method"] and may_have_taken_effect(own):
        cause += "; it may still have taken effect"
    if requests := [act for act in earlier if act["method"] and may_have_taken_effect(act)]:
        cause += f"; before that, {_listed(requests)} may have taken effect"
    return cause


def failure_of(state: Mapping[str, Any], summary: str) -> Outcome:
    """The outcome of a run that has ended in this state with no result."""
    acts = state.get("acts", [])
    if not acts:
        return Outcome("failed", summary)
    summary = summary.removesuffix(".") + "."
    if not (doubtful := list(filter(may_have_taken_effect, acts))):
        harmless = f"It had sent only {_listed(acts)}, which should not have taken effect."
        return Outcome("failed", f"{summary} {harmless}")
    if _listed(doubtful) not in summary:
        summary += f" It had got as far as {_listed(doubtful)}."
    return Outcome("unknown", summary)


def _listed(acts: list[Act]) -> str:
    names = list(map(_named, acts[:_MOST_NAMED]))
    if more := len(acts) - len(names):
        names.append(f"{more} more")
    return " and ".join(names)


def _named(act: Act) -> str:
    if act["method"] is None:
        return f'the step "{act["step"]}"'
    answer = f"answered {act['status']}" if act["status"] else "not answered"
    return f'the {act["method"]} of the step "{act["step"]}" ({answer})'
