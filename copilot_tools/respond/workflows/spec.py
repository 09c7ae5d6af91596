"""The shape of a workflow's `spec`, and the mistakes that can be seen without running it."""

import re
import warnings
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

WAYS_OUT = ("success", "failure")
_DESCRIPTIVE = re.compile(
    r"(?i)labels|annotations|metadata|description|display_?name|title|comments?|notes?|docs?|tags"
    r"|position|layout|ui|icon|colou?r|[xy]|u?id|x-.*"
)
_RESTRICTIVE = re.compile(r"(?i)consent|approv|confirm|auth(?!or$)|permission|abled|timeout|limit")


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)
    only_describes: ClassVar[bool] = False
    """Whether the part says what the tool is, as against what it does."""

    @model_validator(mode="before")
    @classmethod
    def _empty_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}

    def refuse_unknown(self, owner: str) -> None:
        """Raise for a field that we do not know, if it may change what the workflow does."""
        known = [field.alias or name for name, field in type(self).model_fields.items()]
        for key, value in (self.model_extra or {}).items():
            if _DESCRIPTIVE.fullmatch(key) or value in ("", [], {}):
                continue
            meant = get_close_matches(key, known, 1, 0.8)
            if meant or not self.only_describes or _RESTRICTIVE.search(key):
                hint = f". Is `{meant[0]}` meant?" if meant else ", and may change what it does"
                raise ValueError(f"{owner}: {key}: this part of the format is not run{hint}")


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

    @property
    def code(self) -> str:
        """Its expressions, without the lines that are comments."""
        code = "\n".join(str(config.expression) for config in self.configs)
        return re.sub(r"(?m)^\s*//.*", "", code)

    @property
    def result_variable(self) -> str | None:
        """The variable that holds this step's result, and so must not outlive its failure."""
        if self.type == "http-request":
            return "httpResponse"
        if self.type == "update-context":  # its configs are variables, whatever their names
            return None
        return next((str(c.value) for c in self.configs if c.name == "resultField"), None)


class Tooling(_Part):
    only_describes = True
    name: str | None = None
    description: str | None = None


class Entry(_Part):
    only_describes = True
    name: str = "main"
    handlingProcessor: str
    inputSchema: str | dict[str, Any] | None = None
    tooling: Tooling = Field(default_factory=Tooling)


class Exit(_Part):
    name: str
    handlingWorkflow: Any = None


class Source(_Part):
    processor: str
    relationName: str


class Target(_Part):
    processor: str | None = None
    exit: str | None = None


class Relationship(_Part):
    source: Source = Field(alias="from")
    to: Target


class Variable(_Part):
    only_describes = True
    name: str
    value: Any = None
    valueFrom: Any = None


class Spec(_Part):
    entries: list[Entry] = Field(min_length=1)
    processors: list[Processor] = Field(min_length=1, max_length=1000)
    relationships: list[Relationship] = []
    exits: list[Exit] = []
    variables: list[Variable] = []

    def links(self) -> dict[tuple[str, str], str | None]:
        """Where each processor's way out leads. `None` is an exit."""
        return {
            (r.source.processor, r.source.relationName): r.to.processor for r in self.relationships
        }

    def after(self, names: Collection[str]) -> set[str]:
        """The processors that can run after any of `names`."""
        following: dict[str, list[str]] = {}
        for link in self.relationships:
            following.setdefault(link.source.processor, []).extend(
                filter(None, [link.to.processor])
            )
        seen = set[str]()
        waiting = list(names)
        while waiting:
            new = set(following.get(waiting.pop(), ())) - seen
            seen |= new
            waiting += new
        return seen

    def run_by(self, entry: Entry) -> list[Processor]:
        reached = {entry.handlingProcessor, *self.after([entry.handlingProcessor])}
        return [processor for processor in self.processors if processor.name in reached]


def read_spec(data: Any) -> Spec:
    try:
        return Spec.model_validate(data)
    except ValidationError as error:
        raise ValueError("; ".join(_explain(data, e) for e in error.errors()[:3])) from None


def _explain(data: Any, error: Any) -> str:
    location = error["loc"]
    owner = ""
    if len(location) > 2 and location[0] == "processors":
        owner = f'processor "{data["processors"][location[1]].get("name")}": '
    return f"{owner}{'.'.join(map(str, ('spec', *location)))}: {error['msg']}"


def check_spec(spec: Spec, entry: Entry, types: Collection[str]) -> None:
    """Raise for what is wrong in the part that `entry` can reach. We can run `types`."""
    names = [processor.name for processor in spec.processors]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f'processor "{name}" is defined twice')
    if (first := entry.handlingProcessor) not in names:
        raise ValueError(f'entry "{entry.name}" starts at "{first}", which is no processor')
    spec.refuse_unknown("spec")
    for part in (entry, entry.tooling):
        part.refuse_unknown(f'entry "{entry.name}"')
    for variable in spec.variables:
        variable.refuse_unknown(f'variable "{variable.name}"')
    reached = spec.run_by(entry)
    for processor in reached:
        _check_processor(processor, types)
    _check_links(spec, names, {processor.name for processor in reached})
    starts = [other.handlingProcessor for other in spec.entries]
    linked = {*starts, *spec.after(starts)}
    for processor in spec.processors:
        if processor.name not in linked:
            problem = f'processor "{processor.name}" is unreachable: no `relationships` lead to it'
            if processor.type in types:  # most likely a link was forgotten
                raise ValueError(problem)
            warnings.warn(f"The {problem}, so it is passed over.", stacklevel=3)


def _check_processor(processor: Processor, types: Collection[str]) -> None:
    owner = f'processor "{processor.name}"'
    kind = processor.type
    if kind not in types:
        advice = (
            "A router's branches cannot be supplied: build this workflow as a graph, and give "
            "that to `workflow_tool`"
            if kind == "router"
            else f"Supply it as `processors={{{kind!r}: function}}`, where `function(configs, "
            f"variables)` returns the variables to set. The known types are {sorted(types)}"
        )
        raise ValueError(f"{owner}: the type {kind!r} is unknown. {advice}")
    for part in (processor, *processor.configs):
        part.refuse_unknown(owner)


def _check_links(spec: Spec, names: Collection[str], reached: Collection[str]) -> None:
    exits = {end.name: end for end in spec.exits}
    used = set()
    for link in spec.relationships:
        source = link.source.processor
        way = link.source.relationName
        target = link.to
        owner = f'the link from "{source}" to "{target.processor or target.exit}"'
        if source not in names:
            raise ValueError(f'{owner}: no processor "{source}"')
        if source not in reached:
            continue
        for part in (link, link.source, target):
            part.refuse_unknown(owner)
        if way not in WAYS_OUT:
            raise ValueError(f'processor "{source}": a link is success or failure, not {way!r}')
        if (source, way) in used:
            raise ValueError(f'processor "{source}" has two {way} links; fan-out is not run')
        used.add((source, way))
        if (target.processor is None) == (target.exit is None):
            raise ValueError(f'the link from "{source}" needs either a `processor` or an `exit`')
        if target.exit is None:
            if target.processor not in names:
                raise ValueError(f'{owner}: no processor "{target.processor}"')
        elif target.exit not in exits:
            raise ValueError(f'{owner}: no exit "{target.exit}" among {list(exits)}')
        elif exits[target.exit].handlingWorkflow:
            raise ValueError(
                f'exit "{target.exit}" has a `handlingWorkflow`, and going on in another workflow '
                "is not run. Load each as a tool of its own, or join their processors in one"
            )
        else:
            exits[target.exit].refuse_unknown(f'exit "{target.exit}"')
