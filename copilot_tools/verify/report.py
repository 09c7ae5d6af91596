"""The result of a verification, and its stored form."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from . import render
from .diff import Difference, Kind
from .paths import Path, PathPattern, Selector
from .values import ABSENT, Expectation

REPORT_VERSION = 1
_REDACTED = "[redacted]"
_VALUES = ("start", "expected", "actual")


@dataclass(frozen=True, repr=False)
class Report:
    """What a run changed, set against what it should have changed.

    Print it for text. In Jupyter it shows as a table.

    >>> from copilot_tools import verify_state
    >>> report = verify_state(start={"n": 1}, final={"n": 1}, changes={"n": 2})
    >>> report.passed, report.differences[0].kind
    (False, 'missing')
    """

    differences: list[Difference]
    records: dict[tuple[Any, ...], Kind] = field(default_factory=dict)
    """Each record that differs, judged as a whole."""
    ignored: list[dict[str, Any]] = field(default_factory=list)
    """For each rule: its `pattern`, its `reason`, the `count` it hid and the first few `paths`."""
    warnings: list[str] = field(default_factory=list)
    said: str | None = None
    """The agent's last words. They are shown, and never affect the verdict."""
    omitted: int = 0
    """How many differences were cut when this report was stored."""

    @property
    def passed(self) -> bool:
        return not self.differences and not self.omitted

    def __bool__(self) -> bool:
        return self.passed

    def to_text(self, *, limit: int = 30) -> str:
        return render.text(self, limit)

    def to_html(self, *, limit: int = 200) -> str:
        """A page that stands alone."""
        return render.page(self, limit)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render.fragment(self, 50)

    def redact(self, patterns: Iterable[PathPattern]) -> "Report":
        """A copy without the values at these paths, even where the agent quoted them."""
        rules = [Selector(p) for p in ([patterns] if isinstance(patterns, str) else patterns)]
        secrets: set[str] = set()

        def clean(value: Any, path: Path, secret: bool) -> Any:
            secret = secret or any(rule.selects(path) for rule in rules)
            if isinstance(value, dict):
                value = {key: clean(item, (*path, key), secret) for key, item in value.items()}
            elif isinstance(value, list):
                value = [clean(item, (*path, index), secret) for index, item in enumerate(value)]
            elif isinstance(value, Expectation) and not secret and rules:
                return f"{type(value).__name__}(…)"  # it may quote a record with a secret in it
            elif secret and value is not ABSENT:
                secrets.add(str(value))
            return _REDACTED if secret and value is not ABSENT else value

        def cleaned(d: Difference) -> Difference:
            secret = any(rule.selects(d.path[:n]) for rule in rules for n in range(len(d.path)))
            return replace(d, **{name: clean(getattr(d, name), d.path, secret) for name in _VALUES})

        differences = [cleaned(difference) for difference in self.differences]
        said = self.said
        for secret in sorted(secrets, key=len, reverse=True):
            said = said.replace(secret, _REDACTED) if said and len(secret) > 2 else said
        return replace(self, differences=differences, said=said)

    def to_dict(self, *, limit: int = 1000) -> dict[str, Any]:
        """Plain JSON data, with at most `limit` differences and a count of the rest."""
        kept = self.differences[:limit]
        return {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "differences": [
                {
                    "kind": d.kind,
                    "path": _json(d.path),
                    **{name: _json(getattr(d, name)) for name in _VALUES},
                    "absent": [name for name in _VALUES if getattr(d, name) is ABSENT],
                }
                for d in kept
            ],
            "omitted": self.omitted + len(self.differences) - len(kept),
            "records": [
                {"path": _json(path), "kind": kind}
                for path, kind in list(self.records.items())[:limit]
            ],
            "ignored": _json(self.ignored),
            "warnings": list(self.warnings),
            "said": self.said,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Report":
        """Read `state["verification"]`, or anything else that `to_dict` made."""
        if data["version"] > REPORT_VERSION:
            raise ValueError(
                f"This report has version {data['version']}, and this release reads up to "
                f"{REPORT_VERSION}. Upgrade langgraph-copilot-tools."
            )
        differences = [
            Difference(
                d["kind"],
                _tuple(d["path"]),
                *(ABSENT if n in d["absent"] else d[n] for n in _VALUES),
            )
            for d in data["differences"]
        ]
        records = {_tuple(record["path"]): record["kind"] for record in data["records"]}
        rest = {name: data[name] for name in ("ignored", "warnings", "said", "omitted")}
        return cls(differences, records, **rest)


class VerificationError(AssertionError):
    """A verification failed. The message is the report's text.

    >>> VerificationError(Report([])).report.passed
    True
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def _tuple(path: Any) -> Any:
    return tuple(map(_tuple, path)) if isinstance(path, list) else path


def _json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json(item) for item in value]
    if value is ABSENT or value is None:
        return None
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
