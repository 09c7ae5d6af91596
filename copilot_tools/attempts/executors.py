"""Run a worker on an executor, and bring back what it did however it ended."""

import pickle
import sys
from collections.abc import Callable
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, cast

from langchain_core.runnables import RunnableConfig

from .._services.wrapping import class_names, described
from .._steps import Steps, call, run_steps
from ..respond.outcome import Outcome
from ..tasks.context import EnclosingAttempt
from ..verify.spec import Spec
from ..verify.worlds.recording import Writer, writers
from .calls import CallLog
from .effects.held import HeldCalls
from .effects.scope import CallScope
from .log import Entry
from .observer import Observer, Seen
from .sent_errors import SentError, pickling_error
from .timeouts import within
from .worker import run_worker

_GONE = "The executor takes no more work."
_CLOSED = {"BrokenExecutor", "ClosedClientError"}


class NotSubmitted(BrokenExecutor):
    """The executor would not take a worker, which therefore has not run."""


class Report(NamedTuple):
    """What a worker returned or raised, and all that it was seen to do."""

    value: Any
    error: Exception | None
    seen: Seen
    calls: list[Entry]
    held: HeldCalls


@dataclass
class Shipment:
    """One run of a worker, with all that it needs elsewhere. The executor calls it."""

    body: Any
    state: dict[str, Any]
    attempt: EnclosingAttempt
    config: RunnableConfig | None
    calls: CallLog
    writers: dict[str, Writer]
    scope: CallScope
    only_once: str | None
    """If the worker must not run twice, a name for this run of it."""
    has_run: bool = False

    def __call__(self) -> Report | None:
        """Run the worker. It gives `None` if the executor has lost an earlier run of it."""
        if self.only_once and (self.has_run or _has_run_on_dask(self.only_once)):
            return None
        self.has_run = True
        observer = Observer(self.attempt.key, self.calls)
        # A forked process inherits the context of whichever node was running at the fork.
        fresh = Context()
        fresh.run(writers.set, {world: writer.arrive() for world, writer in self.writers.items()})
        try:
            value = fresh.run(self._work, observer)
        except Exception as error:
            return Report(None, error, observer.seen, self.calls.entries, self.scope.held)
        return Report(value, None, observer.seen, self.calls.entries, self.scope.held)

    def _work(self, observer: Observer) -> Any:
        with self.scope.entered():
            return run_steps(run_worker(self.body, self.state, self.attempt, self.config, observer))


def refuse_unsendable(body: Any, executor: Executor | None) -> None:
    """Raise for a worker that a process pool could not be given."""
    try:
        if isinstance(executor, ProcessPoolExecutor):
            pickle.dumps(body)
    except Exception as error:
        raise TypeError(
            f"The worker cannot be sent to another process ({error}). "
            "Use a module-level function that builds what it needs."
        ) from None


def refuse_unsendable_rules(spec: Spec, executor: Executor | None) -> None:
    """Raise for rules that a process pool could not judge the calls of effects by."""
    is_sent = spec.effects and isinstance(executor, ProcessPoolExecutor)
    for rule in spec.rules.before_commit() if is_sent else ():
        if error := pickling_error(rule):
            raise TypeError(
                f"The rule {rule!r} cannot be sent to another process ({error}). Give `Where` a "
                "module-level function."
            )


def run_on(
    executor: Executor,
    shipment: Shipment,
    timeout: float | None,
    is_waiting: Callable[[], bool] | None,
) -> Steps[Report]:
    """Run the shipment. If this raises, nothing is known of what the worker did."""

    def give_up() -> None:
        shipment.calls.is_closed = True
        # Others, such as Dask's, say that they have cancelled what is still running.
        if isinstance(executor, ProcessPoolExecutor | ThreadPoolExecutor):
            future.cancel()

    future = _submit(executor, shipment)
    try:
        # Not `wait`, which would turn the executor's cancellation into that of an async run.
        report = yield from within(timeout or inf, future, give_up, is_waiting if timeout else None)
    except CancelledError as error:
        raise BrokenExecutor(f"{_GONE} It cancelled a task that it had been given.") from error
    if shipment.only_once and (client := getattr(executor, "_client", None)):
        with suppress(Exception):  # the cluster may have gone, and the report must not be lost
            yield call(sys.modules["distributed"].Event(shipment.only_once, client).clear)
    if report is None:
        raise RuntimeError("The executor lost the worker part of the way.")
    if isinstance(executor, ThreadPoolExecutor):
        return cast(Report, report)
    return _with_errors(report, SentError.restored)


def _submit(executor: Executor, shipment: Shipment) -> Future[Report | None]:
    try:
        if isinstance(executor, ThreadPoolExecutor):
            return executor.submit(shipment)
        return executor.submit(_run_sendably, shipment, isinstance(executor, ProcessPoolExecutor))
    except Exception as error:
        # After any other error, such as a thread that could not start, the work may be queued.
        is_closed = class_names(error) & _CLOSED or str(error).startswith("cannot schedule new")
        kind = NotSubmitted if is_closed else BrokenExecutor
        raise kind(f"{_GONE} {described(error)}") from error


def _has_run_on_dask(name: str) -> bool:
    """Dask runs again the work of a machine that it has lost. Its scheduler remembers for us."""
    try:
        sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return False
    event = sys.modules["distributed"].Event(name)
    has_run = bool(event.is_set())
    event.set()
    return has_run


def _run_sendably(shipment: Shipment, needs_plain_pickle: bool) -> Report | None:
    """What cannot be unpickled would break a whole pool of processes, so it is left behind."""
    report = shipment()
    if report is None:
        return None
    if needs_plain_pickle and (cause := pickling_error(report.value)):
        lost = Outcome("failed", f"The worker's result could not be sent back: {cause}")
        report = report._replace(value=lost)
    return _with_errors(report, SentError.of)


def _with_errors(report: Report, convert: Callable[[Any], Any]) -> Report:
    """The report with its errors converted. The worker's and its model's may be the same one."""
    error = None if report.error is None else convert(report.error)
    model_error = report.seen.model_error
    if model_error is not None:
        model_error = error if model_error is report.error else convert(model_error)
    return report._replace(error=error, seen=replace(report.seen, model_error=model_error))
