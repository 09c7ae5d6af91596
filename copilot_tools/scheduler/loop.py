"""Work a queue: start attempts, collect how they ended, and say what each step should store.

A step of a graph ends only when all of its nodes have. So attempts run in the background, and one
node takes short steps beside them. Nothing starts unless that node is running.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from math import inf
from typing import Any, NamedTuple

from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphDrained, GraphInterrupt, GraphRecursionError

from .._langgraph.checkpoints import checkpointer_of
from .._langgraph.detached import DetachedNode
from .._langgraph.interrupts import answers_by_id, take_bare_answer
from .._langgraph.nodes import graph_namespace, node_id, node_namespace, run_control
from .._langgraph.scratch import ScratchSaver
from .._services.reading import read_error
from .._services.retries import backoff
from .._steps import Steps, is_async, method
from ..attempts.log import Action, Event, entry, logged
from ..attempts.peers import Peers
from ..attempts.pipeline import Attempted, Pipeline
from ..attempts.plans import decisions
from ..attempts.work import Job, ModelCallBroke
from ..tasks import context
from ..tasks.admission import admit_or_fail, resent_error, resent_with_changes
from ..tasks.keys import idempotency_key
from ..tasks.records import FINISHED, TaskRecord, revised, without
from ..tasks.state import UNDER_WAY
from ..tasks.todos import as_todos
from ..verify.report.redaction import Redactor
from .answers import with_decisions
from .assignments import Assignment, Prefetcher, attempt_namespace, whole_queue
from .backlog import Backlog
from .breaker import CircuitBreaker
from .guarded_graph import RunContext
from .pacing import FREE_RETRIES, Pacer
from .pool import Pool, RunningAttempt
from .progress import ProgressBar
from .strays import StrayCheck
from .waiting import width_for_waiting
from .write_ahead import WriteAheadLog

_WINDOW = 0.02
"""For how many seconds after a step has begun it gathers results, to store them together."""
_WINDOW_WITH_OWN_CHECKPOINTS = 0.5
"""The same for a graph's successes. After a crash, its own checkpoint gives such a result again."""
_WINDOW_FOR_EACH_TASK = 2e-6
"""A step copies the list of tasks, so past 10,000 its window grows in step with that cost."""
_LOOK_UP_EVERY = 0.1
_ASK_LIMITER_EVERY = 0.005


class Settings(NamedTuple):
    """How one `task_workers` was set up."""

    pipeline: Pipeline
    concurrency: int
    rate_limiter: BaseRateLimiter | None
    progress: bool
    todos: bool


class Scheduler:
    """One run's work on a queue. All that must outlast the process is in the steps' updates."""

    def __init__(
        self,
        settings: Settings,
        records: list[TaskRecord],
        assignments: Mapping[str, Assignment],
        config: RunnableConfig,
        step_limit: int,
        strays: StrayCheck | None,
    ) -> None:
        self.strays = strays
        self._settings = settings
        self._pipeline = settings.pipeline
        self._step_limit = step_limit
        self._run = RunContext.of(config)
        self._control = run_control(config)
        self._width = min(
            settings.concurrency, config.get("max_concurrency") or settings.concurrency
        )
        self.backlog = Backlog(records, assignments)
        checker = self._pipeline.checker
        self._prefetcher = Prefetcher(
            self.backlog, assignments, checker, settings.concurrency, config, strays
        )
        self._pacer = Pacer(self._pipeline.retry_policy, time.monotonic())
        self._breaker = CircuitBreaker()
        self._peers = Peers()
        self._redactor = Redactor([])
        self._pool = Pool(self._pipeline)
        self._due: list[str] = []
        self._paused: list[str] = []
        self._keep_their_workers: set[str] = set()
        """Tasks in a backoff whose rows are set aside. The next task could take their keys."""
        self._after: dict[str, set[str]] = {}
        self._added: list[TaskRecord] = []
        self._added_in_step: list[TaskRecord] = []
        self._failures = Counter[str]()
        self._generations = Counter[str]()
        self._answers: dict[str, Any] = {}
        self._scratch: dict[str, ScratchSaver | None] = {}
        self._error: BaseException | None = None
        self._error_at_end: BaseException | None = None
        """An error that asks one task to wait too long. It is raised when the rest have ended."""
        self._bar: ProgressBar | None = None
        self._ask_limiter_at = 0.0
        self._are_all_done = True
        """Whether each attempt that has ended in this step has done its task."""
        self._has_sent = False
        """Whether a task has sent calls, and only its record, which is not stored yet, says so."""
        self.is_at_rest = False
        """Whether nothing is running, and the graph has been given all that there is to store."""

    def note_unstored(
        self, tasks: list[TaskRecord], assignments: Mapping[str, Assignment | None]
    ) -> None:
        """Say which of its first records and assignments the state does not have yet."""
        self.backlog.changed |= {task["id"]: self.backlog.records[task["id"]] for task in tasks}
        self._prefetcher.changed |= assignments

    def begin(self, config: RunnableConfig, bare_answer: Any, *, is_fork: bool) -> Steps[None]:
        """Take over what an earlier run had handed out. The answer is for its one question.

        In a fork, the user has gone back to a checkpoint in order to have the rest run again.
        """
        prefetcher = self._prefetcher
        checker = self._pipeline.checker
        records = self.backlog.records
        for task in records.values():
            if task["status"] not in FINISHED:
                self._pipeline.work.require_support(task)
        self._width = yield from width_for_waiting(self._pipeline, self._width, config)
        if not self._run.is_verified:  # a verification reports them itself
            for task in resent_with_changes(records.values()):
                self._error = resent_error(task)
                self.backlog.update(revised(without(task, "resent")))
        self._take_answers(config, bare_answer)
        for task in [records[task_id] for task_id in prefetcher.assignments]:
            must_settle = task["status"] == "cancelled" and (checker.records or checker.effects)
            if task["status"] in FINISHED and not must_settle:
                prefetcher.next.remove(task["id"])
                prefetcher.release(task["id"])
                continue
            if is_fork:
                prefetcher.renew(task["id"])
                self.backlog.update(logged(task, entry(Event.RETRIED)))
            if checker.records:
                self._peers.join(self._key_of(task))
        if prefetcher.next:
            self._redactor = yield from checker.redactor()
        else:
            yield from self._refill()
        self._run.stop.listeners.add(self)
        if self._settings.progress and records:
            self._bar = ProgressBar(records.values())

    def _take_answers(self, config: RunnableConfig, bare_answer: Any) -> None:
        self._answers = answers_by_id(config)
        assignments = self._prefetcher.assignments.values()
        asking = [given["interrupts"] for given in assignments if given.get("interrupts")]
        if len(asking) == 1 and bare_answer is None:
            bare_answer = take_bare_answer(config)
        if len(asking) == 1 and bare_answer is not None:
            self._answers[asking[0][0].id] = bare_answer
        for task_id, assignment in list(self._prefetcher.assignments.items()):
            task = self.backlog.records[task_id]
            decided, rest = with_decisions(task, assignment, self._answers)
            if decided is not task:
                self.backlog.update(decided)
                self._prefetcher.note(task_id, rest)

    def _key_of(self, task: TaskRecord) -> str:
        drawn = self._prefetcher.assignments[task["id"]].get("key")
        return task.get("idempotency_key") or drawn or idempotency_key(task)

    @property
    def is_finished(self) -> bool:
        """Whether all that can be done has been."""
        return self._is_idle and not (self._paused or self._error or self._error_at_end)

    @property
    def _is_idle(self) -> bool:
        return self._has_nothing_to_try and bool(self._error or not self._breaker.waiting)

    @property
    def _has_nothing_to_try(self) -> bool:
        if self._pool or self._due or self._added:
            return False
        is_waiting = self.backlog.next_timer < inf or self._prefetcher.refill_at < inf
        return bool(self._error) or not (self._prefetcher.next or is_waiting)

    @property
    def _has_news(self) -> bool:
        return bool(self.backlog.changed or self._prefetcher.changed)

    def step(self, config: RunnableConfig) -> Steps[None]:
        """Work until there is something to store. It raises if the run must pause or stop."""
        yield from self._run.confirm_lease()
        began = time.monotonic()
        log = WriteAheadLog(config, graph_namespace(config), node_id(config))
        self._are_all_done = True
        self._added_in_step = []
        self._look_up(config)
        # What has only just been handed out must be stored before it starts.
        if not self._has_news:
            if not self._due:
                yield from self._choose()
            yield from self._start(config, log, may_block=True)
        elif self._prefetcher.next:
            return
        while True:
            self._collect(config)
            self._look_up(config)
            now = time.monotonic()
            window = began + self._window(config)
            if now < window:
                yield from self._choose()
                yield from self._start(config, log, may_block=False)
            if (yield from self._top_up()):
                return
            yield from self._choose()
            if self._due or (self._has_news and (now >= window or not self._pool)):
                return
            if self._is_idle:
                return self._rest()
            if self._has_sent:
                yield from self._write_ahead(log)
            yield from self._sleep(min(self._next_chance(), window if self._has_news else inf))

    def _window(self, config: RunnableConfig) -> float:
        # Why an attempt did not succeed, such as a guardrail's jump, may show in no checkpoint.
        runners = self._pipeline.team.runners.values()
        can_wait = self._are_all_done and all(r.uses_checkpointer(config) for r in runners)
        if can_wait:
            return _WINDOW_WITH_OWN_CHECKPOINTS
        for_its_size = _WINDOW_FOR_EACH_TASK * len(self.backlog.records)
        return min(max(_WINDOW, for_its_size), _WINDOW_WITH_OWN_CHECKPOINTS)

    def update(self) -> Steps[dict[str, Any]]:
        """What has changed since the last update, to be stored as the step ends."""
        yield from self._run.confirm_lease()
        self._admit()
        yield from self._choose()
        if self._error:
            self._give_back()
        return self._changes()

    def _changes(self) -> dict[str, Any]:
        update: dict[str, Any] = {}
        if self.backlog.changed:
            update["tasks"] = list(self.backlog.changed.values())
        if self._prefetcher.changed:
            update[UNDER_WAY] = self._prefetcher.changed
        if self._settings.todos:
            update["todos"] = as_todos(self.backlog.records.values(), starting=set(self._due))
        self._has_sent = False
        self.backlog.changed = {}
        self._prefetcher.changed = {}
        return update

    def _rest(self) -> None:
        self._error = self._error or self._error_at_end
        if self._error or self._paused:
            self.is_at_rest = True
            asked = (self._prefetcher.assignments[task_id] for task_id in self._paused)
            in_order = sorted(asked, key=lambda assignment: assignment["order"])
            raise self._error or GraphInterrupt([i for a in in_order for i in a["interrupts"]])

    def _look_up(self, config: RunnableConfig) -> None:
        """Notice a request to stop, and the waiting tasks whose time has come."""
        stop = self._run.stop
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
        for task_id in self._breaker.release(is_idle=self._has_nothing_to_try):
            self.backlog.wait(task_id, until=0)
        for task_id in self.backlog.due(time.monotonic()):
            self._keep_their_workers.discard(task_id)
            if task_id in self._prefetcher.assignments:
                self._prefetcher.next.appendleft(task_id)
            else:
                self._make_ready(task_id)

    def _make_ready(self, task_id: str) -> None:
        self.backlog.make_ready(task_id)
        self._prefetcher.look_again()

    def _give_back(self) -> None:
        self._prefetcher.give_back([*self._due, *self._prefetcher.next])
        self._prefetcher.next.clear()
        self._due.clear()

    @property
    def _free_workers(self) -> int:
        taken = len(self._pool) + len(self._due) + len(self._keep_their_workers)
        return 0 if self._error or self._breaker.error else self._width - taken

    def _top_up(self) -> Steps[bool]:
        """Hand out more tasks if a worker would lack one, and say whether any were."""
        if self._free_workers <= (count := len(self._prefetcher.next)):
            return False
        self._admit()
        if not self._error and time.monotonic() >= self._prefetcher.refill_at:
            try:
                yield from self._refill()
            except Exception as error:
                self._error = error
        return len(self._prefetcher.next) > count

    def _refill(self) -> Steps[None]:
        count = len(self._prefetcher.next)
        yield from self._prefetcher.refill()
        if len(self._prefetcher.next) > count:  # they share one, as making it reads the whole world
            self._redactor = yield from self._pipeline.checker.redactor()

    def _choose(self) -> Steps[None]:
        """Pick the tasks that start next, as far as the free workers and the pace allow."""
        prefetcher = self._prefetcher
        limiter = self._settings.rate_limiter
        while prefetcher.next and self._free_workers > 0:
            # A waiting plan only asks its question again, which no provider hears of.
            if decisions.is_waiting(self.backlog.records[prefetcher.next[0]]):
                self._due.append(prefetcher.next.popleft())
                continue
            if (now := time.monotonic()) < max(self._pacer.next_start, self._ask_limiter_at):
                return
            if limiter and not (yield method(limiter, "acquire", blocking=False)):
                self._ask_limiter_at = now + _ASK_LIMITER_EVERY
                return
            self._pacer.started(now)
            self._due.append(prefetcher.next.popleft())

    def _next_chance(self) -> float:
        """When something may next be done, unless an attempt ends before that."""
        chances = [inf if self._error else self.backlog.next_timer]
        if self._free_workers > len(self._prefetcher.next):
            chances.append(self._prefetcher.refill_at)
        if self._free_workers > 0 and self._prefetcher.next:
            chances.append(max(self._pacer.next_start, self._ask_limiter_at))
        return min(chances)

    def _sleep(self, until: float) -> Steps[None]:
        if self._bar:
            self._bar.show(len(self._pool), len(self._paused), self.backlog.waiting_count)
        yield from self._pool.wait(max(0, min(_LOOK_UP_EVERY, until - time.monotonic())))

    def _start(self, config: RunnableConfig, log: WriteAheadLog, *, may_block: bool) -> Steps[None]:
        """Start the tasks that are due, once it has been stored that they may have begun."""
        if not self._due:
            return
        is_alone = may_block and self._is_alone() and not (yield is_async())
        # Even repeatable work is stored when it is resumed, as it may be what kills the process.
        is_resume = not self._prefetcher.resumed.isdisjoint(self._due)
        attempts: list[RunningAttempt] = []
        try:
            for task_id in self._due:
                attempts.append((yield from self._prepare(task_id, config)))
            is_repeatable = self._pipeline.checker.limits.repeatable.everything
            if is_alone or is_resume or self._has_sent or not is_repeatable:
                yield from self._write_ahead(log)
                yield from self._run.confirm_lease()
        except BaseException:
            for attempt in attempts:
                self._restore(attempt)
            raise
        self._due.clear()
        for attempt in attempts:
            yield from self._pool.start(attempt, in_this_thread=is_alone)

    def _write_ahead(self, log: WriteAheadLog) -> Steps[None]:
        self._has_sent = False
        yield from log.write(self.backlog.changed, self._prefetcher.changed, self._added_in_step)

    def _is_alone(self) -> bool:
        """Whether the due task can run in the caller's thread, as a graph's only node does."""
        if len(self._due) > 1 or self._pool or self._prefetcher.next:
            return False
        if self._bar or any(r.timeout is not None for r in self._pipeline.team.runners.values()):
            return False
        return self._width == 1 or self.backlog.next_timer == self._prefetcher.refill_at == inf

    def _prepare(self, task_id: str, config: RunnableConfig) -> Steps[RunningAttempt]:
        prefetcher = self._prefetcher
        before = self.backlog.records[task_id]
        runner = self._pipeline.team.runner_for(before)
        graph = graph_namespace(config)
        is_resume = task_id in prefetcher.resumed
        prospect = yield from runner.decide(
            {**before, "idempotency_key": self._key_of(before)},
            attempt_namespace(prefetcher.assignments[task_id], graph),
            config,
            is_resume=is_resume,
            scratch=self._scratch.pop(task_id, None),
        )
        starts_anew = prospect.decision.action is Action.START
        if starts_anew and is_resume:
            prefetcher.renew(task_id)
        assignment = prefetcher.assignments[task_id].copy()
        namespace = attempt_namespace(assignment, graph)
        launch = runner.prepare(prospect, namespace, config, self._run.confirm_lease)
        node = DetachedNode(
            {**config, "recursion_limit": self._step_limit},
            namespace,
            resumes=not starts_anew,
        )
        # LangGraph would also give the next question an answer that names the one before it.
        asked = [question.id for question in assignment.pop("interrupts", ())]
        answers = assignment.pop("decided", {})
        if asked or answers:
            prefetcher.note(task_id, assignment)
        answers = answers | {n: self._answers.pop(n) for n in asked if n in self._answers}
        if is_resume:
            node.answer(assignment.get("answers", ()), answers)
        self.backlog.update(launch.task)
        job = Job(
            launch,
            assignment["order"],
            self.backlog.inputs_of(before),
            may_retry_freely=self._failures[task_id] < FREE_RETRIES,
            redactor=Redactor([], self._redactor),
            peers=self._peers,
        )
        return RunningAttempt(before, job, node)

    def _restore(self, attempt: RunningAttempt) -> None:
        """Take back the start of an attempt whose worker has not run."""
        log = attempt.before.get("log", [])
        self.backlog.update(
            revised(attempt.job.launch.task, status=attempt.before["status"], log=log)
        )

    def _collect(self, config: RunnableConfig | None) -> None:
        """Take in the attempts that have ended."""
        for attempt in self._pool.take_ended():
            future = attempt.background.future
            if config:
                attempt.node.forward_writes(config)
            error = future.exception()
            status = None if error else future.result().task["status"]
            self._are_all_done &= status == "done"
            self._learn_from(attempt, status)
            if error is None:
                self._record(attempt, future.result())
            else:
                self._hold(attempt, error)
        # An attempt that is still running may yet show that the service works.
        if self._breaker.error and not self._pool and not self._error:
            has_work = self.backlog or self.backlog.waiting_count or self._prefetcher.assignments
            self._error = self._breaker.error if has_work else None
        for task_id, keys in list(self._after.items()):
            if self._peers.open.keys().isdisjoint(keys):
                del self._after[task_id]
                self._make_ready(task_id)

    def _learn_from(self, attempt: RunningAttempt, status: str | None) -> None:
        """Note what the attempt shows about a service. It has no `status` if it is still open."""
        error = attempt.job.error
        reading = read_error(error)
        if reading.is_temporary:
            self._pacer.was_refused(reading, attempt.began, attempt.ended)
            if self._pacer.is_hopeless:
                self._error = self._error or error
        elif status:
            self._pacer.got_through(attempt.ended)
        self._breaker.note(attempt.before["id"], error, has_failed=status == "failed")

    def _record(self, attempt: RunningAttempt, attempted: Attempted) -> None:
        task: TaskRecord = {**attempted.task, "usage": attempt.usage()}
        task_id = task["id"]
        # The two differ if the attempt has taken over the key of an earlier job.
        self._peers.leave(self._key_of(self.backlog.records[task_id]))
        self._peers.leave(task["idempotency_key"])
        self.backlog.update(task)
        self._has_sent |= "effects" in task
        self._prefetcher.release(task_id)
        self._added += attempt.job.added
        self._added_in_step += attempt.job.added
        for new in attempt.job.added:
            self._generations[new["id"]] = self._generations[task_id] + 1
        if self._bar:
            self._bar.count(attempt.before, task)
        if task["status"] in FINISHED:
            return
        if attempted.after:
            self._after[task_id] = set(attempted.after)
            self.backlog.wait(task_id)
        elif attempted.backs_off:
            self._back_off(attempt)
        else:
            self._make_ready(task_id)

    def _hold(self, attempt: RunningAttempt, error: BaseException) -> None:
        """The attempt has not ended, so its task stays handed out."""
        launch = attempt.job.launch
        task_id = launch.task["id"]
        if launch.has_run and isinstance(error, BrokenExecutor):
            # With no end in its log, it counts as a crash, which this task may have caused.
            self.backlog.update(launch.task)
        elif launch.has_run:
            event = (
                Event.PAUSED if isinstance(error, GraphInterrupt | GraphDrained) else Event.BROKE
            )
            self.backlog.update({**logged(launch.task, entry(event)), "usage": attempt.usage()})
        else:
            self._restore(attempt)
        if self._bar:
            self._bar.count(attempt.before, self.backlog.records[task_id])
        assignment = self._prefetcher.assignments[task_id].copy()
        if answers := attempt.node.answers:
            assignment["answers"] = answers
        if isinstance(error, GraphInterrupt):
            assignment["interrupts"] = list(error.args[0])
            self._paused.append(task_id)
        elif isinstance(error, ModelCallBroke):
            self._scratch[task_id] = launch.scratch
            if attempt.job.has_set_aside:
                self._keep_their_workers.add(task_id)
            self._back_off(attempt)
        else:
            self._error = self._error or error
        self._prefetcher.note(task_id, assignment)
        self._prefetcher.resumed.add(task_id)

    def _back_off(self, attempt: RunningAttempt) -> None:
        task_id = attempt.before["id"]
        self._failures[task_id] += 1
        error = attempt.job.error
        keeps_worker = task_id in self._keep_their_workers
        if self._pacer.is_too_long_a_wait(read_error(error)):
            self._error_at_end = error
            self._keep_their_workers.discard(task_id)
            self.backlog.wait(task_id)
        elif not keeps_worker and self._breaker.should_wait(task_id):
            self._breaker.hold(task_id)
            self.backlog.wait(task_id)
        else:
            seconds = backoff(self._pipeline.retry_policy, self._failures[task_id], error)
            self.backlog.wait(task_id, attempt.ended + seconds)

    def _admit(self) -> None:
        """Add the tasks that workers have made. It reads the whole queue, so they are gathered."""
        if not (added := self._added):
            return
        self._added = []
        admitted = admit_or_fail(list(self.backlog.records.values()), added)
        if self._bar:
            for task in admitted:
                self._bar.count(self.backlog.records.get(task["id"]), task)
        context.announce(admitted)
        self.backlog.add(admitted)
        self._prefetcher.look_again()
        try:
            for task in (task for task in admitted if task["status"] not in FINISHED):
                self._pipeline.work.require_support(task)
                if self._generations[task["id"]] >= self._step_limit:
                    raise GraphRecursionError(
                        f"Tasks have added tasks {self._step_limit} levels deep, which is this "
                        "run's `recursion_limit`."
                    )
        except Exception as error:
            self._error = self._error or error

    def close(
        self, error: BaseException | None, store: Callable[[dict[str, Any]], Steps[None]]
    ) -> Steps[None]:
        """End the work. If the graph has stopped taking steps, `store` keeps what still comes."""
        try:
            if self._pool.has_started and not self.is_at_rest:
                yield from self._wind_down(error, store)
        finally:
            self._run.stop.listeners.discard(self)
            self._pool.close()
            if self._bar:
                self._bar.show(len(self._pool), len(self._paused), 0)
                self._bar.close()

    def _wind_down(
        self, error: BaseException | None, store: Callable[[dict[str, Any]], Steps[None]]
    ) -> Steps[None]:
        self._error = self._run.stop.error or error or GraphDrained("a breakpoint")
        if not isinstance(self._error, GraphDrained) and (yield is_async()):
            for attempt in self._pool:
                attempt.background.cancel()
        self._give_back()
        self._collect(None)
        self._admit()
        # It is not known how many of the last steps were stored.
        whole = whole_queue(self.backlog.records.values(), self._prefetcher.assignments)
        yield from store(self._changes() | whole)
        while self._pool and not self._run.stop.is_urgent:
            yield from self._sleep(inf)
            self._collect(None)
            self._admit()
            if self._has_news:
                yield from store(self._changes())
