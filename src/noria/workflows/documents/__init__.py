"""Answers from a folder of documents. `retrieval.py` is the way in."""
