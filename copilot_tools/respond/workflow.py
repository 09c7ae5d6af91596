"""Compile a workflow file into a graph and a tool."""

import json
import os
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeAlias

from langgraph.graph import START, StateGraph

from .._documents import read_text, read_yaml
from .._steps import Steps, call
from .http import http_request
from .javascript import Expression
from .response import Action, WorkflowState, add_step, respond_with, set_variables, variables_of
from .tools import WorkflowTool, workflow_tool
from .workflow_format import Config, Entry, Processor, Spec, read_spec

ProcessorFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], Any]
_Value: TypeAlias = Callable[[Mapping[str, Any]], Any]

_MAX_FILE_BYTES = 2_000_000
_MAX_STEPS = 1000
_RESERVED = ("prevPayload", "prevError", "vars")


def load_workflow(
    path: str | os.PathLike[str],
    *,
    variables: Mapping[str, Any] | None = None,
    processors: Mapping[str, ProcessorFunction] | None = None,
    kind: str | None = None,
    entry: str | None = None,
    http_timeout: float = 10,
    http_max_bytes: int = 10_000_000,
) -> WorkflowTool:
    """Load an `automation_tool` workflow as a tool. Its graph is `tool.graph`.

    Args:
        path: The YAML or JSON file.
        variables: Values for the file's `spec.variables`, which expressions read as `vars.NAME`.
        processors: More processor types. Each is `function(configs, variables)`, plain or async,
            and returns variables to set, or `None`. If it raises, the step takes Failure.
        kind: `"automation_tool"`, for a file that does not say, such as a bare list.
        entry: Which entry to load, if the file has several.
        http_timeout: Seconds that an `http-request` may take.
        http_max_bytes: The largest reply that it accepts.

    >>> import pathlib, tempfile
    >>> text = "- {name: ping, type: push-message, configs: [{name: payload, expression: 1 + 1}]}"
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "sum.yaml")
    ...     _ = file.write_text(text)
    ...     tool = load_workflow(file, kind="automation_tool")
    >>> tool.invoke({})
    2
    """
    file = Path(path)
    types: dict[str, ProcessorFunction] = {
        "http-request": lambda configs, _: http_request(
            configs, timeout=http_timeout, max_bytes=http_max_bytes
        ),
        **(processors or {}),
    }
    try:
        spec = read_spec(read_yaml(read_text(file, _MAX_FILE_BYTES)), kind)
        chosen = _choose(spec, entry)
        graph = _compile(spec, chosen, types, _variables(spec, variables or {}))
        name = chosen.tooling.name or re.sub(r"[^A-Za-z0-9_-]", "_", file.stem)
        described = spec.processors[-1].labels.get("description") or f"Run the {name} workflow."
        return workflow_tool(
            graph,
            name=name,
            description=chosen.tooling.description or described,
            args_schema=_schema(chosen),
        )
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None


def _choose(spec: Spec, name: str | None) -> Entry:
    matching = [entry for entry in spec.entries if name in (None, entry.name)]
    if len(matching) != 1:
        raise ValueError(f"pass entry= as one of {[entry.name for entry in spec.entries]}")
    return matching[0]


def _schema(entry: Entry) -> dict[str, Any]:
    schema: Any = entry.inputSchema or {}
    try:
        given: dict[str, Any] = json.loads(schema) if isinstance(schema, str) else dict(schema)
        return {"type": "object", "properties": {}} | given
    except (ValueError, TypeError) as error:
        problem = f"inputSchema is not a JSON object: {error}"
        raise ValueError(f'entry "{entry.name}": {problem}') from None


def _variables(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {variable.name: variable.value for variable in spec.variables} | dict(given)
    if missing := [name for name, value in values.items() if value is None and name not in given]:
        raise ValueError(f"the variables {missing} have no value; pass them in `variables=`")
    return deepcopy(values)


def _compile(
    spec: Spec, entry: Entry, types: Mapping[str, ProcessorFunction], constants: dict[str, Any]
) -> Any:
    builder = StateGraph(WorkflowState)
    exits, reached = spec.exits(), spec.reachable([entry.handlingProcessor])
    for processor in spec.processors:
        try:
            action = _action(processor, types, constants)
            if processor.name in reached:
                description = str(processor.labels.get("description", ""))
                targets = [exits.get((processor.name, way)) for way in ("success", "failure")]
                add_step(builder, processor.name, action, description, *targets)
        except ValueError as error:
            raise ValueError(f'processor "{processor.name}": {error}') from None
    builder.add_edge(START, entry.handlingProcessor)
    return builder.compile().with_config(recursion_limit=_MAX_STEPS)


def _action(
    processor: Processor, types: Mapping[str, ProcessorFunction], constants: dict[str, Any]
) -> Action:
    _check_configs(processor, types)
    values = {config.name: _value(config) for config in processor.configs}

    # `vars` stays out of the state, so that a key in it is never written to a checkpoint.
    def in_scope(variables: Mapping[str, Any]) -> dict[str, Any]:
        return {**variables, "vars": deepcopy(constants)}

    def evaluate(variables: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in values.items():
            # In update-context, a config can use the ones above it.
            earlier = found if processor.type == "update-context" else {}
            found[name] = value({**variables, **earlier})
        return found

    def action(state: Any) -> Steps[dict[str, Any]]:
        variables = in_scope(variables_of(state))
        result = yield call(evaluate, variables)
        if processor.type != "update-context":
            result = yield call(types[processor.type], result, deepcopy(variables))
        if not isinstance(result, Mapping | None):
            raise TypeError("a processor returns the variables to set, or None")
        return set_variables(state, result or {})

    if processor.type == "push-message":
        return respond_with(lambda variables: values["payload"](in_scope(variables)))
    return action


def _check_configs(processor: Processor, types: Mapping[str, ProcessorFunction]) -> None:
    names = [config.name for config in processor.configs]
    known = ["push-message", "update-context", *types]
    if processor.type not in known:
        raise ValueError(
            f"the type {processor.type!r} is unknown. Use one of {known}, or pass a function for "
            "it in `processors=`"
        )
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the config `{repeated[0]}` appears twice")
    if processor.type == "update-context" and (reserved := set(names) & set(_RESERVED)):
        raise ValueError(f"`{reserved.pop()}` is set by the workflow and cannot be replaced")
    if processor.type == "http-request" and "url" not in names:
        raise ValueError("an http-request needs a `url`")
    if processor.type == "push-message":
        if others := [name for name in names if name != "payload"]:
            raise ValueError(
                f"`{others[0]}` is refused. In an automation_tool workflow `push-message` is "
                "Response, which returns only a `payload` to the calling agent; `message`, "
                "`template` and `flush` belong to Push Message, which talks to a user in a bot"
            )
        if not names:
            raise ValueError("a Response needs a `payload`")


def _value(config: Config) -> _Value:
    if config.template is not None:
        raise ValueError(
            f"`{config.name}` uses a `template` (Handlebars), which is not run; use an `expression`"
        )
    if (config.value is None) == (config.expression is None):
        raise ValueError(f"`{config.name}` needs either a `value` or an `expression`")
    if config.expression is None:
        return lambda _: deepcopy(config.value)
    source = config.expression
    try:
        return Expression(source if isinstance(source, str) else json.dumps(source))
    except ValueError as error:
        raise ValueError(f"`{config.name}`: {error}") from None
