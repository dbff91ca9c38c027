# The recipe of protocol.md, for the `quick` profile.
extends: paper
settings:
  train: {optimiser: adamw, rate: 0.001, batch: 4, warmup_steps: 25}
