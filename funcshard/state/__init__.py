"""A `State`, and the memory behind it. Start reading at `storage.py`."""
