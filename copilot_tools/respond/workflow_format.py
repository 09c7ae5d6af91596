"""The shape of a workflow file, and the mistakes that can be seen without running it."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

KIND_LABEL = "asgard-ai.com/workflow-set-type"


class _Part(BaseModel):
    # A key that we do not know may change what the workflow means, so it is refused.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Config(_Part):
    name: str
    value: Any = None
    expression: str | bool | None = None
    template: Any = None


class Processor(_Part):
    name: str
    type: str
    labels: dict[str, Any] = {}
    configs: list[Config] = []


class Tooling(_Part):
    name: str | None = None
    description: str | None = None


class Entry(_Part):
    name: str = "main"
    labels: dict[str, Any] = {}
    handlingProcessor: str
    inputSchema: str | dict[str, Any] | None = None
    tooling: Tooling = Field(default_factory=Tooling)


class Source(_Part):
    processor: str
    relationName: Literal["success", "failure"]


class Target(_Part):
    processor: str


class Relationship(_Part):
    source: Source = Field(alias="from")
    to: Target


class Variable(_Part):
    name: str
    value: Any = None


class Spec(_Part):
    entries: list[Entry] = Field(min_length=1)
    processors: list[Processor] = Field(min_length=1, max_length=1000)
    relationships: list[Relationship] = []
    variables: list[Variable] = []

    def exits(self) -> dict[tuple[str, str], str]:
        return {
            (r.source.processor, r.source.relationName): r.to.processor for r in self.relationships
        }

    def reachable(self, starts: Collection[str]) -> set[str]:
        exits, seen, waiting = self.exits(), set(starts), list(starts)
        while waiting:
            name = waiting.pop()
            following = {exits.get((name, way), name) for way in ("success", "failure")} - seen
            seen |= following
            waiting += following
        return seen


def read_spec(document: Any, kind: str | None) -> Spec:
    if isinstance(document, dict) and document.keys() == {"processors"}:
        document = document["processors"]
    if isinstance(document, list):
        _check_kind(kind)
        data = _in_sequence(document)
    elif isinstance(document, dict) and document.get("kind", "Workflow") == "Workflow":
        metadata = document.get("metadata")
        labels = metadata.get("labels") if isinstance(metadata, dict) else None
        labelled = labels.get(KIND_LABEL) if isinstance(labels, dict) else None
        if labelled and kind and labelled != kind:
            raise ValueError(f"the file's kind is {labelled!r}, but kind={kind!r} was given")
        _check_kind(labelled or kind)
        data = document.get("spec") or {}
    else:
        raise ValueError("expected a resource of `kind: Workflow`, or a list of processors")
    try:
        spec = Spec.model_validate(data)
    except ValidationError as error:
        raise ValueError("; ".join(_explain(data, e) for e in error.errors()[:3])) from None
    _check_links(spec)
    return spec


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


def _in_sequence(processors: list[Any]) -> dict[str, Any]:
    """A bare list runs from top to bottom, along Success."""
    names = [p.get("name", "") if isinstance(p, dict) else "" for p in processors]
    return {
        "processors": processors,
        "entries": [{"handlingProcessor": name} for name in names[:1] or [""]],
        "relationships": [
            {"from": {"processor": a, "relationName": "success"}, "to": {"processor": b}}
            for a, b in pairwise(names)
        ],
    }


def _explain(data: Any, error: Any) -> str:
    location, owner = error["loc"], ""
    if len(location) > 2 and location[0] == "processors":
        owner = f'processor "{data["processors"][location[1]].get("name")}": '
    elif len(location) > 2 and location[-1] == "relationName":
        owner = f'processor "{data["relationships"][location[1]]["from"].get("processor")}": '
    problem = "this part of the format is not run" if error["type"] == "extra_forbidden" else None
    got = f", not {error['input']!r}" if error["type"] == "literal_error" else ""
    return f"{owner}{'.'.join(map(str, ('spec', *location)))}: {problem or error['msg']}{got}"


def _check_links(spec: Spec) -> None:
    names = [processor.name for processor in spec.processors]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'processor "{name}" is defined twice')
    for entry in spec.entries:
        if entry.handlingProcessor not in names:
            raise ValueError(
                f'entry "{entry.name}" starts at "{entry.handlingProcessor}", which is no processor'
            )
    used = set()
    for link in spec.relationships:
        source, way, target = link.source.processor, link.source.relationName, link.to.processor
        for end in (source, target):
            if end not in names:
                raise ValueError(f'the link from "{source}" to "{target}": no processor "{end}"')
        if (source, way) in used:
            raise ValueError(f'processor "{source}" has two {way} links; fan-out is not run')
        used.add((source, way))
    reached = spec.reachable([entry.handlingProcessor for entry in spec.entries])
    if unreachable := [name for name in names if name not in reached]:
        raise ValueError(f'processor "{unreachable[0]}" is unreachable: no entry leads to it')
