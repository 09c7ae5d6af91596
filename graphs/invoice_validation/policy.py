"""The limits and tolerances that a team sets in a TOML file."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from .errors import CannotRun, Unreadable
from .invoice import Severity
from .readers import read_bytes
from .readers.grid import decode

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


def read_policy(path: Path | None) -> Policy:
    if path is None:
        return Policy()
    try:
        if not (text := decode(read_bytes(path), None)).strip():
            raise Unreadable("the file is empty")
        return Policy(**tomllib.loads(text, parse_float=Decimal))
    except ValidationError as error:
        problem = error.errors()[0]
        known = f" The settings are {', '.join(Policy.model_fields)}."
        hint = known if problem["type"] == "extra_forbidden" else ""
        raise CannotRun(f"{path}: {problem['loc'][0]}: {problem['msg']}.{hint}") from None
    except (OSError, Unreadable, ValueError, RecursionError) as error:
        raise CannotRun(f"{path}: {error}") from None
