"""The five tasks of Lu et al. (2022), and the decoders that they compare."""
