"""Send a result to its files and to the terminal, so that it reaches somebody or raises."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from ..result import Result
from . import export, page, terminal


def prepare(
    result: Result, *, report: Path | None, out: Path | None, as_json: bool
) -> Callable[[], None]:
    """Do the slow part now, and give the function that sends the output."""
    files = {}
    if report:
        files[report] = page.render(result).encode()
    if out:
        files[out] = export.render(result, out.suffix)
    document = json.dumps(result.to_dict(), indent=2) if as_json else None

    def send() -> None:
        _write_all(files)
        has_told = bool(files)
        try:
            if document:
                print(document, flush=True)
            else:
                terminal.show_totals(result)
                has_told = True
                terminal.show_details(result)
        except (Exception, SystemExit) as error:
            if not has_told:
                raise
            # Somebody has the result, so the next run must not list it as to pay again.
            print(
                f"The output was cut short, and what it listed stands: {error!r}", file=sys.stderr
            )

    return send


def _write_all(files: dict[Path, bytes]) -> None:
    """Write all the files, or leave none that says what to pay."""
    opened = []
    try:
        for path, content in files.items():
            with path.open("wb") as file:
                opened.append(path)
                file.write(content)
    except OSError:
        for path in filter(Path.is_file, opened):
            path.write_bytes(b"")
        raise
