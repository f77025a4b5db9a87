"""Splitting and sampling batches."""
