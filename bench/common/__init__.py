"""What the tasks share: data, measuring, metrics and the decoders under test."""
