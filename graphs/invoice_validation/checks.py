"""The checks. To add one, write one function here and mark it with `@check`."""

import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

from stdnum import iban, vatin

from .context import Context, Earlier
from .errors import CannotRun
from .evidence import doubts, has_doubts
from .invoice import Finding, Invoice, lines_fit, money, reject, review, squash
from .keys import account_key, supplier_key
from .official_rules import failed_rules
from .readers.einvoice import xml_of

Check = Callable[[Invoice, Context], Iterable[Finding]]
Findings = Iterator[Finding]
CHECKS: list[Check] = []
_ZERO = Decimal(0)
_SMALL_CHANGE = Decimal(1)


def check(function: Check) -> Check:
    CHECKS.append(function)
    return function


def run_checks(invoice: Invoice, context: Context, *, official: bool = True) -> list[Finding]:
    findings = doubts(invoice, context.policy)
    if not any(problem.rule == "unreadable" for problem in findings):
        if official and invoice.document:
            findings += failed_rules(xml_of(invoice))
        for function in CHECKS:
            try:
                findings += function(invoice, context) or ()
            except Exception as error:
                name = function.__name__
                raise CannotRun(f"The check {name} broke on {invoice.source}: {error!r}") from error
    return context.policy.with_severities(findings)


@check
def totals(invoice: Invoice, context: Context) -> Findings:
    net = invoice.net
    tax = invoice.tax
    total = invoice.total
    tolerance = context.policy.rounding_tolerance
    if total is None or invoice.document:  # the official rules add up an e-invoice
        return
    # Some systems count freight and discount in the net, and some after it.
    extra = invoice.adjustment
    if net is not None and tax is not None and abs(net + tax - total) > tolerance:
        sums = f"Net {money(net + extra)} + tax {money(tax)} is {money(net + extra + tax)}"
        gap = abs(net + extra + tax - total)
        if gap > tolerance:
            # A lower total may be less a deposit or a tax. A tax may be a rate.
            is_too_high = abs(total) - abs(net) - abs(tax) - abs(extra) > _SMALL_CHANGE
            fits_as_rate = abs(abs(net) * (1 + abs(tax) / 100) - abs(total)) <= _SMALL_CHANGE
            is_certain = is_too_high and not fits_as_rate
            verdict = reject if is_certain and not has_doubts(invoice, context.policy) else review
            yield verdict("totals", f"{sums}, but the total is {money(total)}.")
    amounts = [line.amount for line in invoice.lines if line.amount is not None]
    summed = sum(amounts, Decimal(0))
    slack = tolerance * len(amounts)
    if amounts and not lines_fit(summed, net, tax, total, extra, slack):
        stated = f"total is {money(total)}" if net is None else f"net is {money(net)}"
        yield review("line_sum", f"The lines add up to {money(summed)}, but the {stated}.")


@check
def amount_due(invoice: Invoice, context: Context) -> Findings:
    due = invoice.amount_due
    total = invoice.total or _ZERO
    if due is None:
        return
    if not due:
        if not has_doubts(invoice, context.policy):  # or else one of those says why
            yield review("amount_due", f"Nothing is due of its total of {money(total)}.")
        return
    message = f"It asks for {money(due)}, and its total is {money(total)}."
    is_sound = min(total, _ZERO) - _SMALL_CHANGE <= due <= max(total, _ZERO) + _SMALL_CHANGE
    yield Finding(rule="amount_due", severity="note" if is_sound else "review", message=message)


@check
def line_amounts(invoice: Invoice, context: Context) -> Findings:
    for number, line in enumerate(invoice.lines, 1):
        if line.quantity is None or line.price is None or line.amount is None:
            continue
        worked_out = line.quantity * line.price + line.adjustment
        if abs(worked_out - line.amount) > context.policy.rounding_tolerance:
            yield review(
                "line_amount",
                f"Line {number}: quantity × price is {worked_out:.2f}, not {money(line.amount)}.",
            )
            return


@check
def dates(invoice: Invoice, context: Context) -> Findings:
    if invoice.date is None:
        return
    age = (context.today - invoice.date).days
    oldest = context.policy.max_age_days
    if age < 0:
        yield review("future_date", f"It is dated {invoice.date}, which is in the future.")
    if oldest is not None and age > oldest:
        yield review("old_date", f"It is dated {invoice.date}, more than {oldest} days ago.")
    if invoice.due_date and invoice.due_date < invoice.date:
        yield review(
            "due_date", f"It is due on {invoice.due_date}, before its date {invoice.date}."
        )


def _where(earlier: Earlier) -> str:
    return earlier.source + (f" ({earlier.decision} in the ledger)" if earlier.decision else "")


@check
def duplicates(invoice: Invoice, context: Context) -> Findings:
    same = context.same_number
    part = context.other_part
    is_copy = same and abs(same.total or 0) == abs(invoice.total or 0)
    if part and not (is_copy and part.total != invoice.total):
        other = f"{part.source}, whose total is {money(part.total)}"
        yield review("duplicate", f"Same number and date as {other}. Is it one invoice, split?")
    elif same and is_copy:
        message = f"Same supplier, number and total as {_where(same)}."
        if same.differs_in:
            message += f" It differs in: {', '.join(same.differs_in)}."
        # Until the first is approved, this copy may be the one that says what is true of both.
        adds_nothing = same.decision == "approved" or not has_doubts(invoice, context.policy)
        is_certain = adds_nothing and not same.differs_in and same.decision != "rejected"
        yield (reject if is_certain else review)("duplicate", message)
    elif same:  # an instalment, a correction or a mistake: only a person can tell
        other = f"{_where(same)}, whose total is {money(same.total)}"
        yield review("duplicate", f"Same number as {other}.")
    elif earlier := context.similar:
        details = f"number {earlier.number or 'missing'}, total {money(earlier.total)}"
        yield review("near_duplicate", f"Much like {_where(earlier)}: {details}.")


@check
def related_invoices(invoice: Invoice, context: Context) -> Findings:
    if later := context.referred_to_by:
        yield review("related", f"{_where(later)} came first, and may cover it.")
    if (bill := context.credited) and bill.decision in ("review", "rejected"):
        yield review("related", f"It credits {_where(bill)}, which has not been paid.")
    if advance := context.open_prepayment:
        asked = f"{_where(advance)} asked for {money(advance.total)} in advance"
        yield review("prepayment", f"{asked}, and this invoice does not deduct all that was.")


@check
def known_vendor(invoice: Invoice, context: Context) -> Findings:
    if context.has_vendors and invoice.supplier and context.vendor is None:
        yield review("unknown_vendor", f"{invoice.supplier} is not in the vendor list.")


@check
def bank_account(invoice: Invoice, context: Context) -> Findings:
    known = " or ".join(context.known_ibans)
    for account in invoice.accounts:
        is_known = account_key(account) in map(account_key, context.known_ibans)
        # The account on a credit note is where a refund goes, so it is the buyer's.
        if known and not is_known and not invoice.is_credit:
            yield review("bank_account_changed", f"It asks for payment to {account}, not {known}.")
        # Domestic account numbers have no check digits of this kind.
        plain = squash(account)
        if re.match(r"[a-z]{2}\d\d", plain) and not iban.is_valid(plain, check_country=False):
            yield review("iban", f"The IBAN {account} has a wrong length or check digits.")


@check
def vat_number(invoice: Invoice, context: Context) -> Findings:
    if not invoice.vat_id or not invoice.vat_id[:2].isalpha():
        return  # without a country there is no rule to apply
    if not vatin.is_valid(invoice.vat_id):
        yield review("vat_id", f"The VAT number {invoice.vat_id} has a wrong form or check digit.")


@check
def purchase_order(invoice: Invoice, context: Context) -> Findings:
    order = context.order
    policy = context.policy
    if not invoice.order and policy.require_order:
        yield review("no_order", "It names no purchase order.")
    if invoice.order and context.has_orders and order is None:
        yield review("unknown_order", f"There is no purchase order {invoice.order}.")
    if order is None or context.invoiced is None:
        return
    names = {
        supplier_key(name)
        for name in (invoice.supplier, context.vendor.name if context.vendor else None)
    }
    if order.supplier and invoice.supplier and supplier_key(order.supplier) not in names:
        yield review("order_supplier", f"Order {order.number} was placed with {order.supplier}.")
    if order.currency and invoice.currency and order.currency != invoice.currency:
        yield review("order_currency", f"Order {order.number} is in {order.currency}.")
    if invoice.is_credit:
        return
    share = policy.match_tolerance_percent / 100
    billed = f"Invoices against {order.number} come to {money(context.invoiced)}"
    for rule, limit, verb in (
        ("over_order", order.net, "ordered"),
        ("over_receipt", order.received, "received"),
    ):
        if limit is not None and context.invoiced > limit + max(
            limit * share, policy.match_tolerance_amount
        ):
            yield review(rule, f"{billed}, but {money(limit)} was {verb}.")
    for line in invoice.lines:
        agreed = order.prices.get(squash(line.item)) if line.item else None
        if agreed is not None and line.price is not None and line.price > agreed * (1 + share):
            yield review(
                "over_price", f"{line.item} costs {money(line.price)}, not {money(agreed)}."
            )


@check
def approval_limit(invoice: Invoice, context: Context) -> Findings:
    limit = context.policy.approval_limit
    if limit is None or invoice.total is None or invoice.is_credit:
        return
    if isinstance(limit, dict):
        limit = limit.get(invoice.currency or "")
    if limit is None:
        yield review("approval_limit", f"No approval limit is set for {invoice.currency or 'it'}.")
    elif max(invoice.total, invoice.amount_due or 0) > limit:
        yield review("approval_limit", f"The total is over the approval limit of {money(limit)}.")
