"""The rules of one task: those in its record, and those that are a function of it."""

import inspect
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

from .._errors import SetupError
from ..tasks.records import TASK_FIELDS, TaskRecord, copy_of, without
from ..verify.rules.files import Rules, from_data, rule_set
from ..verify.rules.kinds import Rule, RuleSet

TaskRules: TypeAlias = Rules | Callable[[TaskRecord], Rules]
_MOST_REMEMBERED = 4096


def own_rules(task: TaskRecord) -> tuple[Rule, ...]:
    """Those that `Task(rules=…)` was given."""
    return _read(json.dumps(task["rules"]))


@lru_cache(maxsize=128)
def _read(stored: str) -> tuple[Rule, ...]:
    """An attempt asks many times, and each rule has patterns to compile."""
    return tuple(from_data(json.loads(stored)))


class RulesOfTask:
    """Calls the user's function once for an attempt, so that its rules cannot shift under it."""

    def __init__(self, function: Callable[[TaskRecord], Rules]) -> None:
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"`rules` takes a plain function, not the async {function!r}.")
        self._function = function
        self._slot_for = lru_cache(_MOST_REMEMBERED)(lambda attempt: list[RuleSet]())

    def __call__(self, task: TaskRecord) -> RuleSet:
        if "idempotency_key" not in task:
            return self._ask(task)
        names = (*TASK_FIELDS, "idempotency_key", "attempts", "retries")
        slot = self._slot_for(json.dumps([task.get(name) for name in names]))
        if not slot:
            slot.append(self._ask(task))
        return slot[0]

    def _ask(self, task: TaskRecord) -> RuleSet:
        try:
            given: Any = self._function(copy_of(without(task, "held")))
            if given is None:
                raise TypeError("It must return a list of rules, and returned None.")
            return rule_set(given)
        except Exception as error:
            raise SetupError(
                f"`rules` failed for the task {task['title']!r}. {type(error).__name__}: {error}"
            ) from error


def split_rules(rules: TaskRules) -> tuple[Rules, RulesOfTask | None]:
    """The argument `rules` as those that all tasks share, and the function for each task."""
    return ((), RulesOfTask(rules)) if callable(rules) else (rules, None)
