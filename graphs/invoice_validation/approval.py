"""What a person's approval pays: the amount due, less what was approved for the same bill.

It is worked out when the answer is recorded, so the order in which documents came does not count.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from .bills import age_of, corrected_numbers, is_correction, is_same_bill
from .invoice import Invoice
from .keys import names_of, numbered_keys, numbers_of, referring_keys
from .ledger import Ledger
from .schema import invoice_of
from .terms import each_of, meaning

_ZERO = Decimal(0)


@dataclass(frozen=True)
class _Document:
    invoice: Invoice
    approved: Decimal | None
    """The amount for which it was approved, if it was."""


def amount_to_approve(entry: str, invoice: Invoice, ledger: Ledger) -> Decimal:
    """It is negative if a correction shows that too much has been paid."""
    family = _family(entry, invoice, ledger)
    versions = [document for document in family if not document.invoice.is_credit]
    if invoice.is_credit or not any(map(is_correction, [invoice, *(d.invoice for d in versions)])):
        copies = (d for d in family if is_same_bill(invoice, d.invoice))
        return _ZERO if any(d.approved is not None for d in copies) else invoice.to_pay
    later = (
        d for d in versions if is_correction(d.invoice) and age_of(d.invoice) > age_of(invoice)
    )
    if any(document.approved is not None for document in later):
        return _ZERO
    approved = sum((document.approved or _ZERO for document in family), _ZERO)
    return invoice.to_pay - approved - (_paid_elsewhere(versions) if is_correction(invoice) else 0)


def _family(entry: str, invoice: Invoice, ledger: Ledger) -> list[_Document]:
    """The other documents with its number, and all that correct or credit one of them."""
    names = names_of(invoice)
    found: dict[str, _Document] = {}
    asked = set[str]()
    numbers = {*numbers_of(invoice), *corrected_numbers(invoice)}
    while numbers:
        asked |= numbers
        rows = ledger.related(numbered_keys(numbers, names) + referring_keys(numbers, names))
        for other, row in rows.items():
            document = invoice_of(row)
            # A final invoice refers to its prepayment, and is a bill of its own.
            is_about_it = (
                document.is_credit or {*numbers_of(document), *corrected_numbers(document)} & asked
            )
            if other != entry and is_about_it and not row["replaced_by"]:
                amount = Decimal((row["review"] or {}).get("amount") or document.to_pay)
                found[other] = _Document(
                    document, amount if row["decision"] == "approved" else None
                )
        numbers = {
            n for member in found.values() for n in corrected_numbers(member.invoice)
        } - asked
    return list(found.values())


def _paid_elsewhere(versions: Iterable[_Document]) -> Decimal:
    """How much of the original the books say was paid, other than by an approval here."""
    originals = [
        document
        for document in versions
        if not is_correction(document.invoice)
        and all(meaning("status", each) != "void" for each in each_of(document.invoice.status))
    ]
    approved = [document for document in originals if document.approved is not None]
    invoices = (document.invoice for document in approved or originals)
    paid = ((i.total or _ZERO) - (i.prepaid or _ZERO) - i.to_pay for i in invoices)
    return max([_ZERO, *paid])
