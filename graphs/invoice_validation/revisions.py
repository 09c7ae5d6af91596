"""An invoice that has not been handed over for payment follows the latest that is known of it.

The ledger never changes a row. A new version takes the row's place, under a new id, so that an
answer to the old one cannot approve what its reviewer has not seen.
"""

from collections.abc import Mapping
from typing import Any

from .evidence import doubts
from .identity import content_id
from .invoice import Finding, Invoice, digest_of, money, review
from .policy import Policy

READING_RULES = {
    *("unreadable", "missing_field", "invalid_amount", "invalid_date", "invalid_text"),
    *("document_type", "sign", "status", "payment_means", "direct_debit", "correction"),
    *("unread_column", "error_cell", "hidden_row", "merged_cell", "doubtful_total", "currency"),
    *("rows_disagree", "split_invoice", "related", "open_credit", "remark"),
}
"""The rules that say what was not understood."""
# These need no policy, no vendor list and no model, so any run finds them again if they still hold.
_FOUND_AGAIN = {"duplicate", "near_duplicate", "totals", "line_sum", "line_amount", "amount_due"}
_LOWERS_WHAT_IS_DUE = ("related", "payment", "held_earlier")


def is_open(row: Mapping[str, Any]) -> bool:
    """Whether nobody has been told to pay it, and nobody has rejected it."""
    return row["decision"] in ("review", "approved") and not row["is_handed_over"]


def findings_of(row: Mapping[str, Any]) -> list[Finding]:
    return [Finding(**finding) for finding in row["findings"]]


def reading_of(invoice: Invoice, policy: Policy) -> str:
    found = sorted((f.rule, f.severity, f.message) for f in doubts(invoice, policy))
    return digest_of(content_id(invoice), money(invoice.to_pay), found)


def is_news(invoice: Invoice, old: Invoice, row: Mapping[str, Any], policy: Policy) -> bool:
    """Whether an invoice says something other than `old`, which is the version in `row`."""
    if invoice.origin.cells in old.origin.earlier_cells:  # an older export, read again
        return False
    if old.origin.reading:
        return invoice.origin.reading != old.origin.reading
    # An earlier release recorded it, and worded its findings in another way.
    known = {finding.rule for finding in findings_of(row)}
    rules = {finding.rule for finding in doubts(invoice, policy)}
    return invoice.to_pay < old.to_pay or bool(rules - known)


def succeed(invoice: Invoice, old: Invoice, row: Mapping[str, Any]) -> None:
    """Make the invoice the next version of `old`, with all that this reading cannot take back."""
    # A table with other columns is silent on what the old one said, and does not contradict it.
    is_same_layout = bool(old.origin.reading) and invoice.origin.layout == old.origin.layout
    has_changed = invoice.origin.cells != old.origin.cells
    kept = []
    for finding in findings_of(row):
        if finding.severity == "note" or finding.rule in _FOUND_AGAIN:
            continue
        if finding.rule not in READING_RULES:
            kept.append(finding)
        elif not is_same_layout and finding not in invoice.problems:
            kept.append(review("held_earlier", f"In {old.source}: {finding.message}"))
    # The same cells under another option only correct our own reading of them.
    is_reread = is_same_layout and invoice.origin.cells and not has_changed
    was_told = any(finding.rule in _LOWERS_WHAT_IS_DUE for finding in findings_of(row))
    has_risen = invoice.total == old.total and abs(invoice.to_pay) > abs(old.to_pay)
    if has_risen and (was_told or not is_reread):
        message = f"In {old.source}, {money(old.to_pay)} was due."
        kept.append(review("held_earlier", message))
        if not (is_same_layout and has_changed):
            invoice.amount_due = old.amount_due
    invoice.problems = [*invoice.problems, *kept]
    invoice.replaces = row["entry"]
    earlier = old.origin.earlier_cells + [old.origin.cells] * has_changed
    invoice.origin = invoice.origin.model_copy(update={"earlier_cells": [*filter(None, earlier)]})
