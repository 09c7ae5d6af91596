"""The result of a verification, and its stored form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..._errors import refuse_newer
from ..._text import plural
from ..diff.differ import UNVERIFIED, Difference, Feedback, Kind
from ..diff.paths import Path, PathPattern, Selector, selectors
from ..diff.values import ABSENT
from . import render
from .redaction import REDACTED, Redactor

REPORT_VERSION = 1
_VALUES = ("start", "expected", "actual")


@dataclass(frozen=True, repr=False)
class Report:
    """What a run changed, set against what it should have changed.

    Print it for text. In Jupyter it shows as a table.

    Args:
        differences: Each path at which the final state is not as expected.
        records: The kind of difference of each record that differs, judged as a whole.
        ignored: For each ignore rule: its `pattern`, its `reason`, the `count` of differences
            that it hid, and the first few `paths`.
        warnings: Doubts about the verification itself. They do not affect the verdict.
        said: The agent's last message. It is shown, and never affects the verdict.
        omitted: How many differences were cut when this report was stored.
        waiting: Whether the turn ended on a question, with tasks open and nothing wrong so far.
            It has not passed, and the next turn goes on.
        is_of_folder: Whether the values are the texts of files, which no checkpoint should get.

    >>> from copilot_tools import verify_state
    >>> report = verify_state(start={"n": 1}, final={"n": 1}, changes={"n": 2})
    >>> report.passed, report.differences[0].kind
    (False, 'missing')
    """

    differences: list[Difference]
    records: dict[tuple[Any, ...], Kind] = field(default_factory=dict)
    ignored: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    said: str | None = None
    omitted: int = 0
    waiting: bool = False
    is_of_folder: bool = field(default=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether there is no difference. A report is also true exactly when it passed.

        >>> Report([]).passed
        True
        """
        return not self.differences and not self.omitted

    def __bool__(self) -> bool:
        return self.passed

    def to_text(self, *, limit: int = 30) -> str:
        """The report as text for a person, with at most `limit` differences.

        >>> Report([]).to_text()
        'PASSED: the final state is as expected'
        """
        return render.text(self._outline(limit))

    def to_prompt(self, *, limit: int = 30) -> str:
        """The report as text for a model, with at most `limit` differences.

        A side effect is only a path and an operation. The only values are those that were expected,
        and those that they were to replace.

        >>> from copilot_tools import verify_state
        >>> print(verify_state(start={"token": "s3cret"}, final={}).to_prompt())
        FAILED: 1 difference
        Side effects (changed, and should not have):
          token: deleted
        """
        differences = [replace(d, rule=d.feedback.rule or d.rule) for d in self.differences]
        bare = Report(differences, self.records, omitted=self.omitted, waiting=self.waiting)
        return render.prompt(bare._outline(limit))

    def to_html(self, *, limit: int = 200) -> str:
        """The report as a whole HTML page, with at most `limit` differences.

        >>> Report([]).to_html()[:15]
        '<!doctype html>'
        """
        return render.page(self._outline(limit))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render.fragment(self._outline(50))

    def _outline(self, limit: int) -> render.Outline:
        count = len(self.differences) + self.omitted
        headline = f"FAILED: {plural(count, 'difference')}"
        if self.passed:
            headline = "PASSED: the final state is as expected"
        elif self.waiting:
            headline = "WAITING: the agent has asked a question, and tasks are still open"
        compared = [d for d in self.differences if d.path != UNVERIFIED]
        cut = max(0, len(compared) - limit) + self.omitted
        notes = [f"… and {cut} more"] if cut else []
        for rule in self.ignored:
            hid = f" ({plural(rule['count'], 'difference')})" if rule["count"] else ""
            notes.append(f"Ignored {rule['pattern']}{hid}: {rule['reason']}")
        notes += [f"Warning: {warning}" for warning in self.warnings]
        doubts = [str(d.rule) for d in self.differences if d.path == UNVERIFIED][:limit]
        groups = render.grouped(compared, self.records, limit)
        said = " ".join((self.said or "").split())
        return render.Outline(self.passed, self.waiting, headline, said, doubts, groups, notes)

    def redact(self, patterns: Iterable[PathPattern | Selector]) -> "Report":
        """A copy without the values at these path `patterns`, even where the agent quoted them.

        >>> from copilot_tools import verify_state
        >>> report = verify_state(start={}, final={"card": "4111"})
        >>> report.redact(["card"]).differences[0].actual
        '[redacted]'
        """
        given = selectors(patterns)
        return redacted(self, Redactor([*given, *(pattern.for_folder for pattern in given)]))

    def to_dict(self, *, limit: int = 1000) -> dict[str, Any]:
        """The report as plain JSON data, with at most `limit` differences and a count of the rest.

        >>> Report([]).to_dict()["passed"]
        True
        """
        kept = self.differences[:limit]
        records = list(self.records.items())[:limit]
        return {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "waiting": self.waiting,
            "differences": [
                {
                    "kind": d.kind,
                    "path": as_json(d.path),
                    **_json_values(d),
                    "absent": [name for name in _VALUES if getattr(d, name) is ABSENT],
                    **({"rule": as_json(d.rule)} if d.rule else {}),
                }
                for d in kept
            ],
            "omitted": self.omitted + len(self.differences) - len(kept),
            "records": [{"path": as_json(path), "kind": kind} for path, kind in records],
            "ignored": as_json(self.ignored),
            "warnings": list(self.warnings),
            "said": self.said,
            "feedback": [as_json(d.feedback) for d in kept],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """Read a report from `data`: `state["verification"]`, or whatever else `to_dict` made.

        >>> Report.from_dict(Report([]).to_dict())
        PASSED: the final state is as expected
        """
        refuse_newer("This report", data["version"], REPORT_VERSION)
        differences = []
        feedback = iter(data.get("feedback", ()))
        for stored in data["differences"]:
            values = {n: ABSENT if n in stored["absent"] else stored[n] for n in _VALUES}
            path = _tuple(stored["path"])
            rule = stored.get("rule")
            shown = Feedback(*next(feedback, ()))
            differences.append(
                Difference(stored["kind"], path, **values, rule=rule, feedback=shown)
            )
        records = {_tuple(record["path"]): record["kind"] for record in data["records"]}
        rest = {name: data[name] for name in ("ignored", "warnings", "said", "omitted")}
        return cls(differences, records, **rest, waiting=data.get("waiting", False))


class VerificationError(AssertionError):
    """Raised when a verification fails. The message is the report's text.

    Args:
        report: The failed report, which is kept as `.report`.
        tasks: The task records, where `task_workers` raises it. They are kept as `.tasks`.

    >>> from copilot_tools import Report
    >>> VerificationError(Report([])).report.passed
    True
    """

    def __init__(self, report: Report, *, tasks: Iterable[Any] = ()) -> None:
        super().__init__(report)
        self.tasks = list(tasks)
        self.report = report

    def __repr__(self) -> str:
        # This is the form that LangGraph stores in a checkpoint, and gives to a model.
        return f"VerificationError({self.report.to_prompt()!r})"


def redacted(report: Report, redactor: Redactor) -> Report:
    """The report without the values that `redactor` knows, or finds among its differences."""
    if not redactor:
        return report
    for difference in report.differences:
        for name in _VALUES:
            redactor.learn(getattr(difference, name), difference.path)

    def keys(path: Path) -> Path:
        return tuple(map(redactor.shown_key, path))

    def shown(d: Difference) -> Difference:
        values = {name: redactor.shown(getattr(d, name), d.path) for name in _VALUES}
        rule = d.rule and redactor.scrub(d.rule)
        feedback = Feedback(*map(redactor.scrub, d.feedback))
        for name in ("expected", "start"):  # a value that was cut short is not found by its text
            if getattr(feedback, name) and repr(values[name]) != repr(getattr(d, name)):
                feedback = feedback._replace(**{name: render.show_value(REDACTED)})
        return Difference(d.kind, keys(d.path), **values, rule=rule, feedback=feedback)

    return Report(
        list(map(shown, report.differences)),
        {keys(path): kind for path, kind in report.records.items()},
        [rule | {"paths": list(map(keys, rule["paths"]))} for rule in report.ignored],
        list(map(redactor.scrub, report.warnings)),
        report.said and redactor.scrub(report.said),
        report.omitted,
        report.waiting,
        report.is_of_folder,
    )


def _json_values(difference: Difference) -> dict[str, Any]:
    """If JSON would make unlike values look alike, as `Decimal("1")` and "1", show their types."""
    values = [getattr(difference, name) for name in _VALUES]
    stored = list(map(as_json, values))
    if any(stored[n] == stored[2] and repr(values[n]) != repr(values[2]) for n in (0, 1)):
        stored = [as_json(value, exact=True) for value in values]
    return dict(zip(_VALUES, stored, strict=True))


def _tuple(path: Any) -> Any:
    return tuple(map(_tuple, path)) if isinstance(path, list) else path


def as_json(value: Any, *, exact: bool = False) -> Any:
    if isinstance(value, dict):
        name = repr if exact and not all(isinstance(key, str) for key in value) else str
        return {as_json(name(key)): as_json(item, exact=exact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, exact=exact) for item in value]
    if value is ABSENT or value is None:
        return None
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value
    if exact:
        return f"{type(value).__name__}({as_json(value)!r})"
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
