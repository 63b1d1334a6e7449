"""The public face: the decoder, its requests and results, and what users bring."""
