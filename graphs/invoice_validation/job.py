"""Invoices as tasks, each with the rules for what it may write to the ledger."""

from collections.abc import Iterator, Mapping

from copilot_tools import Task, TaskRecord
from copilot_tools.verify import Allow, AtLeast, OneOf

from .checks import run_checks
from .context import Context
from .invoice import Invoice, at_least, decide
from .policy import Policy
from .schema import facts

_TASKS = 32
_MOST_IN_A_TASK = 100


def plan(
    invoices: Mapping[str, Invoice], contexts: Mapping[str, Context], policy: Policy, trusted: bool
) -> Iterator[Task]:
    """A task must insert its invoices' rows, no more lenient than the checks, and nothing else.

    A task costs more than the checks of a row do, so the `trusted` rules worker gets several
    invoices of a large batch in each. It alone is relied on to run the slow official rules.
    """
    entries = [entry for entry in invoices if entry in contexts]
    size = min(len(entries) // _TASKS + 1, _MOST_IN_A_TASK) if trusted else 1
    for part in (entries[n : n + size] for n in range(0, len(entries), size)):
        data = {}
        rules = list[Allow | AtLeast]([AtLeast(len(part), "decisions.*", ops="insert")])
        for entry in part:
            invoice = invoices[entry]
            context = contexts[entry]
            with_policy = context.model_copy(update={"policy": policy})
            findings = run_checks(invoice, with_policy, official=not trusted)
            row = facts(invoice) | {"decision": OneOf(*at_least(decide(findings)))}
            rules.append(Allow(f"decisions.{entry}", ops="insert", to=row))
            data[entry] = [
                model.model_dump(mode="json", exclude_defaults=True) for model in (invoice, context)
            ]
        more = f" and {len(part) - 1} more" if part[1:] else ""
        yield Task(f"Validate {invoices[part[0]].source}{more}", data=data, rules=rules)


def unpack(task: TaskRecord, policy: Policy) -> Iterator[tuple[str, Invoice, Context]]:
    """Each invoice of a task, with its entry and its context."""
    for entry, (invoice, context) in task["data"].items():
        yield entry, Invoice(**invoice), Context(**context, policy=policy)
