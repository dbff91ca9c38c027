"""Our implementation: the loader, the training loop and prediction."""
