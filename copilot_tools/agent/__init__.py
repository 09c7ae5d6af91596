"""What a model sees: the task tool, its replies, prompts and the handoff."""
