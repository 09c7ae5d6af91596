"""The attempts that are running in the background, while the graph takes further steps."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from langgraph.errors import GraphInterrupt

from .._langgraph.detached import DetachedNode
from .._steps import Background, Step, Steps, Threads, wait_at_most
from .._text import shorten
from ..attempts.pipeline import Attempted, Pipeline
from ..attempts.work import Job, ModelCallBroke
from ..tasks import context
from ..tasks.records import TaskRecord, Usage


class RunningAttempt:
    """One attempt, from its start until its result is collected."""

    def __init__(self, before: TaskRecord, job: Job, node: DetachedNode) -> None:
        self.before = before
        """The task as it was before the attempt was logged."""
        self.job = job
        self.node = node
        self.node.config["metadata"] |= {"task_id": before["id"], "task_title": before["title"]}
        self.began = self.ended = time.monotonic()

    def prepare(self, pipeline: Pipeline) -> Steps[Background]:
        """Open the attempt's trace, while the step's own is open, and give it ready to start."""
        config = self.node.config
        manager: Any = config.get("callbacks")
        trace = None
        if manager and manager.handlers:
            manager = manager.copy()
            manager.add_metadata(config["metadata"])
            name = shorten(self.before["title"], 80)
            given = {"id": self.before["id"], "title": self.before["title"]}
            trace = yield _either(manager.on_chain_start, None, given, name=name)
            config["callbacks"] = trace.get_child()
        self.background = Background(self._attempt(pipeline, trace), self.node.context())
        return self.background

    def _attempt(self, pipeline: Pipeline, trace: Any) -> Steps[Attempted]:
        try:
            attempted = yield from pipeline.attempt(self.job, self.node.config)
        except GeneratorExit:
            raise
        except BaseException as error:
            self.ended = time.monotonic()
            if isinstance(error, GraphInterrupt | ModelCallBroke):
                event = "retry" if isinstance(error, ModelCallBroke) else "paused"
                context.announce([self.job.launch.task], event)
            if trace:
                yield _either(trace.on_chain_error, error)
            raise
        self.ended = time.monotonic()
        if trace:
            task = attempted.task
            yield _either(trace.on_chain_end, {"status": task["status"], "result": task["result"]})
        return attempted

    def usage(self) -> Usage:
        """What the task has cost, with this attempt."""
        earlier = self.before.get("usage", Usage(input_tokens=0, output_tokens=0, seconds=0))
        tokens = self.job.launch.observer.seen.tokens
        return {
            "input_tokens": earlier["input_tokens"] + sum(count for count, _ in tokens),
            "output_tokens": earlier["output_tokens"] + sum(count for _, count in tokens),
            "seconds": round(earlier["seconds"] + self.ended - self.began, 6),
        }


class Pool:
    """Starts attempts in the background, and hands them back when they have ended."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._threads = Threads()
        self._running: dict[str, RunningAttempt] = {}
        self._ended = deque[str]()
        self._wakeup = Future[None]()
        self.has_started = False

    def __len__(self) -> int:
        return len(self._running)

    def __iter__(self) -> Iterator[RunningAttempt]:
        return iter(self._running.values())

    def start(self, attempt: RunningAttempt, *, in_this_thread: bool) -> Steps[None]:
        task_id = attempt.before["id"]

        def on_end(_: object) -> None:
            self._ended.append(task_id)  # with the attempt itself, its future would be in a cycle
            with suppress(InvalidStateError):
                self._wakeup.set_result(None)

        background = yield from attempt.prepare(self._pipeline)
        background.future.add_done_callback(on_end)
        self._running[task_id] = attempt
        self.has_started = True
        if in_this_thread:
            background.run_here()
        else:
            yield background.start(self._threads)

    def wait(self, seconds: float) -> Steps[None]:
        """Wait until an attempt has ended, or the time is up."""
        self._wakeup = Future()
        if not self._ended:
            yield wait_at_most(self._wakeup, seconds)

    def take_ended(self) -> Iterator[RunningAttempt]:
        while self._ended:
            yield self._running.pop(self._ended.popleft())

    def close(self) -> None:
        """Let no worker that is still running start anything more."""
        for attempt in self:
            attempt.job.launch.observer.calls.is_closed = True
        self._threads.close()


def _either(callback: Any, *args: Any, **kwargs: Any) -> Step:
    """A run's callback manager is async just when the run is."""
    bound = partial(callback, *args, **kwargs)
    return Step(bound, bound)
