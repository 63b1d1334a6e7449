"""The search step on a few Triton kernels. Each module's torch reference is the one of its name in ``search``.

A kernel takes the search's named tuples whole, and reads the fields that it needs. They must be contiguous.
"""
