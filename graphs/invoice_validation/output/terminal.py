"""The progress bar, the summary, and review prompts."""

import getpass
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.prompt import Prompt
from rich.table import Column, Table
from rich.text import Text

from ..result import VERIFIED, Result
from ..review import Answers
from .text import details, printable

_COLOURS = {"pay": "green", "hold": "yellow", "reject": "red", "undecided": "red"}
_COLOURS["unverified"] = "red"
_MOST_ROWS = 40


def _text(value: Any, style: str = "") -> Text:
    """A `Text`, so that `[red]` in a supplier's name is not read as markup."""
    return Text(printable("" if value is None else str(value))[:400], style)


def _amount(invoice: dict[str, Any]) -> str:
    amount = Decimal(invoice["to_pay"])
    return f"{amount:,} {invoice['currency'] or ''}".strip() if invoice["total"] else ""


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    bar = Progress("Validating", BarColumn(), MofNCompleteColumn(), console=Console(stderr=True))
    task = bar.add_task("", total=total)
    lock = threading.Lock()

    def advance(finished: int) -> None:
        with lock:
            if bar.finished:
                return
            bar.update(task, completed=finished)
            bar.start()
            if bar.finished:  # stop now, since a review prompt may follow
                bar.stop()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def show_totals(result: Result) -> None:
    console = Console(highlight=False)
    numbers = (Column(name, justify="right") for name in ("Invoices", "Due, less credit notes"))
    totals = Table("What to do", "Currency", *numbers, box=box.SIMPLE)
    for action, currency, count, amount in result.actions():
        label = _text(action.capitalize(), f"bold {_COLOURS.get(action, '')}")
        totals.add_row(label, _text(currency or "not stated"), str(count), f"{amount:,.2f}")
    console.print(totals if result.invoices else "Nothing is waiting for review.")


def show_details(result: Result) -> None:
    console = Console(highlight=False)
    attention = [invoice for invoice in result.invoices if invoice["decision"] != "approved"]
    if attention:
        table = Table(
            Column("Invoice", overflow="fold", ratio=2),
            Column("Due", justify="right", no_wrap=True),
            Column("Action", no_wrap=True),
            Column("Why", overflow="fold", ratio=3),
            title="Needs attention",
            title_justify="left",
            box=box.HORIZONTALS,
            show_lines=True,
            expand=True,
        )
        for invoice in attention[:_MOST_ROWS]:
            name = _text(" ".join(filter(None, (invoice["supplier"], invoice["number"]))))
            table.add_row(
                Text("\n").join(filter(None, (name, _text(invoice["source"], "dim")))),
                _text(_amount(invoice)),
                _text(invoice["action"], _COLOURS.get(invoice["action"], "")),
                Text("\n").join(_reasons(invoice)[:4]),
            )
        console.print(table)
        if len(attention) > _MOST_ROWS:
            console.print(f"… and {len(attention) - _MOST_ROWS} more; see --report or --out.")
    for notice in result.notices:
        console.print(Text(printable(f"Note: {notice}")))
    if any(invoice["decision"] == "review" for invoice in attention):
        console.print("Answer what is held with --review, or with --out FILE and --answers FILE.")
    if result.report.passed:
        console.print(f"[bold]Ledger verified.[/] {VERIFIED}")
    else:
        console.print("[bold red]Ledger not verified.[/] Pay nothing until it is put right.")
        console.print(Text(result.report.to_text()))


def _reasons(invoice: dict[str, Any]) -> list[Text]:
    reasons = [
        _text(f"{f['rule']}: ", "bold") + _text(f["message"], "not bold")
        for f in invoice["findings"]
    ]
    if review := invoice.get("review"):
        reasons.insert(0, _text(f"{review['reviewer']}: {review['reason']}"))
    return reasons


def ask(waiting: Answers) -> Answers:
    console = Console(highlight=False)
    answers = []
    with suppress(EOFError):  # Ctrl-D keeps the answers given so far
        reviewer = Prompt.ask("Your name", default=getpass.getuser()) if waiting else ""
        for invoice in waiting:
            parts = (invoice["source"], invoice["supplier"], invoice["number"], _amount(invoice))
            title = _text("  ".join(filter(None, parts)), "bold")
            console.print("", title, _text(details(invoice)), *_reasons(invoice), sep="\n")
            choice = Prompt.ask("approve, reject, skip or quit", choices=list("arsq"), default="s")
            if choice == "q":
                break
            if choice != "s":
                while not (reason := Prompt.ask("Why").strip()):
                    pass
                answer = {"id": invoice["id"], "reviewer": reviewer, "reason": reason}
                answers.append(answer | {"decision": "approved" if choice == "a" else "rejected"})
    return answers
