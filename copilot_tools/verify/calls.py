"""The calls of effects as changes: a table beside the world's own, with a list for each effect."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from .._effects import EFFECTS
from .._errors import SetupError
from .._text import some
from .diff.differ import Difference
from .diff.paths import Selector, path_text
from .diff.values import ABSENT, details_of, opened, with_details
from .expect.changes import Change
from .expect.matchers import NewRecords
from .report.redaction import reveal
from .rules.judge import Judge, makes
from .rules.kinds import Ask, Only, PathRule, fields_in
from .rules.resemblance import is_misspelling
from .spec import Spec

Calls: TypeAlias = Sequence[tuple[str, Any]]
"""The name and the arguments of each call, in order."""
ANY_ARGUMENT = "*"
"""Among an effect's arguments, this says that it takes others too."""
WHERE_TO_LIST = "List it in `effects=` of task_workers, TaskQueueMiddleware or with_verification."


def expected_calls(goal: Any) -> dict[str, Any]:
    """What an expectation asks of each effect: a list, `NewRecords` or a matcher."""
    asked = goal.get(EFFECTS, {}) if isinstance(goal, Mapping) else {}
    if not isinstance(asked, Mapping):
        raise SetupError(f"{EFFECTS!r} maps the name of each effect to its calls, not {asked!r}.")
    return {name: _as_list(name, calls) for name, calls in asked.items()}


def _as_list(name: str, calls: Any) -> Any:
    if not isinstance(calls, Mapping):
        return calls
    if not all(str(number).isdecimal() for number in calls):
        raise SetupError(f"Give the expected calls of {name!r} as a list, with a dict for each.")
    return [calls[number] for number in sorted(calls, key=int)]


def without_calls(goal: Any) -> Any:
    """The part of an expectation that is about the world."""
    if not isinstance(goal, Mapping) or EFFECTS not in goal:
        return goal
    return with_details({key: goal[key] for key in goal if key != EFFECTS}, details_of(goal))


def as_additions(goal: Any) -> Any:
    """A task's `changes`, in a form whose calls add to those of other tasks."""
    if not (asked := expected_calls(goal)):
        return goal
    added = {
        name: NewRecords(*calls) if isinstance(calls, list) else calls
        for name, calls in asked.items()
    }
    return {**goal, EFFECTS: added}


def table_of(calls: Calls, names: Iterable[str] = ()) -> dict[str, list[Any]]:
    """The arguments of each effect's calls. Each of `names` is in it, even with no call."""
    table: dict[str, list[Any]] = {name: [] for name in names}
    for name, args in calls:
        table.setdefault(name, []).append(args)
    return table


def with_calls(before: Any, after: Any, goals: Sequence[Any], calls: Calls) -> tuple[Any, Any]:
    """The two states of a world, with no call beside the first, and these beside the second."""
    table = table_of(calls, (name for goal in goals for name in expected_calls(goal)))
    if not table:
        return before, after
    return beside(before, table_of([], table)), beside(after, table)


def beside(state: Any, table: Mapping[str, Any]) -> Any:
    """A state, or an expectation, with this under the key for calls."""
    state = opened(state)
    if not isinstance(state, dict):
        raise SetupError(
            "Calls of effects are compared beside the world, which must therefore have keys. Give "
            'a list as `{"items": the_list}`.'
        )
    return with_details({**state, EFFECTS: dict(table)}, details_of(state))


def aligned(spec: Spec, before: Any) -> Spec:
    """The spec with its goal in the form of the states that `with_calls` gave."""
    asked = expected_calls(spec.goal)
    if spec.expected is not None and isinstance(before, dict) and EFFECTS in before:
        return replace(spec, expected=beside(spec.expected, before[EFFECTS] | asked))
    return replace(spec, changes=beside(spec.changes, asked)) if asked else spec


def unwanted_effects(differences: Iterable[Difference]) -> set[str]:
    """The effects with a call that should not have been made."""
    paths = (d.path for d in differences if d.kind == "side_effect")
    return {path[1] for path in paths if path[0:1] == (EFFECTS,) and len(path) > 1}


class Ruling(NamedTuple):
    """What the rules make of one call. Each field is a rule in words."""

    broken: str | None = None
    asked: str | None = None


def judge_call(spec: Spec, calls: Calls, goals: Sequence[Any], *, is_last_check: bool) -> Ruling:
    """Judge the last of `calls`. It needs no `Allow` if one of `goals` expects it.

    With `is_last_check`, the call will have been sent before the spec's own goal is compared.
    """
    name, args = calls[-1]
    table = table_of(calls)
    change = _insert(name, len(table[name]) - 1, args)
    if slip := next(_slips_inside(spec, change), None):
        return Ruling(slip)
    if spec.hides(change.path):
        return Ruling()
    judge = Judge(spec, {EFFECTS: table})
    if forbidding := judge.forbidding(change):
        return Ruling(str(forbidding))
    for limit in (rule for rule in spec.rules.at_most if judge.counted(rule, change)):
        inserts = (_insert(n, *numbered) for n in table for numbered in enumerate(table[n]))
        counted = (judge.counted(limit, each) for each in inserts if not spec.hides(each.path))
        if len({path for paths in counted for path in paths}) > limit.n:
            return Ruling(str(limit))
    if ask := judge.asking(change):
        return Ruling(asked=str(ask))
    if judge.allows(change) or any(_expects(goal, change, spec) for goal in goals):
        return Ruling()
    if is_last_check and spec.goal is not None:
        return Ruling("Only the calls that are expected may be made.")
    return Ruling(spec.rules.not_allowed() if spec.rules.allow else None)


def _slips_inside(spec: Spec, call: Change) -> Iterator[str]:
    """Each guard that nearly names a key inside an argument, which no signature could show."""
    guards = [(f"The redact pattern {s.pattern!r}", s, [s.keys[3:]]) for s in spec.redacted]
    for rule in (*spec.rules.forbid, *spec.rules.only, *spec.rules.at_most, *spec.rules.ask):
        keys = rule.selector.keys[3:]
        fields = _paths_in(rule.to) if isinstance(rule, Ask) else [[]]
        guards.append((f"The rule {rule!r}", rule.selector, [keys + path for path in fields]))
    for label, selector, paths in guards:
        is_of_call = selector.is_for_calls and selector.leads_on(path_text(call.path))
        for path in paths if is_of_call else ():
            for wanted, found in _near_misses(path, call.after):
                yield f"{label} names {wanted!r}, and this call has {found!r} in its place."


def _paths_in(to: Any) -> list[list[Any]]:
    if not isinstance(to, Mapping):
        return [[]]
    return [[key, *path] for key, item in to.items() for path in _paths_in(item)]


def _near_misses(keys: Sequence[Any], value: Any) -> Iterator[tuple[str, str]]:
    if not keys or not isinstance(value, dict | list):
        return
    items = value.items() if isinstance(value, dict) else enumerate(value)
    table = {str(key): item for key, item in items}
    wanted = str(keys[0])
    named = [key for key in table if fnmatchcase(key, wanted)]
    for key in named:
        yield from _near_misses(keys[1:], table[key])
    if not named:
        yield from ((wanted, key) for key in table if is_misspelling(wanted, key))


def _insert(name: str, number: int, args: Any) -> Change:
    return Change((EFFECTS, name, number), "insert", ABSENT, args)


def _expects(goal: Any, change: Change, spec: Spec) -> bool:
    goal = reveal(goal, change.after) if spec.redacted else goal  # a stored one has digests
    return bool(expected_calls(goal)) and makes(as_additions(goal), change, spec)


def refuse_unknown_effects(spec: Spec) -> None:
    """Raise if the spec names an effect that is not listed, or an argument that one lacks."""
    for rule in spec.rules.of_kind(PathRule):
        names_arguments = isinstance(rule, Only) or not rule.selector.keys[3:]
        fields = fields_in(rule) if names_arguments else []
        _refuse_unknown(f"The rule {rule!r}", rule.selector, fields, spec)
    for selector in spec.redacted if spec.effects else ():
        _refuse_unknown(f"The redact pattern {selector.pattern!r}", selector, [], spec)
    for name in expected_calls(spec.goal):
        if name not in spec.effects:
            raise SetupError(
                f"A call of {name!r} is expected, which nothing here holds. {WHERE_TO_LIST}"
            )


def _refuse_unknown(label: str, selector: Selector, fields: list[Any], spec: Spec) -> None:
    if not selector.is_for_calls:
        return
    wanted, *rest = selector.keys[1:] or ["*"]
    names = [name for name in spec.effects if fnmatchcase(name, wanted)]
    if not names:
        raise SetupError(f"{label} names an effect that is not listed here. {WHERE_TO_LIST}")
    if "**" in selector.keys:
        return
    if rest and rest[0] != "*" and not rest[0].isdecimal():
        place = f"{EFFECTS}.{wanted}.*.{rest[0]}"
        raise SetupError(f"{label} can never apply: an argument is named as in {place!r}.")
    known = list(dict.fromkeys(argument for name in names for argument in spec.effects[name]))
    for field in [*rest[1:2], *fields]:
        if ANY_ARGUMENT not in known and not any(fnmatchcase(key, str(field)) for key in known):
            raise SetupError(
                f"{label} can never apply: {field!r} is no argument. They are {some(known, 30)}."
            )
