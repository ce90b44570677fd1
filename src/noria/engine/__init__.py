"""From a model name and options to a running answer."""
