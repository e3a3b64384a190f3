"""The studies' data sets, with their augmentations and corruptions."""
