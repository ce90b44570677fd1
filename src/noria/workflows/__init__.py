"""Whole jobs that use a model: batches, and answers from documents."""
