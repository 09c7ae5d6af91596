"""Turn the command's arguments into a run, and show its result."""

import gc
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .answers import file_reviewer, read_decisions, refuse_to_overwrite
from .errors import CannotRun
from .invoice import squash
from .ledger import Ledger
from .output import delivery, terminal
from .policy import Policy, read_policy
from .readers import read_invoices
from .readers.options import ReadOptions
from .reference import read_reference
from .result import Result
from .review import Reviewer
from .run import Output, review_only, validate
from .workers import load_model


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
        output = partial(delivery.prepare, report=args.report, out=args.out, as_json=args.json)
        if args.paths:
            result = _validate(args, ledger, stack, output)
        else:
            result = _review(args, ledger, output)
    return 0 if result.report.passed else 1


def _validate(args: Namespace, ledger: Ledger, stack: ExitStack, output: Output) -> Result:
    if args.model:
        load_model(args.model)
    if len(dict(args.column)) < len(args.column):
        raise CannotRun("--column names one field twice. Each field has one column.")
    names = ("decimal", "date_order", "rows", "currency", "encoding", "sign")
    options = ReadOptions(
        dict(args.column),
        ignore=args.ignore_column,
        skip=_own_files(args, ledger),
        **{name: getattr(args, name) for name in names},
    )
    policy = _policy(args)
    reference = read_reference(args.vendors, args.orders, args.receipts, options)
    batch = read_invoices(args.paths, options)
    batch.columns += reference.columns
    for invoice in batch.invoices.values():  # here, unlike on a server, the user can say at once
        for problem in invoice.problems:
            if problem.rule == "sign" and not invoice.document:
                raise CannotRun(f"{invoice.source}: {problem.message}")

    def with_policy_notices(result: Result) -> Callable[[], None]:
        result.notices[:0] = _misspelt_rules(policy, result)
        return output(result)

    with terminal.progress(len(batch.invoices)) as on_progress:
        return validate(
            batch,
            ledger,
            reviewer=_reviewer(args, ledger),
            on_progress=on_progress,
            expected=read_decisions(args.expected) if args.expected else [],
            policy=policy,
            reference=reference,
            model=args.model,
            output=with_policy_notices,
            # The rules never wait, so in one process more threads only slow them.
            concurrency=args.concurrency or (8 if args.model or args.scheduler else 1),
            executor=_cluster(args.scheduler, stack) if args.scheduler else None,
        )


def _policy(args: Namespace) -> Policy:
    policy = read_policy(args.policy)
    accepted = {field: list(words) for field, words in policy.accept.items()}
    for field, word in args.accept:
        accepted.setdefault(field, []).append(word)
    return policy.model_copy(update={"accept": accepted})


def _misspelt_rules(policy: Policy, result: Result) -> Iterator[str]:
    found = {squash(rule): rule for rule, _ in result.findings()}
    for rule in policy.severity:
        if squash(rule) not in found and (close := get_close_matches(squash(rule), found, 1, 0.9)):
            yield f"The policy names {rule}. Is {found[close[0]]} meant?"


def _own_files(args: Namespace, ledger: Ledger) -> set[Path]:
    """The files that the command itself uses, which are no invoices wherever they lie."""
    named = (args.policy, args.vendors, args.orders, args.receipts, args.expected, args.answers)
    files = [*filter(None, (*named, args.report)), Path(f"{ledger.name}.lock")]
    for database in (ledger.name, f"{ledger.name}.checkpoints"):
        files += [Path(database + suffix) for suffix in ("", "-wal", "-shm", "-journal")]
    return {file.resolve() for file in files}


def _review(args: Namespace, ledger: Ledger, output: Output) -> Result:
    if ledger.is_sqlite and not Path(ledger.name).exists():
        raise CannotRun(f"There is no ledger {ledger.name}. Name yours with --db.")
    return review_only(ledger, _reviewer(args, ledger), output)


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
        if output.is_dir():
            raise CannotRun(f"{output} is a folder.")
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
