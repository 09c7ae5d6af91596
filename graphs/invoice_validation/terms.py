"""What a document type, a status or a means of payment is known to mean."""

import tomllib
from pathlib import Path
from typing import Literal, TypeAlias

from .invoice import squash

Field: TypeAlias = Literal["type", "status", "means"]
SEPARATOR = " / "
PAYABLE: dict[Field, tuple[str, ...]] = {
    "type": ("bill", "prepayment", "instalment", "credit"),
    "status": ("open",),
    "means": ("transfer",),
}
"""The meanings under which an invoice may be approved."""

_LISTED = tomllib.loads(Path(__file__).with_name("terms.toml").read_text("utf-8"))
_MEANINGS = {
    (field, squash(word)): meaning
    for field, meanings in _LISTED.items()
    for meaning, words in meanings.items()
    for word in words.split(",")
}


def meaning(field: Field, text: str | None) -> str | None:
    """The heading under which `terms.toml` lists the text, if it does."""
    return _MEANINGS.get((field, squash(text)))


def each_of(stated: str | None) -> list[str]:
    """The values of a field in which there may be several."""
    return [part.strip() for part in (stated or "").split(SEPARATOR) if part.strip()]
