"""The `validate-invoices` command. Nothing heavy is imported until the arguments are read."""

import argparse
import codecs
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from .errors import CannotRun
from .output.text import printable

SAMPLE = Path(__file__).parent / "sample"
# A copy of this template must not send its users to the original.
_COMMAND = (
    "validate-invoices"
    if __package__ == "graphs.invoice_validation"
    else f"python -m {__package__}"
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number of at least 1")
    return int(text)


def _column(text: str) -> tuple[str, str]:
    field, _, header = text.partition("=")
    if not header:
        raise argparse.ArgumentTypeError("must be FIELD=HEADER, such as total=Betrag")
    return field.strip().lower(), header


def _accepted(text: str) -> tuple[str, str]:
    field, _, word = text.partition("=")
    if field.strip().lower() not in ("type", "status", "means") or not word.strip():
        raise argparse.ArgumentTypeError("must be type=WORD, status=WORD or means=WORD")
    return field.strip().lower(), word.strip()


def _encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text} is not an encoding") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_COMMAND,
        description="Check invoices, record a decision on each in a ledger, and verify the ledger.",
        epilog="Exit status: 0 ledger verified (whatever the decisions), 1 not, 2 could not run.",
    )
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="tables, e-invoices, mails, ZIP files or folders",
    )
    add(
        "--sample",
        action="store_const",
        const=SAMPLE,
        help="run on the bundled sample, with a throwaway ledger",
    )
    add("--db", metavar="FILE_OR_URL", help="the ledger: SQLite (invoices.db) or postgresql://…")

    add = parser.add_argument_group("reading tables").add_argument
    add(
        "--column",
        type=_column,
        action="append",
        default=[],
        metavar="FIELD=HEADER",
        help="name a column",
    )
    add(
        "--ignore-column",
        action="append",
        default=[],
        metavar="HEADER",
        help="a column that does not change what is due",
    )
    add("--decimal", choices=".,", metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="the order of day, month and year")
    add("--rows", choices=["invoices", "lines"], help="what one row is")
    add("--sign", choices=["positive", "negative"], help="the sign of an invoice's total")
    add("--currency", type=str.upper, metavar="CODE", help="for invoices that state none")
    add("--encoding", type=_encoding, metavar="NAME", help="if not UTF-8, UTF-16 or Windows-1252")

    add = parser.add_argument_group("checks").add_argument
    add("--policy", help="limits and tolerances, in TOML", **file)
    add(
        "--accept",
        type=_accepted,
        action="append",
        default=[],
        metavar="FIELD=WORD",
        help="a type, status or means of payment that means 'pay this by transfer'",
    )
    add("--vendors", help="known vendors and their bank accounts", **file)
    add("--orders", help="purchase orders, for a two-way match", **file)
    add("--receipts", help="goods receipts, for a three-way match", **file)
    add("--expected", help="known decisions (source, decision) to verify too", **file)

    add = parser.add_argument_group("review, with or without files").add_argument
    add("--waiting", action="store_true", help="list all that waits for review in the ledger")
    add("--review", action="store_true", help="ask a person about what waits")
    add("--answers", help="the file from --out, with decisions, reviewers and reasons", **file)

    add = parser.add_argument_group("workers").add_argument
    add("--model", metavar="PROVIDER:NAME", help="run an agent on each invoice, not just the rules")
    add(
        "--concurrency",
        type=_positive,
        metavar="N",
        help="invoices at once (1; 8 with --model or --scheduler)",
    )
    add("--scheduler", metavar="tcp://HOST:PORT", help="run the workers on this Dask cluster")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print one JSON document")
    add("--report", type=Path, metavar="FILE.html", help="write a page that stands alone")
    add("--out", type=Path, metavar="FILE", help="write the decisions to a .csv or .xlsx file")
    return parser


def _check_extras(args: argparse.Namespace) -> None:
    needed = dict.fromkeys(["sqlalchemy", "facturx", "saxonche", "openpyxl", "rich"], "invoices")
    if (args.db or "").startswith("postgres") and "://" in args.db:
        needed |= dict.fromkeys(["psycopg", "langgraph.checkpoint.postgres"], "postgres")
    if args.scheduler:
        needed["distributed"] = "dask"
    for module, extra in needed.items():
        if find_spec(module) is None:
            raise CannotRun(f"This needs {module}: pip install 'langgraph-copilot-tools[{extra}]'")


def _stop(*_: Any) -> NoReturn:
    # The run is safe against kill -9, so there is no need to wait for the workers.
    cursor = b"\x1b[?25h" * sys.stderr.isatty()
    os.write(2, cursor + b"\nStopped. Run the same command to go on from here.\n")
    os._exit(130)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    inputs = bool(args.paths) + bool(args.sample) + args.waiting
    if inputs > 1 or not (inputs or args.review or args.answers):
        parser.error("give files or folders to check, or --sample, or --waiting")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a supplier's letters
    previous = signal.signal(signal.SIGINT, _stop)
    try:
        _check_extras(args)
        from .command import execute

        return execute(args)
    except (CannotRun, OSError) as error:
        print(f"{_COMMAND}: {printable(str(error))}", file=sys.stderr)
        return 2
    except Exception:  # status 1 would say that the run finished and was not verified
        traceback.print_exc()
        return 2
    finally:
        signal.signal(signal.SIGINT, previous)
