"""Record where a turn starts: anew, or from a turn that waits or that broke off.

What others change while a turn waits is left out of the next, unless the turn had changed the same
value. After a crash or a pause, the next report covers both turns and all that came between. A turn
whose report was raised, or shown in a pause, has been verified, so the next one starts anew.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, TypeAlias
from uuid import uuid4

from .._errors import SetupError, refuse_newer
from .._text import some
from ..attempts.effects.calls import after_waiting
from ..tasks.context import redactor_for
from ..tasks.goals import changes_of
from ..tasks.records import FINISHED
from ..tasks.state import has_lists
from ..verify.calls import refuse_unknown_effects
from ..verify.diff.differ import Differ
from ..verify.diff.paths import show_path
from ..verify.expect.encoding import NotStorable, pack, unpack
from ..verify.preflight import refuse_ignored_changes
from ..verify.rules.broken import changes_between
from ..verify.spec import Spec
from ..verify.worlds.recording import Recording, RecordingWorld, Work
from ..verify.worlds.watch import Watch, is_recording, save_recording
from .turn_tasks import queue_in, this_turn
from .verifier import START_VERSION, RunVerifier

Start: TypeAlias = Mapping[str, Any]
_ABOUT_QUEUE = ("finished", "failures", "next_order", "done")


def record_start(
    verifier: RunVerifier, state: Any, earlier: Start, given: Collection[str] = ()
) -> dict[str, Any]:
    """Begin to watch the world, and give what must be stored until the turn ends.

    `earlier` is the start of the turn before, if that waits or broke off. `given` are the keys of
    the state that this turn's input has set.
    """
    values = verifier.values(state)
    refuse_newer("This run's start", earlier.get("version", 0), START_VERSION)
    own = {"id": uuid4().hex}
    if is_waiting(earlier):
        return _next_turn(verifier, earlier, values) | own
    goal, stored_goal = _goal_of_turn(verifier.spec, values)
    if not verifier.is_trial:
        refuse_unknown_effects(Spec(changes=goal, effects=verifier.spec.effects))
    changed = _changed_since(verifier, earlier, values, given) if earlier else ""
    has_same_goal = "input" not in stored_goal and stored_goal.get("goal") == earlier.get("goal")
    if changed and has_same_goal and verifier.records == is_recording(earlier.get("watch", "")):
        return _after_break(verifier, earlier, values, given) | own
    start = {"version": START_VERSION, **own, **stored_goal, **_about_queue(values, earlier)}
    if changed or earlier.get("after_unverified"):
        start["after_unverified"] = True
        start["unverified"] = changed or earlier.get("unverified", "what it changed")
    if changed and verifier.records and is_recording(earlier.get("watch", "")):
        start["broken"] = {"watch": earlier["watch"]}  # to be kept or undone with this turn
    goals = _task_goals(start, values) if goal is None else [goal]
    return start | _begin_watch(verifier, values, goals)


def is_waiting(start: Start | None) -> bool:
    """Whether this start was kept by a turn that ended on a question, and not by one that broke."""
    return bool(start and start.get("waiting"))


def going_on(start: Start) -> dict[str, Any]:
    """The start without what a turn that waited has added to it."""
    return {key: value for key, value in start.items() if key not in ("waiting", "left")}


def start_for_next_turn(verifier: RunVerifier, state: Any, start: Start) -> dict[str, Any]:
    """What to store after a turn that waits, so that the next is verified together with it."""
    spec = verifier.spec
    if callable(spec.goal) or "watch" not in start:  # each turn has a goal of its own
        return {}
    if "calls" in start:
        start = {**start, "calls": after_waiting(start["calls"])}
    if verifier.records:
        return {**start, "waiting": True}
    values = verifier.values(state)
    watch = Watch.load(verifier.world_of(values), start["watch"])
    saved, left = watch.rest(spec, spec.goals or _task_goals(start, values), redactor_for(spec))
    done = [task["id"] for task in queue_in(values).having("done")]
    return {**start, "waiting": True, "watch": saved, "left": left, "done_before": done}


def _goal_of_turn(spec: Spec, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The turn's goal, if it has one, and what its start must hold of that."""
    goal = spec.goal
    stored: dict[str, Any] = {}
    if callable(goal):
        # Now, not at the end: the function may read the world, which is about to change.
        if (goal := goal(values)) is None:
            raise TypeError("The function for `expected` or `changes` returned None.")
        try:
            stored["goal"] = pack(goal, goal=True)
            if redactor := redactor_for(spec):
                stored["goal"] = pack(redactor.hide(unpack(stored["goal"])))
        except NotStorable:
            stored["input"] = deepcopy(values)
    if spec.expected is None:
        refuse_ignored_changes(spec, [goal])
    return goal, stored


def _task_goals(start: Start, values: Any) -> list[Any]:
    return changes_of(this_turn(queue_in(values), start["finished"]))


def _about_queue(values: Any, broken: Start) -> dict[str, Any]:
    """Which tasks are not this turn's. Those that ended in a turn which broke off are."""
    queue = queue_in(values)
    finished = [task["id"] for task in queue.records if task["status"] in FINISHED]
    facts: dict[str, Any] = {
        "finished": [] if has_lists(values) else finished,
        "failures": len(queue.having("failed")),
        "done": len(queue.having("done")),
    }
    if broken:
        return facts | {key: broken[key] for key in _ABOUT_QUEUE if key in broken}
    return facts | ({"next_order": queue.next_order} if facts["finished"] else {})


def _begin_watch(verifier: RunVerifier, values: Any, goals: list[Any]) -> dict[str, Any]:
    world = verifier.world
    spec = verifier.spec
    if isinstance(world, RecordingWorld):
        token = uuid4().hex
        recording = world._begin(f"run-{token[:16]}", token[16:], spec, goals, Work("run"))
        return {"watch": save_recording(recording)}
    watch = Watch.begin(verifier.world_of(values), spec, goals)
    verifier.preflight.check(spec, goals, watch.start, is_complete=world is not None)
    saved = {"watch": watch.save(goals, redactor_for(spec))}
    return saved if world is None else saved | {"world_id": world._id()}


def _next_turn(verifier: RunVerifier, start: Start, values: Any) -> dict[str, Any]:
    if "left" not in start:
        return going_on(start)
    spec = verifier.spec
    world = verifier.world_of(values)
    goals = spec.goals or _task_goals(start, values)
    watch = Watch.load(world, start["watch"]).rebased(Watch.load(world, start["left"]), spec, goals)
    return going_on(start) | {"watch": watch.save(goals, redactor_for(spec))}


def _changed_since(
    verifier: RunVerifier, broken: Start, values: Any, given: Collection[str]
) -> str:
    """In words, what has changed since a turn began that broke off. It is empty if nothing has."""
    watch = verifier.watch_of(broken, values)
    if isinstance(watch, Recording):
        with suppress(SetupError):  # a scope that has been pruned was settled long ago
            if watch.has_writes():
                return f"the writes of the journal's scope {watch.name!r}"
            watch.keep()
        return ""
    before, after, *_ = watch.observe(verifier.spec, [])
    changes = changes_between(Differ(verifier.spec), before, after)
    paths = [show_path(c.path) for c in changes if not set(c.path[:1]) & set(given)]
    return f"changes to {some(paths, 10)}" if paths else ""


def _after_break(
    verifier: RunVerifier, broken: Start, values: Any, given: Collection[str]
) -> dict[str, Any]:
    """Go on from the start of a turn that broke off, so that one report covers both."""
    start = {**broken, "covers_earlier": True, "reopened": True}
    if given:
        before, after, *_ = verifier.watch_of(broken, values).observe(verifier.spec, [])
        kept = {key: value for key, value in before.items() if key not in given}
        kept |= {key: value for key, value in after.items() if key in given}
        watch = Watch(verifier.world_of(values), kept)
        start["watch"] = watch.save([], redactor_for(verifier.spec))
    return start
