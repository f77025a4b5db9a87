"""Displays, and ranks that live between the cells of a notebook."""
