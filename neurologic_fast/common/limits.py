"""The stated limits. Each is checked before the allocation that it bounds."""

from ..errors import LimitError

CLAUSES = 256
CLAUSE_PHRASES = 2048  # in all the clauses of a request; bans are counted apart
PHRASE_CHARACTERS = 256
BAN_TABLE_BYTES = 1 << 31
OCCURRENCES = 32  # that one AtLeast may ask for
PATTERNS = 256  # with a star inside, in a formula or a ban list
PATTERN_STARS = 16
PATTERN_STATES = 1 << 15  # of a table that is built once. Beyond them, patterns are matched on the host.
REQUEST_PATTERN_STATES = 1 << 12  # and of one that is built for a single request
REGEXES = 256
REGEX_CHARACTERS = 4096  # of a Regex, and of starts_with and ends_with
REGEX_STATES = 20_000
FORMAT_REGEX_STATES = 100_000  # of a whole output's regex
REGEX_STEPS = 1_000_000  # that the regexes of keep may take on a source, in all
HOST_OCCURRENCES = 1000  # that AtMost, or AtLeast with a Regex, may count
FORMAT_CHARACTERS = 1 << 18  # of a schema, a grammar or a whole output's regex
SCHEMA_DEPTH = 128  # subschemas inside one another, with each $ref followed
PROPERTIES = 2000  # of one object. llguidance takes time by their square.
GRAMMAR_DEPTH = 256  # rules likewise
RECURSIVE_PARTS = 1000  # rules or subschemas that lead into a recursion
MERGED_SCHEMAS = 20_000  # that allOf joins into one, each as often as it is referred to
LISTED_WORDS = 1 << 20
KEPT_SPANS = 128
SOURCE_CHARACTERS = 1 << 22  # of all the sources of a request's span_of, quotes_from and numbers_from
ALLOWED = 256
FIELD_RULES = 256  # distinct x-constraints in a schema
BIASES = 1024
BEAMS = 1024
LOOKAHEAD_SIZE = 16_384  # beams x lookahead steps x lookahead width
CANDIDATES = 1 << 18  # of one request in one step
NEW_TOKENS = 16_384
SOURCE_TOKENS = 4096  # for T5, whose positions have no end but whose encoder takes memory by the square
LINE_CHARACTERS = 1 << 20
WORKBOOK_BYTES = 1 << 26  # unpacked
WORKBOOK_CELLS = 1 << 22
FOREST_WORDS = 4096  # in one sentence; a few dozen rules can double it past any memory
FOREST_STATES = 1 << 20
FOREST_NBEST = 100_000
PASSAGES = 5
TOOLS = 128


def check(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"{what} is {size:,}; the limit is {limit:,}")
