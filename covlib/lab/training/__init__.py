"""Training and evaluation of one run: from its config to its metrics."""
