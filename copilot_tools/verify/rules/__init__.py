"""Limits on what may change, for when the exact change is not known."""
