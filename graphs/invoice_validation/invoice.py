"""An invoice, whatever file it came from, and what can be found wrong with it."""

import datetime
import hashlib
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


def reject(rule: str, message: str) -> Finding:
    return Finding(rule=rule, severity="reject", message=message)


def review(rule: str, message: str) -> Finding:
    return Finding(rule=rule, severity="review", message=message)


class Line(BaseModel):
    item: str | None = None
    quantity: Decimal | None = None
    price: Decimal | None = None
    adjustment: Decimal = Decimal(0)
    """Charges less allowances."""
    amount: Decimal | None = None


class Origin(BaseModel):
    """How an invoice was read. The hashes show whether it says anything new when it is back."""

    layout: str | None = None
    """Of its table's headers."""
    cells: str | None = None
    """Of its rows as they are written, whatever options they were read with."""
    reading: str | None = None
    """Of what is due on it, and of what was not understood."""
    earlier_cells: list[str] = []
    """The `cells` of the versions that it has replaced."""
    vendor_names: list[str] = []
    """The other keys of its supplier in the vendor list, for a review that is run without it."""


class Invoice(BaseModel, extra="forbid"):
    source: str
    """The file, and for a table the row, as people would name it."""
    supplier: str | None = None
    number: str | None = None
    reference: str | None = None
    """The supplier's own number, where `number` is the accounting system's."""
    date: datetime.date | None = None
    due_date: datetime.date | None = None
    currency: str | None = None
    net: Decimal | None = None
    tax: Decimal | None = None
    adjustment: Decimal = Decimal(0)
    """Freight less discount, where a table has columns for them."""
    total: Decimal | None = None
    """With tax. A credit note's may have either sign."""
    amount_due: Decimal | None = None
    """What is left to pay, if that is not its total."""
    prepaid: Decimal | None = None
    """What it deducts as paid in advance. `amount_due` is without that."""
    is_credit: bool = False
    document_type: str | None = None
    status: str | None = None
    payment_means: str | None = None
    """These three are as the file states them. Several are separated by ` / `."""
    refers_to: list[str] = []
    """The numbers of the earlier invoices that it corrects, credits or completes."""
    vat_id: str | None = None
    iban: str | None = None
    """Every bank account that it names, separated by commas. UK ones are `991147 31926819`."""
    order: str | None = None
    description: str | None = None
    coding: str | None = None
    """The cost centres or ledger accounts that its rows are charged to."""
    lines: list[Line] = []
    other_columns: dict[str, str] = {}
    """By header, the text in each column that was not taken for a field."""
    unread: list[str] | None = None
    """The columns that could change what is due. With `None`, `other_columns` is judged."""
    problems: list[Finding] = []
    """What went wrong in reading it."""
    document: str | None = None
    """For an e-invoice, its XML, compressed, so that a worker needs no access to the file."""
    digest: str | None = None
    """For an e-invoice or an unreadable file, a hash of its content."""
    origin: Origin = Origin()
    replaces: str | None = None
    """The entry in the ledger of the version whose place it takes."""

    @property
    def to_pay(self) -> Decimal:
        """The amount due, which is negative for a credit note."""
        amount = (self.total if self.amount_due is None else self.amount_due) or Decimal(0)
        return -abs(amount) if self.is_credit else amount

    @property
    def accounts(self) -> list[str]:
        return accounts_in(self.iban)


def accounts_in(text: str | None) -> list[str]:
    return [part.strip(" '[]") for part in re.split("[,;|]", text or "") if squash(part)]


def at_least(decision: Decision) -> tuple[Decision, ...]:
    return BY_STRICTNESS[BY_STRICTNESS.index(decision) :]


def decide(findings: Iterable[Finding]) -> Decision:
    severities = {finding.severity for finding in findings}
    return (
        "rejected" if "reject" in severities else "review" if "review" in severities else "approved"
    )


def lines_fit(
    lines: Decimal,
    net: Decimal | None,
    tax: Decimal | None,
    total: Decimal | None,
    adjustment: Decimal,
    slack: Decimal,
) -> bool:
    """Whether lines that add up to `lines` explain an invoice's net, or else its total."""
    sums = (abs(lines), abs(lines + adjustment))
    gross = abs(total or Decimal(0))
    if net is None and tax is None:  # no country's tax is above 30%
        return any(s - slack <= gross <= s * Decimal("1.3") + slack for s in sums)
    wanted = (abs(net), gross) if net is not None else (gross, gross - abs(tax or Decimal(0)))
    return any(abs(s - figure) <= slack for s in sums for figure in wanted)


def money(amount: Decimal | None) -> str | None:
    """A decimal string with at least two places and no exponent."""
    if amount is None:
        return None
    whole, _, places = f"{amount or Decimal(0):f}".partition(".")
    return f"{whole}.{places.rstrip('0').ljust(2, '0')}"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def squash(text: str | None) -> str:
    """Text without case, accents, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text).casefold()) if text else ""
