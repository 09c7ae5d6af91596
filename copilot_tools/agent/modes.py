"""What one call of the task tool does to a queue, and what it says."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._steps import Steps
from .._text import plural, printable, shorten, some
from ..attempts.checks import TaskChecker
from ..attempts.effects.scope import current_scope
from ..attempts.endings import Ending
from ..attempts.log import was_accepted
from ..respond.outcome import Status
from ..tasks.records import FINISHED, TaskRecord, create, feedback_of
from ..tasks.transitions import Stamp, cancel, finish
from ..tasks.view import Queue, titles
from .arguments import Arguments, Mistake, read_arguments
from .replies import quote, request_for
from .taking import (
    begin_in_conversation,
    claimed_ending,
    end_in_conversation,
    return_to_queue,
    tools_run_for,
)

TOOL_NAME = "task_management_tool"
_NO_REASON = "No reason was given."


class ToolOptions(NamedTuple):
    """How one task tool was set up."""

    checker: TaskChecker
    auto_advance: bool
    name: str = TOOL_NAME
    todos: bool = False
    assignee: str | None = None
    has_middleware: bool = False
    """Whether the middleware sees the agent's other calls."""


class CallContext(NamedTuple):
    """All that a call depends on, apart from its arguments and the queue."""

    tool: ToolOptions
    has_records: bool
    """Whether the state holds task records, and not plain lists."""
    can_fail: bool
    """Whether the state has a place for failed tasks."""
    beside_work: bool
    """Whether other tools are running from the same message."""
    is_last: bool
    """Whether it is the last call of any tool in its message."""
    is_just_taken: bool
    """Whether an earlier call in its message has taken the current task."""
    origin: str
    claim: str
    token: str
    """Names this call among all runs, and stays the same when a sibling call plays it again."""
    messages: Sequence[Any]
    """Those that bear on the current task."""
    conversation: Sequence[Any]


class Reply(NamedTuple):
    """What a call says to the model, and the task records that it changed."""

    text: str
    changed: Sequence[TaskRecord] = ()
    status: Status = "done"

    def then(self, other: "Reply") -> "Reply":
        """This reply, followed by another's words and changes."""
        text = "\n".join(filter(None, [self.text, other.text]))
        latest = {task["id"]: task for task in [*self.changed, *other.changed]}
        return Reply(text, list(latest.values()), self.status)


def apply(queue: Queue, args: Mapping[str, Any], call: CallContext) -> Steps[Reply]:
    """Work out the reply to one call, whatever arguments the model sent."""
    try:
        given = read_arguments(args)
        if given.mode == "add_tasks":
            return _add(queue, given, call.origin)
        reply = yield from _without_adding(queue, given, call)
    except Mistake as mistake:
        return Reply(f"{mistake} Nothing changed.", status="failed")
    if given.new_tasks:
        return reply.then(Reply("new_tasks was not added: only add_tasks does that."))
    return reply


def added_by(queue: Queue, args: Mapping[str, Any], origin: str) -> Sequence[TaskRecord]:
    """The tasks that `apply` would add for a call of `add_tasks`."""
    try:
        return _add(queue, read_arguments(args), origin).changed
    except Mistake:
        return ()


def _add(queue: Queue, given: Arguments, origin: str) -> Reply:
    if queue.assigned and "team" in queue.assigned:
        raise Mistake("In this team each task needs an assignee, which you cannot give.")
    added = as_planned(create(queue.records, given.new_tasks, origin), queue)
    return Reply(f"Added {plural(len(added), 'task')}: {some(titles(added), 3)}.", added)


def as_planned(tasks: list[TaskRecord], queue: Queue) -> list[TaskRecord]:
    """New tasks, marked as a model's own."""
    if queue.subagent:
        tasks = [{**task, "subagent": queue.subagent} for task in tasks]
    return [{**task, "planned": True} for task in tasks]


def _without_adding(queue: Queue, given: Arguments, call: CallContext) -> Steps[Reply]:
    named = _named(queue, given.task) if given.task else None
    if given.mode == "status":
        return Reply(_about(named) if named else queue.summary())
    if named and named["status"] in FINISHED:
        raise Mistake(f"{quote(named)} is {named['status']} already.")
    # Whoever planned a task may call it off, for as long as nobody has begun it.
    is_waiting = named and given.mode == "cancel" and named["status"] == "pending"
    if named and queue.is_for_another(named) and not is_waiting:
        raise Mistake(f"{quote(named)} is for {printable(named['assignee'])}.")
    if given.mode == "get_next":
        return (yield from _get_next(queue, named, call))
    task = named or queue.current
    if task is None:
        raise Mistake(f"There is no current task, so {given.mode} has nothing to mark.")
    end = {"mark_done": _mark_done, "mark_failed": _mark_failed, "cancel": _cancel}[given.mode]
    reply = yield from end(task, given.note, queue, call)
    after = queue.with_changes(reply.changed)
    # Work that is still running would count as the next task's.
    checker = call.tool.checker
    is_clear = call.is_last and not (call.beside_work and (checker.world or checker.effects))
    if call.tool.auto_advance and is_clear and after.current is None:
        return reply.then((yield from _get_next(after, None, call)))
    return reply


def _named(queue: Queue, name: str) -> TaskRecord:
    found = queue.named(name)
    if queue.current in found:
        return queue.current
    if len(found) > 1:
        ids = some([task["id"] for task in found])
        raise Mistake(f"Several tasks have that title. Give one of their ids: {ids}.")
    if not found:
        listed = some(titles(queue.open_tasks()), 10) or "none"
        raise Mistake(f"There is no task {some([name])}. Open tasks: {listed}.")
    return found[0]


def _about(task: TaskRecord) -> str:
    return f"{quote(task)} is {task['status']}.\n{shorten(feedback_of(task), 4000)}".strip()


def _get_next(queue: Queue, named: TaskRecord | None, call: CallContext) -> Steps[Reply]:
    current = queue.current
    if current and named in (None, current):
        return Reply(f"Your task is still: {current['title']}")
    ready = queue.ready()
    if named and named not in ready:
        raise Mistake(f"{quote(named)} is not ready: it waits for other tasks, or has been taken.")
    if not ready:
        return Reply("")
    before = Reply("")
    if current:
        is_untouched = call.is_just_taken or tools_run_for(current, call.conversation) == set()
        if call.beside_work or not is_untouched:
            raise Mistake(f"You have begun {quote(current)}. Finish it, or mark it failed, first.")
        returned = yield from return_to_queue(current, call.tool.checker)
        before = Reply(f"Put {quote(current)} back in the queue.", [returned])
    stamp = Stamp(call.claim, queue.next_order)
    task = yield from begin_in_conversation(
        named or ready[0], stamp, call.token, call.tool.checker, call.tool.has_middleware
    )
    if task["status"] == "current":
        return before.then(Reply(f"Your task: {request_for(task, queue)}", [task]))
    text = f"An earlier run had begun {quote(task)}, and it is now {task['status']}."
    return before.then(Reply(f"{text} Do not work on it.", [task]))


def _stop(task: TaskRecord, reason: str, queue: Queue, call: CallContext) -> Steps[TaskRecord]:
    """Fail an open task. On a journal, what was written for it is undone."""
    stamp = Stamp(call.claim, queue.next_order)
    if task["status"] == "pending":
        return finish(task, "failed", reason, stamp)
    if task != queue.current:
        raise Mistake(f"{quote(task)} has been taken by another agent.")
    ending = Ending("stopped", reason)
    return (
        yield from end_in_conversation(task, ending, stamp, call.tool.checker, call.conversation)
    )


def _mark_failed(
    task: TaskRecord, note: str | None, queue: Queue, call: CallContext
) -> Steps[Reply]:
    if not call.can_fail:
        raise Mistake(
            "mark_failed needs a state that holds `failed_tasks`, and this one does not. "
            f"{quote(task)} is still open."
        )
    failed = yield from _stop(task, note or _NO_REASON, queue, call)
    reason = printable(shorten(" ".join(feedback_of(failed).split()), 200))
    return Reply(f"Marked {quote(task)} as failed; it is not done: {reason}", [failed])


def _cancel(task: TaskRecord, note: str | None, queue: Queue, call: CallContext) -> Steps[Reply]:
    instead = "If it cannot or must not be done, use mark_failed."
    if not call.has_records:
        raise Mistake(
            f"This queue does not record who added a task, so none can be cancelled. {instead}"
        )
    if "planned" not in task or "assigned" in task:
        raise Mistake(f"{quote(task)} was given to you, so you cannot cancel it. {instead}")
    if task["attempts"]:
        raise Mistake(f"An attempt at {quote(task)} has failed, so you cannot cancel it. {instead}")
    stopped = yield from _stop(task, note or _NO_REASON, queue, call)
    if was_accepted(stopped):
        return Reply(
            f"The work on {quote(task)} had been accepted, so it stands.", [stopped], "failed"
        )
    cancelled = cancel(stopped, stopped["result"] or "", queue.next_order)
    return Reply(f"Cancelled {quote(task)}.", [cancelled])


def _mark_done(task: TaskRecord, note: str | None, queue: Queue, call: CallContext) -> Steps[Reply]:
    checker = call.tool.checker
    if task != queue.current:
        raise Mistake(f"{quote(task)} is not your current task. Take it first, with get_next.")
    # The middleware and the workers see how the other calls end, and the tool alone does not.
    is_watched = call.tool.has_middleware or "assigned" in task
    # Each later call in the message would play this one again, and so send its calls.
    is_repeated = "held" in task and not call.is_last
    may_hold = checker.effects or current_scope.get()
    is_early = checker.applies_to(task) or not is_watched or (may_hold and "assigned" not in task)
    if is_repeated or (call.beside_work and is_early):
        raise Mistake(
            f"{quote(task)} cannot be marked done while other tools are running. Read their "
            "results, then call mark_done in a message without them."
        )
    ending = claimed_ending(task, note, call.messages, checker)
    if (ending.kind != "finished" or ending.doubt) and not call.can_fail:
        raise Mistake(f"{quote(task)} cannot be marked as done. {ending.doubt or ending.text}")
    stamp = Stamp(call.claim, queue.next_order)
    ended = yield from end_in_conversation(task, ending, stamp, checker, call.conversation)
    if ended["status"] == "done" and task.get("assigned") == "checked_later":
        return Reply(f"Handed in {quote(task)} to be checked.", [ended], "requested")
    if ended["status"] == "done":
        sent = [each["name"] for each in ended.get("effects", ()) if each["status"] == "sent"]
        news = f" Its calls were sent: {some(sent)}." if sent else ""
        return Reply(f"Marked {quote(task)} as done.{news}", [ended])
    was_stopped = ended["status"] == "failed" and ended["attempts"] == task["attempts"]
    if ending.kind != "finished" or ending.retry == "never" or was_stopped:
        text = f"{quote(task)} is not done, and has now failed.\n{feedback_of(ended)}"
        return Reply(text, [ended], "failed")
    return Reply(why_not_done(ended, checker), [ended], "failed")


def why_not_done(task: TaskRecord, checker: TaskChecker) -> str:
    """What a model is told when an attempt that it had finished was not accepted."""
    attempt = f"attempt {task['attempts']} of {checker.limits.max_attempts}"
    now = "has now failed" if task["status"] == "failed" else "is still the current task"
    problem = "did not pass its check" if checker.applies_to(task) else "is not done"
    return f"{quote(task)} {problem} ({attempt}) and {now}.\n{feedback_of(task)}"
