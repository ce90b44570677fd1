"""Writing a model as a smaller GGUF."""
