"""What an agent's tool results show, whatever its last words say."""

from collections.abc import Collection, Mapping, Sequence

from langchain_core.messages import ToolMessage

from .._text import shorten
from ..respond.outcome import Outcome, read_outcome
from ..tasks.transitions import Ending
from .history import Turn, is_task_reply
from .stops import was_invalid
from .unsent_calls import unsent_calls

_UNDER_WAY = ("requested", "partial")


def doubtful_ending(
    turns: Sequence[Turn], tools: Collection[str], *, is_structured: bool
) -> Ending | None:
    """How the attempt ended, if its last words cannot be taken for success.

    `turns` run from the last back, and `tools` are the names of the agent's tools. If the response
    `is_structured`, the last turn may hold it as a tool call.
    """
    rounds = [
        [answer for answer in turn.answers if _is_work(answer, is_structured and turn is turns[0])]
        for turn in turns
    ]
    answers = [answer for each in rounds for answer in each]
    has_acted = any(a.status != "error" and read_outcome(a) != "failed" for a in answers)
    latest = next(filter(None, rounds), ())
    failures = [a for a in latest if not has_acted or read_outcome(a) in ("failed", "partial")]
    if name := next((name for name in unsent_calls(turns, tools) if name in tools), None):
        reason = f"The model wrote a call of {name} as text, so it did not run."
    elif failures:
        text = failures[-1].text
        said = text.rsplit("\n", 1)[0] if read_outcome(failures[-1]) else text
        reason = f"The worker ended after a tool call had failed: {shorten(said, 500)}"
    else:
        return None
    # Even a tool that failed may have had its effect, as a request that timed out can.
    return Ending("cut_short" if all(map(was_invalid, answers)) else "unknown", reason)


def has_work_under_way(turns: Sequence[Turn]) -> bool:
    """Whether any tool's result in these turns is under way."""
    return any(is_under_way(answer) for turn in turns for answer in turn.answers)


def is_under_way(result: object) -> bool:
    """Whether a tool's result says that its action was requested or partly done."""
    if isinstance(result, ToolMessage) and not is_task_reply(result):
        return read_outcome(result) in _UNDER_WAY or is_under_way(result.artifact)
    return isinstance(result, Outcome) and result.status in _UNDER_WAY


def is_response_under_way(response: object) -> bool:
    """The same for the state that a `Response` step writes."""
    outcome = response.get("outcome") if isinstance(response, Mapping) else None
    return isinstance(outcome, Mapping) and outcome.get("status") in _UNDER_WAY


def _is_work(answer: ToolMessage, may_be_response: bool) -> bool:
    if answer.name == "write_todos":
        return False
    return not may_be_response or answer.status == "error" or read_outcome(answer) is not None
