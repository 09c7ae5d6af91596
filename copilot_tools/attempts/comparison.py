"""Set what one attempt did, in the world and by its calls of effects, against its spec."""

from dataclasses import replace

from ..verify.calls import Calls, aligned, with_calls, without_calls
from ..verify.compare import NOTHING_NEEDED, build_report
from ..verify.diff.differ import Differ
from ..verify.expect.changes import overlay
from ..verify.report.redaction import Redactor
from ..verify.report.result import Report
from ..verify.spec import Spec
from ..verify.worlds.recording import Observation, Recording
from ..verify.worlds.watch import Watch


class Comparison:
    """That of one attempt. With no `watch`, only its calls are compared."""

    def __init__(
        self, watch: Watch | Recording | None, spec: Spec, calls: Calls, redactor: Redactor
    ) -> None:
        self._watch = watch
        self._spec = spec
        self._calls = calls
        self._redactor = redactor
        self.seen = Observation({}, {})
        """The world as it was last observed."""

    def observe(self) -> None:
        """Read the world, and teach the redactor its values."""
        if self._watch:
            spec = replace(self._spec, changes=without_calls(self._spec.changes))
            self.seen = self._watch.observe(spec, spec.goals)
        for state in (self.seen.before, self._spec.goal, self.seen.after):
            self._redactor.learn(state)

    def report(self) -> Report:
        """Observe the world anew, and compare."""
        self.observe()
        spec = self._spec
        before, after = with_calls(self.seen.before, self.seen.after, spec.goals, self._calls)
        is_whole = self._watch and not (isinstance(self._watch, Watch) and self._watch.partial)
        if not is_whole:  # a part cannot show a misspelt pattern
            spec = replace(spec, redacted=())
        return build_report(before, after, aligned(spec, before), approved=self.seen.approved)

    def shows_work(self, passed: Report) -> bool:
        """Whether an idle attempt would have failed. Rules are limits, and do not show that."""
        if not self._spec.rules:
            return NOTHING_NEEDED not in passed.warnings
        before, _ = with_calls(self.seen.before, self.seen.after, self._spec.goals, self._calls)
        spec = aligned(self._spec, before)
        wanted = overlay(before, spec.changes or {}, spec)
        return not Differ(spec).matches(wanted, before, start=before)

    def is_world_untouched(self) -> bool:
        return Differ(self._spec).matches(self.seen.before, self.seen.after, start=self.seen.before)
