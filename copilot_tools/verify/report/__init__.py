"""The result of a verification, and how it is shown."""
