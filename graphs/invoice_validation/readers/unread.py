"""Which of the columns that no field took could change what is due.

A number, a flag or a word about payment could, unless the header shows that it is something else.
Other text is left to the checks and the model.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..invoice import squash
from ..terms import PAYABLE, has_warning, meaning, words_of
from .values import NO, YES, amount_readings, is_error, is_placeholder


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile("|".join(rf"\b(?:{word})\b" for word in pattern.split()))


# These patterns are for a header's words, in lower case and without accents.
_ABOUT_PAYMENT = _words(
    r"""\w*(status|statut|estado|stato|статус|状态)\w* situacao stan state stage workflow approval
    approved authori[sz]ed (pre|un)?paid payments payable owed? owing hold held stop\w* block\w*
    disput\w* revers\w* cancel\w* void\w* delet\w* clear(ed|ing) settle\w* reconciled refund\w*
    retention retain\w* withh\w* deduct\w* method mode means mandate card\w* cheque check debit
    autopay test duplicate quot\w* valid betaal\w* pay[ea]e?s? pagad[ao] reglement forma
    \w*(bezahlt|sperre|storn|mandat|freigabe|freigegeben|zahlweise|zahlweg|zahlart|ausgleich)\w*
    zahlungs(art|weise|weg|methode|mittel) customer client kunde debitor cliente"""
)
_KIND = _words(r"\w*(type|typ|tipo) kind (beleg|dokument|rechnungs|vorgangs)?art nature soort")
_KIND_OF_SOMETHING_ELSE = _words(
    "tax vat expense cost account item line product service supplier vendor entity address file"
)
_NO_MONEY = _words(
    r"""no nr num number id ids code ref reference key line row seq page \w*(nummer|nr) numero year
    quarter period month week days? age aging ageing date time terms created modified updated phone
    fax mobile tel\w* zip postcode postal plz address\w* street account centre center job dept
    assignment (geschafts)?jahr monat periode \w*datum fecha"""
)
_MEASURE = re.compile(
    r"(^|(currency|exchange|fx) )rate$|\b(qty|quantity|weight|hours|kurs|steuersatz)$"
)
# A zero under one of these changes nothing. Under "Left" it would mean that all is paid.
_ADJUSTMENT = re.compile("(entity |amount )?(adjustment|rounding|rundung|credited|discount.*)")
_APPROVAL = _words("approved authori[sz]ed freigegeben")
_HARMLESS_FLAG = _words("billable attachments?")
_NOTES = _words("notes? comments? remarks? bemerkung notiz kommentar")
_RATE = _words("rate percent percentage pct")
_TAX = _words("tax vat gst mwst ust tva iva")
_MONEY = _words(
    r"""amount amt total balance sum value due open outstanding remaining left credit fees?
    charges? \w*(betrag|summe) saldo montant importe"""
)


@lru_cache(maxsize=1024)
def _plain(header: str) -> str:
    return words_of(header[:200].replace("%", " percent ").replace("#", " no "))


def is_about_tax(header: str) -> bool:
    return bool(_TAX.search(_plain(header)))


def _asks_to_be_paid(text: str) -> bool:
    return any(meaning(field, text) in meanings[:1] for field, meanings in PAYABLE.items())


def _is_about_payment(words: str) -> bool:
    # Who approved it, or our number as the supplier's customer, changes nothing.
    if re.search(r"\bapproved by\b|\b(customer|client) (no|number|id|ref\w*|account)\b", words):
        return False
    is_kind = _KIND.search(words) and not _KIND_OF_SOMETHING_ELSE.search(words)
    return bool(is_kind or _ABOUT_PAYMENT.search(words))


def _may_be_money(words: str, text: str) -> bool:
    """Whether a figure under a header may be money. Numbers, years and days have no cents."""
    if _MEASURE.search(words) or (_RATE.search(words) and _TAX.search(words)):
        return False
    if re.search(r"[.,]\d\d$|[£$€]", text) or "to date" in words:
        return True
    is_days = re.search(r"\b(days|date|terms)\b|^past due$", words)
    return not is_days and bool(_MONEY.search(words) or not _NO_MONEY.search(words))


def _is_flag(text: str) -> bool:
    """Yes or no, in a word or in a mark such as a tick."""
    return squash(text) in YES | NO or (not squash(text) and bool(text.strip("-–—. ")))


def could_matter(header: str, text: str) -> bool:
    """Whether this text, under this header, could change what is due."""
    words = _plain(header)
    if is_error(text) or has_warning(text):
        return True
    if _is_flag(text):
        is_approved = _APPROVAL.fullmatch(words) and squash(text) in YES - {"x"}
        return not (is_approved or _HARMLESS_FLAG.search(words))
    if _is_about_payment(words):
        return not is_placeholder(text) and (text.isdecimal() or not _asks_to_be_paid(text))
    if amounts := amount_readings(text.rstrip("% ")):
        is_no_adjustment = _ADJUSTMENT.fullmatch(words) and not any(amounts.values())
        return _may_be_money(words, text) and not is_no_adjustment
    is_stopped = meaning("status", text) not in (None, *PAYABLE["status"])
    is_paid_otherwise = meaning("means", text) not in (None, *PAYABLE["means"])
    is_no_bill = len(text) > 3 and meaning("type", text) in ("payment", "credit", "correction")
    has_amount = bool(
        _MONEY.search(words) and _may_be_money(words, text) and re.search(r"\d", text)
    )
    return is_stopped or is_paid_otherwise or is_no_bill or has_amount


def rows_in_doubt(header: str, texts: Sequence[str | None]) -> list[bool]:
    """For each cell of a column, whether its row must be held.

    In a column of money or flags an empty cell says something too, such as "not approved".
    """
    stated = list(filter(None, texts))
    if not header.strip() and stated == [str(n) for n in _counting_from(stated)]:
        return [False] * len(texts)  # the numbers of the rows
    verdicts = {text: could_matter(header, text) for text in set(stated)}
    words = _plain(header)
    figures = sum(verdicts[text] for text in stated if _is_flag(text) or amount_readings(text))
    is_column_of_them = 2 * figures > len(stated) and not _NOTES.search(words)
    is_empty_in_doubt = bool(stated) and _is_about_payment(words)
    is_approval = _APPROVAL.fullmatch(words)
    return [
        (is_column_of_them and not is_approval) or verdicts.get(text or "", is_empty_in_doubt)
        for text in texts
    ]


def _counting_from(texts: Sequence[str]) -> range:
    start = int(texts[0] == "1") if texts else 0
    return range(start, start + len(texts))
