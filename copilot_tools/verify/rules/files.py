"""Rules as plain data: in a YAML or JSON file, and in a task's record."""

import os
import re
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ..._documents import read_document
from ..expect.encoding import TAG, NotStorable, decode, encode
from ..expect.matchers import Anything, Approx, Number, OneOf, Regex
from .kinds import (
    BOUNDS,
    FILE_MATCHERS,
    OPS,
    Allow,
    Ask,
    AtLeast,
    AtMost,
    CountRule,
    Forbid,
    Only,
    PathRule,
    Require,
    Rule,
    RuleSet,
    ValueRule,
)

Rules: TypeAlias = Iterable[Rule] | str | os.PathLike[str]
MAX_BYTES = 10_000_000
_KINDS: dict[str, tuple[Any, set[str]]] = {
    "allow": (Allow, {"ops", "to"}),
    "forbid": (Forbid, {"ops"}),
    "only": (Only, {"where"}),
    "at_most": (AtMost, {"pattern", "ops"}),
    "at_least": (AtLeast, {"pattern", "ops"}),
    "require": (Require, {"reason"}),
    "ask": (Ask, {"ops", "to"}),
}


def rule_set(rules: Rules | None) -> RuleSet:
    """The rules that a user gave, as a list or as the path of a file."""
    if isinstance(rules, str | os.PathLike):
        return RuleSet(tuple(_read_file(Path(rules))))
    if callable(rules):
        raise TypeError(
            "`rules` is a list here. A function of the task is for task_workers, "
            "TaskQueueMiddleware and make_task_tool."
        )
    return RuleSet((rules,) if isinstance(rules, Rule) else tuple(rules or ()))


def _read_file(path: Path) -> list[Rule]:
    try:
        data = read_document(path, MAX_BYTES)
        if isinstance(data, dict) and list(data) == ["rules"]:
            data = data["rules"]
        if not isinstance(data, list) or not data:
            raise ValueError("it must hold a list of one or more rules")
        return from_data(data, path.parent)
    except RecursionError:
        raise ValueError(f"{path}: nested too deeply") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def from_data(items: Iterable[Any], folder: Path | None = None) -> list[Rule]:
    """Read rules. Only a file, which has a `folder`, may name a function to run."""
    rules = []
    for number, item in enumerate(items, 1):
        try:
            rules.append(_rule(item, folder))
        except (TypeError, ValueError, KeyError) as error:
            raise ValueError(f"rule {number}: {error}") from None
    return rules


def _rule(item: Any, folder: Path | None) -> Rule:
    names = [name for name in _KINDS if isinstance(item, dict) and name in item]
    if len(names) != 1:
        raise ValueError(f"a rule is a mapping with exactly one of the keys {list(_KINDS)}")
    (kind, keys) = _KINDS[names[0]]
    options = dict(item)
    first = options.pop(names[0])
    if unknown := sorted(map(str, options.keys() - keys)):
        raise ValueError(f"`{names[0]}` takes {sorted(keys)}, not {unknown[0]!r}")
    if missing := keys - {"ops", "to"} - options.keys():
        raise ValueError(f"`{names[0]}` also needs `{min(missing)}`")
    if kind is Require:
        return Require(_function(first, folder), options["reason"])
    if "to" in options:
        if folder and options["to"] is None:
            raise ValueError("`to` is empty. To ask for null, write {$one_of: [null]}")
        options["to"] = _value(options["to"])
    if "where" in options:
        options["where"] = _value(options["where"])
    arguments = [first, options.pop("pattern")] if "pattern" in options else [first]
    rule: Rule = kind(*arguments[:-1], _tuples(arguments[-1]), **options)
    return rule


def _tuples(pattern: Any) -> Any:
    return tuple(map(_tuples, pattern)) if isinstance(pattern, list) else pattern


def _function(name: Any, folder: Path | None) -> Any:
    file, _, function = str(name).rpartition(":")
    if folder is None or not file.endswith(".py"):
        raise ValueError("`require` names a function, as in checks.py:adds_up, and only in a file")
    try:
        found = runpy.run_path(str(folder / file))
    except (Exception, SystemExit) as error:
        raise ValueError(f"{file} raised {type(error).__name__}: {error}") from None
    if function not in found:
        raise ValueError(f"{file} has no function {function!r}")
    return found[function]


def _value(data: Any) -> Any:
    """A rule's `to`. A mapping whose keys start with `$` is a matcher."""
    if isinstance(data, list):
        return list(map(_value, data))
    if not isinstance(data, dict):
        return data
    if TAG in data:
        return decode(data)
    if not any(str(key).startswith("$") for key in data):
        return {key: _value(item) for key, item in data.items()}
    if data.keys() <= set(BOUNDS):
        return Number(**{key[1:]: bound for key, bound in data.items()})
    match list(data.items()):
        case [("$one_of", list(options))]:
            return OneOf(*map(_value, options))
        case [("$regex", str(pattern))]:
            return _regex(pattern)
        case [("$approx", [int() | float() as value, int() | float() as tolerance])]:
            return Approx(value, tolerance)
        case [("$anything", True)]:
            return Anything()
    raise ValueError(f"{data!r} is not a matcher. They are {list(FILE_MATCHERS)}")


def _regex(pattern: str) -> Regex:
    try:
        return Regex(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def to_data(rules: Iterable[Rule], *, for_people: bool = False) -> list[dict[str, Any]]:
    """Rules as JSON data that `from_data` reads. It raises `NotStorable` if they hold code."""
    items = []
    for rule in rules:
        if not isinstance(rule, PathRule):
            raise NotStorable("A Require holds code, so it cannot be stored in a checkpoint.")
        name = next(name for name, (kind, _) in _KINDS.items() if isinstance(rule, kind))
        pattern = rule.pattern if isinstance(rule.pattern, str) else rule.selector.keys
        item = (
            {name: rule.n, "pattern": pattern} if isinstance(rule, CountRule) else {name: pattern}
        )
        if (ops := list(rule.ops)) != list(OPS):
            item["ops"] = ops if len(ops) > 1 else ops[0]
        if isinstance(rule, ValueRule) and rule.has_condition:
            to = OneOf(None) if rule.to is None else rule.to
            item["to"] = _readable(to) if for_people else encode(to, goal=True)
        if isinstance(rule, Only):
            item["where"] = encode(rule.where, goal=True)
        items.append(item)
    return items


def _readable(to: Any) -> Any:
    if isinstance(to, OneOf):
        return {"$one_of": list(map(_readable, to.options))}
    if isinstance(to, Mapping):
        return {key: _readable(item) for key, item in to.items()}
    return encode(to, goal=True)
