"""Tools whose results carry the right status: from a function, or from a whole workflow."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from itertools import islice
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.errors import GraphBubbleUp, GraphRecursionError
from pydantic import BaseModel, PrivateAttr

from .._extras import require
from .._langgraph.channels import state_channels
from .._langgraph.graphs import Graph, own_step_limit
from .._langgraph.interrupts import INTERRUPT_KEY
from .._services.wrapping import described, without_keys
from .._state import last_words
from .._steps import Steps, arun_steps, method, run_steps
from .consent import is_consent_request
from .data import as_data, write_json
from .outcome import Outcome, read_outcome
from .stored_calls import invoke_as_own_run
from .workflows.progress import failure_of

_PAUSED = (
    "The workflow paused for a person, and has not finished. It can go on only inside a graph that "
    "has a checkpointer."
)
# The id of the call being answered and the tool's name. No id means a plain `invoke`.
_call: ContextVar[tuple[str | None, str]] = ContextVar("call", default=(None, ""))


class _AnsweringTool(StructuredTool):
    """Lets its function build the `ToolMessage`, without an argument for the call's id."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        token = _call.set((kwargs.get("tool_call_id"), self.name))
        try:
            return super().run(*args, **kwargs)
        finally:
            _call.reset(token)

    async def arun(self, *args: Any, **kwargs: Any) -> Any:
        token = _call.set((kwargs.get("tool_call_id"), self.name))
        try:
            return await super().arun(*args, **kwargs)
        finally:
            _call.reset(token)


def _answer(outcome: Outcome) -> Any:
    call_id, name = _call.get()
    if not isinstance(outcome, Outcome):
        raise TypeError(f"The tool {name} must return an Outcome, not {type(outcome).__name__}.")
    return outcome if call_id is None else outcome.to_message(call_id, name=name)


def outcome_tool(function: Callable[..., Any]) -> BaseTool:
    """Make a tool whose message has the status and wording of the `Outcome` that it returns.

    Args:
        function: A plain or async function with a docstring, as for LangChain's `@tool`.

    >>> from copilot_tools import Outcome
    >>> @outcome_tool
    ... def refund(order: str) -> Outcome:
    ...     '''Ask the bank to refund an order.'''
    ...     return Outcome("requested", f"Asked the bank to refund {order}.")
    >>> refund.invoke({"order": "A17"}).status
    'requested'
    """

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _answer(function(*args, **kwargs))

    @wraps(function)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        return _answer(await function(*args, **kwargs))

    if inspect.iscoroutinefunction(function):
        return _AnsweringTool.from_function(coroutine=arun)
    return _AnsweringTool.from_function(run)


class WorkflowTool(_AnsweringTool):
    """The tool that `workflow_tool` and `load_workflow` return. Do not construct one yourself.

    Its `graph` is the compiled graph, for drawing or for running directly.

    >>> from langgraph.graph import StateGraph
    >>> from copilot_tools.respond import Response, WorkflowState, workflow_tool
    >>> builder = StateGraph(WorkflowState).set_entry_point("answer")
    >>> Response("answer", payload=lambda v: "pong").add_to(builder)
    >>> tool: WorkflowTool = workflow_tool(
    ...     builder.compile(), name="ping", description="Ping.", args_schema={"type": "object"}
    ... )
    >>> tool.graph.invoke({"prevPayload": {}})["response"]
    {'payload': 'pong'}
    """

    graph: Any
    _is_loaded: bool = PrivateAttr(default=False)

    # StructuredTool would take an argument named `config` or `run_manager` for its own.
    def _run(self, /, **args: Any) -> Any:  # type: ignore[override]
        assert self.func
        return self.func(**args)

    async def _arun(self, /, **args: Any) -> Any:  # type: ignore[override]
        assert self.coroutine
        return await self.coroutine(**args)


def workflow_tool(
    graph: Graph,
    *,
    name: str,
    description: str,
    args_schema: type[BaseModel] | Mapping[str, Any],
) -> WorkflowTool:
    """Make a tool of a graph that ends in a `Response`, or of one that is verified.

    The arguments reach the graph as `prevPayload`, and as any state keys of the same names.
    The Response's payload is the tool's result, unchanged. The message is an error if a step has
    failed, if there is no Response, or if a verification has failed.

    Args:
        graph: The compiled graph.
        name: The name that the model sees.
        description: What the model is told about the tool.
        args_schema: The tool's arguments, as a pydantic model or a JSON Schema.

    >>> from langgraph.graph import StateGraph
    >>> from pydantic import BaseModel
    >>> from copilot_tools.respond import Response, WorkflowState
    >>> class Person(BaseModel):
    ...     name: str
    >>> builder = StateGraph(WorkflowState).set_entry_point("answer")
    >>> Response("answer", payload=lambda v: f"Hello, {v['prevPayload']['name']}").add_to(builder)
    >>> tool = workflow_tool(builder.compile(), name="hi", description="Greet.", args_schema=Person)
    >>> tool.invoke({"name": "world"})
    'Hello, world'
    """
    return make_tool(graph, name, description, args_schema, is_loaded=False)


def make_tool(
    graph: Graph,
    name: str,
    description: str,
    args_schema: type[BaseModel] | Mapping[str, Any],
    *,
    is_loaded: bool,
) -> WorkflowTool:
    """As `workflow_tool`. A graph that `is_loaded` from a file gets only `prevPayload`."""
    keys = list(state_channels(graph))
    if "response" not in keys and "verification" not in keys:
        raise ValueError(
            "This graph cannot answer: give it a state that extends WorkflowState and a Response "
            "node, or wrap it with `with_verification`."
        )
    limit: Any = {"recursion_limit": own_step_limit(graph)}  # or it would get LangChain's 25
    validator = schema_validator(args_schema) if isinstance(args_schema, Mapping) else None

    def steps(args: dict[str, Any]) -> Steps[Any]:
        if validator and (problems := schema_problems(validator, args)):
            summary = f"The arguments are not valid, so nothing was run. {problems}"
            return _answer(Outcome("failed", summary))
        start: dict[str, Any] = {"prevPayload": as_data(args), "prevError": None, "response": None}
        try:
            if is_loaded:
                call = [name, _call.get()[0]]
                state = yield from invoke_as_own_run(graph, start, limit, call, output_keys=keys)
            else:
                state = yield method(graph, "invoke", args | start, limit, output_keys=keys)
        except GraphBubbleUp:
            raise
        except GraphRecursionError:  # its own text would tell the model to raise the limit
            return _answer(Outcome("unknown", "The workflow was ended at its limit of steps."))
        except Exception as error:
            cause = without_keys(described(error))
            return _answer(Outcome("unknown", f"The workflow stopped with {cause}"))
        if pauses := state.get(INTERRUPT_KEY):
            is_at_start = is_consent_request(pauses, name, start["prevPayload"])
            return _answer(Outcome("failed" if is_at_start else "unknown", _PAUSED))
        return _result(state, is_loaded=is_loaded, verified="verification" in keys)

    def run(**args: Any) -> Any:
        return run_steps(steps(args))

    async def arun(**args: Any) -> Any:
        return await arun_steps(steps(args))

    tool = WorkflowTool(
        name=name,
        description=description,
        args_schema=dict(args_schema) if isinstance(args_schema, Mapping) else args_schema,
        func=run,
        coroutine=arun,
        graph=graph,
    )
    tool._is_loaded = is_loaded
    return tool


def shows_that_nothing_happened(tool: Any, answer: ToolMessage) -> bool:
    """Whether a tool's answer is a `failed` outcome that can be taken at its word."""
    if not isinstance(tool, WorkflowTool):
        return read_outcome(answer) == "failed"
    # A verified graph also fails after it has acted, and a payload may have any key.
    return tool._is_loaded and read_outcome(ToolMessage(answer.text, tool_call_id="")) == "failed"


def schema_problems(validator: Any, args: Mapping[str, Any]) -> str:
    """What is wrong with a call's arguments. It is empty if they are valid."""
    errors = islice(validator.iter_errors(args), 5)
    return "; ".join(f"{error.json_path}: {error.message}" for error in errors)


def schema_validator(schema: Mapping[str, Any]) -> Any:
    """What checks a tool's arguments against its JSON Schema, which LangChain does not."""
    jsonschema = require("jsonschema", "js")
    kind = jsonschema.validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"The argument schema is not valid: {error.message}") from None
    if schema.get("type") != "object":
        raise ValueError('The argument schema must have "type": "object".')
    # An empty registry, so that a `$ref` is never fetched over the network.
    return kind(schema, registry=require("referencing", "js").Registry())


def _result(state: Mapping[str, Any], *, is_loaded: bool, verified: bool) -> Any:
    def failure(summary: str) -> Outcome:
        # Only a file's steps say how far they got. The user's own nodes may have done anything.
        return failure_of(state, summary) if is_loaded else Outcome("unknown", summary)

    response = state.get("response") or {}
    if "error" in response:
        return _answer(failure(response["error"]))
    if verified:
        outcome = Outcome.from_report(state.get("verification"), last_words(state.get("messages")))
        if outcome.status != "done" or "response" not in state:
            return _answer(outcome)
    if "outcome" in response:
        return _answer(Outcome(**response["outcome"]))
    if "payload" not in response:
        return _answer(failure("The workflow ended without a Response."))
    payload = response["payload"]
    call_id, name = _call.get()
    if call_id is None:
        return payload
    is_text = isinstance(payload, str) and payload.strip()
    content = payload if is_text else write_json(payload)
    content = content.encode(errors="replace").decode()  # JavaScript can cut an emoji in half
    status = "success" if state.get("prevError") is None else "error"
    return ToolMessage(content, tool_call_id=call_id, name=name, artifact=payload, status=status)
