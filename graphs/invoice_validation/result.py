"""What a run comes to: what to pay, what to hold and what to reject."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from copilot_tools import Report

from .invoice import money
from .ledger import Ledger
from .review import Entries, shown

ACTIONS = ("pay", "hold", "reject", "unverified", "undecided", "replaced", "approved earlier")
VERIFIED = "That is about the records, not about what is safe to pay."


@dataclass(frozen=True)
class Result:
    report: Report
    invoices: list[dict[str, Any]]
    """Each invoice with its `action`, and its decision as the ledger has it or else `None`."""
    notices: list[str]
    paused: bool

    def ids(self, action: str) -> list[str]:
        return [invoice["id"] for invoice in self.invoices if invoice["action"] == action]

    def to_dict(self) -> dict[str, Any]:
        names = ("action", "currency", "count", "amount")
        totals = [dict(zip(names, (*t[:3], money(t[3])), strict=True)) for t in self.actions()]
        return {
            "totals": totals,
            "verified": self.report.passed,
            "invoices": self.invoices,
            "approved_earlier": sorted(self.ids("approved earlier")),
            "paused": self.paused,
            "notices": self.notices,
            "verification": self.report.to_dict(),
        }

    def actions(self) -> list[tuple[str, str, int, Decimal]]:
        """The count and the sum due for each action and currency, less credit notes."""
        groups = defaultdict(list)
        for invoice in self.invoices:
            groups[invoice["action"], invoice["currency"] or ""].append(Decimal(invoice["to_pay"]))
        keys = sorted(groups, key=lambda key: (ACTIONS.index(key[0]), key))
        return [(*key, len(groups[key]), sum(groups[key], Decimal(0))) for key in keys]

    def findings(self) -> list[tuple[str, int]]:
        """For each rule, how many invoices it found something in."""
        rules = (
            dict.fromkeys(f["rule"] for f in i["findings"] if f["severity"] != "note")
            for i in self.invoices
        )
        return Counter(rule for found in rules for rule in found).most_common()


def listed(ledger: Ledger, entries: Entries, to_pay: Collection[str]) -> list[dict[str, Any]]:
    """The invoices with their actions. Only the entries in `to_pay` get the action `pay`."""
    rows = ledger.rows_of(entries)
    invoices = []
    for entry, seen in entries.items():
        row = rows.get(entry)
        action = "pay" if entry in to_pay else _other_action(row)
        invoices.append(shown(entry, row or seen, seen) | {"action": action})
    return invoices


def _other_action(row: Mapping[str, Any] | None) -> str:
    if row is None:
        return "undecided"
    if row["replaced_by"]:
        return "replaced"
    if row["decision"] == "approved":
        return "approved earlier" if row["is_handed_over"] else "unverified"
    return "hold" if row["decision"] == "review" else "reject"
