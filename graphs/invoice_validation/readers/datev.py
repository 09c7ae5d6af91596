"""A DATEV posting batch (Buchungsstapel), whose rows are bookings between two accounts.

It is turned into a table of documents, by the fields of the DATEV format.

The supplier is the creditor's account number, which `--vendors` can list as `code`. Bookings
against bank or cash accounts are payments. Reversals, blocks and direct debits are held.
"""

import re
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any

from ..errors import Unreadable
from ..invoice import squash
from .grid import Grid
from .values import text_of

_NEEDED = {"konto", "gegenkonto", "sollhaben", "belegdatum"}
_ADDED = ["Kreditor", "Belegart", "Zahlungsart"]
# The fields that the added columns stand for, and those that never change what is owed.
_UNDERSTOOD = re.compile(
    "generalumkehr|zahlweise|(sepa)?mandatsreferenz|buschlussel|kurs|basisumsatz|wkzbasis|"
    "belegfeld2|geschaftspartnerbank|sachverhalt|zinssperre|beleg(link|info)|kost(2|menge|datum)|"
    "eu(land|steuersatz|mitglied)|abw|funktions|bu49|zusatzinformation|stuck|gewicht|forderungsart|"
    "veranlagungsjahr|zugeordnetefalligkeit|skonto(typ|sperre)|auftragsnummer|ustschlussel|"
    "erloskonto|herkunft|buchungsguid|festschreibung|leistungsdatum|datumzuord|steuersatz|land$|"
    "abrechnungsreferenz|bvv"
)
# Cash and banks begin so in one of the two standard charts of accounts.
_BANK_OR_CASH = ("10", "11", "12", "13", "146", "16", "17", "18")
_MEANS = {"1": "Lastschrift", "2": "Mahnung", "3": "Überweisung"}


@dataclass(frozen=True)
class _Header:
    """What the batch's first line says. A batch that was saved without it has the defaults."""

    year_begins: date | None = None
    ends: date | None = None
    digits: int | None = None
    """How long a ledger account is. A creditor's or a debtor's is one digit longer."""
    currency: str | None = None


def _header(cells: list[str]) -> _Header:
    fields = dict(enumerate(cells, 1))
    if fields.get(3) != "21":
        raise Unreadable(f"it is DATEV data of the kind {fields.get(4)!r}, and no Buchungsstapel")
    try:
        begins, ends = (datetime.strptime(fields[n], "%Y%m%d").date() for n in (13, 16))
        return _Header(begins, ends, int(fields[14]), fields.get(22) or "EUR")
    except (KeyError, ValueError):
        problem = "its DATEV header lacks the financial year, the length of accounts or the period"
        raise Unreadable(problem) from None


def as_documents(grid: Grid) -> Grid:
    """The bookings with a supplier, a type and whole dates each. Another grid stays as it is."""
    rows = grid.rows
    header = _Header()
    for index, (_, cells) in enumerate(rows[:5]):
        if text_of(cells[0]) in ("EXTF", "DTVF") and rows[index + 1 :]:
            header = _header([text_of(cell) or "" for cell in cells])
            rows = rows[index + 1 :]
            break
    (line, titles), *body = rows
    names = [re.sub("ohne.*|kennzeichen|kz$|gu$", "", squash(text_of(cell))) for cell in titles]
    if not set(names) >= _NEEDED:
        if header.digits:
            raise Unreadable("it is a DATEV batch without its accounts, its sides or its dates")
        return grid
    has_currency = "wkzumsatz" in names
    added = _ADDED + ["WKZ Umsatz"] * (not has_currency)
    table = [(line, [*added, *titles])]
    for line, cells in body:
        booking = dict.fromkeys(names, "")
        booking |= {name: text_of(cell) or "" for name, cell in zip(names, cells, strict=False)}
        first, changed = _document(booking, header)
        cells = [*cells, *[None] * (len(names) - len(cells))]
        for name in changed.keys() & names:
            cells[names.index(name)] = changed[name]
        table.append((line, [*first, *[header.currency] * (not has_currency), *cells]))
    understood = {len(added) + n for n, name in enumerate(names) if _UNDERSTOOD.match(name)}
    merged = [replace(cells, column=cells.column + len(added)) for cells in grid.merged]
    return replace(grid, rows=table, understood=understood, merged=merged)


def _document(booking: dict[str, str], header: _Header) -> tuple[list[Any], dict[str, Any]]:
    """The cells of the added columns, and new values for some of the booking's own."""
    account = booking["konto"].lstrip("0")
    contra = booking["gegenkonto"].lstrip("0")
    side = booking["sollhaben"].upper()
    is_first = _is_creditor(account, contra, header)
    creditor, other = (account, contra) if is_first else (contra, account)
    is_owed = side == ("H" if is_first else "S")  # S or H is said of the first account
    day = _date_in_year(booking["belegdatum"], header)
    if not (account and contra and side in ("S", "H")):
        kind = "unvollständige Buchung"
    elif not _is_creditor(creditor, other, header):
        # Without the header, two long accounts may be of any kind.
        is_sure = header.digits or min(len(account), len(contra)) < 5 or len(account) != len(contra)
        kind = "Journal" if is_sure else "Umbuchung"
    elif _is_reversal(booking):
        kind = "Generalumkehr"
    elif day and header.ends and day > header.ends:
        kind = "Buchung nach dem Ende des Stapels"
    else:
        kind = _kind(other.zfill(len(creditor) - 1), len(creditor), is_owed)
    means = _MEANS.get(booking.get("zahlweise", ""), booking.get("zahlweise"))
    if booking.get("sepamandatsreferenz") or booking.get("mandatsreferenz"):
        means = "Lastschrift"
    changed: dict[str, Any] = {"sollhaben": "H" if is_owed else "S"}
    changed["wkzumsatz"] = booking.get("wkzumsatz") or header.currency
    if day:
        changed["belegdatum"] = day
    for name in booking.keys() & {"falligkeit", "falligkeitsdatum"}:
        if re.fullmatch(r"\d{7,8}", due := booking[name]):  # a spreadsheet drops a leading zero
            changed[name] = f"{due[:-6]}.{due[-6:-4]}.{due[-4:]}"
    return [creditor, kind, means], changed


def _is_creditor(account: str, other: str, header: _Header) -> bool:
    digits = header.digits or max(len(other), len(account) - 1, 4)
    return account.isdecimal() and len(account) == digits + 1 and account[0] in "789"


def _is_reversal(booking: dict[str, str]) -> bool:
    """It has a field of its own, and before that it was the first digit of the posting key."""
    is_marked = booking.get("generalumkehr", "") not in ("", "0")
    return is_marked or bool(re.fullmatch(r"[2368]\d", booking.get("buschlussel", "")))


def _kind(other: str, creditor_digits: int, is_owed: bool) -> str:
    """What a booking on a creditor is, by its other account."""
    if len(other) >= creditor_digits:
        return "Umbuchung"
    if other.startswith("9"):
        return "Saldenvortrag"
    if other.startswith(_BANK_OR_CASH):
        return "Buchung gegen Bank oder Kasse" if is_owed else "Zahlung"
    return "Rechnung" if is_owed else "Gutschrift"


def _date_in_year(text: str, header: _Header) -> date | None:
    """A booking's date is its day and month, within the batch's financial year."""
    if not (header.year_begins and re.fullmatch(r"\d{3,4}", text)):
        return None
    day = int(text[:-2])
    month = int(text[-2:])
    begins = header.year_begins
    year = begins.year + ((month, day) < (begins.month, begins.day))
    try:
        return date(year, month, day)
    except ValueError:
        return None
