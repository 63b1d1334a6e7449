"""transformers' own model code, run on a forked cache."""
