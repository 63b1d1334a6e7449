"""The engine: which requests run now, their rows in the request tables, and what they give back."""
