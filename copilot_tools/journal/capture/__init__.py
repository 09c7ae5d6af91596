"""Attribute each write of an engine to the scope that made it."""
