"""Make an attempt one transaction, which commits only after its checks have passed."""
