"""The cases and timings of scripts/gpu_check.py."""
