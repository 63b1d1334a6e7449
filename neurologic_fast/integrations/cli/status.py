"""Exit statuses."""

SATISFIED = 0
INCOMPLETE = 1  # it ran to the end, but a request failed or has unmet clauses
REFUSED = 2  # nothing was run; argparse uses this too
STOPPED = 3  # a job stopped part of the way, and the same command resumes it
INTERRUPTED = 130
