"""Faster operators. Each is the same function as the plain one, so a first reading can skip it."""
