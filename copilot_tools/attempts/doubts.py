"""What an agent's tool results show, whatever its last words say."""

import re
from collections.abc import Collection, Sequence

from langchain_core.messages import ToolMessage

from .._text import shorten
from ..respond.outcome import has_failed, read_outcome
from ..tasks.state import is_task_reply
from . import stops
from .history import Turn, is_bookkeeping
from .unsent_calls import unsent_calls


def doubt_in(turns: Sequence[Turn], tools: Collection[str] = ()) -> str | None:
    """Why the agent may not have done its work. `turns` run from the last back.

    `tools` are the names of the agent's tools, by which a call that is written as text is known.
    """
    if name := next((name for name in unsent_calls(turns, tools) if name in tools), None):
        return f"The model wrote a call of {name} as text, so it did not run."
    called_later: set[str | None] = set()
    asked_later: set[str] = set()
    for index, turn in enumerate(turns):
        asked = {call["name"] for call in turn.calls}
        # A tool that raised and ended the run has left no answer.
        if index and not turn.answers and (lost := asked - asked_later):
            return f"The last call of {min(lost)} never gave a result."
        asked_later |= asked
        answers = list(filter(is_work, turn.answers))
        if stops.reply_ending(turn.reply) and any(a.status == "success" for a in answers):
            return "A tool ran on a reply that was cut off part of the way."
        for answer in answers:
            # A call that named no tool has been corrected if any tool was called after it.
            is_last = (
                not called_later if _names_no_tool(answer) else answer.name not in called_later
            )
            if is_last and has_failed(answer):
                said = answer.text.rsplit("\n", 1)[0] if read_outcome(answer) else answer.text
                return f"The last call of {answer.name or 'a tool'} failed: {shorten(said, 500)}"
        called_later.update(answer.name for answer in answers)
    return None


def is_work(answer: ToolMessage) -> bool:
    """Whether this answers a call of some tool other than the task tool or a handoff."""
    return not is_task_reply(answer) and not is_bookkeeping(
        answer.name or "", answer.response_metadata
    )


def _names_no_tool(answer: ToolMessage) -> bool:
    return re.match(r"Error: \S+ is not a valid tool", answer.text) is not None
