"""Grammars and JSON schemas, on llguidance. A ``regex`` is a count like any other."""
