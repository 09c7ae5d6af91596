"""An invoice's text, as it is safe and useful to show."""

from typing import Any

_DETAILS = {"net": "Net", "tax": "Tax", "due_date": "Due", "purchase_order": "Order"}
_DETAILS |= {"iban": "Account", "vat_id": "VAT ID", "coding": "Charged to", "description": "For"}


def printable(text: str) -> str:
    """Keep the text from acting on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def details(invoice: dict[str, Any]) -> str:
    return " · ".join(f"{label} {invoice[key]}" for key, label in _DETAILS.items() if invoice[key])


def lines(invoice: dict[str, Any]) -> list[str]:
    """Each line of an invoice: its item, quantity, price and amount."""
    forms = {"item": "{}", "quantity": "{} ×", "price": "{}", "amount": "= {}"}
    return [
        " ".join(form.format(line[name]) for name, form in forms.items() if name in line)
        for line in invoice["lines"] or ()
    ]
