"""Which of a table's documents are invoices, which are credit notes, and which are neither."""

import re
from collections import Counter

from ..invoice import Finding, Invoice, squash
from .options import ReadOptions
from .table import Table

# In words, and in the codes of Sage, SAP, Xero and Odoo. The first that fits counts.
_KINDS = {
    "unclear": r"ka|.*(cancel|revers|storn|void).*",
    "other": r"p[padr]|s[icrap]|b[pr]|j[cd]|kz|zp|.*(payment|zahlung|pmt|paiement|pago).*|bacs|"
    r"directdebit|standingorder|che(que|ck)|.*transfer|lastschrift|"
    r"(accrec|outinv|outref|sales|customer|ausgangs|purchaseorder|quot|proforma|journal|remit).*",
    "credit": r"pc|kg|cr?n|381|.*(credit(?!card|or)|gutschrift|avoir|abono|rectificativa|refund).*",
    "invoice": r"pi|k[rn]|re|inv|380|accpay|(vendor|supplier)?bill|.*(invoice|rechnung|factur).*",
}
_ODOO_NUMBERS = {"BILL": "invoice", "RBILL": "credit"}


def _kind(stated: str | None, number: str | None) -> str | None:
    kinds = (kind for kind, words in _KINDS.items() if re.fullmatch(words, squash(stated)))
    return next(kinds, None) or _ODOO_NUMBERS.get((number or "").partition("/")[0])


def payable(
    typed: list[tuple[str | None, Invoice]], table: Table, options: ReadOptions, notices: list[str]
) -> list[Invoice]:
    """The invoices and credit notes, each told from the other by its type and its sign."""
    found = [(_kind(stated, invoice.number), stated, invoice) for stated, invoice in typed]
    signs = Counter((kind, invoice.total > 0) for kind, _, invoice in found if invoice.total)
    has_types = any(kind in ("invoice", "credit") for kind, _, _ in found)
    has_bills = any(squash(stated) == "bill" for stated, _ in typed)
    has_sides = "side" in table.fields or {"debit", "credit"} <= {*table.fields}
    is_negative = signs["invoice", False] > signs["invoice", True]
    is_negative |= not has_types and "signed" in squash(table.headers.get("total"))
    is_negative = options.sign == "negative" if options.sign else is_negative
    is_unsure = signs[None, False] > max(signs[None, True] - has_sides, not has_sides)
    is_unsure &= not (options.sign or is_negative or has_types)
    invoices = []
    passed_over = []
    for kind, stated, invoice in found:
        if kind == "other" and has_types:
            passed_over.append(f"{invoice.source} ({stated})")
            continue
        if invoice.total and (is_negative or has_sides):
            total = invoice.total = -invoice.total if is_negative else invoice.total
            for name in ("net", "tax", "amount_due"):
                setattr(invoice, name, (part := getattr(invoice, name)) and part.copy_sign(total))
        invoice.is_credit = kind == "credit" or (invoice.total or 0) < 0
        rule = "document_type"
        doubt = None
        is_sale = has_bills and squash(stated) in ("invoice", "creditmemo")  # as in QuickBooks
        if is_unsure:
            rule = "sign"
            doubt = "Most totals are negative or debits, so invoices may be too."
            doubt += " Say which sign an invoice has with --sign negative or --sign positive."
        elif kind in ("other", "unclear") or (stated and has_types and not kind) or is_sale:
            doubt = f"Its type is {stated}, so it may not be a bill to pay."
        elif invoice.is_credit and kind != "credit" and (kind or has_sides):
            doubt = "Its sign or its debit column says that it is a credit note or a payment."
        if doubt:
            invoice.problems.append(Finding(rule=rule, severity="review", message=doubt))
        invoices.append(invoice)
    if passed_over:
        listed = ", ".join(passed_over[:5]) + ", …" * (len(passed_over) > 5)
        notices.append(f"Not read, as no invoice or credit note ({len(passed_over)}): {listed}")
    return invoices
