"""What every implementation shares in a worker: its interface, step log, checkpoints and ranks."""
