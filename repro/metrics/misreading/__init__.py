"""Finds out whether results score low only because they and the truth mean different things."""
