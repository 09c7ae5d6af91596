"""Check a task: compare the world with its `changes`, and call the user's own check."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from langgraph.errors import GraphBubbleUp

from .._effects import EFFECTS
from .._errors import SetupError
from .._services.reading import read_error
from .._services.wrapping import without_keys
from .._steps import Steps, call
from .._text import printable
from ..tasks.context import redactor_for, storable
from ..tasks.goals import changes_of
from ..tasks.keys import idempotency_key
from ..tasks.records import TaskRecord, revised, without
from ..verify.calls import refuse_unknown_effects, unwanted_effects, without_calls
from ..verify.diff.values import opened
from ..verify.expect.encoding import decode
from ..verify.expect.footprint import Claims
from ..verify.preflight import Preflight, refuse_ignored_changes
from ..verify.report.redaction import Redactor
from ..verify.report.render import still_missing
from ..verify.report.result import Report, redacted
from ..verify.rules.kinds import PathRule, RuleSet
from ..verify.rules.names import MATCHED_NOTHING
from ..verify.rules.narrowing import refuse_void_allows
from ..verify.spec import Spec
from ..verify.worlds import as_world
from ..verify.worlds.lag import report_after_lag
from ..verify.worlds.recording import Doubt, Recording, RecordingWorld, Writer
from ..verify.worlds.watch import Watch, is_recording, is_strict, load_recording, load_watch
from .comparison import Comparison
from .effects.calls import learn_from, opened_calls
from .effects.declaration import by_name, with_effects
from .endings import Ending, Limits, Verdict
from .task_rules import RulesOfTask, own_rules

Check: TypeAlias = Callable[[TaskRecord], Any]

_WAITS_BEFORE_CHECKING_AGAIN = (0.05, 0.25, 1)


class TaskChecker:
    """How the tasks of one tool or one pool of workers are checked, and how often they may fail."""

    def __init__(
        self,
        world: Any,
        check: Check | None,
        spec: Spec,
        limits: Limits,
        effects: Iterable[Any] = (),
        *,
        is_for_workers: bool = False,
        rules_of: RulesOfTask | None = None,
    ) -> None:
        """`rules_of` gives each task's rules, if those are not in the spec."""
        if limits.max_attempts < 1:
            raise ValueError(f"max_attempts must be at least 1, not {limits.max_attempts}.")
        if check is not None and not callable(check):
            raise TypeError(f"check must be a function of the task, not {check!r}.")
        self.world = None if world is None else as_world(world)
        self.check = check
        self.rules_of = rules_of
        self.effects = by_name(effects)
        spec = with_effects(spec, self.effects)
        self.spec = spec if self.world is None else self.world._adapt(spec)
        self.preflight = Preflight()
        repeatable = replace(limits.repeatable, names=limits.repeatable.names | set(self.effects))
        self.limits = limits._replace(repeatable=repeatable)
        self.records = isinstance(self.world, RecordingWorld)
        """Whether the world is a journal."""
        self.is_for_workers = is_for_workers
        is_limited = is_for_workers or rules_of is not None
        self.is_strict = is_limited and world is not None and not (self.records and check)
        """Whether a task with no `changes` and no rules must change nothing."""
        if self.world is None and (self._needs_world(spec) or (rules_of and not self.effects)):
            raise SetupError("`rules` need a `world`, in which to see what a task changed.")
        if not self.records:
            spec.rules.refuse_ask()

    @property
    def has_rules_for_all(self) -> bool:
        return bool(self.spec.rules or self.rules_of)

    def has_rules(self, task: TaskRecord) -> bool:
        return self.has_rules_for_all or bool(task.get("rules"))

    def _needs_world(self, spec: Spec) -> bool:
        if self.effects:  # a `Require` may be about their calls alone
            return bool(spec.rules.about_world().of_kind(PathRule))
        return bool(spec.rules)

    def require_world(self, task: TaskRecord) -> None:
        """Raise if the task has `changes` or rules that this checker cannot judge."""
        if "changes" not in task and not task.get("rules") and not self.rules_of:
            return
        spec = self._whole_spec(task)
        if task.get("rules"):
            refuse_void_allows(task["title"], own_rules(task), self._shared_spec(task).rules)
        if "assigned" not in task:  # or else the pool of workers sees to its calls
            refuse_unknown_effects(spec)
        is_of_calls = (
            self.effects and not without_calls(spec.changes) and not self._needs_world(spec)
        )
        if self.world is None and not is_of_calls:
            raise SetupError(
                f"Task {task['title']!r} has `{'changes' if 'changes' in task else 'rules'}`, but "
                "nothing can check them. Pass `world=` to make_task_tool, TaskQueueMiddleware or "
                "task_workers."
            )
        if not self.records:
            spec.rules.refuse_ask()
        if self.spec.ignored:
            refuse_ignored_changes(self.spec, spec.goals)

    def recording(self, task: TaskRecord) -> Recording | None:
        """The task's recording, if it was begun on this checker's journal."""
        return load_recording(self.world, task.get("baseline", ""))

    def watches(self, task: TaskRecord) -> bool:
        """Whether the task is checked against the world."""
        is_named = "changes" in task or "baseline" in task
        return self.world is not None and (is_named or self.has_rules(task))

    def applies_to(self, task: TaskRecord) -> bool:
        """Whether the task is checked at all."""
        return self.check is not None or self.watches(task) or self._judges_calls(task)

    def _judges_calls(self, task: TaskRecord) -> bool:
        return bool(self.effects) and ("changes" in task or self.has_rules(task) or self.is_strict)

    def redactor(self) -> Steps[Redactor]:
        """What hides redacted values, this checker's and those of a verified run around it."""
        redactor = redactor_for(self.spec)
        if self.spec.in_folder:  # the run around it may have another kind of world
            redactor.patterns = [pattern.for_folder for pattern in redactor.patterns]
        if self.spec.redacted and self.world is not None and not self.records:
            state = yield call(self.world._read, self.spec, [])
            yield call(self.preflight.check, replace(self.spec, rules=RuleSet()), [], state)
            redactor.learn(state)
        return redactor

    def begin_alone(self, task: TaskRecord) -> Steps[TaskRecord]:
        """The task with a watch on the whole world as its `baseline`. A retry keeps its own."""
        if self.world is None or "baseline" in task:
            return task
        spec = self.world_spec(task)
        watch = yield call(Watch.begin, self.world, spec, spec.goals)
        yield call(self.preflight.check, spec, spec.goals, watch.start)
        return self._with_baseline(task, watch)

    def rest(self, task: TaskRecord) -> Steps[TaskRecord]:
        """The task with a note of how it has `left` the world, at the end of a turn."""
        if self.world is None or "baseline" not in task or is_recording(task["baseline"]):
            return task
        watch = Watch.load(self.world, task["baseline"])
        if not watch.can_rest:
            return task
        spec = self.world_spec(task)
        baseline, left = yield call(watch.rest, spec, spec.goals, redactor_for(spec))
        return revised(task, baseline=baseline, left=left)

    def go_on(self, task: TaskRecord) -> Steps[TaskRecord]:
        """The task in a new turn, where it does not answer for what others did in between."""
        if self.world is None or "left" not in task:
            return task
        watch = Watch.load(self.world, task["baseline"])
        spec = self.world_spec(task)
        watch = yield call(watch.rebased, Watch.load(self.world, task["left"]), spec, spec.goals)
        return revised(without(self._with_baseline(task, watch), "left"))

    def begin_together(self, tasks: list[TaskRecord]) -> Steps[list[TaskRecord]]:
        """Those tasks that can work side by side, each watching only the paths that it names.

        Tasks whose paths overlap take turns, or each would be judged by the other's work.
        """
        specs = {task["id"]: self.world_spec(task) for task in tasks if "changes" in task}
        if self.world is None or not specs:
            return tasks
        claims = Claims(new_records=not self.records)
        tasks = [t for t in tasks if t["id"] not in specs or claims.add(specs[t["id"]].changes)]
        if self.records:  # each attempt begins a recording of its own
            return tasks
        saved = {t["id"]: t.get("baseline") for t in tasks if t["id"] in specs}
        new = [task_id for task_id, baseline in saved.items() if not baseline]
        begun = (yield call(Watch.begin_each, self.world, [specs[i] for i in new])) if new else []
        watches = {i: Watch.load(self.world, baseline) for i, baseline in saved.items() if baseline}
        watches |= zip(new, begun, strict=True)
        # Once more, now that it is known which paths are lists, whose items can move.
        claims = Claims()
        together = []
        for task in tasks:
            if (watch := watches.get(task["id"])) is None:
                together.append(task)
            elif claims.add(specs[task["id"]].changes, watch.start):
                together.append(task if "baseline" in task else self._with_baseline(task, watch))
        return together

    def _with_baseline(self, task: TaskRecord, watch: Watch) -> TaskRecord:
        return {**task, "baseline": watch.save(changes_of([task]), redactor_for(self.spec))}

    def spec_of(self, task: TaskRecord) -> Spec:
        """This checker's spec, with those of the task's own `changes` and rules that it can see."""
        spec = self._whole_spec(task)
        if not self.effects:
            rules = spec.rules.about_world() if "rules" in task else spec.rules
            return replace(spec, changes=without_calls(spec.changes), rules=rules)
        if self.world is None and (asked := spec.changes) is not None:
            return replace(spec, changes={key: asked[key] for key in asked if key == EFFECTS})
        return spec

    def world_spec(self, task: TaskRecord) -> Spec:
        """The same, without the calls that the task expects."""
        spec = self.spec_of(task)
        return replace(spec, changes=without_calls(spec.changes))

    def _shared_spec(self, task: TaskRecord) -> Spec:
        return self.spec.with_rules(self.rules_of(task)) if self.rules_of else self.spec

    def _whole_spec(self, task: TaskRecord) -> Spec:
        spec = self._shared_spec(task)
        if "rules" in task:
            spec = spec.with_rules(own_rules(task))
        return replace(spec, changes=decode(task.get("changes", None if spec.rules else {})))

    def open(self, task: TaskRecord, recording: Recording) -> Mapping[str, Writer]:
        """Let the task commit what keeps to its rules."""
        return recording.open(self.guarding_spec(task))

    def guarding_spec(self, task: TaskRecord) -> Spec:
        """The spec by which the task's commits are judged."""
        spec = self.spec_of(task)
        return replace(spec, redacted=redactor_for(spec).patterns)

    def verdict(
        self,
        task: TaskRecord,
        ending: Ending,
        redactor: Redactor,
        gives_up_on: Callable[[Exception], bool] = lambda _: False,
    ) -> Steps[Verdict]:
        """Check an attempt. A check that raises is tried a few more times before that is raised."""
        learn_from(task.get("held", ()), redactor)
        if ending.kind == "stopped":
            return Verdict()
        for wait in _WAITS_BEFORE_CHECKING_AGAIN:
            try:
                return (yield from self._check_once(task, ending, redactor))
            except Exception as error:
                if isinstance(error, GraphBubbleUp | SetupError) or gives_up_on(error):
                    raise
                asked = read_error(error).retry_after or 0
                if asked > _WAITS_BEFORE_CHECKING_AGAIN[-1]:  # too long to hold locks for
                    raise
            yield call(time.sleep, max(wait, asked))
        return (yield from self._check_once(task, ending, redactor))

    def _check_once(self, task: TaskRecord, ending: Ending, redactor: Redactor) -> Steps[Verdict]:
        verdict = Verdict()
        if self.watches(task) or self._judges_calls(task):
            verdict = yield call(self._compare, task, ending, redactor)
        # The user's check may assume that the worker finished.
        if self.check is None or not verdict.passed or ending.kind != "finished":
            return verdict
        shown: dict[str, Any] = {
            **task,
            "idempotency_key": idempotency_key(task),
            "result": ending.text,
        }
        if self.effects:
            shown["effects"] = [
                {"name": name, "args": args, "status": "held", "result": None}
                for name, args in opened_calls(shown.pop("held", ()))
            ]
        own = _read_answer((yield call(self.check, shown)), redactor)
        return own._replace(untouched=verdict.untouched)

    def _compare(self, task: TaskRecord, ending: Ending, redactor: Redactor) -> Verdict:
        """Compare the world, and the calls of effects, with the task's `changes` and rules."""
        watch = self._watch_of(task) if self.watches(task) else None
        spec = self.spec_of(task)
        must_be_idle = "changes" not in task and not spec.rules
        is_lenient = must_be_idle and watch is not None and not is_strict(task["baseline"])
        calls = opened_calls(task.get("held", ())) if self.effects else []
        comparison = Comparison(watch, spec, calls, redactor)
        if is_lenient:
            comparison.observe()  # so that the redactor knows what it must hide
            return Verdict()
        lagging = self.world if watch and ending.kind == "finished" else None
        report = report_after_lag(lagging, comparison.report)
        for typo in (text for text in report.warnings if text.endswith(MATCHED_NOTHING)):
            warnings.warn(typo, stacklevel=1)
        verdict = _read_answer(report, redactor)
        if report.passed:
            verdict = Verdict(shows_work=comparison.shows_work(report))
        elif must_be_idle:
            hint = "The task names no `changes`, so it must leave the world as it was."
            hint += " A call of an effect needs an `Allow`." if calls else ""
            verdict = verdict._replace(
                reason=f"{hint}\n{verdict.reason}", feedback=f"{hint}\n{verdict.feedback}"
            )
        if comparison.seen.doubts:
            return _with_doubts(verdict, report, comparison.seen.doubts, redactor)
        if self.records or verdict.shows_work or watch is None:
            return verdict
        return verdict._replace(untouched=comparison.is_world_untouched())

    def _watch_of(self, task: TaskRecord) -> Watch | Recording:
        if self.world is None or "baseline" not in task:
            raise SetupError(
                f"Task {task['title']!r} was taken by a tool that has no world, so its start "
                "is not known. Give every agent the same make_task_tool(world=…)."
            )
        return load_watch(self.world, task["baseline"])


def _with_doubts(
    verdict: Verdict, report: Report, doubts: Sequence[Doubt], redactor: Redactor
) -> Verdict:
    lasting = [doubt for doubt in doubts if doubt.other_task is None]
    reason = redactor.scrub(printable((lasting or doubts)[0].reason))
    if lasting:
        return Verdict(False, reason, stuck="The journal cannot vouch for what it wrote.")
    doubted = {doubt.path for doubt in doubts}
    if any(d.kind == "side_effect" and d.path not in doubted for d in report.differences):
        return verdict
    return Verdict(False, reason, other_task=doubts[0].other_task)


def _read_answer(answer: Any, redactor: Redactor) -> Verdict:
    if hasattr(type(answer), "tolist"):  # such as a NumPy boolean
        answer = opened(answer)
    if answer is None or answer is True or (isinstance(answer, Report) and answer.passed):
        return Verdict(shows_work=True)
    if isinstance(answer, Report):
        shown = storable(redacted(replace(answer, ignored=[], warnings=[]), redactor))
        return Verdict(
            False,
            shown.to_text(limit=10),
            missing=still_missing(shown.differences, 10),
            feedback=shown.to_prompt(limit=10),
            unwanted_effects=unwanted_effects(answer.differences),
        )
    if answer is False or isinstance(answer, str):
        return Verdict(False, redactor.scrub(answer or "The check did not pass."))
    raise SetupError(f"A check returns None, a bool, a reason or a Report, not {answer!r}.")


def scrubbed(ending: Ending, redactor: Redactor) -> Ending:
    """The ending with no redacted value in its text or its output."""
    text = ending.text and redactor.scrub(ending.text)
    if text and ending.raised:
        text = without_keys(text)
    if not redactor:
        return ending._replace(text=text)
    doubt = ending.doubt and redactor.scrub(ending.doubt)
    feedback = ending.feedback and redactor.scrub(ending.feedback)
    output = _scrubbed_data(ending.output, redactor)
    return ending._replace(text=text, doubt=doubt, feedback=feedback, output=output)


def _scrubbed_data(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {redactor.scrub(key): _scrubbed_data(item, redactor) for key, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed_data(item, redactor) for item in value]
    text = redactor.scrub(str(value))
    return value if text == str(value) else text
