"""Weights in the order of their use, wherever they live."""
