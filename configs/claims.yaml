# What the paper concludes from its tables: `row` scores higher than `against` on `metric`.
# The published difference is computed from results/published.csv.

- {row: 1c, against: 1a, metric: AR1000}
- {row: 1c, against: 1d, metric: AR1000}
- {row: 1c, against: 1e, metric: AR1000}
- {row: 1c, against: 1f, metric: AR1000}
- {row: 1a, against: 1b, metric: AR1000}
- {row: 1c, against: 1a, metric: AR1000s}

- {row: 2c, against: 2a, metric: AP}
- {row: 2c, against: 2b, metric: AP}
- {row: 2c, against: 2d, metric: AP}
- {row: 2c, against: 2e, metric: AP}
- {row: 2c, against: 2f, metric: AP, remark: the paper calls this difference marginal}
- {row: 2c, against: 2a, metric: APs}

- {row: 3c, against: 3a, metric: AP}
- {row: 3c, against: 3a, metric: AP50}

- {row: 5b, against: 5a, metric: AP}
- {row: 5d, against: 5c, metric: AP}
