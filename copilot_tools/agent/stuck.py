"""Notice a model that goes round in circles on one task."""

from collections.abc import Sequence

from ..attempts.doubts import is_work
from ..attempts.history import Turn
from ..tasks.records import digest
from ..tasks.state import is_task_reply

STUCK_KEY = "task_stuck"
"""The key in `response_metadata` with which the middleware says, in the model's place, why."""
MOST_IDLE_REPLIES = 4
"""Replies in a row that only repeat a failed call, or call the task tool to no effect."""
MOST_FRUITLESS_REPLIES = 25
"""Replies in a row in which no call succeeds with a new result. It leaves room for polling."""


def why_stuck(turns: Sequence[Turn]) -> str | None:
    """Why the model is getting nowhere, if it is. `turns` run from the last back."""
    seen: set[str] = set()
    idle = 0
    fruitless = 0
    for turn in reversed(turns[: 4 * MOST_FRUITLESS_REPLIES]):
        calls = {call["id"]: call for call in turn.calls}
        if not calls:
            continue
        idle += 1
        fruitless += 1
        for answer in turn.answers:
            call = calls.get(answer.tool_call_id)
            result = digest(call and [call["name"], call["args"]], answer.text)
            is_new = result not in seen
            seen.add(result)
            has_worked = answer.status == "success"
            if is_task_reply(answer) and not answer.artifact["ids"]:
                continue
            if is_new or (has_worked and is_work(answer)):
                idle = 0
            if is_new and has_worked:
                fruitless = 0
    if idle >= MOST_IDLE_REPLIES or fruitless >= MOST_FRUITLESS_REPLIES:
        return f"The model was stuck: its last {fruitless} replies got no further."
    return None
