"""What is on disk: manifests, shard files, safetensors and encoded values."""
