"""The experiments: data sets, training, studies and statistics. Requires `covlib[lab]`."""
