"""Ways in for transformers' generate() and for other decoding loops."""
