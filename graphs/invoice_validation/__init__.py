"""Invoice validation: files in, one verified decision for each invoice out.

`graphs` is a namespace package, so it merges with a folder of that name in your project. If yours
has an `__init__.py`, it hides this package, but not a copy of it.
"""
