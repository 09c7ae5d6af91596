"""The queue: its rules, its state layouts, and the tools and graphs that work it."""
