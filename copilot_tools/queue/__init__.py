"""The queue: task records, their transitions and checks, and the state layouts."""
