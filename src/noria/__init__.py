"""Run language models far larger than the GPU."""
