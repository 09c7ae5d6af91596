"""Header names in English, Spanish, German and French."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import CannotRun
from ..invoice import squash
from .values import currency_in

Names = Mapping[str, str]
"""For each field, its headers, separated by commas, the surest first."""

INVOICE_NAMES: Names = {
    "supplier": (
        "supplier name, supplier, vendor name, vendor, seller name, seller, payee, creditor, "
        "beneficiary, merchant, proveedor, nombre proveedor, emisor, razón social, lieferant, "
        "lieferantenname, kreditor, rechnungssteller, fournisseur, nom fournisseur, vendeur, "
        "company"
    ),
    "number": (
        "invoice number, invoice no, invoice nr, invoice num, inv no, inv number, invoice id, "
        "invoice ref, invoice reference, invoice, número factura, no factura, n factura, "
        "num factura, factura, rechnungsnummer, rechnungsnr, rechnung nr, re nr, rechnung, "
        "numéro facture, no facture, n facture, num facture, facture, document number, "
        "document no, belegnummer, belegnr, transaction number, transaction no, "
        "transaction ref, transaction reference, transaction id, number, número, nummer, "
        "reference, ref, referencia"
    ),
    "date": (
        "invoice date, issue date, date issue, issued, inv date, fecha factura, fecha emisión, "
        "rechnungsdatum, date facture, date facturation, date émission, document date, "
        "belegdatum, date, fecha, datum, transaction date, payment date, date paid, paid date, "
        "posting date"
    ),
    "due_date": (
        "due date, date due, due, payment due, vencimiento, fecha vencimiento, fällig, "
        "fällig am, fälligkeit, fälligkeitsdatum, échéance, date échéance"
    ),
    "currency": ("currency, currency code, ccy, curr, moneda, divisa, währung, devise, monnaie"),
    "net": (
        "net, net amount, amount net, net total, total net, net value, subtotal, "
        "amount excl vat, amount excl tax, total excl vat, total excl tax, amount ex vat, "
        "base imponible, base, neto, importe neto, netto, nettobetrag, betrag netto, "
        "montant ht, total ht, ht"
    ),
    "tax": (
        "tax amount, vat amount, tax total, total tax, vat total, total vat, tax, vat, "
        "sales tax, gst, cuota iva, importe iva, iva, impuesto, impuestos, mwst betrag, "
        "ust betrag, steuerbetrag, mwst, ust, mehrwertsteuer, umsatzsteuer, steuer, "
        "montant tva, total tva, tva, taxe"
    ),
    "total": (
        "invoice total, total invoice, gross amount, gross total, total gross, amount gross, "
        "gross, grand total, total incl vat, total incl tax, amount incl vat, amount incl tax, "
        "total amount, invoice amount, importe total, total factura, bruttobetrag, "
        "betrag brutto, brutto, gesamtbetrag, rechnungsbetrag, montant ttc, total ttc, ttc, "
        "montant total, total, gesamt, summe, amount, importe, monto, betrag, montant, "
        "ap amount, amount due, amount paid, payment amount, value"
    ),
    "type": ("document type, invoice type, doc type, type, tipo, belegart, rechnungsart, typ"),
    "vat_id": (
        "vat id, vat number, vat no, supplier vat, supplier vat id, supplier vat number, "
        "vendor vat id, vat registration number, nif, cif, nif iva, ust id, ust idnr, "
        "ust id nr, no tva, n tva, numéro tva, tva intracommunautaire"
    ),
    "iban": ("iban, supplier iban, vendor iban, bank account, cuenta bancaria, bankverbindung"),
    "order": (
        "purchase order, purchase order number, po number, po no, po, order number, order no, "
        "order, pedido, número pedido, orden compra, bestellnummer, bestellnr, bestellung, "
        "bon commande, numéro commande, no commande, n commande, commande"
    ),
    "description": "description, memo, concepto, descripción, beschreibung, libellé",
    "item": (
        "item, sku, product, line item, line sku, line description, artículo, artikel, article"
    ),
    "quantity": ("quantity, qty, line quantity, line qty, cantidad, menge, anzahl, quantité, qté"),
    "price": (
        "unit price, price, line unit price, line price, precio unitario, precio, einzelpreis, "
        "stückpreis, preis, prix unitaire, prix unitaire ht, prix"
    ),
    "line_amount": (
        "line amount, line total, line net, line net amount, importe línea, total línea, "
        "positionsbetrag, positionssumme, zeilensumme, gesamtpreis, montant ligne, total ligne"
    ),
}
AMOUNTS = ("total", "net", "tax", "line_amount", "price", "quantity")
_FILLERS = {"de", "del", "du", "d", "la", "of", "in", "en", "the", "sterling", "euro", "euros"}


def _key(header: Any) -> str:
    """`Amount in Sterling £`, `AMOUNT (GBP)` and `amount` are one header."""
    if not isinstance(header, str) or len(header) > 100:
        return ""
    words = re.findall(r"[^\W_]+|%", header.replace("º", "o").casefold())
    kept = [word for word in words if word not in _FILLERS and not currency_in(word.upper())]
    # A rate is not an amount.
    return "" if "%" in words else squash("".join(kept)).replace("ae", "a").replace("ue", "u")


class Headers:
    def __init__(self, names: Names, chosen: Mapping[str, str]) -> None:
        self._chosen = {squash(header) or header: field for field, header in chosen.items()}
        self.used: set[str] = set()
        """The fields that were found under the header that the user chose."""
        self._known = {
            _key(name): (field, rank)
            for field, listed in names.items()
            for rank, name in reversed(list(enumerate(listed.split(","))))
        }

    def _field(self, cell: Any) -> tuple[str, int] | None:
        if isinstance(cell, str) and (field := self._chosen.get(squash(cell) or cell)):
            return field, -1
        return self._known.get(key) if (key := _key(cell)) else None

    def score(self, cells: list[Any]) -> int:
        return len({found[0] for cell in cells if (found := self._field(cell))})

    def locate(self, header: list[Any], body: list[list[Any]], label: str) -> dict[str, int]:
        """The column of each field. Two that claim one equally must agree, or the user chooses."""
        best: dict[str, tuple[int, int]] = {}
        claims = [(found, i) for i, cell in enumerate(header) if (found := self._field(cell))]
        for (field, rank), index in sorted(claims):
            first_rank, first = best.setdefault(field, (rank, index))
            differ = any(row[first : first + 1] != row[index : index + 1] for row in body)
            if first != index and first_rank == rank and differ:
                raise CannotRun(
                    f"{label}: the columns {header[first]!r} and {header[index]!r} could both be "
                    f"the {field}. Choose with --column {field}=HEADER, or rename one."
                )
        self.used |= {field for field, (rank, _) in best.items() if rank < 0}
        return {field: index for field, (_, index) in best.items()}
