"""Recording the work of a device once, to replay it without the Python that queued it."""
