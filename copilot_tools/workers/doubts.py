"""Signs that an agent which ended normally has not done its work."""

from collections.abc import Collection, Sequence
from typing import Any

from langchain_core.messages import ToolMessage

from .._text import shorten
from ..agent.history import Turn
from ..agent.unsent_calls import unsent_calls
from ..queue.transitions import Ending


def doubtful_ending(turns: Sequence[Turn], tools: Collection[str]) -> Ending | None:
    """How the attempt ended, if its last words cannot be taken for success.

    `turns` run from the last back, and `tools` are the names of the agent's tools.
    """
    answers = [answer for turn in turns for answer in turn.answers]
    has_acted = any(a.status != "error" or _outcome(a) == "partial" for a in answers)
    latest = next((turn.answers for turn in turns if turn.answers), ())
    failures = [a for a in latest if not has_acted or _outcome(a) in ("failed", "partial")]
    if name := next((name for name in unsent_calls(turns) if name in tools), None):
        reason = f"The model wrote a call of {name} as text, so it did not run."
    elif failures:
        said = failures[-1].artifact["summary"] if _outcome(failures[-1]) else failures[-1].text
        reason = f"The worker ended after a tool call had failed: {shorten(said, 500)}"
    else:
        return None
    # Even a tool that failed may have had its effect, as a request that timed out can.
    return Ending("unknown" if answers else "cut_short", reason)


def _outcome(answer: ToolMessage) -> Any:
    is_ours = isinstance(answer.artifact, dict) and "summary" in answer.artifact
    return answer.artifact.get("outcome") if is_ours else None
