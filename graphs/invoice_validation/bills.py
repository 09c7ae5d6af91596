"""One bill, one payment: what the documents about a bill say of each other.

An e-invoice, its booking, its correction and its payment are separate documents. Each function here
tells a bill what another document knows, by adding a problem or by lowering what is due. None of
them can make a bill payable.
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal

from .evidence import doubts
from .invoice import Finding, Invoice, money, review
from .keys import (
    account_key,
    keys_of,
    loose,
    names_of,
    numbered_keys,
    numbers_of,
    reference_of,
    size_of,
)
from .policy import Policy
from .terms import each_of, meaning

Names = Callable[[Invoice], list[str]]
"""All the names under which an invoice's supplier is known."""
_FROM_OTHERS = ("related", "open_credit", "payment", "corrected")
_MOST_COMPARED = 50


class _ByNumber:
    """Documents by their supplier and their number."""

    def __init__(self, documents: Iterable[Invoice], names: Names) -> None:
        self._names = names
        self._found = defaultdict[str, list[Invoice]](list)
        for document in documents:
            ways = [("number", loose(document.number)), ("reference", reference_of(document))]
            for found in keys_of(names_of(document), ways):
                self._found[found].append(document)

    def named(self, numbers: Iterable[str], by: Invoice) -> list[Invoice]:
        """The other documents of its supplier that have one of these numbers."""
        keys = numbered_keys(numbers, self._names(by))
        found = (other for k in keys for other in self._found.get(k, ())[:_MOST_COMPARED])
        return list({id(other): other for other in found if other is not by}.values())


def _add(invoice: Invoice, finding: Finding) -> bool:
    """Whether the invoice did not know this yet."""
    is_new = all(problem.message != finding.message for problem in invoice.problems)
    if is_new:
        invoice.problems = [*invoice.problems, finding]
    return is_new


def own_doubts(invoice: Invoice, policy: Policy) -> list[Finding]:
    found = doubts(invoice, policy)
    return [f for f in found if f.severity != "note" and f.rule not in _FROM_OTHERS]


def apply_status(invoice: Invoice) -> None:
    """Nothing is due on an invoice that is paid or void."""
    if invoice.total and any(meaning("status", s) == "closed" for s in each_of(invoice.status)):
        invoice.amount_due = Decimal(0)


def compare_copies(documents: Sequence[Invoice], policy: Policy, names: Names) -> None:
    """Hold a bill if another document with its number is in doubt, or disagrees with it."""
    index = _ByNumber(documents, names)
    dues = {id(document): document.to_pay for document in documents}
    for invoice in documents:
        if invoice.is_credit:
            continue
        for other in index.named(numbers_of(invoice), invoice):
            # Many bills may quote one reference, such as a contract's.
            shares_number = (
                {loose(invoice.number), loose(other.number)}
                & {*numbers_of(invoice)}
                & {*numbers_of(other)}
            )
            if not shares_number and size_of(other) != size_of(invoice):
                continue
            name = f"Another document about it, {other.number},"
            if (reasons := own_doubts(other, policy)) and not own_doubts(invoice, policy):
                _add(invoice, review("related", f"{name} is held. {reasons[0].message}"))
            if not _is_same_bill(invoice, other):
                continue
            if dues[id(other)] < invoice.to_pay:
                invoice.amount_due = dues[id(other)]
                _add(invoice, review("related", f"{name} has {money(invoice.amount_due)} due."))
            if have_other_accounts(invoice, other):
                _add(invoice, review("related", f"{name} names the account {other.iban}."))


def _is_same_bill(invoice: Invoice, other: Invoice) -> bool:
    """One table may list a number again for the next month. Two systems may differ on the date."""
    is_repeated = invoice.origin.layout == other.origin.layout and invoice.date != other.date
    if other.is_credit or is_repeated or "correction" in map(_kind, (invoice, other)):
        return False
    return invoice.total is not None and invoice.total == other.total


def have_other_accounts(invoice: Invoice, other: Invoice) -> bool:
    ours = set(map(account_key, invoice.accounts))
    theirs = set(map(account_key, other.accounts))
    return bool(ours and theirs) and ours != theirs


def _kind(invoice: Invoice) -> str | None:
    return meaning("type", invoice.document_type)


def corrected_numbers(invoice: Invoice) -> list[str]:
    """The loose numbers of the invoices whose place it takes, if it is a correction."""
    if invoice.is_credit or _kind(invoice) != "correction":
        return []
    return list(filter(None, map(loose, [*invoice.refers_to, invoice.number])))


def apply_corrections(documents: Sequence[Invoice], names: Names) -> None:
    """Nothing is due on a bill that a correction has replaced."""

    def age(invoice: Invoice) -> tuple[object, ...]:
        is_correction = _kind(invoice) == "correction"
        return is_correction, invoice.date or datetime.date.min, invoice.number or ""

    corrections = [document for document in documents if corrected_numbers(document)]
    index = _ByNumber(documents if corrections else (), names)
    for correction in corrections:
        numbers = corrected_numbers(correction)
        others = [
            other
            for other in corrections
            if {*numbers} & {*corrected_numbers(other)} and {*names(other)} & {*names(correction)}
        ]
        for bill in [*index.named(numbers, correction), *others]:
            if not bill.is_credit and age(bill) < age(correction):
                bill.amount_due = Decimal(0)
                _add(bill, review("corrected", f"The correction {correction.number} replaces it."))


def deduct_approved(correction: Invoice, approved: Collection[Invoice]) -> None:
    """What is due on a correction is what it adds to the documents that were approved before it."""
    if already := sum((document.to_pay for document in approved), Decimal(0)):
        correction.amount_due = correction.to_pay - already
        numbers = ", ".join(sorted({document.number or "" for document in approved}))
        message = f"{money(already)} was approved on {numbers}, and is deducted."
        _add(correction, review("correction", message))


def apply_payments(
    payments: Sequence[Invoice], batch: Sequence[Invoice], others: Sequence[Invoice], names: Names
) -> None:
    """Deduct each payment from the bill that it names. One that names none may be for any.

    Args:
        others: The ledger's invoices that the payments may name.
    """
    index = _ByNumber([*batch, *others] if payments else (), names)
    unnamed = defaultdict[str, list[Invoice]](list)
    for payment in payments:
        named = [bill for bill in index.named(numbers_of(payment), payment) if not bill.is_credit]
        for bill in named:
            if _add(bill, review("payment", f"The books show {_described(payment)} for it.")):
                bill.amount_due = max(bill.to_pay - abs(payment.to_pay), Decimal(0))
        for name in () if named else names(payment):
            unnamed[name].append(payment)
    for bill in batch if unnamed else ():
        made = (payment for name in names_of(bill) for payment in unnamed.get(name, ()))
        since = (p for p in made if not (p.date and bill.date and p.date < bill.date))
        if not bill.is_credit and (first := next(since, None)):
            message = f"The books show {_described(first)} to its supplier, which may be for it."
            _add(bill, review("payment", message))


def _described(payment: Invoice) -> str:
    return f"a payment of {size_of(payment)} on {payment.date}"


def wait_for_credit_notes(undecided: Sequence[Invoice], policy: Policy, names: Names) -> None:
    """Hold a supplier's bills while its credit note is not understood, or more would be paid."""
    in_doubt = {
        name: credit
        for credit in undecided
        if credit.is_credit and credit.to_pay and credit.supplier and own_doubts(credit, policy)
        for name in names(credit)
    }
    for bill in undecided if in_doubt else ():
        credit = next((in_doubt[name] for name in names_of(bill) if name in in_doubt), None)
        if credit and not bill.is_credit and not own_doubts(bill, policy):
            note = f"A credit of {size_of(credit)} from its supplier, {credit.number},"
            _add(bill, review("open_credit", f"{note} is held, and may reduce what is due."))
