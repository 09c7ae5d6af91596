"""All that reads data which an earlier release stored, with one module for each format.

These work on plain data, and import nothing from the layers that use them.
"""
