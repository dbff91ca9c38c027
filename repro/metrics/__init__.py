"""Average recall and precision: arrays in, numbers out."""
