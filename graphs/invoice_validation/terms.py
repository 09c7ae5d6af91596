"""What a document type, a status or a means of payment is known to mean."""

import re
import tomllib
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeAlias

from .invoice import squash

Field: TypeAlias = Literal["type", "status", "means"]
Place: TypeAlias = Literal["small print", "remark", "title"]
SEPARATOR = " / "
PAYABLE: dict[Field, tuple[str, ...]] = {
    "type": ("bill", "prepayment", "instalment", "credit"),
    "status": ("open",),
    "means": ("transfer",),
}
"""The meanings under which an invoice may be approved."""
CLOSED = ("paid", "void")

_LISTED = tomllib.loads(Path(__file__).with_name("terms.toml").read_text("utf-8"))
_IN_TEXT = _LISTED.pop("text")
_MEANINGS = {
    (field, squash(word)): meaning
    for field, meanings in _LISTED.items()
    for meaning, words in meanings.items()
    for word in words.split(",")
}


def words_of(text: str) -> str:
    """Its words, in lower case and without accents. `TaxType` and `tax_type` are `tax type`."""
    letters = unicodedata.normalize(
        "NFKD", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", text).casefold()
    )
    return " ".join(re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", letters)))


def _phrases(heading: str) -> str:
    phrases = (words_of(phrase).replace(" ", " ?") for phrase in _IN_TEXT[heading].split(","))
    return rf"\b(?:{'|'.join(phrases)})\b"


_HARMLESS = re.compile(_phrases("harmless"))
_IN_REMARKS = f"{_phrases('anywhere')}|{_phrases('in_remarks')}|^{_phrases('at_start')}"
_WARNINGS = {
    "small print": re.compile(_phrases("anywhere")),
    "remark": re.compile(_IN_REMARKS),
    "title": re.compile(f"{_IN_REMARKS}|{_phrases('in_titles')}"),
}


@lru_cache(maxsize=4096)
def has_warning(text: str | None, place: Place = "remark") -> bool:
    """Whether free text has a word which suggests that the invoice is not to be paid."""
    without_addresses = (word for word in (text or "")[:4000].split() if "@" not in word)
    words = words_of(" ".join(without_addresses)).replace("pay pal", "paypal")
    return bool(_WARNINGS[place].search(_HARMLESS.sub("-", words)))


def meaning(field: Field, text: str | None) -> str | None:
    """The heading under which `terms.toml` lists the text, if it does."""
    return _MEANINGS.get((field, squash(text)))


def each_of(stated: str | None) -> list[str]:
    """The values of a field in which there may be several."""
    return [part.strip() for part in (stated or "").split(SEPARATOR) if part.strip()]
