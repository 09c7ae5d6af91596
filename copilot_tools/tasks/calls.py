"""What one call of the task tool does to a queue, and what it says."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._steps import Steps
from .._text import plural, printable, shorten, some
from ..respond.outcome import Outcome
from .checks import Completion, needs_world
from .queue import Queue, count_failure, finish, take, titles
from .records import TaskRecord, create, merge

MODES = ("add_tasks", "get_next", "mark_done", "mark_failed", "status")
_USAGE = f"Valid modes: {', '.join(MODES)}. add_tasks needs new_tasks, a list of task titles."


@dataclass(frozen=True)
class Setting:
    """All that a call depends on, apart from its arguments and the queue."""

    completion: Completion
    auto_advance: bool
    can_fail: bool
    beside_work: bool
    """Whether other tools are running from the same message."""
    origin: str
    claim: str


@dataclass(frozen=True)
class Effect:
    outcome: Outcome
    changed: list[TaskRecord] = field(default_factory=list)

    def after(self, queue: Queue) -> Queue:
        return Queue(merge(queue.records, self.changed), queue.current_title)


def _refuse(reason: str) -> Effect:
    return Effect(Outcome("failed", f"{reason} Nothing changed."))


def _quote(task: TaskRecord) -> str:
    return some([task["title"]])


def read_titles(value: Any) -> list[str] | None:
    """Models send a list as JSON text, as Python text, or as one bare title."""
    if isinstance(value, str):
        parsed: Any = None
        for parse in (json.loads, ast.literal_eval) if value.lstrip()[:1] == "[" else ():
            try:
                parsed = parse(value.strip())
                break
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue  # such as "[urgent] Call the bank"
        value = parsed if isinstance(parsed, list) else [value]
    if not isinstance(value, list | tuple) or not value:
        return None
    if not all(type(title) in (str, int, float) and str(title).strip() for title in value):
        return None
    return [str(title) for title in value]


def apply(queue: Queue, args: Mapping[str, Any], setting: Setting) -> Steps[Effect]:
    mode, note = args.get("mode"), args.get("note")
    note = note if isinstance(note, str | None) else json.dumps(note, default=str)
    if mode not in MODES:
        return _refuse(f"{shorten(repr(mode), 60)} is not a mode. {_USAGE}")
    new = read_titles(args.get("new_tasks"))
    if mode == "add_tasks":
        if new is None:
            return _refuse(f"new_tasks holds no titles, or something that is not one. {_USAGE}")
        added = create(queue.records, new, setting.origin)
        return Effect(Outcome("done", f"Added {plural(len(new), 'task')}: {some(new, 3)}."), added)
    effect = yield from _without_adding(queue, mode, note, setting)
    if new and new != ["null"]:
        summary = f"{effect.outcome.summary} new_tasks was not added: only add_tasks does that."
        return Effect(Outcome(effect.outcome.status, summary), effect.changed)
    return effect


def _without_adding(queue: Queue, mode: str, note: str | None, setting: Setting) -> Steps[Effect]:
    if mode == "status":
        return Effect(Outcome("done", f"Read the queue.\n{queue.summary()}"))
    if mode == "get_next":
        return (yield from _get_next(queue, setting))
    task = queue.current
    if task is None:
        return _refuse(f"There is no current task, so {mode} has nothing to mark. Call get_next.")
    if mode == "mark_failed":
        effect = _mark_failed(queue, task, note, setting)
    else:
        effect = yield from _mark_done(queue, task, note, setting)
    after = effect.after(queue)
    if not setting.auto_advance or after.current is not None:
        return effect
    following = yield from _get_next(after, setting)
    summary = f"{effect.outcome.summary} {following.outcome.summary}"
    return Effect(Outcome(effect.outcome.status, summary), effect.changed + following.changed)


def _get_next(queue: Queue, setting: Setting) -> Steps[Effect]:
    if (task := queue.current) is not None:
        summary = f'The current task is already "{task["title"]}". Mark it before taking another.'
        return Effect(Outcome("done", summary))
    if queue.assigned:
        return Effect(Outcome("done", "Your task is finished. Other workers will take the rest."))
    if not (ready := queue.ready()):
        if blocked := titles(queue.blocked()):
            summary = f"No task is ready. Blocked by a failed task: {some(blocked)}."
        elif waiting := titles(queue.having("pending")):
            summary = f"No task is ready. Waiting for other tasks: {some(waiting)}."
        else:
            failed = titles(queue.having("failed"))
            summary = "The queue is empty." + (f" Failed: {some(failed)}." if failed else "")
        return Effect(Outcome("done", summary))
    if "changes" in ready[0] and setting.completion.world is None:
        raise needs_world(ready[0])
    taken = [take(ready[0], setting.claim)]
    taken = yield from setting.completion.with_baselines(taken, shared=False)
    return Effect(
        Outcome("done", f'Took the next task, still to do: "{taken[0]["title"]}".'), taken
    )


def _mark_failed(queue: Queue, task: TaskRecord, note: str | None, setting: Setting) -> Effect:
    if not setting.can_fail:
        return _refuse(
            "mark_failed needs a state that holds `failed_tasks`, and this one does not. "
            f"{_quote(task)} is still the current task."
        )
    reason = note or "No reason was given."
    failed = finish(task, "failed", reason, queue.next_order, setting.claim)
    summary = f"Marked {_quote(task)} as failed; it is not done: {printable(shorten(reason, 200))}"
    return Effect(Outcome("done", summary), [failed])


def _mark_done(queue: Queue, task: TaskRecord, note: str | None, setting: Setting) -> Steps[Effect]:
    completion, order = setting.completion, queue.next_order
    checked_later = task.get("assigned") == "checked_later"
    if "changes" in task and completion.world is None and not checked_later:
        raise needs_world(task)
    if completion.applies_to(task) and setting.beside_work:
        return _refuse(
            f"{_quote(task)} cannot be checked while other tools are running. Read their results, "
            "then call mark_done in a message without them."
        )
    objection = yield from completion.objection({**task, "result": note})
    if objection is None:
        done = finish(task, "done", note, order, setting.claim)
        if checked_later:
            return Effect(Outcome("requested", f"Handed in {_quote(task)} to be checked."), [done])
        return Effect(Outcome("done", f"Marked {_quote(task)} as done."), [done])
    task = count_failure(task, objection, completion.max_attempts, order, setting.claim)
    attempt = f"attempt {task['attempts']} of {completion.max_attempts}"
    verdict = "has now failed" if task["status"] == "failed" else "is still the current task"
    summary = f"{_quote(task)} did not pass its check ({attempt}) and {verdict}.\n{objection}"
    return Effect(Outcome("failed", summary), [task])
