"""Context parallelism: a group of ranks runs one batch, each with a part of the sequence."""
