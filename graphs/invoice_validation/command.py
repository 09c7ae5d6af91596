"""Turn the command's arguments into a run, and show its result."""

import gc
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .errors import CannotRun
from .ledger import Ledger
from .output import export, page, terminal
from .policy import read_policy
from .readers import read_invoices
from .readers.options import ReadOptions
from .reference import read_reference
from .review import problem_with, read_decisions
from .run import Answers, validate
from .workers import ModelWorker, load_model


def execute(args: Namespace) -> int:
    # Most objects are the imports' and the batch's, which the collector would scan over and over.
    gc.freeze()
    gc.set_threshold(50_000)
    # When a database fails, LangGraph logs a traceback for each task that it can no longer save.
    logging.getLogger("concurrent.futures").disabled = True
    with ExitStack() as stack:
        if args.sample:
            _use_sample(args, stack)
        _check_outputs(args)
        if args.model:
            load_model(args.model)
        options = ReadOptions(
            dict(args.column),
            args.decimal,
            args.date_order,
            args.rows,
            args.currency,
            args.encoding,
        )
        policy = read_policy(args.policy)
        reference = read_reference(args.vendors, args.orders, args.receipts, options)
        expected = read_decisions(args.expected) if args.expected else []
        batch = read_invoices(args.paths, options)
        reviewer = _reviewer(args, {invoice.source for invoice in batch.invoices.values()})
        ledger = Ledger(args.db or "invoices.db")
        with terminal.progress(len(batch.invoices)) as on_progress:
            result = validate(
                batch,
                ledger,
                reviewer=reviewer,
                on_progress=on_progress,
                expected=expected,
                policy=policy,
                reference=reference,
                worker=ModelWorker(ledger, policy, args.model) if args.model else None,
                # The rules never wait, so in one process more threads only slow them.
                concurrency=args.concurrency or (8 if args.model or args.scheduler else 1),
                executor=_cluster(args.scheduler, stack) if args.scheduler else None,
            )
    if args.report:
        args.report.write_text(page.render(result), encoding="utf-8")
    if args.out:
        export.write(result, args.out)
    if args.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        terminal.show(result)
    return 0 if result.report.passed else 1


def _use_sample(args: Namespace, stack: ExitStack) -> None:
    args.paths = [args.sample / "inbox"]
    args.db = args.db or str(Path(stack.enter_context(TemporaryDirectory()), "sample.db"))
    args.policy = args.policy or args.sample / "policy.toml"
    for name in ("vendors", "orders", "receipts"):
        setattr(args, name, getattr(args, name) or args.sample / f"{name}.csv")


def _check_outputs(args: Namespace) -> None:
    if args.out and args.out.suffix.lower() not in (".csv", ".xlsx"):
        raise CannotRun("--out must end in .csv or .xlsx.")
    files = (args.policy, args.vendors, args.orders, args.receipts, args.expected, args.db)
    inputs = [Path(path).resolve() for path in (*args.paths, *files) if path]
    for output in filter(None, (args.out, args.report)):
        if not output.parent.is_dir():
            raise CannotRun(f"{output}: there is no folder {output.parent}.")
        if output.resolve() in inputs:
            raise CannotRun(f"{output} is an input, and would be overwritten.")
    if args.out and any(args.out.resolve().is_relative_to(path) for path in inputs):
        raise CannotRun(f"{args.out} is in an input folder, and the next run would read it.")


def _reviewer(args: Namespace, sources: set[str]) -> Callable[[Answers], Answers] | None:
    if args.answers:
        # Rows with no reviewer and no reason are those of an --out file that nobody filled in.
        rows = [
            row for row in read_decisions(args.answers) if row.get("reviewer") or row.get("reason")
        ]
        if not rows:
            raise CannotRun(f"{args.answers}: no row has a decision, a reviewer and a reason.")

        if problem := problem_with(rows, sources):
            raise CannotRun(f"{args.answers}: {problem}")

        def still_open(waiting: Answers) -> Answers:
            unanswered = {invoice["source"] for invoice in waiting}
            return [row for row in rows if row["source"] in unanswered]

        return still_open
    if not args.review:
        return None
    return terminal.ask if sys.stdin.isatty() and not args.json else lambda _: []


def _cluster(address: str, stack: ExitStack) -> Executor:
    from distributed import Client

    try:
        client: Any = stack.enter_context(Client(address, timeout=10, set_as_default=False))  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise CannotRun(f"There is no Dask scheduler at {address}: {error}") from None
    try:
        client.wait_for_workers(1, timeout=60)
    except TimeoutError:
        raise CannotRun(f"The Dask scheduler at {address} has no workers.") from None
    executor: Executor = client.get_executor(pure=False)
    return executor
