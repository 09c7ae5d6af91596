"""Which column of a table holds which field."""

import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from stdnum import iban

from ..errors import CannotRun
from ..invoice import squash
from .values import amount_readings, currency_in, text_of

Names = Mapping[str, str]
"""For each field, its headers, separated by commas, the surest first."""

INVOICE_NAMES: Names = tomllib.loads(Path(__file__).with_name("headers.toml").read_text("utf-8"))
_EXTRAS = ("freight", "discount", "debit", "credit", "amount_due", "paid")
AMOUNTS = ("total", "net", "tax", "line_amount", "price", "quantity", *_EXTRAS)
_Cells = Callable[[int], list[str]]
SEVERAL = ("coding", "status", "means", "block", "settled")
"""The fields that are read from every column that has one of their headers."""
INVOICE_WORDS = "inv|bill|rech|fact"
"""A pattern for the headers which say that their numbers are those of invoices."""
_RATE = re.compile(r"\d[\d.,]*\s?%")
_WITH_RATE = 1000
_FILLER = re.compile("del?|du?|la|of|[ie]n|at|the|sterling|euros?")


def _key(header: Any) -> str:
    """`Amount in Sterling £`, `AMOUNT (GBP)` and `amount` are one header."""
    if not isinstance(header, str) or len(header) > 100:
        return ""
    header = re.sub(r"(?i)^(invoice|order) lines?/", "line ", header)
    words = re.findall(r"[^\W_]+|%", header.replace("º", "o").casefold())
    kept = [w for w in words if not _FILLER.fullmatch(w) and not currency_in(w.upper())]
    # A rate is not an amount.
    return "" if "%" in words else squash("".join(kept)).replace("ae", "a").replace("ue", "u")


class Headers:
    def __init__(
        self, names: Names, chosen: Mapping[str, str], ignored: Collection[str] = ()
    ) -> None:
        self._names = names
        self._ignored = {squash(header) or header for header in ignored}
        self._chosen = {squash(header) or header: field for field, header in chosen.items()}
        self.used: set[str] = set()
        """The fields that were found under the header that the user chose."""
        self.layouts: dict[str, list[str]] = {}
        """In words, which columns were taken, and the files of which that is true."""
        self._known = {
            _key(name): (field, rank)
            for field, listed in names.items()
            for rank, name in reversed(list(enumerate(listed.split(","))))
        }

    def is_ignored(self, header: str) -> bool:
        return (squash(header) or header) in self._ignored

    def field_of(self, header: str) -> str | None:
        found = self._field(header)
        return found[0] if found else None

    def _field(self, cell: Any) -> tuple[str, int] | None:
        if not isinstance(cell, str) or len(cell) > 200 or self.is_ignored(cell):
            return None
        if field := self._chosen.get(squash(cell) or cell):
            return field, -1
        if (plain := _RATE.sub("", cell)) != cell:  # as in "VAT @ 20%"
            field, _ = self._known.get(_key(plain), ("", 0))
            return (field, _WITH_RATE) if field in ("tax", "total") else None
        return self._known.get(key) if (key := _key(cell)) else None

    def columns_of(self, field: str, header: list[Any], *, chosen: bool = False) -> list[int]:
        found = enumerate(map(self._field, header))
        return [i for i, f in found if f and f[0] == field and (f[1] < 0 or not chosen)]

    def score(self, cells: list[Any]) -> int:
        return len({found[0] for cell in cells if (found := self._field(cell))})

    def locate(self, header: list[Any], body: list[list[Any]], label: str) -> dict[str, int]:
        """The column of each field. Two that claim one equally must agree, or the user chooses."""

        def cells(index: int) -> list[str]:
            return [text for row in body if row[index:] and (text := text_of(row[index]))]

        def is_weak(field: str, index: int) -> bool:
            """An empty column gives way to another, and supplier codes give way to names."""
            named = [i for i in self.columns_of(field, header) if "name" in header[i].lower()]
            may_be_codes = field == "supplier" and named and index not in named
            return all(may_be_codes and re.fullmatch(r"[-A-Z\d]+", text) for text in cells(index))

        best: dict[str, tuple[int, int]] = {}
        claims = [(*found, i) for i, cell in enumerate(header) if (found := self._field(cell))]
        rivals = Counter(field for field, _, _ in claims)
        claims.sort(key=lambda c: (c[1] >= 0 and rivals[c[0]] > 1 and is_weak(c[0], c[2]), c))
        for field, rank, index in claims:
            if rank == _WITH_RATE and rivals[field] > 1:
                continue  # the tax at one of several rates
            first_rank, first = best.setdefault(field, (rank, index))
            is_tie = first != index and first_rank == rank and field not in SEVERAL
            if is_tie and cells(index) and cells(first) != cells(index):
                raise CannotRun(
                    f"{label}: the columns {header[first]!r} and {header[index]!r} could both be "
                    f"the {field}. Choose with --column {field}=HEADER, or rename one."
                )
        self.used |= {field for field, (rank, _) in best.items() if rank < 0}
        columns = {field: index for field, (_, index) in best.items()}
        _settle_amounts(columns, cells)
        columns.pop("balance", None)  # it may be this invoice's, or the whole account's
        # A list of payments has only their day. `doubtful_total` asks whether they were made.
        settled = header[columns["settled"]] if "settled" in columns else None
        if "date" not in columns and _key(settled) == "paymentdate":
            columns["date"] = columns.pop("settled")
        self._settle_identifiers(columns, header, cells)
        return columns

    def _settle_identifiers(
        self, columns: dict[str, int], header: list[Any], cells: _Cells
    ) -> None:
        def spare(field: str, word: str) -> list[int]:
            found = self.columns_of(field, header)
            return [i for i in found if i not in columns.values() and word in header[i].lower()]

        def is_named(field: str, pattern: str) -> bool:
            return field in columns and bool(re.search(pattern, header[columns[field]], re.I))

        # Alone, "Account number" is as likely a ledger's.
        if "sort_code" not in columns and not is_named("account_number", "bank"):
            columns.pop("account_number", None)
        if is_named("total", "local") and (local := spare("currency", "local")):
            columns["currency"] = local[0]
        # Beside a system's own number for a document, the reference is the supplier's number.
        if not is_named("number", INVOICE_WORDS) and (references := spare("number", "ref")):
            columns["reference"] = references[0]
        # No account may go unchecked just because its header is unusual.
        for index in range(len(header)) if "iban" in self._names.keys() - columns.keys() else ():
            if self.is_ignored(header[index]):
                continue
            if index not in columns.values() and any(map(_is_account, cells(index)[:500])):
                columns.setdefault("iban", index)


def _settle_amounts(columns: dict[str, int], cells: _Cells) -> None:
    if "paid" in columns:
        texts = {*cells(columns["paid"])} - {"-"}
        if not any(map(amount_readings, texts - {"0", "1"})) and texts - {"0"}:
            columns["settled"] = columns.pop("paid")
    has_parts = bool(columns.keys() & {"net", "line_amount", "price"})
    if "total" in columns and has_parts and not cells(columns["total"]):
        del columns["total"]
    # A table may give only what is due, or what was paid.
    if "total" not in columns and "amount_due" in columns and not columns.keys() >= {"net", "tax"}:
        columns["total"] = columns.pop("amount_due")
    elif "total" not in columns and "paid" in columns and not has_parts:
        columns["total"] = columns.pop("paid")
    # Such as "Shipping: by air", or "Discount: 5%".
    for field in columns.keys() & {"freight", "discount", "debit", "credit"}:
        if not all(amount_readings(text) or len(text) < 2 for text in cells(columns[field])):
            del columns[field]
    if len(sides := columns.keys() & {"debit", "credit"}) == 1:
        del columns[sides.pop()]


def _is_account(text: str) -> bool:
    return bool(re.fullmatch(r"\d\d-\d\d-\d\d\W+\d{8}", text) or iban.is_valid(text, False))
