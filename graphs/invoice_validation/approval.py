"""What a person's approval pays: the amount due, less what was approved for the same bill.

It is worked out when the answer is recorded, so the order in which documents came does not count.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .bills import age_of, corrected_numbers, is_correction, is_same_bill
from .invoice import Invoice, squash
from .keys import key, loose, names_of, numbered_keys, numbers_of, referring_keys, supplier_key
from .ledger import Ledger
from .schema import invoice_of
from .terms import each_of, meaning

_ZERO = Decimal(0)


@dataclass(frozen=True)
class _Document:
    invoice: Invoice
    approved: Decimal | None
    """The amount for which it was approved, if it was."""


def amount_to_approve(row: Mapping[str, Any], ledger: Ledger) -> Decimal:
    """It is negative if a correction shows that too much has been paid."""
    invoice = invoice_of(row)
    family = _family(row["entry"], invoice, ledger)
    approved = [document for document in family if document.approved is not None]
    if any(is_same_bill(invoice, document.invoice) for document in approved) and not is_correction(
        invoice
    ):
        return _ZERO
    if invoice.is_credit:
        return invoice.to_pay
    due = invoice.to_pay
    if any(finding["rule"] == "prepayment" for finding in row["findings"]):
        due -= _not_deducted(invoice, ledger)
    versions = [document for document in family if not document.invoice.is_credit]
    if not any(map(is_correction, [invoice, *(document.invoice for document in versions)])):
        return due
    if any(is_correction(d.invoice) and age_of(d.invoice) > age_of(invoice) for d in approved):
        return _ZERO
    due -= sum((document.approved or _ZERO for document in approved), _ZERO)
    return due - _paid_elsewhere(invoice, versions, ledger) if is_correction(invoice) else due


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


def _paid_elsewhere(correction: Invoice, versions: Iterable[_Document], ledger: Ledger) -> Decimal:
    """How much of the original the books say was paid, other than by an approval here."""
    originals = [
        document
        for document in versions
        if not is_correction(document.invoice)
        and all(meaning("status", each) != "void" for each in each_of(document.invoice.status))
    ]
    approved = [document for document in originals if document.approved is not None]
    if not originals:  # the books may have listed only its payment
        cited = {*corrected_numbers(correction)} - {*numbers_of(correction)}
        payments = ledger.payments(numbered_keys(cited, names_of(correction)))
        return sum((abs(payment.to_pay) for payment in payments), _ZERO)
    invoices = (document.invoice for document in approved or originals)
    paid = ((i.total or _ZERO) - (i.prepaid or _ZERO) - i.to_pay for i in invoices)
    return max([_ZERO, *paid])
