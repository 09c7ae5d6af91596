"""Many workers on one queue: dispatch, one attempt, and how it ended."""
