"""Choose what an agent that works a queue sees. The stored messages are never changed.

A task that the model planned keeps the conversation. Finished tasks are left out of that 16 at a
time, so that the provider's prompt cache holds in between. No prompt ends on an assistant message.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage

from .._text import plural, shorten
from ..attempts.history import (
    REMINDER_NAME,
    Turn,
    attempt_name,
    is_from_user,
    task_id_of,
    turns_backwards,
)
from ..attempts.unsent_calls import unsent_calls
from ..tasks.records import TaskRecord, feedback_of
from ..tasks.state import is_task_reply
from ..tasks.view import Queue
from .mentions import named_values, words_of
from .questions import closing_question
from .replies import ALREADY_WORKED, if_called_off, request_for

FOLD_AFTER_TASKS = 16
"""Each fold changes the prompt's start, which a provider must cache anew. So it takes this many."""
_MOST_EARLIER_CALLS = 10


class _Span(NamedTuple):
    """The turns that were spent on one task, one after another."""

    attempt: str | None
    """It is `None` for turns that the middleware has not seen, which give only the `title`."""
    title: str | None
    turns: list[Turn]

    def is_for(self, task: TaskRecord | None) -> bool:
        if task is None:
            return False
        return self.attempt == attempt_name(task) if self.attempt else self.title == task["title"]


def note(text: str) -> HumanMessage:
    """A message of ours in the user's place."""
    return HumanMessage(text, name=REMINDER_NAME)


def for_current_task(
    messages: Sequence[AnyMessage], queue: Queue, *, folds: bool
) -> list[AnyMessage]:
    """The conversation with the current task in it as a request, and without what it can spare.

    A task from the user's code sees no other task's messages. One that a model planned needs them,
    and so does a reply to the user, so there only the oldest are left out.
    """
    task = queue.current
    turns = list(turns_backwards(messages))[::-1]
    spans = _spans(turns, queue)
    others = [span for span in spans if not span.is_for(task)]
    is_alone = folds and task is not None and "planned" not in task
    hidden = []
    if folds:
        hidden = others if is_alone else _oldest(others, task)
    left_out = _indexes(messages, (turn for span in hidden for turn in span.turns))
    for span in spans[-1:] if folds else ():
        left_out |= _indexes(messages, _in_vain(span.turns))
    notes: defaultdict[int, list[AnyMessage]] = defaultdict(list)
    if hidden and not is_alone:
        horizon = hidden[-1].turns[-1].end
        plans = (turn for turn in turns if turn.end <= horizon and _is_only_about_queue(turn))
        left_out |= _indexes(messages, plans)
        notes[horizon].append(note(_about_folded(hidden)))

    def ask(text: str, title: str, first: Turn | None) -> None:
        begin = first.begin if first else len(messages)
        before = (messages[i] for i in reversed(range(begin)) if i not in left_out)
        nearby = [*islice(before, 1), *(first.answers if first else ())]
        if not any(_gives(title, message) for message in nearby):
            notes[begin].append(note(text))

    planned = {record["title"] for record in queue.records if "planned" in record}
    for span in others[len(hidden) :]:
        if span.title and span.attempt:
            text = _for_planned(span.title) if span.title in planned else span.title
            ask(text, span.title, span.turns[0])
    if task:
        first = next((span.turns[0] for span in spans if span.is_for(task)), None)
        before = messages[: first.begin] if first else messages
        ask(_request(task, queue, before, hidden if is_alone else []), task["title"], first)
    shaped: list[AnyMessage] = []
    for index, message in enumerate(messages):
        shaped += notes.get(index, ())
        shaped += [] if index in left_out else [message]
    return [*shaped, *notes[len(messages)]]


def _oldest(finished: list[_Span], task: TaskRecord | None) -> list[_Span]:
    """Those to fold. The latest never is, and no fold falls between a task and the last words."""
    count = max(0, len(finished) - (1 if task else 2))
    return finished[: count - count % FOLD_AFTER_TASKS]


def _in_vain(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each reply that wrote its call as text again after a reminder, with the one before it.

    A model that sees such replies goes on copying them, so it is asked afresh.
    """
    first = None
    for index, turn in enumerate(turns):
        if turn.calls or not unsent_calls(turns[index::-1]):
            first = None
        elif first is None:
            first = turn
        else:
            yield from (first, turn)
            first = None


def _spans(turns: Sequence[Turn], queue: Queue) -> list[_Span]:
    titles = {task["id"]: task["title"] for task in queue.records}
    spans: list[_Span] = []
    held = None
    for turn in turns:
        artifacts = turn.artifacts()
        taken = artifacts[-1]["current_task"] if artifacts else held
        title = titles.get(task_id_of(turn.attempt)) if turn.attempt else held or taken
        held = None if turn.attempt else taken
        if not turn.attempt and title is None:
            continue
        last = spans[-1] if spans else None
        # The call that takes a task comes before the turns that are marked as that task's.
        if last and last.title == title and last.attempt in (None, turn.attempt):
            spans[-1] = _Span(turn.attempt, title, [*last.turns, turn])
        else:
            spans.append(_Span(turn.attempt, title, [turn]))
    return spans


def _indexes(messages: Sequence[AnyMessage], turns: Iterator[Turn]) -> set[int]:
    """Where these turns are, with the reminders after them. What the user has answered stays."""
    found: set[int] = set()
    for turn in turns:
        end = turn.end
        while end < len(messages) and _is_reminder(messages[end]):
            end += 1
        is_answered = not turn.answers and end < len(messages) and is_from_user(messages[end])
        found.update(() if is_answered else range(turn.begin, end))
    return found


def _is_reminder(message: AnyMessage) -> bool:
    return isinstance(message, HumanMessage) and message.name == REMINDER_NAME


def _is_only_about_queue(turn: Turn) -> bool:
    return bool(turn.answers) and all(map(is_task_reply, turn.answers))


def _about_folded(hidden: Sequence[_Span]) -> str:
    return (
        f"[The messages about {plural(len(hidden), 'earlier task')} are left out. "
        "The mode status gives the queue, or the result of one `task`.]"
    )


def _gives(title: str, message: AnyMessage) -> bool:
    """Whether a message gives the model this task, as a worker's first message and the tool do."""
    if isinstance(message, HumanMessage):
        return f"{message.text}\n".startswith(f"{title}\n")
    return is_task_reply(message) and f"Your task: {title}\n" in message.text


def _for_planned(request: str) -> str:
    return f"Your task: {request}\n{ALREADY_WORKED}"


def _request(
    task: TaskRecord, queue: Queue, before: Sequence[AnyMessage], hidden: Collection[_Span]
) -> str:
    """The current task's request. `hidden` is the work on other tasks that it does not see."""
    parts = [request_for(task, queue)]
    if "missing" in task:  # it was undone, and begun anew
        # The order comes last, and no wrong value is named: a small model copies what it last read.
        failure = f"An earlier attempt was not accepted:\n{feedback_of(task)}"
        parts.insert(0, (hidden and task["missing"]) or failure)
    if _follows_an_answer(before):
        parts.append(if_called_off(task))
    if "planned" in task:
        return _for_planned("\n\n".join(parts))
    if calls := _calls_not_to_repeat(task, before, hidden):
        parts.append("\n".join(["These calls were made earlier. Do not repeat them:", *calls]))
    return "\n\n".join(parts)


def _follows_an_answer(messages: Sequence[AnyMessage]) -> bool:
    """Whether the user's last message came after a question, or after news of open tasks."""
    index = next((i for i in reversed(range(len(messages))) if is_from_user(messages[i])), 0)
    return index > 0 and (
        messages[index - 1].name == REMINDER_NAME or closing_question(messages[:index]) is not None
    )


def _calls_not_to_repeat(
    task: TaskRecord, before: Sequence[AnyMessage], hidden: Collection[_Span]
) -> list[str]:
    """The calls that are out of sight, and that the model would be apt to make again.

    They changed the plan, or did something that the user's messages or this task ask for.
    """
    asked = words_of("\n".join(message.text for message in before if is_from_user(message)))
    title = words_of(task["title"])
    for_task = []
    for_user = []
    for span in hidden:
        if span.attempt and task_id_of(span.attempt) == task["id"]:
            continue  # an attempt that was undone
        for turn in span.turns:
            results = {a.tool_call_id: a for a in turn.answers if a.status == "success"}
            for call in (call for call in turn.calls if call["id"] in results):
                answer = results[call["id"] or ""]
                if is_task_reply(answer) and answer.artifact["mode"] != "add_tasks":
                    continue
                named = named_values(call, title)
                if named and named - named_values(call, words_of(span.title or "")):
                    for_task.append(call)
                elif (turn.attempt and call["name"] not in turn.work) or named_values(call, asked):
                    for_user.append(call)
    return [
        shorten(f"- {call['name']} {json.dumps(call['args'], ensure_ascii=False)}", 300)
        for call in [*for_user, *for_task][-_MOST_EARLIER_CALLS:]
    ]


def with_turns_taken(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Answer each assistant message that nobody answered: providers refuse to go on from one."""
    shaped: list[AnyMessage] = []
    for message, following in zip_longest(messages, messages[1:]):
        shaped.append(message)
        is_unanswered = following is None or following.type == "ai"
        if isinstance(message, AIMessage) and not message.tool_calls and is_unanswered:
            shaped.append(note("[Continue from here.]"))
    return shaped
