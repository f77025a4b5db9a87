"""Ranks that live between the cells of a notebook."""
