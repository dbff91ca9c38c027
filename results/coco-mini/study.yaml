# The recipe of protocol.md, for the `quick` profile.
extends: paper
settings:
  train: {optimiser: adamw, rate: 0.001, batch: 4, warmup_steps: 25}

# These are the built-in rows, each with the rate that the held-out photographs chose for it.
rows:
  1a:
    table: 1
    title: baseline on C4
    settings:
      pyramid: {enabled: false}
      rpn: {levels: [4], train_candidates: 12000, test_candidates: 12000}
      train: {rate: 0.003}
  1d:
    table: 1
    title: bottom-up only
    settings: {pyramid: {top_down: false}, train: {rate: 0.003}}
