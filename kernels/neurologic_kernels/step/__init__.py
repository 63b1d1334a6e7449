"""The Triton kernels of the search step and of the KV pool. neurologic_fast launches them, on its named tuples."""
