"""What the errors of models, APIs and MCP servers mean. No client is imported to read them."""
