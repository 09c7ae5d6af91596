"""Find where two states differ."""
