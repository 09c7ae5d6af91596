"""One attempt at a task: run the worker, check what it did, and settle the task."""
