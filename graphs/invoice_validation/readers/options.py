"""What the user can say about a file when the file does not say it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class ReadOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    """For each field, the header that holds it."""
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    rows: Literal["invoices", "lines"] | None = None
    currency: str | None = None
    encoding: str | None = None
    sign: Literal["positive", "negative"] | None = None
    """The sign of an invoice's total, as against a credit note's."""
    ignore: Collection[str] = ()
    """The headers of columns that do not change what is due."""
    skip: Collection[Path] = ()
    """Files that are no invoices, though they lie in a folder of them."""
