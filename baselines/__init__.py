"""Other implementations, which take the same run specs as ours."""
