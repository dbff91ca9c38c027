"""Faster operators. Each is the same function as the plain one, so a reader can skip them."""
