"""An invoice as a task, and what the ledger must hold once that task is done."""

from collections.abc import Iterable, Mapping
from typing import Any

from copilot_tools import Report, Task, TaskRecord, verify_state
from copilot_tools.verify import Anything, OneOf

from .checks import run_checks
from .context import Context, build_contexts
from .invoice import BY_STRICTNESS, Decision, Invoice, decide
from .ledger import Ledger, facts
from .policy import Policy
from .reference import Reference


def plan(
    invoices: Mapping[str, Invoice],
    ledger: Ledger,
    policy: Policy,
    reference: Reference,
    *,
    official: bool,
) -> list[Task]:
    """A task for each invoice that the ledger does not hold yet.

    Each carries the most lenient decision that it may get. The `official` rules are slow, so they
    count here only when the worker cannot be relied on to run them.
    """
    tasks = []
    for entry, context in build_contexts(invoices, ledger.invoices(), reference).items():
        invoice = invoices[entry]
        findings = run_checks(
            invoice, context.model_copy(update={"policy": policy}), official=official
        )
        data = {
            "invoice": invoice.model_dump(mode="json", exclude_defaults=True),
            "context": context.model_dump(mode="json", exclude_defaults=True),
            "at_least": decide(findings),
        }
        tasks.append(Task(f"Validate {invoice.source}", id=entry, data=data))
    return tasks


def unpack(task: TaskRecord, policy: Policy) -> tuple[Invoice, Context]:
    return Invoice(**task["data"]["invoice"]), Context(**task["data"]["context"], policy=policy)


def at_least(decision: Decision) -> tuple[Decision, ...]:
    return BY_STRICTNESS[BY_STRICTNESS.index(decision) :]


def expected_row(task: TaskRecord) -> dict[str, Any]:
    """From the input alone, never from the worker's account."""
    return facts(Invoice(**task["data"]["invoice"])) | {
        "entry": task["id"],
        "decision": OneOf(*at_least(task["data"]["at_least"])),
    }


def check_recorded(ledger: Ledger, task: TaskRecord) -> Report:
    expected, row = expected_row(task), ledger.row(task["id"])
    final = {"row": {name: row[name] for name in expected}} if row else {}
    return verify_state(start={}, final=final, expected={"row": expected})


def expected_changes(
    tasks: Iterable[TaskRecord],
    entries: Mapping[str, Mapping[str, Any]],
    known_decisions: Mapping[str, Decision],
) -> dict[str, Any]:
    """A new row for each open task. An entry recorded earlier must still be its invoice's."""
    rows = {entry: dict(values) for entry, values in entries.items()}
    free = dict.fromkeys(("idempotency_key", "findings", "decided_by"), Anything())
    rows |= {task["id"]: expected_row(task) | free for task in tasks if task["status"] == "pending"}
    for entry, decision in known_decisions.items():
        rows[entry]["decision"] = decision
    return {"decisions": rows}
