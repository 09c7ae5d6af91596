"""The changes that the middleware itself makes to the queue, between the model's replies."""

from typing import Any

from langchain_core.runnables import ensure_config

from .._langgraph.nodes import node_namespace
from .._steps import Steps, call
from ..attempts.effects.calls import after_waiting
from ..attempts.endings import Ending
from ..attempts.settlement import undo_and_note
from ..tasks import context
from ..tasks.records import TaskRecord, digest, revised, without
from ..tasks.state import uses_records
from ..tasks.todos import as_todos
from ..tasks.transitions import Stamp
from .modes import ToolOptions
from .sending import resume_sending
from .taking import begin_in_conversation, end_in_conversation, return_to_queue, tools_run_for
from .updates import publish, state_update, visible_queue


class Handout:
    """The queue in one run of one of the middleware's nodes. `update` gives what has changed."""

    def __init__(self, state: Any, options: ToolOptions) -> None:
        self._state = state
        self._options = options
        self._checker = options.checker
        self._config = ensure_config()
        self._start = self.queue = visible_queue(state, self._config, options.assignee)
        self._changed: dict[str, TaskRecord] = {}

    def take_next(self) -> Steps[bool]:
        """Make a ready task current, if none is, and say whether one was taken."""
        if self.queue.subagent and not uses_records(self._state):
            return False
        while self.queue.current is None and (ready := self.queue.ready()):
            stamp = self._stamp()
            token = digest(node_namespace(self._config), self._thread_id)
            task = yield from begin_in_conversation(ready[0], stamp, token, self._checker, True)
            yield from self._publish(task)
            if task["status"] == "current":
                return True
        return False

    def end(self, task: TaskRecord, ending: Ending) -> Steps[TaskRecord]:
        """End the current attempt, and give the task as that leaves it."""
        messages = self._state["messages"]
        task = yield from end_in_conversation(task, ending, self._stamp(), self._checker, messages)
        yield from self._publish(task)
        return task

    def begin_turn(self) -> Steps[None]:
        """Go on with the task that an earlier turn left, or else take the next."""
        yield from self.undo_cancelled()
        if task := self.queue.current:
            recording = self._checker.recording(task)
            if sent := (yield from resume_sending(task, recording, self._stamp(), self._checker)):
                yield from self._publish(sent)
            else:
                self._note((yield from self._checker.go_on(task)))
                self.note_waiting_calls()
        yield from self.take_next()

    def note_waiting_calls(self) -> None:
        """Say that the model has stopped with calls held, so that it may make them again."""
        if (task := self.queue.current) and "held" in task:
            self._note(revised(task, held=after_waiting(task["held"])))

    def end_turn(self, *, was_asked: bool) -> Steps[None]:
        """Leave the current task for a later turn, or put it back if the model never saw it."""
        if (task := self.queue.current) and not self.queue.assigned:
            is_untouched = tools_run_for(task, self._state["messages"]) == set()
            if is_untouched and not was_asked and not task["attempts"]:
                yield from self._publish((yield from return_to_queue(task, self._checker)))
            else:
                self._note((yield from self._checker.rest(task)))
        for task in self.queue.resent():  # the closing message has named them
            self._note(revised(task, resent=False))

    def undo_cancelled(self) -> Steps[None]:
        """Undo what the tasks that `cancel_tasks` has ended had written to the journal."""
        for task in self.queue.having("cancelled"):
            if "assigned" in task or not (recording := self._checker.recording(task)):
                continue
            task = without(task, "baseline")
            if kept := (yield from resume_sending(task, recording, self._stamp(), self._checker)):
                self._note(kept)
                continue
            yield call(recording.close)
            redactor = yield from self._checker.redactor()
            self._note((yield from undo_and_note(task, recording, redactor)))

    def update(self) -> dict[str, Any]:
        update: dict[str, Any] = {}
        if self._changed or self.queue.current:
            changed = list(self._changed.values())
            update = state_update(self._state, self._start, self.queue, changed)
        if self._options.todos:
            update["todos"] = as_todos(self.queue.records)
        return update

    @property
    def _thread_id(self) -> Any:
        return self._config.get("configurable", {}).get("thread_id")

    def _stamp(self) -> Stamp:
        return Stamp(digest(context.branch(self._config), "middleware"), self.queue.next_order)

    def _publish(self, task: TaskRecord) -> Steps[None]:
        self._note(task)
        yield from publish(self._state, self.queue, [task], self._config)

    def _note(self, task: TaskRecord) -> None:
        if task not in self.queue.records:
            self._changed[task["id"]] = task
            self.queue = self.queue.with_changes([task])
