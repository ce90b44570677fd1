"""What one request may ask for."""

from noria.base.units import MIB

MOST_BODY_BYTES = 8 * MIB
MOST_NESTING = 64
MOST_CHOICES = 64
"""Answers to one request: its prompts times `n`."""
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_STOPS = 16
MOST_STOP_LETTERS = 256
MOST_BIASES = 1024
