"""What an invoice must show before it can be approved. Whatever is not understood holds it."""

import re
import shlex
from collections.abc import Iterator

from .invoice import Finding, Invoice, money, review
from .policy import Policy
from .readers.unread import could_matter
from .readers.values import currency_in, is_error, is_placeholder
from .terms import CLOSED, PAYABLE, Field, Place, each_of, has_warning, meaning

MAX_NAME_LENGTH = 500


def doubts(invoice: Invoice, policy: Policy) -> list[Finding]:
    """What keeps the invoice itself from being understood, whatever other invoices there are."""
    findings = list(invoice.problems)
    if not any(problem.rule == "unreadable" for problem in findings):
        findings += _missing_fields(invoice)
        findings += _unknown_currency(invoice)
        findings += _unknown_type(invoice, policy)
        findings += _unknown_status(invoice, policy)
        findings += _unknown_means(invoice, policy)
        findings += _remarks(invoice)
        findings += _unread_columns(invoice)
    return policy.with_severities(findings) if findings else []


def has_doubts(invoice: Invoice, policy: Policy) -> bool:
    return any(finding.severity != "note" for finding in doubts(invoice, policy))


def _missing_fields(invoice: Invoice) -> Iterator[Finding]:
    missing = []
    for name in ("supplier", "number"):
        text = getattr(invoice, name) or ""
        if is_placeholder(text) or is_error(text):
            missing.append(name)
        elif len(text) > MAX_NAME_LENGTH:
            yield review("invalid_text", f"The {name} is over {MAX_NAME_LENGTH} characters long.")
        elif re.fullmatch(r"\d[.,]\d+E\+\d+", text):
            yield review("invalid_text", f"A spreadsheet has rounded the {name} to {text}.")
    missing += [name for name in ("date", "total") if getattr(invoice, name) is None]
    for name in missing:
        if not any(problem.message.startswith(f"The {name} ") for problem in invoice.problems):
            advice = f" If a column has it, use --column {name}=HEADER."
            is_from_table = bool(invoice.origin.layout)
            yield review("missing_field", f"The {name} is missing.{advice * is_from_table}")
    if invoice.total == 0:
        yield review("missing_field", "The total is zero.")


def _unknown_currency(invoice: Invoice) -> Iterator[Finding]:
    stated = invoice.currency
    if stated and stated != "$" and not currency_in(stated.upper()):
        message = f"Its currency is {stated[:40]}, which is not known."
        yield review("currency", f"{message} Say which it is with --currency CODE.")


def _not_known(rule: str, field: Field, label: str, text: str, wanted: str) -> Finding:
    option = f"--accept {shlex.quote(f'{field}={text[:80]}')}"
    problem = f"Its {label} is {text[:80]}, which is not known to mean {wanted}."
    return review(rule, f"{problem} If it does, use {option}.")


def _unknown_type(invoice: Invoice, policy: Policy) -> Iterator[Finding]:
    stated = invoice.document_type or ""
    kind = meaning("type", stated)
    if kind == "correction":
        yield review("correction", "It corrects an invoice. Approving it pays only what it adds.")
    elif stated and kind not in PAYABLE["type"] and not policy.accepts("type", stated):
        yield _not_known("document_type", "type", "type", stated, "a bill to pay")
    elif invoice.refers_to and not invoice.is_credit and not invoice.prepaid:
        earlier = ", ".join(invoice.refers_to)[:200]
        yield review(
            "correction", f"It refers to {earlier} and deducts nothing. Does it repeat it?"
        )
    if not invoice.is_credit and (kind == "credit" or (invoice.total or 0) < 0):
        message = f"Its type or its total of {money(invoice.total)} makes it a credit note."
        yield review("sign", f"{message} If it is one, set is_credit.")


def _unknown_status(invoice: Invoice, policy: Policy) -> Iterator[Finding]:
    for status in each_of(invoice.status):
        state = meaning("status", status)
        if state in PAYABLE["status"] or policy.accepts("status", status):
            continue
        if state in CLOSED:
            yield review("status", f"Its status is {status}, so it is not owed.")
        elif state == "stopped":
            yield review("status", f"Its status is {status}, so it is not to be paid yet.")
        elif state != "part_paid":
            yield _not_known("status", "status", "status", status, "that it is to be paid")
        elif invoice.amount_due is None:
            advice = "If a column says how much is left, use --column amount_due=HEADER."
            yield review("status", f"Its status is {status}. {advice}")


def _unknown_means(invoice: Invoice, policy: Policy) -> Iterator[Finding]:
    for means in each_of(invoice.payment_means):
        way = meaning("means", means)
        if way in PAYABLE["means"] or policy.accepts("means", means):
            continue
        if way == "direct_debit":
            yield review("direct_debit", "The supplier collects it by direct debit.")
        else:
            yield _not_known("payment_means", "means", "means of payment", means, "a transfer")


def _remarks(invoice: Invoice) -> Iterator[Finding]:
    texts = {name: getattr(invoice, name) for name in ("number", "description", "coding")}
    texts["supplier"] = (invoice.supplier or "").partition("(")[2]
    if invoice.document:
        texts["terms"] = invoice.other_columns.get("Terms")
    place: Place = "small print" if invoice.document and invoice.payment_means else "remark"
    for name, text in texts.items():
        # An unquoted "1,200.00" spills its end into the next cell.
        is_spilt = name == "description" and re.fullmatch(r"\d{3}\.\d\d", text or "")
        if is_spilt or has_warning(text, place):
            yield _remark(f"Its {name}", text)


def _remark(where: str, text: str) -> Finding:
    return review("remark", f"{where} says {text[:200]!r}, so it may not be due as it stands.")


def _unread_columns(invoice: Invoice) -> Iterator[Finding]:
    unread = invoice.unread
    if unread is None:
        unread = [name for name, text in invoice.other_columns.items() if could_matter(name, text)]
    for header in unread:
        text = invoice.other_columns.get(header, "")
        if has_warning(text):
            yield _remark(f"The column {header!r}", text)
            continue
        shown = f"{header!r} ({text[:60] or 'empty'})"
        yield review(
            "unread_column",
            f"The column {shown} was not read, and could change what is due. Name its field "
            f"with --column, such as {shlex.quote(f'amount_due={header}')}. If it changes nothing, "
            f"use --ignore-column {shlex.quote(header)}.",
        )
