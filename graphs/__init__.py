"""Runnable templates. Copy one into your project and change it."""
