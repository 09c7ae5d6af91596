"""Settle a task that has held calls: drop them, or store them, send them and then end the task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from ..._langgraph.checkpoints import checkpointer_of, was_dropped
from ..._langgraph.nodes import root_checkpoint
from ..._steps import Step, Steps, call, sleep
from ...tasks import context
from ...tasks.records import HeldCall, TaskRecord, revised, with_note, without
from ...tasks.transitions import Stamp
from ...verify.worlds.recording import Recording
from ..checks import TaskChecker, scrubbed
from ..endings import Ending, Limits, Verdict, end_attempt, is_accepted
from ..log import Event, entry, has_lost_calls, logged, was_accepted
from ..settlement import LOST_CALLS, settle
from ..store import LogStore
from .approval import rejection_of
from .calls import dropped_note, record_of, with_shown
from .outbox import NEEDS_A_PERSON, Outbox, Write
from .scope import current_scope
from .sending import Sender

_HOW_TO_GO_ON = "The rest of its work stands. QueueControl.retry([id]) sends what is left"
_GONE = (
    "Its work was accepted, and its calls can no longer be sent. Its rows were undone, or the "
    "verified turn that held its calls is over."
)
_being_sent: dict[str, object] = {}
"""The keys of the tasks whose calls this process is sending."""


@dataclass
class Delivery:
    """The end of one task. `added` are the tasks that its worker has made."""

    checker: TaskChecker
    sender: Sender
    recording: Recording | None
    stamp: Stamp
    config: RunnableConfig
    added: list[TaskRecord]

    def resume(self, task: TaskRecord) -> Steps[TaskRecord | None]:
        """If the task's work was accepted earlier, send what is left, and give the task ended."""
        with (yield from _one_sender(task["idempotency_key"])):
            outbox = yield from self._stored(task)
            if outbox is None or (yield from self._is_of_another_branch(task, outbox)):
                return (yield from self._without_outbox(task))
            if has_lost_calls(task) and task["status"] != "cancelled":
                return end_attempt(task, LOST_CALLS, Verdict(), self.checker.limits, self.stamp)
            if not was_accepted(task):  # the run broke off before the record said so
                self.added += outbox.work["added"]
            if task["status"] == "cancelled":
                return (yield from self._cancelled(task, outbox))
            if was_accepted(task):
                outbox.note_arrivals(range(len(outbox.calls)), task)
            yield from self._pass_up(task, outbox.calls)
            return (yield from self._send(task, outbox))

    def settle(
        self, task: TaskRecord, ending: Ending, verdict: Verdict, limits: Limits
    ) -> Steps[TaskRecord]:
        """End an attempt. The calls in the task's record are sent only if it is accepted."""
        redactor = self.sender.redactor
        calls = with_shown(task.get("held", []), redactor)
        key = task["idempotency_key"]
        task = without(task, "held", "effects")
        if is_accepted(ending, verdict) and (rejection := rejection_of(calls, key, task["title"])):
            ending = Ending("stopped", rejection)
        standing = calls if is_accepted(ending, verdict) else []
        was_done = self.recording and self.recording.earlier == "done"  # and has passed them up
        if not was_done and (refusal := (yield from self._pass_up(task, standing))):
            verdict = Verdict(False, refusal)
        if is_accepted(ending, verdict) and any(each["sender"] == key for each in calls):
            with (yield from _one_sender(key)):
                return (yield from self._accept(task, calls, scrubbed(ending, redactor)))
        outcome = ending, verdict
        task = yield from settle(task, self.recording, outcome, limits, self.stamp, redactor)
        if not calls:
            return task
        if task["status"] == "done":  # the work around this will send them
            return {**task, "effects": list(map(record_of, calls))}
        return with_note(task, dropped_note(calls))

    def _pass_up(self, task: TaskRecord, calls: Sequence[HeldCall]) -> Steps[str | None]:
        """Tell the work around the task of its calls, and give the reason if that refuses one."""
        if (around := current_scope.get()) is None:
            return None
        key = task["idempotency_key"]
        passed: list[HeldCall] = [{**each, "task": task["id"]} for each in calls]
        for each in (each for each in passed if each["sender"] == key):
            each["sent_inside"] = True
        return (yield from around.take_over(key, passed, self.checker.spec_of(task)))

    def _accept(self, task: TaskRecord, calls: list[HeldCall], ending: Ending) -> Steps[TaskRecord]:
        key = task["idempotency_key"]
        work = {"result": ending.text, "output": ending.output, "added": list(self.added)}
        work["step"] = root_checkpoint(self.config)
        store = self._store(task)

        def append(write: Write) -> Step:
            if self.recording is None:
                assert store is not None
                return store.append(write)
            if "calls" in write:  # with the rows, so that neither stands without the other
                return call(partial(self.recording.keep, ending.text, ending.output, write))
            return call(self.recording.add_to_outbox, write)

        outbox = Outbox.new(key, calls, work, append if self.recording or store else None)
        return (yield from self._send(task, outbox))

    def _is_of_another_branch(self, task: TaskRecord, outbox: Outbox) -> Steps[bool]:
        """Whether a conversation has gone back to before these calls, after their step had ended.

        Its new work must be checked. A worker, and a task on a journal, can do no new work.
        """
        is_same = [each["id"] for each in task.get("held", ())] == [c["id"] for c in outbox.calls]
        if self.checker.is_for_workers or self.recording or was_accepted(task) or is_same:
            return False
        thread_id = self.config["configurable"]["thread_id"]
        saver = checkpointer_of(self.config)
        return not (yield from was_dropped(saver, thread_id, outbox.work["step"]))

    def _store(self, task: TaskRecord) -> LogStore | None:
        return LogStore.of(self.config, "outbox", task["idempotency_key"])

    def _stored(self, task: TaskRecord) -> Steps[Outbox | None]:
        if recording := self.recording:
            writes = yield call(recording.outbox)
            return Outbox.latest(writes, partial(call, recording.add_to_outbox))
        store = self._store(task)
        return Outbox.latest((yield from store.read()), store.append) if store else None

    def _send(self, task: TaskRecord, outbox: Outbox) -> Steps[TaskRecord]:
        context.note_sender(outbox.key)
        try:
            yield from self.sender.send_all(outbox, lambda _: task)
        finally:
            if self.recording:
                self.recording.release()
        task = _with_outbox(task, outbox)
        limits = self.checker.limits
        if (number := outbox.first_unsent()) is None:
            ending = Ending("finished", outbox.work["result"], output=outbox.work["output"])
            task = end_attempt(task, ending, Verdict(), limits, self.stamp)
            is_inherited = self.recording and self.recording.is_inherited
            return {**task, "inherited": True} if is_inherited else task
        name = outbox.calls[number]["name"]
        status = outbox.progress(number).status
        could_repeat = status == "unknown" and not self.sender.effects[name].idempotent
        advice = ", and this call again unless you add `arrived=True`." if could_repeat else "."
        ending = Ending(
            "stopped",
            f"{outbox.why_unsent()}\n{_HOW_TO_GO_ON}{advice}",
            feedback=f"Its call of {name} could not be sent for certain. Do not make it again.",
        )
        verdict = Verdict(stuck=NEEDS_A_PERSON if could_repeat else None)
        return end_attempt(task, ending, verdict, limits, self.stamp)

    def _cancelled(self, task: TaskRecord, outbox: Outbox) -> Steps[TaskRecord]:
        yield from outbox.store(is_last=True)
        task = with_note(task, "Its work had been accepted by then, and stands.")
        return with_note(_with_outbox(task, outbox), outbox.why_unsent() or "Its calls were sent.")

    def _without_outbox(self, task: TaskRecord) -> Steps[TaskRecord | None]:
        if not was_accepted(task) or task["status"] == "cancelled":
            return None
        outcome = Ending("stopped", _GONE), Verdict(stuck=_GONE)
        limits = self.checker.limits
        redactor = self.sender.redactor
        return (yield from settle(task, self.recording, outcome, limits, self.stamp, redactor))


def _with_outbox(task: TaskRecord, outbox: Outbox) -> TaskRecord:
    task = task if was_accepted(task) else logged(task, entry(Event.ACCEPTED))
    return revised(without(task, "held"), effects=outbox.records())


def _one_sender(key: str) -> Steps[Any]:
    """Wait for any other thread that sends this task's calls, as the calls in one message may."""
    own = object()
    while _being_sent.setdefault(key, own) is not own:
        yield sleep(0.01)

    @contextmanager
    def sending() -> Iterator[None]:
        try:
            yield
        finally:
            del _being_sent[key]

    return sending()
