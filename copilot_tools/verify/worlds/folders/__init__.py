"""A folder as a world: which of its files are read, and which are stored."""
