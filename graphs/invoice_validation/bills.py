"""One bill, one payment: what the documents about a bill say of each other.

An e-invoice, its booking, its correction and its payment are separate documents. Each function here
tells a bill what another document knows, by adding a problem or by lowering what is due. None of
them can make a bill payable.
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import product

from .evidence import doubts
from .invoice import Finding, Invoice, money, review
from .keys import account_key, loose, names_of, numbers_of, size_of
from .policy import Policy
from .terms import CLOSED, each_of, meaning

Names = Callable[[Invoice], list[str]]
"""All the names under which an invoice's supplier is known."""
_FROM_OTHERS = ("related", "open_credit", "payment", "corrected")
_MOST_COMPARED = 50


class _ByNumber:
    """Documents by their supplier and their number, or by the numbers that they name."""

    def __init__(
        self,
        documents: Iterable[Invoice],
        names: Names,
        numbers: Callable[[Invoice], Iterable[str | None]] = numbers_of,
    ) -> None:
        self._names = names
        self._found = defaultdict[tuple[str, str | None], list[Invoice]](list)
        for document in documents:
            for place in product(names_of(document), numbers(document)):
                self._found[place].append(document)

    def about(self, bill: Invoice) -> list[Invoice]:
        """The other documents of its supplier that are under one of its numbers."""
        places = product(self._names(bill), numbers_of(bill)) if self._found else ()
        found = (other for at in places for other in self._found.get(at, ())[:_MOST_COMPARED])
        return list({id(other): other for other in found if other is not bill}.values())


def _add(invoice: Invoice, rule: str, message: str) -> None:
    if all(problem.message != message for problem in invoice.problems):
        invoice.problems = [*invoice.problems, review(rule, message)]


def _own_doubts(invoice: Invoice, policy: Policy) -> list[Finding]:
    found = doubts(invoice, policy)
    return [f for f in found if f.severity != "note" and f.rule not in _FROM_OTHERS]


def is_same_bill(invoice: Invoice, other: Invoice) -> bool:
    """Whether two documents with one number bill the same thing.

    One table may list a number again for the next month. Two systems may differ on the date.
    """
    is_repeated = invoice.origin.layout == other.origin.layout and invoice.date != other.date
    if is_repeated or invoice.is_credit != other.is_credit or invoice.total is None:
        return False
    return size_of(invoice) == size_of(other)


def have_other_accounts(invoice: Invoice, other: Invoice) -> bool:
    ours = set(map(account_key, invoice.accounts))
    theirs = set(map(account_key, other.accounts))
    return bool(ours and theirs) and ours != theirs


def is_correction(invoice: Invoice) -> bool:
    return not invoice.is_credit and meaning("type", invoice.document_type) == "correction"


def corrected_numbers(invoice: Invoice) -> list[str]:
    """The loose numbers under which the earlier versions of a correction are."""
    numbers = [*invoice.refers_to, invoice.number] if is_correction(invoice) else []
    return list(filter(None, map(loose, numbers)))


def age_of(version: Invoice) -> tuple[bool, datetime.date, str]:
    """It sorts the versions of one bill, with the original first."""
    return is_correction(version), version.date or datetime.date.min, version.number or ""


def apply_status(invoice: Invoice) -> None:
    """Nothing is due on an invoice that is paid or void."""
    if invoice.total and any(meaning("status", s) in CLOSED for s in each_of(invoice.status)):
        invoice.amount_due = Decimal(0)


def compare_copies(documents: Sequence[Invoice], policy: Policy, names: Names) -> None:
    """Hold a bill if another document with its number is in doubt, or disagrees with it."""
    index = _ByNumber(documents, names)
    dues = {id(document): document.to_pay for document in documents}
    for bill in documents:
        for other in () if bill.is_credit else index.about(bill):
            # Many bills may quote one reference, such as a contract's.
            by_number = loose(bill.number) in numbers_of(other) or loose(
                other.number
            ) in numbers_of(bill)
            if not by_number and size_of(other) != size_of(bill):
                continue
            name = f"Another document about it, {other.number},"
            if (reasons := _own_doubts(other, policy)) and not _own_doubts(bill, policy):
                _add(bill, "related", f"{name} is held. {reasons[0].message}")
            if not is_same_bill(bill, other):
                continue
            if dues[id(other)] < bill.to_pay:
                bill.amount_due = dues[id(other)]
                _add(bill, "related", f"{name} has {money(bill.amount_due)} due.")
            if have_other_accounts(bill, other):
                _add(bill, "related", f"{name} names the account {other.iban}.")


def hold_what_is_corrected(
    bills: Sequence[Invoice], known: Sequence[Invoice], names: Names
) -> None:
    corrections = _ByNumber(known, names, corrected_numbers)
    for bill in bills:
        for correction in () if bill.is_credit else corrections.about(bill):
            if age_of(bill) < age_of(correction) and not is_same_bill(bill, correction):
                _add(bill, "corrected", f"The correction {correction.number} replaces it.")


def hold_what_is_credited_twice(
    bills: Sequence[Invoice], known: Sequence[Invoice], names: Names
) -> None:
    """The books may have taken a credit note off a bill, while it also counts by itself."""
    credits = (document for document in known if document.is_credit and document.to_pay)
    index = _ByNumber(credits, names, lambda credit: map(loose, credit.refers_to))
    for bill in bills:
        for credit in () if bill.is_credit else index.about(bill):
            if bill.to_pay < (bill.total or 0) - (bill.prepaid or 0) - 1:
                note = f"the credit note {credit.number}, which counts by itself"
                _add(bill, "related", f"What is due on it may already be less {note}.")


def deduct_payments(payments: Sequence[Invoice], bills: Sequence[Invoice], names: Names) -> None:
    """Hold each bill that a payment names, for no more than the payments leave of its total."""
    index = _ByNumber(payments, names)
    for bill in bills:
        # What was paid before a correction is deducted when that is approved.
        kind = meaning("type", bill.document_type)
        made = [] if bill.is_credit or kind in ("payment", "correction") else index.about(bill)
        if paid := sum((abs(payment.to_pay) for payment in made), Decimal(0)):
            _add(bill, "payment", f"The books show that {money(paid)} has been paid for it.")
            left = (bill.total or 0) - (bill.prepaid or 0) - paid
            bill.amount_due = min(bill.to_pay, max(left, Decimal(0)))


def hold_what_may_be_paid(
    payments: Sequence[Invoice], bills: Sequence[Invoice], known: Sequence[Invoice], names: Names
) -> None:
    """A payment that names no known bill may be for any of its supplier's, up to its own day."""
    index = _ByNumber((bill for bill in known if payments and not bill.is_credit), names)
    latest = {
        name: payment
        for payment in sorted(payments, key=lambda payment: payment.date or datetime.date.max)
        if not index.about(payment)
        for name in names(payment)
    }
    for bill in bills if latest else ():
        for payment in filter(None, map(latest.get, names_of(bill))):
            if not (bill.is_credit or (payment.date and bill.date and payment.date < bill.date)):
                made = f"a payment of {size_of(payment)} to its supplier on {payment.date}"
                _add(bill, "payment", f"The books show {made}, which may be for it.")


def wait_for_credit_notes(
    bills: Sequence[Invoice], undecided: Sequence[Invoice], policy: Policy, names: Names
) -> None:
    """Hold a supplier's bills while its credit note is not understood, or more would be paid."""
    in_doubt = {
        name: credit
        for credit in undecided
        if credit.is_credit and credit.to_pay and credit.supplier and _own_doubts(credit, policy)
        for name in names(credit)
    }
    for bill in bills if in_doubt else ():
        credit = next((in_doubt[name] for name in names_of(bill) if name in in_doubt), None)
        if credit and not bill.is_credit and not _own_doubts(bill, policy):
            note = f"A credit of {size_of(credit)} from its supplier, {credit.number},"
            _add(bill, "open_credit", f"{note} is held, and may reduce what is due.")
