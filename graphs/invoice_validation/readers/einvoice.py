"""UBL, CII and Factur-X/ZUGFeRD, read by the `factur-x` package."""

import base64
import copy
import hashlib
import logging
import re
import zlib
from decimal import Decimal, InvalidOperation
from typing import Any

import facturx
from lxml import etree

from ..errors import Unreadable
from ..invoice import Invoice, Line, review, squash
from ..terms import SEPARATOR, meaning
from .grid import signs_of_pasting
from .values import text_of

MAX_XML_BYTES = 30_000_000
_ACCOUNTS = ("{*}PayeeFinancialAccount", "{*}PayeePartyCreditorFinancialAccount")
_MEANS = (".//{*}PaymentMeansCode", ".//{*}SpecifiedTradeSettlementPaymentMeans/{*}TypeCode")
# These show a means of payment, whichever code stands beside them.
_SIGNS_OF_MEANS = {
    "direct debit": ("{*}PaymentMandate", "{*}DirectDebitMandateID"),
    "card": ("{*}CardAccount", "{*}ApplicableTradeSettlementFinancialCard"),
}
_FLAGS = {"test": "{*}TestIndicator", "copy": "{*}CopyIndicator"}
# UBL and CII allow these amounts. EN 16931 does not, so they are not in the amount that is due.
_OTHER_MONEY = ("{*}WithholdingTaxTotal", "{*}PrepaidPayment", "{*}SpecifiedAdvancePayment")
_ACCOUNT_NUMBER = "*[contains(local-name(), 'ID')]/text()"

# It reports every blemish of a PDF that it goes on to read perfectly well.
logging.getLogger("pypdf").setLevel(logging.ERROR)


def read_einvoice(data: bytes, label: str) -> Invoice:
    root = _parse(_embedded_xml(data) if b"%PDF-" in data[:1024] else data)
    # Attachments can run to megabytes, and no rule looks inside them.
    for attachment in root.iter("{*}EmbeddedDocumentBinaryObject", "{*}AttachmentBinaryObject"):
        attachment.text = "AA==" if attachment.text else None
    document = base64.b64encode(zlib.compress(etree.tostring(root, encoding="utf-8"))).decode()
    terms, has_currency = _terms(root)
    seller = terms.get("BG-4") or {}
    total = _amount(terms.get("BT-112"))
    type_code = text_of(terms.get("BT-3"))
    is_credit = root.tag.endswith("CreditNote") or meaning("type", type_code) == "credit"
    is_credit |= bool(type_code and facturx.is_credit_note(terms))
    due = _amount(terms.get("BT-115"))
    prepaid = _amount(terms.get("BT-113")) or None
    supplier = text_of(seller.get("name") or seller.get("biz_name"))
    accounts = dict.fromkeys(filter(None, map(_account, root.iter(*_ACCOUNTS))))
    problems = []
    if is_credit and (total or 0) < 0:
        problems.append(review("sign", "It is a credit note with a negative total."))
    other_money = {
        etree.QName(element).localname: text_of(" ".join(element.itertext())) or ""
        for element in root.iter(*_OTHER_MONEY)
    }
    for name in () if prepaid and "WithholdingTaxTotal" not in other_money else other_money:
        problems.append(review("unread_column", f"Its {name} could change what is due."))
    payee = text_of((terms.get("BG-10") or {}).get("name"))
    if payee and squash(payee) != squash(supplier) and not (accounts or is_credit):
        problems.append(review("payment_means", f"It is to be paid to {payee}, at no account."))
    flags = [name for name, tag in _FLAGS.items() if any(map(_is_true, root.iter(tag)))]
    if terms.get("BT-23") in ("B2", "S2", "M2"):  # France's codes for an invoice that is paid
        flags.append("already paid")
    content = [(e.tag, sorted(e.items()), (e.text or "").split()) for e in root.iter("{*}*")]
    return Invoice(
        source=label,
        supplier=supplier,
        number=text_of(terms.get("BT-1")),
        date=terms.get("BT-2"),
        due_date=terms.get("BT-9"),
        currency=text_of(terms.get("BT-5")) if has_currency else None,
        net=_amount(terms.get("BT-109")),
        tax=_amount(terms.get("BT-110")),
        total=total,
        amount_due=None if due == total else due,
        prepaid=prepaid,
        is_credit=is_credit or (total or 0) < 0,
        document_type=type_code or "(empty)",
        status=SEPARATOR.join(flags) or None,
        payment_means=SEPARATOR.join(_means(root)) or None,
        refers_to=[n for cited in terms.get("BG-3") or () if (n := text_of(cited.get("BT-25")))],
        vat_id=text_of(seller.get("vat_identifier")),
        iban=", ".join(accounts) or None,
        order=text_of(terms.get("BT-13")),
        description=text_of(
            " ".join(note.get("BT-22", "") for note in terms.get("BG-1", ()))[:2000]
        ),
        lines=[_line(line) for line in terms.get("BG-25", ())],
        other_columns={
            name: text
            for name, text in {"Payee": payee, "Terms": text_of(terms.get("BT-20"))}.items()
            if text
        },
        unread=[],
        problems=problems,
        document=document,
        digest=hashlib.sha256(repr(content).encode()).hexdigest(),
    )


def _is_true(indicator: Any) -> bool:
    return "".join(indicator.itertext()).strip().lower() not in ("false", "0")


def _means(root: Any) -> list[str]:
    elements = [element for path in _MEANS for element in root.iterfind(path)]
    # Code 1 says that the means is not defined, so only a name beside it can state one.
    stated = (e.get("name") if text_of(e.text) == "1" else e.text for e in elements)
    found = list(dict.fromkeys(filter(None, map(text_of, stated))))
    if all(meaning("means", code) == "transfer" for code in found):
        found += [means for means, tags in _SIGNS_OF_MEANS.items() if [*root.iter(*tags)]]
    return found


def _account(element: Any) -> str | None:
    number = text_of(next(iter(element.xpath(_ACCOUNT_NUMBER)), None))
    branch = re.sub(r"[- ]", "", element.findtext("{*}FinancialInstitutionBranch/{*}ID") or "")
    is_british = re.fullmatch(r"\d{6} \d{8}", f"{branch} {number}")
    return is_british[0] if is_british else number


def xml_of(invoice: Invoice) -> str:
    return zlib.decompress(base64.b64decode(invoice.document or "")).decode()


def _embedded_xml(pdf: bytes) -> bytes:
    try:
        xml: bytes = facturx.get_xml_from_pdf(pdf, check_xsd=False)[1]
    except Exception as error:
        raise Unreadable(f"it is a broken or encrypted PDF: {error}") from None
    if not xml:
        raise Unreadable("the PDF has no e-invoice XML in it; it may be a scan or a plain print")
    return xml


def _parse(xml: bytes) -> Any:
    if len(xml) > MAX_XML_BYTES:
        raise Unreadable(f"its XML is larger than the limit of {MAX_XML_BYTES:,} bytes")
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        root: Any = etree.fromstring(xml.lstrip(), parser)
    except etree.XMLSyntaxError as error:
        raise Unreadable(f"it is not well-formed XML: {error}.{_signs_of_pasting(xml)}") from None
    if root.getroottree().docinfo.doctype:
        raise Unreadable("its XML has a DOCTYPE, which may declare entities; e-invoices have none")
    if etree.QName(root).localname == "StandardBusinessDocument" and len(root):  # Peppol's envelope
        root = copy.deepcopy(root[-1])  # as a document of its own
    name = etree.QName(root)
    is_ubl = name.localname in ("Invoice", "CreditNote") and ":ubl:" in (name.namespace or "")
    if not is_ubl and name.localname != "CrossIndustryInvoice":
        raise Unreadable(f"<{name.localname}> is not a UBL or CII invoice (ZUGFeRD 1 is not read)")
    return root


def _signs_of_pasting(xml: bytes) -> str:
    start = xml[:200].decode(errors="ignore")
    return " It has a code fence (```)." if "```" in start else signs_of_pasting(start)


def _terms(root: Any) -> tuple[dict[str, Any], bool]:
    """The EN 16931 business terms, and whether the currency among them is the file's own."""
    own = next(root.iter("{*}DocumentCurrencyCode", "{*}InvoiceCurrencyCode"), None)
    has_currency = own is not None and bool((own.text or "").strip())
    if not has_currency:
        _lend_currency(root, own)
    for day in root.iter("{*}IssueDate", "{*}DueDate", "{*}StartDate", "{*}EndDate"):
        day.text = day.text and day.text.strip()[:10]  # an XML date may carry a time zone
    try:
        # The widest level reads every profile, and skips a lookup that refuses unknown ones.
        terms = facturx.parse_ubl_cii_xml(root, level="extended", check_xsd=False)
    except Exception as error:
        raise Unreadable(f"its fields cannot be read: {error}") from None
    return terms, has_currency


def _lend_currency(root: Any, element: Any) -> None:
    """`factur-x` cannot read an invoice with no currency. The official rules will report it."""
    if element is None:
        is_cii = root.tag.endswith("CrossIndustryInvoice")
        spaces = facturx.get_xml_namespaces("factur-x" if is_cii else "ubl-2.1-invoice")
        parent = next(root.iter("{*}ApplicableHeaderTradeSettlement"), root)
        tag = "{%(ram)s}InvoiceCurrencyCode" if is_cii else "{%(cbc)s}DocumentCurrencyCode"
        element = etree.SubElement(parent, tag % spaces)
    element.text = next(iter(root.xpath("//@currencyID")), "XXX")


def _amount(text: Any) -> Decimal | None:
    if text is None:
        return None
    try:
        value = Decimal(text)
        if value.is_finite() and -30 < value.adjusted() < 18:
            return value
    except InvalidOperation:
        pass
    raise Unreadable(f"the amount {str(text)[:40]!r} is not a decimal number such as 250.33")


def _line(terms: dict[str, Any]) -> Line:
    def total(group: str) -> Decimal:
        amounts = (_amount(part.get("amount")) for part in terms.get(group, ()))
        return sum(filter(None, amounts), Decimal(0))

    price = _amount(terms.get("BT-146"))
    return Line(
        item=text_of(terms.get("BT-155") or terms.get("BT-153")),
        quantity=_amount(terms.get("BT-129")),
        price=price and price / (_amount(terms.get("BT-149")) or 1),
        adjustment=total("BG-28") - total("BG-27"),
        amount=_amount(terms.get("BT-131")),
    )
