"""Run one processor of a workflow file, and note how far it got."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from langgraph.errors import GraphBubbleUp

from ..._steps import Steps, call
from ..data import read_json, write_json
from ..javascript.expression import Expression
from ..response import StepFailed, cause_of, set_variables, variables_of
from .configs import values_of
from .http import Exchange, HttpLimits, NotSent
from .progress import Act, RunState, may_have_taken_effect, with_doubts
from .spec import Processor

ProcessorFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], Any]


class Environment(NamedTuple):
    """What the processors of one workflow share."""

    types: Mapping[str, ProcessorFunction]
    """The user's own."""
    constants: dict[str, Any]
    secrets: Collection[str]
    unset: Collection[str]
    http_limits: HttpLimits


@dataclass
class _Trace:
    """What one run of a step has done, however it ends."""

    act: Act | None = None
    variables: dict[str, Any] = field(default_factory=dict)


class ProcessorStep:
    """A processor as the action of a node."""

    def __init__(self, processor: Processor, environment: Environment) -> None:
        self._processor = processor
        self._name = processor.name
        self._environment = environment
        self._values = values_of(processor, environment.unset)

    def run(self, state: RunState) -> Steps[dict[str, Any]]:
        """Give the update for Success, or raise `StepFailed` with the one for Failure."""
        trace = _Trace()
        try:
            update = yield from self._work(state, trace)
        except GraphBubbleUp:
            raise
        except Exception as error:
            raise self._failure(state, trace, error) from None
        return update | _with_act(state, trace.act)

    def _work(self, state: RunState, trace: _Trace) -> Steps[dict[str, Any]]:
        kind = self._processor.type
        own = {key: value for key, value in state.items() if key != "acts"}
        # `vars` stays out of the state, so that a key in it is never written to a checkpoint.
        variables = variables_of(own) | {"vars": self._environment.constants}
        if kind == "push-message":
            return {"response": {"payload": (yield call(self._payload, variables))}}
        configs = yield call(self._evaluate, variables)
        if kind == "update-context":
            return set_variables(state, configs)
        if function := self._environment.types.get(kind):
            trace.act = Act(step=self._name, method=None, status=None)
            result = yield call(function, configs, deepcopy(variables))
            if not isinstance(result, Mapping | None):
                raise TypeError("a processor returns the variables to set, or None")
            return set_variables(state, result or {})
        yield call(self._request, configs, trace)
        return set_variables(state, trace.variables)

    def _payload(self, variables: Mapping[str, Any]) -> Any:
        payload = self._values["payload"]
        if isinstance(payload, Expression):
            return payload(variables)
        return read_json(write_json(payload(variables)))  # it refuses a `value` that is not JSON

    def _evaluate(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self._values.items():
            # In update-context, a config can use the ones above it.
            earlier = found if self._processor.type == "update-context" else {}
            try:
                found[name] = value({**variables, **earlier})
            except ValueError as error:
                if self._processor.type == "http-request":
                    raise NotSent(f"`{name}`: {error}") from None
                if str(error).endswith("gave undefined"):
                    raise ValueError(f"{error} for `{name}`; end it with `?? null`") from None
                raise
        return found

    def _request(self, configs: Mapping[str, Any], trace: _Trace) -> None:
        exchange = Exchange(self._environment.http_limits)
        try:
            exchange.send(configs)
        finally:
            trace.variables = exchange.variables
            if exchange.has_left:
                trace.act = Act(step=self._name, method=exchange.method, status=exchange.status)

    def _failure(self, state: RunState, trace: _Trace, error: Exception) -> StepFailed:
        earlier = state.get("acts", [])
        cause = cause_of(error)
        if isinstance(error, NotSent) and any(map(may_have_taken_effect, earlier)):
            cause = f"this request was not sent: {error}"
        elif isinstance(error, NotSent):
            cause = f"nothing was sent: {error}"
        for secret in self._environment.secrets:
            cause = cause.replace(secret, "<secret>")
        context = dict(state.get("context") or {})
        context.pop(self._processor.result_variable or "", None)
        update = {
            "context": context | trace.variables,
            **_with_act(state, trace.act),
        }
        return StepFailed(with_doubts(cause, trace.act, earlier), update)


def _with_act(state: RunState, act: Act | None) -> dict[str, Any]:
    acts = state.get("acts", [])
    return {} if act is None or act in acts else {"acts": [*acts, act]}
