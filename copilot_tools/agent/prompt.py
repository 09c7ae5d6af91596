"""Shape the prompt of an agent that works a queue. The stored messages are never changed."""

from collections.abc import Sequence
from itertools import zip_longest

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage

from .._text import plural
from ..attempts.history import REMINDER_NAME, Turn, turns_backwards
from ..tasks.state import is_task_reply
from ..tasks.view import Queue
from .thinking import has_thinking

# Each fold changes the prompt's start, which a provider must then cache anew. So it waits until
# this many tasks, or this many characters about them, have built up.
FOLD_AFTER_TASKS = 16
FOLD_AFTER_CHARACTERS = 32_000
_TASKS_WAITING = "Tasks are waiting in the queue. Call task_management_tool with mode get_next."


def note(text: str) -> HumanMessage:
    """A message of ours in the user's place."""
    return HumanMessage(text, name=REMINDER_NAME)


def with_tasks_announced(messages: Sequence[AnyMessage], ids: Sequence[str]) -> list[AnyMessage]:
    """Say, after each of these user messages, that tasks were waiting when it came.

    A small model that is not told so asks which tasks are meant, and never looks.
    """
    shaped: list[AnyMessage] = []
    for message in messages:
        shaped += [message, note(_TASKS_WAITING)] if message.id in ids else [message]
    return shaped


def fold(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Leave out the work on finished tasks, in whole turns, so no call loses its result.

    Where it folds depends only on the messages before that point, so it stays put as more come.
    """
    foldable: list[Turn] = []
    last = None
    on_task = False
    tasks = 0
    characters = 0
    for turn in reversed(list(turns_backwards(messages))):
        artifacts = turn.artifacts()
        finished = sum(len(artifact["finished"]) for artifact in artifacts)
        if on_task or finished or (artifacts and len(artifacts) == len(turn.answers)):
            foldable.append(turn)
            contents = [turn.calls, *(m.content for m in messages[turn.begin : turn.end])]
            characters += sum(len(str(content)) for content in contents)
        on_task = artifacts[-1]["current_task"] is not None if artifacts else on_task
        tasks += finished
        if finished and (tasks >= FOLD_AFTER_TASKS or characters >= FOLD_AFTER_CHARACTERS):
            last = turn
            tasks = 0
            characters = 0
    if last is None:
        return list(messages)
    counts = last.artifacts()[-1]["counts"]
    text = (
        f"[Messages about finished tasks are left out: {counts['done']} done, "
        f"{counts['failed']} failed, {plural(counts['pending'], 'task')} pending.]"
    )
    # The last turn stays, for the agent to read its results. One that began with thinking cannot:
    # its signature no longer fits, and a tool loop must not go on without it.
    horizon = last.begin
    if has_thinking(last.reply):
        horizon = last.end
        text += "".join(f"\n{answer.name}: {answer.text}" for answer in last.answers)
    dropped = {index for turn in foldable for index in range(turn.begin, turn.end)}
    kept = (m for i, m in enumerate(messages[:horizon]) if i not in dropped)
    return [*(m for m in kept if m.name != REMINDER_NAME), note(text), *messages[horizon:]]


def with_turns_taken(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Answer each assistant message that nobody answered: providers refuse to go on from one."""
    shaped: list[AnyMessage] = []
    for message, following in zip_longest(messages, messages[1:]):
        shaped.append(message)
        is_unanswered = following is None or following.type == "ai"
        if isinstance(message, AIMessage) and not message.tool_calls and is_unanswered:
            shaped.append(note("[Continue from here.]"))
    return shaped


def with_current_task(messages: Sequence[AnyMessage], queue: Queue) -> list[AnyMessage]:
    """Name the current task, if summarising or trimming took away the message that did."""
    task = queue.current
    if task is None or any(_names(message, task["title"]) for message in reversed(messages)):
        return list(messages)
    # First, where it cannot come between a call and its result, and stays put for the cache.
    lead = next((i for i, m in enumerate(messages) if m.type != "system"), len(messages))
    return [*messages[:lead], note(f"[Your current task: {task['title']}]"), *messages[lead:]]


def _names(message: AnyMessage, title: str) -> bool:
    if isinstance(message, HumanMessage):
        if message.name == REMINDER_NAME:
            return f'still to do: "{title}"' in message.text
        return message.text == title or message.text.startswith(f"{title}\n")
    artifact = getattr(message, "artifact", {})
    return is_task_reply(message) and artifact["current_task"] == title and title in message.text
