"""Set a batch beside the ledger: what it holds already, what is new, and what the news changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import bills, lookup
from .context import Context, build_contexts
from .identity import Entries, content_id, content_of, own_rows
from .invoice import Finding, Invoice, decide
from .keys import key, loose, numbered_keys, referring_keys, supplier_key
from .ledger import Decided, Ledger
from .policy import Policy
from .readers import Batch
from .reference import Reference
from .revisions import READING_RULES, findings_of, is_news, is_open, reading_of, succeed
from .schema import facts, invoice_of

_Rows = dict[str, dict[str, Any]]


@dataclass
class Loaded:
    invoices: dict[str, Invoice]
    """The batch in its order, by the entry that each invoice has or is to have in the ledger."""
    contexts: dict[str, Context]
    """For the invoices that are still to be decided."""
    revised: list[Decided] = field(default_factory=list)
    """New versions of invoices that wait in the ledger, and that this batch has news of."""

    def entries(self) -> dict[str, dict[str, Any]]:
        """What a graph keeps of each invoice, to verify its row or to show that it has none."""
        names = ("source", "supplier", "number", "currency", "total", "kind")
        rows = {entry: facts(invoice) for entry, invoice in self.invoices.items()}
        return {entry: {name: row[name] for name in names} for entry, row in rows.items()}

    def notices(self) -> list[str]:
        return [
            f"{invoice.supplier} {invoice.number} ({invoice.source}) waits in the ledger, and now "
            f"has the id {entry}. {findings[-1].message}"
            for entry, invoice, _, findings in self.revised
        ]


def load(batch: Batch, ledger: Ledger, policy: Policy, reference: Reference) -> Loaded:
    """Work out what a batch adds to the ledger. It writes nothing."""
    invoices = [invoice.model_copy() for invoice in batch.invoices.values()]
    related = _Related(ledger, reference)
    related.fetch_for([*invoices, *batch.payments])
    own = own_rows(invoices, related.rows, related.invoices, ledger.count)
    undecided = [i for n, i in enumerate(invoices) if n not in own or is_open(related.rows[own[n]])]
    others = related.apart_from(own.values())

    waiting = [invoice for entry, invoice in others.items() if is_open(related.rows[entry])]
    names = reference.names_of
    for invoice in invoices:
        bills.apply_status(invoice)
    bills.apply_payments(batch.payments, invoices, list(others.values()), names)
    for invoice in undecided:
        if bills.corrected_numbers(invoice):
            bills.deduct_approved(invoice, related.approved_before(invoice, undecided))
    bills.apply_corrections([*invoices, *waiting], names)
    bills.compare_copies([*invoices, *waiting], policy, names)
    bills.wait_for_credit_notes(undecided, policy, names)

    entries = Entries(related.taken)
    loaded = Loaded({}, {})
    new = {}
    for index, invoice in enumerate(invoices):
        entry = own.get(index)
        invoice.origin = invoice.origin.model_copy(update={"reading": reading_of(invoice, policy)})
        row = related.rows[entry] if entry else None
        if row and is_open(row) and is_news(invoice, related.invoices[row["entry"]], row, policy):
            succeed(invoice, related.invoices[row["entry"]], row)
            entry = None
        if entry is None:
            entry = entries.new(content_id(invoice))
            new[entry] = invoice
        loaded.invoices[entry] = invoice
    for entry, invoice in others.items():
        if is_open(row := related.rows[entry]) and (findings := _news_for(invoice, row, policy)):
            invoice.replaces = entry
            loaded.revised.append(
                (entries.new(content_of(entry)), invoice, decide(findings), findings)
            )
            related.rows[entry] = row | {"decision": decide(findings)}
            related.invoices[entry] = invoice
    loaded.contexts = related.contexts_for(new)
    return loaded


def _news_for(invoice: Invoice, row: dict[str, Any], policy: Policy) -> list[Finding]:
    """All the findings on a waiting invoice, if the batch has added one."""
    known = {finding["message"] for finding in row["findings"]}
    added = [problem for problem in invoice.problems if problem.message not in known]
    return findings_of(row) + policy.with_severities(added) if added else []


class _Related:
    """The rows of the ledger that bear on a batch."""

    def __init__(self, ledger: Ledger, reference: Reference) -> None:
        self._ledger = ledger
        self._reference = reference
        self.rows: _Rows = {}
        """The current ones."""
        self.invoices: dict[str, Invoice] = {}
        self.taken: set[str] = set()
        """The entries of the current ones, and of those that have been replaced."""

    def _fetch(self, keys: Iterable[str]) -> list[str]:
        found = self._ledger.related(keys)
        self.taken |= found.keys()
        current = [entry for entry, row in found.items() if not row["replaced_by"]]
        for entry in current:
            if entry not in self.rows:
                self.rows[entry] = found[entry]
                self.invoices[entry] = invoice_of(found[entry])
        return current

    def fetch_for(self, invoices: Sequence[Invoice]) -> None:
        if not self._ledger.count():
            return
        names = self._reference.names_of
        self._fetch(k for invoice in invoices for k in lookup.keys_sought(invoice, names(invoice)))
        for invoice in invoices:
            self._family_of(invoice)
        # A waiting invoice may get a new version, whose entry must be free.
        waiting = [entry for entry, row in self.rows.items() if is_open(row)]
        self._fetch([key("content", content_of(entry)) for entry in waiting])

    def _family_of(self, correction: Invoice) -> set[str]:
        """The invoices that it corrects, and all the documents that correct or credit those."""
        names = self._reference.names_of(correction)
        family = set[str]()
        asked = set[str]()
        numbers = set(bills.corrected_numbers(correction))
        while numbers:
            asked |= numbers
            family |= {*self._fetch(numbered_keys(numbers, names) + referring_keys(numbers, names))}
            members = (self.invoices[entry] for entry in family)
            numbers = {n for member in members for n in bills.corrected_numbers(member)} - asked
        return family

    def approved_before(self, correction: Invoice, undecided: Iterable[Invoice]) -> list[Invoice]:
        """What has been handed over for the bill, and the credit notes on it in this batch."""
        family = self._family_of(correction)
        paid = [self.invoices[entry] for entry in family if self.rows[entry]["is_handed_over"]]
        names = set(self._reference.names_of(correction))
        numbers = set(bills.corrected_numbers(correction))
        credits = [
            credit
            for credit in undecided
            if credit.is_credit
            and supplier_key(credit.supplier) in names
            and numbers & {*map(loose, credit.refers_to)}
        ]
        return paid + credits if paid else []

    def apart_from(self, entries: Iterable[str]) -> dict[str, Invoice]:
        """Copies of the other invoices, each with what was not understood of it as its problems."""
        own = set(entries)
        rules = {*READING_RULES, "payment", "corrected"}
        return {
            entry: invoice.model_copy(
                update={"problems": [f for f in findings_of(self.rows[entry]) if f.rule in rules]}
            )
            for entry, invoice in self.invoices.items()
            if entry not in own
        }

    def contexts_for(self, new: dict[str, Invoice]) -> dict[str, Context]:
        replaced = {invoice.replaces for invoice in new.values()}
        rows = sorted(self.rows.values(), key=lambda row: (row["date"] or "", row["entry"]))
        recorded = [
            (row, self.invoices[row["entry"]])
            for row in rows
            if row["entry"] not in replaced and not _is_rejected_copy(row)
        ]
        suppliers = {supplier_key(invoice.supplier) for invoice in new.values() if invoice.iban}
        return build_contexts(new, recorded, self._ledger.last_accounts(suppliers), self._reference)


def _is_rejected_copy(row: dict[str, Any]) -> bool:
    """It adds nothing to the invoice that it repeats."""
    return any(f["rule"] == "duplicate" and f["severity"] == "reject" for f in row["findings"])
