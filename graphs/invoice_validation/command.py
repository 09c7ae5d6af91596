"""Turn the command's arguments into a run, and show its result."""

import gc
import json
import logging
import sys
from argparse import Namespace
from concurrent.futures import Executor
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .answers import file_reviewer, read_decisions, refuse_to_overwrite
from .errors import CannotRun
from .invoice import squash
from .ledger import Ledger
from .output import export, page, terminal
from .policy import read_policy
from .readers import read_invoices
from .readers.options import ReadOptions
from .reference import read_reference
from .result import Result, conclude
from .review import Reviewer
from .run import validate
from .storage import exclusive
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
        ledger = Ledger(args.db or "invoices.db")
        if args.out and args.out.exists() and args.out != args.answers:
            refuse_to_overwrite(args.out, ledger)
        result = _validate(args, ledger, stack) if args.paths else _review(args, ledger)
    if args.report:
        args.report.write_text(page.render(result), encoding="utf-8")
    if args.out:
        export.write(result, args.out)
    if args.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        terminal.show(result)
    return 0 if result.report.passed else 1


def _validate(args: Namespace, ledger: Ledger, stack: ExitStack) -> Result:
    if args.model:
        load_model(args.model)
    names = ("decimal", "date_order", "rows", "currency", "encoding", "sign")
    options = ReadOptions(dict(args.column), **{name: getattr(args, name) for name in names})
    policy = read_policy(args.policy)
    reference = read_reference(args.vendors, args.orders, args.receipts, options)
    batch = read_invoices(args.paths, options)
    batch.columns += reference.columns
    for invoice in batch.invoices.values():  # here, unlike on a server, the user can say at once
        for problem in invoice.problems:
            if problem.rule == "sign" and not invoice.document:
                raise CannotRun(f"{invoice.source}: {problem.message}")
    with terminal.progress(len(batch.invoices)) as on_progress:
        result = validate(
            batch,
            ledger,
            reviewer=_reviewer(args, ledger),
            on_progress=on_progress,
            expected=read_decisions(args.expected) if args.expected else [],
            policy=policy,
            reference=reference,
            worker=ModelWorker(ledger, policy, args.model) if args.model else None,
            # The rules never wait, so in one process more threads only slow them.
            concurrency=args.concurrency or (8 if args.model or args.scheduler else 1),
            executor=_cluster(args.scheduler, stack) if args.scheduler else None,
        )
    found = {squash(rule): rule for rule, _ in result.findings()}
    for rule in policy.severity:
        if squash(rule) not in found and (close := get_close_matches(squash(rule), found, 1, 0.9)):
            result.notices.insert(0, f"The policy names {rule}. Is {found[close[0]]} meant?")
    return result


def _review(args: Namespace, ledger: Ledger) -> Result:
    if ledger.is_sqlite and not Path(ledger.name).exists():
        raise CannotRun(f"There is no ledger {ledger.name}. Name yours with --db.")
    with exclusive(ledger):
        report = ledger.confirm(ledger.rows(), {}, 0)
        return conclude(ledger, None, report, [], _reviewer(args, ledger))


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


def _reviewer(args: Namespace, ledger: Ledger) -> Reviewer | None:
    if args.answers:
        return file_reviewer(args.answers, ledger)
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
