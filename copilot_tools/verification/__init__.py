"""Verification inside a graph: the one place where the queue and the diff meet."""
