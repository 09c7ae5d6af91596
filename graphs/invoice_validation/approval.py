"""What a person's approval pays: the amount due, less what was paid for the same bill.

It is worked out when the answer is recorded, so the order in which documents came does not count.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .bills import age_of, corrected_numbers, is_correction, is_same_bill
from .invoice import Invoice, squash
from .keys import all_names_of, key, loose, numbered_keys, numbers_of, referring_keys, supplier_key
from .ledger import Ledger
from .schema import invoice_of
from .terms import each_of, meaning

_ZERO = Decimal(0)


@dataclass(frozen=True)
class _Document:
    invoice: Invoice
    is_approved: bool
    amount: Decimal
    """What its approval pays."""


def amount_to_approve(row: Mapping[str, Any], ledger: Ledger) -> Decimal:
    """It is negative if a correction shows that too much has been paid."""
    invoice = invoice_of(row)
    family = _family(row["entry"], invoice, ledger)
    approved = [document.invoice for document in family if document.is_approved]
    corrections = list(filter(is_correction, approved))
    if not invoice.is_credit and any(age_of(other) >= age_of(invoice) for other in corrections):
        return _ZERO
    if is_correction(invoice):
        return invoice.to_pay - _paid_before(invoice, family, ledger)
    if any(is_same_bill(invoice, other) for other in approved):
        return _ZERO
    if any(finding["rule"] == "prepayment" for finding in row["findings"]):
        return max(invoice.to_pay - _not_deducted(invoice, ledger), _ZERO)
    return invoice.to_pay


def _family(entry: str, invoice: Invoice, ledger: Ledger) -> list[_Document]:
    """The other documents with its number, and all that correct or credit one of them."""
    names = all_names_of(invoice)
    found: dict[str, _Document] = {}
    asked = set[str]()
    numbers = {*numbers_of(invoice), *corrected_numbers(invoice)}
    while numbers:
        asked |= numbers
        rows = ledger.related(numbered_keys(numbers, names) + referring_keys(numbers, names))
        for other, row in rows.items():
            document = invoice_of(row)
            if other != entry and not row["replaced_by"] and _belongs(document, asked):
                amount = Decimal((row["review"] or {}).get("amount") or document.to_pay)
                found[other] = _Document(document, row["decision"] == "approved", amount)
        numbers = {
            n for member in found.values() for n in corrected_numbers(member.invoice)
        } - asked
    return list(found.values())


def _belongs(document: Invoice, numbers: set[str]) -> bool:
    """A final invoice also refers to another, and yet is a bill of its own."""
    if meaning("type", document.document_type) == "payment":
        return False
    own = {*numbers_of(document), *corrected_numbers(document)}
    return document.is_credit or bool(own & numbers)


def _paid_before(correction: Invoice, family: list[_Document], ledger: Ledger) -> Decimal:
    """What has been paid on the earlier versions of a bill, less what was credited."""
    versions = [document for document in family if not document.invoice.is_credit]
    credits = [document for document in family if document.invoice.is_credit]
    invoices = [correction, *(document.invoice for document in versions)]
    numbers = {n for each in invoices for n in (*numbers_of(each), *corrected_numbers(each))}
    payments = ledger.payments(numbered_keys(numbers, all_names_of(correction)))
    # The books' payments may be the very ones that were approved here.
    by_books = sum((abs(payment.to_pay) for payment in payments), _ZERO)
    by_ledger = _approved(versions) + _paid_elsewhere(versions)
    return max(by_books, by_ledger) + _approved(credits)


def _approved(documents: Iterable[_Document]) -> Decimal:
    return sum((document.amount for document in documents if document.is_approved), _ZERO)


def _paid_elsewhere(versions: Iterable[_Document]) -> Decimal:
    """How much of the original was no longer due when it came."""
    originals = [
        document
        for document in versions
        if not is_correction(document.invoice)
        and all(meaning("status", each) != "void" for each in each_of(document.invoice.status))
    ]
    approved = [document for document in originals if document.is_approved]
    invoices = (document.invoice for document in approved or originals)
    paid = ((i.total or _ZERO) - (i.prepaid or _ZERO) - i.to_pay for i in invoices)
    return max([_ZERO, *paid])


def _not_deducted(final: Invoice, ledger: Ledger) -> Decimal:
    """What was approved in advance on its order or its references, and no invoice has deducted."""
    cited = set(map(loose, final.refers_to))
    left = -(final.prepaid or _ZERO)
    for row in ledger.related([key("prepayment", supplier_key(final.supplier))]).values():
        other = invoice_of(row)
        is_on_order = final.order and squash(other.order) == squash(final.order)
        if row["decision"] != "approved" or row["replaced_by"]:
            continue
        if is_on_order or loose(other.number) in cited:
            is_advance = meaning("type", other.document_type) == "prepayment"
            left += (other.total or _ZERO) if is_advance else -(other.prepaid or _ZERO)
    return max(left, _ZERO)
