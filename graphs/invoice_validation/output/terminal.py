"""The progress bar, the summary, and review prompts."""

import getpass
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.prompt import Prompt
from rich.table import Column, Table
from rich.text import Text

from ..run import Answers, Result
from .text import printable

_COLOURS = {"approved": "green", "review": "yellow", "rejected": "red"}
_MOST_ROWS = 40


def _text(value: Any, style: str = "") -> Text:
    """A `Text`, so that `[red]` in a supplier's name is not read as markup."""
    return Text(printable("" if value is None else str(value))[:400], style)


def _amount(invoice: dict[str, Any]) -> str:
    return (
        f"{Decimal(invoice['total']):,} {invoice['currency'] or ''}".strip()
        if invoice["total"]
        else ""
    )


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    bar = Progress("Validating", BarColumn(), MofNCompleteColumn(), console=Console(stderr=True))
    task, lock = bar.add_task("", total=total), threading.Lock()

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


def show(result: Result) -> None:
    console = Console(highlight=False)
    attention = [invoice for invoice in result.invoices if invoice["decision"] != "approved"]
    if attention:
        table = Table(
            Column("Invoice", overflow="fold", ratio=2),
            Column("Total", justify="right", no_wrap=True),
            Column("Decision", no_wrap=True),
            Column("Why", overflow="fold", ratio=3),
            title="Needs attention",
            title_justify="left",
            box=box.HORIZONTALS,
            show_lines=True,
            expand=True,
        )
        for invoice in attention[:_MOST_ROWS]:
            name = _text(" ".join(filter(None, (invoice["supplier"], invoice["number"]))))
            decision = invoice["decision"] or "undecided"
            table.add_row(
                Text("\n").join(filter(None, (name, _text(invoice["source"], "dim")))),
                _text(_amount(invoice)),
                _text(decision, _COLOURS.get(decision, "red")),
                Text("\n").join(_reasons(invoice)[:4]),
            )
        console.print(table)
        if len(attention) > _MOST_ROWS:
            console.print(f"… and {len(attention) - _MOST_ROWS} more; see --report or --out.")
    numbers = (Column(name, justify="right") for name in ("Invoices", "Total"))
    totals = Table("Decision", "Currency", *numbers, box=box.SIMPLE)
    for decision, currency, count, total in result.totals():
        label = _text(decision, _COLOURS.get(decision, "red"))
        totals.add_row(label, _text(currency or "not stated"), str(count), f"{total:,.2f}")
    console.print(totals)
    for notice in result.notices:
        console.print(_text(f"Note: {notice}", "dim"))
    if result.paused:
        console.print("Paused for review. Run it again in a terminal, or with --answers FILE.")
    if result.report.passed:
        verdict = "each invoice has one decision, and nothing else changed."
        console.print(f"[bold green]Verified:[/] {verdict}")
    else:
        console.print("[bold red]Not verified:[/] the ledger is not as it should be.")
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
    console, answers = Console(highlight=False), []
    try:
        reviewer = Prompt.ask("Your name", default=getpass.getuser())
        for invoice in waiting:
            parts = (invoice["source"], invoice["supplier"], invoice["number"], _amount(invoice))
            console.print(
                "", _text("  ".join(filter(None, parts)), "bold"), *_reasons(invoice), sep="\n"
            )
            choice = Prompt.ask("approve, reject, skip or quit", choices=list("arsq"), default="s")
            if choice == "q":
                break
            if choice != "s":
                while not (reason := Prompt.ask("Why").strip()):
                    pass
                decision = "approved" if choice == "a" else "rejected"
                answers.append(
                    {
                        "source": invoice["source"],
                        "decision": decision,
                        "reviewer": reviewer,
                        "reason": reason,
                    }
                )
    except EOFError:
        pass  # Ctrl-D keeps the answers given so far
    return answers
