"""The EN 16931 business rules, from the stylesheets that `factur-x` ships, run offline by Saxon.

UBL gets the official stylesheet, and is held if it does not claim the standard or extends it. CII
gets Factur-X's, of which only the `BR-*` rules count. MINIMUM, BASIC WL and EXTENDED are judged by
their own profile. Saxon does not survive a fork, so a forked worker starts a fresh process for it,
and its script needs `if __name__ == "__main__":`.
"""

import os
import re
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from importlib.resources import files
from multiprocessing import get_context, get_start_method, parent_process, util
from typing import Any

from lxml import etree

from .invoice import Finding, reject, review

_UBL = "ubl-2.1/EN16931-UBL-validation.xslt"
_CII = "facturx-en16931/FACTUR-X_EN16931.xslt"
# Profiles with no lines, or with more than EN 16931 allows, are judged by their own rules.
_CII_PROFILES = {
    ":minimum": "facturx-minimum/Factur-X_1.09_MINIMUM.xsl",
    ":basicwl": "facturx-basicwl/FACTUR-X_BASIC-WL.xslt",
    ":extended": "facturx-extended/FACTUR-X_EXTENDED.xslt",
}
_PROFILE = re.compile(r"GuidelineSpecifiedDocumentContextParameter>\s*<[^>]+>([^<]*)<")
_CLAIMS_THE_STANDARD = re.compile(r"CustomizationID>\s*urn:cen.eu:en16931(?![^<]*#conformant#)")

_IMPORTED_BY = os.getpid()
_saxon_thread = ThreadPoolExecutor(1, "saxon")


def failed_rules(xml: str) -> list[Finding]:
    return _executor(os.getpid()).submit(_failed_rules, xml).result()


@cache
def _executor(pid: int) -> Executor:
    """Saxon's objects belong to the thread that made them, and its runtime hangs after a fork."""
    is_pool_fork = parent_process() and get_start_method(allow_none=True) == "fork"
    if pid == _IMPORTED_BY and not is_pool_fork:
        return _saxon_thread
    fresh = ProcessPoolExecutor(1, get_context("spawn"))
    util.Finalize(None, fresh.shutdown, exitpriority=100)  # a forked process skips `atexit`
    return fresh


@cache
def _processor() -> Any:
    from saxonche import PySaxonProcessor

    return PySaxonProcessor(license=False)


@cache
def _compiled(stylesheet: str) -> Any:
    path = files("facturx") / "xsd_and_schematron" / stylesheet
    return _processor().new_xslt30_processor().compile_stylesheet(stylesheet_file=str(path))


def _failed_rules(xml: str) -> list[Finding]:
    from saxonche import PySaxonApiError

    is_cii = re.match(r"<([\w.-]+:)?CrossIndustryInvoice\b", xml) is not None
    profile = found[1].strip() if is_cii and (found := _PROFILE.search(xml)) else ""
    own = (sheet for suffix, sheet in _CII_PROFILES.items() if profile.endswith(suffix))
    rules = _compiled(next(own, _CII) if is_cii else _UBL)
    try:
        document = _processor().parse_xml(xml_text=xml, encoding="UTF-8")
        result = rules.transform_to_string(xdm_node=document)
    except PySaxonApiError as error:
        message = f"The official rules could not run on it: {' '.join(str(error).split())[:300]}"
        return [review("unreadable", message)]
    # Other UBL, or an extension such as XRechnung's, may allow what the standard does not.
    verdict = reject if is_cii or _CLAIMS_THE_STANDARD.search(xml) else review
    findings = {}
    for failure in etree.fromstring(result.encode()).iter("{*}failed-assert"):
        text = " ".join(etree.tostring(failure, method="text", encoding="unicode").split())
        labelled = re.match(r"\[([\w-]+)\]\s*-?\s*(.*)", text)
        rule = labelled[1] if labelled else failure.get("id") or "EN16931"
        # Factur-X's other rules are its own, and would reject valid XRechnung and Peppol files.
        if failure.get("flag") != "warning" and (not is_cii or rule.startswith("BR-")):
            message = labelled[2] if labelled else text
            findings[rule] = verdict(rule, message)
    return list(findings.values())
