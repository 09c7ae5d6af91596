"""Hand a queue's tasks to workers, and keep each thread to one run at a time."""
