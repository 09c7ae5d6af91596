"""What a run comes to: what to pay, what to hold and what to reject."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from copilot_tools import Report

from .invoice import Invoice, money
from .ledger import Ledger, facts
from .review import Reviewer, settle, shown, waiting

_ACTIONS = {"approved": "pay", "review": "hold", "rejected": "reject"}
_EARLIER = "approved earlier"
VERIFIED = "That is about the records, not about what is safe to pay."


@dataclass(frozen=True)
class Result:
    report: Report
    invoices: list[dict[str, Any]]
    """Each invoice with its decision as the ledger has it, or `None` where it has none."""
    notices: list[str]
    paused: bool
    approved_earlier: set[str] = field(default_factory=set)
    """The ids of the invoices that an earlier run approved. They may have been paid."""

    def action(self, invoice: Mapping[str, Any]) -> str:
        if invoice["id"] in self.approved_earlier:
            return _EARLIER
        return _ACTIONS.get(invoice["decision"], "undecided")

    def to_dict(self) -> dict[str, Any]:
        names = ("action", "currency", "count", "amount")
        totals = [dict(zip(names, (*t[:3], money(t[3])), strict=True)) for t in self.actions()]
        return {
            "totals": totals,
            "verified": self.report.passed,
            "invoices": self.invoices,
            "approved_earlier": sorted(self.approved_earlier),
            "paused": self.paused,
            "notices": self.notices,
            "verification": self.report.to_dict(),
        }

    def actions(self) -> list[tuple[str, str, int, Decimal]]:
        """The count and the sum due for each action and currency, less credit notes."""
        order = [*_ACTIONS.values(), "undecided", _EARLIER]
        groups = defaultdict(list)
        for invoice in self.invoices:
            groups[self.action(invoice), invoice["currency"] or ""].append(to_pay(invoice))
        keys = sorted(groups, key=lambda key: (order.index(key[0]), key))
        return [(*key, len(groups[key]), sum(groups[key], Decimal(0))) for key in keys]

    def findings(self) -> list[tuple[str, int]]:
        """For each rule, how many invoices it found something in."""
        rules = (
            dict.fromkeys(f["rule"] for f in i["findings"] if f["severity"] != "note")
            for i in self.invoices
        )
        return Counter(rule for found in rules for rule in found).most_common()


def to_pay(invoice: Mapping[str, Any]) -> Decimal:
    """The amount due, which is negative for a credit note."""
    amount = Decimal(invoice["amount_due"] or invoice["total"] or 0)
    return -abs(amount) if invoice["kind"] == "credit_note" else amount


def conclude(
    ledger: Ledger,
    invoices: Mapping[str, Invoice] | None,
    report: Report,
    notices: list[str],
    reviewer: Reviewer | None,
) -> Result:
    """Take the reviewer's answers and end the run. With no `invoices`, list all that wait."""
    entries = waiting(ledger) if invoices is None else {e: facts(i) for e, i in invoices.items()}
    sources = {e: {"source": row["source"]} for e, row in entries.items()}
    before = ledger.rows()
    unapplied = settle(ledger, sources, reviewer) if reviewer and report.passed else []
    rows = ledger.rows() if reviewer else before
    answered = [e for e, row in rows.items() if row["review"] != before[e]["review"]]
    listed = [
        shown(e, rows.get(e) or {**entries[e], "findings": []}) | sources.get(e, {})
        for e in dict.fromkeys([*entries, *answered])
    ]
    # What a run that failed has approved counts as approved by the next one that passes.
    run = None if invoices is None else ledger.end_run(counts=report.passed)
    old = (e for e in entries if e in before and (before[e]["run"] != run or before[e]["review"]))
    earlier = {entry for entry in old if before[entry]["decision"] == "approved"}
    if earlier:
        notices = [f"Earlier runs approved {len(earlier)} of these. Never pay twice.", *notices]
    paused = bool(reviewer) and any(invoice["decision"] == "review" for invoice in listed)
    return Result(report, listed, unapplied + notices, paused, earlier)
