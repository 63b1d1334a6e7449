"""What tests share with the checks in scripts/ and the benchmarks: tiny models, judges and clients."""
