"""Training and prediction: what all implementations share, and ours."""
