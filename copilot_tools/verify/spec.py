"""The options of a verification, as one value."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._effects import EFFECTS
from .._errors import SetupError
from .diff.paths import Ignore, Path, Redact, Selector, Unordered, path_text, selectors
from .rules.files import Rules, rule_set
from .rules.kinds import Allow, Only, PathRule, Rule, RuleSet, fields_in


@dataclass(frozen=True)
class Spec:
    """What is expected, and how states are compared and shown.

    Each public function turns its options into a spec with `Spec.of`, and passes on only that.
    """

    expected: Any = None
    changes: Any = None
    ignored: Mapping[Selector, str] = field(default_factory=dict)
    """The paths that are not compared, each with its reason."""
    unordered_lists: Mapping[Selector, str | None] = field(default_factory=dict)
    """The lists that have no order, each with the field that identifies an item, if any."""
    redacted: Sequence[Selector] = ()
    rules: RuleSet = field(default_factory=RuleSet)
    text_keys: bool = False
    """Whether ids and list positions are named as text, as they must be in a JSON file."""
    in_folder: bool = False
    """Whether the patterns are read as paths of files."""
    steps: Sequence[Any] = ()
    """Where `changes` was combined from those of several tasks: each, as it was written."""
    effects: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of the effects that are listed, each with the names of its arguments."""

    @classmethod
    def of(
        cls,
        expected: Any = None,
        changes: Any = None,
        ignore: Ignore | None = None,
        unordered: Unordered | None = None,
        redact: Redact = (),
        rules: Rules = (),
    ) -> "Spec":
        """Check the user's options, and compile their patterns."""
        if expected is not None and changes is not None:
            raise ValueError("Give `expected` (a whole state) or `changes` (to a part), not both.")
        if not isinstance(ignore, Mapping | None):
            raise TypeError('`ignore` maps each path to its reason: {"*.updated_at": "a clock"}.')
        for pattern, reason in (ignore or {}).items():
            if not isinstance(reason, str) or not reason.strip():
                raise ValueError(f"Give a reason for ignoring {pattern!r}.")
        reasons = {Selector(pattern): reason for pattern, reason in (ignore or {}).items()}
        fields = unordered if isinstance(unordered, Mapping) else {}
        keys = {rule: fields.get(rule.pattern) for rule in selectors(unordered or ())}
        return cls(expected, changes, reasons, keys, selectors(redact or ())).with_rules(
            rule_set(rules)
        )

    def with_rules(self, more: Iterable[Rule]) -> "Spec":
        """This spec with more rules."""
        given = [*self.rules, *more]
        if self.in_folder:
            given = [rule.for_folder() if isinstance(rule, PathRule) else rule for rule in given]
        rules = RuleSet(tuple(given))
        for rule in rules.of_kind(PathRule):
            keys = tuple(rule.selector.keys)
            hiding = self.hides(keys[: rule.selector.least_depth])
            if hiding and not isinstance(rule, Allow):
                raise SetupError(
                    f"The rule {rule!r} can never apply, because {hiding.text!r} is ignored. Use "
                    "an Allow in place of that `ignore`."
                )
        for only in rules.about_world().only if self.ignored else ():
            if hiding := self._hides_field_of(only):
                raise SetupError(
                    f"The rule {only!r} would not see a record change hands, because "
                    f"{hiding.text!r} is ignored. Take that out of `ignore`."
                )
        return replace(self, rules=rules)

    def _hides_field_of(self, rule: Only) -> Selector | None:
        keys = rule.selector.keys[: rule.selector.least_depth]
        records = [keys, [*keys, "*"], *([keys[:-1]] if keys[-2:-1] == ["*"] else [])]
        paths = ((*record, name) for record in records for name in fields_in(rule))
        return next(filter(None, map(self.hides, paths)), None)

    def for_folder(self) -> "Spec":
        """This spec where the world is a folder, so that a folder's name covers its contents."""
        ignored = {rule.for_folder: reason for rule, reason in self.ignored.items()}
        redacted = [rule.for_folder for rule in self.redacted]
        return replace(self, ignored=ignored, redacted=redacted, in_folder=True).with_rules(())

    @property
    def goal(self) -> Any:
        """Whichever of `expected` and `changes` was given, or `None`."""
        return self.changes if self.expected is None else self.expected

    @property
    def goals(self) -> list[Any]:
        """The goal in a list, which is empty if there is none."""
        return [] if self.goal is None else [self.goal]

    @property
    def redacted_in_world(self) -> list[Selector]:
        """The patterns of `redact`, apart from those that are there for the calls of effects."""
        return [selector for selector in self.redacted if not self.is_for_calls(selector)]

    def is_for_calls(self, selector: Selector) -> bool:
        """Whether the pattern starts at the calls, or selects an argument of a listed effect."""
        paths = ((EFFECTS, name, 0, key) for name, keys in self.effects.items() for key in keys)
        return selector.is_for_calls or any(map(selector.selects, paths))

    def ignoring(self, path: Path) -> Selector | None:
        """The first ignore pattern that selects `path`."""
        found = (rule for rule in self.ignored if rule.selects(path))
        return next(
            (rule for rule in found if rule.is_for_calls or not _is_of_whole_calls(path)), None
        )

    def hides(self, path: Path) -> Selector | None:
        """The first ignore pattern that selects `path`, or a path above it."""
        if path[:1] == (EFFECTS,):
            above = (self.ignoring(path[:length]) for length in range(1, len(path) + 1))
            return next(filter(None, above), None)
        text = path_text(path)
        return next((rule for rule in self.ignored if rule.covers(text)), None)

    def is_unordered(self, path: Path) -> bool:
        """Whether the list at `path` is compared without its order."""
        return any(rule.selects(path) for rule in self.unordered_lists)

    def key_field(self, path: Path) -> str | None:
        """The field by which the items of the list at `path` are matched."""
        return next(
            (k for rule, k in self.unordered_lists.items() if k and rule.selects(path)), None
        )


def _is_of_whole_calls(path: Path) -> bool:
    """A wildcard that is meant for the world may hide an argument, but must not hide a call."""
    return len(path) <= 3 and path[:1] == (EFFECTS,)
