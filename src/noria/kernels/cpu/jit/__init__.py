"""Writing, compiling and running native code. Nothing here knows of weights or models."""
