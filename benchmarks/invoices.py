"""The invoice template beside the least that could do its job."""

import gc
import operator
import os
import resource
import shutil
import sqlite3
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, nullcontext
from importlib.resources import files
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import facturx
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from saxonche import PySaxonProcessor
from typing_extensions import TypedDict

from graphs.invoice_validation.ledger import Ledger
from graphs.invoice_validation.policy import Policy
from graphs.invoice_validation.readers import Batch, read_invoices
from graphs.invoice_validation.run import validate
from graphs.invoice_validation.workers import RulesWorker

from .common import THREAD, header, row, saver, seconds
from .diff import DATA

SPAWN = get_context("spawn")


def ours(path, processes=0, *, one_each=False):
    """Seconds from files to a verified result, and the size of the checkpoint file."""
    pool = ProcessPoolExecutor(processes, SPAWN) if processes else nullcontext()
    with TemporaryDirectory() as folder, pool as executor:

        def run():
            ledger = Ledger(f"{folder}/ledger.db")
            options = {"executor": executor, "concurrency": 8} if executor else {}
            if one_each:  # as for a model: any worker that you give gets one invoice a task
                options["worker"] = RulesWorker(ledger, Policy())
            assert validate(read_invoices([path]), ledger, **options).report.passed

        return seconds(run), Path(folder, "ledger.db.checkpoints").stat().st_size


class Fan(TypedDict):
    done: Annotated[list, operator.add]


def send_loop(rows):
    """One row a task, committed as durably as the ledger's."""
    with (
        TemporaryDirectory() as folder,
        closing(sqlite3.connect(f"{folder}/a.db", check_same_thread=False)) as database,
        saver() as checkpointer,
    ):
        database.executescript("pragma journal_mode = wal; create table t (row text primary key)")
        lock = threading.Lock()

        def work(line):
            with lock, database:
                database.execute("insert into t values (?)", (line,))
            return {"done": [1]}

        # In waves: one wave of 10,000 is quadratic in LangGraph, and would flatter us.
        def wave(state):
            first = len(state["done"])
            return [Send("work", line) for line in rows[first : first + 64]]

        builder = StateGraph(Fan).add_node(work).add_node("wave", lambda _: {})
        builder.add_edge(START, "wave").add_edge("work", "wave").add_conditional_edges("wave", wave)
        graph = builder.compile(checkpointer)
        return seconds(lambda: graph.invoke({}, THREAD | {"max_concurrency": 4}))


def export(path, numbers, suppliers=500):
    """Write a table of invoices, and give its rows."""
    rows = [f"Supplier {n % suppliers},INV-{n},2024-01-{n % 28 + 1:02},{n}.50" for n in numbers]
    path.write_text("\n".join(["Supplier,Invoice number,Date,Total", *rows]))
    return rows


def ten_more(suppliers, earlier=20_000):
    """Ten invoices on an empty ledger and on a full one, in turns. Both have their tables."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        export(folder / "old.csv", range(earlier), suppliers)
        export(folder / "new.csv", range(earlier, earlier + 10), suppliers)
        validate(read_invoices([folder / "old.csv"]), Ledger(folder / "full.db"))
        validate(Batch(), Ledger(folder / "empty.db"))

        def run(original, turn):
            copy = shutil.copy(folder / f"{original}.db", folder / f"{original}_{turn}.db")
            os.sync()  # or the run's first commit would wait for the copy

            def ten():
                result = validate(read_invoices([folder / "new.csv"]), Ledger(copy))
                assert len(result.ids("pay")) == 10

            return seconds(ten)

        turns = [(run("empty", turn), run("full", turn)) for turn in range(9)]
    empty, full = map(median, zip(*turns, strict=True))
    return suppliers, f"{empty * 1e3:.0f}", f"{full * 1e3:.0f}", f"{full / empty:.2f}×"


def table(count, one_each=False):
    with TemporaryDirectory() as folder:
        path = Path(folder, "a.csv")
        rows = export(path, range(count))
        runs = [(*ours(path, one_each=one_each), send_loop(rows)) for _ in range(3)]
    took, size, bare = map(min, zip(*runs, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    per_row = [f"{value:.2f}" for value in (took / count * 1e3, size / count / 1e3)]
    return f"{count:,}", *per_row, f"{peak:.0f}", f"{bare / count * 1e3:.2f}", f"{took / bare:.2f}×"


def libraries_alone(folder):
    def run():
        saxon, root = PySaxonProcessor(license=False), files("facturx") / "xsd_and_schematron"
        ubl, cii = (
            saxon.new_xslt30_processor().compile_stylesheet(stylesheet_file=str(root / name))
            for name in (
                "ubl-2.1/EN16931-UBL-validation.xslt",
                "facturx-en16931/FACTUR-X_EN16931.xslt",
            )
        )
        for path in folder.iterdir():
            xml = path.read_bytes()
            if path.suffix == ".pdf":
                xml = facturx.get_xml_from_pdf(xml, check_xsd=False)[1]
            facturx.parse_ubl_cii_xml(xml, level="extended", check_xsd=False)
            rules = cii if b"CrossIndustryInvoice" in xml else ubl
            document = saxon.parse_xml(xml_text=xml.decode("utf-8-sig"), encoding="UTF-8")
            rules.transform_to_string(xdm_node=document)

    return seconds(run)


def as_the_command_does():
    gc.freeze()
    gc.set_threshold(50_000)


def fresh(function, *args):
    """In a process of its own, so that each pays for its own start-up and memory."""
    with ProcessPoolExecutor(1, SPAWN, initializer=as_the_command_does) as process:
        return process.submit(function, *args).result()


if __name__ == "__main__":
    header("Suppliers", "Ten invoices on an empty ledger, ms", "On one of 20,000, ms", "Ratio")
    for suppliers in (500, 1):
        row(*fresh(ten_more, suppliers))
    header(
        "Rows", "ms a row", "Checkpoint kB a row", "Peak MB", "Bare `Send` loop, ms a row", "Ratio"
    )
    for count in (1000, 10_000):
        row(*fresh(table, count))
    row("1,000, a task for each", *fresh(table, 1000, True)[1:])
    if not DATA.is_dir():
        sys.exit("Skipped the e-invoices: set COPILOT_TOOLS_TEST_DATA.")
    with TemporaryDirectory() as scratch:
        for copy in range(20):
            for source in (DATA / "invoices/valid").iterdir():
                Path(scratch, f"{copy}-{source.name}").write_bytes(source.read_bytes())
        alone = fresh(libraries_alone, Path(scratch))
        header("1,200 e-invoices", "ms an invoice", "Ratio")
        row("`factur-x` and Saxon alone", f"{alone / 1.2:.1f}", "")
        for name, processes in (
            ("The template, in one process", 0),
            ("With two worker processes", 2),
        ):
            took, _ = fresh(ours, Path(scratch), processes)
            row(name, f"{took / 1.2:.1f}", f"{took / alone:.2f}×")
