"""Compile a workflow file into a graph and a tool."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from langgraph.graph import END, START, StateGraph

from ..._documents import read_text
from ..consent import CONSENT_NODE, consent_step
from ..response import add_step
from ..tools import WorkflowTool, make_tool
from .files import read_workflow
from .http import HttpLimits
from .processors import Environment, ProcessorFunction, ProcessorStep
from .progress import RunState
from .spec import WAYS_OUT, Entry, Spec, check_spec
from .variables import refuse_misspelt_arguments, secrets_among, unset_names, values_of_variables

_MAX_FILE_BYTES = 2_000_000
_MAX_STEPS = 1000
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

    A config has a `value` or an `expression`. End an expression with `?? null` if it reads an
    optional argument. A bare list of processors runs from top to bottom. Replies, and whatever a
    step sets, are stored, even if they hold a token.

    It differs from Asgard in these ways. `prevPayload` keeps the arguments after a request.
    `prevMessage`, `prevBlobs`, `prevToolCalls`, `customChannelId` and `customMessageId` are
    `undefined`. `history`, `historySize`, `xpathExtract` and `vecToStr` are not built in.

    What cannot be run raises a `ValueError` that names it. That covers a known processor that no
    entry reaches, two links from one way out, an exit with a `handlingWorkflow`, and Push Message's
    `message`, `template` and `flush`.

    Args:
        path: The YAML or JSON file.
        variables: Values for the file's `spec.variables`, which expressions read as `vars.NAME`.
            Secrets, which have a `valueFrom` in the file, must be given here. A name that the file
            neither declares nor reads is refused.
        processors: More processor types. Each is `function(configs, variables)`, plain or async,
            and returns variables to set, or `None`. If it raises, the step takes Failure.
        kind: `"automation_tool"`, for a file that does not say, such as a bare list.
        entry: Which entry to load, if the file has several: its name, its tool's name, or
            `"workflow/entry"`.
        http_timeout: Seconds that an `http-request` may take, up to the last byte of its reply.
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
    if not (isinstance(http_timeout, int | float) and http_timeout > 0):
        raise ValueError(f"http_timeout must be a number of seconds above 0, not {http_timeout!r}.")
    types = dict(processors or {})
    try:
        workflow = read_workflow(read_text(file, _MAX_FILE_BYTES), kind, entry)
        spec = workflow.spec
        chosen = workflow.entry
        check_spec(spec, chosen, ["push-message", "update-context", "http-request", *types])
        name = chosen.tooling.name or re.sub(r"[^A-Za-z0-9_-]", "_", file.stem)
        constants = values_of_variables(spec, chosen, variables or {})
        environment = Environment(
            types,
            constants,
            secrets_among(spec, constants),
            unset_names(spec),
            HttpLimits(http_timeout, http_max_bytes),
        )
        builder = _build(spec, chosen, environment)
        step_limit = _MAX_STEPS + 1  # LangGraph counts the input as a step
        first = chosen.handlingProcessor
        if workflow.needs_consent if request_consent is None else request_consent:
            builder.add_node(CONSENT_NODE, consent_step(name, first), destinations=(first, END))
            first = CONSENT_NODE
            step_limit += 1
        graph = builder.add_edge(START, first).compile().with_config(recursion_limit=step_limit)
        labelled = spec.processors[-1].labels.get("description") or f"Run the {name} workflow."
        description = chosen.tooling.description or labelled
        tool = make_tool(graph, name, description, _schema(chosen), is_loaded=True)
        refuse_misspelt_arguments(spec, chosen, tool.args)
    except ValueError as error:
        raise ValueError(f"{file.name}: {error}") from None
    for doubt in _doubts(spec, chosen):
        warnings.warn(f"{file.name}: {doubt}", stacklevel=2)
    return tool


def _doubts(spec: Spec, entry: Entry) -> Iterator[str]:
    """Where the file may behave differently here than on Asgard's platform."""
    reached = spec.run_by(entry)
    after_request = spec.after([p.name for p in reached if p.type == "http-request"])
    for processor in reached:
        code = processor.code
        if processor.name in after_request and re.search(r"\bprevPayload\b", code):
            yield (
                f'processor "{processor.name}" reads prevPayload after an http-request. Here it '
                "still holds the tool's arguments, and on Asgard it may hold the reply. Copy the "
                "arguments in an update-context first, and read the reply from httpResponse."
            )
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


def _build(spec: Spec, entry: Entry, environment: Environment) -> Any:
    builder = StateGraph(RunState)
    links = spec.links()
    for processor in spec.run_by(entry):
        try:
            step = ProcessorStep(processor, environment)
            description = str(processor.labels.get("description", ""))
            success, failure = (links.get((processor.name, way)) for way in WAYS_OUT)
            add_step(builder, processor.name, step.run, description, success, failure)
        except ValueError as error:
            raise ValueError(f'processor "{processor.name}": {error}') from None
    return builder
