"""Start a worker only as its task's log allows, and log what it runs."""

import inspect
import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableConfig

from .._errors import SetupError
from .._langgraph.checkpoints import checkpointer_of, stored_at
from .._langgraph.nodes import node_namespace
from .._langgraph.scratch import ScratchSaver
from .._langgraph.user_code import can_resume_faithfully, unfinished_nodes
from .._steps import Background, Steps, method
from ..tasks.context import EnclosingAttempt
from ..tasks.records import FINISHED, TaskRecord, copy_of, revised
from ..verify.worlds.recording import writers
from .calls import CallLog
from .effects.scope import current_scope
from .endings import Limits
from .executors import NotSubmitted, Shipment, refuse_unsendable, run_on
from .log import AT_REST, Action, Decision, Entry, Event, decide, entry, last_event, logged
from .observer import Observer
from .results import Returned
from .store import LogStore
from .timeouts import within
from .worker import Worker, run_worker

logger = logging.getLogger(__name__)


class Prospect(NamedTuple):
    """A task with all that is known of its earlier runs, and what may be done for it now."""

    task: TaskRecord
    decision: Decision
    scratch: ScratchSaver | None
    has_ended: bool
    """Whether the worker's checkpoint shows that it ran to its end."""
    is_first: bool
    """Whether it is certain that nothing has run for the task yet."""


@dataclass
class Launch:
    """One run of a worker on a task."""

    task: TaskRecord
    """The record with its log so far, which is kept up to date however the worker ends."""
    decision: Decision
    observer: Observer
    scratch: ScratchSaver | None
    """Holds a graph's steps if the run's checkpointer does not."""
    namespace: str
    held_store: LogStore | None
    """Where its calls of effects are kept through a pause or a crash."""
    confirm_lease: Callable[[], Steps[None]]
    is_first: bool
    has_run: bool = False
    is_waiting: Callable[[], bool] | None = None
    """In an atomic attempt, it says whether the worker is waiting for another attempt."""


@dataclass
class Runner:
    """Runs one worker, here or on an executor."""

    worker: Worker
    limits: Limits
    executor: Executor | None
    timeout: float | None
    is_atomic: bool = False
    """Whether a new attempt is one transaction of a journal."""

    def __post_init__(self) -> None:
        if self.is_atomic and not isinstance(self.executor, ThreadPoolExecutor | None):
            raise SetupError(
                "An attempt on a journal is one transaction, which a worker in another process "
                "cannot join. Pass `atomic=False`: its writes then commit as they are made, and "
                "are undone if the attempt fails."
            )
        refuse_unsendable(self.worker.body, self.executor)

    def uses_checkpointer(self, config: RunnableConfig) -> bool:
        """Whether the worker's own steps, and each call that it starts, go in the checkpointer."""
        return bool(self.worker.graph and not self.executor and checkpointer_of(config))

    def decide(
        self,
        task: TaskRecord,
        namespace: str,
        config: RunnableConfig,
        *,
        is_resume: bool,
        scratch: ScratchSaver | None,
    ) -> Steps[Prospect]:
        """Ask the log what may run.

        On a resume, the worker may have run in this namespace before, or with this `scratch`.
        """
        store = self._call_store(namespace, config) if is_resume else None
        # A process that dies leaves its last calls in the store, and not in the record.
        stored = (yield from store.read()) if store else []
        task = logged(task, *(call for call in stored if call not in task.get("log", ())))
        last = last_event(task)
        is_paused = last == Event.PAUSED
        unfinished = None
        if is_resume:
            unfinished = yield from self.unfinished(namespace, scratch, config, is_paused=is_paused)
        # What an open attempt has done is known only to the thread and the checkpoint that it had.
        is_open = last not in AT_REST
        has_lost_its_pause = self.worker.graph and is_paused and unfinished is None
        has_run_unlogged = unfinished is not None and last == Event.ENDED
        if has_lost_its_pause or has_run_unlogged or (is_open and not is_resume):
            task = logged(task, self._whole_worker())
        decision = decide(
            task.get("log", ()),
            self.limits.repeatable,
            unfinished=None if self._died_in_transaction(task, last) else unfinished,
            max_deaths=self.limits.max_attempts,
        )
        if task.get("log"):
            logger.info("Task %r: %s. %s", task["title"], decision.action.name, decision.reason)
        is_first = not is_resume and not task.get("log")
        return Prospect(task, decision, scratch, unfinished == set(), is_first)

    def _died_in_transaction(self, task: TaskRecord, last: str) -> bool:
        """Then its rows are gone, and its worker's checkpoint tells of writes that never were."""
        if last in (Event.PAUSED, Event.BROKE):
            return False
        if last in (Event.ENDED, Event.RETRIED):  # its start was not stored
            return self.is_atomic
        starts = [each for each in task.get("log", ()) if each["event"] == Event.BEGAN]
        return bool(starts and starts[-1].get("atomic"))

    def prepare(
        self,
        prospect: Prospect,
        namespace: str,
        config: RunnableConfig,
        confirm_lease: Callable[[], Steps[None]],
    ) -> Launch:
        """Set the run up. The launch's task says that it has begun, so store that first."""
        task, decision, scratch, has_ended, is_first = prospect
        repeatable = self.limits.repeatable
        nodes = () if repeatable.everything else self.worker.user_nodes
        observer = Observer(task["idempotency_key"], CallLog(repeatable, nodes, namespace))
        observer.seen.missed_the_end = has_ended and not self.worker.user_nodes
        store = self._call_store(namespace, config)
        if store and not repeatable.everything:
            observer.calls.store_with(partial(_store_call, store, confirm_lease))
        if decision.action is not Action.GO_ON:
            is_here = isinstance(self.executor, ThreadPoolExecutor | None)
            scratch = ScratchSaver() if self.worker.graph and is_here and not store else None
        if decision.action in (Action.START, Action.GO_ON) and task["status"] not in FINISHED:
            task = revised(logged(task, *self._beginning()), status="current")
        held = None if self.executor else LogStore.of(config, "held", namespace)
        return Launch(task, decision, observer, scratch, namespace, held, confirm_lease, is_first)

    def _call_store(self, namespace: str, config: RunnableConfig) -> LogStore | None:
        return LogStore.of(config, "calls", namespace) if self.uses_checkpointer(config) else None

    def _beginning(self) -> list[Entry]:
        """A worker whose calls cannot be stored one by one counts as a single call."""
        began = entry(Event.BEGAN, atomic=True) if self.is_atomic else entry(Event.BEGAN)
        if self.limits.repeatable.everything or (self.worker.shows_calls and not self.executor):
            return [began]
        return [began, self._whole_worker()]

    def _whole_worker(self) -> Entry:
        return entry(Event.CALLED, id=uuid4().hex[:8], name=self.worker.name)

    def unfinished(
        self,
        namespace: str,
        scratch: ScratchSaver | None,
        config: RunnableConfig,
        *,
        is_paused: bool = False,
    ) -> Steps[set[str] | None]:
        """The nodes that the worker would run again if it went on, or `None` if it cannot."""
        graph = self.worker.graph
        if graph is None or not (scratch or self.uses_checkpointer(config)):
            return None
        thread_id = config["configurable"].get("thread_id")
        if self.executor:
            address = stored_at(scratch, "", "")
        else:
            address = stored_at(scratch or checkpointer_of(config), thread_id or "", namespace)
        state = yield method(graph, "get_state", address, subgraphs=True)
        if not state.created_at or not (is_paused or can_resume_faithfully(graph, state)):
            return None
        return set(unfinished_nodes(graph, state))

    def run(
        self, launch: Launch, task: TaskRecord, prompt: str, config: RunnableConfig
    ) -> Steps[Returned]:
        """Give the worker its copy of the task, and return what came of that."""
        launch.has_run = True
        state = {
            "messages": [HumanMessage(prompt)],
            "tasks": [copy_of(task)],
            "current_task": task["title"],
        }
        attempt = EnclosingAttempt(
            node_namespace(config), task["idempotency_key"], task.get("key_from")
        )
        observer = launch.observer
        try:
            if self.executor:
                value = yield from self._on_executor(self.executor, launch, state, attempt)
            else:
                value = yield from self._here(launch, state, attempt, config)
        finally:
            observer.calls.is_closed = True
            launch.task = logged(launch.task, *observer.calls.entries)
        observer.seen.tools |= self.worker.tools.keys()
        return Returned(value, observer.seen, self.worker.has_task_tool, self.worker.is_remote)

    def _here(
        self, launch: Launch, state: Any, attempt: EnclosingAttempt, config: RunnableConfig
    ) -> Steps[Any]:
        if launch.scratch:
            config = launch.scratch.attached(config, resumes=launch.decision.action is Action.GO_ON)
        steps = run_worker(self.worker.body, state, attempt, config, launch.observer)
        if self.timeout is None:
            return (yield from steps)
        running = Background(steps)
        yield running.start(cancellable=inspect.iscoroutinefunction(self.worker.body))
        return (yield from within(self.timeout, running.future, running.cancel, launch.is_waiting))

    def _on_executor(
        self, executor: Executor, launch: Launch, state: Any, attempt: EnclosingAttempt
    ) -> Steps[Any]:
        goes_on = launch.decision.action is Action.GO_ON
        config = launch.scratch.attached({}, resumes=goes_on) if launch.scratch else None
        observer = launch.observer
        only_once = None if self.limits.repeatable.everything else uuid4().hex
        body = self.worker.body
        scope = current_scope.get()
        assert scope is not None
        shipment = Shipment(
            body, state, attempt, config, observer.calls, dict(writers.get()), scope, only_once
        )
        try:
            report = yield from run_on(executor, shipment, self.timeout, launch.is_waiting)
        except NotSubmitted:
            launch.has_run = False
            raise
        scope.held = report.held
        observer.seen = report.seen
        observer.calls.entries = report.calls
        if only_once and self.worker.shows_calls:  # its calls are known now, so they speak for it
            report.calls.append(entry(Event.CLEARED, id=launch.task["log"][-1]["id"]))
        if report.error:
            raise report.error
        return report.value


def _store_call(
    store: LogStore, confirm_lease: Callable[[], Steps[None]], call: Entry
) -> Steps[None]:
    yield store.append(call)
    # In this order, a run that takes over has either seen the call or made this one stop.
    yield from confirm_lease()
