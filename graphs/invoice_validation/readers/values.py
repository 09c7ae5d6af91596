"""Amounts and dates as people write them."""

import re
import unicodedata
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from iso4217 import Currency

from ..invoice import squash
from .grid import EPOCH, Shown

MAX_CELL_LENGTH = 2000
YES = {"yes", "y", "true", "x", "ja", "j", "wahr", "oui", "vrai", "si", "verdadero"}
NO = {"no", "n", "false", "nein", "falsch", "non", "faux", "falso"}
_PLACEHOLDERS = {"", "na", "none", "null", "nil", "tbc", "tba", "unknown", "keine", "notapplicable"}
# Such as #REF!, #NAME?, #N/A and #####, in any of a spreadsheet's languages.
_ERROR = re.compile(r"#[¡¿]?[A-ZÜ/0_]+[!?]|#N/?[ADV]|#{3,}|Err:\d+")
_CODES = frozenset(currency.code for currency in Currency)
# Not `$` or `¥`: several currencies share each.
_SYMBOLS = {"£": "GBP", "€": "EUR", "US$": "USD", "₹": "INR"}
# Between the letters of Thai or Khmer, a space of no width is part of the spelling.
_INVISIBLE = re.compile("\ufeff|(?<![^\0-\u024f])\u200b|\u200b(?![^\0-\u024f])")
_AMOUNT = re.compile(
    r"(?P<before>[^\d.,]*(?:(?<=Fr|kr)\.)?)\s*"
    r"(?P<digits>[\d.,' ]*\d)(?:[.,]-{1,2}|\.)?(?P<after>\D*)"
)
_UNIT = re.compile(r"[A-Z]{0,2}[$£€¥₹]|[A-Z]{3}|[Ee]uros?|kr\.?|Fr\.?|zł|")
_SPELLINGS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_MONTHS = [
    "january enero januar janner janvier",
    "february febrero februar fevrier",
    "march marzo marz mrz maerz mars",
    "april abril avril",
    "may mayo mai",
    "june junio juni juin",
    "july julio juli juillet",
    "august agosto aout",
    "september septiembre setiembre septembre",
    "october octubre oktober octobre",
    "november noviembre novembre",
    "december diciembre dezember decembre",
]
_TIME = re.compile(
    r"[T ,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([AP]M)?\s*(Z|UTC|GMT|[+-][\d:]+)?$", re.I
)
_WEEKDAY = re.compile(
    r"^((mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\.?,? |[^\W\d]+, )", re.I
)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})\2 ?(\d{1,4})\.?")


def text_of(cell: Any) -> str | None:
    """A cell as text. The invoice number `00123` keeps its zeros."""
    if isinstance(cell, Shown):
        width = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return (text_of(cell.value) or "").zfill(width)
    if isinstance(cell, Decimal) and abs(cell.adjusted()) < 40:
        return f"{cell.to_integral() if cell == cell.to_integral() else cell:f}"
    if cell is None:
        return None
    # A long cell is cut, so that no pattern stalls on it.
    text = str(cell).strip()[:MAX_CELL_LENGTH]
    if not text.isascii():
        text = text.encode(errors="replace").decode()
        # Accents are joined to their letters. Nothing else is respelt.
        text = min(text, unicodedata.normalize("NFC", text), key=len)
        text = _INVISIBLE.sub("", text)
    text = re.sub(r"[^\S\u3000]+", " ", text.replace("\0", "")).strip()
    # The two ways of telling a spreadsheet that digits are text.
    guarded = re.fullmatch(r'="(.*)"|\'(\d+)', text)
    return (guarded[guarded.lastindex or 0] if guarded else text) or None


def is_placeholder(text: str) -> bool:
    return squash(text) in _PLACEHOLDERS


def is_error(text: str) -> bool:
    return bool(_ERROR.fullmatch(text.strip()))


def currency_in(cell: Any) -> str | None:
    text = cell.number_format if isinstance(cell, Shown) else cell if isinstance(cell, str) else ""
    text = unicodedata.normalize("NFKC", text)
    symbols = (code for symbol, code in _SYMBOLS.items() if symbol in text)
    codes = (
        word for word in re.findall(r"(?<![A-Za-z])[A-Z]{3}(?![A-Za-z])", text) if word in _CODES
    )
    return next(symbols, None) or next(codes, None)


def amount_readings(cell: Any) -> dict[str, Decimal]:
    """The cell's value under each decimal mark that can explain it."""
    cell = cell.value if isinstance(cell, Shown) else cell
    text = unicodedata.normalize("NFKC", text_of(cell) or "")
    text = text.translate(str.maketrans("−–’", "--'"))
    if isinstance(cell, Decimal):
        readings = dict.fromkeys(".,", cell)
    elif re.fullmatch(r"-?\d([.,]\d+)?[eE][-+]?\d\d?", text):
        readings = dict.fromkeys(".,", Decimal(text.replace(",", ".")))
    elif len(text) < 60 and (parts := _AMOUNT.fullmatch(text)):
        around = f"{parts['before']} {parts['after']}"
        signs = re.findall(r"-|\(|\bCR\b", around)
        unit = re.sub(r"[-+()\s]|\b[CD]R\b", "", around)
        is_unit = _UNIT.fullmatch(unit) and (len(unit) != 3 or not unit.isalpha() or unit in _CODES)
        if len(signs) > 1 or around.count("(") != around.count(")") or not is_unit:
            return {}
        digits = parts["digits"].strip()
        readings = {
            mark: Decimal("-" * len(signs) + re.sub(rf"[^\d{mark}]", "", digits).replace(",", "."))
            for mark, spelling in _SPELLINGS.items()
            if spelling.fullmatch(digits)
        }
    else:
        return {}
    return {mark: value for mark, value in readings.items() if -18 < value.adjusted() < 18}


def date_readings(cell: Any, epoch: date = EPOCH) -> dict[str, date]:
    """The cell's date under each order of day, month and year that can explain it."""
    orders = ("dmy", "mdy", "ymd")
    if isinstance(cell, date):
        return dict.fromkeys(orders, cell.date() if isinstance(cell, datetime) else cell)
    text = _WEEKDAY.sub("", _TIME.sub("", (text_of(cell) or "")[:80]))
    if re.fullmatch(r"[2-7]\d{4}(\.\d+)?", text):  # a spreadsheet's count of days
        return date_readings(epoch + timedelta(int(float(text))))
    if compact := re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)", text):
        text = "-".join(compact.groups())
    if numeric := _NUMERIC_DATE.fullmatch(text):
        a, _, b, c = numeric.groups()
        if len(a) == 4:
            candidates = dict.fromkeys(orders, (a, b, c))
        else:
            candidates = {"dmy": (c, b, a), "mdy": (c, a, b), "ymd": (a, b, c)}
    else:
        numbers = re.findall(r"\d+", text)
        words = [
            squash(w) for w in re.findall(r"[^\W\d]{3,}", text) if w.lower() not in ("del", "the")
        ]
        months = [
            str(month)
            for month, names in enumerate(_MONTHS, 1)
            if len(words) == 1 and any(name.startswith(words[0]) for name in names.split())
        ]
        if len(months) != 1 or len(numbers) != 2:
            return {}
        day, year = numbers if len(numbers[0]) <= 2 else reversed(numbers)
        candidates = dict.fromkeys(orders, (year, months[0], day))
    return {order: found for order, parts in candidates.items() if (found := _date(*parts))}


def _date(year: str, month: str, day: str) -> date | None:
    century = {2: 1900 if int(year) > 68 else 2000, 4: 0}.get(len(year))
    try:
        return None if century is None else date(century + int(year), int(month), int(day))
    except ValueError:
        return None
