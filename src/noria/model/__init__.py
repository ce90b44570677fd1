"""One transformer, driven by a config, and its cache."""
