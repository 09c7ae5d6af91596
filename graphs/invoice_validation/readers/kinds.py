"""Which of a table's documents are invoices, which are credit notes, and which are neither.

Beside bills, payments and sales are not listed, and get a note. With types, every sign is reversed
if most invoices are negative. With none, a negative total is a credit note, and the run stops for
`--sign` if most are negative. A debit with no type is held, since it may be a payment.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from ..invoice import Finding, Invoice, review, squash
from ..terms import meaning
from .options import ReadOptions
from .table import Table

_BILLS = ("bill", "prepayment", "instalment", "correction")
# A type that is not known is held. If a person approves it, it must still have the right sign.
_CREDIT_WORDS = re.compile("credit(?!card|or|ed)|gutschrift|avoir|abono|refund")
# A title such as "Credit notes" comes as a status. A status such as "Credit hold" is a bill's.
_CREDIT_NOTES = re.compile("creditnote|gutschrift")
# How Odoo, Xero and others number their own documents.
_OWN_NUMBERS = {
    "BILL/": "bill",
    "RBILL/": "credit note",
    "INV/": "sales invoice",
    "RINV/": "sales credit note",
    "PO-": "purchase order",
    "QU-": "quote",
}


@dataclass
class Documents:
    invoices: list[Invoice] = field(default_factory=list)
    payments: list[Invoice] = field(default_factory=list)


def sort_documents(
    documents: list[Invoice], table: Table, options: ReadOptions, notices: list[str]
) -> Documents:
    """The invoices, credit notes and payments, each told from the others by type and sign."""
    kinds = [meaning("type", document.document_type) for document in documents]
    has_bills = any(kind in (*_BILLS, "credit") for kind in kinds)
    # Where QuickBooks says "Bill" for a purchase, it says "Invoice" for a sale.
    says_bill = any(squash(document.document_type) == "bill" for document in documents)
    found = Documents()
    passed_over = []
    for document, kind in zip(documents, kinds, strict=True):
        if kind == "payment" and "amount_due" not in table.fields:
            found.payments.append(document.model_copy())
        # With no bill beside them, the word may mean something else in this table.
        if kind in ("payment", "unrelated") and has_bills:
            passed_over.append(f"{document.source} ({document.document_type})")
            continue
        if says_bill and squash(document.document_type) in ("invoice", "creditmemo"):
            message = f"Beside bills, the type {document.document_type} may mean a sale."
            document.problems.append(review("document_type", message))
        document.document_type = document.document_type or _implied_type(document, table, has_bills)
        document.problems += _may_be_an_order(document, table)
        found.invoices.append(document)
    _settle_signs(found.invoices, table, options)
    if passed_over:
        listed = ", ".join(passed_over[:5]) + ", …" * (len(passed_over) > 5)
        notices.append(f"Not read, as no invoice or credit note ({len(passed_over)}): {listed}")
    return found


def _implied_type(document: Invoice, table: Table, others_have_one: bool) -> str | None:
    """What else says which type it has, where no cell does."""
    if others_have_one:
        return "(empty)"
    if "number" in table.chosen or table.has_invoice_numbers:
        return None
    number = document.number or ""
    by_number = (kind for start, kind in _OWN_NUMBERS.items() if number.startswith(start))
    return next(by_number, None)


def _may_be_an_order(document: Invoice, table: Table) -> list[Finding]:
    """A list of orders has their numbers, and beside those at most a reference."""
    header = table.headers.get("number", "")
    is_sure = document.document_type or "number" in table.chosen or table.has_invoice_numbers
    is_mere_reference = squash(header).startswith("ref") or document.number == document.order
    if is_sure or not (document.order and document.number and is_mere_reference):
        return []
    advice = f"If {header!r} has the numbers of invoices, use --column 'number={header}'."
    return [review("document_type", f"It may be a purchase order. {advice}")]


def _settle_signs(documents: list[Invoice], table: Table, options: ReadOptions) -> None:
    """Give bills a positive total, and mark the credit notes."""
    kinds = [meaning("type", document.document_type) for document in documents]
    signs = Counter((k, d.total > 0) for k, d in zip(kinds, documents, strict=True) if d.total)
    has_types = any(kind in (*_BILLS, "credit") for kind in kinds)
    if options.sign:
        is_negative = options.sign == "negative"
    elif has_types:
        is_negative = signs["bill", False] > signs["bill", True]
    else:
        is_negative = "signed" in squash(table.headers.get("total"))
    most_credit_notes = max(signs[None, True] - table.has_sides, not table.has_sides)
    is_settled = bool(options.sign) or is_negative or has_types or "type" in table.fields
    is_unsure = not is_settled and signs[None, False] > most_credit_notes
    for document, kind in zip(documents, kinds, strict=True):
        if document.total and (is_negative or table.has_sides):
            total = document.total = -document.total if is_negative else document.total
            for name in ("net", "tax", "amount_due"):
                setattr(document, name, (part := getattr(document, name)) and part.copy_sign(total))
        is_called_credit = bool(
            _CREDIT_WORDS.search(squash(document.document_type))
            or _CREDIT_NOTES.search(squash(document.status))
        )
        document.is_credit = kind == "credit" or is_called_credit or (document.total or 0) < 0
        if is_unsure:
            message = "Most totals are negative or debits, so invoices may be too."
            message += " Say which sign an invoice has with --sign negative or --sign positive."
            document.problems.append(review("sign", message))
        elif document.is_credit and kind != "credit" and (kind or table.has_sides):
            message = "Its sign or its debit column says that it is a credit note or a payment."
            document.problems.append(review("document_type", message))
