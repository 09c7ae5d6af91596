"""What one call of the task tool does to a queue, and what it says."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from .._steps import Steps
from .._text import plural, printable, shorten, some
from ..attempts.checks import TaskChecker
from ..attempts.doubts import doubt_in
from ..attempts.endings import Ending
from ..attempts.history import attempt_turns, is_from_user
from ..attempts.stops import veto_ending
from ..respond.outcome import Outcome
from ..tasks.records import TaskRecord, create, merge
from ..tasks.transitions import Stamp
from ..tasks.view import Queue, titles
from .taking import begin_in_conversation, end_in_conversation

TOOL_NAME = "task_management_tool"
MODES = ("add_tasks", "get_next", "mark_done", "mark_failed", "status")
_USAGE = f"Valid modes: {', '.join(MODES)}. add_tasks needs new_tasks, a list of task titles."
_OTHER_TOOLS = "To use another tool, call it by its own name."
_MOST_WRAPPINGS = 6


class ToolOptions(NamedTuple):
    """How one task tool was set up."""

    checker: TaskChecker
    auto_advance: bool
    name: str = TOOL_NAME
    todos: bool = False


class CallContext(NamedTuple):
    """All that a call depends on, apart from its arguments and the queue."""

    tool: ToolOptions
    can_fail: bool
    """Whether the state has a place for failed tasks."""
    beside_work: bool
    """Whether other tools are running from the same message."""
    origin: str
    claim: str
    token: str
    """Names this call among all runs, and stays the same when a sibling call plays it again."""
    messages: Sequence[Any]
    """Those that bear on the current task."""
    conversation: Sequence[Any]


class Reply(NamedTuple):
    """What a call says to the model, and the task records that it changed."""

    outcome: Outcome
    changed: Sequence[TaskRecord] = ()

    def after(self, queue: Queue) -> Queue:
        """The queue with this call's changes."""
        return replace(queue, records=merge(queue.records, self.changed))

    def plus(self, text: str, changed: Sequence[TaskRecord] = ()) -> "Reply":
        """This reply with more to say, and perhaps more changes."""
        outcome = Outcome(self.outcome.status, self.outcome.summary + text)
        return Reply(outcome, [*self.changed, *changed])


def next_step(queue: Queue, tool: str, *, just_taken: bool = False, worked: bool = False) -> str:
    """What the model should do now. Without this, a small model stops to report each reply.

    `worked` says that it called other tools while it had no task.
    """
    if queue.current is None and queue.ready():
        call = f"reply with a tool call: {tool} with mode get_next"
        return f"Tasks are waiting. To take the next, {call}."
    if queue.current is None:
        return "There is no task for you to take. Report as done only what was marked as done."
    if just_taken and worked:
        return (
            "You called other tools before you took this task. If they did its work, do not "
            f"repeat it: call {tool} with mode mark_done. Otherwise do the work that is left."
        )
    if just_taken:
        return "Do it now, by calling your other tools."
    # The work may have been done already, so this must not read as an order to do it again.
    return (
        f"When the task's work has succeeded, call {tool} with mode mark_done. "
        "If it cannot be done, use mode mark_failed. Until then, do not say that it is done."
    )


def _refuse(reason: str) -> Reply:
    return Reply(Outcome("failed", f"{reason} Nothing changed."))


def _quote(task: TaskRecord) -> str:
    return some([task["title"]])


def read_titles(value: Any) -> list[str] | None:
    """Models send a list as JSON or Python text, fenced or wrapped, or as one bare title."""
    for _ in range(_MOST_WRAPPINGS):
        if isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        elif isinstance(value, dict) and [type(item) for item in value.values()] == [list]:
            (value,) = value.values()
        elif isinstance(value, str):
            value = _parsed(value)
    titles = [value] if type(value) in (str, int, float) else value
    if not isinstance(titles, list | tuple) or not titles:
        return None
    if not all(type(title) in (str, int, float) and str(title).strip() for title in titles):
        return None
    return [str(title).encode(errors="backslashreplace").decode() for title in titles]


def _parsed(text: str) -> Any:
    source = re.sub(r"^```\w*|```$", "", text.strip()).strip()
    for parse in (json.loads, ast.literal_eval) if source[:1] in ("[", "{") else ():
        # Text that only looks like a list, such as "[urgent] Call the bank", is a title.
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(source)
    return text


def apply(queue: Queue, args: Mapping[str, Any], call: CallContext) -> Steps[Reply]:
    """Work out the reply to one call, whatever arguments the model sent."""
    mode = args.get("mode")
    note = args.get("note")
    note = note if isinstance(note, str | None) else json.dumps(note, default=str)
    if mode not in MODES:
        return _refuse(f"{shorten(repr(mode), 60)} is not a mode. {_USAGE} {_OTHER_TOOLS}")
    new = read_titles(args.get("new_tasks"))
    if mode == "add_tasks":
        if new is None:
            return _refuse(f"new_tasks holds no titles, or something that is not one. {_USAGE}")
        added = create(queue.records, new, call.origin)
        if queue.subagent:
            added = [{**task, "subagent": queue.subagent} for task in added]
        return Reply(Outcome("done", f"Added {plural(len(new), 'task')}: {some(new, 3)}."), added)
    reply = yield from _without_adding(queue, mode, note, call)
    if new and new != ["null"]:
        return reply.plus(" new_tasks was not added: only add_tasks does that.")
    return reply


def _without_adding(queue: Queue, mode: str, note: str | None, call: CallContext) -> Steps[Reply]:
    if mode == "status":
        return Reply(Outcome("done", f"Read the queue.\n{queue.summary()}"))
    if mode == "get_next":
        return (yield from _get_next(queue, call))
    task = queue.current
    stamp = Stamp(call.claim, queue.next_order)
    if task is None:
        return _refuse(f"There is no current task, so {mode} has nothing to mark.")
    if mode == "mark_failed":
        reply = yield from _mark_failed(task, note, stamp, call)
    else:
        reply = yield from _mark_done(task, note, stamp, call)
    after = reply.after(queue)
    if not call.tool.auto_advance or after.current is not None:
        return reply
    following = yield from _get_next(after, call)
    return reply.plus(f"\n{following.outcome.summary}", following.changed)


def _get_next(queue: Queue, call: CallContext) -> Steps[Reply]:
    if (task := queue.current) is not None:
        summary = f'The current task is already "{task["title"]}". Mark it before taking another.'
        return Reply(Outcome("done", summary))
    if queue.assigned:
        return Reply(Outcome("done", "Your task is finished. Other workers will take the rest."))
    if not (ready := queue.ready()):
        if blocked := titles(queue.blocked()):
            summary = f"No task is ready. Blocked by a failed task: {some(blocked)}."
        elif waiting := titles(queue.having("pending")):
            summary = f"No task is ready. Waiting for other tasks: {some(waiting)}."
        else:
            failed = titles(queue.having("failed"))
            summary = "The queue is empty." + (f" Failed: {some(failed)}." if failed else "")
        return Reply(Outcome("done", summary))
    call.tool.checker.require_world(ready[0])
    stamp = Stamp(call.claim, queue.next_order)
    task = yield from begin_in_conversation(ready[0], stamp, call.token, call.tool.checker)
    if task["status"] != "current":
        summary = f"An earlier run had begun {_quote(task)}, and it is now {task['status']}."
        return Reply(Outcome("done", f"{summary} Do not work on it. Call get_next."), [task])
    return Reply(Outcome("done", f'Took the next task, still to do: "{task["title"]}".'), [task])


def _mark_failed(
    task: TaskRecord, note: str | None, stamp: Stamp, call: CallContext
) -> Steps[Reply]:
    if not call.can_fail:
        return _refuse(
            "mark_failed needs a state that holds `failed_tasks`, and this one does not. "
            f"{_quote(task)} is still the current task."
        )
    ending = Ending("stopped", note or "No reason was given.")
    failed = yield from end_in_conversation(
        task, ending, stamp, call.tool.checker, call.conversation
    )
    reason = printable(shorten(" ".join((failed["result"] or "").split()), 200))
    summary = f"Marked {_quote(task)} as failed; it is not done: {reason}"
    return Reply(Outcome("done", summary), [failed])


def _mark_done(task: TaskRecord, note: str | None, stamp: Stamp, call: CallContext) -> Steps[Reply]:
    checker = call.tool.checker
    checked_later = task.get("assigned") == "checked_later"
    if not checked_later:
        checker.require_world(task)
    if checker.applies_to(task) and call.beside_work:
        return _refuse(
            f"{_quote(task)} cannot be checked while other tools are running. Read their results, "
            "then call mark_done in a message without them."
        )
    turns = attempt_turns(call.messages, task)
    # A person's new message may lift a rejection, but it does not make a failed call succeed.
    doubt = doubt_in(attempt_turns([m for m in call.messages if not is_from_user(m)], task))
    ending = veto_ending(turns, task.get("rejected")) or Ending("finished", doubt=doubt)
    if ending.kind == "finished":  # a pool that checks the task weighs any doubt itself
        ending = ending._replace(text=note, doubt=None if checked_later else ending.doubt)
    if (ending.kind != "finished" or ending.doubt) and not call.can_fail:
        return _refuse(f"{_quote(task)} cannot be marked as done. {ending.doubt or ending.text}")
    task = yield from end_in_conversation(task, ending, stamp, checker, call.conversation)
    if (ending.kind != "finished" or ending.retry == "never") and task["status"] == "failed":
        summary = f"{_quote(task)} is not done, and has now failed.\n{task['result']}"
        return Reply(Outcome("failed", summary), [task])
    if task["status"] == "done" and checked_later:
        return Reply(Outcome("requested", f"Handed in {_quote(task)} to be checked."), [task])
    if task["status"] == "done":
        return Reply(Outcome("done", f"Marked {_quote(task)} as done."), [task])
    attempt = f"attempt {task['attempts']} of {checker.limits.max_attempts}"
    now = "has now failed" if task["status"] == "failed" else "is still the current task"
    problem = "did not pass its check" if checker.applies_to(task) else "is not done"
    summary = f"{_quote(task)} {problem} ({attempt}) and {now}.\n{task['result']}"
    return Reply(Outcome("failed", summary), [task])
