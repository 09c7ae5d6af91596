"""A person decides what the checks sent to review. All that it takes is in the ledger."""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from langgraph.types import interrupt

from .approval import amount_to_approve
from .bills import age_of
from .errors import CannotRun
from .invoice import money
from .keys import all_names_of, numbered_keys, numbers_of
from .ledger import Ledger, Rows
from .readers.values import amount_readings
from .schema import DETAILS, invoice_of

Answers = list[dict[str, Any]]
Reviewer = Callable[[Answers], Answers]
Entries = Mapping[str, Mapping[str, Any]]
_SHOWN = ("source", "supplier", "number", "date", "currency", "total", "kind", "decision")
_SHOWN_TOO = ("findings", "decided_by", "review", "net", "vat_id", "iban", "purchase_order")


def shown(
    entry: str, row: Mapping[str, Any], seen: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A row as people and programs are given it, with the `source` where it was last `seen`."""
    details = json.loads(row.get("details") or "{}")
    view = {name: row.get(name) for name in (*_SHOWN, *_SHOWN_TOO)}
    view |= {name: details.get(name) for name in sorted(DETAILS)}
    view["source"] = (seen or {}).get("source", view["source"])
    amount = Decimal(view["amount_due"] or view["total"] or 0)
    to_pay = -abs(amount) if view["kind"] == "credit_note" else amount
    to_pay = Decimal((view["review"] or {}).get("amount") or to_pay)
    return view | {"findings": view["findings"] or [], "to_pay": money(to_pay), "id": entry}


def is_waiting(row: Mapping[str, Any]) -> bool:
    return row["decision"] == "review" and not row["replaced_by"]


def waiting(ledger: Ledger, entries: Entries | None = None) -> dict[str, dict[str, Any]]:
    """The invoices that wait for a person: all of them, or those among a batch's `entries`."""
    if entries is None:
        return {entry: shown(entry, row) for entry, row in ledger.rows(decision="review").items()}
    rows = ledger.rows_of(entries)
    return {
        entry: shown(entry, rows[entry], seen)
        for entry, seen in entries.items()
        if entry in rows and is_waiting(rows[entry])
    }


def _as_reviews(answers: Any, asked: Entries, ledger: Ledger | None = None) -> list[dict[str, str]]:
    """An answer names an invoice that was `asked`, by its `id` or its `source`.

    With a `ledger`, an `id` may name any invoice in that.
    """
    if not isinstance(answers, list) or not all(isinstance(a, Mapping) for a in answers):
        raise CannotRun("Resume with a list of answers: each an id, decision, reviewer and reason.")
    known = ledger.rows_of({*asked, *(str(a.get("id")) for a in answers)}) if ledger else asked
    by_source = {row["source"]: entry for entry, row in asked.items()}
    reviews = {}
    for answer in answers:
        name = answer.get("source") or answer.get("id")
        entry = str(answer.get("id") or by_source.get(str(name)))
        if entry not in known or entry in reviews:
            raise CannotRun(f"{name} is not waiting for review, or is answered twice.")
        if answer.get("decision") not in ("approved", "rejected"):
            raise CannotRun(f"{name}: the decision must be approved or rejected.")
        texts = {key: answer.get(key) for key in ("decision", "reviewer", "reason")}
        if not all(isinstance(text, str) and text.strip() for text in texts.values()):
            raise CannotRun(f"{name}: give the reviewer and the reason.")
        reviews[entry] = {"entry": entry} | {key: str(text) for key, text in texts.items()}
        if answer.get("pay") not in (None, "") and answer["decision"] == "approved":
            reviews[entry]["amount"] = _amount(answer["pay"], known[entry], name)
    return list(reviews.values())


def _amount(written: Any, row: Mapping[str, Any], name: Any) -> str:
    """The amount that a reviewer wrote under `pay`."""
    readings = set(amount_readings(written).values())
    if len(readings) != 1:
        raise CannotRun(f"{name}: write what to pay with two decimals, and not as {written!r}.")
    (amount,) = readings
    is_credit = row["kind"] == "credit_note"
    amount = abs(amount) if is_credit else amount
    if amount <= 0 or (row["total"] and amount > abs(Decimal(row["total"]))):
        raise CannotRun(f"{name}: what to pay must be more than nothing, and at most its total.")
    return str(money(-amount if is_credit else amount))


def ask(ledger: Ledger, entries: Entries) -> list[dict[str, str]]:
    """Pause the graph until the answers are sound, and give them as rows for the ledger."""
    asked = waiting(ledger, entries)
    problem = dict[str, str]()
    while asked:
        try:
            return _as_reviews(interrupt({"review": list(asked.values()), **problem}), asked)
        except CannotRun as error:
            problem = {"problem": str(error)}
    return []


def record(ledger: Ledger, reviews: list[dict[str, str]]) -> tuple[Rows, list[str]]:
    """Record the answers to invoices that still wait. It gives their rows, and notices."""
    rows = ledger.rows_of(review["entry"] for review in reviews)
    invoices = {entry: invoice_of(row) for entry, row in rows.items()}
    ledger.begin_writing("review")
    applied = {}
    notices = []
    # One at a time and the originals first, since each approval counts against the next.
    for review in sorted(reviews, key=lambda review: age_of(invoices[review["entry"]])):
        entry = review["entry"]
        row = rows[entry]
        invoice = invoices[entry]
        name = f"{row['supplier']} {row['number']}"
        refused = f"An answer was not applied: {name} ({row['source']})"
        if not is_waiting(row):
            if row["replaced_by"] or row["decision"] != review["decision"]:
                notices.append(f"{refused} {_why_not(row)}")
            continue
        if review["decision"] == "approved" and "amount" not in review and invoice.total:
            amount = amount_to_approve(row, ledger)
            if not amount:
                advice = "Reject it, or write an amount under `pay`."
                notices.append(f"{refused} is paid or approved already. {advice}")
                continue
            if amount != invoice.to_pay:
                review = {**review, "amount": str(money(amount))}
                notices.append(f"{name} pays {money(amount)}, after what was paid for it before.")
        ledger.record_review(review)
        applied[entry] = row
        if _is_approved_twice(ledger, row):
            notices.append(f"{name} is now approved more than once.")
    return applied, notices


def _why_not(row: Mapping[str, Any]) -> str:
    if row["replaced_by"]:
        return "has changed since it was listed. List it again with --waiting."
    by = row["review"]["reviewer"] if row["review"] else "the checks"
    advice = " Send it again, corrected, to have it reviewed." * (row["decision"] == "rejected")
    return f"was {row['decision']} by {by}, and that stands.{advice}"


def _is_approved_twice(ledger: Ledger, row: Mapping[str, Any]) -> bool:
    invoice = invoice_of(row)
    related = ledger.related(numbered_keys(numbers_of(invoice), all_names_of(invoice)))
    approved = [
        entry
        for entry, other in related.items()
        if (other["decision"], other["kind"]) == ("approved", row["kind"])
        and not other["replaced_by"]
    ]
    return row["entry"] in approved and len(approved) > 1


def settle(ledger: Ledger, entries: Entries, reviewer: Reviewer) -> tuple[Rows, list[str]]:
    """Ask the reviewer about those of the entries that wait, and `record` the answers."""
    asked = waiting(ledger, entries)
    return record(ledger, _as_reviews(reviewer(list(asked.values())), asked, ledger))
