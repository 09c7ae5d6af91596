"""An invoice's text, as it is safe and useful to show."""

import re
from typing import Any

# Control characters, line separators, overrides of the text's direction, and what XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_DETAILS = {"net": "Net", "tax": "Tax", "due_date": "Due", "purchase_order": "Order"}
_DETAILS |= {"iban": "Account", "vat_id": "VAT ID", "coding": "Charged to", "description": "For"}
_DETAILS |= {"status": "Status", "prepaid": "Prepaid"}


def printable(text: str) -> str:
    """Escape what would act on a terminal or reverse the text around it. Spelling is kept."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def details(invoice: dict[str, Any]) -> str:
    return " · ".join(f"{label} {invoice[key]}" for key, label in _DETAILS.items() if invoice[key])


def lines(invoice: dict[str, Any]) -> list[str]:
    """Each line of an invoice: its item, quantity, price and amount."""
    forms = {"item": "{}", "quantity": "{} ×", "price": "{}", "amount": "= {}"}
    return [
        " ".join(form.format(line[name]) for name, form in forms.items() if name in line)
        for line in invoice["lines"] or ()
    ]
