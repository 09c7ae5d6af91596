"""Rules: limits on what may change, for when the exact change is not known."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from langchain_core.tools import BaseTool

from ..._effects import EFFECTS
from ..._errors import SetupError
from ..._text import plural, shorten
from ..diff.paths import Path, PathPattern, Selector, as_pattern, path_text
from ..diff.values import ABSENT
from ..expect.matchers import Anything, Matcher, NewRecords, OneOf

Subject: TypeAlias = PathPattern | Callable[..., Any] | BaseTool
"""What a rule is about: some paths, or the calls of an effect."""

OPS = ("insert", "update", "delete")
ANY_VALUE = Anything()
BOUNDS = ("$above", "$at_least", "$below", "$at_most")
FILE_MATCHERS = ("$one_of", "$regex", "$approx", "$anything", *BOUNDS)


class Rule:
    """The base of all rules. `str(rule)` says it in words, and `repr(rule)` as code."""


class PathRule(Rule):
    """A rule about some kinds of change at and below the paths that a pattern selects."""

    pattern: Any
    ops: Iterable[str]
    selector: Selector

    def __post_init__(self) -> None:
        given = [self.ops] if isinstance(self.ops, str) else list(self.ops or ())
        if not given or not all(op in OPS for op in given):
            raise ValueError(f"`ops` holds one or more of {list(OPS)}, not {self.ops!r}.")
        object.__setattr__(self, "ops", tuple(op for op in OPS if op in given))
        object.__setattr__(self, "pattern", as_pattern(self.pattern))
        object.__setattr__(self, "selector", Selector(self.pattern, has_globs=True))
        if self.selector.is_for_calls and "insert" not in given:
            raise ValueError(f"{self!r} can never apply, because a call is an insert.")

    @property
    def effect(self) -> str | None:
        """The name of the effect, if the rule is about all of its calls."""
        keys = self.selector.keys
        is_whole = self.selector.is_for_calls and keys[2:] == ["*"] and "*" not in keys[1]
        return keys[1] if is_whole else None

    def passes_over(self, path: Path) -> bool:
        """Whether `path` is of a call, and this rule has only a wildcard where it would be named.

        Such a pattern was written for records. It must not allow a call, or count one as the work.
        """
        if path[:1] != (EFFECTS,) or self.selector.is_for_calls or self.selector.keys == ["**"]:
            return False
        return isinstance(self, Allow | AtLeast | Only)

    def for_folder(self) -> "PathRule":
        """This rule as it is read where the world is a folder."""
        if isinstance(self, Only) and not self.selector.is_for_calls:
            raise SetupError(f"{self!r} is about records, and a folder has none. Use `Forbid`.")
        rule = copy.copy(self)
        object.__setattr__(rule, "selector", self.selector.for_folder)
        return rule

    def action(self) -> str:
        """Such as "insert or update refunds.*"."""
        if self.effect:
            return f"call {self.effect}"
        return f"{'change' if self.ops == OPS else ' or '.join(self.ops)} {self.selector.text}"

    def __repr__(self) -> str:
        arguments = [repr(self.n)] if isinstance(self, CountRule) else []
        arguments.append(self.effect or repr(self.pattern))
        if (ops := list(self.ops)) != list(OPS):
            arguments.append(f"ops={ops if len(ops) > 1 else ops[0]!r}")
        if isinstance(self, ValueRule) and self.has_condition:
            arguments.append(f"to={self.to!r}")
        if isinstance(self, Only):
            arguments.append(f"where={self.where!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"


class ValueRule(PathRule):
    """A rule that may also look at the new value."""

    to: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.to, NewRecords) or inspect.isroutine(self.to):
            raise TypeError(
                "`to` is a value, a mapping of fields or a matcher. Wrap a function in `Where`."
            )
        _refuse_file_matchers(self.to)
        if self.ops == ("delete",) and self.has_condition and self.to is not ABSENT:
            raise ValueError(
                f"{self!r} can never apply, because a delete leaves no value for `to`. Leave `to` "
                "out, and limit the records with Only(pattern, where=…)."
            )

    @property
    def has_condition(self) -> bool:
        return not isinstance(self.to, Anything)

    def action(self) -> str:
        if not self.has_condition:
            return super().action()
        return f"{super().action()} {'with' if self.effect else 'to'} {shorten(repr(self.to), 200)}"


def _refuse_file_matchers(condition: Any) -> None:
    for key, value in condition.items() if isinstance(condition, Mapping) else ():
        if key in FILE_MATCHERS:
            raise ValueError(f"{key!r} is for rules in a file. Here, use a matcher such as Number.")
        _refuse_file_matchers(value)


def options_of(condition: Any) -> Sequence[Any]:
    """The alternatives in a `to` or a `where`."""
    return condition.options if isinstance(condition, OneOf) else [condition]


class CountRule(PathRule):
    """A rule about how many paths change."""

    n: int

    def __post_init__(self) -> None:
        if type(self.n) is not int or self.n < 0:
            name = type(self).__name__
            raise ValueError(f"{name} takes a count first, then a pattern. It got {self.n!r}.")
        super().__post_init__()
        is_void = self.n > (not isinstance(self, AtMost))
        if is_void and "*" not in self.selector.text:
            raise ValueError(
                f"{self!r} counts one path only. To count what is inside it, end the pattern "
                "with '.*', or in a folder with '/*'."
            )


@dataclass(frozen=True, repr=False)
class Allow(ValueRule):
    """Allows some changes. Once there is an `Allow`, every other change breaks the rules.

    Args:
        pattern: A path pattern, as in `ignore`. It covers everything below the paths it selects.
            An `effect` stands for its calls, whose fields are their arguments.
        ops: Any of `insert`, `update` and `delete`. By default, all three.
        to: A value or a matcher for the new value. A mapping checks only the fields that it
            names, in the record as the change leaves it.

    >>> from copilot_tools import verify_state
    >>> rules = [Allow("*.status", to="refunded")]
    >>> start, final = {"A17": {"status": "paid"}}, {"A17": {"status": "refunded"}}
    >>> verify_state(start=start, final=final, rules=rules).passed
    True
    """

    pattern: Subject
    _: KW_ONLY
    ops: Iterable[str] = OPS
    to: Any = ANY_VALUE

    def __str__(self) -> str:
        return f"It is allowed to {self.action()}."


@dataclass(frozen=True, repr=False)
class Forbid(PathRule):
    """Forbids some changes, even if `Allow`, `Ask` or `changes` covers them.

    Args:
        pattern, ops: As in `Allow`. To insert or delete a record is also to insert or delete each
            of its fields, so give `ops="update"` to forbid only the editing of a field.

    >>> print(Forbid("orders", ops="delete"))
    It is forbidden to delete orders.
    """

    pattern: Subject
    _: KW_ONLY
    ops: Iterable[str] = OPS

    def __str__(self) -> str:
        return f"It is forbidden to {self.action()}."


@dataclass(frozen=True, repr=False)
class Only(PathRule):
    """Keeps changes to some records, such as one customer's. It allows nothing by itself.

    Each change under the pattern must be in a record that matches `where`, both before and after.
    No `Allow`, `Ask` or `changes` lifts that.

    Args:
        pattern: As in `Allow`. It selects the records, their table, or some of their fields.
        where: The fields that such a record has, each with a value or a matcher. It may also be a
            matcher for the whole record, such as a `OneOf` of such mappings.

    >>> print(Only("orders.*", where={"customer": 7}))
    It is allowed to change orders.* only where {'customer': 7}.
    """

    pattern: Subject
    _: KW_ONLY
    where: Any
    ops: Iterable[str] = field(default=OPS, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in options_of(self.where):
            is_condition = isinstance(option, Mapping | Matcher) and option
            if not is_condition or isinstance(option, Anything):
                raise ValueError(
                    "`where` names one or more fields, as in {'customer': 7}, or is a matcher such "
                    f"as `Where`. It got {self.where!r}."
                )
            _refuse_file_matchers(option)

    def __str__(self) -> str:
        return f"It is allowed to {self.action()} only where {shorten(repr(self.where), 200)}."


@dataclass(frozen=True, repr=False)
class AtMost(CountRule):
    """Limits how many paths change. It allows nothing by itself.

    Args:
        n: The limit. It counts the distinct paths of the pattern's length under which something
            changed, so `AtMost(1, "orders.*")` is one order, in any number of its fields.
        pattern, ops: As in `Allow`.

    >>> print(AtMost(1, "refunds.*", ops="insert"))
    The limit is to insert at most 1 of refunds.*.
    """

    n: int
    pattern: Subject
    _: KW_ONLY
    ops: Iterable[str] = OPS

    def __str__(self) -> str:
        return f"The limit is to {_counting(self, 'at most')}."


@dataclass(frozen=True, repr=False)
class AtLeast(CountRule):
    """Asks for some paths to change. It is judged at the end, and allows nothing by itself.

    Args:
        n, pattern, ops: As in `AtMost`.

    >>> print(AtLeast(1, "refunds.*", ops="insert"))
    It is required to insert at least 1 of refunds.*.
    """

    n: int
    pattern: Subject
    _: KW_ONLY
    ops: Iterable[str] = OPS

    def __str__(self) -> str:
        return f"It is required to {_counting(self, 'at least')}."


def _counting(rule: CountRule, bound: str) -> str:
    if rule.effect:
        return f"{rule.action()} {bound} {plural(rule.n, 'time')}"
    text = rule.selector.text
    return f"{rule.action().removesuffix(text)}{bound} {rule.n} of {text}"


@dataclass(frozen=True)
class Require(Rule):
    """A condition of your own on all of the changes, such as a sum. It is judged at the end.

    Args:
        function: Gets the list of `Change`s, and returns true if they are acceptable. If it
            raises, or returns text, the rule is broken.
        reason: The rule in words, for the report.

    >>> from copilot_tools import verify_state
    >>> balanced = Require(lambda changes: sum(c.after - c.before for c in changes) == 0, "Sum: 0.")
    >>> verify_state(start={"a": 5, "b": 0}, final={"a": 3, "b": 2}, rules=[balanced]).passed
    True
    """

    function: Callable[[list[Any]], object]
    reason: str

    def __post_init__(self) -> None:
        if not callable(self.function) or inspect.iscoroutinefunction(self.function):
            raise TypeError(f"Require takes a plain function first, not {self.function!r}.")
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise ValueError("Give Require a reason, which says the rule in words.")

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True, repr=False)
class Ask(ValueRule):
    """Allows a change once a person has approved exactly that change.

    For rows it needs a `Journal`: the transaction is rolled back and the graph pauses. For an
    effect, it pauses once the work has passed its checks. It wins over `Allow` and `changes`.

    Args:
        pattern, ops, to: As in `Allow`. If a matcher in `to` raises, the person is asked.

    >>> from copilot_tools.verify import Number
    >>> print(Ask("refunds.*", to={"amount": Number(above=500)}))
    It needs approval to change refunds.* to {'amount': Number(above=500)}.
    """

    pattern: Subject
    _: KW_ONLY
    ops: Iterable[str] = OPS
    to: Any = ANY_VALUE

    def __str__(self) -> str:
        return f"It needs approval to {self.action()}."


def fields_in(rule: PathRule) -> list[Any]:
    """The fields that the rule's `to` or `where` names."""
    if not isinstance(rule, Only | ValueRule):
        return []
    options = options_of(rule.where if isinstance(rule, Only) else rule.to)
    return [name for option in options if isinstance(option, Mapping) for name in option]


def is_about_calls(rule: Rule) -> bool:
    return isinstance(rule, PathRule) and rule.selector.is_for_calls


R = TypeVar("R", bound=Rule)


@dataclass
class RuleSet:
    """Rules, sorted by kind. It is false if there are none."""

    rules: tuple[Rule, ...] = ()
    allow: list[Allow] = field(init=False)
    forbid: list[Forbid] = field(init=False)
    only: list[Only] = field(init=False)
    at_most: list[AtMost] = field(init=False)
    ask: list[Ask] = field(init=False)

    def __post_init__(self) -> None:
        for rule in self.rules:
            if not isinstance(rule, Allow | Forbid | Only | AtMost | AtLeast | Require | Ask):
                raise TypeError(
                    "A rule is an Allow, Forbid, Only, AtMost, AtLeast, Require or Ask, not "
                    f"{rule!r}."
                )
        self.allow = self.of_kind(Allow)
        self.forbid = self.of_kind(Forbid)
        self.only = self.of_kind(Only)
        self.at_most = self.of_kind(AtMost)
        self.ask = self.of_kind(Ask)

    def of_kind(self, kind: type[R]) -> list[R]:
        return [rule for rule in self.rules if isinstance(rule, kind)]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __bool__(self) -> bool:
        return bool(self.rules)

    @cached_property
    def _allow_by_path(self) -> dict[str | None, list[Allow]]:
        """Those that name one path, so that a rule for each of many rows stays quick."""
        found: dict[str | None, list[Allow]] = {}
        for rule in self.allow:
            dotted = ".".join(rule.selector.keys)
            is_one_path = "*" not in dotted and not rule.selector.in_folder
            found.setdefault(dotted if is_one_path else None, []).append(rule)
        return found

    def allowing(self, path: Path) -> Iterator[Allow]:
        """Each `Allow` whose pattern covers `path`."""
        text = path_text(path)
        index = self._allow_by_path
        yield from (rule for rule in index.get(None, ()) if rule.selector.covers(text))
        keys = text.split("\0")[1:]
        for length in range(1, len(keys) + 1):
            for rule in index.get(".".join(keys[:length]), ()):
                if isinstance(rule.pattern, str) or rule.selector.keys == keys[:length]:
                    yield rule

    def before_commit(self) -> "RuleSet":
        """Those that a journal judges before each commit."""
        return RuleSet((*self.allow, *self.forbid, *self.only, *self.at_most, *self.ask))

    def about_world(self) -> "RuleSet":
        """All but those that speak only of the calls of effects."""
        kept = tuple(rule for rule in self.rules if not is_about_calls(rule))
        return self if len(kept) == len(self.rules) else RuleSet(kept)

    def refuse_ask(self) -> None:
        """Raise if there is an `Ask` for the world, where that is not a journal."""
        if self.ask and (asks := self.about_world().ask):
            raise SetupError(
                f"{asks[0]!r} needs world=Journal(engine). No other world can hold a change "
                "back until it is approved."
            )

    def not_allowed(self) -> str:
        """In words, the rule that a change breaks if no `Allow` covers it."""
        actions = [rule.action() for rule in self.allow]
        more = [f"what {len(actions) - 8} more rules allow"] * (len(actions) > 8)
        return f"It is allowed only to: {'; '.join([*actions[:8], *more])}."
