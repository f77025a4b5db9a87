"""Ranks: starting them, agreeing among them, and laying out and moving shards."""
