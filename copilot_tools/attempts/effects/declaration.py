"""The `effect` decorator, and what is known of each function or tool that it is given."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints, overload

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool, InjectedToolCallId, Tool
from langgraph.prebuilt import ToolRuntime
from pydantic import BaseModel, create_model

from ..._effects import MARK, effect_of, replayed_calls
from ..._errors import SetupError
from ..._langgraph.graphs import has_node
from ..._refused import Refused
from ..._steps import Step, awaited, call
from ...respond.consent import CONSENT_NODE
from ...respond.outcome import Outcome, held_outcome
from ...respond.tools import WorkflowTool, schema_problems, schema_validator
from ...verify.calls import ANY_ARGUMENT, refuse_unknown_effects
from ...verify.expect.encoding import unpack
from ...verify.spec import Spec
from .arguments import Arguments, is_plain_data
from .scope import current_scope

Target = TypeVar("Target", bound=Callable[..., Any] | BaseTool)
sending_key = ContextVar[str | None]("sending_key", default=None)


class Effect(ABC):
    """A function or a tool whose calls are held, and sent later."""

    name: str
    parameters: list[str]
    arguments: Arguments
    consent: str | None = None
    """Why each call needs a person's approval, whatever the rules say."""

    def __init__(self, target: Any, idempotent: bool) -> None:
        self.target = target
        self.idempotent = idempotent

    def hold(self, values: Mapping[str, Any]) -> Outcome:
        """Make a call a part of the work that is running."""
        if (replayed := replayed_calls.get()) is not None:
            replayed.append((self.name, unpack(self.arguments.stored(values)[0])))
        elif scope := current_scope.get():
            scope.hold(self, values)
        elif sending_key.get():
            raise SetupError(
                f"The effect {self.name} did not run, because another effect called it. Let the "
                "worker or a tool call both."
            )
        else:
            raise SetupError(
                f"The effect {self.name} did not run, as nothing here would check and send it. "
                "Call it under task_workers, TaskQueueMiddleware or with_verification, and list it "
                "in their `effects=`. A thread of your own needs `contextvars.copy_context().run`."
            )
        return held_outcome(self.name)

    @abstractmethod
    def send(self, values: dict[str, Any]) -> Step:
        """Really make a call."""

    def _supplied(self, annotations: Mapping[str, Any]) -> dict[str, Callable[[], Any]]:
        """The arguments that belong to the run and not to the call, and how to get each anew."""
        supplied: dict[str, Callable[[], Any]] = {}
        for name, annotation in annotations.items():
            kinds = [annotation, get_origin(annotation), *get_args(annotation)]
            if RunnableConfig in kinds:
                supplied[name] = ensure_config
            elif any(k is InjectedToolCallId or isinstance(k, InjectedToolCallId) for k in kinds):
                supplied[name] = effect_key
            elif ToolRuntime in kinds:
                raise TypeError(
                    f"The effect {self.name} takes a ToolRuntime, which is gone by the time that a "
                    "call is sent. In the effect, use get_current_task() or LangGraph's "
                    "get_runtime(). Or let a plain tool read the runtime, and call the effect."
                )
        return supplied


class _FunctionEffect(Effect):
    def __init__(self, function: Callable[..., Any], idempotent: bool) -> None:
        super().__init__(function, idempotent)
        self.name = function.__name__
        self._signature = inspect.signature(function)
        declared = self._signature.parameters
        annotations = {name: parameter.annotation for name, parameter in declared.items()}
        with suppress(NameError, TypeError):  # a type that is not defined yet
            annotations |= get_type_hints(function, include_extras=True)
        annotations.pop("return", None)
        self._of_run = self._supplied(annotations)
        self._rest = next((n for n, p in declared.items() if p.kind is p.VAR_KEYWORD), None)
        names = (name for name in declared if name not in self._of_run)
        self.parameters = [ANY_ARGUMENT if name == self._rest else name for name in names]
        self.arguments = Arguments(self.name, annotations)

    def wrapper(self) -> Callable[..., Any]:
        @wraps(self.target)
        def hold(*args: Any, **kwargs: Any) -> Outcome:
            return self.hold(self._by_name(args, kwargs))

        @wraps(self.target)
        async def ahold(*args: Any, **kwargs: Any) -> Outcome:
            return hold(*args, **kwargs)

        wrapper = ahold if inspect.iscoroutinefunction(self.target) else hold
        setattr(wrapper, MARK, self)
        return wrapper

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        declared = self._signature.parameters
        values = {
            name: value
            for name, value in bound.arguments.items()
            if name not in self._of_run
            if value is not declared[name].default or is_plain_data(value)  # such as a client
        }
        rest: dict[str, Any] = values.pop(self._rest) if self._rest else {}
        for name in rest.keys() & declared.keys() - {self._rest}:
            raise SetupError(f"{self.name} got two arguments named {name!r}. Rename its own.")
        return values | rest

    def send(self, values: dict[str, Any]) -> Step:
        values = values | {name: get() for name, get in self._of_run.items()}
        bound = self._signature.bind_partial()
        for name in (name for name in self._signature.parameters if name != self._rest):
            if name in values:
                bound.arguments[name] = values.pop(name)
        if values and not self._rest:
            raise TypeError(f"{self.name} no longer takes the argument {min(values)!r}.")
        if self._rest:
            bound.arguments[self._rest] = values
        bound.apply_defaults()
        run = partial(self.target, *bound.args, **bound.kwargs)
        return Step(lambda: awaited(run()), call(run).arun)


class _ToolEffect(Effect):
    def __init__(self, tool: BaseTool, idempotent: bool) -> None:
        super().__init__(tool, idempotent)
        self.name = tool.name
        self.schema: Any = tool.args_schema or tool.get_input_schema()
        if isinstance(tool, Tool) and tool.args_schema is None:  # it takes one text
            self.schema = create_model(tool.name, tool_input=(str, ...))
        annotations = {}
        self._validator = None
        if isinstance(self.schema, dict):
            self._validator = schema_validator(self.schema)
            self.parameters = list(self.schema.get("properties") or [ANY_ARGUMENT])
        elif not issubclass(self.schema, BaseModel):
            raise TypeError(f"The schema of {self.name} is from pydantic 1. An effect needs 2.")
        else:
            for name, own in self.schema.model_fields.items():
                annotations[name] = Annotated[own.annotation, *own.metadata, None]
            self.parameters = list(annotations)
        self._of_run = self._supplied(annotations)
        self.arguments = Arguments(self.name, annotations)
        if isinstance(tool, WorkflowTool) and has_node(tool.graph, CONSENT_NODE):
            self.consent = f"The tool {tool.name} needs your consent."
        # The arguments were validated when the call was held, and a validator may change them.
        unchecked = {"args_schema": {"type": "object"}, "handle_tool_error": False}
        self._sender = tool.model_copy(update=unchecked)

    def wrapper(self) -> BaseTool:
        shared = ("name", "description", "return_direct", "tags", "metadata", "extras")
        fields = {name: getattr(self.target, name) for name in (*shared, "handle_validation_error")}
        return _HoldingTool(**fields, args_schema=self.schema, declared=self)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(self.parameters, args, strict=False)) | kwargs
        if self._validator is None:
            return {name: value for name, value in values.items() if name not in self._of_run}
        if problems := schema_problems(self._validator, values):
            raise Refused(f"The arguments are not valid, so this call is refused. {problems}")
        for name, own in self.schema.get("properties", {}).items():
            if isinstance(own, dict) and own.get("default") is not None:
                values.setdefault(name, own["default"])
        return values

    def send(self, values: dict[str, Any]) -> Step:
        args = values | {name: get() for name, get in self._of_run.items()}
        tool = self._sender
        tool_call = {"type": "tool_call", "id": effect_key(), "name": self.name, "args": args}
        run = tool.ainvoke if getattr(tool, "func", tool) is None else tool.invoke
        return Step(lambda: awaited(run(tool_call)), partial(tool.ainvoke, tool_call))


class _HoldingTool(BaseTool):
    declared: Any

    @property
    def __effect__(self) -> Any:
        return self.declared

    def _run(self, /, *args: Any, **kwargs: Any) -> Outcome:
        outcome: Outcome = self.declared.hold(self.declared.by_name(args, kwargs))
        return outcome

    async def _arun(self, /, *args: Any, **kwargs: Any) -> Outcome:
        return self._run(*args, **kwargs)


@overload
def effect(function_or_tool: Target, /, *, idempotent: bool = False) -> Target: ...
@overload
def effect(*, idempotent: bool = False) -> Callable[[Target], Target]: ...
def effect(function_or_tool: Any = None, /, *, idempotent: bool = False) -> Any:
    """Mark a call to the outside, such as an email or a payment, so that it waits for the checks.

    A call then returns a `requested` `Outcome`, and does not run. It is checked like a new row, and
    sent once the work has passed. List the effect in `effects=` of `task_workers`,
    `TaskQueueMiddleware` or `with_verification`.

    Args:
        function_or_tool: A plain or async function, which stays a function, or a tool. It should
            make one request, and raise if that fails.
        idempotent: Your word that a second request with the same `effect_key()` does no harm. Only
            then is a call sent again when it is not known whether it arrived.

    >>> from copilot_tools import task_workers
    >>> @effect
    ... def mail(to: str) -> str:
    ...     return f"Mailed {to}."
    >>> workers = task_workers(lambda state: mail("ann@example.com"), effects=[mail])
    >>> (sent,) = workers.invoke({"tasks": ["Mail Ann"]})["tasks"][0]["effects"]
    >>> sent["status"], sent["result"]
    ('sent', 'Mailed ann@example.com.')
    """
    if not isinstance(idempotent, bool):
        raise TypeError(f"idempotent is True or False, not {idempotent!r}.")
    target = function_or_tool
    if target is None:
        return partial(effect, idempotent=idempotent)
    if known := effect_of(target):
        raise TypeError(f"{known.name} is an effect already.")
    if isinstance(target, BaseTool):
        return _ToolEffect(target, idempotent).wrapper()
    if not callable(target) or not getattr(target, "__name__", "").isidentifier():
        raise TypeError(f"effect takes a tool, or a function that has a name, not {target!r}.")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError("An effect must return its result. With `yield`, it would never run.")
    return _FunctionEffect(target, idempotent).wrapper()


def effect_key() -> str:
    """Inside an effect: a key that is the same each time that this call is sent, and no other's.

    >>> from copilot_tools import effect, task_workers
    >>> @effect(idempotent=True)
    ... def pay(cents: int) -> str:
    ...     return effect_key()  # a real one gives it to the bank
    >>> workers = task_workers(lambda state: pay(500), effects=[pay])
    >>> len(workers.invoke({"tasks": ["Pay"]})["tasks"][0]["effects"][0]["result"])
    32
    """
    if (key := sending_key.get()) is None:
        raise SetupError("effect_key() works only inside an effect, while its call is being sent.")
    return key


def by_name(effects: Iterable[Any]) -> dict[str, Effect]:
    """Read the argument `effects`."""
    if effect_of(effects) or isinstance(effects, str) or not isinstance(effects, Iterable):
        raise TypeError(f"effects is a list of functions or tools, not {effects!r}.")
    found: dict[str, Effect] = {}
    for given in effects:
        if (own := effect_of(given)) is None:
            shown = getattr(given, "name", None) or getattr(given, "__name__", given)
            raise SetupError(f"{shown!r} is in `effects`, and is no effect. Wrap it in `effect`.")
        if found.setdefault(own.name, own) is not own:
            raise SetupError(f"Two effects are named {own.name!r}. Rename one.")
    return found


def with_effects(spec: Spec, effects: Mapping[str, Effect]) -> Spec:
    """The spec for work that has these effects. It raises if it names any other."""
    spec = replace(spec, effects={name: own.parameters for name, own in effects.items()})
    refuse_unknown_effects(spec)
    return spec


def refuse_namesakes(tools: Iterable[Any], effects: Mapping[str, Effect]) -> None:
    """Raise for a tool that would pass for an effect, and run at once."""
    for tool in tools:
        if tool.name in effects and effect_of(tool) is None:
            raise SetupError(
                f"The tool {tool.name} has the name of an effect, and would run unchecked. Give "
                "the agent what `effect` returned, or rename the tool."
            )
