"""transformers' own model code, run on a forked KV cache."""
