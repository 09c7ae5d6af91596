"""Set a batch beside the ledger: what it holds already, what is new, and what the news changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import bills, lookup
from .context import Context, build_contexts
from .identity import Entries, content_id, content_of, own_rows
from .invoice import Finding, Invoice, decide
from .keys import key, names_of, numbered_keys, numbers_of, supplier_key
from .ledger import Decided, Ledger
from .policy import Policy
from .readers import Batch
from .reference import Reference
from .revisions import READING_RULES, findings_of, is_news, is_open, reading_of, succeed
from .schema import facts, invoice_of

_Rows = dict[str, dict[str, Any]]


@dataclass
class Loaded:
    invoices: dict[str, Invoice] = field(default_factory=dict)
    """The batch in its order, by the entry that each invoice has or is to have in the ledger."""
    contexts: dict[str, Context] = field(default_factory=dict)
    """For the invoices that are still to be decided."""
    revised: list[Decided] = field(default_factory=list)
    """New versions of invoices that wait in the ledger, and that this batch has news of."""
    notices: list[str] = field(default_factory=list)

    def add_recorded(self, entry: str, invoice: Invoice, recorded: Invoice) -> None:
        is_read_anew = recorded.origin.cells and content_id(invoice) != content_of(entry)
        if is_read_anew and invoice.total != recorded.total:  # the same cells, with another option
            invoice = recorded.model_copy(update={"source": invoice.source})
            self.notices.append(f"{invoice.source} was read with another total, and that stands.")
        self.invoices[entry] = invoice

    def add_revision(self, entry: str, invoice: Invoice, findings: list[Finding]) -> None:
        self.revised.append((entry, invoice, decide(findings), findings))
        name = f"{invoice.supplier} {invoice.number} ({invoice.source})"
        self.notices.append(f"{name} waits, and now has the id {entry}. {findings[-1].message}")

    def entries(self) -> dict[str, dict[str, Any]]:
        """What a graph keeps of each invoice, to verify its row or to show that it has none."""
        names = ("source", "supplier", "number", "currency", "total", "kind")
        rows = {entry: facts(invoice) for entry, invoice in self.invoices.items()}
        return {entry: {name: row[name] for name in names} for entry, row in rows.items()}


def load(batch: Batch, ledger: Ledger, policy: Policy, reference: Reference) -> Loaded:
    """Work out what a batch adds to the ledger. It records only the batch's payments."""
    invoices = [invoice.model_copy() for invoice in batch.invoices.values()]
    ledger.record_payments(batch.payments)
    related = _Related(ledger, reference)
    related.fetch_for([*invoices, *batch.payments])
    own = own_rows(invoices, related.rows, related.invoices, ledger.count_related)
    others = related.apart_from(own.values())
    waiting = {entry: other for entry, other in others.items() if is_open(related.rows[entry])}

    names = reference.names_of
    changeable = [*invoices, *waiting.values()]
    undecided = [i for n, i in enumerate(invoices) if n not in own or is_open(related.rows[own[n]])]
    standing = [other for e, other in others.items() if related.rows[e]["decision"] != "rejected"]
    keys = (k for bill in changeable for k in numbered_keys(numbers_of(bill), names(bill)))
    for invoice in invoices:
        bills.apply_status(invoice)
    bills.deduct_payments(ledger.payments(keys), changeable, names)
    bills.hold_what_may_be_paid(batch.payments, invoices, [*invoices, *others.values()], names)
    bills.hold_what_is_corrected(changeable, [*invoices, *standing], names)
    bills.hold_what_is_credited_twice(changeable, [*invoices, *standing], names)
    bills.compare_copies(changeable, policy, names)
    bills.wait_for_credit_notes(undecided, [*undecided, *waiting.values()], policy, names)

    loaded = Loaded()
    entries = Entries(related.taken)
    new = {}
    for index, invoice in enumerate(invoices):
        _note_origin(invoice, policy, reference)
        if index in own and related.still_stands(own[index], invoice, policy):
            loaded.add_recorded(own[index], invoice, related.invoices[own[index]])
        else:
            entry = entries.new(content_id(invoice))
            loaded.invoices[entry] = new[entry] = invoice
    for entry, invoice in waiting.items():
        if findings := _news_for(invoice, related.rows[entry], policy):
            invoice.replaces = entry
            loaded.add_revision(entries.new(content_of(entry)), invoice, findings)
            related.rows[entry]["decision"] = decide(findings)
    loaded.contexts = related.contexts_for(new)
    return loaded


def _note_origin(invoice: Invoice, policy: Policy, reference: Reference) -> None:
    own_names = names_of(invoice)
    vendor_names = [name for name in reference.names_of(invoice) if name not in own_names]
    how = {"reading": reading_of(invoice, policy), "vendor_names": vendor_names}
    invoice.origin = invoice.origin.model_copy(update=how)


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

    def _fetch(self, keys: Iterable[str]) -> None:
        found = self._ledger.related(keys)
        self.taken |= found.keys()
        for entry, row in found.items():
            if not row["replaced_by"] and entry not in self.rows:
                self.rows[entry] = row
                self.invoices[entry] = invoice_of(row)

    def fetch_for(self, invoices: Sequence[Invoice]) -> None:
        if not self._ledger.count():
            return
        names = self._reference.names_of
        self._fetch(k for invoice in invoices for k in lookup.keys_sought(invoice, names(invoice)))
        # A waiting invoice may get a new version, whose entry must be free.
        waiting = [entry for entry, row in self.rows.items() if is_open(row)]
        self._fetch([key("content", content_of(entry)) for entry in waiting])

    def still_stands(self, entry: str, invoice: Invoice, policy: Policy) -> bool:
        """Whether the invoice's own row stands. If not, the invoice becomes its next version."""
        row = self.rows[entry]
        if is_open(row) and is_news(invoice, self.invoices[entry], row, policy):
            succeed(invoice, self.invoices[entry], row)
            return False
        return True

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
            (row, self.invoices[row["entry"]]) for row in rows if row["entry"] not in replaced
        ]
        suppliers = {supplier_key(invoice.supplier) for invoice in new.values() if invoice.iban}
        return build_contexts(new, recorded, self._ledger.last_accounts(suppliers), self._reference)
