"""Find a model, and describe its files as one `Checkpoint`."""
