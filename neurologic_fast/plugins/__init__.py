"""What steers or watches a search from the host: forests, scorers, a caller's processors and --explain."""
