"""Benchmarks. They are run from the checkout, and are no part of the installed package."""
