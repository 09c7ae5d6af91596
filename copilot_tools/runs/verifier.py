"""Record where a turn starts, and verify where it ends."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any
from uuid import uuid4

from .._errors import refuse_newer
from .._state import as_dict, last_words
from .._text import plural, shorten, some
from ..agent.layout import was_lost_in_handoff
from ..agent.positions import open_tasks_reported
from ..agent.stopping import TURN_KEY
from ..tasks.context import redactor_for
from ..tasks.records import FINISHED, TaskRecord, digest
from ..tasks.state import LIST_KEYS, UNDER_WAY, has_lists, holds_records, read_queue
from ..tasks.view import Queue, titles
from ..verify.compare import NOTHING_NEEDED, build_report
from ..verify.diff.differ import Differ, Difference
from ..verify.diff.paths import show_path
from ..verify.diff.values import ABSENT, opened
from ..verify.expect.encoding import NotStorable, decode, pack, unpack
from ..verify.expect.sequence import combine
from ..verify.report.redaction import Redactor, reveal
from ..verify.report.result import Report
from ..verify.rules.files import from_data
from ..verify.rules.kinds import Allow, Ask
from ..verify.rules.names import check_against_snapshot
from ..verify.spec import Spec
from ..verify.worlds import as_world
from ..verify.worlds.base import World
from ..verify.worlds.objects import ObjectWorld
from ..verify.worlds.recording import Recording, RecordingWorld, Refusal, Work
from ..verify.worlds.watch import Watch, load_recording, load_watch, save_recording

START_KEY = "verification_start"
START_VERSION = 3
_BOOKKEEPING = {
    "messages": "what was said is not evidence",
    "active_agent": "routing between agents",
    "structured_response": "what the agent says of its work",
    "verification": "this report",
}
_INTERNAL = {START_KEY, UNDER_WAY, "jump_to", "remaining_steps", "is_last_step"}
_INTERNAL |= {TURN_KEY, "messages_are_deltas"}
_QUEUE_KEYS = (*LIST_KEYS, "double_claimed", "resent_tasks")


class RunVerifier:
    """Verifies each turn of a graph against one spec. With no world, it compares graph state."""

    def __init__(self, world: Any, spec: Spec) -> None:
        self.world = None if world is None else as_world(world)
        self.spec = spec
        self.records = isinstance(self.world, RecordingWorld)
        """Whether the world is a journal."""
        if not self.records:
            spec.rules.refuse_ask()
        self.defaults: Mapping[str, Any] = {}
        """What a dataclass or pydantic state holds under keys that nothing has written."""
        self.bookkeeping = dict(_BOOKKEEPING)
        """The keys of the state that are not compared, each with the reason."""

    def record_start(self, state: Any) -> dict[str, Any]:
        """Begin to watch the world, and give what must be stored until the turn ends."""
        values = self._values(state)
        earlier = as_dict(state).get(START_KEY) or {}
        if is_waiting(earlier):
            return self._start_after_waiting(earlier, values)
        queue = queue_in(values)
        redactor = redactor_for(self.spec)
        finished = [task["id"] for task in queue.records if task["status"] in FINISHED]
        start: dict[str, Any] = {
            "version": START_VERSION,
            "finished": [] if has_lists(values) else finished,
            "failures": len(queue.having("failed")),
            "after_unverified": bool(earlier),
        }
        if start["finished"]:
            start["next_order"] = queue.next_order
        if not self.records:
            watch = Watch.begin(self._world_of(values))
            start["watch"] = watch.save(redactor)
            if self.spec.rules:
                check_against_snapshot(self.spec.rules, watch.start)
        if callable(goal := self.spec.goal):
            # Now, not at the end: the function may read the world, which is about to change.
            if (goal := goal(values)) is None:
                raise TypeError("The function for `expected` or `changes` returned None.")
            try:
                start["goal"] = pack(goal, goal=True)
                if redactor:
                    start["goal"] = pack(redactor.hide(unpack(start["goal"])))
            except NotStorable:
                start["input"] = deepcopy(values)
        if isinstance(self.world, RecordingWorld):
            goals = _task_changes(queue, finished) if goal is None else [goal]
            token = uuid4().hex
            recording = self.world._begin(
                f"run-{token[:16]}", token[16:], self.spec, goals, Work("run")
            )
            if before := self.recording(earlier):
                start["unverified_scope"] = before.save()["scope"]
            start |= {"watch": save_recording(recording), "done": len(queue.having("done"))}
        return start

    def start_for_next_turn(self, state: Any, start: Mapping[str, Any]) -> dict[str, Any]:
        """What to store after a turn that waits, so that the next is verified together with it."""
        if callable(self.spec.goal) or "watch" not in start:  # each turn has a goal of its own
            return {}
        if self.records:
            return {**start, "waiting": True}
        watch = Watch.load(self._world_of(self._values(state)), start["watch"])
        saved, left = watch.rest(redactor_for(self.spec))
        done = [task["id"] for task in queue_in(self._values(state)).having("done")]
        return {**start, "waiting": True, "watch": saved, "left": left, "done_before": done}

    def _start_after_waiting(self, start: Mapping[str, Any], values: Any) -> dict[str, Any]:
        refuse_newer("This run's start", start["version"], START_VERSION)
        if "left" not in start:
            return going_on(start)
        world = self._world_of(values)
        watch = Watch.load(world, start["watch"]).rebased(Watch.load(world, start["left"]))
        return going_on(start) | {"watch": watch.save(redactor_for(self.spec))}

    def _world_of(self, values: Mapping[str, Any]) -> World:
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
        if not start and self.spec.expected is None:
            raise ValueError(
                "The start of this run was not recorded. Use with_verification, or extend the "
                "state with VerificationState and run the node's `.start` before the work."
            )
        values = self._values(state)
        queue = queue_in(values)
        known = without_reopened(start or {"finished": [], "failures": 0, "input": values}, queue)
        spec = self.spec_for(known)
        goal = spec.goal
        # On graph state the goal speaks for the queue too. Otherwise it must simply be finished.
        lists_compared = self.world is None and goal is not None
        others = _double_claims(queue, known) + _resent(queue)
        others += [] if lists_compared else _unfinished(queue, known, excused)
        messages = values["messages"] if isinstance(values.get("messages"), list) else []
        if not queue.records and (lost := open_tasks_reported(messages)):
            cause = "lost, because an agent or a graph around it lacks TaskState"
            if was_lost_in_handoff(messages, queue):
                cause = "lost in a handoff; use make_handoff_tool"
            path = ("tasks_to_process", f"<{plural(lost, 'task')}>")
            others.append(Difference("missing", path, "pending", "done", cause))
        world = self._world_of(values)
        if "watch" in known:
            watch = load_watch(world, known["watch"])
        else:  # version 1 stored the bare snapshot
            watch = Watch(world, unpack(known["world"]), version=1) if start else Watch(world, {})
        # A task that is cancelled, or that may fail and has, asks for nothing.
        dropped = [*excused, *queue.having("cancelled")]
        if self.spec.ignoring(("failed_tasks",)):
            dropped += queue.having("failed")
        left_out = [*known["finished"], *(task["id"] for task in dropped)]
        goals = _task_changes(queue, left_out) if goal is None else [goal]
        before, after, doubts, unread, approved = watch.observe(self.spec, goals)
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
            if not has_only_rules and not spec.rules.allow:
                spec = spec.with_rules(_task_allowances(queue, left_out))
        elif "goal" in known and (isinstance(watch, Recording) or watch.has_hidden):
            goal = reveal(goal, after)
        skipped = [] if self.world else [key for key in values if self._reason_to_skip(key)]
        if self.world is None:
            before, after, goal = self._aligned(before, after, goal, lists_compared)
        spec = _with_goal(spec, None if has_only_rules else goal)
        paths = [(key,) for key in (*skipped, *(_QUEUE_KEYS if queue.records else ()))]
        said = last_words(values.get("messages"))
        notes = [doubt.reason for doubt in doubts[:3]]
        if isinstance(watch, Recording):
            notes += _refusal_notes(watch.refusals(spec))
        report = build_report(before, after, spec, said, others, paths, notes, unread, approved)
        warnings = report.warnings
        if not start:
            warnings.append("No start was recorded, so the kinds assume an empty one.")
        elif start["after_unverified"]:
            warnings.append("The turn before this one broke off. What it changed is not covered.")
            if scope := start.get("unverified_scope"):
                warnings.append(f"The journal has that turn's writes as the scope {scope!r}.")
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
            redactor.learn(self.world.snapshot() if self.world else self._values(state))
        return redactor

    def _values(self, state: Any) -> dict[str, Any]:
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
        goal = self._as_world(self._values(goal)) if whole else goal
        states = [before, after, goal]
        if any(map(has_lists, states)) or (after.get("tasks") == [] and "tasks" not in goal):
            for index in range(3 if whole else 2):
                rest = {k: v for k, v in states[index].items() if (k, v) != ("tasks", [])}
                states[index] = dict(Queue([]).lists()) | rest
                if not lists_compared:
                    states[index] = {k: v for k, v in rest.items() if k not in LIST_KEYS}
        return states


def is_waiting(start: Mapping[str, Any] | None) -> bool:
    """Whether this start was kept by a turn that ended on a question, and not by one that broke."""
    return bool(start and start.get("waiting"))


def going_on(start: Mapping[str, Any]) -> dict[str, Any]:
    """The start without what a turn that waited has added to it."""
    return {key: value for key, value in start.items() if key not in ("waiting", "left")}


def queue_in(values: Mapping[str, Any]) -> Queue:
    """The queue, or an empty one where `tasks` is the user's own key for something else."""
    if has_lists(values) or holds_records(values.get("tasks")):
        return read_queue(values)
    return Queue([])


def without_reopened(start: Mapping[str, Any], queue: Queue) -> Mapping[str, Any]:
    """A task that failed in an earlier turn, and was tried again in this one, is this turn's."""
    if "next_order" not in start:
        return start
    reopened = {
        task["id"]
        for task in queue.records
        if task["status"] not in FINISHED or task.get("finished", -1) >= start["next_order"]
    }.intersection(start["finished"])
    finished = [task_id for task_id in start["finished"] if task_id not in reopened]
    return {**start, "finished": finished, "failures": start["failures"] - len(reopened)}


def _with_goal(spec: Spec, goal: Any) -> Spec:
    return replace(spec, **{"changes" if spec.expected is None else "expected": goal})


def _this_turn(queue: Queue, left_out: Sequence[str]) -> list[TaskRecord]:
    """This turn's tasks, in the order in which their changes were made."""
    earlier = {*left_out, *(task["id"] for task in queue.records if "inherited" in task)}
    in_order = [*queue.having("done"), *(t for t in queue.records if t["status"] != "done")]
    return [task for task in in_order if task["id"] not in earlier]


def _task_changes(queue: Queue, left_out: Sequence[str]) -> list[Any]:
    return [decode(task["changes"]) for task in _this_turn(queue, left_out) if "changes" in task]


def _task_allowances(queue: Queue, left_out: Sequence[str]) -> list[Allow]:
    """What the tasks' own rules allow. Their checks have seen to the approvals."""
    stored = {digest(r): r for task in _this_turn(queue, left_out) for r in task.get("rules", ())}
    rules = (rule for rule in from_data(stored.values()) if isinstance(rule, Allow | Ask))
    return [Allow(rule.pattern, ops=rule.ops, to=rule.to) for rule in rules]


def _refusal_notes(refusals: Sequence[Refusal]) -> list[str]:
    """A run that kept to its rules only because it was stopped must not look like a clean one."""
    texts = (r.text for r in refusals if r.kind != "question" or (r.is_last and r is refusals[-1]))
    return [shorten(" ".join(text.split()), 500) for text in dict.fromkeys(texts)][:3]


def failed_since(start: Mapping[str, Any], queue: Queue) -> list[TaskRecord]:
    """The tasks that have failed in the turn with this start. Plain lists give only a count."""
    failed = queue.having("failed")
    if earlier := set(start["finished"]):
        return [task for task in failed if task["id"] not in earlier]
    return failed[max(0, start["failures"]) :]


def _unfinished(
    queue: Queue, start: Mapping[str, Any], excused: Sequence[TaskRecord]
) -> list[Difference]:
    blocked = {task["id"] for task in queue.blocked()}
    left_out = {task["id"] for task in excused}
    groups = {
        "current_task": queue.having("current"),
        "tasks_to_process": queue.having("pending"),
        "failed_tasks": failed_since(start, queue),
    }
    return [
        Difference("missing", (key, task["title"]), "pending", "done", state)
        for key, tasks in groups.items()
        for task in tasks
        if task["id"] not in left_out
        for state in ["blocked" if task["id"] in blocked else task["status"]]
    ]


def _resent(queue: Queue) -> list[Difference]:
    """Tasks that were sent again under the id of a finished one, and so were not run."""
    advice = "not run again, because its id was used; give it a new id"
    return [
        Difference("missing", ("resent_tasks", task["title"]), task["status"], "done", advice)
        for task in queue.records
        if "resent" in task
    ]


def _double_claims(queue: Queue, start: Mapping[str, Any]) -> list[Difference]:
    return [
        Difference("side_effect", ("double_claimed", t["title"]), ABSENT, ABSENT, "claimed twice")
        for t in queue.double_claimed()
        if t["id"] not in start["finished"]
    ]
