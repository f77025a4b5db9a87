"""How leaves are sharded over ranks, and how the shards move."""
