"""The graph for LangGraph Server. Its input is `{"paths": [...]}`, within INVOICE_INBOX."""

import os
from pathlib import Path

from .cli import SAMPLE
from .errors import CannotRun
from .graph import build_graph
from .ledger import Ledger
from .readers import Batch, read_invoices

INBOX = Path(os.environ.get("INVOICE_INBOX", SAMPLE / "inbox")).resolve()


def _read(names: list[str]) -> Batch:
    paths = [(INBOX / name).resolve() for name in names] or [INBOX]
    if not all(path.is_relative_to(INBOX) for path in paths):
        raise CannotRun("Every path must be inside the inbox.")
    return read_invoices(paths)


graph = build_graph(Ledger(os.environ.get("INVOICE_DB", "invoices.db")), _read)
