"""Verify a whole run: the node, the wrapper around a graph, and repeated trials."""
