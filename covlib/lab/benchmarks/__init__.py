"""Reference implementations of the losses, and the measurements of the `speed` study."""
