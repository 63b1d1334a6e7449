"""Rules that tie a text to a source: ``span_of``, ``quotes_from`` and ``numbers_from``."""
