"""Automata over characters whose states are built as a text reaches them. They run side by side, on the host."""
