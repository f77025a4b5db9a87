"""Starting local ranks, and sending them functions."""
