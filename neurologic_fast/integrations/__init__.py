"""Other ways in: transformers' adapters, jobs, and the command line."""
