"""The numbers that the search's kernels share with their torch references. kernels/native has them again, for C++."""

BANS, FORMULA, STOP = range(3)  # the first columns of BatchState.nodes
OFFERED = 32  # so many clauses, and so many phrases with a bias, are offered to a beam at one time
UNREACHABLE = 1 << 16  # the cost of a clause that no phrase can meet
REPEAT_BIAS = 1.0  # the most that a phrase earns after its first occurrence. More would pay for a loop.
OPENER, ENDING = 1, 2  # kinds of tokens
MAX_POPS = 256  # of a row's likeliest tokens, in a Triton program. For a longer list, a sort is faster.
MAX_CANDIDATES = 8192  # of one request, in the registers of a Triton program

EMPTY = 1 << 20  # in Finished.unmet: a place that holds no output
FREE_TOKENS = 6  # a longer output can win by its length, if the tokens that lengthen it are nearly certain
GUESSES = 3  # of the token after a text, while the host chooses it
FLOOR = -100.0  # the estimate where no wanted phrase could be placed

# Near a baseline. A token's run is the number of tokens before it that also stand before an earlier use of it.
END_BONUS = 16.0  # nats for an end id, once the text has overrun its expected length
FREE_RUN, FULL_RUN, LONGEST_RUN = 2, 2, 8

# For the noise of a sample.
OFFSETS = 1 << 20
PRIME = (1 << 31) - 1  # products of two such numbers fit in int64
SALT, MULTIPLIERS = 0x3779B1, (0x5BD1E995, 0x1B873593)
