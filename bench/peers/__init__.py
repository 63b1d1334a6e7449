"""What our time is held against: other decoders, and the machine's own limits."""
