"""The limits and tolerances that a team sets in a TOML file."""

import re
import tomllib
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from . import terms
from .errors import CannotRun, Unreadable
from .invoice import Finding, Severity, squash
from .readers.files import read_bytes
from .readers.grid import decode, signs_of_pasting

_Amount = Annotated[Decimal, Field(ge=0)]


class Policy(BaseModel, frozen=True, extra="forbid"):
    approval_limit: _Amount | dict[str, _Amount] | None = None
    """Totals above it go to review. One figure, or one for each currency."""
    rounding_tolerance: _Amount = Decimal("0.01")
    """How far net + tax may be from the total, and quantity × price from a line's amount."""
    match_tolerance_percent: _Amount = Decimal(0)
    match_tolerance_amount: _Amount = Decimal(0)
    """Invoices may exceed an order or its receipts by the larger of these two."""
    require_order: bool = False
    max_age_days: Annotated[int, Field(ge=0)] | None = None
    severity: dict[str, Severity] = {}
    """Another severity for the findings of a rule."""
    accept: dict[terms.Field, list[str]] = {}
    """More document types, statuses and means of payment that mean "pay this by transfer"."""

    def accepts(self, field: terms.Field, text: str) -> bool:
        return any(
            (squash(word) or word) == (squash(text) or text) for word in self.accept.get(field, ())
        )

    def with_severities(self, findings: Iterable[Finding]) -> list[Finding]:
        """Each finding once, with the severity that this policy gives its rule."""
        chosen = {squash(rule): severity for rule, severity in self.severity.items()}
        adjusted = (
            finding.model_copy(
                update={"severity": chosen.get(squash(finding.rule), finding.severity)}
            )
            for finding in findings
        )
        return list(dict.fromkeys(adjusted))


def _plain(value: Any) -> Any:
    """Names and words in lower case, and currencies in upper case."""
    if not isinstance(value, dict):
        return value.strip().lower() if isinstance(value, str) else value
    names = [k.upper() if len(k) == 3 else re.sub("[ -]", "_", k.strip().lower()) for k in value]
    if len(set(names)) < len(names):
        raise ValueError(f"{max(names, key=names.count)} is set twice")
    return dict(zip(names, map(_plain, value.values()), strict=True))


def read_policy(path: Path | None) -> Policy:
    if path is None:
        return Policy()
    try:
        if not (text := decode(read_bytes(path), None)).strip():
            raise Unreadable("the file is empty")
        settings = tomllib.loads("\n".join(text.splitlines()), parse_float=Decimal)
        return Policy(**_plain(settings))
    except tomllib.TOMLDecodeError as error:
        raise CannotRun(f"{path}: {error}.{signs_of_pasting(text)}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        known = f" The settings are {', '.join(Policy.model_fields)}."
        hint = known if problem["type"] == "extra_forbidden" else ""
        raise CannotRun(f"{path}: {problem['loc'][0]}: {problem['msg']}.{hint}") from None
    except (OSError, Unreadable, ValueError, RecursionError) as error:
        raise CannotRun(f"{path}: {error}") from None
