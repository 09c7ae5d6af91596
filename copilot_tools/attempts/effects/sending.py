"""Send an outbox's calls in order. Each start is stored first, so that none goes out twice."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from langchain_core.messages import ToolMessage
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.types import RetryPolicy
from pydantic_core import to_json, to_jsonable_python

from ..._errors import SetupError
from ..._langgraph.nodes import outside_the_graph
from ..._services.arrival import never_arrived
from ..._services.replies import status_of
from ..._services.retries import backoff
from ..._services.wrapping import described, members, without_keys
from ..._steps import Background, Step, Steps, is_async, sleep
from ..._text import shorten
from ...respond.consent import has_consent
from ...respond.outcome import Outcome, has_failed, read_outcome
from ...respond.tools import shows_that_nothing_happened
from ...tasks.context import running_task
from ...tasks.records import HeldCall, TaskRecord
from ...verify.report.redaction import Redactor
from ...verify.report.result import as_json
from ...verify.worlds.recording import waits_for_attempts, writers
from ..observer import current_calls, current_observer
from ..results import reported_failure
from ..timeouts import TimedOut, within
from .calls import learn_from
from .declaration import Effect, sending_key
from .outbox import Happening, Outbox
from .scope import current_scope

logger = logging.getLogger(__name__)

DEFAULT_POLICY = RetryPolicy()
FEWEST_TRIES = 5
LONGEST_WAIT = 300.0
"""A server that asks for a longer wait than this is not waited for."""
_LONGEST_RESULT = 10_000


class _Answer(NamedTuple):
    """How one request ended."""

    happening: Happening
    result: Any
    error: Exception | None = None
    """It is set if another try may go better."""


class _ReturnedFailure(Exception):
    """Stands for a failure that an effect has returned, such as an HTTP reply, and not raised."""

    def __init__(self, response: Any) -> None:
        super().__init__("An effect has returned a failure.")
        self.response = response


@dataclass
class Sender:
    """Sends the calls of one task, or of one turn."""

    effects: Mapping[str, Effect]
    redactor: Redactor
    confirm_lease: Callable[[], Steps[None]] | None = None
    policy: RetryPolicy | None = None
    timeout: float | None = None
    stop_on: tuple[type[Exception], ...] = ()
    stores_success: bool = True
    """It need not, if the caller stores the done task at once, in one write with others."""
    last_error: BaseException | None = None
    """What the latest request raised, by which a scheduler slows down."""

    def send_all(
        self, outbox: Outbox, task_of: Callable[[HeldCall], TaskRecord | None]
    ) -> Steps[None]:
        """Send what is left, up to the first call that cannot be sent."""
        for name in (outbox.calls[number]["name"] for number in outbox.to_send):
            if name not in self.effects:
                raise SetupError(f"A call of {name} waits to be sent. List it in `effects=` again.")
        learn_from(outbox.calls, self.redactor)
        for number in outbox.to_send:
            yield from self._send(outbox, number, task_of(outbox.calls[number]))
            if outbox.progress(number).status != "sent":
                break
        if self.stores_success or outbox.first_unsent() is not None:
            yield from outbox.store(is_last=True)

    def _send(self, outbox: Outbox, number: int, task: TaskRecord | None) -> Steps[None]:
        call = outbox.calls[number]
        effect = self.effects[call["name"]]
        retry = task.get("retries", 0) if task else 0
        policy = self.policy or DEFAULT_POLICY
        most_tries = max(FEWEST_TRIES, policy.max_attempts)
        for tries in range(outbox.progress(number, retry).deaths + 1, most_tries + 1):
            progress = outbox.progress(number, retry)
            if progress.status == "sent" or (progress.may_have_arrived and not effect.idempotent):
                return
            outbox.note(number, "sending", retry)
            yield from outbox.store()
            # In this order, a run that takes over has either seen the start or made this one stop.
            if self.confirm_lease:
                yield from self.confirm_lease()
            with _as_effect(effect, outbox.key_of(number), task):
                answer = yield from self._request(effect, call)
            shown = self._shown(answer.result)
            if answer.error and isinstance(shown, str):
                shown = without_keys(shown)
            outbox.note(number, answer.happening, retry, shown)
            logger.info("A call of %s: %s.", effect.name, answer.happening)
            self.last_error = answer.error
            if answer.error is None:
                return
            yield from outbox.store()
            if any(isinstance(member, self.stop_on) for member in members(answer.error)):
                raise answer.error
            wait = backoff(policy, tries, answer.error)
            may_repeat = effect.idempotent or answer.happening == "failed"
            if not may_repeat or tries == most_tries or wait > LONGEST_WAIT:
                return
            yield sleep(wait)

    def _request(self, effect: Effect, call: HeldCall) -> Steps[_Answer]:
        try:
            step = effect.send(effect.arguments.restored(call["args"], call["objects"]))
        except Exception as error:  # the effect's arguments have changed since the call was held
            return _Answer("failed", described(error))
        own_task = asyncio.current_task() if (yield is_async()) else None
        try:
            return _read(effect, (yield from self._in_time(step)))
        except asyncio.CancelledError:
            if own_task and own_task.cancelling():
                raise
            cause = "Something that the effect waited for was cancelled."
            return _after_error(RuntimeError(cause), cause)
        except Exception as error:
            return _after_error(error, described(error))

    def _in_time(self, step: Step) -> Steps[Any]:
        def request() -> Steps[Any]:
            return (yield step)

        if self.timeout is None:
            return (yield step)
        running = Background(request())
        yield running.start()
        try:
            return (yield from within(self.timeout, running.future, running.cancel))
        except TimedOut:
            raise TimeoutError(f"No answer came in {self.timeout:g} s.") from None

    def _shown(self, result: Any) -> Any:
        """A result as JSON data, whatever it is. The call has been sent, so this must not raise."""
        try:
            data = as_json(self.redactor.shown(to_jsonable_python(result, fallback=str), ()))
            text = to_json(data).decode()
        except Exception:
            return f"<{type(result).__name__}>"
        return data if len(text) <= _LONGEST_RESULT else shorten(text, _LONGEST_RESULT)


def _read(effect: Effect, value: Any) -> _Answer:
    """How a request ended that did not raise. What it returned may still say that it failed."""
    if isinstance(value, Outcome):
        value = value.to_message(None)
    if isinstance(value, ToolMessage):
        outcome = read_outcome(value)
        text = value.text.rpartition("\n")[0] if outcome else value.text
        if shows_that_nothing_happened(effect.target, value):
            return _Answer("failed", text)
        if has_failed(value):
            return _after_error(_ReturnedFailure(value), text)
        value = text
    status = status_of(value)
    if status and status >= 400:
        return _after_error(_ReturnedFailure(value), f"HTTP {status}")
    body = getattr(value, "text", None) if status else value
    if _says_no(body):
        return _after_error(_ReturnedFailure(None), f"It returned {body}")
    return _Answer("sent", f"HTTP {status}" if status else value)


def _says_no(body: Any) -> bool:
    if isinstance(body, str) and body.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, Mapping):
        return reported_failure(body) is not None
    return body is False or isinstance(body, BaseException)


def _after_error(error: Exception, text: str) -> _Answer:
    return _Answer("failed" if never_arrived(error) else "unknown", text, error)


@contextmanager
def _as_effect(effect: Effect, key: str, task: TaskRecord | None) -> Iterator[None]:
    """The block is no part of any work, so nothing watches, holds or judges what it does."""
    values: dict[ContextVar[Any], Any] = {
        sending_key: key,
        running_task: task,
        has_consent: effect.name,
        current_scope: None,
        current_observer: None,
        current_calls: None,
        writers: {},
        waits_for_attempts: True,
        var_child_runnable_config: outside_the_graph(ensure_config()),
    }
    with ExitStack() as stack:
        for variable, value in values.items():
            stack.callback(variable.reset, variable.set(value))
        yield
