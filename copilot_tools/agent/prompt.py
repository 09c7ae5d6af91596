"""Shape the prompt of an agent that works a queue. The stored messages are never changed."""

from collections.abc import Sequence

from langchain_core.messages import AnyMessage, HumanMessage

from .._text import plural
from ..queue.view import Queue
from .history import is_task_reply, turns_backwards

REMINDER_NAME = "task_queue"


def fold(messages: Sequence[AnyMessage], queue: Queue) -> list[AnyMessage]:
    """Leave out the work on finished tasks, in whole turns, so no call loses its result."""
    turns = list(turns_backwards(messages))[::-1]
    finishing = [turn for turn in turns if any(a["finished"] for a in turn.artifacts())]
    if not finishing:
        return list(messages)
    last = finishing[-1]
    # The agent has yet to read the last result, or found its current task there.
    keep_last = last is turns[-1] or last.artifacts()[-1]["current_task"] is not None
    horizon = last.begin if keep_last else last.end
    dropped: set[int] = set()
    on_task = False
    for turn in turns:
        if turn.begin >= horizon:
            break
        artifacts = turn.artifacts()
        only_queue_calls = artifacts and len(artifacts) == len(turn.answers)
        if on_task or only_queue_calls or any(artifact["finished"] for artifact in artifacts):
            dropped.update(range(turn.begin, turn.end))
        on_task = artifacts[-1]["current_task"] is not None if artifacts else on_task
    dropped.update(i for i in range(horizon) if messages[i].name == REMINDER_NAME)
    if not dropped:
        return list(messages)
    failed = len(queue.having("failed"))
    note = HumanMessage(
        f"[Messages about finished tasks are left out: {queue.finished_count - failed} done, "
        f"{failed} failed, {plural(len(queue.having('pending')), 'task')} pending.]",
        name=REMINDER_NAME,
    )
    first = min(dropped)
    kept = [message for index, message in enumerate(messages) if index not in dropped]
    return [*kept[:first], note, *kept[first:]]


def with_current_task(messages: Sequence[AnyMessage], queue: Queue) -> list[AnyMessage]:
    """Name the current task, if summarising or trimming took away the message that did."""
    task = queue.current
    if task is None or any(_names(message, task["title"]) for message in reversed(messages)):
        return list(messages)
    # First, where it cannot come between a call and its result, and stays put for the cache.
    lead = next((i for i, m in enumerate(messages) if m.type != "system"), len(messages))
    note = HumanMessage(f"[Your current task: {task['title']}]", name=REMINDER_NAME)
    return [*messages[:lead], note, *messages[lead:]]


def _names(message: AnyMessage, title: str) -> bool:
    if isinstance(message, HumanMessage):
        return message.text == title or message.text.startswith(f"{title}\n")
    artifact = getattr(message, "artifact", {})
    return is_task_reply(message) and artifact["current_task"] == title and title in message.text
