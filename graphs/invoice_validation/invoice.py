"""An invoice, whatever file it came from, and what can be found wrong with it."""

import datetime
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, TypeAlias

from pydantic import BaseModel

Decision: TypeAlias = Literal["approved", "review", "rejected"]
Severity: TypeAlias = Literal["reject", "review", "note"]

BY_STRICTNESS: tuple[Decision, ...] = ("approved", "review", "rejected")


class Finding(BaseModel, frozen=True):
    rule: str
    severity: Severity
    message: str


class Line(BaseModel):
    item: str | None = None
    quantity: Decimal | None = None
    price: Decimal | None = None
    adjustment: Decimal = Decimal(0)
    """Charges less allowances."""
    amount: Decimal | None = None


class Invoice(BaseModel):
    source: str
    """The file, and for a table the row, as people would name it."""
    supplier: str | None = None
    number: str | None = None
    date: datetime.date | None = None
    due_date: datetime.date | None = None
    currency: str | None = None
    net: Decimal | None = None
    tax: Decimal | None = None
    total: Decimal | None = None
    """With tax, and with the sign that the file gives it."""
    is_credit: bool = False
    vat_id: str | None = None
    iban: str | None = None
    order: str | None = None
    description: str | None = None
    lines: list[Line] = []
    required: list[str] = []
    """The fields that this kind of file has a place for, and so must fill."""
    problems: list[Finding] = []
    """What went wrong in reading it."""
    document: str | None = None
    """For an e-invoice, its XML, compressed, so that a worker needs no access to the file."""


def decide(findings: Iterable[Finding]) -> Decision:
    severities = {finding.severity for finding in findings}
    return (
        "rejected" if "reject" in severities else "review" if "review" in severities else "approved"
    )


def money(amount: Decimal | None) -> str | None:
    """A decimal string with at least two places and no exponent."""
    if amount is None:
        return None
    whole, _, places = f"{amount or Decimal(0):f}".partition(".")
    return f"{whole}.{places.rstrip('0').ljust(2, '0')}"


def squash(text: str | None) -> str:
    """Text without case, accents, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text).casefold()) if text else ""
