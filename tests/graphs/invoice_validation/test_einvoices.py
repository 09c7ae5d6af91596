import csv
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pypdf

from tests.graphs.invoice_validation.files import HEADER, UBL, verdicts, write


def judged(data, command, folder):
    with (data / "invoices/manifest.csv").open(encoding="utf-8") as file:
        manifest = {row["file"]: row for row in csv.DictReader(file)}
    document = command(data / "invoices" / folder)
    assert document["verified"]
    for invoice in document["invoices"]:
        rules = {finding["rule"] for finding in invoice["findings"]}
        assert "unreadable" not in rules
        yield (
            invoice,
            {rule for rule in rules if rule.isupper()},
            manifest[f"{folder}/{invoice['source']}"],
        )


def test_the_60_valid_files(data, command):
    results = list(judged(data, command, "valid"))
    assert len(results) == 60
    for invoice, official, row in results:
        read = (invoice["number"], invoice["date"], invoice["currency"], Decimal(invoice["total"]))
        assert read == (
            row["invoice_number"],
            row["issue_date"],
            row["currency"],
            Decimal(row["gross_total"]),
        )
        assert not official
        assert {f["rule"] for f in invoice["findings"] if f["severity"] == "reject"} <= {
            "duplicate"
        }


def test_the_25_invalid_files(data, command):
    results = list(judged(data, command, "invalid"))
    assert len(results) == 25 and sum(bool(row["change"]) for *_, row in results) == 20
    for invoice, official, row in results:
        if "MINIMUM" in row["file"]:  # correct for its own profile
            assert not official
        else:
            is_extension = "05.01a" in row["file"]  # correct under XRechnung's own rules
            assert invoice["decision"] == ("review" if is_extension else "rejected")
            assert official and official <= set(row["official_failed_rules"].split())


def test_what_cannot_be_read_is_a_finding_and_the_batch_goes_on(command):
    secret = write("secret", "hidden text").resolve()
    entity = f'?><!DOCTYPE Invoice [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'
    causes = {
        write("in/comma.xml", UBL.replace("476.00", "476,00")): "476,00",
        write("in/cut.xml", UBL[:500]): "not well-formed",
        write("in/empty.pdf"): "empty",
        write("in/entity.xml", UBL.replace("?>", entity).replace("R-2024-40", "&x;")): "DOCTYPE",
        write("in/huge.xml"): "larger than",
        write("in/notes.csv", "a,b", "1,2"): "--column",
        write("in/other.xml", "<order/>"): "not a UBL or CII",
        write("in/photo.jpg", "x"): "picture",
        write("in/rate.xml", UBL.replace(">19<", ">19,0<")): "could not run",
        Path("in/scan.pdf"): "scan",
        write("in/sheet.xlsx", "PK\x03\x04x"): "XLSX",
    }
    with open("in/huge.xml", "wb") as file:
        file.truncate(200_000_000)
    blank = pypdf.PdfWriter()
    blank.add_blank_page(100, 100)
    blank.write("in/scan.pdf")
    write("in/z.csv", HEADER, "A,1,2024-01-01,5")
    write(
        "in/z.xml",
        UBL.replace("UTF-8", "UTF-16").replace("-40", "-41").replace("05-28", "05-29+02:00"),
        encoding="utf-16",
    )
    document = command("in")
    assert verdicts(document) == ["review unreadable"] * len(causes) + ["approved"] * 2
    for invoice, cause in zip(document["invoices"], causes.values(), strict=False):
        assert cause in invoice["findings"][0]["message"]
    assert "hidden text" not in str(document)


FORKED = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from graphs.invoice_validation import official_rules

def rules(xml):
    found = [finding.rule for finding in official_rules.failed_rules(xml)]
    return found, official_rules._processor.cache_info().hits

if __name__ == "__main__":
    xml = sys.stdin.read()
    in_parent = rules(xml)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert in_parent[0] and pool.submit(rules, xml).result() == in_parent
"""


def test_a_forked_worker_gets_the_official_rules_without_using_saxon_itself():
    xml = UBL.partition("?>")[2].strip().replace(">76.00<", ">77.00<")
    subprocess.run(
        [sys.executable, write("f.py", FORKED)], input=xml, text=True, check=True, timeout=90
    )
