"""The queue and its waiting plans, for a terminal or a notebook."""
