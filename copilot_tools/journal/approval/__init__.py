"""Judge a transaction before its commit: let it go on, refuse it, or ask a person."""
