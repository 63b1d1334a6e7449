"""Preset "auto": draft the model's own text, and search only if that breaks the constraints."""
