"""Find one workflow's entry among the documents of a file, and what its Toolset says of it."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..._documents import read_yaml_documents
from .spec import Entry, Spec, read_spec

KIND_LABEL = "asgard-ai.com/workflow-set-type"
_HELM = re.compile(
    r"\{\{-?\s*(\(?\$?\.[A-Z]|\$\w|/\*|(include|tpl|template|required|default|toYaml|toJson|quote"
    r"|printf|with|range|if) +[\".$(])"
)


@dataclass(frozen=True)
class Workflow:
    spec: Spec
    entry: Entry
    needs_consent: bool


def read_workflow(text: str, kind: str | None, entry: str | None) -> Workflow:
    """Read the workflow that has `entry`, or the file's only entry."""
    documents = list(_resources(_documents(text)))
    workflows = [d for d in documents if d.get("kind", "Workflow") == "Workflow"]
    if not workflows:
        raise ValueError("expected a resource of `kind: Workflow`, or a list of processors")
    workflow, index = _choose(workflows, entry)
    spec = read_spec(workflow.get("spec") or {})
    name = _get(workflow, "metadata", "name")
    chosen = spec.entries[index]
    toolsets = [d for d in documents if str(d.get("kind")).lower() == "toolset"]
    tools = [tool for toolset in toolsets for tool in _items(toolset, "spec", "tools")]
    ours = [tool for tool in tools if _may_name(tool, name, chosen, spec)]
    # A flag that stands outside all of the tools counts for each of them.
    is_asked = any(map(_asks, ours)) or any(_asks(toolset, but="tools") for toolset in toolsets)
    labelled = _label(workflow)
    if labelled and kind and labelled != kind:
        raise ValueError(f"the file's kind is {labelled!r}, but kind={kind!r} was given")
    is_tool = ours or "tooling" in chosen.model_fields_set
    _check_kind(labelled or kind or ("automation_tool" if is_tool else None))
    if not ours and not is_asked and any(map(_asks, tools)):
        warnings.warn(
            f'The Toolset asks for consent, but not for the entry "{chosen.name}" of "{name}". '
            "If it should, correct its `entrypoint`, or pass request_consent=True.",
            stacklevel=3,
        )
    return Workflow(spec, chosen, is_asked)


def _documents(text: str) -> list[Any]:
    lines = [re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines()]
    directives = [number for number, line in enumerate(lines, 1) if _HELM.search(line)]
    try:
        if not directives:
            return read_yaml_documents(text)
    except ValueError:
        directives = [n for n, line in enumerate(lines, 1) if re.search(r"(^|[:-]\s)\s*\{\{", line)]
        if not directives:
            raise
    raise ValueError(
        f"line {directives[0]} still holds a Helm directive, {{{{ … }}}}. Render the chart first, "
        "with `helm template`, and load the result"
    )


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: Any, *keys: str) -> list[Any]:
    found = _get(value, *keys)
    return found if isinstance(found, list) else [] if found is None else [found]


def _label(workflow: Any) -> Any:
    return _get(workflow, "metadata", "labels", KIND_LABEL)


def _resources(documents: list[Any]) -> Iterator[dict[str, Any]]:
    for document in documents:
        if isinstance(document, dict) and document.keys() == {"processors"}:
            document = document["processors"]
        if isinstance(document, list):
            yield {"spec": _in_sequence(document)}
        elif _get(document, "kind") == "List":  # as kubectl prints several
            yield from _resources(_items(document, "items"))
        elif isinstance(document, dict):
            yield document


def _in_sequence(processors: list[Any]) -> dict[str, Any]:
    """A bare list runs from top to bottom, along Success."""
    names = [_get(processor, "name") or "" for processor in processors]
    return {
        "processors": processors,
        "entries": [{"handlingProcessor": name} for name in names[:1] or [""]],
        "relationships": [
            {"from": {"processor": a, "relationName": "success"}, "to": {"processor": b}}
            for a, b in pairwise(names)
        ],
    }


def _choose(workflows: list[dict[str, Any]], wanted: str | None) -> tuple[dict[str, Any], int]:
    """The workflow, and the entry's place in it. Only that workflow has to be one we can run."""
    workflows = [w for w in workflows if _label(w) != "bot"] or workflows
    by_name = []
    by_tool = []
    choices = []
    for workflow in workflows:
        for index, entry in enumerate(_items(workflow, "spec", "entries") or [{}]):
            name = str(_get(entry, "name") or "main")
            full = f"{_get(workflow, 'metadata', 'name')}/{name}"
            choices.append(full if workflows[1:] else name)
            by_name += [(workflow, index)] * (wanted in (None, name, full))
            by_tool += [(workflow, index)] * (wanted == _get(entry, "tooling", "name"))
    if len(matching := by_name or by_tool) != 1:
        raise ValueError(f"pass entry= as one of {choices}")
    return matching[0]


def _may_name(tool: Any, workflow: str | None, entry: Entry, spec: Spec) -> bool:
    """Whether a Toolset's tool is this entry. In doubt it is, so that no consent is lost."""
    named = _get(tool, "entrypoint")
    others = [e.name for e in spec.entries if e.name != entry.name]
    is_ours = workflow is None or _get(named, "workflow") in (None, workflow)
    return is_ours and _get(named, "entry") not in others


def _asks(part: Any, but: str = "") -> bool:
    """Whether consent is asked for anywhere in `part`, at whatever depth the flag was written."""
    fields = part.items() if isinstance(part, dict) else ()
    return any(
        str(value).lower() not in ("false", "none", "no")
        if str(key).lower().endswith("consent")
        else key != but and _asks(value, but)
        for key, value in fields
    )


def _check_kind(kind: str | None) -> None:
    if kind == "bot":
        raise ValueError(
            "this is a `bot` workflow. There `push-message` is Push Message, which talks to a user "
            "and returns nothing to a caller, so it cannot be a tool. Use `automation_tool`, "
            "where `push-message` is Response"
        )
    if kind != "automation_tool":
        raise ValueError(
            f"the workflow's kind is {kind!r}, and it decides what `push-message` means. Set the "
            f"label {KIND_LABEL} to automation_tool, or pass kind='automation_tool'"
        )
