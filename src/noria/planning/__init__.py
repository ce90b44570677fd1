"""Probe the machine, and decide where every byte lives."""
