"""The Response node, and the Success and Failure exits that every workflow step has."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp
from langgraph.graph import END
from langgraph.types import Command
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from .._langgraph.channels import state_channels
from .._langgraph.graphs import Builder
from .._services.wrapping import described, without_keys
from .._state import as_dict
from .._steps import Steps, StepsNode, call
from .javascript.expression import Expression
from .outcome import Outcome

Action: TypeAlias = Callable[[Any], Steps[dict[str, Any]]]


class WorkflowState(TypedDict, total=False):
    """The state of a workflow. Extend it: each key that you add is a variable too.

    >>> class Lookup(WorkflowState):
    ...     price: int
    >>> list(Lookup.__annotations__)
    ['prevPayload', 'prevError', 'context', 'response', 'price']
    """

    prevPayload: dict[str, Any]
    """The tool's arguments."""
    prevError: str | None
    """What went wrong, once a step has failed. A payload is an error result while it is set."""
    context: dict[str, Any]
    """Variables that have no key of their own."""
    response: dict[str, Any] | None
    """The result so far: a `payload`, an `outcome`, or an unhandled `error`."""


class StepFailed(ValueError):
    """A failure that still updates the state, for the Failure branch to read."""

    def __init__(self, cause: str, update: dict[str, Any]) -> None:
        super().__init__(cause)
        self.update = update


def cause_of(error: Exception) -> str:
    """What `prevError` says of an error. A plain `ValueError` explains itself."""
    is_explained = type(error) in (ValueError, StepFailed) and str(error)
    return str(error) if is_explained else described(error)


def set_variables(state: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The update that sets these variables."""
    context = {**(as_dict(state).get("context") or {}), **variables}
    own_key = {"prevError": context.pop("prevError")} if "prevError" in context else {}
    return {"context": context, **own_key}


def variables_of(state: Any) -> dict[str, Any]:
    values = {"prevPayload": {}, "prevError": None, **as_dict(state)}
    values.pop("response", None)
    context = values.pop("context", None) or {}
    return {**values, **context}


def add_step(
    builder: Builder,
    name: str,
    action: Action,
    description: str,
    on_success: str | None,
    on_failure: str | None,
) -> None:
    """Add a node that leaves by Success with `action`'s update, or by Failure if it raises."""

    def step(state: Any, _: RunnableConfig) -> Steps[Command[str]]:
        try:
            update = yield from action(state)
        except GraphBubbleUp:
            raise
        except Exception as error:
            cause = without_keys(cause_of(error))
            update = error.update if isinstance(error, StepFailed) else {}
            # An earlier Response no longer tells the whole story.
            result = None if on_failure else {"error": f'The step "{name}" failed: {cause}'}
            update |= {"prevError": cause, "response": result}
            return Command(update=update, goto=on_failure or END)
        return Command(update=update, goto=on_success or END)

    exits = {on_failure: "Failure"} if on_failure else {}
    builder.add_node(
        name,
        StepsNode(step, name),
        destinations=exits | {on_success or END: "Success"},
        metadata={"description": description} if description else None,
    )


class Response:
    """The node that shapes a workflow's variables into its result.

    Args:
        name: The node's name.
        payload: A function of the variables, plain or async, or a JavaScript expression.
            A function may return an `Outcome`.
        description: What it answers, kept in the node's metadata.

    >>> from langgraph.graph import StateGraph
    >>> from copilot_tools.respond import WorkflowState
    >>> builder = StateGraph(WorkflowState).set_entry_point("answer")
    >>> Response("answer", payload=lambda v: {"hello": v["prevPayload"]["name"]}).add_to(builder)
    >>> builder.compile().invoke({"prevPayload": {"name": "world"}})["response"]
    {'payload': {'hello': 'world'}}
    """

    def __init__(
        self, name: str, *, payload: str | Callable[[dict[str, Any]], Any], description: str = ""
    ) -> None:
        if isinstance(payload, str):
            try:
                payload = Expression(payload)
            except ValueError as error:
                raise ValueError(f'The payload of the Response "{name}": {error}') from None
        if not callable(payload):
            raise TypeError(f'The Response "{name}" needs a payload: a function or JavaScript.')
        self.name = name
        self.description = description
        self.payload = payload

    def add_to(
        self, builder: Builder, *, on_success: str | None = None, on_failure: str | None = None
    ) -> None:
        """Add this node to a graph. An exit that leads nowhere ends the workflow.

        Args:
            builder: A `StateGraph` whose state extends `WorkflowState`.
            on_success: The node to go to when the payload has been made.
            on_failure: The node to go to if making it raises. The error is in `prevError`.

        >>> from langgraph.graph import StateGraph
        >>> from copilot_tools.respond import Response, WorkflowState
        >>> builder = StateGraph(WorkflowState).set_entry_point("total")
        >>> Response("total", payload=lambda v: v["total"]).add_to(builder, on_failure="sorry")
        >>> Response("sorry", payload=lambda v: v["prevError"]).add_to(builder)
        >>> builder.compile().invoke({"prevPayload": {}})["response"]
        {'payload': "KeyError: 'total'"}
        """
        if missing := {"response", "prevError"} - state_channels(builder).keys():
            raise ValueError(f"The graph's state lacks {sorted(missing)}. Extend WorkflowState.")
        add_step(builder, self.name, self._respond, self.description, on_success, on_failure)

    def _respond(self, state: Any) -> Steps[dict[str, Any]]:
        result = yield call(self.payload, variables_of(state))
        if isinstance(result, Outcome):
            return {"response": {"outcome": to_jsonable_python(result)}}
        if not isinstance(self.payload, Expression):
            # The round trip copies the payload, and refuses what is not JSON.
            result = json.loads(json.dumps(result, allow_nan=False, default=to_jsonable_python))
        return {"response": {"payload": result}}
