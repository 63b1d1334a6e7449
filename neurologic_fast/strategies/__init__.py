"""The ways to write a text. Each is a generator that yields the calls of engine/calls.py."""
