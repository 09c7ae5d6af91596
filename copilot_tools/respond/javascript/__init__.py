"""JavaScript expressions, which get Python's values exactly or fail."""
