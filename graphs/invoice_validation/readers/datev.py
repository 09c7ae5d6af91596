"""A DATEV posting batch, whose rows are bookings between two accounts."""

import re
from dataclasses import replace

from ..invoice import squash
from .grid import Grid
from .values import text_of

_NEEDED = ("konto", "gegenkonto", "sollhaben", "belegdatum")
_CREDITOR = re.compile(r"[7-9]\d{4,}")
_BANK_OR_CASH = re.compile(r"1[0-36-8]\d\d0*")  # in both standard charts of accounts


def as_documents(grid: Grid) -> Grid:
    """The bookings with a supplier, a type and a whole date each. Another grid stays as it is."""
    first = [text_of(cell) or "" for cell in grid.rows[0][1]]
    start = first[14] if first[15:] and first[0] in ("EXTF", "DTVF") else ""
    (line, header), *body = grid.rows[bool(start) :] or grid.rows
    names = [re.sub("ohne.*|kennzeichen|kz", "", squash(text_of(cell))) for cell in header]
    if not set(_NEEDED) <= set(names):
        return grid
    account, contra, side, day = map(names.index, _NEEDED)
    rows = [(line, ["Kreditor", "Belegart", *header])]
    for line, row in body:
        cells = [*row, *[None] * (len(header) - len(row))]
        one, other, mark, when = (text_of(cells[i]) or "" for i in (account, contra, side, day))
        # S or H is said of the first account.
        is_owed = (mark.upper() == "H") == bool(_CREDITOR.fullmatch(one))
        creditor, other = (one, other) if _CREDITOR.fullmatch(one) else (other, one)
        kind = "Rechnung" if is_owed else "Gutschrift"
        kind = "Zahlung" if _BANK_OR_CASH.fullmatch(other) else kind
        cells[side] = "H" if is_owed else "S"
        if start and len(when) in (3, 4):
            year = int(start[:4]) + (when[-2:] < start[4:6]) if start.isdecimal() else ""
            cells[day] = f"{when[:-2]}.{when[-2:]}.{year}"
        rows.append((line, [creditor, kind if _CREDITOR.fullmatch(creditor) else "SA", *cells]))
    return replace(grid, rows=rows)
