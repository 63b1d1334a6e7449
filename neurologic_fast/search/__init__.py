"""The search: a scheduler, and a module for each of its steps."""
