"""Work a queue: start attempts, collect how they ended, and say what each step should store.

A step of a graph ends only when all of its nodes have. So attempts run in the background, and one
node takes short steps beside them. Nothing starts unless that node is running.
"""

import time
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError

from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.interrupts import take_bare_answer
from .._langgraph.nodes import is_replay, node_namespace, run_control, stores_each_step
from .._steps import Steps, is_async, method
from ..attempts.additions import admit_additions
from ..attempts.observer import Observer
from ..attempts.peers import Peers
from ..attempts.pipeline import Attempted, Job, Postponed, Worker
from ..attempts.timeouts import Straggler
from ..tasks import context
from ..tasks.records import FINISHED, TaskRecord
from ..tasks.state import UNDER_WAY
from ..tasks.todos import as_todos
from ..tasks.view import Queue
from ..verify.report.redaction import Redactor
from .assignments import Assignment, Prefetcher, whole_queue
from .backlog import Backlog
from .guarded_graph import RunContext
from .pacing import FREE_RETRIES, Pacer, backoff
from .pool import Crew
from .progress import ProgressBar
from .running import Running

_WINDOW = 0.02
"""For how many seconds after a step has begun it gathers results, to store them together."""
_WINDOW_WITH_OWN_CHECKPOINTS = 0.5
"""The same for a graph's successes. After a crash, its own checkpoint gives such a result again."""
_LOOK_UP_EVERY = 0.1
_ASK_LIMITER_EVERY = 0.005


class Pool(NamedTuple):
    """How one `task_workers` was set up."""

    worker: Worker
    concurrency: int
    rate_limiter: BaseRateLimiter | None
    progress: bool
    todos: bool


class Batch:
    """One run's work on a queue. All that must outlast the process is in the steps' updates."""

    def __init__(
        self,
        pool: Pool,
        records: list[TaskRecord],
        stored: Mapping[str, Assignment],
        config: RunnableConfig,
        step_limit: int,
    ) -> None:
        self._pool = pool
        self._worker = pool.worker
        self._step_limit = step_limit
        self._oversight = RunContext.of(config)
        self._control = run_control(config)
        self._width = min(pool.concurrency, config.get("max_concurrency") or pool.concurrency)
        self._has_thread = config["configurable"].get("thread_id") is not None
        self.backlog = Backlog(records, stored)
        self.reserve = Prefetcher(self.backlog, stored, self._worker.checker, pool.concurrency)
        self._pacer = Pacer(self._worker.retry_policy, time.monotonic())
        self._neighbours = Peers()
        self._redactor = Redactor([])
        self._crew = Crew(self._worker)
        self._due: list[str] = []
        self._paused: list[str] = []
        self._after: dict[str, set[str]] = {}
        self._added: list[TaskRecord] = []
        self._failures = Counter[str]()
        self._generations = Counter[str]()
        self._to_answer = {i: None for i, a in stored.items() if a.get("paused")}
        self._error: BaseException | None = None
        self._bar: ProgressBar | None = None
        self._ask_limiter_at = 0.0
        self._are_all_done = True
        """Whether each attempt that has ended in this step has done its task."""
        self.is_at_rest = False
        """Whether nothing is running, and the graph has been given all that there is to store."""

    def begin(self, config: RunnableConfig, bare_answer: Any) -> Steps[None]:
        """Take over what an earlier run had handed out. The answer is for its one question."""
        reserve = self.reserve
        checker = self._worker.checker
        records = self.backlog.records
        for task in (task for task in records.values() if task["status"] not in FINISHED):
            self._worker.require_support(task)
        asking = [i for i, given in reserve.assignments.items() if given.get("interrupts")]
        if len(asking) == 1:
            bare = take_bare_answer(config) if bare_answer is None else bare_answer
            self._to_answer[asking[0]] = bare
        for task in [records[task_id] for task_id in reserve.assignments]:
            must_undo = task["status"] == "cancelled" and checker.records
            if task["status"] in FINISHED and not must_undo:
                reserve.next.remove(task["id"])
                reserve.release(task["id"])
            elif checker.records:
                self._neighbours.join(context.idempotency_key(task))
        if is_replay(config):
            reserve.renew()
        if reserve.next:
            self._redactor = yield from checker.redactor()
        else:
            yield from self._refill()
        self._oversight.stop.listeners.add(self)
        if self._pool.progress and records:
            self._bar = ProgressBar(records.values())

    @property
    def is_finished(self) -> bool:
        """Whether all that can be done has been."""
        return self._is_idle and not self._paused and not self._error

    @property
    def _is_idle(self) -> bool:
        if self._crew or self._due or self._added:
            return False
        is_waiting = self.backlog.next_timer < inf or self.reserve.refill_at < inf
        return bool(self._error) or not (self.reserve.next or is_waiting)

    @property
    def _has_news(self) -> bool:
        return bool(self.backlog.changed or self.reserve.changed)

    def step(self, config: RunnableConfig) -> Steps[None]:
        """Work until there is something to store. It raises if the run must pause or stop."""
        if lease := self._oversight.lease:
            yield from lease.confirm()
        began = time.monotonic()
        self._are_all_done = True
        self._look_up(config)
        # What has only just been handed out must be stored before it starts.
        if not self._has_news:
            if not self._due:
                yield from self._choose()
            yield from self._start(config, may_block=True)
        elif self.reserve.next:
            return
        while True:
            self._collect(config)
            self._look_up(config)
            now = time.monotonic()
            window = began + self._window(config)
            if now < window:
                yield from self._choose()
                yield from self._start(config, may_block=False)
            if (yield from self._top_up()):
                return
            yield from self._choose()
            if self._due or (self._has_news and (now >= window or not self._crew)):
                return
            if self._is_idle:
                return self._rest()
            yield from self._sleep(min(self._next_chance(), window if self._has_news else inf))

    def _window(self, config: RunnableConfig) -> float:
        if stores_each_step(config):
            return 0
        # Why an attempt did not succeed, such as a guardrail's jump, may show in no checkpoint.
        can_wait = self._are_all_done and self._worker.runner.is_stored(config)
        return _WINDOW_WITH_OWN_CHECKPOINTS if can_wait else _WINDOW

    def update(self) -> Steps[dict[str, Any]]:
        """What has changed since the last update, with the tasks that the next step starts."""
        self._admit()
        yield from self._choose()
        if self._error:
            self._give_back()
        return self._changes()

    def _changes(self) -> dict[str, Any]:
        tasks = self.backlog.changed
        self.backlog.changed = {}
        assignments = self.reserve.changed
        self.reserve.changed = {}
        update: dict[str, Any] = {"tasks": list(tasks.values())} if tasks else {}
        update |= {UNDER_WAY: assignments} if assignments else {}
        if self._pool.todos:
            running = {i for i, given in self.reserve.assignments.items() if given.get("started")}
            update["todos"] = as_todos(self.backlog.records.values(), running)
        return update

    def _rest(self) -> None:
        if self._error or self._paused:
            self.is_at_rest = True
            asked = (self.reserve.assignments[task_id] for task_id in self._paused)
            in_order = sorted(asked, key=lambda assignment: assignment["order"])
            raise self._error or GraphInterrupt([i for a in in_order for i in a["interrupts"]])

    def _look_up(self, config: RunnableConfig) -> None:
        """Notice a request to stop, and the waiting tasks whose time has come."""
        stop = self._oversight.stop
        if stop.is_urgent:
            raise KeyboardInterrupt
        self._error = self._error or stop.error
        # A subgraph that stores nothing would be run again from its start, so it has to finish.
        can_drain = checkpointer_of(config) or "|" not in node_namespace(config)
        if self._control and self._control.drain_requested and can_drain:
            self._error = self._error or GraphDrained(self._control.drain_reason)
        if self._error:
            self._give_back()
            return
        for task_id in self.backlog.due(time.monotonic()):
            if task_id in self.reserve.assignments:
                self.reserve.next.appendleft(task_id)
            else:
                self._make_ready(task_id)

    def _make_ready(self, task_id: str) -> None:
        self.backlog.make_ready(task_id)
        self.reserve.look_again()

    def _give_back(self) -> None:
        self.reserve.give_back([*self._due, *self.reserve.next])
        self.reserve.next.clear()
        self._due.clear()

    @property
    def _free_workers(self) -> int:
        return 0 if self._error else self._width - len(self._crew) - len(self._due)

    def _top_up(self) -> Steps[bool]:
        """Hand out more tasks if a worker would lack one, and say whether any were."""
        if self._free_workers <= (count := len(self.reserve.next)):
            return False
        self._admit()
        if not self._error and time.monotonic() >= self.reserve.refill_at:
            try:
                yield from self._refill()
            except Exception as error:
                self._error = error
        return len(self.reserve.next) > count

    def _refill(self) -> Steps[None]:
        count = len(self.reserve.next)
        yield from self.reserve.refill()
        if len(self.reserve.next) > count:  # they share one, as making it reads the whole world
            self._redactor = yield from self._worker.checker.redactor()

    def _choose(self) -> Steps[None]:
        """Pick the tasks that start next, as far as the free workers and the pace allow."""
        reserve = self.reserve
        limiter = self._pool.rate_limiter
        while reserve.next and self._free_workers > 0:
            if (now := time.monotonic()) < max(self._pacer.next_start, self._ask_limiter_at):
                return
            if limiter and not (yield method(limiter, "acquire", blocking=False)):
                self._ask_limiter_at = now + _ASK_LIMITER_EVERY
                return
            self._pacer.started(now)
            self._due.append(task_id := reserve.next.popleft())
            reserve.mark_started(task_id)

    def _next_chance(self) -> float:
        """When something may next be done, unless an attempt ends before that."""
        chances = [inf if self._error else self.backlog.next_timer]
        if self._free_workers > len(self.reserve.next):
            chances.append(self.reserve.refill_at)
        if self._free_workers > 0 and self.reserve.next:
            chances.append(max(self._pacer.next_start, self._ask_limiter_at))
        return min(chances)

    def _sleep(self, until: float) -> Steps[None]:
        if self._bar:
            self._bar.show(len(self._crew), len(self._paused), self.backlog.waiting_count)
        yield from self._crew.wait(max(0, min(_LOOK_UP_EVERY, until - time.monotonic())))

    def _start(self, config: RunnableConfig, *, may_block: bool) -> Steps[None]:
        # Alone, it runs in the caller's thread, as a graph's only node does.
        is_alone = may_block and len(self._due) == 1 and not self._crew and not self.reserve.next
        if is_alone and not self._bar and self._worker.runner.timeout is None:
            has_company = self.backlog.next_timer < inf or self.reserve.refill_at < inf
            is_alone = (self._width == 1 or not has_company) and not (yield is_async())
        else:
            is_alone = False
        own: RunnableConfig = {**config, "recursion_limit": self._step_limit}
        while self._due:
            task_id = self._due.pop(0)
            running = Running(self._job(task_id), self.reserve.assignments[task_id], own)
            answers = running.assignment.get("answers", ())
            if task_id in self._to_answer:
                running.node.answer(answers, self._to_answer.pop(task_id), config)
            yield from self._crew.start(running, in_this_thread=is_alone)

    def _job(self, task_id: str) -> Job:
        task = self.backlog.records[task_id]
        assignment = self.reserve.assignments[task_id]
        is_requested = "requested" in task or "requested" in assignment
        return Job(
            task,
            assignment["order"],
            self.backlog.inputs_of(task),
            resumed=task_id in self.reserve.resumed,
            paused=assignment.get("paused", False),
            has_baseline_from_before=task_id in self.reserve.begun,
            may_retry_freely=self._failures[task_id] < FREE_RETRIES,
            redactor=Redactor([], self._redactor),
            neighbours=self._neighbours,
            observer=Observer(context.idempotency_key(task), has_work_under_way=is_requested),
            has_thread=self._has_thread,
        )

    def _collect(self, config: RunnableConfig | None) -> None:
        """Take in the attempts that have ended."""
        for running in self._crew.take_ended():
            job = running.job
            future = running.background.future
            if config:
                running.node.forward_writes(config)
            error = future.exception()
            self._are_all_done &= error is None and future.result().task["status"] == "done"
            if job.trouble:
                self._pacer.was_refused(job.trouble, running.began, running.ended)
            elif error is None:
                self._pacer.got_through(running.ended)
            if error is None:
                self._record(running, future.result())
            else:
                self._hold(running, error)
            if job.trouble and self._pacer.is_hopeless:
                self._error = self._error or job.error
        for task_id, keys in list(self._after.items()):
            if self._neighbours.open.keys().isdisjoint(keys):
                del self._after[task_id]
                self._make_ready(task_id)

    def _record(self, running: Running, attempted: Attempted) -> None:
        before = running.job.task
        task_id = attempted.task["id"]
        usage = running.usage_after(before.get("usage"), running.assignment.get("usage"))
        task: TaskRecord = {**attempted.task, "usage": usage}
        if running.job.observer.has_work_under_way:
            task["requested"] = True
        self.backlog.update(task)
        self.reserve.release(task_id)
        self._neighbours.leave(running.job.observer.task_key)
        self._added += attempted.added
        for new in attempted.added:
            self._generations[new["id"]] = self._generations[task_id] + 1
        if self._bar:
            self._bar.count(before, task)
        if task["status"] in FINISHED:
            return
        if attempted.after:
            self._after[task_id] = set(attempted.after)
            self.backlog.wait(task_id)
        elif attempted.backs_off:
            self._back_off(running)
        else:
            self._make_ready(task_id)

    def _hold(self, running: Running, error: BaseException) -> None:
        """The attempt has not ended, so its task stays handed out."""
        task_id = running.job.task["id"]
        assignment = running.assignment.copy()
        assignment["usage"] = running.usage_after(assignment.get("usage"))
        if running.job.observer.has_work_under_way:
            assignment["requested"] = True
        if answers := running.node.answers:
            assignment["answers"] = answers
        if isinstance(error, GraphInterrupt | GraphDrained | Postponed):
            assignment["paused"] = True
        if isinstance(error, GraphInterrupt):
            assignment["interrupts"] = list(error.args[0])
            self._paused.append(task_id)
        elif isinstance(error, Postponed):
            self._back_off(running)
        else:
            self._error = self._error or error
        if isinstance(error, CancelledError):
            self._leave_running(running)
        self.reserve.note(task_id, assignment)
        self.reserve.resumed.add(task_id)

    def _back_off(self, running: Running) -> None:
        task_id = running.job.task["id"]
        trouble = running.job.trouble
        self._failures[task_id] += 1
        seconds = backoff(self._worker.retry_policy, self._failures[task_id], trouble)
        self.backlog.wait(task_id, running.ended + seconds)

    def _admit(self) -> None:
        """Add the tasks that workers have made. It reads the whole queue, so they are gathered."""
        if not (added := self._added):
            return
        self._added = []
        admitted = admit_additions(Queue(list(self.backlog.records.values())), added)
        for task in admitted if self._bar else ():
            self._bar.count(self.backlog.records.get(task["id"]), task)  # type: ignore[union-attr]
        context.announce(admitted)
        self.backlog.add(admitted)
        self.reserve.look_again()
        try:
            for task in admitted:
                self._worker.require_support(task)
                if self._generations[task["id"]] >= self._step_limit:
                    raise GraphRecursionError(
                        f"Tasks have added tasks {self._step_limit} levels deep, which is this "
                        "run's `recursion_limit`."
                    )
        except Exception as error:
            self._error = self._error or error

    def _leave_running(self, running: Running) -> None:
        observer = running.job.observer
        observer.is_given_up = True
        self._worker.leave_running(running.job, Straggler(running.background.future, observer))

    def close(
        self, error: BaseException | None, store: Callable[[dict[str, Any]], Steps[None]]
    ) -> Steps[None]:
        """End the batch. If the graph has stopped taking steps, `store` keeps what still comes."""
        try:
            if self._crew.has_started and not self.is_at_rest:
                yield from self._wind_down(error, store)
        finally:
            self._oversight.stop.listeners.discard(self)
            self._crew.close()
            if self._bar:
                self._bar.show(len(self._crew), len(self._paused), 0)
                self._bar.close()

    def _wind_down(
        self, error: BaseException | None, store: Callable[[dict[str, Any]], Steps[None]]
    ) -> Steps[None]:
        self._error = self._oversight.stop.error or error or GraphDrained("a breakpoint")
        if not isinstance(self._error, GraphDrained) and (yield is_async()):
            for running in self._crew:
                running.background.cancel()
        self._give_back()
        is_first = True
        try:
            while True:
                self._collect(None)
                self._admit()
                if is_first:  # it is not known how many of the last steps were stored
                    whole = whole_queue(self.backlog.records.values(), self.reserve.assignments)
                    yield from store(self._changes() | whole)
                elif self._has_news:
                    yield from store(self._changes())
                if not self._crew or self._oversight.stop.is_urgent:
                    return
                is_first = False
                yield from self._sleep(inf)
        finally:
            for running in self._crew:
                self._leave_running(running)
