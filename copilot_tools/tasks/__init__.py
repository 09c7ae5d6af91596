"""Task records, their transitions, and the state layouts that hold them."""
