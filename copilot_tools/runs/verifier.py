"""Verify where a turn ends, against its start."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._errors import SetupError, refuse_newer
from .._state import as_dict, last_words
from .._text import plural, shorten, some
from ..agent.layout import was_lost_in_handoff
from ..agent.positions import open_tasks_reported
from ..agent.stopping import TURN_KEY
from ..attempts.effects.calls import opened_calls
from ..attempts.effects.declaration import by_name, with_effects
from ..tasks.context import redactor_for
from ..tasks.goals import allowances_of, changes_and_calls_of, changes_of
from ..tasks.records import TaskRecord
from ..tasks.state import LIST_KEYS, START_KEY, UNDER_WAY, has_lists, holds_records, read_queue
from ..tasks.view import Queue, titles
from ..verify.calls import aligned, with_calls
from ..verify.compare import NOTHING_NEEDED, build_report
from ..verify.diff.details import MODES, SCHEMA
from ..verify.diff.differ import Differ, Difference, unverified
from ..verify.diff.paths import show_path
from ..verify.diff.values import ABSENT, details_of, opened
from ..verify.expect.encoding import unpack
from ..verify.expect.sequence import combine
from ..verify.preflight import Preflight
from ..verify.report.redaction import Redactor, reveal
from ..verify.report.result import Report
from ..verify.rules.safeguards import rule_guards
from ..verify.spec import Spec
from ..verify.worlds import as_world
from ..verify.worlds.base import World
from ..verify.worlds.objects import ObjectWorld
from ..verify.worlds.recording import Recording, RecordingWorld, Refusal
from ..verify.worlds.watch import Watch, load_recording, load_watch
from .turn_tasks import (
    double_claims,
    failed_since,
    queue_in,
    resent,
    this_turn,
    unfinished,
    without_reopened,
)

START_VERSION = 3
_BOOKKEEPING = {
    "messages": "what was said is not evidence",
    "active_agent": "routing between agents",
    "structured_response": "what the agent says of its work",
    "verification": "this report",
}
_INTERNAL = {START_KEY, UNDER_WAY, "jump_to", "remaining_steps", "is_last_step"}
_INTERNAL |= {TURN_KEY, "messages_are_deltas"}
_NO_START = (
    "The start of this run was not recorded. Use with_verification, or extend the state with "
    "VerificationState and run the node's `.start` before the work."
)
QUEUE_KEYS = (*LIST_KEYS, "double_claimed", "resent_tasks")


class RunVerifier:
    """Verifies each turn of a graph against one spec. With no world, it compares graph state."""

    def __init__(
        self, world: Any, spec: Spec, effects: Iterable[Any] = (), *, is_trial: bool = False
    ) -> None:
        """A trial holds the calls of every effect, and sends none."""
        self.world = None if world is None else as_world(world)
        self.effects = by_name(effects)
        self.is_trial = is_trial
        self.holds_calls = is_trial or bool(self.effects)
        spec = spec if is_trial else with_effects(spec, self.effects)
        self.spec = spec if self.world is None else self.world._adapt(spec)
        self.preflight = Preflight()
        self.records = isinstance(self.world, RecordingWorld)
        """Whether the world is a journal."""
        if not self.records:
            spec.rules.refuse_ask()
        self.defaults: Mapping[str, Any] = {}
        """What a dataclass or pydantic state holds under keys that nothing has written."""
        self.bookkeeping = dict(_BOOKKEEPING)
        """The keys of the state that are not compared, each with the reason."""

    def refuse_rules_outside(self, keys: Collection[str] | None) -> None:
        """On graph state: raise for a guard on a key that is never compared, or not in `keys`."""
        for guard in rule_guards(self.spec) if self.world is None else ():
            key = guard.selector.keys[0]
            is_known = keys is None or "*" in key or key in (*keys, *LIST_KEYS)
            if reason := self.bookkeeping.get(key):
                raise SetupError(f"{guard.label} can never apply: {key!r} is left out ({reason}).")
            if not is_known:
                raise SetupError(f"{guard.label} can never apply: the state has no key {key!r}.")

    def watch_of(self, start: Mapping[str, Any], values: Any) -> Watch | Recording:
        world = self.world_of(values)
        if "watch" in start:
            return load_watch(world, start["watch"])
        return Watch(world, unpack(start["world"]), version=1)  # it stored the bare snapshot

    def world_of(self, values: Mapping[str, Any]) -> World:
        return self.world or ObjectWorld(self._as_world(values))

    def recording(self, start: Mapping[str, Any] | None) -> Recording | None:
        """The recording of the turn that began with `start`, if the world is a journal."""
        return load_recording(self.world, (start or {}).get("watch", ""))

    def spec_for(self, start: Mapping[str, Any]) -> Spec:
        """The spec with the goal of the turn that began with `start`, where that is a function."""
        goal = unpack(start["goal"]) if "goal" in start else self.spec.goal
        return _with_goal(self.spec, goal(start["input"]) if callable(goal) else goal)

    def report(
        self, state: Any, start: Mapping[str, Any] | None, excused: Sequence[TaskRecord] = ()
    ) -> Report:
        """Verify the turn that began with `start` and left `state`.

        The `excused` tasks need not be done, and their changes are not expected.
        """
        refuse_newer("This run's start", start["version"] if start else 0, START_VERSION)
        if not start and (self.spec.expected is None or self.spec.rules):
            raise ValueError(_NO_START)
        values = self.values(state)
        queue = queue_in(values)
        known = without_reopened(start or {"finished": [], "failures": 0, "input": values}, queue)
        spec = self.spec_for(known)
        goal = spec.goal
        # On graph state the goal speaks for the queue too. Otherwise it must simply be finished.
        lists_compared = self.world is None and goal is not None
        others = double_claims(queue, known) + resent(queue)
        if not lists_compared:
            others += unfinished(queue, known, excused)
        messages = values["messages"] if isinstance(values.get("messages"), list) else []
        if not queue.records and (lost := open_tasks_reported(messages)):
            cause = "lost, because an agent or a graph around it lacks TaskState"
            if was_lost_in_handoff(messages, queue):
                cause = "lost in a handoff; use make_handoff_tool"
            path = ("tasks_to_process", f"<{plural(lost, 'task')}>")
            others.append(Difference("missing", path, "pending", "done", cause))
        if known.get("after_unverified"):
            changed = known.get("unverified", "what it changed")
            others.append(unverified(f"The turn before this one broke off, and left {changed}."))
        watch = self.watch_of(known, values) if start else Watch(self.world_of(values), {})
        # A task that is cancelled, or that may fail and has, asks for nothing.
        dropped = [*excused, *queue.having("cancelled")]
        if self.spec.ignoring(("failed_tasks",)):
            dropped += queue.having("failed")
        left_out = [*known["finished"], *(task["id"] for task in dropped)]
        tasks = this_turn(queue, left_out)
        of_tasks = changes_and_calls_of if self.holds_calls else changes_of
        goals = of_tasks(tasks) if goal is None else [goal]
        before, after, doubts, unread, approved = watch.observe(self.spec, goals)
        if not start and details_of(after).keys() & {MODES, SCHEMA}:  # these must stay as they were
            raise ValueError(_NO_START)
        before, after = with_calls(before, after, goals, opened_calls(known.get("calls", ())))
        others += [
            Difference(
                "missing",
                ("<journal>", show_path(d.path)),
                ABSENT,
                "a write by this run",
                "none that the journal can vouch for",
            )
            for d in doubts
        ]
        has_only_rules = bool(spec.rules) and not goals
        if goal is None:
            goal = combine(goals, before, after, Differ(self.spec))
            spec = replace(spec, steps=goals)
            if not has_only_rules and not spec.rules.allow:
                spec = spec.with_rules(allowances_of(tasks))
        elif "goal" in known and (isinstance(watch, Recording) or watch.has_hidden):
            goal = reveal(goal, after)
        skipped = [] if self.world else [key for key in values if self._reason_to_skip(key)]
        if self.world is None:
            before, after, goal = self._aligned(before, after, goal, lists_compared)
        spec = aligned(_with_goal(spec, None if has_only_rules else goal), before)
        paths = [(key,) for key in (*skipped, *(QUEUE_KEYS if queue.records else ()))]
        said = last_words(values.get("messages"))
        notes = [doubt.reason for doubt in doubts[:3]]
        if isinstance(watch, Recording):
            refusals = watch.refusals(spec)
            notes += _refusal_notes(refusals)
            if refusals and refusals[-1].kind == "question" and refusals[-1].is_last:
                others.append(unverified(refusals[-1].text))
        report = build_report(before, after, spec, said, others, paths, notes, unread, approved)
        if report.passed and lists_compared and not any(key in goal for key in LIST_KEYS):
            # The lists are as they were, so the tasks have not been worked.
            others += unfinished(queue, known, excused)
            if others:
                report = build_report(before, after, spec, said, others, paths)
        warnings = report.warnings
        if not start:
            warnings.append("No start was recorded, so the kinds assume an empty one.")
        elif start.get("covers_earlier"):
            warnings.append("The turn before this one broke off, so this report covers both.")
        failed = queue.having("failed")
        if report.passed and (earlier := failed[: len(failed) - len(failed_since(known, queue))]):
            warnings.append(
                f"These failed before this turn, and remain so: {some(titles(earlier))}."
            )
        cancelled = [t for t in queue.having("cancelled") if t["id"] not in known["finished"]]
        if report.passed and cancelled:
            warnings.append(f"These were cancelled, and not done: {some(titles(cancelled))}.")
        if lists_compared and report.passed and (queue.current or queue.having("pending")):
            warnings.append("Tasks are still open, which this expectation allows.")
        if len(queue.records) > len(known["finished"]) and not lists_compared and not any(goals):
            warnings = [w for w in warnings if w != NOTHING_NEEDED]  # it had to finish the tasks
        by_default: list[dict[str, Any]] = [
            {"pattern": key, "reason": self._reason_to_skip(key), "count": None, "paths": []}
            for key in skipped
            if not self.spec.ignoring((key,))
        ]
        return replace(report, ignored=report.ignored + by_default, warnings=warnings)

    def redactor(self, state: Any) -> Redactor:
        """What hides this run's redacted values in the checks of the tasks inside it."""
        redactor = redactor_for(self.spec)
        if self.spec.redacted and not self.records:
            redactor.learn(self.world._read(self.spec, []) if self.world else self.values(state))
        return redactor

    def values(self, state: Any) -> dict[str, Any]:
        """The state with its defaults, and without our own keys."""
        values = {**self.defaults, **as_dict(state)}
        return {key: value for key, value in values.items() if key not in _INTERNAL}

    def _reason_to_skip(self, key: str) -> str | None:
        if rule := self.spec.ignoring((key,)):
            return self.spec.ignored[rule]
        return self.bookkeeping.get(key)

    def _as_world(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Graph state without its bookkeeping, and with the queue as lists of titles."""
        view = {key: value for key, value in values.items() if not self._reason_to_skip(key)}
        if not has_lists(values):
            if not values.get("tasks") or not holds_records(values["tasks"]):
                return view
            view.pop("tasks", None)
        return view | dict(read_queue(values).lists())

    def _aligned(self, before: Any, after: Any, goal: Any, lists_compared: bool) -> list[Any]:
        """The three states with the queue in one form, since an unset list is an empty one."""
        goal = opened(goal)
        if not isinstance(goal, dict):
            raise TypeError(f"On graph state the expectation must be a mapping, not {goal!r}.")
        whole = self.spec.expected is not None
        goal = self._as_world(self.values(goal)) if whole else goal
        states = [before, after, goal]
        if any(map(has_lists, states)) or (after.get("tasks") == [] and "tasks" not in goal):
            for index in range(3 if whole else 2):
                rest = {k: v for k, v in states[index].items() if (k, v) != ("tasks", [])}
                states[index] = dict(Queue([]).lists()) | rest
                if not lists_compared:
                    states[index] = {k: v for k, v in rest.items() if k not in LIST_KEYS}
        return states


def _with_goal(spec: Spec, goal: Any) -> Spec:
    return replace(spec, **{"changes" if spec.expected is None else "expected": goal})


def _refusal_notes(refusals: Sequence[Refusal]) -> list[str]:
    """A run that kept to its rules only because it was stopped must not look like a clean one."""
    texts = (refusal.text for refusal in refusals if refusal.kind != "question")
    return [shorten(" ".join(text.split()), 500) for text in dict.fromkeys(texts)][:3]
