"""The `verify-state` command."""

import argparse
import json
import sqlite3
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._text import printable
from .compare import compare_states
from .files import read_state
from .report.result import Report
from .rules.files import rule_set
from .spec import Spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verify-state",
        description="Compare a final state with the expected one, or judge it by rules. "
        "Each state is a JSON or YAML file, a SQLite file or a folder.",
        epilog="Exit status: 0 passed, 1 differences, 2 no verdict, as for bad input.",
    )
    add = parser.add_argument
    add("--start", type=Path, required=True, metavar="F", help="the state before the run")
    add("--final", type=Path, required=True, metavar="F", help="the state after the run")
    goal = parser.add_mutually_exclusive_group().add_argument
    goal("--expected", type=Path, metavar="F", help="the whole state that the run should leave")
    goal("--changes", type=Path, metavar="F", help="only what should change")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--rules", metavar="F", help="a YAML or JSON file of limits on what may change", **many)
    add("--ignore", metavar="PATH=REASON", help="a path that is not compared, and why", **many)
    add("--unordered", metavar="PATH[=FIELD]", help="a list whose order does not count", **many)
    add("--redact", metavar="PATH", help="a path whose values are kept out of the report", **many)
    add(
        "--gitignore", action="store_true", help="in folders, leave out what git ignores at --start"
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", type=Path, metavar="FILE.html", help="also write the report as a page")
    return parser


def _read(path: Path, spec: Spec, args: argparse.Namespace, start: Any = None) -> Any:
    try:
        state = read_state(path, spec, gitignore=args.gitignore, start=start)
    except RecursionError:
        raise ValueError(f"{path}: nested too deeply") from None
    except (OSError, ValueError, sqlite3.Error) as error:
        name = getattr(error, "filename", None) or path
        raise ValueError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(state, dict | list):
        raise ValueError(f"{path}: a state is a mapping or a list, not {type(state).__name__}")
    return state


def _verify(args: argparse.Namespace) -> Report:
    ignore = dict(rule.partition("=")[::2] for rule in args.ignore)
    unordered = dict(rule.partition("=")[::2] for rule in args.unordered)
    rules = [rule for file in args.rules for rule in rule_set(file)]
    spec = replace(Spec.of(None, None, ignore, unordered, args.redact, rules), text_keys=True)
    if args.changes:
        spec = replace(spec, changes=_read(args.changes, spec, args))
    start = _read(args.start, spec, args)
    if args.expected:
        spec = replace(spec, expected=_read(args.expected, spec, args, start))
    return compare_states(start, _read(args.final, spec, args, start), spec)


def _show(report: Report, args: argparse.Namespace) -> None:
    if args.report:
        args.report.write_text(report.to_html(), encoding="utf-8")
    output = json.dumps(report.to_dict(), indent=2) if args.json else report.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not (args.expected or args.changes or args.rules):
        parser.error("one of the arguments --expected --changes --rules is required")
    try:
        report = _verify(args)
        _show(report, args)
    except (OSError, ValueError, ImportError) as error:
        problem = str(error)
    except MemoryError:
        problem = "the states do not fit in memory"
    except (Exception, SystemExit) as error:  # Python would exit with 1, which means differences
        problem = f"could not finish, because of {type(error).__name__}: {error}"
    else:
        # Only the words for a `require` that raised are kept from a model.
        if not any(difference.feedback.rule for difference in report.differences):
            return 0 if report.passed else 1
        problem = "the function of a `require` raised, so there is no verdict"
    print(f"verify-state: {printable(problem)}", file=sys.stderr)
    return 2
