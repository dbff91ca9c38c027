"""Other implementations that take the same jobs as ours."""
