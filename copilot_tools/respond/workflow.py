"""Compile a workflow file into a graph and a tool."""

import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from langgraph.graph import END, START, StateGraph

from .._documents import read_text
from .._steps import Steps, call
from .consent import CONSENT_NODE, consent_step
from .http import SETTINGS, http_request
from .javascript import Expression
from .response import Action, WorkflowState, add_step, respond_with, set_variables, variables_of
from .tools import WorkflowTool, make_tool
from .workflow_files import read_workflow
from .workflow_format import WAYS_OUT, Config, Entry, Processor, Spec, check_spec

ProcessorFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], Any]
_Value: TypeAlias = Callable[[Mapping[str, Any]], Any]

_MAX_FILE_BYTES = 2_000_000
_MAX_STEPS = 1000
_RESERVED = ("prevPayload", "prevError", "vars")
_PLATFORM_VARIABLES = {"httpResponse", "prevBlobs", "prevMessage", "prevToolCalls"}
_PLATFORM_VARIABLES |= {"customChannelId", "customMessageId"}
_PUSH_MESSAGE = ("message", "template", "flush")
_ABSENT_FUNCTIONS = re.compile(r"(?<![\w.$])(history|historySize|xpathExtract|vecToStr)\s*\(")


def load_workflow(
    path: str | os.PathLike[str],
    *,
    variables: Mapping[str, Any] | None = None,
    processors: Mapping[str, ProcessorFunction] | None = None,
    kind: str | None = None,
    entry: str | None = None,
    http_timeout: float = 10,
    http_max_bytes: int = 10_000_000,
    request_consent: bool | None = None,
) -> WorkflowTool:
    """Load an `automation_tool` workflow as a tool. Its graph is `tool.graph`.

    Args:
        path: The YAML or JSON file.
        variables: Values for the file's `spec.variables`, which expressions read as `vars.NAME`.
            Secrets, which have a `valueFrom` in the file, must be given here.
        processors: More processor types. Each is `function(configs, variables)`, plain or async,
            and returns variables to set, or `None`. If it raises, the step takes Failure.
        kind: `"automation_tool"`, for a file that does not say, such as a bare list.
        entry: Which entry to load, if the file has several: its name, its tool's name, or
            `"workflow/entry"`.
        http_timeout: Seconds that an `http-request` may take.
        http_max_bytes: The largest reply that it accepts.
        request_consent: Whether each call pauses until a person approves it. By default it does
            if a Toolset in the same file says so.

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
        workflow = read_workflow(read_text(file, _MAX_FILE_BYTES), kind, entry)
        spec = workflow.spec
        chosen = workflow.entry
        check_spec(spec, chosen, ["push-message", "update-context", *types])
        name = chosen.tooling.name or re.sub(r"[^A-Za-z0-9_-]", "_", file.stem)
        builder = _build(spec, chosen, types, _variables(spec, variables or {}))
        first = chosen.handlingProcessor
        if workflow.needs_consent if request_consent is None else request_consent:
            builder.add_node(CONSENT_NODE, consent_step(name, first), destinations=(first, END))
            first = CONSENT_NODE
        graph = builder.add_edge(START, first).compile().with_config(recursion_limit=_MAX_STEPS)
        described = spec.processors[-1].labels.get("description") or f"Run the {name} workflow."
        description = chosen.tooling.description or described
        tool = make_tool(graph, name, description, _schema(chosen), is_loaded=True)
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None
    for doubt in _doubts(spec, chosen, variables or {}):
        warnings.warn(f"{file.name}: {doubt}", stacklevel=2)
    return tool


def _doubts(spec: Spec, entry: Entry, given: Collection[str]) -> Iterator[str]:
    """Where the file may behave differently here than on Asgard's platform."""
    reached = spec.run_by(entry)
    declared = [variable.name for variable in spec.variables]
    for name in given:
        if name not in declared and (meant := get_close_matches(name, declared, 1, 0.7)):
            yield f"the file has no variable {name!r}. Is {meant[0]!r} meant?"
    after_request = spec.after([p.name for p in reached if p.type == "http-request"])
    for processor in reached:
        code = "\n".join(str(config.expression) for config in processor.configs)
        code = re.sub(r"(?m)^\s*//.*", "", code)
        if processor.name in after_request and re.search(r"\bprevPayload\b", code):
            yield (
                f'processor "{processor.name}" reads prevPayload after an http-request. Here it '
                "still holds the tool's arguments, and on Asgard it may hold the reply. Copy the "
                "arguments in an update-context first, and read the reply from httpResponse."
            )
        for name in sorted({*re.findall(r"\bvars\.(\w+)", code)} - {*declared, *given}):
            yield f'processor "{processor.name}" reads vars.{name}, which has no value.'
        names = {config.name for config in processor.configs}
        if processor.type == "http-request" and "body" in names and "method" not in names:
            yield f'processor "{processor.name}" has a body and no method, so it sends a GET.'
        if found := _ABSENT_FUNCTIONS.search(code):
            yield f'processor "{processor.name}" calls {found[1]}, which is not built in here.'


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
    secrets = {variable.name for variable in spec.variables if variable.valueFrom}
    unset = (name for name, value in values.items() if value is None)
    if missing := [name for name in unset if name not in given or name in secrets]:
        raise ValueError(f"the variables {missing} have no value; pass them in `variables=`")
    return deepcopy(values)


def _build(
    spec: Spec, entry: Entry, types: Mapping[str, ProcessorFunction], constants: dict[str, Any]
) -> Any:
    builder = StateGraph(WorkflowState)
    links = spec.links()
    unset = set(_PLATFORM_VARIABLES)
    hidden = (constants[variable.name] for variable in spec.variables if variable.valueFrom)
    secrets = [value.strip() for value in hidden if isinstance(value, str) and value.strip()]
    for processor in spec.processors:
        unset |= {c.name for c in processor.configs if processor.type == "update-context"}
        unset.add(_result_variable(processor) or "")
    for processor in spec.run_by(entry):
        try:
            action = _action(processor, types, constants, unset)
            description = str(processor.labels.get("description", ""))
            success, failure = (links.get((processor.name, way)) for way in WAYS_OUT)
            result = _result_variable(processor)
            add_step(
                builder, processor.name, action, description, success, failure, result, secrets
            )
        except ValueError as error:
            raise ValueError(f'processor "{processor.name}": {error}') from None
    return builder


def _result_variable(processor: Processor) -> str | None:
    """The variable that holds this step's result, and so must not outlive its failure."""
    if processor.type == "http-request":
        return "httpResponse"
    if processor.type == "update-context":  # its configs are variables, whatever their names
        return None
    return next((str(c.value) for c in processor.configs if c.name == "resultField"), None)


def _action(
    processor: Processor,
    types: Mapping[str, ProcessorFunction],
    constants: dict[str, Any],
    unset: Collection[str],
) -> Action:
    configs = [config for config in processor.configs if not _is_idle(config, processor)]
    _check_configs(processor.type, [config.name for config in configs])
    is_request = processor.type == "http-request"
    values = {c.name: _value(c, unset, is_request and c.name not in SETTINGS) for c in configs}

    # `vars` stays out of the state, so that a key in it is never written to a checkpoint.
    def in_scope(variables: Mapping[str, Any]) -> dict[str, Any]:
        return {**variables, "vars": deepcopy(constants)}

    def evaluate(variables: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in values.items():
            # In update-context, a config can use the ones above it.
            earlier = found if processor.type == "update-context" else {}
            try:
                found[name] = value({**variables, **earlier})
            except ValueError as error:
                if is_request:
                    raise ValueError(f"nothing was sent: `{name}`: {error}") from None
                if str(error).endswith("gave undefined"):
                    raise ValueError(f"{error} for `{name}`; end it with `?? null`") from None
                raise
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


def _is_idle(config: Config, processor: Processor) -> bool:
    """Asgard's editor writes these on a Response, where they do nothing."""
    is_default = config.value in ("", False, "false") and config.name in _PUSH_MESSAGE
    return processor.type == "push-message" and (is_default or config.name == "isDebug")


def _check_configs(kind: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the config `{repeated[0]}` appears twice")
    if kind == "update-context" and (reserved := set(names) & set(_RESERVED)):
        raise ValueError(f"`{reserved.pop()}` is set by the workflow and cannot be replaced")
    for setting, name in product(SETTINGS, names) if kind == "http-request" else ():
        if name != setting and name.lower().replace("_", "") == setting.lower():
            raise ValueError(f"`{name}` would be sent as a header. Is `{setting}` meant?")
    if kind == "http-request" and "url" not in names:
        raise ValueError("an http-request needs a `url`")
    if kind == "push-message":
        if others := [name for name in names if name != "payload"]:
            raise ValueError(
                f"`{others[0]}` is refused. In an automation_tool workflow `push-message` is "
                "Response, which returns only a `payload` to the calling agent; `message`, "
                "`template` and `flush` belong to Push Message, which talks to a user in a bot"
            )
        if not names:
            raise ValueError("a Response needs a `payload`")


def _value(config: Config, unset: Collection[str], is_header: bool) -> _Value:
    if config.template is not None:
        raise ValueError(
            f"`{config.name}` uses a `template` (Handlebars), which is not run; use an `expression`"
        )
    if (config.value is None) == (config.expression is None):
        raise ValueError(f"`{config.name}` needs either a `value` or an `expression`")
    if config.expression is None:
        is_unquoted = is_header and isinstance(config.value, int | float)
        return lambda _: json.dumps(config.value) if is_unquoted else deepcopy(config.value)
    source = config.expression
    try:
        return Expression(source if isinstance(source, str) else json.dumps(source), unset)
    except ValueError as error:
        raise ValueError(f"`{config.name}`: {error}") from None
