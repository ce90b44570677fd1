"""What one request, and all of them together, may ask for."""

from noria.base.units import MIB

MOST_BODY_BYTES = 8 * MIB
MOST_NESTING = 64
MOST_CHOICES = 64
"""Answers to one request: its prompts times `n`."""
MOST_WAITING = 256
"""Answers that may wait beside those that share the passes."""
MOST_CONNECTIONS = 900
"""Fewer than the 1,024 files that a process may usually open."""
MOST_MESSAGES = 4096
MOST_TOOLS = 128
MOST_STOPS = 16
MOST_STOP_LETTERS = 256
MOST_BIASES = 1024
BODY_S = 60
DRAIN_S = 300
