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
from .compare import build_report
from .files import read_state
from .rules.files import rule_set
from .spec import Spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="verify-state",
        description="Compare a final state with the expected one, or judge it by rules. "
        "Each state is a JSON or YAML file, a SQLite file or a folder.",
        epilog="Exit status: 0 passed, 1 differences, 2 bad input.",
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
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", type=Path, metavar="FILE.html", help="also write the report as a page")
    return parser


def _read(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        state = read_state(path)
    except RecursionError:
        raise ValueError(f"{path}: nested too deeply") from None
    except (OSError, ValueError, sqlite3.Error) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(state, dict | list):
        raise ValueError(f"{path}: a state is a mapping or a list, not {type(state).__name__}")
    return state


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if not (args.expected or args.changes or args.rules):
        parser.error("one of the arguments --expected --changes --rules is required")
    try:
        start = _read(args.start)
        final = _read(args.final)
        ignore = dict(rule.partition("=")[::2] for rule in args.ignore)
        unordered = dict(rule.partition("=")[::2] for rule in args.unordered)
        goals = _read(args.expected), _read(args.changes)
        rules = [rule for file in args.rules for rule in rule_set(file)]
        spec = Spec.of(*goals, ignore, unordered, args.redact, rules)
        report = build_report(start, final, replace(spec, text_keys=True))
        if args.report:
            args.report.write_text(report.to_html(), encoding="utf-8")
    except (OSError, ValueError, ImportError) as error:
        print(f"verify-state: {printable(str(error))}", file=sys.stderr)
        return 2
    output = json.dumps(report.to_dict(), indent=2) if args.json else report.to_text()
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))
    return 0 if report.passed else 1
