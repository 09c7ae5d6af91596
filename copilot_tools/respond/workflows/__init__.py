"""Workflow files: read one, check it, and run its processors as a graph."""
