"""The keys under which invoices find each other, in a batch and in the ledger's index.

An invoice leaves some keys and seeks others. Two are related if one seeks what the other left.
After a change to what an invoice leaves, empty the table `lookup`. The next run fills it again.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .invoice import Invoice, money, squash

_LEGAL_FORMS = re.compile(
    r"^the\s+|([\s,&]+(and|co|company|corp|corporation|inc|incorporated|ltd|limited|plc|llp|llc|lp"
    r"|pty|gmbh|mbh|ag|kg|ohg|ug|se|ek|sarl|sas|sa|slu?|srl|spa|bv|nv|ab|oy))+$"
)
# What is added to a number to send it again: "INV-42A", "INV-42 copy", "INV-42/1", "INV-42-R2".
_SUFFIX = re.compile(r"(?<=\d)(\D+|\D+\d{1,2}\W*)$")
# Patterns see only this much of a name or a number, so that a long one cannot stall them.
_COMPARED = 200

Way = tuple[object, ...]
"""One way to be alike: its name, and the values that must be equal."""


def key(*parts: object) -> str:
    return "|".join(map(str, parts))


def keys_of(owners: Iterable[str], ways: Iterable[Way]) -> list[str]:
    """A key for each owner and each way, apart from the ways that lack a value."""
    ends = [key(*way) for way in ways if None not in way]
    return [f"{owner}|{end}" for end in ends for owner in owners]


@lru_cache(maxsize=4096)
def supplier_key(name: str | None) -> str:
    plain = re.sub(r"[.()]", "", (name or "")[:_COMPARED].casefold().strip())
    return squash(_LEGAL_FORMS.sub("", plain).replace("&", "and")) or squash(plain)


def account_key(account: str) -> str:
    """A UK IBAN ends with its sort code and account number."""
    return re.sub(r"^gb\d\d[a-z]{4}(?=\d{14}$)", "", squash(account))


@lru_cache(maxsize=4096)
def loose(number: str | None) -> str | None:
    """INV-0042 and inv 42 are one number."""
    return squash(re.sub(r"(?<!\d)0+(?=\d)", "", (number or "")[:_COMPARED])) or None


def names_of(invoice: Invoice) -> list[str]:
    """What the invoice itself calls its supplier: a name, and perhaps a VAT number."""
    return [supplier_key(invoice.supplier), *filter(None, [squash(invoice.vat_id)])]


def all_names_of(invoice: Invoice) -> list[str]:
    """Its own names, and those that the vendor list had for its supplier when it was recorded."""
    return [*names_of(invoice), *invoice.origin.vendor_names]


def reference_of(invoice: Invoice) -> str | None:
    """The supplier's own number beside the books', unless that column holds a mere word."""
    return loose(invoice.reference) if re.search(r"\d", invoice.reference or "") else None


def numbers_of(invoice: Invoice) -> list[str]:
    return list(filter(None, (loose(invoice.number), reference_of(invoice))))


def size_of(invoice: Invoice) -> str | None:
    """The total without its sign."""
    return money(invoice.total and abs(invoice.total))


def same_keys(invoice: Invoice, names: Sequence[str]) -> list[str]:
    """The keys of invoices with this very number, the closest first. They are sought and left."""
    number = (invoice.number or "").casefold() or None
    size = size_of(invoice)
    ways = [("same", number, size, invoice.date), ("same", number, size), ("same", number)]
    return keys_of(names, ways)


def like_keys(invoice: Invoice, names: Sequence[str]) -> list[str]:
    """The keys that it seeks, to find invoices that may be this one in another form."""
    reference = reference_of(invoice)
    ways = [
        *_shared_ways(invoice),
        # Two numbers that share a stem are alike only if one of them is that stem.
        ("number", _stem(invoice)),
        ("stem", loose(invoice.number)),
        # The books give a bill a number of their own, and keep the supplier's as its reference.
        ("number", reference),
        ("reference", loose(invoice.number)),
    ]
    unsure = "unnamed" if _is_named(invoice) else "anyone"
    return keys_of(names, ways) + _under_another_name(invoice, [unsure])


def left_keys(invoice: Invoice) -> list[str]:
    """The keys that it leaves for `like_keys` and `referring_keys`."""
    ways = [*_shared_ways(invoice), ("stem", _stem(invoice)), ("reference", reference_of(invoice))]
    ways += [("refers to", loose(number)) for number in invoice.refers_to]
    unsure = ["anyone"] if _is_named(invoice) else ["anyone", "unnamed"]
    return keys_of(names_of(invoice), ways) + _under_another_name(invoice, unsure)


def referring_keys(numbers: Iterable[str], names: Sequence[str]) -> list[str]:
    """The keys of the documents that refer to one of these loose numbers."""
    return keys_of(names, [("refers to", number) for number in numbers])


def numbered_keys(numbers: Iterable[str], names: Sequence[str]) -> list[str]:
    """The keys of the documents that have one of these loose numbers, also as their reference."""
    return keys_of(names, [(way, number) for number in numbers for way in ("number", "reference")])


def _shared_ways(invoice: Invoice) -> list[Way]:
    number = (invoice.number or "")[:_COMPARED]
    size = size_of(invoice)
    day = invoice.date or (None if number else "")
    return [
        ("number", loose(number)),
        ("number", squash(number) or None),
        ("digits", loose(re.sub(r"^\D+|\D+$", "", number)), size),
        ("reference", reference_of(invoice), size),
        ("reference", reference_of(invoice) and squash(invoice.reference), size),
        ("day", day, size, invoice.currency or ""),
    ]


def _stem(invoice: Invoice) -> str | None:
    stem = loose(_SUFFIX.sub("", (invoice.number or "")[:_COMPARED]))
    return None if stem == loose(invoice.number) else stem


def _is_named(invoice: Invoice) -> bool:
    return supplier_key(invoice.supplier).isalpha()


def _under_another_name(invoice: Invoice, unsure: list[str]) -> list[str]:
    """With one number and total, a supplier may be misspelt, given by its code, or left out."""
    name = supplier_key(invoice.supplier)
    first_word = squash((invoice.supplier or "").partition(" ")[0])
    owners = [*unsure, *(key("account", account_key(account)) for account in invoice.accounts)]
    if _is_named(invoice):
        owners.append(key("first word", first_word))
    if invoice.date:
        owners.append(key("initial", name[:1], invoice.date))
    return keys_of(owners, [("bill", number, size_of(invoice)) for number in numbers_of(invoice)])
