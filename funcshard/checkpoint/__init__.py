"""Saving, loading and exporting states."""
